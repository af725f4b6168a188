//! The persistent, warp-specialised kernel for compute capability 9.0.
//!
//! A block usually stays resident for many tiles. One [`producer`] thread has the TMA load k
//! tiles of A and B into a [`pipeline`] of stages in shared memory, where their rows of 128 bytes are
//! swizzled. One or two [`consumer`] warpgroups multiply the stages with `wgmma`, and then run the
//! epilogue. Two consumers either cooperate on a tile or take tiles in turn (ping-pong). The blocks
//! of a cluster multicast the operand that they share, or take [`slices`] of one tile's k.
//!
//! In a gated product, half of a stage's B is the gate's and half is `up`'s, so that each thread has
//! both sums of its elements. In a grouped one, a tile [loads](rows) and multiplies only the blocks of
//! rows that its group has.

mod consumer;
mod f64_mma;
mod pipeline;
mod producer;
mod reader;
mod realign;
mod rows;
mod slices;
mod spec;
mod store;

pub(crate) use consumer::{Consumer, Item, K_BLOCKS};
pub(crate) use pipeline::{Pipeline, PipelineState};
pub(crate) use producer::batch_position;
pub(crate) use reader::Reader;
pub(crate) use rows::{Level, MASKED_ROWS, Producer, RowLoader};
pub(crate) use spec::{Method, Shape, Spec, Store, cooperative, pingpong, sliced, tall};
pub(crate) use store::store_tile;

use super::{Items, Tile, argument};
use crate::backend::cuda::ptx::*;

const WARPS_PER_WARPGROUP: u32 = WARPGROUP / WARP;

/// A block's share of the work items. An item is one tile for each block of a cluster, or one for all
/// its slices.
pub(crate) struct TileScheduler {
    first_item: Word,
    item_step: Word,
    /// The block's row and column in its cluster.
    position: [Word; 2],
    /// The rows and columns of C in a block's tile.
    tile: [u32; 2],
    items: Items,
}

impl TileScheduler {
    fn new(spec: &Spec) -> Self {
        let (shape, tile) = (&spec.shape, [spec.shape.tile()[0], spec.cols_of_c()]);
        let (size, down) = (shape.cluster_size(), shape.cluster[0]);
        let rank = if shape.multicast_size() > 1 { cluster_rank() } else { Word::ZERO };
        let (first_item, item_step) = (block() / size, blocks() / size);
        Self {
            first_item,
            item_step,
            position: [rank % down, rank / down],
            tile,
            items: Items::PLAIN,
        }
    }

    /// A consumer's first item, and the step to its next.
    pub fn items_of(&self, shape: &Shape, warpgroup: Word) -> (Word, Word) {
        match shape.is_pingpong {
            true => (self.first_item + warpgroup * self.item_step, self.item_step * 2),
            false => (self.first_item, self.item_step),
        }
    }

    /// The row and column of C at which the block's tile starts.
    pub fn corner(&self, shape: &Shape, tile: &Tile) -> [Word; 2] {
        let (index, last) = ([tile.row, tile.col], [argument!(last_row), argument!(last_col)]);
        let block = |side: usize| index[side] * shape.cluster[side] + self.position[side];
        let [row, col] = [0, 1].map(|side| (block(side) * self.tile[side]).min(last[side]));
        [tile.row_at(row), col]
    }

    fn locate(&self, item: Word) -> Tile {
        self.items.locate(item, Tile::locate_in_triangle)
    }
}

/// Writes the kernel of a product that is not emulated.
pub(crate) fn generate(spec: &Spec) {
    generate_with(
        spec,
        || Pred::ALWAYS,
        |consumer, _| match spec.method {
            Method::F64Mma(input) => f64_mma::run(consumer, input),
            _ => consumer.run(),
        },
    );
}

/// Writes the kernel, with `consume` as the work of each consumer. The producer loads nothing unless
/// `is_needed` holds, which must be the same in all threads of a cluster.
pub(crate) fn generate_with(
    spec: &Spec,
    is_needed: impl FnOnce() -> Pred,
    consume: impl FnOnce(&Consumer<'_>, Pred),
) {
    let (shape, consumer_warps) = (&spec.shape, spec.shape.consumers * WARPS_PER_WARPGROUP);
    let (warp, scheduler, pipeline) = (warp(), TileScheduler::new(spec), Pipeline::new(spec));
    let is_producer = || warp.equals(consumer_warps);
    when(is_producer(), || when(elect_one(), || producer::prefetch(spec, &scheduler)));
    pipeline.initialize();
    match shape.multicast_size() {
        1 => sync_block(),
        _ => sync_cluster(),
    }
    wait_for_earlier_kernels();
    // Small blocks of the next kernel spread evenly only if they start before any of these has ended.
    if shape.blocks_per_sm > 1 {
        let_next_kernel_start();
    }

    let is_needed = is_needed();
    let items =
        Items::new(&spec.epilogue, shape.tile()[0] * shape.cluster[0], spec.block().threads);
    let (scheduler, registers) = (TileScheduler { items, ..scheduler }, spec.registers());
    let consume = || {
        registers.inspect(|&(_, consumer)| claim_registers(consumer));
        consume(&Consumer::new(spec, &scheduler, &pipeline, warp), is_needed);
    };
    let produce = || {
        registers.inspect(|&(producer, _)| release_registers(producer));
        let producer = Producer::new(spec.epilogue.grouping, shape.producers(), is_producer());
        when(is_needed, || {
            producer.at(Level::Kernel, || producer::run(spec, &scheduler, &pipeline, &producer))
        });
    };
    either(warp.below(consumer_warps), consume, produce);
}
