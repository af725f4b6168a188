//! `pairs` is `packed` with the `bf16` instruction of AVX-512 or NEON, when the values allow it.
//!
//! The instruction takes subnormal inputs and results for 0. So the operands are scanned first, and
//! if either could occur, the whole batch falls back to FMAs. It also falls back if the caller has
//! changed the floating-point mode, because the instruction ignores that.

use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use gemmux_microkernels::{Kernels, PairKernels, RawMatrix};

use super::{
    Blocked, Context, Loops, Product, Products, Result, Steps, SumOrder, Work, blocks, cost,
};
use crate::backend::cpu::pool;
use crate::host::float::has_default_mode;

/// The scan reads this much in some milliseconds, and then polls for an interrupt.
const SCANNED_BYTES_PER_POLL: usize = 32 << 20;

/// A `bf16` stores this many bits of its significand.
const FRACTION_BITS: u16 = 7;

/// With biased exponents that add up to this, the last bit of a product is worth 2^-126. Every sum
/// is then a multiple of that, and so is 0 or normal.
pub const MIN_SUM_OF_EXPONENTS: u16 = 2 * (127 + FRACTION_BITS) - 126;

/// The biased exponent of a `bf16` magnitude, unless that is 0.
pub fn exponent_of(magnitude: u16) -> Option<u16> {
    (magnitude != 0).then_some(magnitude >> FRACTION_BITS)
}

#[derive(Clone, Copy)]
pub struct Pairs {
    pairs: &'static PairKernels,
    nest: Blocked,
    fallback: Blocked,
    /// Whether the scan waits for memory, with no arithmetic to hide that.
    exceeds_l2: bool,
    is_proven: bool,
}

impl Pairs {
    pub fn new(products: &Products<'_>, context: Context<'_>) -> Option<Self> {
        let (Product { k, a, b, .. }, pairs) = (products.first, context.pairs?);
        let is_packable = |it: RawMatrix| it.has_contiguous_rows() || it.has_contiguous_cols();
        (k > 0 && k.is_multiple_of(2) && is_packable(a) && is_packable(b)).then(|| Self {
            pairs,
            nest: Blocked::packed(products, Context { kernels: &pairs.kernels, ..context }),
            fallback: Blocked::packed(products, context),
            exceeds_l2: cost::exceeds_l2(products, context),
            is_proven: context.machine.is_amd || context.machine.units.has_fast_mmla,
        })
    }

    /// Whether no input, product or sum can be subnormal.
    ///
    /// # Safety
    /// Every element of A and B must be valid.
    unsafe fn stays_normal(&self, &Work { products, threads, context, .. }: &Work<'_>) -> bool {
        let min_exponents = [const { AtomicU16::new(u16::MAX / 2) }; 2];
        let Product { m, n, k, b_is_packed, .. } = products.first;
        let bytes = products.first.input_bytes();
        let parts = threads.div_ceil(products.len()).max(bytes / SCANNED_BYTES_PER_POLL);
        let (tasks_per_poll, nr) =
            ((SCANNED_BYTES_PER_POLL / bytes.max(1)).max(1), context.kernels.nr);
        pool::run(threads, products.len() * parts, context.watch, &|_, task| {
            if context.watch.is_active() && task % tasks_per_poll == 0 && context.watch.poll() {
                return;
            }
            let (product, part) = (products.get(task / parts), task % parts);
            let scan = |min: &AtomicU16, matrix: RawMatrix, size| {
                // SAFETY: the matrix is a part of A or B, which the caller guarantees.
                let magnitude = unsafe { self.min_magnitude(matrix, size, (part, parts)) };
                if let Some(exponent) = exponent_of(magnitude).filter(|&it| it < min.load(Relaxed))
                {
                    min.fetch_min(exponent, Relaxed);
                }
            };
            scan(&min_exponents[0], product.a, (m, k));
            for (panel, cols) in blocks(n, if b_is_packed { nr } else { n }).enumerate() {
                scan(&min_exponents[1], product.b_panels(0, nr).panel(panel), (k, cols.len()));
            }
        });
        let [a, b] = min_exponents.map(AtomicU16::into_inner);
        a > 0 && b > 0 && a + b >= MIN_SUM_OF_EXPONENTS
    }

    /// The smallest nonzero magnitude in one of several parts of a matrix.
    unsafe fn min_magnitude(
        &self,
        matrix: RawMatrix,
        (rows, cols): (usize, usize),
        (part, parts): (usize, usize),
    ) -> u16 {
        let (matrix, rows, cols) = match matrix.has_contiguous_rows() {
            true => (matrix, rows, cols),
            false => (matrix.transposed(), cols, rows),
        };
        let (start, end) = (rows * part / parts, rows * (part + 1) / parts);
        let size = match matrix.is_row_major(rows, cols) {
            true => (usize::from(end > start), (end - start) * cols),
            false => (end - start, cols),
        };
        // SAFETY: the rows are within the matrix, which the caller guarantees.
        unsafe { (self.pairs.min_magnitude)(matrix.at(start, 0), size) }
    }
}

impl Loops for Pairs {
    fn cycles(&self, product: &Product, context: Context<'_>) -> f64 {
        let Product { m, n, k, a, b, .. } = *product;
        let (bytes, costs) = (cost::bytes(a, m, k) + cost::bytes(b, k, n), context.costs);
        let stalls = if self.exceeds_l2 { cost::stalls(bytes, context) } else { 0.0 };
        let nest = self.nest.cycles(product, Context { kernels: &self.pairs.kernels, ..context });
        nest + bytes / costs.pairs_scanned_bytes_per_cycle + costs.pairs_setup + stalls
    }

    fn is_proven(&self) -> bool {
        self.is_proven
    }

    fn sum_order(&self, k: usize, _: &Kernels) -> SumOrder {
        self.nest.sum_order(k, &self.pairs.kernels)
    }

    /// The calls depend on the values, so they can't be listed ahead.
    fn steps(&self, _: &Products<'_>, _: Context<'_>) -> Option<Steps> {
        None
    }

    unsafe fn run(&self, work: &Work<'_>) -> Result<()> {
        // The last part of a split `k` may be odd.
        let may_pair = has_default_mode() && work.products.first.k.is_multiple_of(2);
        let context = Context { kernels: &self.pairs.kernels, ..work.context };
        // SAFETY: the caller's contract holds.
        unsafe {
            match may_pair && self.stays_normal(work) {
                true => self.nest.run(&Work { context, ..*work }),
                false => self.fallback.run(work),
            }
        }
    }
}
