//! The SIMT multiplier: outer products with IEEE FMAs. A warp's lanes are arranged 4 by 8.

use super::shared_tile::SharedTile;
use super::{Multiplier, Registers, Spec, serpentine};
use crate::backend::cuda::kernels::Fragment;
use crate::backend::cuda::ptx::*;

const LANES: [u32; 2] = [4, 8];

/// A thread's rows of one operand, in vectors of 16 bytes that alternate with those of other lanes.
struct ThreadRows {
    shared: SharedTile,
    first: Word,
    offsets: Vec<u32>,
    run: u32,
}

pub(crate) struct OuterProducts {
    tile_k: u32,
    operands: [ThreadRows; 2],
    sums: Vec<Vec<Real>>,
}

impl OuterProducts {
    pub fn new(spec: &Spec) -> Self {
        let (corner, warp_tile) = (spec.shape.warp_corner(), spec.shape.warp_tile());
        // Neighbouring lanes share their rows of B and alternate in A, so that pairs of lanes read
        // the same address. Shared memory then serves a 16-byte load in two passes instead of four.
        let position = [lane() % 2 + lane() / 16 * 2, lane() / 2 % 8];
        let operands = [0, 1].map(|side| {
            let shared = spec.shared_tile(side);
            let run = 16 / shared.dtype.size() as u32;
            let offset = |index| index / run * run * LANES[side] + index % run;
            let offsets = (0..warp_tile[side] / LANES[side]).map(offset).collect();
            ThreadRows { shared, first: corner[side] + position[side] * run, offsets, run }
        });
        let zeros =
            |_| operands[1].offsets.iter().map(|_| Real::constant(spec.input, 0.0)).collect();
        let sums = operands[0].offsets.iter().map(zeros).collect();
        Self { tile_k: spec.shape.tile_k, operands, sums }
    }
}

impl Multiplier for OuterProducts {
    fn k_blocks(&self) -> u32 {
        self.tile_k
    }

    fn load(&self, side: usize, tile: Word, k_block: u32) -> Vec<Real> {
        let ThreadRows { shared, first, ref offsets, run } = self.operands[side];
        let start = shared.offset(first, Word::ZERO);
        let vector = |&mn| {
            let address = shared.beyond(tile, start, mn, k_block);
            unpack(shared.dtype, &load(address, 16, Pred::ALWAYS), run)
        };
        offsets.iter().step_by(run as usize).flat_map(vector).collect()
    }

    fn multiply(&self, [a, b]: &Registers) {
        // Runs along the longer side reuse an operand register for the most instructions.
        let is_wide = b.len() > a.len();
        let orient = |(first, second)| if is_wide { (second, first) } else { (first, second) };
        let (along, across) = orient((a.len(), b.len()));
        for (row, col) in serpentine(along, across).map(orient) {
            self.sums[row][col].accumulate(a[row], b[col]);
        }
    }

    fn fragment(&self) -> Fragment {
        let [rows, cols] = &self.operands;
        Fragment {
            row: rows.first,
            col: cols.first,
            rows: rows.offsets.clone(),
            cols: cols.offsets.clone(),
            values: self.sums.clone(),
        }
    }
}
