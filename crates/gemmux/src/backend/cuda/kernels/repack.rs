//! Copies A, with any strides, into C, whose rows are aligned and end in zeros.

use super::access::Run;
use super::arguments::{Slot, argument};
use super::order::Tile;
use crate::backend::cuda::ptx::memory::store;
use crate::backend::cuda::ptx::threads::{let_next_kernel_start, thread, wait_for_earlier_kernels};
use crate::backend::cuda::ptx::{Block, Word, exit_if};

pub(crate) const BLOCK: Block = Block::plain(256, 0, 1);

/// A thread copies one vector in each of its rows.
const ROWS: u32 = 4;
const VECTOR_BYTES: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Spec {
    pub element_bytes: u32,
}

impl Spec {
    fn vector(&self) -> u32 {
        VECTOR_BYTES / self.element_bytes
    }

    /// One for each thread.
    pub fn tiles(&self, rows: usize, cols: usize) -> [usize; 2] {
        [rows.div_ceil(ROWS as usize), cols.div_ceil(self.vector() as usize)]
    }
}

pub(super) fn generate(spec: &Spec, block: Word) {
    let item = block * BLOCK.threads + thread();
    let tile = Tile::locate(item);
    let (row, col) = (tile.row * ROWS, tile.col * spec.vector());
    let source = Slot::A.at(Slot::A.origin(&tile), row, col);
    let target = Slot::C.at(Slot::C.origin(&tile), row, col);
    let run = Run { element_bytes: spec.element_bytes, width: 1, stride: Slot::A.col_stride() };
    wait_for_earlier_kernels();
    let_next_kernel_start();
    exit_if(!item.below(Tile::items()));

    let load_row = |down: u32| {
        let inside = (row + down).below(argument!(m)).select(argument!(n) - col, 0);
        (run.load(source.step(down, Slot::A.row_stride()), spec.vector(), inside), inside)
    };
    for (down, (words, inside)) in (0..).zip((0..ROWS).map(load_row).collect::<Vec<_>>()) {
        store(target.step(down, Slot::C.row_stride()), VECTOR_BYTES, &words, inside.above(0));
    }
}
