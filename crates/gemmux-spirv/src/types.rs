//! The kernels' types, and their layout in memory.

use std::rc::Rc;

use crate::preprocessor::Token;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scalar {
    Bool,
    Signed(u32),
    Unsigned(u32),
    Float(u32),
    /// It serves only as the element of a matrix.
    Bfloat,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Type {
    Void,
    /// A scalar if it has one lane, and otherwise a vector.
    Number(Scalar, u32),
    Array(Rc<Type>, usize),
    Struct(Rc<[(Token, Type)]>),
    Pointer(Rc<Type>),
    /// A cooperative matrix, with its rows, its columns and its use.
    Matrix(Scalar, [u32; 3]),
}

pub(crate) const INT: Scalar = Scalar::Signed(32);
pub(crate) const UINT: Scalar = Scalar::Unsigned(32);
pub(crate) const ULONG: Scalar = Scalar::Unsigned(64);

impl Scalar {
    pub fn bits(self) -> u32 {
        match self {
            Self::Bool => 1,
            Self::Bfloat => 16,
            Self::Signed(bits) | Self::Unsigned(bits) | Self::Float(bits) => bits,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::Float(_) | Self::Bfloat)
    }

    /// The value that an integer has in this type.
    pub fn wrap(self, value: i128) -> i128 {
        let spare = i128::BITS - self.bits();
        match self {
            Self::Bool => (value != 0).into(),
            Self::Signed(_) => value << spare >> spare,
            Self::Unsigned(bits) => value & ((1 << bits) - 1),
            Self::Float(_) | Self::Bfloat => value,
        }
    }

    /// C's usual arithmetic conversions.
    pub fn common(self, other: Self) -> Self {
        let rank = |it: &Self| (it.is_float(), it.bits(), matches!(it, Self::Unsigned(_)));
        [self, other, INT].into_iter().max_by_key(rank).unwrap_or(INT)
    }
}

impl From<Scalar> for Type {
    fn from(scalar: Scalar) -> Self {
        Self::Number(scalar, 1)
    }
}

impl Type {
    /// The type with a name such as `float` or `ushort4`.
    pub fn named(name: &str) -> Option<Self> {
        let stem = name.strip_suffix(['2', '3', '4']).unwrap_or(name);
        let scalar = match stem {
            "void" => return Some(Self::Void),
            "bool" => Scalar::Bool,
            "char" => Scalar::Signed(8),
            "uchar" => Scalar::Unsigned(8),
            "ushort" => Scalar::Unsigned(16),
            "int" => INT,
            "uint" => UINT,
            "long" => Scalar::Signed(64),
            "ulong" | "size_t" => ULONG,
            "half" => Scalar::Float(16),
            "float" => Scalar::Float(32),
            "double" => Scalar::Float(64),
            "bfloat" => Scalar::Bfloat,
            _ => return None,
        };
        Some(Self::Number(scalar, name[stem.len()..].parse().unwrap_or(1)))
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Void | Self::Matrix(..) => 0,
            Self::Number(scalar, lanes) => (scalar.bits().div_ceil(8) * lanes) as usize,
            Self::Array(element, len) => element.size() * len,
            Self::Struct(members) => end_of(members).next_multiple_of(self.alignment()),
            Self::Pointer(_) => size_of::<u64>(),
        }
    }

    /// No operand is known to be aligned to more than 16 bytes.
    pub fn alignment(&self) -> usize {
        match self {
            Self::Array(element, _) => element.alignment(),
            Self::Struct(members) => members.iter().map(|it| it.1.alignment()).fold(1, usize::max),
            _ => self.size().clamp(1, 16),
        }
    }

    /// The type and the offset of a struct's member, an array's element or a vector's lane.
    pub fn part(&self, index: usize) -> Option<(Self, usize)> {
        let element = match self {
            Self::Struct(members) => {
                let ty = members.get(index)?.1.clone();
                let offset = end_of(&members[..index]).next_multiple_of(ty.alignment());
                return Some((ty, offset));
            }
            Self::Array(element, len) if index < *len => (**element).clone(),
            Self::Number(scalar, lanes @ 2..) if index < *lanes as usize => (*scalar).into(),
            _ => return None,
        };
        let offset = index * element.size();
        Some((element, offset))
    }

    /// The index of the part with this name.
    pub fn find(&self, name: &str) -> Option<usize> {
        match self {
            Self::Struct(members) => members.iter().position(|member| &*member.0 == name),
            _ => ["x", "y", "z", "w"].iter().position(|&lane| lane == name),
        }
    }
}

fn end_of(members: &[(Token, Type)]) -> usize {
    members.iter().fold(0, |end, (_, ty)| end.next_multiple_of(ty.alignment()) + ty.size())
}
