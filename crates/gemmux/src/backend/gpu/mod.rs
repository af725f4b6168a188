//! What the GPU back ends have in common.

mod combine;
mod grid_batch;
mod pool;
mod split_k;

pub(super) use combine::CombineArguments;
#[cfg(feature = "cuda")]
pub(super) use combine::Step;
pub(super) use grid_batch::GridBatch;
pub(super) use pool::{Pool, Pooled};
pub(super) use split_k::SplitK;

/// A pool keeps this many staging buffers, which is more than there are copy threads.
#[cfg(any(feature = "cuda", feature = "opencl", feature = "vulkan"))]
pub(super) const MAX_IDLE_STAGING_BUFFERS: usize = 32;

/// The rounds that `slots` blocks at a time need to get through `blocks`.
pub(super) fn waves(blocks: usize, slots: usize) -> usize {
    blocks.div_ceil(slots.max(1))
}
