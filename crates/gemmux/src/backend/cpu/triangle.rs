//! The triangle of a product, as a rectangle of C sees it.

use std::ops::Range;

use gemmux_microkernels::{Epilogue, Kernels};

use super::product::run_epilogue;
use crate::problem::{Rest, Triangle, Triangular};

/// The equal shares that a product is cut into. A triangle's differ in work, so each thread gets
/// several, and takes others' when it is done.
pub(super) fn shares(threads: usize, is_triangle: bool) -> usize {
    if is_triangle && threads > 1 { 4 * threads } else { threads }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Mask {
    triangle: Triangular,
    /// The row and the column of the whole C at which the rectangle starts.
    corner: [usize; 2],
}

impl Mask {
    #[inline]
    pub fn new(triangle: Triangular) -> Self {
        Self { triangle, corner: [0; 2] }
    }

    #[inline]
    pub fn transposed(self) -> Self {
        Self { triangle: self.triangle.transposed(), corner: [self.corner[1], self.corner[0]] }
    }

    #[inline]
    pub fn at(self, row: usize, col: usize) -> Self {
        Self { corner: [self.corner[0] + row, self.corner[1] + col], ..self }
    }

    /// Whether the rest of C must stay untouched. Otherwise, skipping it only saves time.
    #[inline]
    pub fn is_exact(self) -> bool {
        self.triangle.rest == Rest::Kept
    }

    /// The mask for sums in a workspace, whose rest may be written.
    pub fn loosened(self) -> Self {
        Self { triangle: Triangular { rest: Rest::Unneeded, ..self.triangle }, ..self }
    }

    /// Those of the first `n` columns that are in the triangle in some of these rows.
    #[inline]
    pub fn cols(self, rows: Range<usize>, n: usize) -> Range<usize> {
        let ([height, width], [row, col]) = (self.triangle.block.map(usize::from), self.corner);
        let col_of = |block: usize| (block * width).saturating_sub(col).min(n);
        match self.triangle.side {
            Triangle::Lower => 0..col_of((row + rows.end).div_ceil(height)),
            Triangle::Upper => col_of((row + rows.start) / height)..n,
        }
    }

    /// The share of a whole product's tiles that reach the triangle. A run of tiles can end after any
    /// vector, but starts only with a panel.
    pub fn share(self, n: usize, kernels: &Kernels) -> f64 {
        let unit = if self.triangle.side == Triangle::Lower { kernels.lanes } else { kernels.nr };
        (0.5 + (unit / 2 + 2 * kernels.mr) as f64 / n as f64).min(1.0)
    }
}

/// As [`run_epilogue`], for the elements that an exact mask leaves.
///
/// # Safety
/// As for that function.
#[inline]
pub(super) unsafe fn run_masked_epilogue(kernels: &Kernels, args: &Epilogue, mask: Option<Mask>) {
    let (rows, n) = args.size;
    let is_whole = |mask: &Mask| [0, rows - 1].iter().all(|&it| mask.cols(it..it + 1, n) == (0..n));
    // SAFETY: the caller's contract, and each run is a part of its rectangle.
    unsafe {
        let Some(mask) = mask.filter(|mask| mask.is_exact() && !is_whole(mask)) else {
            return run_epilogue(kernels, args);
        };
        for row in 0..rows {
            let cols = mask.cols(row..row + 1, n);
            let (sums, c) = (args.sums.at(row, cols.start), args.c.at(row, cols.start));
            run_epilogue(kernels, &Epilogue { size: (1, cols.len()), sums, c, ..*args });
        }
    }
}
