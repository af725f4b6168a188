//! Ways to cover a block whose `m` or `k` is too small to keep MR x NR tiles busy.

use gemmux_microkernels::{AXPY_ROWS, GemmArgs, Microkernel, Panels};

use super::{Block, Macrokernel, Prefetch, Visitor, even_parts};
use crate::backend::cpu::product::blocks;

/// The rank-k kernel keeps this much of B in L1, which is half of the smallest L1.
const RANK_K_B_BYTES: usize = 16 << 10;

/// The core overlaps tiles with this `k`, so that their FMAs don't wait for each other.
pub const SHORT_K: usize = 16;

impl<V: Visitor> Macrokernel<V> {
    /// Sums at most MR rows, [`AXPY_ROWS`] terms at a time, with B in place, an `alpha` of 1 and a
    /// `beta` of 0. The axpy kernel takes the whole vectors, and ordinary tiles the ragged edges.
    pub fn cover_with_axpy(&mut self, block: &Block, prefetches: bool) {
        const PREFETCH_BYTES: isize = 1024;
        debug_assert_eq!((block.alpha, block.beta), (1.0, 0.0));
        let (Block { m, n, k, a, b, c, .. }, kernels) = (*block, self.kernels);
        let (kernel, count) = (kernels.of(b.first.dtype).axpy[m - 1], n / kernels.lanes);
        let tile = block.tile(kernels, kernels.lanes);
        let row_bytes = (n * b.first.dtype.size()) as isize;
        let b_prefetch_distance = match prefetches {
            true if tile.b_row_stride == row_bytes => PREFETCH_BYTES,
            // A prefetch further ahead than one row's length would land between the rows.
            true => PREFETCH_BYTES.min(row_bytes),
            false => 0,
        };
        for terms in blocks(k, AXPY_ROWS) {
            let resumes = block.resumes || terms.start > 0;
            let (a, first) = (a.at(0, terms.start), b.first.at(terms.start, 0));
            let done = if terms.len() == AXPY_ROWS { count * kernels.lanes } else { 0 };
            if done > 0 {
                let args = GemmArgs { count, resumes, b_prefetch_distance, ..tile };
                self.visit(kernel, args, [a.origin, first.origin, c.origin]);
            }
            if done < n {
                let (b, c) = (Panels { first: first.at(0, done), ..b }, c.at(0, done));
                let edge = Block { n: n - done, k: terms.len(), a, b, c, resumes, ..*block };
                self.cover(&edge, Prefetch::NONE);
            }
        }
    }

    /// Sums a single tile in blocks of [`SHORT_K`] terms, with an `alpha` of 1.
    pub fn cover_with_short_blocks(&mut self, block: &Block) {
        let Block { m, n, k, a, b: Panels { first: b, .. }, c, .. } = *block;
        let kernel = self.kernels.of(b.dtype).gemm.get(m, self.kernels.vectors_for(n));
        let tile_strides = [a.col_stride, b.row_stride, 0].map(|stride| stride * SHORT_K as isize);
        let first = GemmArgs { k: k.min(SHORT_K), tile_strides, ..block.tile(self.kernels, n) };
        let (whole, rest) = ((k - first.k) / SHORT_K, (k - first.k) % SHORT_K);
        let middle = GemmArgs { count: whole, beta: 1.0, ..first };
        let last = GemmArgs { count: usize::from(rest > 0), k: rest, ..middle };
        for (args, start) in [(first, 0), (middle, first.k), (last, k - rest)] {
            if args.count > 0 {
                self.visit(kernel, args, [a.address(0, start), b.address(start, 0), c.origin]);
            }
        }
    }

    /// Runs the rank-k kernel on as many columns at a time as keep B in L1. A part has more than NR
    /// columns or half of that limit, so it fills a vector.
    pub(super) fn cover_with_rows(&mut self, block: &Block, kernel: Microkernel) {
        let (Block { m, n, k, a, c, .. }, b, mut col) = (*block, block.b.first, 0);
        let tile_strides = [a.row_stride, 0, c.row_stride];
        let rows = GemmArgs { count: m, tile_strides, ..block.tile(self.kernels, n) };
        for (cols, count) in even_parts(n, RANK_K_B_BYTES / (k * b.dtype.size())) {
            for _ in 0..count {
                let origins = [a.origin, b.address(0, col), c.address(0, col)];
                self.visit(kernel, GemmArgs { last_lanes: cols, ..rows }, origins);
                col += cols;
            }
        }
    }

    /// Covers a few rows with tiles of up to `widest` vectors, which span several panels of B.
    pub(super) fn cover_with_wide_tiles(&mut self, block: &Block, widest: usize) {
        let (Block { m, n, a, c, .. }, b, kernels) = (*block, block.b.first, self.kernels);
        let (microkernels, mut col) = (&kernels.of(b.dtype).gemm, 0);
        for (vectors, count) in even_parts(kernels.vectors_for(n), widest) {
            let (kernel, width) = (microkernels.get(m, vectors), vectors * kernels.lanes);
            let tile_strides = [0, b.col_stride, c.col_stride].map(|it| it * width as isize);
            let edges = usize::from(col + count * width > n);
            for (count, end) in [(count - edges, width), (edges, n)] {
                if count > 0 {
                    let args = GemmArgs { count, tile_strides, ..block.tile(kernels, end) };
                    self.visit(kernel, args, [a.origin, b.address(0, col), c.address(0, col)]);
                    col += count * width;
                }
            }
        }
    }
}
