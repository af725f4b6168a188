//! Single products so small that choosing a method would take longer than a poor one can lose.

use super::block::Lookahead;
use super::direct::Direct;
use super::dots::DotProducts;
use super::plan::Algorithm;
use super::share::Task;
use super::{Context, Method};
use crate::backend::cpu::product::{Product, Products};
use crate::backend::cpu::scratch::with_scratch;
use crate::error::Result;

const MAX_TERMS: usize = 16 * 1024;
const MAX_DEPTH: usize = 64;

/// Fewer terms don't repay the longer way to the dot products.
const MIN_DOT_TERMS: usize = 128;

#[derive(Clone, Copy)]
pub enum Unplanned {
    Tiles,
    /// For a matrix times a vector, where tiles would use one lane.
    Dots,
}

impl Unplanned {
    #[inline]
    pub fn new(products: &Products<'_>, context: Context<'_>) -> Option<Self> {
        let (product @ &Product { m, n, k, a, b, .. }, kernels) =
            (&products.first, context.kernels);
        let terms = m.saturating_mul(n.max(kernels.lanes)).saturating_mul(k.max(1));
        let is_small = products.batch.axes().is_empty() && k <= MAX_DEPTH && terms <= MAX_TERMS;
        if !is_small || !Direct::fits(product, kernels) {
            return None;
        }
        let suits_dots = n == 1
            && k >= kernels.lanes
            && m * k >= MIN_DOT_TERMS
            && a.has_contiguous_rows()
            && b.transposed().has_contiguous_rows();
        Some(if suits_dots { Self::Dots } else { Self::Tiles })
    }

    /// Whether a plan with this algorithm gives the same bits.
    pub fn sums_like(self, algorithm: Algorithm) -> bool {
        match self {
            Self::Tiles => matches!(algorithm, Algorithm::Direct | Algorithm::Shuffle),
            Self::Dots => algorithm == Algorithm::Dot,
        }
    }

    /// # Safety
    /// The product must be the one that this was made for, with valid elements, and nothing else
    /// may access C.
    #[inline]
    pub unsafe fn run(self, products: &Products<'_>, context: Context<'_>) -> Result<()> {
        // SAFETY: the caller's contract, and `new` saw that the product fits.
        unsafe {
            match self {
                Self::Tiles => {
                    Direct::SMALL.multiply(&products.first, context, &mut Lookahead::new())
                }
                Self::Dots => return run_dots(&products.transposed(), context),
            }
        }
        Ok(())
    }
}

/// Apart, because its stack frame is large.
#[inline(never)]
unsafe fn run_dots(products: &Products<'_>, context: Context<'_>) -> Result<()> {
    let method = DotProducts::new(products, context).expect("one row meets contiguous columns");
    with_scratch(method.scratch_bytes(context.kernels), |scratch| {
        // SAFETY: the caller's contract, and the method was made for these products.
        unsafe { method.run(products, &Task::whole(products), context, scratch) }
    })
}
