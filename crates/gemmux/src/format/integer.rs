//! The integer formats, and NumPy's rules for mixing them.

use super::DType;

/// An integer format, with its size in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Integer {
    Bool,
    Signed(usize),
    Unsigned(usize),
}

impl Integer {
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::Bool => 1,
            Self::Signed(size) | Self::Unsigned(size) => size,
        }
    }

    /// The bits, with a sign, that hold every value.
    pub fn bits(self) -> u32 {
        129 - self.limits()[1].leading_zeros()
    }

    /// The least value and the greatest.
    fn limits(self) -> [i128; 2] {
        match self {
            Self::Bool => [0, 1],
            Self::Signed(size) => [-1 << (8 * size - 1), (1 << (8 * size - 1)) - 1],
            Self::Unsigned(size) => [0, (1 << (8 * size)) - 1],
        }
    }

    /// Whether every value of `other` is one of this format.
    pub fn holds(self, other: Self) -> bool {
        let ([least, greatest], [low, high]) = (self.limits(), other.limits());
        least <= low && high <= greatest
    }

    /// The narrowest format that holds both. No integer holds `u64` and a signed one.
    pub fn promoted(self, other: Self) -> Option<DType> {
        use DType::*;
        let holds_both = |it: Self| it.holds(self) && it.holds(other);
        let mut narrowest_first = [Bool, I8, U8, I16, U16, I32, U32, I64, U64].into_iter();
        narrowest_first.find(|dtype| dtype.as_integer().is_some_and(holds_both))
    }

    pub fn nearest(self, value: f64) -> i128 {
        let [least, greatest] = self.limits();
        match self {
            Self::Bool => (value != 0.0).into(),
            _ => (value.round_ties_even() as i128).clamp(least, greatest),
        }
    }

    /// The part of an `i128`'s bytes that holds its lowest `size` bytes.
    fn low_bytes(self) -> std::ops::Range<usize> {
        if cfg!(target_endian = "big") { 16 - self.size()..16 } else { 0..self.size() }
    }

    /// Reads the value at the start of `bytes`.
    pub fn decode(self, bytes: &[u8]) -> i128 {
        let mut wide = [0; 16];
        wide[self.low_bytes()].copy_from_slice(&bytes[..self.size()]);
        let (value, spare) = (i128::from_ne_bytes(wide), 128 - 8 * self.size());
        match self {
            Self::Bool => (value != 0).into(),
            Self::Signed(_) => value << spare >> spare,
            Self::Unsigned(_) => value,
        }
    }

    /// Writes a value to the start of `bytes`. One that doesn't fit wraps around, or is true.
    pub fn encode(self, value: i128, bytes: &mut [u8]) {
        let value = if self == Self::Bool { (value != 0).into() } else { value };
        bytes[..self.size()].copy_from_slice(&value.to_ne_bytes()[self.low_bytes()]);
    }
}
