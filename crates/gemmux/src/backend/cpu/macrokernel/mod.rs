//! The macrokernel, which covers one block of C with tiles. These are BLIS's two innermost loops.
//!
//! A micro-panel is the MR rows of A, or the NR columns of B, that one tile reads. Usually a
//! micro-panel of A stays in L1 while it meets every panel of B. The loops hand each run of equal
//! tiles to a visitor, which calls the microkernel or keeps the run for a fast path.

mod thin;

use std::ops::Range;

use arrayvec::ArrayVec;
use gemmux_microkernels::{
    GemmArgs, Kernels, MAX_SMALL_STRIDE, Microkernel, PREFETCH_DISTANCE_ROWS, Panels, Prefetcher,
    RawMatrix,
};
pub(super) use thin::SHORT_K;

use super::fast_path::Step;
use super::product::{Product, Products, blocks};
use super::{Context, cost};

/// With this `k`, a tile takes long enough to hide the bookkeeping of a prefetch.
const MIN_PREFETCHING_K: usize = 64;

/// With more columns than this, the arithmetic outweighs the first read of A.
const MAX_COLS_STALLING_ON_A: usize = 128;

/// Up to this `k`, a panel of B stays in L1 while all of A passes.
const MAX_K_DOWNWARDS: usize = 64;

/// A tile with a small `k` prefetches B this many panels further along its rows.
const PREFETCH_DISTANCE_PANELS: usize = 2;

/// Whether the next micro-panel of A, and the next rows of C, are prefetched while the current ones
/// are multiplied.
#[derive(Clone, Copy, Default)]
pub(super) struct Prefetch {
    pub a: bool,
    pub c: bool,
}

impl Prefetch {
    pub const NONE: Self = Self { a: false, c: false };

    /// Prefetches each operand that doesn't fit in L2 beside B, and an A that may come from memory.
    pub fn new(products: &Products<'_>, Context { kernels, machine, .. }: Context<'_>) -> Self {
        let Product { m, n, k, a, b, c, .. } = products.first;
        let is_large = |bytes: f64| bytes * products.len() as f64 > machine.l2 as f64 / 2.0;
        // Programs such as k-means pass a large matrix in chunks that would each fit L2. Against a
        // small B, waiting for such a chunk doubles the time, and a needless prefetch adds a tenth.
        let may_stall_on_a = kernels.prefetches_each_line
            && cost::bytes(a, m, k) > machine.l1 as f64
            && n <= MAX_COLS_STALLING_ON_A
            && k >= MIN_PREFETCHING_K
            && !is_large(cost::bytes(b, k, n));
        let a = is_large(cost::bytes(a, m, k)) || may_stall_on_a;
        Self { a, c: is_large(cost::bytes(c, m, n)) }
    }
}

/// One call of a microkernel.
#[derive(Clone, Copy)]
pub(super) struct TileRun {
    pub kernel: Microkernel,
    pub args: GemmArgs,
    /// The origins of the first tile in A, B and C.
    pub origins: [*mut u8; 3],
}

/// `C = alpha * A * B + beta * C`, on operands that the microkernel can read as they are.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub m: usize,
    pub n: usize,
    /// `k` counts the microkernel's steps. A step takes one term, or two with bf16 pairs.
    pub k: usize,
    pub a: RawMatrix,
    /// The panels are NR wide.
    pub b: Panels,
    pub c: RawMatrix,
    pub alpha: f64,
    pub beta: f64,
    /// See [`GemmArgs::resumes`].
    pub resumes: bool,
}

/// Cuts `len` into the fewest parts of at most `limit`, as up to two pairs of a size and a count.
/// The sizes differ by at most 1, because a tile with very few rows runs far below the peak.
#[inline]
pub(super) fn even_parts(len: usize, limit: usize) -> impl Iterator<Item = (usize, usize)> {
    let (size, count) = match len.div_ceil(limit) {
        0 | 1 => (len, 1),
        count => (len.div_ceil(count), count),
    };
    let smaller = size * count - len;
    [(size, count - smaller), (size - 1, smaller)].into_iter().filter(|&(_, count)| count > 0)
}

/// About how many prefetch rounds the microkernels run in a block of this size.
#[inline]
pub(super) fn prefetch_rounds(kernels: &Kernels, [m, n, k]: [usize; 3]) -> usize {
    m.div_ceil(kernels.max_rows(n)) * n.div_ceil(kernels.nr) * k.div_ceil(kernels.steps_per_round)
}

impl Block {
    /// A whole product as one block, with nothing packed.
    #[inline]
    pub fn of(product: &Product, kernels: &Kernels) -> Self {
        let Product { m, n, k, a, c, alpha, beta, .. } = *product;
        Self { m, n, k, a, b: product.b_panels(0, kernels.nr), c, alpha, beta, resumes: false }
    }

    /// The arguments for one tile, whose last vector holds the last of `cols`.
    #[inline]
    fn tile(&self, kernels: &Kernels, cols: usize) -> GemmArgs {
        let stride = self.b.first.row_stride;
        let b_prefetch_distance = match self.k <= MAX_K_DOWNWARDS
            && stride.unsigned_abs() > MAX_SMALL_STRIDE
        {
            // With a small `k` and long rows, a tile prefetches for a later tile.
            true => (PREFETCH_DISTANCE_PANELS * self.b.width * kernels.accumulator.size()) as isize,
            // Rows with this stride share cache sets, so a longer prefetch would evict rows that
            // are still needed.
            false if stride % (cost::L1_WAY_BYTES / 2) as isize == 0 => {
                stride.wrapping_mul(PREFETCH_DISTANCE_ROWS / 4)
            }
            false => stride.wrapping_mul(PREFETCH_DISTANCE_ROWS),
        };
        GemmArgs {
            count: 1,
            k: self.k,
            last_lanes: ((cols - 1) & (kernels.lanes - 1)) + 1,
            a_row_stride: self.a.row_stride,
            a_col_stride: self.a.col_stride,
            b_row_stride: stride,
            c_row_stride: self.c.row_stride,
            b_prefetch_distance,
            tile_strides: [0; 3],
            alpha: self.alpha,
            beta: self.beta,
            resumes: self.resumes,
        }
    }

    /// For each panel of B, visits one or two runs that go down all the rows.
    #[inline]
    pub fn runs_downwards(&self, kernels: &Kernels, mut visit: impl FnMut(TileRun)) {
        let Self { a, b, c, .. } = *self;
        let microkernels = &kernels.of(b.first.dtype).gemm;
        for (panel, cols) in blocks(self.n, b.width).enumerate() {
            let (vectors, mut row) = (kernels.vectors_for(cols.len()), 0);
            for (rows, count) in even_parts(self.m, microkernels.max_rows(vectors)) {
                let tile_strides = [a.row_stride * rows as isize, 0, c.row_stride * rows as isize];
                let args = GemmArgs { count, tile_strides, ..self.tile(kernels, cols.len()) };
                let origins =
                    [a.address(row, 0), b.panel(panel).origin, c.address(row, cols.start)];
                visit(TileRun { kernel: microkernels.get(rows, vectors), args, origins });
                row += rows * count;
            }
        }
    }
}

/// What is done with each run, given the prefetchers that its kernel should advance.
pub(super) trait Visitor: FnMut(TileRun, &mut [Prefetcher]) {}

impl<F: FnMut(TileRun, &mut [Prefetcher])> Visitor for F {}

pub(super) struct Macrokernel<V> {
    pub kernels: &'static Kernels,
    /// The microkernels prefetch at most one block of each of three matrices.
    pub prefetchers: ArrayVec<Prefetcher, 3>,
    visitor: V,
}

/// A macrokernel that calls the microkernels.
///
/// # Safety
/// It may only cover blocks whose elements are valid, and whose C is this thread's alone.
#[inline(always)]
pub(super) unsafe fn multiplying(kernels: &'static Kernels) -> Macrokernel<impl Visitor> {
    let visitor = |TileRun { kernel, args, origins: [a, b, c] }, next: &mut [Prefetcher]| {
        // SAFETY: the run's tiles lie within a block, which the caller guarantees.
        unsafe { kernel(&args, a, b, c, next) }
    };
    Macrokernel { kernels, prefetchers: ArrayVec::new(), visitor }
}

/// A macrokernel that only adds its calls to a list.
pub(super) fn listing(
    kernels: &'static Kernels,
    list: &mut Vec<Step>,
) -> Macrokernel<impl Visitor> {
    let visitor = |run, _: &mut [Prefetcher]| list.push(Step::Tiles(run));
    Macrokernel { kernels, prefetchers: ArrayVec::new(), visitor }
}

impl<V: Visitor> Macrokernel<V> {
    /// Has the following runs prefetch this block, over so many rounds.
    #[inline]
    pub fn prefetch(&mut self, matrix: RawMatrix, size: (usize, usize), rounds: usize) {
        self.prefetchers.extend(Prefetcher::new(matrix, size, rounds));
    }

    #[inline(always)]
    fn visit(&mut self, kernel: Microkernel, args: GemmArgs, origins: [*mut u8; 3]) {
        (self.visitor)(TileRun { kernel, args, origins }, &mut self.prefetchers);
    }

    /// Repeats a run in these products of a batch, which are `strides` apart and together stay in
    /// L1. With several products, each call takes one tile through all of them.
    #[inline]
    pub fn repeat(&mut self, run: &TileRun, products: Range<usize>, strides: [isize; 3]) {
        let moved = |origins: [*mut u8; 3], by: [isize; 3], times: usize| {
            [0, 1, 2].map(|it| origins[it].wrapping_offset(by[it] * times as isize))
        };
        let origins = moved(run.origins, strides, products.start);
        if products.len() == 1 {
            return self.visit(run.kernel, run.args, origins);
        }
        let args = GemmArgs { count: products.len(), tile_strides: strides, ..run.args };
        for tile in 0..run.args.count {
            self.visit(run.kernel, args, moved(origins, run.args.tile_strides, tile));
        }
    }

    /// Covers the block with tiles. Each sum takes its terms in order.
    #[inline]
    pub fn cover(&mut self, block @ &Block { m, n, k, a, b, .. }: &Block, prefetch: Prefetch) {
        let (kernels, is_one_panel) = (self.kernels, n <= b.width);
        let has_whole_rows = b.stride == b.first.col_stride.wrapping_mul(b.width as isize);
        if !is_one_panel && has_whole_rows {
            let microkernels = &kernels.of(b.first.dtype).gemm;
            let reads_c = block.beta != 0.0 || block.resumes;
            if let Some(kernel) = microkernels.rank_k(k).filter(|_| !reads_c) {
                return self.cover_with_rows(block, kernel);
            }
            if let Some(widest) = microkernels.wide_vectors(m) {
                return self.cover_with_wide_tiles(block, widest);
            }
        }
        // With one panel and a small `k`, the hardware prefetcher alone does better.
        let repays = !is_one_panel || k >= MIN_PREFETCHING_K;
        let prefetch = Prefetch {
            a: prefetch.a && repays && a.has_contiguous_rows(),
            c: prefetch.c && repays && !kernels.prefetches_c(k),
        };
        // Tiles with a small `k` are so quick that they should come in the fewest runs.
        let is_tall = k <= MAX_K_DOWNWARDS && m * kernels.lanes > n * 2;
        if (is_one_panel || is_tall) && !prefetch.a && !prefetch.c {
            block.runs_downwards(kernels, |run| (self.visitor)(run, &mut self.prefetchers));
        } else {
            self.cover_across(block, prefetch);
        }
    }

    /// Gives each micro-panel of A one run across all whole panels of B, and a tile at the edge.
    fn cover_across(&mut self, block: &Block, prefetch: Prefetch) {
        let (Block { m, n, k, a, b, c, .. }, kernels) = (*block, self.kernels);
        let microkernels = &kernels.of(b.first.dtype).gemm;
        let (panels, edge_cols) = (n / b.width, n % b.width);
        let tile_strides = [0, b.stride, c.col_stride * b.width as isize];
        let runs = [(0, panels, b.width), (panels, usize::from(edge_cols > 0), edge_cols)];
        let rounds = n.div_ceil(b.width) * k.div_ceil(kernels.steps_per_round);
        let (mut row, outer_prefetchers) = (0, self.prefetchers.len());
        for (rows, count) in even_parts(m, kernels.max_rows(n)) {
            for _ in 0..count {
                if prefetch.a {
                    self.prefetch(a.at(row + rows, 0), (rows, k), rounds);
                }
                if prefetch.c {
                    self.prefetch(c.at(row + rows, 0), (rows, n), rounds);
                }
                for &(panel, count, cols) in runs.iter().filter(|(_, count, _)| *count > 0) {
                    let args = GemmArgs { count, tile_strides, ..block.tile(kernels, cols) };
                    let (b, c) = (b.panel(panel).origin, c.address(row, panel * b.width));
                    let kernel = microkernels.get(rows, kernels.vectors_for(cols));
                    self.visit(kernel, args, [a.address(row, 0), b, c]);
                }
                self.prefetchers.truncate(outer_prefetchers);
                row += rows;
            }
        }
    }
}
