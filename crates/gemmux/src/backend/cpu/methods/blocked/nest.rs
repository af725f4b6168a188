//! The loop nest. It is BLIS's with A and B exchanged, because here rows are the contiguous axis.
//!
//! ```text
//! for each band of rows              only if partial sums need a buffer, which the band bounds
//!   for each NC columns
//!     for each KC terms              this KC x NC block of B stays in L2, in panels NR wide
//!       for each MC rows             A is packed, and C finished, in chunks that stay in L1
//!         for each MR rows           the macrokernel
//!           for each NR columns      the microkernel
//! ```

use std::ops::Range;

use gemmux_microkernels::{Epilogue, Kernels, Panels, RawMatrix};

use super::inside::cover_inside_triangle;
use super::slabs::Packed;
use super::{
    BAccess, Block, Blocked, Buffers, Context, Macrokernel, Prefetch, Product, Products, Sums,
    TRANSPOSING_MC, Task, Visitor, add_to, blocks, multiplying, pack_a, prefetch_rounds,
};
use crate::backend::cpu::triangle::run_masked_epilogue;

/// This many FMAs of whole vectors take about a millisecond.
const FMAS_PER_POLL: usize = 8 << 20;

impl Blocked {
    /// Runs the loops over the batch, the bands and NC. With `packed`, which starts at the task, the loops
    /// cover only the blocks of `k` that it holds.
    pub(super) unsafe fn run_task(
        &self,
        (products, task): (&Products<'_>, &Task),
        packed: Option<Packed>,
        context: Context<'_>,
        workspace: *mut u8,
    ) {
        let (buffers, _) = self.buffers(context.kernels, workspace);
        for index in task.batch.clone() {
            let product = task.part_of(products, index);
            let next_product = (self.prefetches_b && index + 1 < task.batch.end)
                .then(|| task.part_of(products, index + 1));
            for rows in blocks(product.m, self.band_rows) {
                for cols in blocks(product.n, self.nc) {
                    let part = product.part(rows.clone(), cols.clone());
                    if part.needed_cols(0..part.m).is_empty() {
                        continue;
                    }
                    let next = match cols.end < product.n {
                        true => Some(product.part(rows.clone(), cols.end..product.n)),
                        false => next_product,
                    };
                    let packed = packed.map(|it| it.at(rows.start, cols.start));
                    // SAFETY: the caller's contract holds for this part.
                    unsafe { self.run_part(&part, next.as_ref(), packed, &buffers, context) };
                    if context.watch.is_raised() {
                        return;
                    }
                }
            }
        }
    }

    /// The loops over KC and MC, for one band by NC columns. `next` is the part that follows.
    unsafe fn run_part(
        &self,
        part: &Product,
        next: Option<&Product>,
        packed: Option<Packed>,
        buffers: &Buffers,
        Context { kernels, watch, .. }: Context<'_>,
    ) {
        let (first, count) = packed.map_or((0, usize::MAX), |it| (it.first_block, it.blocks));
        let (packs_a, buffers_chunk) = (
            self.packs_a && packed.is_none_or(|it| it.a.is_none()),
            self.sums == Sums::InChunkBuffer,
        );
        let prefetch =
            Prefetch { a: self.prefetch.a && !packs_a, c: self.prefetch.c && !buffers_chunk };
        for (index, terms) in self.kc_ranges(part.k).skip(first).take(count).enumerate() {
            let of_block = packed.map(|it| it.of_block(index));
            let (packed_a, packed_b) = (of_block.and_then(|it| it.a), of_block.and_then(|it| it.b));
            if packed_b.is_none() {
                // SAFETY: the source is within B, and the buffer holds the largest block.
                self.for_each_b_packing(part, &terms, buffers.b, |source, size, target| unsafe {
                    (kernels.of(source.dtype).pack_b)(source, size, target);
                });
            }
            // SAFETY: each matrix of a block is a part of the caller's, or a buffer that holds one.
            let (tiles, steps) = (&mut unsafe { multiplying(kernels) }, kernels.steps(terms.len()));
            let rounds = |rows| prefetch_rounds(kernels, [rows, part.n, steps]);
            let following = match terms.end < part.k && index + 1 < count {
                true => Some((part, terms.end)),
                false => next.map(|next| (next, first * self.kc)),
            };
            if let Some((owner, start)) =
                following.filter(|_| self.prefetches_b && packed_b.is_none())
            {
                self.prefetch_block(owner, start, rounds(part.m), tiles);
            }
            let finishes = self.has_epilogue(part) && terms.end == part.k;
            let rows_per_poll = match watch.is_active() {
                true => (FMAS_PER_POLL / (kernels.vectors_for(part.n) * steps).max(1))
                    .max(1)
                    .next_multiple_of(TRANSPOSING_MC),
                false => part.m,
            };
            let block_prefetchers = tiles.prefetchers.len();
            let has_chunks = packs_a || finishes || part.mask.is_some();
            // Low chunks follow a triangle's edge closely, and only packing needs tall ones.
            let follows_edge = part.mask.is_some() && packed_a.is_some();
            let mc = if follows_edge { self.mc.min(2 * kernels.mr) } else { self.mc };
            for rows in blocks(part.m, if has_chunks { mc } else { rows_per_poll }) {
                // The first chunk polls for an interrupt, and so does one chunk in every
                // `rows_per_poll` rows.
                if watch.is_active() && rows.start % rows_per_poll < rows.len() && watch.poll() {
                    return;
                }
                let cols = part.needed_cols(rows.clone());
                if cols.is_empty() {
                    continue;
                }
                let first_panel = if cols.start == 0 { 0 } else { cols.start / kernels.nr };
                let mut chunk = part.part(rows.clone(), first_panel * kernels.nr..cols.end);
                let mut block = self.block((&chunk, rows.start), &terms, buffers, kernels);
                if self.packs_b() {
                    block.b = packed_b.unwrap_or(block.b);
                    block.b.first = block.b.panel(first_panel);
                }
                if let Some(a) = packed_a {
                    block.a = a.at(rows.start, 0);
                } else if packs_a {
                    let (a, size) = (chunk.a.at(0, terms.start), (chunk.m, terms.len()));
                    // SAFETY: the chunk is within A, and the buffer holds the largest chunk.
                    unsafe { pack_a(kernels, a, size, buffers.a) };
                    if self.prefetch.a {
                        tiles.prefetch(a.at(chunk.m, 0), size, rounds(chunk.m));
                    }
                }
                if buffers_chunk {
                    let prefetch = Prefetch { c: self.prefetch.c, ..prefetch };
                    cover_inside_triangle(&mut chunk, &mut block, prefetch, tiles);
                }
                // With a large `k`, prefetching C for the epilogue costs more than it saves.
                if self.prefetch.c && buffers_chunk && !kernels.prefetches_c(steps) {
                    tiles.prefetch(chunk.c, (chunk.m, chunk.n), rounds(chunk.m));
                }
                self.cover(&block, prefetch, tiles);
                tiles.prefetchers.truncate(block_prefetchers);
                let mut sums = block.c;
                if self.partial_rows > 0 && terms.start >= self.block_len {
                    sums = self.sums_of((&chunk, rows.start), buffers);
                    if terms.end == part.k || terms.end.is_multiple_of(self.block_len) {
                        // SAFETY: both hold the chunk's sums, which are this thread's.
                        unsafe { add_to(kernels, sums, (chunk.m, chunk.n), block.c) };
                    }
                }
                if finishes {
                    // SAFETY: the sums are now complete, and the caller guarantees the chunk.
                    unsafe {
                        run_masked_epilogue(kernels, &self.epilogue(&chunk, sums), chunk.mask)
                    };
                }
            }
        }
    }

    /// Visits the source, size and target of each call that packs these terms of B. Packed weights
    /// take one call for each panel.
    #[inline]
    pub(super) fn for_each_b_packing(
        &self,
        part: &Product,
        terms: &Range<usize>,
        buffer: Panels,
        mut visit: impl FnMut(RawMatrix, (usize, usize), Panels),
    ) {
        if self.packs_b() {
            let source = part.b_panels(terms.start, buffer.width);
            let width = if part.b_is_packed { source.width } else { part.n };
            for (index, cols) in blocks(part.n, width).enumerate() {
                let target = Panels { first: buffer.panel(index), ..buffer };
                visit(source.panel(index), (terms.len(), cols.len()), target);
            }
        }
    }

    /// What the macrokernel computes for these terms of a chunk, which starts at `row` of its band.
    #[inline]
    pub(super) fn block(
        &self,
        (chunk, row): (&Product, usize),
        terms: &Range<usize>,
        buffers: &Buffers,
        kernels: &Kernels,
    ) -> Block {
        let a = if self.packs_a { buffers.a } else { chunk.a.at(0, terms.start) };
        let b = if self.packs_b() { buffers.b } else { chunk.b_panels(terms.start, kernels.nr) };
        let (sums, is_later) = (self.sums_of((chunk, row), buffers), terms.start >= self.block_len);
        let (c, alpha, beta) = match self.sums {
            Sums::ScaledInC => (sums, chunk.alpha, chunk.beta),
            _ if is_later && self.resumes_sums() => (buffers.partial.at(row, 0), 1.0, 0.0),
            _ => (sums, 1.0, f64::from(is_later)),
        };
        let (k, resumes) = (
            kernels.steps(terms.len()),
            self.resumes_sums() && !terms.start.is_multiple_of(self.block_len),
        );
        Block { m: chunk.m, n: chunk.n, k, a, b, c, alpha, beta, resumes }
    }

    /// Where the sums of a chunk build up, if it starts at `row` of its band.
    #[inline]
    fn sums_of(&self, (chunk, row): (&Product, usize), buffers: &Buffers) -> RawMatrix {
        match self.sums {
            Sums::ScaledInC | Sums::RawInC => chunk.c,
            Sums::InChunkBuffer => buffers.sums,
            Sums::InBandBuffer => buffers.sums.at(row, 0),
        }
    }

    #[inline]
    pub(super) fn cover(
        &self,
        block: &Block,
        prefetch: Prefetch,
        tiles: &mut Macrokernel<impl Visitor>,
    ) {
        match self.b_access {
            BAccess::Axpy { is_in_memory } => tiles.cover_with_axpy(block, is_in_memory),
            BAccess::ShortBlocks => tiles.cover_with_short_blocks(block),
            BAccess::Packed | BAccess::InPlace | BAccess::AlongRows => tiles.cover(block, prefetch),
        }
    }

    pub(super) fn has_epilogue(&self, part: &Product) -> bool {
        let must_scale = self.sums == Sums::RawInC && part.alpha != 1.0;
        self.buffers_sums() || must_scale || part.has_bias_or_activation()
    }

    pub(super) fn epilogue(&self, chunk: &Product, sums: RawMatrix) -> Epilogue {
        if self.sums == Sums::ScaledInC { chunk.epilogue_in_place() } else { chunk.epilogue(sums) }
    }

    /// Prefetches the first NC columns of a part, from the term at `start` on.
    fn prefetch_block(
        &self,
        part: &Product,
        start: usize,
        rounds: usize,
        tiles: &mut Macrokernel<impl Visitor>,
    ) {
        let (k, n) = (self.kc.min(part.k - start), self.nc.min(part.n));
        let Panels { first, width, stride } = part.b_panels(start, tiles.kernels.nr);
        if part.b_is_packed {
            // Each panel is one run of memory.
            let runs = RawMatrix { row_stride: stride, ..first };
            tiles.prefetch(runs, (n.div_ceil(width), k * width), rounds);
        } else {
            let (b, size) = part.as_stored(first, (k, n));
            tiles.prefetch(b, size, rounds);
        }
        if self.prefetches_whole_a {
            tiles.prefetch(part.a.at(0, start), (part.m, k), rounds);
        }
    }
}
