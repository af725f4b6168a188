//! Running a method's tasks on threads, each with a workspace of its own.

use std::ops::Range;

use super::Context;
use super::partition::{Granularity, Partition, Task};
use super::product::{Products, blocks};
use super::workspace::{ThreadWorkspaces, with_workspace};
use crate::error::Result;
use crate::host::float::in_default_mode;
use crate::host::interrupt::Watch;

/// Work of this many cycles, about a millisecond, runs without polling for an interrupt.
pub(super) const CYCLES_PER_POLL: f64 = 4e6;

/// Products as their method sees them, and the threads that they get.
#[derive(Clone, Copy)]
pub(super) struct Work<'a> {
    pub products: &'a Products<'a>,
    pub threads: usize,
    /// The predicted cycles on one thread.
    pub cycles: f64,
    pub context: Context<'a>,
}

/// What a method needs of its tasks.
pub(super) struct TaskNeeds {
    pub granularity: Granularity,
    /// The workspace of one thread.
    pub workspace_bytes: usize,
    /// Whether the method itself polls the watch every few milliseconds within one product.
    pub polls_watch: bool,
}

/// Multiplies one task, given the thread's workspace.
type RunTask<'a> = &'a (dyn Fn(&Task, Context<'_>, *mut u8) + Sync);

impl Work<'_> {
    /// Calls `run` for tasks that cover C once. Calls at the same time have different workspaces.
    pub fn for_each_task(&self, needs: &TaskNeeds, run: RunTask<'_>) -> Result<()> {
        let Self { products, threads, cycles, context } = *self;
        with_workspace(ThreadWorkspaces::bytes(needs.workspace_bytes, threads), |workspace| {
            let run_task = |task: &Task, workspace| match context.watch.is_active() {
                true => self.run_in_slices(needs, run, task, workspace),
                false => run(task, context, workspace),
            };
            if threads == 1 {
                return run_task(&Task::whole(products), workspace);
            }
            let workspaces = ThreadWorkspaces::new(workspace, needs.workspace_bytes);
            let partition =
                self.partition([products.len(), products.first.m, products.first.n], needs, cycles);
            partition.run(context.watch, &|thread, task, _| run_task(task, workspaces.get(thread)));
        })
    }

    /// Cuts some of the products' C, which takes this many cycles, for the threads.
    pub fn partition(&self, sizes: [usize; 3], needs: &TaskNeeds, cycles: f64) -> Partition {
        let (is_triangle, topology) =
            (self.products.first.mask.is_some(), (self.context.machine.topology)());
        Partition::new((sizes, is_triangle), needs.granularity, (self.threads, topology), cycles)
    }

    /// Polls the watch between slices of the task. Slices never cut `k`, so they change no bits.
    fn run_in_slices(&self, needs: &TaskNeeds, run: RunTask<'_>, task: &Task, workspace: *mut u8) {
        let (products, watch) = (self.products, self.context.watch);
        let elements = products.len() * products.first.m * products.first.n;
        let rows = in_default_mode(|| (CYCLES_PER_POLL / self.cycles * elements as f64) as usize)
            / task.cols.len();
        let whole_products = rows / task.rows.len();
        let slice_rows = match whole_products > 0 || needs.polls_watch {
            true => task.rows.len(),
            false => rows.max(1).next_multiple_of(needs.granularity.rows),
        };
        // Reading the clock inside each of many short products would slow them.
        let inner_watch = if whole_products > 0 { Watch::NEVER } else { watch };
        let within = |whole: &Range<usize>, part: Range<usize>| {
            whole.start + part.start..whole.start + part.end
        };
        for batch in blocks(task.batch.len(), whole_products.max(1)) {
            for rows in blocks(task.rows.len(), slice_rows) {
                if watch.poll() {
                    return;
                }
                let (batch, rows) = (within(&task.batch, batch.clone()), within(&task.rows, rows));
                let slice = Task { batch, rows, cols: task.cols.clone() };
                run(&slice, Context { watch: inner_watch, ..self.context }, workspace);
            }
        }
    }
}
