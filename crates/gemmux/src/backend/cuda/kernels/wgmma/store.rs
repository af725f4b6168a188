//! The way of a tile from the registers to C. Each warp goes it alone, in chunks of 16 rows.

use std::ops::Range;

use super::realign::Rows;
use super::{Spec, Store};
use crate::backend::cuda::kernels::Axis;
use crate::backend::cuda::kernels::order::Tile;
use crate::backend::cuda::kernels::output::{Output, Patch};
use crate::backend::cuda::ptx::hopper::{
    TensorMap, one_lane, publish_shared_writes, wait_for_stores,
};
use crate::backend::cuda::ptx::matrix::store_matrices;
use crate::backend::cuda::ptx::memory::{shared_base, store};
use crate::backend::cuda::ptx::threads::{lane, sync_warp};
use crate::backend::cuda::ptx::{Flag, Real, Word, pack};

/// Where a warp's first rows are in C.
pub(super) struct Corner {
    pub tile: Tile,
    pub row: Word,
    pub col: Word,
    /// The warp's index in the block.
    pub warp: Word,
}

impl Corner {
    /// The thread's part of some columns of the `sums` for 64 rows, which start `row` further down.
    pub fn patch(&self, row: u32, cols: Range<u32>, sums: &[Real]) -> Patch {
        let indices = cols.start / 4..cols.end / 4;
        let sum = |half: u32, index: u32| sums[(index / 2 * 4 + half * 2 + index % 2) as usize];
        Patch {
            row: self.row + lane() / 4,
            col: self.col + cols.start + lane() % 4 * 2,
            rows: vec![row, row + 8],
            cols: indices.clone().map(|index| index / 2 * 8 + index % 2 - cols.start).collect(),
            values: [0, 1]
                .map(|half| indices.clone().map(|index| sum(half, index)).collect())
                .into(),
        }
    }
}

/// A chunk in shared memory, swizzled as the TMA expects for rows of its length.
pub(super) struct Buffer {
    pub start: Word,
    /// See [`Store::Tma`].
    axis: Axis,
    pub row_bytes: u32,
}

impl Buffer {
    pub fn offset(&self, row: Word, byte: Word) -> Word {
        let offset = row * self.row_bytes + byte;
        offset ^ ((offset >> 3) & (self.row_bytes - 16))
    }

    /// The address at a fixed distance from a lane's offset, with which it has no bit in common.
    fn beyond(&self, offset: Word, row: u32, byte: u32) -> Word {
        let further = self.offset(row.into(), byte.into());
        (offset ^ (further & 0x70)) + self.start + (further & !0x70)
    }
}

/// `sums` has the registers for each 64 rows.
pub(super) fn store_tile(spec: &Spec, output: &Output, corner: &Corner, sums: &[Vec<Real>]) {
    let (cols, chunk_bytes, buffers) = (spec.chunk_cols(), spec.chunk_bytes(), spec.buffers());
    let first_buffer =
        shared_base() + corner.warp * (buffers * chunk_bytes) + spec.buffers_offset();
    let chunks = (0..).step_by(64).zip(sums).flat_map(|(row, sums)| {
        (0..spec.shape.cols).step_by(cols as usize).map(move |col| (row, col, sums))
    });
    for (index, (row, col, sums)) in (0..).zip(chunks) {
        let patch = corner.patch(row, col..col + cols, sums);
        if spec.store == Store::Direct {
            output.write(&patch);
            continue;
        }
        let values = output.finish(&patch);
        let axis = if let Store::Tma(axis) = spec.store { axis } else { Axis::Depth };
        let row_bytes = axis.first(Spec::CHUNK_ROWS, cols).0 * spec.output.dtype.size() as u32;
        let buffer = |turn: u32| Buffer {
            start: first_buffer + turn % buffers * chunk_bytes,
            axis,
            row_bytes,
        };
        let fill_buffer = |turn| {
            sync_warp();
            fill(spec, &buffer(turn), &values);
        };
        let row = corner.row + row;
        if spec.store == Store::Staged {
            let rows = Rows { spec, output, first_buffer: &buffer(0), row, col: corner.col };
            rows.copy_out(col / cols, || fill_buffer(col / cols));
            continue;
        }
        // A tile starts again at the first buffer, which may have been used out of turn.
        let out_of_turn = index == 0 && !spec.chunks().is_multiple_of(buffers);
        wait_for_stores(if out_of_turn { 0 } else { buffers - 1 });
        fill_buffer(index);
        publish_shared_writes();
        sync_warp();
        let (along, across) = axis.first(row, corner.col + col);
        let place = [along, across, corner.tile.inner, corner.tile.outer + corner.tile.part];
        TensorMap::argument(spec.map_of_c()).store(buffer(index).start, place, one_lane());
    }
}

/// Shared memory must outlast the stores that read it.
pub(super) fn finish_stores(spec: &Spec) {
    if let Store::Tma(_) = spec.store {
        wait_for_stores(0);
    }
}

fn fill(spec: &Spec, buffer: &Buffer, values: &[Vec<Real>]) {
    let dtype = spec.output.dtype;
    let pair = |half: usize, index: u32| pack(dtype, &values[half][2 * index as usize..][..2]);
    let pairs = 0..spec.chunk_cols() / 8;
    if dtype.size() == 2 {
        let (along, across) = buffer.axis.first(lane() & 8, lane() / 16 * 8);
        let offset = buffer.offset(across + lane() % 8, along * 2);
        for index in pairs.step_by(2) {
            let words = [pair(0, index), pair(1, index), pair(0, index + 1), pair(1, index + 1)];
            let (along, across) = buffer.axis.first(0, 8 * index);
            let address = buffer.beyond(offset, across, 2 * along);
            store_matrices(address, words.map(|words| words[0]), buffer.axis == Axis::Lines);
        }
    } else {
        let offset = buffer.offset(lane() / 4, lane() % 4 * 8);
        for (index, half) in pairs.flat_map(|index| [(index, 0), (index, 1)]) {
            let address = buffer.beyond(offset, 8 * half, 32 * index);
            store(address, 8, &pair(half as usize, index), Flag::ALWAYS);
        }
    }
}
