//! The `wgmma` kernel's epilogue. Each warp stores its own rows, in chunks of 16, and never waits
//! for another.

use std::ops::Range;

use super::realign::Rows;
use super::rows::masked_corner;
use super::{Spec, Store};
use crate::backend::cuda::kernels::{Epilogue, Fragment, Major, Tile};
use crate::backend::cuda::ptx::*;
use crate::format::Float;

/// The position in C of a warp's first row and column.
pub(crate) struct Corner {
    pub tile: Tile,
    pub row: Word,
    pub col: Word,
    /// The warp's index in the block.
    pub warp: Word,
}

impl Corner {
    /// The thread's fragment of some columns of a 64-row block, whose accumulators are `sums` and
    /// which starts `row` rows further down.
    pub fn fragment(&self, row: u32, cols: Range<u32>, sums: &[Real]) -> Fragment {
        let indices = cols.start / 4..cols.end / 4;
        let sum = |half: u32, index: u32| sums[(index / 2 * 4 + half * 2 + index % 2) as usize];
        Fragment {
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
pub(crate) struct Buffer {
    pub start: Word,
    major: Major,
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

/// Runs the epilogue and stores the tile. `sums` has the accumulators of each 64-row block.
pub(crate) fn store_tile(spec: &Spec, epilogue: &Epilogue, corner: &Corner, sums: &[Vec<Real>]) {
    let (cols, chunk_bytes, buffers) = (spec.chunk_cols(), spec.chunk_bytes(), spec.buffers());
    let first_buffer =
        shared_base() + corner.warp * (buffers * chunk_bytes) + spec.buffers_offset();
    let chunks = (0..).step_by(64).zip(sums).flat_map(|(row, sums)| {
        (0..spec.cols_of_c()).step_by(cols as usize).map(move |col| (row, col, sums))
    });
    for (index, (row, col, sums)) in (0..).zip(chunks) {
        let starts = (col..spec.shape.cols).step_by(spec.cols_of_c() as usize);
        let fragments = starts.map(|start| corner.fragment(row, start..start + cols, sums));
        let fragment = fragments.reduce(Fragment::with_up).expect("a chunk is in the tile");
        if spec.store == Store::Direct {
            epilogue.write(&fragment);
            continue;
        }
        let values = epilogue.finish(&fragment);
        let major = if let Store::Tma(major) = spec.store { major } else { Major::ROW };
        let row_bytes = major.orient(Spec::CHUNK_ROWS, cols).0 * spec.epilogue.dtype.size() as u32;
        let start = |turn: u32| first_buffer + turn % buffers * chunk_bytes;
        let buffer = |turn| Buffer { start: start(turn), major, row_bytes };
        let fill_buffer = |turn| {
            sync_warp();
            fill(spec, &buffer(turn), &values);
        };
        let row = corner.row + row;
        if spec.store == Store::Staged {
            let rows = Rows { spec, epilogue, first_buffer: &buffer(0), row, col: corner.col };
            rows.copy_out(col / cols, || fill_buffer(col / cols));
            continue;
        }
        // Each tile starts at the first buffer, which the previous tile may have used last.
        let has_groups = spec.epilogue.grouping.has_grouped_rows();
        let period = if has_groups { spec.cols_of_c() / cols } else { spec.chunks() };
        let out_of_turn = index == 0 && !period.is_multiple_of(buffers);
        wait_for_stores(if out_of_turn { 0 } else { buffers - 1 });
        fill_buffer(index);
        publish_shared_writes();
        sync_warp();
        let (along, across) = major.orient(row, corner.col + col);
        let place = match has_groups {
            true => masked_corner(along, (across, corner.tile.end_row()), Spec::CHUNK_ROWS),
            false => [along, across, corner.tile.inner, corner.tile.outer + corner.tile.part],
        };
        TensorMap::argument(spec.map_of_c()).store(buffer(index).start, place, elect_one());
    }
}

/// Waits for the TMA's stores, because the block's shared memory must outlast them.
pub(crate) fn finish_stores(spec: &Spec) {
    if let Store::Tma(_) = spec.store {
        wait_for_stores(0);
    }
}

fn fill(spec: &Spec, buffer: &Buffer, values: &[Vec<Real>]) {
    let dtype = spec.epilogue.dtype;
    let pair = |half: usize, index: u32| pack(dtype, &values[half][2 * index as usize..][..2]);
    let pairs = 0..spec.chunk_cols() / 8;
    if matches!(dtype, Float::F16 | Float::Bf16) {
        let (along, across) = buffer.major.orient(lane() & 8, lane() / 16 * 8);
        let offset = buffer.offset(across + lane() % 8, along * 2);
        for index in pairs.step_by(2) {
            let words = [pair(0, index), pair(1, index), pair(0, index + 1), pair(1, index + 1)];
            let (along, across) = buffer.major.orient(0, 8 * index);
            let address = buffer.beyond(offset, across, 2 * along);
            store_matrices(address, words.map(|words| words[0]), buffer.major == Major::COLUMN);
        }
    } else {
        let pair_bytes = 2 * dtype.size() as u32;
        let offset = buffer.offset(lane() / 4, lane() % 4 * pair_bytes);
        for (index, half) in pairs.flat_map(|index| [(index, 0), (index, 1)]) {
            let address = buffer.beyond(offset, 8 * half, 4 * pair_bytes * index);
            store(address, pair_bytes, &pair(half as usize, index), Pred::ALWAYS);
        }
    }
}
