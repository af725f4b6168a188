//! The products by quantised weights that kernels decode themselves. The others are decoded by
//! panels first.

use gemmux_quantised::{Codes, Encoding, Factor, Offset, TileLayout};

use super::MAX_PASSES_OVER_B;
use crate::backend::ranking::Catalogue;
use crate::backend::shader::{Hardware, Method, Program, Tile, Units};
use crate::format::{Float, Quantisation};
use crate::problem::{Alignment, ByWeights, Matrix, Problem, Role};

/// Taller micro-tiles would leave too few registers for a unit of codes.
const MAX_GEMV_ROWS: usize = 4;

/// Each encoding is compiled apart, so only tiles of this height decode.
const TILE_ROWS: usize = 32;

/// A tile decodes each weight again for every [`TILE_ROWS`] rows. Beyond about this many, that
/// should cost more than writing and reading a decoded panel. Nobody has measured it.
const MAX_ROWS: usize = 256;

const INT8_ROWS: Encoding = Encoding {
    codes: Codes::Integer { bits: 8, zero: 128 },
    group: Encoding::WHOLE_ROW,
    factor: Factor::F32,
    offset: Offset::None,
};

/// No sum of this many products of bytes overflows 32 bits.
const MAX_INT8_TERMS: usize = (1 << 17) - 1;

/// Whether the method has a loader for the weights, and may be the fastest.
pub(super) fn suits(method: Method, problem: &Problem) -> bool {
    let Some(ByWeights { problem, weights, .. }) = problem.by_weights() else { return false };
    // The batch counts as rows, because it shares the weights.
    let all_rows = problem.batch.len() * problem.m();
    let has_loader = match method {
        Method::Gemv { rows } => rows <= MAX_GEMV_ROWS && all_rows <= MAX_PASSES_OVER_B * rows,
        Method::Tile(tile @ Tile { units: Units::Cooperative(it), .. }) => {
            it.decodes_weights(tile)
                && !weights.layout.is_permuted
                && (problem.is_invariant || all_rows <= MAX_PASSES_OVER_B * tile.m)
        }
        Method::Tile(tile) => {
            let has_a_quad_for_each_thread = tile.k * tile.n == 16 * tile.threads();
            tile.m == TILE_ROWS
                && has_a_quad_for_each_thread
                && !weights.layout.is_permuted
                && (problem.is_invariant || (MAX_GEMV_ROWS + 1..=MAX_ROWS).contains(&all_rows))
        }
        _ => false,
    };
    has_loader
        && problem.input != Float::F64
        && problem.alignment.b == Alignment::MAX
        && !weights.is_blocks
}

/// Whether both operands are whole matrices of int8 with one scale for each row, and have enough rows
/// that a tile beats decoding one of them.
pub(super) fn suits_int8(problem: &Problem) -> bool {
    let is_readable = |(stored, matrix): (Option<Quantisation>, Matrix)| {
        stored.is_some_and(|it| {
            let TileLayout { encoding, is_permuted, .. } = it.layout;
            let whole = Matrix::new((matrix.rows, it.row_stride() as isize), (it.layout.cols(), 1));
            encoding == INT8_ROWS && !is_permuted && !it.is_blocks && matrix == whole
        })
    };
    problem.quantised.into_iter().zip([problem.a, problem.b.transposed()]).all(is_readable)
        && problem.batch.len() == 1
        && problem.m().min(problem.n()) > MAX_GEMV_ROWS
        && problem.k() <= MAX_INT8_TERMS
        && [problem.alignment.a, problem.alignment.b] == [Alignment::MAX; 2]
}

/// The bounds on the GEMV kernel's lanes. Four micro-tiles side by side read 64 bytes at a time,
/// and with eight lanes a subgroup keeps to one tile of the weights.
pub(super) fn lanes(program: Program) -> [usize; 2] {
    [8, program.threads / 4]
}

impl Hardware {
    /// Implements [`Backend::reads`](crate::backend::Backend::reads).
    pub fn reads(&self, problem: &Problem, role: Role) -> bool {
        let has_plan = || self.kernels().any(|it| self.unsplit_plan(it.method, problem).is_some());
        problem.is_native(role) || (problem.quantisation(role).is_some() && has_plan())
    }
}
