//! Split-K within a cluster, whose two blocks take the k tiles of one tile of C in turn.
//!
//! A product with few tiles is limited by what one multiprocessor can load. Two blocks that share out k
//! load less than two with half a tile each, and they add their sums without a workspace or a second launch.

use super::Spec;
use crate::backend::cuda::ptx::*;
use crate::format::Float;

const VECTOR_BYTES: u32 = 16;

/// Each block gets the totals of every other warp. The result tells whether this warp has them.
///
/// The sums pass through the stages, so the block must have no further tile.
pub(super) fn add_slices(spec: &Spec, warp: Word, sums: &[Real]) -> Pred {
    let (owner, vectors) = (warp % 2, sums.as_chunks::<4>().0);
    let warp_bytes = vectors.len() as u32 * WARP * VECTOR_BYTES;
    assert!(2 * spec.shape.consumers * warp_bytes <= spec.buffers_offset(), "too few stages");
    let first = shared_base() + warp / 2 * warp_bytes + lane() * VECTOR_BYTES;
    let offsets = (0..).step_by((WARP * VECTOR_BYTES) as usize).zip(vectors);
    let has_totals = owner.equals(cluster_rank());
    sync_cluster();
    when(!has_totals, || {
        for (offset, values) in offsets.clone() {
            let place = Remote::new(first + offset, owner);
            store(place, VECTOR_BYTES, &pack(Float::F32, values), Pred::ALWAYS);
        }
    });
    sync_cluster_memory();
    when(has_totals, || {
        for (offset, values) in offsets {
            let others = unpack(Float::F32, &load(first + offset, VECTOR_BYTES, Pred::ALWAYS), 4);
            values.iter().zip(others).for_each(|(&sum, other)| sum.set(sum + other));
        }
    });
    has_totals
}
