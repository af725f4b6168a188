//! Cutting a batch of products into tasks for threads.
//!
//! No cut goes through `k`, so each element of C is summed in the same order however many tasks
//! there are.

mod domains;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub(super) use domains::Partition;

use super::product::{Product, Products};

/// A thread must have this many cycles of work to repay its start.
pub(super) const CYCLES_PER_THREAD: f64 = 16_000.0;

/// Tasks this long cost nothing to hand out, and let a fast core take work from a slow one.
const CYCLES_PER_SPARE_TASK: f64 = 100_000.0;

/// The most tasks for each thread where the cores are alike, and where they differ.
const MAX_TASKS_PER_THREAD: [usize; 2] = [8, 32];

/// Finer tasks may multiply the work by this much.
const TOLERATED_OVERHEAD: f64 = 1.02;

/// Where cores differ, the others wait for a slow one's last task, for about this many of their own.
const STRAGGLING_TASKS: usize = 2;

/// Whether work of this many cycles could use a second thread.
#[inline]
pub(super) fn repays_threads(cycles: f64) -> bool {
    cycles >= 2.0 * CYCLES_PER_THREAD
}

pub(super) fn useful_threads(cycles: f64) -> usize {
    (cycles / CYCLES_PER_THREAD) as usize
}

/// Where a method lets C be cut, and what a cut costs it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Granularity {
    /// Cuts fall on multiples of these rows and columns.
    pub rows: usize,
    pub cols: usize,
    /// Each task's reading of B costs as much as this many more rows.
    pub extra_rows: usize,
    /// Each task's reading of A costs as much as this many more columns.
    pub extra_cols: usize,
}

impl Granularity {
    /// Only the batch is cut.
    pub const WHOLE_PRODUCTS: Self =
        Self { rows: usize::MAX, cols: usize::MAX, extra_rows: 0, extra_cols: 0 };
}

/// A rectangle of C in each of some products.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Task {
    pub batch: Range<usize>,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
}

impl Task {
    #[inline]
    pub fn whole(products: &Products<'_>) -> Self {
        Self { batch: 0..products.len(), rows: 0..products.first.m, cols: 0..products.first.n }
    }

    #[inline]
    pub fn part_of(&self, products: &Products<'_>, index: usize) -> Product {
        products.get(index).part(self.rows.clone(), self.cols.clone())
    }
}

/// An axis that is cut into nearly equal parts, each a whole number of units.
#[derive(Clone, Copy, Debug)]
struct Cut {
    len: usize,
    unit: usize,
    units: usize,
    parts: usize,
}

impl Cut {
    fn new(len: usize, unit: usize) -> Self {
        Self { len, unit, units: len.div_ceil(unit), parts: 1 }
    }

    fn into_at_most(self, parts: usize) -> Self {
        Self { parts: parts.clamp(1, self.units), ..self }
    }

    fn longest(self) -> usize {
        self.len.min(self.units.div_ceil(self.parts) * self.unit)
    }

    fn part(self, index: usize) -> Range<usize> {
        let (each, longer) = (self.units / self.parts, self.units % self.parts);
        let start = |index: usize| self.len.min((index * each + index.min(longer)) * self.unit);
        start(index)..start(index + 1)
    }
}

/// A grid of tasks for threads that share a cache.
#[derive(Clone, Copy, Debug)]
struct Tasks {
    batch: Cut,
    rows: Cut,
    cols: Cut,
}

impl Tasks {
    /// Chooses the finest cut that is predicted to end about as soon as any.
    fn new(
        [batch, m, n]: [usize; 3],
        granularity: Granularity,
        (threads, is_hybrid): (usize, bool),
        cycles: f64,
    ) -> Self {
        let max_tasks_per_thread = MAX_TASKS_PER_THREAD[usize::from(is_hybrid)];
        let straggling = if is_hybrid { STRAGGLING_TASKS } else { 0 };
        let whole = Self {
            batch: Cut::new(batch, 1),
            rows: Cut::new(m, granularity.rows),
            cols: Cut::new(n, granularity.cols),
        };
        let duration = |tasks: &Self| {
            let (rows, cols) = (tasks.rows.longest(), tasks.cols.longest());
            let area =
                (rows + granularity.extra_rows) as f64 * (cols + granularity.extra_cols) as f64;
            ((tasks.len().div_ceil(threads) + straggling) * tasks.batch.longest()) as f64 * area
        };
        let max_each = (cycles / threads as f64 / CYCLES_PER_SPARE_TASK) as usize;
        let (mut best, mut shortest) = (whole, duration(&whole));
        for doublings in 0..=max_each.clamp(1, max_tasks_per_thread).ilog2() {
            let cuts = whole.cuts(threads << doublings).map(|tasks| (duration(&tasks), tasks));
            if let Some((time, tasks)) = cuts.min_by(|one, other| one.0.total_cmp(&other.0))
                && time <= shortest * TOLERATED_OVERHEAD
            {
                (best, shortest) = (tasks, shortest.min(time));
            }
        }
        best
    }

    /// Lists the ways to make about `count` tasks. The batch is cut first, because that repeats no
    /// work.
    fn cuts(self, count: usize) -> impl Iterator<Item = Self> {
        let batch = self.batch.into_at_most(count);
        let pieces = count.div_ceil(batch.parts);
        (1..=pieces.min(self.cols.units)).map(move |col_parts| Self {
            batch,
            rows: self.rows.into_at_most(pieces / col_parts),
            cols: self.cols.into_at_most(col_parts),
        })
    }

    fn len(&self) -> usize {
        self.batch.parts * self.rows.parts * self.cols.parts
    }

    fn get(&self, index: usize) -> Task {
        let (rest, col) = (index / self.cols.parts, index % self.cols.parts);
        Task {
            batch: self.batch.part(rest / self.rows.parts),
            rows: self.rows.part(rest % self.rows.parts),
            cols: self.cols.part(col),
        }
    }
}
