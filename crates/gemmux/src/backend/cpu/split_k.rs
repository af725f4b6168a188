//! Split-K, for a result that is too small or has too few rows to be shared among threads.
//!
//! The parts run as a batch of plain products into a workspace, and are then added in order. The
//! cuts depend only on the sizes and layouts, so the bits are the same with any number of threads. In an
//! invariant product each part is one block of its order, so the split changes no bit at all.

use gemmux_microkernels::{Float, Kernels, RawMatrix};

use super::product::{Product, Products, add_to};
use super::triangle::{Mask, run_masked_epilogue};
use super::workspace::with_workspace;
use super::{Context, order};
use crate::error::Result;
use crate::problem::{Batch, BatchAxis};

const MAX_PARTS: usize = 64;

/// The partial sums of all parts together take at most this much. The parts of an invariant product
/// can't be made longer, so they may take twice as much.
const MAX_SUM_BYTES: usize = 2 << 20;

/// With this `k` in each part, adding the parts costs under 1%.
const MIN_PART_K: usize = 512;

/// A part takes some microseconds. This counts multiply-adds, with 16 more rows and columns for
/// reading the operands.
const MIN_PART_WORK: usize = 1 << 20;

/// An `m` or `n` this large gives enough tiles for many threads.
const LONG_SIDE: usize = 512;

/// With this few rows, reading B is all the work, so the parts may have a smaller `k`.
const FEW_ROWS: usize = 6;
const MIN_MEMORY_BOUND_PART_K: usize = 256;

/// Up to this side, a triangle's operands take longer to pack than the rest of C takes to compute.
const MAX_UNMASKED_SIDE: usize = 32;

/// Whether threads that each took some columns would read memory in short, slow pieces.
fn reads_long_rows_once(product: &Product) -> bool {
    let reads_b = |&Product { m, n, b, .. }: &Product| {
        m <= FEW_ROWS && n >= LONG_SIDE && b.has_contiguous_rows()
    };
    !product.b_is_packed
        && !product.is_interleaved
        && (reads_b(product) || reads_b(&product.transposed()))
}

#[derive(Clone, Copy)]
pub(super) struct SplitK {
    parts: usize,
    /// What is left of `k` after the parts is one more, shorter part.
    pub part_k: usize,
    accumulator: Float,
}

impl SplitK {
    #[inline]
    pub fn new(products: &Products<'_>, context: Context<'_>) -> Option<Self> {
        Self::for_threads(products, context).or_else(|| Self::unmasking(products, context))
    }

    /// A small triangle with a long `k` is a single part. Its sums are then in the workspace, so the
    /// methods that can't keep to a triangle may compute them.
    #[inline]
    fn unmasking(products: &Products<'_>, context: Context<'_>) -> Option<Self> {
        let (Product { m, k, mask, is_interleaved, .. }, accumulator) =
            (products.first, context.kernels.accumulator);
        let suits = mask.is_some_and(Mask::is_exact)
            && !is_interleaved
            && products.len() == 1
            && m <= MAX_UNMASKED_SIDE
            && k >= MIN_MEMORY_BOUND_PART_K;
        (suits && !context.is_invariant).then_some(Self { parts: 1, part_k: k, accumulator })
    }

    #[inline]
    fn for_threads(products: &Products<'_>, context: Context<'_>) -> Option<Self> {
        let (Product { m, n, k, .. }, accumulator) = (products.first, context.kernels.accumulator);
        let is_small = m.max(n) < LONG_SIDE && k >= 16 * m.min(n);
        let min_k = match products.len() {
            1 if k >= 2 * MIN_MEMORY_BOUND_PART_K && reads_long_rows_once(&products.first) => {
                MIN_MEMORY_BOUND_PART_K
            }
            1 if k >= 2 * MIN_PART_K && is_small => MIN_PART_K,
            _ => return None,
        };
        let min_k = min_k.max(MIN_PART_WORK / (m * n + 16 * (m + n)));
        let parts = (k / min_k).min(MAX_SUM_BYTES / (m * n * size_of::<f64>())).min(MAX_PARTS);
        // A power of two divides evenly among the usual numbers of cores.
        let parts = 1 << parts.checked_ilog2().filter(|&log| log > 0)?;
        if context.is_invariant {
            let part_k = order::block_len(k, context);
            let max_parts = MAX_SUM_BYTES * 2 / (m * n * accumulator.size());
            let split = Self { parts: k / part_k, part_k, accumulator };
            return (2..=max_parts).contains(&split.parts).then_some(split);
        }
        // An even `k` can be multiplied in pairs.
        Some(Self { parts, part_k: k / parts / 2 * 2, accumulator })
    }

    /// The work of the rest of `k`, as a share of that of all the parts.
    pub fn share_of(&self, rest: &Products<'_>) -> f64 {
        rest.first.k as f64 / (self.parts * self.part_k) as f64
    }

    /// Lends what a method has to plan for: the parts if there is a split, or else the products.
    #[inline]
    pub fn with_parts<R>(
        split: Option<Self>,
        products: &Products<'_>,
        plan: impl FnOnce(&Products<'_>) -> R,
    ) -> R {
        let (parts, batched);
        plan(match split {
            None => products,
            Some(split) => {
                parts = split.parts(&products.first, std::ptr::null_mut());
                batched = Products::new(parts.0, &parts.1);
                &batched
            }
        })
    }

    /// The parts as a batch of plain products, whose sums follow each other from `sums` on.
    fn parts(&self, whole: &Product, sums: *mut u8) -> (Product, Batch) {
        let (Product { m, n, a, b, .. }, k) = (*whole, self.part_k);
        let c = RawMatrix::row_major(sums, n, self.accumulator);
        let a = a.col_stride / a.dtype.size() as isize * k as isize;
        let b = b.row_stride / b.dtype.size() as isize * k as isize;
        let axis = BatchAxis { len: self.parts, a, b, c: (m * n) as isize, bias: 0 };
        let mask = whole.mask.map(Mask::loosened);
        let first =
            Product { k, c, bias: None, alpha: 1.0, beta: 0.0, activation: None, mask, ..*whole };
        (first, Batch::new([axis]))
    }

    /// # Safety
    /// The product must be valid, and `multiply` must compute the parts and any rest of `k`.
    pub unsafe fn run(
        &self,
        whole: &Product,
        kernels: &Kernels,
        multiply: impl FnOnce(&Products<'_>, &Products<'_>) -> Result<()>,
    ) -> Result<()> {
        let len = whole.m * whole.n;
        with_workspace((self.parts + 1) * len * kernels.accumulator.size(), |sums| {
            let ((first, batch), done) = (self.parts(whole, sums), self.parts * self.part_k);
            // Each row of this matrix holds the sums of one part.
            let sums = RawMatrix::row_major(sums, len, kernels.accumulator);
            let (a, b) = (whole.a.at(0, done), whole.b.at(done, 0));
            let c = RawMatrix { origin: sums.address(self.parts, 0), ..first.c };
            let rest = Product { k: whole.k - done, a, b, c, ..first };
            if whole.mask.is_some() {
                // SAFETY: these are the workspace's bytes. The parts write only some of them.
                unsafe { sums.origin.write_bytes(0, (self.parts + 1) * len * sums.dtype.size()) };
            }
            multiply(&Products::new(first, &batch), &Products::new(rest, &Batch::default()))?;
            // SAFETY: every part's sums are now in the workspace, and the caller guarantees C.
            unsafe {
                for part in 1..self.parts + usize::from(rest.k > 0) {
                    add_to(kernels, sums, (1, len), sums.at(part, 0));
                }
                run_masked_epilogue(kernels, &whole.epilogue(first.c), whole.mask);
            }
            Ok(())
        })?
    }
}
