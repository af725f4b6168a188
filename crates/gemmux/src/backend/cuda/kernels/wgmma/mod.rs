//! The kernel for compute capability 9.0. Each block stays for many tiles: one producer thread has
//! the TMA fill a ring of stages, and consumer warpgroups multiply them with `wgmma`.

mod consumer;
mod producer;
mod realign;
mod reroute;
mod ring;
mod spec;
mod store;

pub(crate) use spec::{Method, Shape, Spec, Store};

use self::ring::Ring;
use super::arguments::argument;
use super::order::Tile;
use super::pipelined;
use crate::backend::cuda::ptx::hopper::{
    WARPGROUP, claim_registers, cluster_rank, one_lane, release_registers, sync_cluster,
};
use crate::backend::cuda::ptx::threads::{
    WARP, block, blocks, let_next_kernel_start, sync_block, wait_for_earlier_kernels, warp,
};
use crate::backend::cuda::ptx::{Word, either, when};

const WARPS_IN_A_GROUP: u32 = WARPGROUP / WARP;

/// A block's share of the work. An item is one tile for each block of a cluster.
struct Assignment {
    first_item: Word,
    item_step: Word,
    /// The block's row and column in its cluster.
    position: [Word; 2],
}

impl Assignment {
    fn new(shape: &Shape) -> Self {
        let (size, down) = (shape.cluster_size(), shape.cluster[0]);
        let rank = if size > 1 { cluster_rank() } else { Word::ZERO };
        Self {
            first_item: block() / size,
            item_step: blocks() / size,
            position: [rank % down, rank / down],
        }
    }

    /// A consumer's first item, and the step to its next.
    fn items_of(&self, shape: &Shape, group: Word) -> (Word, Word) {
        match shape.alternates {
            true => (self.first_item + group * self.item_step, self.item_step * 2),
            false => (self.first_item, self.item_step),
        }
    }

    /// The block's first row and column of C.
    fn corner(&self, shape: &Shape, tile: &Tile) -> [Word; 2] {
        let (index, last) = ([tile.row, tile.col], [argument!(last_row), argument!(last_col)]);
        let block = |side: usize| index[side] * shape.cluster[side] + self.position[side];
        [0, 1].map(|side| (block(side) * shape.lines()[side]).min(last[side]))
    }
}

/// A split product leaves the tiles that it doubts to `fallback`.
pub(super) fn generate(spec: &Spec, fallback: Option<&pipelined::Spec>) {
    let shape = &spec.shape;
    let (warp, assignment, ring) = (warp(), Assignment::new(shape), Ring::new(spec));
    let in_producer = |body: &dyn Fn()| {
        when(warp.equals(shape.consumers * WARPS_IN_A_GROUP), || when(one_lane(), body));
    };
    in_producer(&|| producer::prefetch(spec, &assignment));
    ring.initialize();
    if shape.cluster_size() > 1 {
        sync_cluster()
    } else {
        sync_block()
    }
    wait_for_earlier_kernels();
    let_next_kernel_start();

    let registers = shape.registers();
    let consume = || {
        registers.inspect(|&(_, consumer)| claim_registers(consumer));
        consumer::run(spec, fallback, &assignment, &ring, warp);
    };
    let produce = || {
        registers.inspect(|&(producer, _)| release_registers(producer));
        in_producer(&|| producer::run(spec, &assignment, &ring));
    };
    either(warp.below(shape.consumers * WARPS_IN_A_GROUP), consume, produce);
}
