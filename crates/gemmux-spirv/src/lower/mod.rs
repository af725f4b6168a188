//! Lowers the syntax tree to one function of SPIR-V.
//!
//! SPIR-V has no arithmetic on pointers to private or shared memory. Every call is therefore inlined,
//! so that such a pointer is always known as a variable and its indices.

mod arithmetic;
mod control;
mod expressions;
mod memory;

use std::collections::HashMap;

use spirv::{Op, StorageClass};

use self::control::Frame;
use self::memory::{Location, Place};
use crate::module::{Id, Module};
use crate::preprocessor::Token;
use crate::syntax::{Declaration, Expr, Unit};
use crate::types::{Scalar, Type, UINT};
use crate::{Options, Result};

#[derive(Clone)]
enum Value {
    /// An integer or a truth value that is known now.
    Constant(Scalar, i128),
    /// The result of an instruction. A pointer of this kind is an address in global memory.
    Computed(Type, Id),
    /// A pointer to any other memory.
    Pointer(Box<Place>),
    /// An lvalue.
    Stored(Box<Place>),
}

const VOID: Value = Value::Computed(Type::Void, 0);

impl Value {
    fn ty(&self) -> Type {
        match self {
            Self::Constant(scalar, _) => (*scalar).into(),
            Self::Computed(ty, _) => ty.clone(),
            Self::Pointer(place) => Type::Pointer(place.ty.clone().into()),
            Self::Stored(place) => place.ty.clone(),
        }
    }
}

struct Lowering<'a> {
    unit: &'a Unit,
    module: Module,
    globals: HashMap<Token, Value>,
    /// The built-in variables, by their numbers.
    inputs: HashMap<u32, Id>,
    frame: Frame<'a>,
    /// It counts the instructions that must not run unless their branch is taken.
    effects: usize,
}

pub(crate) fn lower(unit: &Unit, options: &Options) -> Result<Vec<u32>> {
    let entry = unit.functions.get("entry").ok_or("there is no function `entry`")?;
    let (module, globals, inputs) = Default::default();
    let mut lowering =
        Lowering { unit, module, globals, inputs, frame: Frame::of(entry), effects: 0 };
    unit.tables.iter().try_for_each(|table| lowering.declare_table(table))?;
    if options.shared_bytes > 0 {
        lowering.declare_shared_memory(options.shared_bytes);
    }
    let ty = Type::Struct(entry.parameters.as_slice().into());
    let buffer = lowering.module.uniform_buffer(ty.size().div_ceil(16));
    let block =
        Value::Stored(Place { ty, at: Location::start_of(buffer, StorageClass::Uniform) }.into());
    for (name, _) in &entry.parameters {
        let parameter = lowering.member(block.clone(), name)?;
        lowering.frame.names.push((name.clone(), parameter));
    }
    lowering.function_body()?;
    Ok(lowering.module.finish(options))
}

impl Lowering<'_> {
    fn declare_table(&mut self, Declaration { name, ty, value }: &Declaration) -> Result<()> {
        let (Some((Type::Number(scalar, 1), _)), Some(Expr::List(items))) = (ty.part(0), value)
        else {
            return Err(format!("{name} must be an array of integers"));
        };
        let entries =
            items.iter().map(|it| Some(self.module.constant(scalar, it.constant()? as u64)));
        let entries = entries.collect::<Option<Vec<_>>>().ok_or("a table must be constant")?;
        let (ty_id, class) = (self.module.type_id(ty), StorageClass::Private);
        let value = self.module.declare(Op::ConstantComposite, Some(ty_id), &entries);
        let variable = self.module.variable(class, ty_id, Some(value));
        let at = Location::Variable { variable, class, indices: Vec::new() };
        self.globals.insert(name.clone(), Value::Stored(Place { ty: ty.clone(), at }.into()));
        Ok(())
    }

    fn declare_shared_memory(&mut self, bytes: usize) {
        let (vector, class) = (Type::Number(UINT, 4), StorageClass::Workgroup);
        let array = self.module.type_id(&Type::Array(vector.clone().into(), bytes.div_ceil(16)));
        let at = Location::start_of(self.module.variable(class, array, None), class);
        self.globals
            .insert("shared_memory".into(), Value::Pointer(Place { ty: vector, at }.into()));
    }

    /// The id of a value that has been read.
    fn id(&mut self, value: &Value) -> Result<Id> {
        match *value {
            Value::Constant(scalar, value) => Ok(self.module.constant(scalar, value as u64)),
            Value::Computed(_, id) => Ok(id),
            Value::Pointer(_) | Value::Stored(_) => {
                Err("only a global pointer can be stored".into())
            }
        }
    }

    fn compute(&mut self, op: Op, ty: Type, operands: &[&Value]) -> Result<Value> {
        let operands = operands.iter().map(|it| self.id(it)).collect::<Result<Vec<_>>>()?;
        Ok(self.compute_from_words(op, ty, &operands))
    }

    fn compute_from_words(&mut self, op: Op, ty: Type, operands: &[u32]) -> Value {
        let ty_id = self.module.type_id(&ty);
        Value::Computed(ty, self.module.compute(op, ty_id, operands))
    }
}
