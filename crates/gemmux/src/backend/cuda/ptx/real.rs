//! Floating-point registers, and elements as memory holds them.

use std::fmt;
use std::ops::{Add, Mul, Neg, Sub};

use super::{Long, Pred, Target, Word, target};
use crate::format::Float;

/// A register of an accumulator type. Arithmetic is IEEE's unless its name says otherwise, and is
/// never fused.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Real {
    Single(Word),
    Double(Long),
}

/// A register, or a constant that takes the type of the value beside it.
pub(crate) trait IntoReal {
    fn typed_like(self, other: Real) -> Real;
}

impl IntoReal for Real {
    fn typed_like(self, _: Real) -> Real {
        self
    }
}

impl IntoReal for f64 {
    fn typed_like(self, other: Real) -> Real {
        Real::constant(other.dtype(), self)
    }
}

impl Real {
    /// A register of `dtype`'s accumulator type, with no value yet.
    pub fn undefined(dtype: Float) -> Self {
        match dtype {
            Float::F64 => Self::Double(Long::fresh()),
            Float::F32 | Float::F16 | Float::Bf16 => Self::Single(Word::fresh()),
        }
    }

    /// A new register, which [`set`](Self::set) may change.
    pub fn constant(dtype: Float, value: f64) -> Self {
        let real = Self::undefined(dtype);
        match real {
            Self::Single(word) => word.set((value as f32).to_bits()),
            Self::Double(long) => emit!("mov.b64 {long}, {:#x};", value.to_bits()),
        }
        real
    }

    /// A copy, which [`set`](Self::set) may change.
    pub fn variable(self) -> Self {
        self.unary("mov")
    }

    pub fn dtype(self) -> Float {
        match self {
            Self::Single(_) => Float::F32,
            Self::Double(_) => Float::F64,
        }
    }

    /// The value's bits, with the low word first.
    pub fn words(self) -> Vec<Word> {
        match self {
            Self::Single(word) => vec![word],
            Self::Double(long) => long.halves().to_vec(),
        }
    }

    pub fn set(self, value: Self) {
        emit!("mov.{} {self}, {value};", self.dtype());
    }

    fn unary(self, instruction: &str) -> Self {
        let dtype = self.dtype();
        define!(Self::undefined(dtype), "{instruction}.{dtype} {}, {self};")
    }

    fn binary(self, instruction: &str, other: impl IntoReal) -> Self {
        let dtype = self.dtype();
        define!(
            Self::undefined(dtype),
            "{instruction}.{dtype} {}, {self}, {};",
            other.typed_like(self)
        )
    }

    /// `self * factor + term`, rounded once.
    pub fn mul_add(self, factor: impl IntoReal, term: impl IntoReal) -> Self {
        let (dtype, factor, term) = (self.dtype(), factor.typed_like(self), term.typed_like(self));
        define!(Self::undefined(dtype), "fma.rn.{dtype} {}, {self}, {factor}, {term};")
    }

    /// `self += a * b`, rounded once.
    pub fn accumulate(self, a: Self, b: Self) {
        emit!("fma.rn.{} {self}, {a}, {b}, {self};", self.dtype());
    }

    pub fn abs(self) -> Self {
        self.unary("abs")
    }

    /// The smaller value; NaN only if both are.
    pub fn min(self, other: impl IntoReal) -> Self {
        self.binary("min", other)
    }

    /// The larger value; NaN only if both are.
    pub fn max(self, other: Self) -> Self {
        self.binary("max", other)
    }

    /// The larger value; NaN if `self` is.
    pub fn at_least(self, limit: f64) -> Self {
        if self.dtype() == Float::F32 && target() >= Target::Sm80 {
            return self.binary("max.NaN", limit);
        }
        let limit = limit.typed_like(self);
        limit.or_else(self.below(limit), self)
    }

    fn compare(self, relation: &str, other: impl IntoReal) -> Pred {
        let dtype = self.dtype();
        define!(Pred::fresh(), "setp.{relation}.{dtype} {}, {self}, {};", other.typed_like(self))
    }

    /// The comparison is false if either value is NaN.
    pub fn below(self, other: impl IntoReal) -> Pred {
        self.compare("lt", other)
    }

    pub fn below_or_nan(self, other: impl IntoReal) -> Pred {
        self.compare("ltu", other)
    }

    /// `self` where `condition` holds, and `other` elsewhere.
    pub fn or_else(self, condition: Pred, other: impl IntoReal) -> Self {
        let (dtype, result) = (self.dtype(), Self::undefined(self.dtype()));
        define!(result, "selp.{dtype} {}, {self}, {}, {condition};", other.typed_like(self))
    }

    /// 2 to the power of an f32, within 2 units in the last place. Subnormal results become 0.
    pub fn approximate_exp2(self) -> Self {
        self.unary("ex2.approx.ftz")
    }

    /// The reciprocal, within 1 unit in the last place for f32 and to 20 bits for f64. Subnormal
    /// results become 0.
    pub fn approximate_reciprocal(self) -> Self {
        self.unary("rcp.approx.ftz")
    }

    /// The nearest value of an accumulator type.
    pub fn convert(self, dtype: Float) -> Self {
        let result = Self::undefined(dtype);
        match (self, result) {
            (Self::Single(_), Self::Double(_)) => emit!("cvt.f64.f32 {result}, {self};"),
            (Self::Double(_), Self::Single(_)) => emit!("cvt.rn.f32.f64 {result}, {self};"),
            _ => return self,
        }
        result
    }

    /// An f32 rounded to 11 significant bits.
    pub fn to_tf32(self) -> Self {
        self.unary("cvt.rna.tf32")
    }

    /// The f32 that is nearest to a signed integer.
    pub fn from_integer(integer: Word) -> Self {
        define!(Self::undefined(Float::F32), "cvt.rn.f32.s32 {}, {integer};")
    }

    /// An unsigned integer as an f32.
    pub fn from_count(count: Word) -> Self {
        define!(Self::undefined(Float::F32), "cvt.rn.f32.u32 {}, {count};")
    }
}

macro_rules! real_operators {
    ($($Trait:ident::$method:ident = $instruction:literal;)*) => {$(
        impl<T: IntoReal> $Trait<T> for Real {
            type Output = Real;

            fn $method(self, other: T) -> Real {
                self.binary($instruction, other)
            }
        }
    )*};
}

real_operators! {
    Add::add = "add.rn";
    Sub::sub = "sub.rn";
    Mul::mul = "mul.rn";
}

impl Neg for Real {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary("neg")
    }
}

impl fmt::Display for Real {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Single(word) => word.fmt(f),
            Self::Double(long) => long.fmt(f),
        }
    }
}

/// The first `count` elements in `words`, in their accumulator type.
pub(crate) fn unpack(dtype: Float, words: &[Word], count: u32) -> Vec<Real> {
    let element = |index: usize| match dtype {
        Float::F64 => Real::Double(Long::from_halves(words[2 * index], words[2 * index + 1])),
        Float::F32 => Real::Single(words[index]),
        Float::Bf16 if index.is_multiple_of(2) => Real::Single(words[index / 2] << 16),
        Float::Bf16 => Real::Single(words[index / 2] & 0xffff_0000),
        Float::F16 => {
            let (result, word, half) = (Word::fresh(), words[index / 2], index % 2);
            emit!(
                "{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, {word}; cvt.f32.f16 {result}, h{half}; }}"
            );
            Real::Single(result)
        }
    };
    (0..count as usize).map(element).collect()
}

/// `values` rounded to `dtype`, as memory holds them.
pub(crate) fn pack(dtype: Float, values: &[Real]) -> Vec<Word> {
    match dtype {
        Float::F32 | Float::F64 => values.iter().flat_map(|value| value.words()).collect(),
        Float::F16 | Float::Bf16 => {
            values.chunks(2).map(|pair| pack_pair(dtype, pair[0], pair[pair.len() - 1])).collect()
        }
    }
}

fn pack_pair(dtype: Float, low: Real, high: Real) -> Word {
    let word = Word::fresh();
    if target() >= Target::Sm80 {
        emit!("cvt.rn.{dtype}x2.f32 {word}, {high}, {low};");
    } else if dtype == Float::F16 {
        emit!("{{ .reg .b16 h<2>; cvt.rn.f16.f32 h0, {low}; cvt.rn.f16.f32 h1, {high};");
        emit!("mov.b32 {word}, {{h0, h1}}; }}");
    } else {
        return round_to_bf16(low) | (round_to_bf16(high) << 16);
    }
    word
}

/// Rounds to nearest, with ties to even, on GPUs that lack the instruction.
fn round_to_bf16(value: Real) -> Word {
    let bits = value.words()[0];
    let rounded = (bits + ((bits >> 16) & 1) + 0x7fff) >> 16;
    let is_nan = (bits & 0x7fff_ffff).above(f32::INFINITY.to_bits());
    is_nan.select(0x7fff, rounded)
}
