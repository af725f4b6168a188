//! `sme` and `accelerate`, the methods for a matrix unit that several cores share.
//!
//! C is cut into blocks by its size alone, and a thread takes one block through all of `k`. The unit
//! only sums. Meanwhile the cores pack and finish other blocks, so the unit stays busy.

mod accelerate;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::ptr::null_mut;

pub use accelerate::Accelerate;
use gemmux_microkernels::{Float, Kernels, MAX_SME_SIDE, Panels, RawMatrix, SmeArgs, SmeKernel};

use self::accelerate::is_pitched;
use super::{
    Blocked, Context, Layout, Loops, Product, Products, Result, Steps, SumOrder, Work, add_to,
    blocks, cost, even_block, pack_a, run_epilogue,
};
use crate::backend::cpu::pool;
use crate::backend::cpu::triangle::{Mask, run_masked_epilogue};
use crate::backend::cpu::workspace::{ThreadWorkspaces, with_workspace};
use crate::host::float::{has_default_mode, in_default_mode};

/// Blocks start at multiples of this, which the panels of packed weights divide.
const BLOCK_UNIT: usize = 64;

/// A unit works on squares of this side, so a thinner product wastes it.
const TILE: usize = 32;

/// Accelerate takes this many terms at once from operands that it reads in place.
const MAX_KC_IN_PLACE: usize = 8192;

/// Each use of a unit is assumed to take this many cycles beside its arithmetic.
const CYCLES_PER_CALL: f64 = 4000.0;

#[derive(Clone, Copy)]
enum Unit {
    Sme(&'static SmeKernel),
    Library(&'static Accelerate),
}

#[derive(Clone, Copy)]
pub struct MatrixUnit {
    unit: Unit,
    /// The most rows and columns of a block. Its buffers take about 2 MiB.
    side: usize,
    kc: usize,
    /// Whether the unit itself reads A, reads B, and writes C.
    in_place: [bool; 3],
    is_proven: bool,
}

/// The parts of one thread's workspace. `totals` has the sums of all blocks of `k` so far.
struct Buffers {
    a: RawMatrix,
    b: RawMatrix,
    sums: RawMatrix,
    totals: RawMatrix,
}

/// Cuts `0..len` into nearly equal parts of at most `side`, so that none is thin.
fn parts(len: usize, side: usize) -> (usize, impl Fn(usize) -> Range<usize>) {
    let (count, units) = (len.div_ceil(side), len.div_ceil(BLOCK_UNIT));
    let start = move |index: usize| len.min(units * index / count * BLOCK_UNIT);
    (count, move |index| start(index)..start(index + 1))
}

/// Packs these terms of a block's B, which may be packed weights.
unsafe fn pack_b(block: &Product, terms: &Range<usize>, target: Panels, kernels: &Kernels) {
    let width = if block.b_is_packed { kernels.nr } else { block.n };
    for (index, cols) in blocks(block.n, width).enumerate() {
        let source = block.b_panels(terms.start, width).panel(index);
        let first = target.panel(cols.start / target.width).at(0, cols.start % target.width);
        let pack = kernels.of(source.dtype).pack_b;
        // SAFETY: the caller guarantees B, and room for the copy.
        unsafe { pack(source, (terms.len(), cols.len()), Panels { first, ..target }) };
    }
}

impl MatrixUnit {
    #[inline]
    pub fn sme(products: &Products<'_>, context: Context<'_>) -> Option<Self> {
        let (units, is_f64) = (&context.machine.units, context.kernels.accumulator == Float::F64);
        let unit = Unit::Sme(units.sme[usize::from(is_f64)]?);
        let Product { m, n, k, is_interleaved, .. } = products.first;
        let side = if is_f64 { 256 } else { 384 };
        let is_proven = units.is_apple && !is_f64 && m.min(n).min(k) >= 2 * TILE;
        // A is packed as a B is, which would expand complex numbers twice.
        let kc = even_block(k, side, 16);
        (!is_interleaved).then_some(Self { unit, side, kc, in_place: [false; 3], is_proven })
    }

    #[inline]
    pub fn accelerate(products: &Products<'_>, context: Context<'_>) -> Option<Self> {
        let (library, Product { m, n, k, a, b, c, b_is_packed, is_interleaved, mask, .. }) =
            (context.accelerate?, products.first);
        // For a single row, Accelerate can read a C whose beta is 0 (MLX's report 3563).
        if m.min(n) < 2 || k == 0 {
            return None;
        }
        let accumulator = context.kernels.accumulator;
        let suits =
            |matrix: RawMatrix, size| matrix.dtype == accumulator && is_pitched(matrix, size);
        let reads_a = (!is_interleaved || a.has_contiguous_rows()) && suits(a, (m, k));
        let reads_b = !b_is_packed && !is_interleaved && suits(b, (k, n));
        let kc = even_block(k, if reads_a && reads_b { MAX_KC_IN_PLACE } else { 256 }, 16);
        let writes_c = k <= kc
            && !mask.is_some_and(Mask::is_exact)
            && c.has_contiguous_rows()
            && suits(c, (m, n));
        // On its own threads, the library would keep neither our limit nor a forked child alive.
        let is_proven = context.machine.units.is_apple
            && m.min(n).min(k) >= TILE
            && library.blas().is_ok_and(|blas| blas.threading.is_some());
        let unit = Unit::Library(library);
        Some(Self { unit, side: 512, kc, in_place: [reads_a, reads_b, writes_c], is_proven })
    }

    /// The buffers in a workspace, and the bytes that they take.
    fn buffers(&self, whole: &Product, kernels: &Kernels, start: *mut u8) -> (Buffers, usize) {
        let [rows, cols] =
            [whole.m, whole.n].map(|it| it.next_multiple_of(MAX_SME_SIDE).min(self.side));
        let mut layout = Layout { start, bytes: 0, dtype: kernels.accumulator };
        let mut take = |is_needed, rows, cols| {
            layout.take(if is_needed { rows } else { 0 }, kernels.leading_dimension(cols))
        };
        let [a, b, c] = self.in_place;
        let has_sums = matches!(self.unit, Unit::Sme(_)) && whole.k > self.kc;
        let buffers = Buffers {
            a: take(!a, rows, self.kc),
            b: take(!b, self.kc, cols),
            sums: take(has_sums, rows, cols),
            totals: take(!c, rows, cols),
        };
        (buffers, layout.bytes)
    }

    /// Adds these terms of a block to the totals, with SME.
    unsafe fn add_by_sme(
        kernel: &SmeKernel,
        (block, terms): (&Product, Range<usize>),
        buffers: &Buffers,
        kernels: &Kernels,
    ) {
        let (Product { m, n, a, .. }, k) = (*block, terms.len());
        // SAFETY: the CPU has the kernel's instructions, the caller guarantees the block, and each
        // buffer has room for whole tiles.
        unsafe {
            let side = (kernel.side)();
            let [of_a, of_b] = [buffers.a, buffers.b].map(|buffer| {
                let first = RawMatrix::row_major(buffer.origin, side, buffer.dtype);
                Panels { first, width: side, stride: first.row_stride * k as isize }
            });
            (kernels.of(a.dtype).pack_b)(a.at(0, terms.start).transposed(), (k, m), of_a);
            pack_b(block, &terms, of_b, kernels);
            let sums = if terms.start == 0 { buffers.totals } else { buffers.sums };
            (kernel.multiply)(&SmeArgs {
                a: of_a.first.origin,
                b: of_b.first.origin,
                sums: sums.origin,
                sums_row_stride: sums.row_stride,
                tiles: [m, n].map(|len| len.div_ceil(side)),
                k,
            });
            if terms.start > 0 {
                add_to(kernels, buffers.totals, (m, n), sums);
            }
        }
    }

    /// Adds these terms of a block to the totals, or else computes C, with the library.
    unsafe fn add_by_library(
        &self,
        blas: &accelerate::Blas,
        (block, terms): (&Product, Range<usize>),
        buffers: &Buffers,
        kernels: &Kernels,
    ) {
        let (Product { m, n, .. }, k) = (*block, terms.len());
        let [reads_a, reads_b, writes_c] = self.in_place;
        let (mut a, mut b) = (block.a.at(0, terms.start), block.b.at(terms.start, 0));
        let (c, scalars) = match writes_c {
            true => (block.c, [block.alpha, block.beta]),
            false => (buffers.totals, [1.0, (terms.start > 0).into()]),
        };
        // SAFETY: the caller guarantees the block, and each operand is pitched or in a buffer.
        unsafe {
            if k == 0 {
                // Only the rest of a split `k` can be empty, and its `beta` is 0.
                return (0..m).for_each(|row| c.address(row, 0).write_bytes(0, n * c.dtype.size()));
            }
            if !reads_a {
                pack_a(kernels, a, (m, k), buffers.a);
                a = buffers.a;
            }
            if !reads_b {
                pack_b(block, &terms, Panels::whole(buffers.b), kernels);
                b = buffers.b;
            }
            blas.multiply([m, n, k], [a, b, c], scalars);
        }
    }

    /// Runs `add` on each block of C and of `k`, and finishes the blocks.
    unsafe fn run_blocks(
        &self,
        &Work { products, threads, context, .. }: &Work<'_>,
        add: impl Fn((&Product, Range<usize>), &Buffers) + Sync,
    ) -> Result<()> {
        let (whole, Context { kernels, machine, watch, .. }) = (&products.first, context);
        let [(down, rows), (across, cols)] = [whole.m, whole.n].map(|len| parts(len, self.side));
        let tasks = products.len() * down * across;
        let threads = threads.min(tasks).min(machine.units.performance_cores.unwrap_or(threads));
        let (_, bytes) = self.buffers(whole, kernels, null_mut());
        with_workspace(ThreadWorkspaces::bytes(bytes, threads), |workspace| {
            let workspaces = ThreadWorkspaces::new(workspace, bytes);
            pool::run(threads, tasks, watch, &|thread, task| {
                let (buffers, _) = self.buffers(whole, kernels, workspaces.get(thread));
                let product = products.get(task / across / down);
                let block = product.part(rows(task / across % down), cols(task % across));
                if block.needed_cols(0..block.m).is_empty() {
                    return;
                }
                for terms in blocks(block.k, self.kc) {
                    if watch.is_active() && watch.poll() {
                        return;
                    }
                    add((&block, terms), &buffers);
                }
                // SAFETY: the caller's contract holds, and the block is this thread's.
                unsafe {
                    if !self.in_place[2] {
                        run_masked_epilogue(kernels, &block.epilogue(buffers.totals), block.mask);
                    } else if block.has_bias_or_activation() {
                        run_epilogue(kernels, &block.epilogue_in_place());
                    }
                }
            });
        })
    }
}

impl Loops for MatrixUnit {
    /// The units' published rates are taken as multiples of all the cores' modelled rate.
    fn cycles(&self, product: &Product, context: Context<'_>) -> f64 {
        let (Product { m, n, k, a, b, c, .. }, kernels) = (*product, context.kernels);
        let in_f32 = if matches!(self.unit, Unit::Sme(_)) { 3.0 } else { 4.0 };
        let speed_up = if kernels.accumulator == Float::F64 { in_f32 / 2.0 } else { in_f32 };
        let [rows, cols] = [m, n].map(|len| len.next_multiple_of(TILE) as f64);
        let [down, across] = [m, n].map(|len| len.div_ceil(self.side) as f64);
        let passes = k.div_ceil(self.kc).max(1) as f64;
        let on_cores = [
            across * cost::packing(a, m, k, context),
            down * cost::packing(b, k, n, context),
            passes * cost::epilogue(&product.epilogue(c), context),
        ];
        let needed = on_cores.into_iter().zip(self.in_place).filter(|(_, in_place)| !in_place);
        let whole = rows * cols * k as f64 / (2 * kernels.lanes) as f64 / speed_up
            + needed.map(|(cycles, _)| cycles).sum::<f64>()
            + down * across * passes * CYCLES_PER_CALL;
        // A triangle skips the blocks that lie outside it.
        if product.mask.is_some() { whole * (0.5 + 0.5 / down) } else { whole }
    }

    fn is_proven(&self) -> bool {
        self.is_proven
    }

    fn sum_order(&self, k: usize, _: &Kernels) -> SumOrder {
        let arithmetic = match self.unit {
            Unit::Sme(_) => "fma",
            Unit::Library(_) => "Accelerate's own order",
        };
        SumOrder { block_len: (self.kc < k).then_some(self.kc), ..SumOrder::sequential(arithmetic) }
    }

    fn steps(&self, _: &Products<'_>, _: Context<'_>) -> Option<Steps> {
        None
    }

    unsafe fn run(&self, work: &Work<'_>) -> Result<()> {
        let kernels = work.context.kernels;
        // SAFETY: the caller's contract holds, and each block gets buffers of its own.
        unsafe {
            match self.unit {
                Unit::Sme(kernel) => self.run_blocks(work, |terms, buffers| {
                    Self::add_by_sme(kernel, terms, buffers, kernels);
                }),
                // Apple doesn't say that its library follows the caller's rounding and flushing.
                Unit::Library(_) if !has_default_mode() => {
                    in_default_mode(|| Blocked::packed(work.products, work.context)).run(work)
                }
                Unit::Library(library) => {
                    let blas = library.blas()?;
                    let threads = if blas.threading.is_some() { work.threads } else { 1 };
                    self.run_blocks(&Work { threads, ..*work }, |terms, buffers| {
                        self.add_by_library(blas, terms, buffers, kernels);
                    })
                }
            }
        }
    }
}
