//! The types of a product whose operands differ in format.

use super::{DType, Decoder, Float};
use crate::error::{Error, error};

/// The types that hold both formats exactly, the narrowest first. `f64` is always among them.
#[inline]
fn common_types(a: DType, b: DType) -> impl Iterator<Item = Float> {
    a.decodes_to().iter().copied().filter(move |float| b.decodes_to().contains(float))
}

#[inline]
fn narrowest_common_type(a: DType, b: DType) -> Float {
    common_types(a, b).next().unwrap_or(Float::F64)
}

impl DType {
    /// The type of a product of this format and `other`, as NumPy promotes them: the narrowest that
    /// holds both exactly, or else `f64` or `c128`. An 8-bit float gives `f32` unless the other
    /// format is a wider float.
    ///
    /// ```
    /// use gemmux::DType;
    ///
    /// assert_eq!(DType::F32.promoted(DType::Bf16), DType::F32);
    /// assert_eq!(DType::F16.promoted(DType::Bf16), DType::F32);
    /// assert_eq!(DType::I8.promoted(DType::U8), DType::I16);
    /// assert_eq!(DType::C64.promoted(DType::I32), DType::C128);
    /// ```
    #[inline]
    #[must_use]
    pub fn promoted(self, other: Self) -> Self {
        let common = narrowest_common_type(self, other);
        if let (Some(one), Some(other)) = (self.as_integer(), other.as_integer()) {
            return one.promoted(other).unwrap_or(Self::F64);
        }
        if self.is_complex() || other.is_complex() {
            return common.complex();
        }
        match self.as_float().or(other.as_float()) {
            Some(_) => common.dtype(),
            None => common.accumulator().dtype(),
        }
    }

    /// The type in which products of this format are summed: `f32` for narrower floats, `i32` for
    /// narrower integers and `bool`, and otherwise itself.
    #[inline]
    #[must_use]
    pub fn accumulator(self) -> Self {
        match self.decoder() {
            Decoder::Float(float) => float.accumulator().dtype(),
            Decoder::Byte(_) => Self::F32,
            Decoder::Integer(integer) if integer.size() < 4 => Self::I32,
            Decoder::Integer(_) | Decoder::Complex(_) => self,
        }
    }
}

/// The types that kernels see in a legal product. For complex numbers they are those of the parts,
/// and for integers they mean nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Types {
    /// The narrowest type that holds A and B exactly, and from which kernels can write `output`.
    pub input: Float,
    pub output: Float,
    pub bias: Option<Float>,
}

impl Types {
    /// `None` if a value would be narrowed, or if C is wider than the accumulator.
    #[inline(always)]
    pub fn new(a: DType, b: DType, bias: Option<DType>, c: DType) -> Option<Self> {
        let Some(output) = c.as_float() else { return Self::of_complex_or_integers(a, b, bias, c) };
        let input = match a == b && a == c {
            true => output,
            false => input_for(a, b, output)?,
        };
        let is_held = |bias: DType| bias.decodes_to().contains(&input.accumulator());
        let bias = match bias {
            Some(bias) => Some(bias.as_float().filter(|_| is_held(bias))?),
            None => None,
        };
        Some(Self { input, output, bias })
    }

    #[inline(never)]
    fn of_complex_or_integers(a: DType, b: DType, bias: Option<DType>, c: DType) -> Option<Self> {
        let (promoted, part) = (a.promoted(b), c.decodes_to()[0].accumulator());
        let is_held = |bias: DType| match (c.as_integer(), bias.as_integer()) {
            (Some(c), Some(bias)) => c.holds(bias),
            (None, None) => bias.part().as_float().is_some() && bias.decodes_to().contains(&part),
            _ => false,
        };
        let is_legal = [promoted, promoted.accumulator()].contains(&c) && bias.is_none_or(is_held);
        let bias = bias.map(|bias| bias.part().as_float().unwrap_or(part));
        is_legal.then_some(Self { input: part, output: part, bias })
    }

    /// Why [`new`](Self::new) gave `None`.
    #[cold]
    pub fn refusal(a: DType, b: DType, bias: Option<DType>, c: DType) -> Error {
        let operands = if a == b { format!("{a} inputs") } else { format!("{a} times {b}") };
        let legal = |is_legal: &dyn Fn(DType) -> bool| {
            let types = DType::ALL.iter().filter(|&&dtype| is_legal(dtype));
            Vec::from_iter(types.map(|dtype| dtype.name())).join(" or ")
        };
        let (role, legal, actual) = match bias.filter(|_| Self::new(a, b, None, c).is_some()) {
            Some(bias) => ("bias", legal(&|bias| Self::new(a, b, Some(bias), c).is_some()), bias),
            None => ("result", legal(&|c| Self::new(a, b, None, c).is_some()), c),
        };
        error!(InvalidArgument, "the {role} of {operands} must be {legal}, not {actual}")
    }
}

/// The narrowest type that holds both formats, needs no wider accumulator than they do, and can be
/// written as `output`.
fn input_for(a: DType, b: DType, output: Float) -> Option<Float> {
    if !a.promoted(b).is_real_float() {
        return None;
    }
    let accumulator = narrowest_common_type(a, b).accumulator();
    let mut inputs = common_types(a, b).filter(|input| input.accumulator() == accumulator);
    inputs.find(|&input| output == input || output == accumulator)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn promotion_follows_numpy() {
        use DType::*;
        let floats = [(F16, F16, F16), (F16, F32, F32), (Bf16, F16, F32), (F64, Bf16, F64)];
        let integers = [(Bool, Bool, Bool), (Bool, I8, I8), (U32, I8, I64), (U64, I8, F64)];
        let mixed = [(U8, F16, F16), (I16, F16, F32), (I32, F32, F64), (U16, U8, U16)];
        let complex = [(C64, F16, C64), (C64, F64, C128), (C64, I16, C64), (C64, C128, C128)];
        for (a, b, promoted) in [floats, integers, mixed, complex].concat() {
            assert_eq!((a.promoted(b), b.promoted(a)), (promoted, promoted));
        }
    }

    #[test]
    fn nothing_is_narrowed() {
        use DType::{Bf16, F16, F32, F64};
        let input = |a, b, c| Types::new(a, b, None, c).unwrap().input;
        assert_eq!((input(F16, F16, F32), input(F32, Bf16, F32)), (Float::F16, Float::F32));
        let refusal = |a, b, bias, c| {
            assert_eq!(Types::new(a, b, bias, c), None);
            Types::refusal(a, b, bias, c).to_string()
        };
        assert_eq!(
            refusal(F32, F16, None, F16),
            "the result of f32 times f16 must be f32, not f16"
        );
        assert!(refusal(F16, F16, None, Bf16).ends_with("inputs must be f32 or f16, not bf16"));
        assert!(refusal(F32, F32, None, F64).ends_with("must be f32, not f64"));
        assert!(refusal(F32, F32, Some(F64), F32).starts_with("the bias of f32 inputs must be"));
    }
}
