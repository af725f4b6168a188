//! The order of a launch's work: tiles of C, then parts of k, then the batch.

use std::mem::offset_of;

use super::arguments::{Arguments, argument};
use crate::backend::cuda::ptx::{Flag, Word};

/// Divides numbers below 2^31 by a multiplication, as a GPU has no integer division.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
struct Divisor<T = u32> {
    value: T,
    /// The lower 32 bits of `2^(32 + shift) / value`, rounded up.
    multiplier: T,
    shift: T,
}

impl Divisor {
    fn new(value: usize) -> Self {
        let value = value.max(1) as u64;
        let shift = value.next_power_of_two().ilog2();
        let multiplier = (1u64 << (32 + shift)).div_ceil(value) as u32;
        Self { value: value as u32, multiplier, shift }
    }
}

impl Divisor<Word> {
    fn argument(offset_in_order: usize) -> Self {
        let field =
            |offset| Word::argument(offset_of!(Arguments, order) + offset_in_order + offset);
        Self {
            value: field(offset_of!(Divisor, value)),
            multiplier: field(offset_of!(Divisor, multiplier)),
            shift: field(offset_of!(Divisor, shift)),
        }
    }

    fn or_else(self, condition: Flag, other: Self) -> Self {
        Self {
            value: condition.select(self.value, other.value),
            multiplier: condition.select(self.multiplier, other.multiplier),
            shift: condition.select(self.shift, other.shift),
        }
    }

    /// The quotient and the remainder.
    fn divide(self, number: Word) -> (Word, Word) {
        let quotient = (number.high_product(self.multiplier) + number) >> self.shift;
        (quotient, number - quotient * self.value)
    }
}

/// Tiles go column by column through a band of rows, so that those which run together share
/// their factors in the L2 cache.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Order {
    pub items: u32,
    whole_bands: u32,
    tiles: Divisor,
    parts: Divisor,
    inner: Divisor,
    band_tiles: Divisor,
    band_rows: Divisor,
    last_band_rows: Divisor,
}

impl Order {
    /// Keeps every index, with a launch's worth of overshoot, positive as a signed 32-bit number.
    pub const MOST_ITEMS: usize = 2_000_000_000;

    /// `None` if there are too many items.
    pub fn new(
        [rows, cols]: [usize; 2],
        band_rows: usize,
        parts: usize,
        [inner, outer]: [usize; 2],
    ) -> Option<Self> {
        let items = [cols, parts, inner, outer].into_iter().try_fold(rows, usize::checked_mul)?;
        let band_rows = band_rows.clamp(1, rows);
        (items <= Self::MOST_ITEMS).then(|| Self {
            items: items as u32,
            whole_bands: (rows / band_rows) as u32,
            tiles: Divisor::new(rows * cols),
            parts: Divisor::new(parts),
            inner: Divisor::new(inner),
            band_tiles: Divisor::new(band_rows * cols),
            band_rows: Divisor::new(band_rows),
            last_band_rows: Divisor::new(rows % band_rows),
        })
    }
}

/// One item of work. Rows and columns count tiles.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub row: Word,
    pub col: Word,
    pub part: Word,
    pub inner: Word,
    pub outer: Word,
}

impl Tile {
    pub fn items() -> Word {
        argument!(order.items)
    }

    pub fn locate(item: Word) -> Self {
        macro_rules! divisor {
            ($field:ident) => {
                Divisor::argument(offset_of!(Order, $field))
            };
        }
        let (rest, tile) = divisor!(tiles).divide(item);
        let (product, part) = divisor!(parts).divide(rest);
        let (outer, inner) = divisor!(inner).divide(product);
        let (band, in_band) = divisor!(band_tiles).divide(tile);
        let (band_rows, is_whole) = (divisor!(band_rows), band.below(argument!(order.whole_bands)));
        let (col, row) = band_rows.or_else(is_whole, divisor!(last_band_rows)).divide(in_band);
        Self { row: band * band_rows.value + row, col, part, inner, outer }
    }

    /// Where its part of k starts and ends.
    pub fn depth_range(&self) -> (Word, Word) {
        let part_depth = argument!(part_depth);
        let start = self.part * part_depth;
        (start, start + part_depth.min(argument!(k) - start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn multiplying_divides_exactly() {
        let most = Order::MOST_ITEMS as u32;
        for value in (1..200).chain([641, 4096, 50_257, 1 << 30, (1 << 30) + 1, most]) {
            let Divisor { multiplier, shift, .. } = Divisor::new(value as usize);
            let last_multiple = most / value * value;
            for number in
                [0, 1, value - 1, value, value + 1, last_multiple - 1, last_multiple, most]
            {
                let high = ((u64::from(number) * u64::from(multiplier)) >> 32) as u32;
                assert_eq!((high + number) >> shift, number / value, "{number} / {value}");
            }
        }
    }

    #[test]
    fn too_many_items_are_refused() {
        assert_eq!(
            Order::new([1000, 1000], 8, 2, [500, 2]).map(|order| order.items),
            Some(2e9 as u32)
        );
        assert!(Order::new([1000, 1000], 8, 2, [500, 3]).is_none());
        assert!(Order::new([1 << 40, 1 << 40], 8, 1, [1, 1]).is_none());
    }
}
