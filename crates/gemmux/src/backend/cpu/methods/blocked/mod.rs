//! `packed` and `stream`, the methods for operands that are larger than the caches. This file plans
//! them, and [`nest`] has their loops.
//!
//! `packed` packs each block of B. `stream` reads B in place, for weights that are already packed
//! and for products with too few rows to repay packing. A is packed only if it must be converted,
//! or if its strides would slow the microkernel.

mod block_sizes;
mod inside;
mod nest;
mod slabs;
mod small;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::ptr::null_mut;

use gemmux_microkernels::{CACHE_LINE, Kernels, Panels, RawMatrix};

use super::{
    Block, Context, Granularity, Layout, Loops, Macrokernel, Prefetch, Product, Products, Result,
    Step, Steps, SumOrder, Task, TaskNeeds, Visitor, Work, add_to, blocks, cost, even_block,
    listing, multiplying, order, pack_a, prefetch_rounds, rows_in_l1,
};
use crate::backend::cpu::macrokernel::SHORT_K;
use crate::backend::cpu::triangle::{Mask, edge_rows};
use block_sizes::{BAccess, BlockSizes, TRANSPOSING_MC, prefers_whole_rows};
use slabs::Slabs;
pub use small::Small;

/// A band is the rows whose sums are buffered at once. B is packed again for each band, which costs
/// under 1% at this height.
const BAND_ROWS: usize = 1008;

/// In a triangle of up to this many rows, the usual MC would waste much work beyond the edge.
const MAX_EDGE_BOUND_ROWS: usize = 256;

/// The block sizes, packing and prefetching that the loop nest uses for one problem.
#[derive(Clone, Copy)]
pub struct Blocked {
    band_rows: usize,
    mc: usize,
    nc: usize,
    kc: usize,
    /// This many terms are summed from 0, and then added to the earlier ones. It is KC, unless the
    /// sums resume from one KC to the next.
    block_len: usize,
    /// The rows of [`Buffers::partial`].
    partial_rows: usize,
    packs_a: bool,
    b_access: BAccess,
    sums: Sums,
    prefetch: Prefetch,
    /// Whether each block of B is prefetched during the one before.
    prefetches_b: bool,
    /// Whether A has so few rows that its next block is prefetched with that of B.
    prefetches_whole_a: bool,
}

/// Where the microkernel writes.
#[derive(Clone, Copy, PartialEq)]
enum Sums {
    /// It writes C with `alpha` and `beta`, because `k` is one block.
    ScaledInC,
    /// It adds plain sums into C, and the epilogue then runs in place.
    RawInC,
    /// It writes a buffer of MC rows, because `k` is one block.
    InChunkBuffer,
    /// It adds into a buffer for the whole band.
    InBandBuffer,
}

/// The parts of one thread's workspace.
struct Buffers {
    a: RawMatrix,
    b: Panels,
    sums: RawMatrix,
    /// If sums resume, those of each block but the first wait here to be added to the others.
    partial: RawMatrix,
}

impl Blocked {
    pub fn packed(products: &Products<'_>, context: Context<'_>) -> Self {
        Self::new(products, context, BlockSizes::for_l2(products, context, BAccess::Packed))
    }

    pub fn stream(products: &Products<'_>, context: Context<'_>) -> Option<Self> {
        Some(Self::new(products, context, BlockSizes::stream(products, context)?))
    }

    fn new(products: &Products<'_>, context: Context<'_>, sizes: BlockSizes) -> Self {
        let BlockSizes { kc, nc, b_access, prefetches_b } = sizes;
        let (product @ &Product { m, n, k, a, c, beta, .. }, kernels) =
            (&products.first, context.kernels);
        let block_len = match b_access {
            BAccess::AlongRows | BAccess::Axpy { .. } => order::block_len(k, context),
            BAccess::Packed | BAccess::InPlace | BAccess::ShortBlocks => kc,
        };
        let is_one_pass =
            k <= kc && !matches!(b_access, BAccess::Axpy { .. } | BAccess::ShortBlocks) || k == 0;
        // Rows of C that are whole pages apart would stall each other in the axpy kernel's passes.
        let c_takes_sums = c.dtype == kernels.accumulator
            && c.has_contiguous_rows()
            && !product.mask.is_some_and(Mask::is_exact)
            && (m == 1 || !matches!(b_access, BAccess::Axpy { .. }));
        let sums = match (c_takes_sums, is_one_pass) {
            (true, true) => Sums::ScaledInC,
            (true, false) if beta == 0.0 => Sums::RawInC,
            (false, true) => Sums::InChunkBuffer,
            (_, false) => Sums::InBandBuffer,
        };
        let arithmetic = (m as f64 * k as f64 * kernels.vectors_for(n) as f64 / 2.0).max(1.0);
        let packs_a = a.dtype != kernels.accumulator
            || (product.is_interleaved && !a.has_contiguous_rows())
            || cost::a_slowdown(product, kc, context)
                > 1.0 + cost::packing(a, m, k, context) / arithmetic;
        let mc = if packs_a && !a.has_contiguous_rows() {
            TRANSPOSING_MC
        } else if product.mask.is_some() && m <= MAX_EDGE_BOUND_ROWS {
            edge_rows(kernels)
        } else {
            rows_in_l1(nc.max(kc), context)
        };
        let prefetch = match b_access {
            BAccess::Packed | BAccess::InPlace => Prefetch::new(products, context),
            BAccess::AlongRows | BAccess::Axpy { .. } | BAccess::ShortBlocks => Prefetch::NONE,
        };
        let prefetches_whole_a =
            prefetch.a && prefetches_b && cost::bytes(a, m, kc) <= context.machine.l2 as f64 / 4.0;
        Self {
            band_rows: if sums == Sums::InBandBuffer { even_block(m, BAND_ROWS, mc) } else { m },
            mc: if m <= 2 * mc && product.mask.is_none() { m } else { mc },
            nc,
            kc,
            block_len,
            partial_rows: if kc < block_len && block_len < k { m } else { 0 },
            packs_a,
            b_access,
            sums,
            prefetch: Prefetch { a: prefetch.a && !prefetches_whole_a, ..prefetch },
            prefetches_b,
            prefetches_whole_a,
        }
    }

    fn packs_b(&self) -> bool {
        self.b_access == BAccess::Packed
    }

    fn resumes_sums(&self) -> bool {
        self.block_len > self.kc
    }

    /// Cuts `k` into KC terms at a time, and each cut lies within one block of the sums.
    #[inline]
    fn kc_ranges(&self, k: usize) -> impl Iterator<Item = Range<usize>> {
        let kc = self.kc;
        blocks(k, self.block_len).flat_map(move |Range { start, end }| {
            blocks(end - start, kc).map(move |terms| start + terms.start..start + terms.end)
        })
    }

    fn buffers_sums(&self) -> bool {
        matches!(self.sums, Sums::InChunkBuffer | Sums::InBandBuffer)
    }

    /// Packed panels of B that start here.
    fn panels(&self, kernels: &Kernels, start: *mut u8) -> Panels {
        let cols = kernels.nr.min(kernels.vectors_for(self.nc) * kernels.lanes);
        let first = RawMatrix::row_major(start, cols, kernels.accumulator);
        // The spare row keeps panels out of each other's cache sets.
        Panels {
            first,
            width: kernels.nr,
            stride: first.row_stride * (kernels.steps(self.kc) + 1) as isize,
        }
    }

    /// The buffers in a workspace, and the bytes that they take.
    fn buffers(&self, kernels: &Kernels, start: *mut u8) -> (Buffers, usize) {
        let (b, steps) = (self.panels(kernels, start), kernels.steps(self.kc));
        let panels = if self.packs_b() { self.nc.div_ceil(kernels.nr) } else { 0 };
        let bytes = (panels * b.stride as usize).next_multiple_of(CACHE_LINE);
        let mut layout = Layout { start, bytes, dtype: kernels.accumulator };
        let a = layout.take(usize::from(self.packs_a) * self.mc, kernels.leading_dimension(steps));
        let sum_rows = match self.sums {
            Sums::ScaledInC | Sums::RawInC => 0,
            Sums::InChunkBuffer => self.mc,
            Sums::InBandBuffer => self.band_rows,
        };
        let sums = layout.take(sum_rows, kernels.leading_dimension(self.nc));
        let partial = layout.take(self.partial_rows, kernels.leading_dimension(self.nc));
        (Buffers { a, b, sums, partial }, layout.bytes)
    }

    fn needs(&self, kernels: &Kernels) -> TaskNeeds {
        let extra_rows = if self.packs_b() { 8 } else { 16 };
        let granularity =
            Granularity { rows: kernels.mr, cols: kernels.nr, extra_rows, extra_cols: 4 };
        let (_, workspace_bytes) = self.buffers(kernels, null_mut());
        TaskNeeds { granularity, workspace_bytes, polls_watch: true }
    }
}

impl Loops for Blocked {
    fn cycles(&self, product: &Product, context: Context<'_>) -> f64 {
        let (Product { m, n, k, a, b, c, .. }, kernels) = (*product, context.kernels);
        let kc = if self.b_access == BAccess::ShortBlocks { SHORT_K } else { self.kc };
        let steps = kernels.steps(k);
        let mut cycles = cost::tiles([m, n, steps], kernels.steps(kc), context);
        if let Some(mask) = product.mask {
            cycles *= mask.share(n, kernels);
        }
        if !self.packs_a {
            cycles *= cost::a_slowdown(product, self.kc, context);
        }
        if self.packs_b() {
            cycles += cost::packing(b, steps, n, context);
        } else if self.b_access == BAccess::InPlace || !prefers_whole_rows(context) {
            cycles *= cost::b_slowdown(product, self.kc, context);
        } else {
            cycles *= cost::along_rows_slowdown(product, context);
        }
        if self.packs_a {
            cycles += cost::packing(a, m, steps, context);
        }
        cycles = cycles.max(cost::scattered_a(product, context));
        if self.buffers_sums() {
            cycles += cost::epilogue(&product.epilogue(c), context);
        }
        cycles + context.costs.per_block * k.div_ceil(self.kc).max(1) as f64
    }

    fn sum_order(&self, k: usize, kernels: &Kernels) -> SumOrder {
        let len = if self.b_access == BAccess::ShortBlocks { SHORT_K } else { self.block_len };
        SumOrder { block_len: (len < k).then_some(len), ..SumOrder::sequential(kernels.arithmetic) }
    }

    fn steps(&self, products: &Products<'_>, context: Context<'_>) -> Option<Steps> {
        let (Product { m, n, k, .. }, kernels) = (products.first, context.kernels);
        if n > self.nc || m > self.band_rows || self.partial_rows > 0 {
            return None;
        }
        let (buffers, workspace_bytes) = self.buffers(kernels, null_mut());
        let mut list = Vec::new();
        let of_product = |product: Product| self.kc_ranges(k).map(move |terms| (product, terms));
        for (product, terms) in products.iter().flat_map(of_product) {
            self.for_each_b_packing(&product, &terms, buffers.b, |source, size, target| {
                list.push(Step::PackB(source, size, target));
            });
            let finishes = self.has_epilogue(&product) && terms.end == k;
            for rows in blocks(m, if self.packs_a || finishes { self.mc } else { m }) {
                let chunk = product.part(rows.clone(), 0..product.needed_cols(rows.clone()).end);
                let block = self.block((&chunk, rows.start), &terms, &buffers, kernels);
                if self.packs_a {
                    list.push(Step::PackA(
                        chunk.a.at(0, terms.start),
                        (chunk.m, terms.len()),
                        buffers.a,
                    ));
                }
                self.cover(&block, Prefetch::NONE, &mut listing(kernels, &mut list));
                let epilogue = finishes.then(|| self.epilogue(&chunk, block.c));
                list.extend(epilogue.map(|it| Step::Epilogue(it, chunk.mask)));
            }
        }
        let in_workspace = [self.packs_a, self.packs_b(), self.buffers_sums()];
        Some(Steps { list, in_workspace, workspace_bytes })
    }

    unsafe fn run(&self, work: &Work<'_>) -> Result<()> {
        if let Some(small) = Small::new(&work.products.first, work.context.kernels) {
            let granularity = Granularity::WHOLE_PRODUCTS;
            let needs = TaskNeeds { granularity, workspace_bytes: 0, polls_watch: true };
            // SAFETY: the caller's contract holds, and the task's products are this thread's.
            return work.for_each_task(&needs, &|task, context, _| unsafe {
                let (batch, kernels) = (task.batch.clone(), context.kernels);
                match small.suits_groups(work.products) {
                    true => small.run_groups(work.products, batch, self.prefetch.c, kernels),
                    false => small.run(work.products, batch, kernels),
                }
            });
        }
        if let Some(slabs) = Slabs::new(self, work) {
            // SAFETY: the caller's contract holds.
            return unsafe { slabs.run(work) };
        }
        work.for_each_task(&self.needs(work.context.kernels), &|task, context, workspace| {
            // SAFETY: the caller's contract holds, and the task's part of C is this thread's.
            unsafe { self.run_task((work.products, task), None, context, workspace) }
        })
    }
}
