//! The tiles that a split product doubts. A consumer marks them as it goes, and multiplies them with
//! the fallback in the end, when the ring's memory is free.

use super::{Assignment, Spec};
use crate::backend::cuda::kernels::Slot;
use crate::backend::cuda::kernels::arguments::argument;
use crate::backend::cuda::kernels::order::Tile;
use crate::backend::cuda::kernels::pipelined::{self, Bench, redo_tile};
use crate::backend::cuda::ptx::hopper::WARPGROUP;
use crate::backend::cuda::ptx::memory::{load, shared_base, store};
use crate::backend::cuda::ptx::threads::{NamedBarrier, thread};
use crate::backend::cuda::ptx::{Flag, Long, Word, for_each, when};

/// The barriers before it keep the consumers' turns.
const FIRST_BARRIER: u32 = 3;

/// One consumer's marks.
pub(super) struct Doubts<'a> {
    spec: &'a Spec,
    assignment: &'a Assignment,
    group: Word,
    has_any: Word,
}

impl<'a> Doubts<'a> {
    pub fn new(spec: &'a Spec, assignment: &'a Assignment, group: Word) -> Self {
        Self { spec, assignment, group, has_any: Word::ZERO.variable() }
    }

    /// For the consumer's threads.
    pub fn barrier(&self) -> NamedBarrier {
        NamedBarrier { id: self.group + FIRST_BARRIER, threads: WARPGROUP }
    }

    /// Where the consumer's share of a tile starts in C.
    fn corner(&self, tile: &Tile) -> [Word; 2] {
        let [row, col] = self.assignment.corner(&self.spec.shape, tile);
        [row + self.spec.shape.first_row_of(self.group), col]
    }

    /// The mark's address, and whether there is one: a share may lie wholly outside C.
    fn mark_of(&self, tile: &Tile) -> (Long, Flag) {
        let (shape, [row, col]) = (&self.spec.shape, self.corner(tile));
        let marks = Slot::Notes.origin_of_part(tile);
        let mark = Slot::Notes.at(marks, row / shape.consumer_rows, col / shape.cols);
        (mark, row.below(argument!(m)) & col.below(argument!(n)))
    }

    pub fn note(&self, tile: &Tile, is_doubtful: Flag) {
        let ((mark, is_inside), doubt) = (self.mark_of(tile), is_doubtful.select(1, 0));
        store(mark, 4, &[doubt], is_inside & (thread() % WARPGROUP).equals(0));
        self.has_any.set(self.has_any | doubt);
    }

    pub fn redo(&self, fallback: &pipelined::Spec) {
        let (shape, bytes) = (&self.spec.shape, fallback.block().shared_bytes);
        assert!(shape.consumers * bytes <= self.spec.buffers_offset(), "the ring is too small");
        // Once all consumers are here, every copy into the ring has landed and been read.
        let id = (FIRST_BARRIER + shape.consumers).into();
        NamedBarrier { id, threads: shape.consumers * WARPGROUP }.wait();
        when(self.has_any.above(0), || {
            let bench =
                Bench { shared: shared_base() + self.group * bytes, barrier: self.barrier() };
            let (first_item, item_step) = self.assignment.items_of(shape, self.group);
            for_each(first_item, Tile::items(), item_step, |item| {
                let tile = Tile::locate(item);
                let (mark, is_inside) = self.mark_of(&tile);
                // The barrier also waits for the threads that still read the tile before.
                let is_marked = bench.barrier.any(load(mark, 4, is_inside)[0].above(0));
                when(is_marked, || redo_tile(fallback, &tile, self.corner(&tile), bench));
            });
        });
    }
}
