//! The end of a split product: undoing the scales, and finding the sums that can't be trusted.

use super::{
    CROSS_SUM_DEPTH, CROSS_SUM_FACTOR, LEAST_SUM_PER_FAINT_VALUE, NEVER_TRUSTED, RECORD_BYTES,
};
use crate::backend::cuda::kernels::Slot;
use crate::backend::cuda::kernels::arguments::argument;
use crate::backend::cuda::kernels::order::Tile;
use crate::backend::cuda::kernels::output::Patch;
use crate::backend::cuda::ptx::memory::load;
use crate::backend::cuda::ptx::threads::NamedBarrier;
use crate::backend::cuda::ptx::{Flag, Real, Word};

struct Line {
    exponent: Word,
    /// Its share of the least magnitude of a trusted sum.
    threshold: Real,
}

/// Lines beyond the edge count as zeros.
fn read_lines(slot: Slot, tile: &Tile, first: Word, offsets: &[u32], total: Word) -> Vec<Line> {
    let per_faint_value =
        Real::from_count(argument!(k)).approximate_reciprocal() * LEAST_SUM_PER_FAINT_VALUE;
    let (records, inside) = (slot.origin(tile).element(first, RECORD_BYTES), total - first);
    let line = |&offset| {
        let record =
            load(records.element(offset, RECORD_BYTES), RECORD_BYTES, inside.above(offset));
        let doubt = record[1];
        let threshold = (Real::from_count(doubt - 1) * per_faint_value)
            .or_else(doubt.below(NEVER_TRUSTED), f64::INFINITY)
            // Zeros make exact sums with any finite line.
            .or_else(doubt.above(0), f64::from(f32::MIN));
        Line { exponent: record[0], threshold }
    };
    offsets.iter().map(line).collect()
}

/// The patch's true sums, and whether any thread at the barrier has one in doubt. Their tile must
/// then go to the FMA kernel. `cross_sums` are the parts that have a low factor, before their scaling.
pub(in super::super) fn unscale(
    tile: &Tile,
    patch: &Patch,
    cross_sums: &[Vec<Real>],
    team: NamedBarrier,
) -> (Vec<Vec<Real>>, Flag) {
    let rows = read_lines(Slot::ScalesOfA, tile, patch.row, &patch.rows, argument!(m));
    let cols = read_lines(Slot::ScalesOfB, tile, patch.col, &patch.cols, argument!(n));
    let mut is_doubtful = Flag::constant(false);
    let mut values = patch.values.clone();
    let cross_weight = (Real::from_count(argument!(k) + CROSS_SUM_DEPTH) * CROSS_SUM_FACTOR)
        .approximate_reciprocal();
    for ((row, sums), cross_sums) in rows.iter().zip(&mut values).zip(cross_sums) {
        for ((col, sum), cross) in cols.iter().zip(sums).zip(cross_sums) {
            let is_small = |value: Real| value.abs().below_or_nan(row.threshold + col.threshold);
            is_doubtful = is_doubtful | (is_small(*sum) & is_small(*cross * cross_weight));
            // In two like halves, as the whole power may be beyond f32 while the result is not.
            let exponents = row.exponent + col.exponent + 2;
            let half = exponents / 2;
            *sum = *sum * Real::Single(half << 23) * Real::Single((exponents - half) << 23);
        }
    }
    (values, team.any(is_doubtful))
}
