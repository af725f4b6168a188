//! f32 as two f16 parts, so that tensor cores can multiply it. docs/precision.md has the argument.
//!
//! Each line of a factor is scaled by a power of two that puts its largest value just under 2^15.
//! Then `x = high + low / 2^11` to 23 bits, unless `x` is *faint*. A line's record holds its
//! exponent and its *doubt*, from which the product tells which sums to leave to its fallback.
//! Where k is split, each part of a line counts as a line of its own.

mod error;
mod guard;
#[cfg(test)]
mod model;
mod pass;

pub(crate) use error::{TERMS, expected_error, sgemm_error};
pub(super) use guard::unscale;
pub(super) use pass::generate;
pub(crate) use pass::{Pass, Spec};

/// Keeps the low part out of f16's subnormal range.
pub(super) const LOW_PART_SCALE: f64 = 2048.0;

/// A line's exponent, and its doubt.
pub(crate) const RECORD_BYTES: u32 = 8;

/// Below this depth, the split's own error would be above that of multiply-adds in f32.
pub(crate) const LEAST_DEPTH: usize = 256;

/// Keeps a count of faint values below [`NEVER_TRUSTED`].
pub(crate) const MOST_DEPTH: usize = 1 << 29;

/// A record holds the biased exponent of the line's largest value less this, and at least 0.
const EXPONENT_OFFSET: u32 = 15;

/// The biased exponent of the scale for a record that holds 0.
const LARGEST_SCALE_EXPONENT: u32 = 253;

/// A scaled value that is below this, but was not 0, has lost bits.
const FAINT: f64 = 1.0 / 8192.0;

/// A faint value is off by under 2^-19 in any product. A sum whose magnitude is this much, over k,
/// for each faint value in its lines has thus lost less than a quarter of the promised bound.
const LEAST_SUM_PER_FAINT_VALUE: f64 = 64.0;

/// A sum that has cancelled says little of its terms, so its cross sum may vouch for it. That is at
/// most 3 times the terms' magnitudes, plus 2 for each faint value. It is therefore enough if it is
/// `(k + 64) / 16` times what the sum would need to be.
const CROSS_SUM_DEPTH: u32 = 64;
const CROSS_SUM_FACTOR: f64 = 1.0 / 16.0;

/// From this recorded exponent on, even a faint value may be an integer, which must stay exact.
const EXPONENT_OF_FAINT_INTEGERS: u32 = 127 + 28 - EXPONENT_OFFSET;

/// Doubt is 0 for a line of zeros, and else 1 more than its faint values. It is this or more for a
/// line with Inf or NaN, with faint integers, or with one power of two, whose products are exact.
const NEVER_TRUSTED: u32 = 1 << 30;
