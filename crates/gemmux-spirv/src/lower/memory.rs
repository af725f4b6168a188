//! Places in memory: finding, reading and writing them.

use spirv::{MemoryAccess, Op, StorageClass};

use super::{Lowering, Value};
use crate::Result;
use crate::module::Id;
use crate::types::{INT, Scalar, Type, UINT, ULONG};

const VECTOR_BYTES: usize = 16;
const WORD_BYTES: usize = 4;

#[derive(Clone)]
pub(super) struct Place {
    pub ty: Type,
    pub at: Location,
}

#[derive(Clone)]
pub(super) enum Location {
    /// An address in global memory.
    Address(Value),
    /// A private variable or a table, and the indices that lead into it.
    Variable { variable: Id, class: StorageClass, indices: Vec<Value> },
    /// Shared memory and the uniform buffer are arrays of `uint4`, because SPIR-V can't cast pointers
    /// to them. The offset has two terms, so that whole vectors need no division.
    Words { array: Id, class: StorageClass, vectors: Value, words: Value },
}

impl Location {
    pub fn start_of(array: Id, class: StorageClass) -> Self {
        Self::Words { array, class, vectors: integer(0), words: integer(0) }
    }
}

fn integer(value: usize) -> Value {
    Value::Constant(INT, value as i128)
}

/// A barrier orders only the accesses to shared memory that have this operand.
fn access_of(class: StorageClass) -> Option<u32> {
    (class == StorageClass::Workgroup).then_some(MemoryAccess::NON_PRIVATE_POINTER.bits())
}

impl Place {
    pub fn into_pointer(self) -> Value {
        match self.at {
            Location::Address(Value::Computed(_, id)) => {
                Value::Computed(Type::Pointer(self.ty.into()), id)
            }
            _ => Value::Pointer(self.into()),
        }
    }

    pub fn behind(pointer: Value) -> Result<Self> {
        match pointer {
            Value::Pointer(place) => Ok(*place),
            Value::Computed(Type::Pointer(ty), id) => Ok(Self {
                ty: (*ty).clone(),
                at: Location::Address(Value::Computed(ULONG.into(), id)),
            }),
            other => Err(format!("{:?} is no pointer", other.ty())),
        }
    }
}

impl Lowering<'_> {
    pub(super) fn new_variable(&mut self, ty: Type) -> Place {
        let (ty_id, class) = (self.module.type_id(&ty), StorageClass::Function);
        let variable = self.module.variable(class, ty_id, None);
        Place { ty, at: Location::Variable { variable, class, indices: Vec::new() } }
    }

    /// Moves a location by `count` elements of this size.
    pub(super) fn advance(
        &mut self,
        mut at: Location,
        count: Value,
        size: usize,
    ) -> Result<Location> {
        let constant = if let Value::Constant(_, count) = count { Some(count) } else { None };
        let (offset, scalar, scale) = match &mut at {
            _ if constant == Some(0) => return Ok(at),
            Location::Address(address) => (address, Scalar::Signed(64), size),
            Location::Variable { indices, .. } => {
                (indices.last_mut().ok_or("a pointer leaves its variable")?, INT, 1)
            }
            Location::Words { vectors, .. } if size.is_multiple_of(VECTOR_BYTES) => {
                (vectors, INT, size / VECTOR_BYTES)
            }
            Location::Words { words, .. } if size.is_multiple_of(WORD_BYTES) => {
                (words, INT, size / WORD_BYTES)
            }
            Location::Words { .. } => return Err("shared memory has only whole words".into()),
        };
        let count = self.convert(count, &scalar.into())?;
        let distance = self.binary("*", count, integer(scale))?;
        *offset = self.binary("+", offset.clone(), distance)?;
        Ok(at)
    }

    fn part(&mut self, Place { ty, mut at }: Place, index: usize) -> Result<Place> {
        let (ty, offset) = ty.part(index).ok_or_else(|| format!("{ty:?} has no part {index}"))?;
        match &mut at {
            Location::Variable { indices, .. } => indices.push(integer(index)),
            _ => at = self.advance(at, integer(offset.min(1)), offset)?,
        }
        Ok(Place { ty, at })
    }

    pub(super) fn member(&mut self, whole: Value, name: &str) -> Result<Value> {
        let index = whole.ty().find(name).ok_or_else(|| format!("there is no member {name}"))?;
        match whole {
            Value::Stored(place) => Ok(Value::Stored(self.part(*place, index)?.into())),
            whole => self.extract(&whole, index),
        }
    }

    fn extract(&mut self, whole: &Value, index: usize) -> Result<Value> {
        let (ty, _) = whole.ty().part(index).ok_or("a scalar has no parts")?;
        let operands = [self.id(whole)?, index as u32];
        Ok(self.compute_from_words(Op::CompositeExtract, ty, &operands))
    }

    /// SPIR-V's pointer to a place. In an array of words, the place must be one word or a whole vector.
    pub(super) fn pointer_to(&mut self, Place { ty, at }: &Place) -> Result<Id> {
        let (op, class, pointee, operands) = match at {
            Location::Address(address) => (
                Op::ConvertUToPtr,
                StorageClass::PhysicalStorageBuffer,
                ty.clone(),
                vec![address.clone()],
            ),
            Location::Variable { variable, indices, .. } if indices.is_empty() => {
                return Ok(*variable);
            }
            Location::Variable { variable, class, indices } => {
                let base = Value::Computed(Type::Void, *variable);
                (Op::AccessChain, *class, ty.clone(), [&[base], &indices[..]].concat())
            }
            Location::Words { array, class, vectors, words } => {
                let mut operands = vec![Value::Computed(Type::Void, *array)];
                operands.extend((*class == StorageClass::Uniform).then(|| integer(0)));
                let whole = self.binary(">>", words.clone(), integer(2))?;
                operands.push(self.binary("+", vectors.clone(), whole)?);
                let lanes = if ty.size() == WORD_BYTES { 1 } else { 4 };
                if lanes == 1 {
                    operands.push(self.binary("&", words.clone(), integer(3))?);
                }
                (Op::AccessChain, *class, Type::Number(UINT, lanes), operands)
            }
        };
        let operands = operands.iter().map(|it| self.id(it)).collect::<Result<Vec<_>>>()?;
        let pointee = self.module.type_id(&pointee);
        let pointer = self.module.pointer_id(class, pointee);
        Ok(self.module.compute(op, pointer, &operands))
    }

    /// The memory operands of an access to a place that is not split.
    fn access(&mut self, place: &Place) -> Vec<u32> {
        let operands = match place.at {
            Location::Address(_) => vec![MemoryAccess::ALIGNED.bits(), place.ty.alignment() as u32],
            Location::Variable { class, .. } | Location::Words { class, .. } => {
                Vec::from_iter(access_of(class))
            }
        };
        self.effects += operands.len();
        operands
    }

    /// The type as which a place in an array of words is accessed, if it is not its own.
    fn stand_in(place: &Place) -> Option<Type> {
        let words = Type::Number(UINT, (place.ty.size() / WORD_BYTES) as u32);
        let is_in_words = matches!(place.at, Location::Words { .. });
        (is_in_words && place.ty != words && place.ty.size() <= VECTOR_BYTES).then_some(words)
    }

    /// The parts of a place that takes several accesses.
    fn parts(&mut self, place: &Place) -> Result<Vec<Place>> {
        let (mut place, size) = (place.clone(), place.ty.size());
        let (Location::Words { vectors, words, .. }, &Type::Number(_, lanes)) =
            (&mut place.at, &place.ty)
        else {
            return Ok(Vec::new());
        };
        if size == 2 * WORD_BYTES {
            // This shows the driver that the two words are an aligned pair, which it may then join.
            let whole = self.binary(">>", words.clone(), integer(2))?;
            *vectors = self.binary("+", vectors.clone(), whole)?;
            *words = self.binary("&", words.clone(), integer(2))?;
        }
        let count = if [WORD_BYTES, VECTOR_BYTES].contains(&size) { 0 } else { lanes as usize };
        (0..count).map(|lane| self.part(place.clone(), lane)).collect()
    }

    /// Reads an lvalue. An array becomes a pointer to its first element.
    pub(super) fn read(&mut self, value: Value) -> Result<Value> {
        let Value::Stored(place) = value else { return Ok(value) };
        if let Type::Array(..) = place.ty {
            return Ok(self.part(*place, 0)?.into_pointer());
        }
        if let Some(ty) = Self::stand_in(&place) {
            let words = self.read(Value::Stored(Place { ty, at: place.at }.into()))?;
            return self.bit_cast(words, place.ty);
        }
        let parts = self.parts(&place)?.into_iter().map(|it| self.read(Value::Stored(it.into())));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        if !parts.is_empty() {
            return self.compute(Op::CompositeConstruct, place.ty, &Vec::from_iter(&parts));
        }
        let operands = [vec![self.pointer_to(&place)?], self.access(&place)].concat();
        Ok(self.compute_from_words(Op::Load, place.ty, &operands))
    }

    pub(super) fn write(&mut self, place: &Place, value: Value) -> Result<()> {
        let value = self.convert(value, &place.ty)?;
        if let Some(ty) = Self::stand_in(place) {
            let words = self.bit_cast(value, ty.clone())?;
            return self.write(&Place { ty, at: place.at.clone() }, words);
        }
        let parts = self.parts(place)?;
        for (index, part) in parts.iter().enumerate() {
            let piece = self.extract(&value, index)?;
            self.write(part, piece)?;
        }
        if parts.is_empty() {
            let operands =
                [vec![self.pointer_to(place)?, self.id(&value)?], self.access(place)].concat();
            self.module.emit(Op::Store, &operands);
            self.effects += 1;
        }
        Ok(())
    }
}
