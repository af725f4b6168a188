//! The record of each row of a split operand, which the split kernel writes and the guard reads.
//!
//! Its first word is the row's exponent. Its second is the row's *status*: 0 for a row of zeros,
//! [`ALWAYS_FALLS_BACK`] or more for a special row, and otherwise 1 more than the number of values
//! that underflowed in f16.

use crate::backend::cuda::ptx::*;

pub(super) const RECORD_BYTES: u32 = 8;

/// A record holds the biased exponent of the row's largest value less this, and at least 0.
pub(super) const EXPONENT_OFFSET: u32 = 15;

/// The biased exponent of the scale for a record whose exponent is 0.
pub(super) const LARGEST_SCALE_EXPONENT: u32 = 253;

/// A nonzero value has underflowed if it is below this once scaled: its planes have lost bits.
pub(super) const UNDERFLOW_THRESHOLD: f64 = 1.0 / 8192.0;

/// An underflowed value makes a scaled product wrong by less than 2^-19. A sum has thus lost less
/// than a quarter of the promised bound if its magnitude is this much, over k, for each underflow.
pub(super) const MIN_SUM_PER_UNDERFLOW: f64 = 64.0;

/// A sum that has cancelled says little about the size of its terms, so the guard also looks at the
/// cross sum. That is at most 3 times the terms' magnitudes, plus 2 for each underflow. It is
/// therefore enough if the cross sum is `(k + 64) / 16` times what the sum would need to be.
pub(super) const CROSS_SUM_EXTRA_K: u32 = 64;
pub(super) const CROSS_SUM_FACTOR: f64 = 1.0 / 16.0;

/// From this recorded exponent on, an underflowed value may be an integer, which must stay exact.
pub(super) const INTEGER_UNDERFLOW_EXPONENT: u32 = 127 + 28 - EXPONENT_OFFSET;

/// The status of a row with Inf or NaN, or with underflowed integers. It is also that of a row whose
/// only nonzero value is a power of two, because products with such a row must be exact.
pub(super) const ALWAYS_FALLS_BACK: u32 = 1 << 30;

/// `largest` is the bits of the row's largest magnitude.
pub(super) fn recorded_exponent(largest: Word) -> Word {
    ((largest >> 23) - EXPONENT_OFFSET).max(0)
}

pub(super) fn scale_of(exponent: Word) -> Real {
    Real::Single((Word::from(LARGEST_SCALE_EXPONENT) - exponent) << 23)
}

/// Whether the row selects, or is not finite.
pub(super) fn is_special(largest: Word, nonzeros: Word) -> Pred {
    const FRACTION_BITS: u32 = 0x007f_ffff;
    (nonzeros.equals(1) & (largest & FRACTION_BITS).equals(0)) | largest.above(f32::MAX.to_bits())
}
