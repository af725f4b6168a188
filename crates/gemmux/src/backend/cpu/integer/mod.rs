//! Products of integers and booleans. Their sums wrap around, so every order gives NumPy's result.
//!
//! Operands are widened to the kernel's words as they are packed. Each block of C is summed over all
//! of `k` in a buffer, and then stored in C's own type.

mod copy;
mod nest;

pub(super) use copy::Integers;
use gemmux_microkernels::{InstructionSet, IntegerKernel};

use super::partition::{Granularity, Partition, Task, useful_threads};
use super::product::even_block;
use super::topology::Topology;
use super::workspace::{ThreadWorkspaces, with_workspace};
use crate::backend::{Kernel, Operands};
use crate::error::Result;
use crate::format::{DType, Integer};
use crate::host::float::in_default_mode;
use crate::host::interrupt::Watch;
use crate::host::limits::available_threads;
use crate::problem::{Problem, Rest, Role};

/// A block of B, with rows of this many bytes, fills half of a small L2. A is packed again for each.
const BLOCK_ROW_BYTES: usize = 2048;
const MC: usize = 384;
/// A block of B has this many steps.
const KC: usize = 128;

/// Up to this `n`, dot products are faster than tiles that are mostly padding.
const MAX_DOT_COLS: usize = 4;

/// With a shorter `k`, computing the second triangle is faster than mirroring the first.
const MIN_MIRRORED_K: usize = 256;

/// With this `m` and `n`, finding the operands' largest values takes little of the time.
const MIN_SCANNED_SIDE: usize = 96;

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
        let bits = |format: DType| format.as_integer().map_or(0, Integer::bits);
        Self::for_values(set, problem, [problem.a_format, problem.b_format].map(bits))
    }

    /// The product of operands whose values fit these bits.
    fn for_values(set: &'static InstructionSet, problem: &Problem, bits: [u32; 2]) -> Self {
        let is_transposed = match (problem.m() <= MAX_DOT_COLS, problem.n() <= MAX_DOT_COLS) {
            (true, false) => !problem.b.has_contiguous_rows(),
            (false, true) => !problem.a.has_contiguous_rows(),
            _ => !problem.c.has_contiguous_rows(),
        };
        let mut problem = if is_transposed { problem.transposed() } else { problem.clone() };
        problem.triangle.take_if(|it| it.rest == Rest::Mirrored && problem.a.cols < MIN_MIRRORED_K);
        let (kernels, output) = ((set.integers)(), problem.dtype(Role::C).unwrap_or(DType::I64));
        // Only the low bits of the terms reach the low bits of a sum, but a count of booleans must
        // not wrap around to false.
        let sum_bits = bits[0] + bits[1] + problem.k().next_power_of_two().ilog2();
        let is_long = sum_bits > i32::BITS && (output.size() == 8 || output == DType::Bool);
        let takes_halves = output.size() <= 2 || bits[0].max(bits[1]) <= i16::BITS;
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

    fn oriented<'a>(&self, operands: &Operands<'a>) -> Operands<'a> {
        if self.is_transposed { operands.transposed() } else { *operands }
    }

    /// # Safety
    /// As for [`Kernel::run`], with the operands of this product's own problem.
    unsafe fn run_tasks(&self, operands: &Operands<'_>) -> Result<()> {
        let (Self { problem, kernel, .. }, bytes) = (self, self.offsets()[3]);
        let (sizes, cycles) =
            ([problem.batch.len(), problem.m(), problem.n()], in_default_mode(|| self.cycles()));
        let threads = in_default_mode(|| useful_threads(cycles)).clamp(1, available_threads());
        let partition = (threads > 1).then(|| {
            let granularity =
                Granularity { rows: kernel.mr, cols: kernel.nr, extra_rows: 32, extra_cols: 16 };
            let shape = (sizes, problem.triangle.is_some());
            Partition::new(shape, granularity, (threads, Topology::get()), cycles)
        });
        with_workspace(ThreadWorkspaces::bytes(bytes, threads), |workspace| {
            let workspaces = ThreadWorkspaces::new(workspace, bytes);
            let run = |watch: Watch<'_>| {
                // SAFETY: the caller's contract, and each task has its own part of C.
                let work = |thread, task: &Task, _| unsafe {
                    self.run_task(task, operands, workspaces.get(thread), watch)
                };
                match &partition {
                    Some(partition) => partition.run(watch, &work),
                    None => work(
                        0,
                        &Task { batch: 0..sizes[0], rows: 0..sizes[1], cols: 0..sizes[2] },
                        0,
                    ),
                }
                watch.outcome()
            };
            if cycles >= super::work::CYCLES_PER_POLL {
                Watch::with_current(run)
            } else {
                run(Watch::NEVER)
            }
        })?
    }
}

impl Kernel for IntegerProduct {
    fn name(&self) -> String {
        format!("{}_integer", self.set.name)
    }

    /// Wide types often hold small counts, for which narrower kernels give the same result faster.
    unsafe fn run(&self, operands: &Operands<'_>) -> Result<()> {
        let (problem, operands) = (&self.problem, self.oriented(operands));
        // SAFETY: the caller's contract, and the narrower product has the same operands.
        unsafe {
            if self.term.size() == 2
                || problem.m().min(problem.n()) < MIN_SCANNED_SIDE
                || problem.k() == 0
            {
                return self.run_tasks(&operands);
            }
            let bits =
                [(Role::A, problem.a, problem.a_format), (Role::B, problem.b, problem.b_format)]
                    .map(|(role, matrix, format)| {
                        let origins = (0..problem.batch.len())
                            .map(|it| operands.at(problem.batch.offsets(it), problem).of(role));
                        origins
                            .map(|it| {
                                Integers::new(it, matrix, format).bits((matrix.rows, matrix.cols))
                            })
                            .fold(0, u32::max)
                    });
            let narrower = Self::for_values(self.set, problem, bits);
            narrower.run_tasks(&narrower.oriented(&operands))
        }
    }
}
