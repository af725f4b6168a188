//! Products of integers and booleans. Their sums wrap around, so every order gives NumPy's result.
//!
//! Operands are widened to the kernel's words as they are packed. Each block of C is summed over all
//! of `k` in a buffer, and then stored in C's own type.

mod copy;

use std::ops::Range;

pub(super) use copy::Integers;
use gemmux_microkernels::{CACHE_LINE, InstructionSet, IntegerKernel};

use super::partition::{Granularity, Task, Tasks, useful_threads};
use super::pool;
use super::product::{blocks, even_block};
use super::workspace::{ThreadWorkspaces, with_workspace};
use crate::backend::{Kernel, Operands};
use crate::error::Result;
use crate::format::{Band, DType, Integer};
use crate::host::float::in_default_mode;
use crate::host::interrupt::Watch;
use crate::host::limits::available_threads;
use crate::problem::{Problem, Rest, Role};

/// The sums of MC rows and a block of B, with rows of this many bytes, fill most of a small L2.
const BLOCK_ROW_BYTES: usize = 1024;
const MC: usize = 384;
/// A block of B has this many steps.
const KC: usize = 256;

/// This many rows of A are packed at once. It is a multiple of every MR.
const PACKED_ROWS: usize = 24;

/// Up to this `n`, dot products are faster than tiles that are mostly padding.
const MAX_DOT_COLS: usize = 4;

/// With a shorter `k`, computing the second triangle is faster than mirroring the first.
const MIN_MIRRORED_K: usize = 256;

pub(super) struct IntegerProduct {
    set: &'static InstructionSet,
    problem: Problem,
    is_transposed: bool,
    kernel: IntegerKernel,
    /// The type of a packed term, and that of a sum.
    term: Integer,
    sum: Integer,
    /// Whether each sum is a dot product, with B packed by columns.
    takes_dots: bool,
    /// The rows, columns and steps of a block, padded to whole tiles.
    block: [usize; 3],
}

impl IntegerProduct {
    pub fn new(set: &'static InstructionSet, problem: &Problem) -> Self {
        let is_transposed = match (problem.m() <= MAX_DOT_COLS, problem.n() <= MAX_DOT_COLS) {
            (true, false) => !problem.b.has_contiguous_rows(),
            (false, true) => !problem.a.has_contiguous_rows(),
            _ => !problem.c.has_contiguous_rows(),
        };
        let mut problem = if is_transposed { problem.transposed() } else { problem.clone() };
        problem.triangle.take_if(|it| it.rest == Rest::Mirrored && problem.a.cols < MIN_MIRRORED_K);
        let (kernels, output) = ((set.integers)(), problem.dtype(Role::C).unwrap_or(DType::I64));
        let fits_a_half =
            |it: DType| it.as_integer().is_some_and(|it| Integer::Signed(2).holds(it));
        // Only the low bits of the terms reach the low bits of a sum.
        let takes_halves =
            output.size() <= 2 || (fits_a_half(problem.a_format) && fits_a_half(problem.b_format));
        // A count of booleans must not wrap around to false.
        let is_long = output.size() == 8 || (output == DType::Bool && problem.k() as u64 >> 32 > 0);
        let (kernel, term_bytes, sum_bytes) = match kernels.pairs {
            _ if is_long => (kernels.longs, 8, 8),
            Some(pairs) if takes_halves => (pairs, 2, 4),
            _ => (kernels.words, 4, 4),
        };
        let takes_dots = problem.n() <= MAX_DOT_COLS && problem.k() > 2 * MAX_DOT_COLS;
        let (mr, nr) = if takes_dots { (1, 1) } else { (kernel.mr, kernel.nr) };
        let block = [
            even_block(problem.m(), MC, mr).next_multiple_of(mr),
            even_block(problem.n(), BLOCK_ROW_BYTES / sum_bytes, nr).next_multiple_of(nr),
            problem.k().div_ceil(sum_bytes / term_bytes).clamp(1, KC),
        ];
        let (term, sum) = (Integer::Signed(term_bytes), Integer::Signed(sum_bytes));
        Self { set, problem, is_transposed, kernel, term, sum, takes_dots, block }
    }

    fn terms_per_step(&self) -> usize {
        self.sum.size() / self.term.size()
    }

    /// An estimate of the time on one thread, which decides only how many threads there are.
    pub fn cycles(&self) -> f64 {
        let (problem, per_cycle) = (&self.problem, self.kernel.nr * self.terms_per_step() / 2);
        let [m, n, k] = [problem.m(), problem.n(), problem.k()].map(|size| size as f64);
        problem.batch.len() as f64 * (m * n * k / per_cycle as f64 + (m * k + k * n + m * n) / 2.0)
    }

    /// The offsets in a thread's workspace of A, B and the sums, and then its size.
    fn offsets(&self) -> [usize; 4] {
        let [rows, cols, steps] = self.block;
        let [a, b, sums] = [rows.min(PACKED_ROWS) * steps, steps * cols, rows * cols]
            .map(|words| (words * self.sum.size()).next_multiple_of(CACHE_LINE));
        [0, a, a + b, a + b + sums]
    }

    unsafe fn run_task(
        &self,
        task: &Task,
        operands: &Operands<'_>,
        workspace: *mut u8,
        watch: Watch<'_>,
    ) {
        let (problem, offsets) = (&self.problem, self.offsets());
        let band = problem.triangle.map_or(Band::ALL, |it| it.side.band());
        let within = |whole: &Range<usize>, size| {
            let start = whole.start;
            blocks(whole.len(), size).map(move |part| start + part.start..start + part.end)
        };
        // SAFETY: this is the thread's workspace, whose padding the kernels read.
        unsafe { workspace.write_bytes(0, offsets[2]) };
        let buffers = [0, 1, 2].map(|it| workspace.wrapping_add(offsets[it]));
        for index in task.batch.clone() {
            let operands = operands.at(problem.batch.offsets(index), problem);
            for rows in within(&task.rows, self.block[0]) {
                for cols in within(&band.cols(rows.clone(), task.cols.clone()), self.block[1]) {
                    let block = [rows.clone(), cols];
                    // SAFETY: the caller's contract holds for this block.
                    unsafe {
                        if block[1].is_empty()
                            || !self.sum_block(&operands, (&block, band), buffers, watch)
                        {
                            continue;
                        }
                        self.store(&operands, (&block, band), buffers[2]);
                    }
                }
                if watch.is_raised() {
                    return;
                }
            }
        }
    }

    /// Leaves a block's sums in the last buffer, unless it is interrupted.
    unsafe fn sum_block(
        &self,
        operands: &Operands<'_>,
        ([rows, cols], band): (&[Range<usize>; 2], Band),
        [packed_a, packed_b, sums]: [*mut u8; 3],
        watch: Watch<'_>,
    ) -> bool {
        let Self { ref problem, kernel: IntegerKernel { mr, nr, tile, dot }, term, sum, .. } =
            *self;
        let a = Integers::new(operands.a, problem.a, problem.a_format).at(rows.start, 0);
        let b = Integers::new(operands.b, problem.b, problem.b_format).at(0, cols.start);
        let (per_step, row_words) = (self.terms_per_step(), self.block[1]);
        let (sums, band) =
            (Integers::row_major(sums, row_words, sum), band.at(rows.start, cols.start));
        // SAFETY: each copy is of a part of A or B, and the buffers hold a block's whole tiles.
        unsafe {
            sums.origin.write_bytes(0, self.block[0] * row_words * sum.size());
            for terms in blocks(problem.k(), self.block[2] * per_step).filter(|it| !it.is_empty()) {
                if watch.is_active() && watch.poll() {
                    return false;
                }
                let (len, steps) = (terms.len(), terms.len().div_ceil(per_step));
                let (a, b) = (a.at(0, terms.start), b.at(terms.start, 0));
                let [a_rows, b_cols] =
                    [packed_a, packed_b].map(|it| Integers::row_major(it, steps * per_step, term));
                let panel = |col: usize| b_cols.at(col, 0).origin;
                if self.takes_dots {
                    b.transposed().copy_to(b_cols, (cols.len(), len));
                }
                for part in blocks(cols.len(), nr).filter(|_| !self.takes_dots) {
                    // The terms of one step share a word.
                    for first in 0..per_step {
                        let origin = panel(part.start).add(first * term.size());
                        let target =
                            Integers { format: term, ..Integers::row_major(origin, nr, sum) };
                        let size = ((len - first).div_ceil(per_step), part.len());
                        b.at(first, part.start).every(per_step).copy_to(target, size);
                    }
                }
                for chunk in blocks(rows.len(), PACKED_ROWS) {
                    a.at(chunk.start, 0).copy_to(a_rows, (chunk.len(), len));
                    for row in (0..chunk.len()).filter(|_| len % per_step != 0) {
                        a_rows.at(row, len).origin.write_bytes(0, term.size());
                    }
                    for row in chunk.clone().step_by(if self.takes_dots { 1 } else { mr }) {
                        let (a, sums) = (a_rows.at(row - chunk.start, 0).origin, sums.at(row, 0));
                        let needed = band.cols(row..row + mr, 0..cols.len());
                        if self.takes_dots {
                            needed
                                .for_each(|col| dot(steps, a, panel(col), sums.at(0, col).origin));
                            continue;
                        }
                        for col in (needed.start / nr * nr..needed.end).step_by(nr) {
                            tile(steps, a, panel(col), sums.at(0, col).origin, row_words);
                        }
                    }
                }
            }
        }
        true
    }

    /// Takes a block's sums to C, with the epilogue and any mirror image.
    unsafe fn store(
        &self,
        operands: &Operands<'_>,
        ([rows, cols], band): (&[Range<usize>; 2], Band),
        sums: *mut u8,
    ) {
        let (problem, sums) = (&self.problem, Integers::row_major(sums, self.block[1], self.sum));
        let of = |role, matrix| {
            problem.dtype(role).map(|it| Integers::new(operands.of(role), matrix, it))
        };
        let c = of(Role::C, problem.c).expect("C is always written");
        let bias = problem.epilogue.bias.and_then(|bias| of(Role::Bias, bias.matrix));
        let is_plain = operands.alpha == 1.0 && !problem.epilogue.reads_c && bias.is_none();
        // SAFETY: each copy is of a part of the block, whose rows fit the two arrays.
        unsafe {
            if is_plain && problem.triangle.is_none() {
                return sums.copy_to(c.at(rows.start, cols.start), (rows.len(), cols.len()));
            }
            let [mut values, mut totals] = [[0_i64; BLOCK_ROW_BYTES / 4]; 2];
            let as_row =
                |it: &mut [i64]| Integers::row_major(it.as_mut_ptr().cast(), 0, Integer::Signed(8));
            for row in rows.clone() {
                let run = band.cols(row..row + 1, cols.clone());
                let (size, to) = ((1, run.len()), c.at(row, run.start));
                let addends = [
                    Some((sums.at(row - rows.start, run.start - cols.start), operands.alpha)),
                    problem.epilogue.reads_c.then_some((to, operands.beta)),
                    bias.map(|bias| (bias.at(row, run.start), 1.0)),
                ];
                totals[..run.len()].fill(0);
                for (addend, scalar) in addends.into_iter().flatten() {
                    addend.copy_to(as_row(&mut values), size);
                    for (total, value) in totals.iter_mut().zip(&values[..run.len()]) {
                        *total = match c.format {
                            Integer::Bool => *total | i64::from(*value != 0 && scalar != 0.0),
                            _ => total.wrapping_add(value.wrapping_mul(scalar as i64)),
                        };
                    }
                }
                as_row(&mut totals).copy_to(to, size);
                if problem.triangle.is_some_and(|it| it.rest == Rest::Mirrored) {
                    as_row(&mut totals).copy_to(c.transposed().at(row, run.start), size);
                }
            }
        }
    }
}

impl Kernel for IntegerProduct {
    fn name(&self) -> String {
        format!("{}_integer", self.set.name)
    }

    unsafe fn run(&self, operands: &Operands<'_>) -> Result<()> {
        let (Self { problem, kernel, .. }, bytes) = (self, self.offsets()[3]);
        let operands = &if self.is_transposed { operands.transposed() } else { *operands };
        let (threads, tasks) = in_default_mode(|| {
            let threads = useful_threads(self.cycles()).clamp(1, available_threads());
            let sizes = [problem.batch.len(), problem.m(), problem.n()];
            let granularity =
                Granularity { rows: kernel.mr, cols: kernel.nr, extra_rows: 32, extra_cols: 16 };
            let shares = super::triangle::shares(threads, problem.triangle.is_some());
            (
                threads,
                Tasks::new(
                    sizes,
                    granularity,
                    shares,
                    if threads > 1 { self.cycles() } else { 0.0 },
                ),
            )
        });
        with_workspace(ThreadWorkspaces::bytes(bytes, threads), |workspace| {
            let workspaces = ThreadWorkspaces::new(workspace, bytes);
            let run = |watch: Watch<'_>| {
                pool::run(threads, tasks.len(), watch, &|thread, task| {
                    // SAFETY: the caller's contract, and each task has its own part of C.
                    unsafe {
                        self.run_task(&tasks.get(task), operands, workspaces.get(thread), watch)
                    }
                });
                watch.outcome()
            };
            let is_long = in_default_mode(|| self.cycles() >= super::work::CYCLES_PER_POLL);
            if is_long { Watch::with_current(run) } else { run(Watch::NEVER) }
        })?
    }
}
