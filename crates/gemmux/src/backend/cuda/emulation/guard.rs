//! The guard in the epilogue: it undoes the scales, and finds the sums that need the fallback.

use super::record::*;
use crate::backend::cuda::kernels::{Fragment, Slot, Tile, argument};
use crate::backend::cuda::ptx::*;

/// The record of a row of A or a column of B, decoded.
pub(super) struct Record {
    /// The row's share of the bits of two powers of two, which together undo the scales.
    halves: [Word; 2],
    /// The number of its underflowed values. A sum must be larger for each of them to be kept.
    underflows: Real,
}

impl Record {
    pub fn decode(exponent: Word, status: Word) -> Self {
        let half = (exponent + 1) << 22;
        let rounded_down = half & f32::INFINITY.to_bits();
        let underflows = Real::from_count(status - 1)
            .or_else(status.below(ALWAYS_FALLS_BACK), f64::INFINITY)
            // A row of zeros gives exact sums with any finite row.
            .or_else(status.above(0), f64::from(f32::MIN));
        Self { halves: [rounded_down, half * 2 - rounded_down], underflows }
    }
}

/// Reads the records at `offsets` from `first`. Rows beyond the edge count as rows of zeros.
fn read_records(slot: Slot, tile: &Tile, first: Word, offsets: &[u32], total: Word) -> Vec<Record> {
    let (records, inside) = (slot.origin_of_part(tile).element(first, RECORD_BYTES), total - first);
    let decoded = |&offset| {
        let record =
            load(records.element(offset, RECORD_BYTES), RECORD_BYTES, inside.above(offset));
        Record::decode(record[0], record[1])
    };
    offsets.iter().map(decoded).collect()
}

pub(super) fn read_rows(tile: &Tile, fragment: &Fragment) -> Vec<Record> {
    read_records(Slot::RecordsOfA, tile, fragment.row, &fragment.rows, argument!(m))
}

/// Eight lanes hold each column, so the warp reads every record once and shuffles it to them.
///
/// As in the tensor cores' layouts, lane 0 must have the lowest column, and each of the fragment's
/// offsets must lead to the same group of 32 columns in all lanes.
fn read_columns(tile: &Tile, fragment: &Fragment) -> Vec<Record> {
    let (first, last) = (uniform(fragment.col), fragment.cols[fragment.cols.len() - 1]);
    let offsets: Vec<_> = (0..=last).step_by(WARP as usize).collect();
    let own = read_records(Slot::RecordsOfB, tile, first + lane(), &offsets, argument!(n));
    let own_offset = fragment.col - first;
    let column = |&offset: &u32| {
        let (decoded, reader) = (&own[(offset / WARP) as usize], own_offset + offset % WARP);
        let share = |word| shuffle(word, reader);
        Record {
            halves: decoded.halves.map(share),
            underflows: Real::Single(share(decoded.underflows.words()[0])),
        }
    };
    fragment.cols.iter().map(column).collect()
}

/// Returns the fragment's unscaled sums, and whether any thread at the barrier has a sum that needs
/// the fallback. `cross_sums` are the sums of the two cross products, before their scaling.
pub(super) fn unscale(
    tile: &Tile,
    (fragment, cross_sums): (&Fragment, &[Vec<Real>]),
    rows: &[Record],
    barrier: NamedBarrier,
) -> (Vec<Vec<Real>>, Pred) {
    let cols = read_columns(tile, fragment);
    let mut needs_fallback = Pred::constant(false);
    let mut values = fragment.values.clone();
    let per_underflow =
        Real::from_count(argument!(k)).approximate_reciprocal() * MIN_SUM_PER_UNDERFLOW;
    let cross_weight = (Real::from_count(argument!(k) + CROSS_SUM_EXTRA_K) * CROSS_SUM_FACTOR)
        .approximate_reciprocal();
    for ((row, sums), cross_sums) in rows.iter().zip(&mut values).zip(cross_sums) {
        let min_for_row = row.underflows * per_underflow;
        for ((col, sum), cross) in cols.iter().zip(sums).zip(cross_sums) {
            let min_sum = col.underflows.mul_add(per_underflow, min_for_row);
            needs_fallback =
                needs_fallback | sum.abs().max(cross.abs() * cross_weight).below_or_nan(min_sum);
            // The scale is applied in two halves, because the whole power may overflow f32 when the
            // result doesn't.
            let half = |index: usize| Real::Single(row.halves[index] + col.halves[1 - index]);
            *sum = *sum * half(0) * half(1);
        }
    }
    (values, barrier.any(needs_fallback))
}
