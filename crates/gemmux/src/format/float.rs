//! The types that kernels read, write and compute in.

use std::fmt;

use half::{bf16, f16};

use super::DType;

/// A floating-point type that kernels handle themselves. Adding a format never extends this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Float {
    F32,
    F64,
    F16,
    Bf16,
}

impl Float {
    pub const ALL: &[Self] = &[Self::F32, Self::F64, Self::F16, Self::Bf16];

    /// The format that stores this type as it is.
    pub const fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
            Self::F16 => DType::F16,
            Self::Bf16 => DType::Bf16,
        }
    }

    /// The complex format whose parts have this type's accumulator.
    #[inline]
    pub const fn complex(self) -> DType {
        if matches!(self, Self::F64) { DType::C128 } else { DType::C64 }
    }

    /// The name of its format, which PTX uses too.
    pub const fn name(self) -> &'static str {
        self.dtype().name()
    }

    /// The width of one element in bytes.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    /// The type in which products of this type are summed and the epilogue is computed.
    #[inline]
    pub const fn accumulator(self) -> Self {
        match self {
            Self::F64 => Self::F64,
            Self::F32 | Self::F16 | Self::Bf16 => Self::F32,
        }
    }

    /// Writes the nearest value of this type to the start of `bytes`.
    #[inline]
    pub fn encode(self, value: f64, bytes: &mut [u8]) {
        let bytes = &mut bytes[..self.size()];
        match self {
            Self::F32 => bytes.copy_from_slice(&(value as f32).to_ne_bytes()),
            Self::F64 => bytes.copy_from_slice(&value.to_ne_bytes()),
            Self::F16 => bytes.copy_from_slice(&f16::from_f32(rounded_to_odd(value)).to_ne_bytes()),
            Self::Bf16 => {
                bytes.copy_from_slice(&bf16::from_f32(rounded_to_odd(value)).to_ne_bytes())
            }
        }
    }

    /// Reads the value at the start of `bytes`.
    #[inline]
    pub fn decode(self, bytes: &[u8]) -> f64 {
        let bytes = &bytes[..self.size()];
        match self {
            Self::F32 => bytemuck::pod_read_unaligned::<f32>(bytes).into(),
            Self::F64 => bytemuck::pod_read_unaligned(bytes),
            Self::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).into(),
            Self::Bf16 => bytemuck::pod_read_unaligned::<bf16>(bytes).into(),
        }
    }
}

impl fmt::Display for Float {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.dtype().fmt(f)
    }
}

/// The value as an `f32` whose last bit is set if it is inexact, so that a second rounding to fewer
/// bits gives the nearest value. `half` ignores the low word of an `f64`, and then sees false ties.
#[inline]
fn rounded_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || !nearest.is_finite() {
        return nearest;
    }
    let is_beyond = f64::from(nearest).abs() > value.abs();
    f32::from_bits((nearest.to_bits() - u32::from(is_beyond)) | 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_beside_a_tie_are_encoded_as_the_nearest() {
        for (float, step) in [(Float::F16, 2_f64.powi(-10)), (Float::Bf16, 2_f64.powi(-7))] {
            let rounded = |value| {
                let mut bytes = [0; 2];
                float.encode(value, &mut bytes);
                float.decode(&bytes)
            };
            for nudge in [2_f64.powi(-23), 2_f64.powi(-50)] {
                assert_eq!(rounded(1.0 + step / 2.0 + nudge), 1.0 + step);
                assert_eq!(rounded(-1.0 - 1.5 * step + nudge), -1.0 - step);
            }
            assert_eq!(rounded(1.0 + step / 2.0), 1.0);
        }
    }
}
