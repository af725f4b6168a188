//! The tensor-core multiplier, with `mma.sync` on compute capability 7.5 and later.
//!
//! Both operands are read in blocks of 16 rows, which give each lane four registers: one for each
//! half of the rows and each half of the k block.

use super::shared_tile::SharedTile;
use super::{Multiplier, Registers, Spec, Unit, serpentine};
use crate::backend::cuda::kernels::{Fragment, Major};
use crate::backend::cuda::ptx::*;
use crate::format::Float;

const BLOCK_ROWS: u32 = 16;

/// Four accumulators for each 16 rows and each 8 columns of a warp's tile.
pub(crate) type Sums = Vec<Vec<[Real; 4]>>;

/// A warp's rows of one operand.
struct WarpRows {
    shared: SharedTile,
    first: Word,
    count: u32,
    /// The halves of the rows and of k, in the order in which `mma.sync` takes them.
    halves: [(u32, u32); 4],
    /// The offset at which the lane reads in the first block.
    start: Word,
    /// Whether the elements have 16 bits, so that `ldmatrix` can load them.
    uses_ldmatrix: bool,
}

pub(crate) struct TensorCores {
    spec: Spec,
    /// The type that the instruction takes.
    dtype: Float,
    operands: [WarpRows; 2],
    pub sums: Sums,
}

impl WarpRows {
    fn new(spec: &Spec, side: usize) -> Self {
        let (shared, first) = (spec.shared_tile(side), spec.shape.warp_corner()[side]);
        let halves = [[(0, 0), (1, 0), (0, 1), (1, 1)], [(0, 0), (0, 1), (1, 0), (1, 1)]][side];
        let uses_ldmatrix = matches!(shared.dtype, Float::F16 | Float::Bf16);
        let (mn, k) = if uses_ldmatrix {
            let (row, odd, late) = (lane() % 8, lane() & 8, lane() / 16 * 8);
            let (mn, k) = if side == 0 { (odd, late) } else { (late, odd) };
            if shared.major == Major::K { (mn + row, k) } else { (mn, k + row) }
        } else {
            (lane() / 4, lane() % 4)
        };
        let (count, start) = (spec.shape.warp_tile()[side], shared.offset(first + mn, k));
        Self { shared, first, count, halves, start, uses_ldmatrix }
    }

    fn load_block(&self, base: Word, mn: u32, k: u32) -> [Real; 4] {
        let SharedTile { dtype, major, .. } = self.shared;
        let address = |mn, k| self.shared.beyond(base, self.start, mn, k);
        if self.uses_ldmatrix {
            return load_matrices(address(mn, k), major == Major::Mn).map(Real::Single);
        }
        self.halves.map(|(i, j)| load_real(address(mn + 8 * i, k + 4 * j), dtype))
    }
}

/// A set of accumulators for a warp's tile, all 0.
pub(crate) fn zeros(spec: &Spec, dtype: Float) -> Sums {
    let [rows, cols] = spec.shape.warp_tile();
    let row = |_| (0..cols / 8).map(|_| [(); 4].map(|()| Real::constant(dtype, 0.0))).collect();
    (0..rows / BLOCK_ROWS).map(row).collect()
}

impl TensorCores {
    pub fn new(spec: &Spec) -> Self {
        let dtype = if spec.unit == Unit::WideMma { Float::F64 } else { spec.input };
        let operands = [0, 1].map(|side| WarpRows::new(spec, side));
        Self { spec: *spec, dtype, operands, sums: zeros(spec, dtype) }
    }

    /// The k of one instruction.
    fn block_k(&self) -> u32 {
        match self.dtype {
            Float::F16 | Float::Bf16 => 16,
            Float::F32 | Float::F64 => 8,
        }
    }

    /// Builds a fragment. For each element, `value` gets a function that picks that element from
    /// a set of accumulators.
    pub fn fragment_of(&self, value: impl Fn(&dyn Fn(&Sums) -> Real) -> Real) -> Fragment {
        let [rows, cols] = &self.operands;
        let total = |row: usize, col: usize| {
            value(&|sums: &Sums| sums[row / 2][col / 2][row % 2 * 2 + col % 2])
        };
        let row = |row| (0..cols.count as usize / 4).map(|col| total(row, col)).collect();
        let fragment = Fragment {
            row: rows.first + lane() / 4,
            col: cols.first + lane() % 4 * 2,
            rows: (0..rows.count).step_by(8).collect(),
            cols: (0..cols.count).step_by(8).flat_map(|col| [col, col + 1]).collect(),
            values: (0..rows.count as usize / 8).map(row).collect(),
        };
        if self.spec.epilogue.width == 4 { gather_columns(fragment, cols) } else { fragment }
    }
}

impl Multiplier for TensorCores {
    fn k_blocks(&self) -> u32 {
        self.spec.shape.tile_k / self.block_k()
    }

    /// The assemblers of CUDA 12.9 and 13.0 don't wait for an f64 `mma` at the end of a loop before
    /// one at its start adds to the same accumulators. Loading B only there keeps the two apart.
    fn operands_loaded_ahead(&self) -> usize {
        if self.dtype == Float::F64 { 1 } else { 2 }
    }

    fn load(&self, side: usize, tile: Word, k_block: u32) -> Vec<Real> {
        let rows = &self.operands[side];
        let plane = |plane| {
            let base = tile + plane * rows.shared.bytes();
            let block = move |mn| rows.load_block(base, mn, k_block * self.block_k());
            (0..rows.count).step_by(BLOCK_ROWS as usize).flat_map(block)
        };
        (0..self.spec.planes()).flat_map(plane).collect()
    }

    fn multiply(&self, registers: &Registers) {
        let as_input = |value: &Real| match self.dtype {
            Float::F32 => value.to_tf32(),
            Float::F64 => value.convert(Float::F64),
            Float::F16 | Float::Bf16 => *value,
        };
        let [a, b]: Registers = registers.each_ref().map(|it| it.iter().map(as_input).collect());
        // An instruction takes both halves of the k block, or on Turing one.
        let halves = if self.spec.unit == Unit::TuringMma { 1 } else { 2 };
        for half in (0..2).step_by(halves) {
            for (row, col) in serpentine(self.sums.len(), self.sums[0].len()) {
                let (a, b) =
                    (&a[4 * row + 2 * half..][..2 * halves], &b[2 * col + half..][..halves]);
                mma(self.dtype, &self.sums[row][col], a, b);
            }
        }
    }

    fn fragment(&self) -> Fragment {
        self.fragment_of(|pick| pick(&self.sums).convert(self.spec.input.accumulator()))
    }
}

/// Shuffles accumulators so that each lane holds four consecutive columns instead of two. A row's
/// four lanes then store a whole 32-byte sector of 16-bit elements.
///
/// Of each 16 columns, even lanes take their neighbour's share of the first 8, and odd lanes take
/// their neighbour's share of the last 8.
fn gather_columns(fragment: Fragment, cols: &WarpRows) -> Fragment {
    let is_even = (lane() % 2).equals(0);
    let gather = |sums: &[Real]| {
        let traded = [0, 1].map(|i| shuffle_xor(sums[2 + i].or_else(is_even, sums[i]), 1));
        let first = [0, 1].map(|i| sums[i].or_else(is_even, traded[i]));
        let last = [0, 1].map(|i| traded[i].or_else(is_even, sums[2 + i]));
        [first, last].concat()
    };
    let gather_row = |row: &Vec<Real>| row.chunks(4).flat_map(gather).collect();
    Fragment {
        col: cols.first + lane() % 2 * 8 + (lane() & 2) * 2,
        cols: (0..cols.count).step_by(BLOCK_ROWS as usize).flat_map(|col| col..col + 4).collect(),
        values: fragment.values.iter().map(gather_row).collect(),
        ..fragment
    }
}
