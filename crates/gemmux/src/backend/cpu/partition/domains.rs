//! The first level of a partition: one block of C for each domain of the [`Topology`].
//!
//! A domain reads its rows of A and its columns of B from memory, so its block should be square. The
//! blocks lie in stripes of differing heights, which is called a jagged partition. Unlike a
//! grid, it suits any number of domains, of any sizes.

use std::ops::Range;

use super::{Granularity, Task, Tasks};
use crate::backend::cpu::pool::{self, Group};
use crate::backend::cpu::topology::Topology;
use crate::backend::cpu::triangle::shares;
use crate::host::float::in_default_mode;
use crate::host::interrupt::Watch;

/// The part of C that one domain computes, unless others help it at the end.
pub(in crate::backend::cpu) struct Block {
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    tasks: Tasks,
    first_task: usize,
}

impl Block {
    /// Whether several of its tasks read the same columns of B.
    pub fn repeats_b(&self) -> bool {
        self.tasks.rows.parts > 1
    }
}

pub(in crate::backend::cpu) struct Partition {
    pub blocks: Vec<Block>,
    /// There is one for each block, unless a single block has the tasks of all.
    pub groups: Vec<Group>,
}

/// Cuts a length in proportion to the weights, at the nearest multiples of `unit`.
fn in_proportion(len: usize, unit: usize, weights: &[usize]) -> Vec<Range<usize>> {
    let (units, all, mut before) = (len.div_ceil(unit), weights.iter().sum::<usize>().max(1), 0);
    let cut = |weight: usize| len.min(((units * weight + all / 2) / all).saturating_mul(unit));
    let part = |&weight: &usize| {
        before += weight;
        cut(before - weight)..cut(before)
    };
    weights.iter().map(part).collect()
}

/// The rows and columns of each domain, in this many stripes.
fn in_stripes(
    [m, n]: [usize; 2],
    units: Granularity,
    threads: &[usize],
    stripes: usize,
) -> Vec<[Range<usize>; 2]> {
    let members = in_proportion(threads.len(), 1, &vec![1; stripes]);
    let weights = Vec::from_iter(members.iter().map(|it| threads[it.clone()].iter().sum()));
    let of_stripe = |(rows, members): (Range<usize>, Range<usize>)| {
        in_proportion(n, units.cols, &threads[members])
            .into_iter()
            .map(move |cols| [rows.clone(), cols])
    };
    in_proportion(m, units.rows, &weights).into_iter().zip(members).flat_map(of_stripe).collect()
}

/// The blocks with the shortest edges among those whose largest is about as small as can be. It is
/// `None` if C is too small to share out evenly.
fn jagged(
    sizes @ [m, n]: [usize; 2],
    units: Granularity,
    threads: &[usize],
) -> Option<Vec<[Range<usize>; 2]>> {
    const TOLERATED_IMBALANCE: f64 = 1.15;
    let fair_area = m as f64 * n as f64 / threads.iter().sum::<usize>() as f64;
    let is_even = |blocks: &Vec<[Range<usize>; 2]>| {
        let has_fair_area = |([rows, cols], &threads): (&[Range<usize>; 2], &usize)| {
            rows.len() as f64 * cols.len() as f64
                <= TOLERATED_IMBALANCE * fair_area * threads as f64
        };
        blocks.iter().zip(threads).all(has_fair_area)
    };
    // Square blocks would need this many stripes.
    let ideal = (threads.len() as f64 * m as f64 / n as f64).sqrt() as usize;
    let counts = (ideal.saturating_sub(1)..=ideal + 2).map(|it| it.clamp(1, threads.len()));
    let layouts = counts.map(|stripes| in_stripes(sizes, units, threads, stripes)).filter(is_even);
    layouts.min_by_key(|blocks| blocks.iter().flatten().map(Range::len).sum::<usize>())
}

impl Partition {
    /// It is a pure function. A batch is shared out by runs of its products, and a triangle by runs of
    /// many small tasks.
    pub fn new(
        (sizes @ [batch, m, n], is_triangle): ([usize; 3], bool),
        granularity: Granularity,
        (threads, topology): (usize, &Topology),
        cycles: f64,
    ) -> Self {
        in_default_mode(|| {
            let of_domains = topology.share_out(threads);
            let cut = |sizes, threads, cycles| {
                Tasks::new(sizes, granularity, (threads, topology.is_hybrid), cycles)
            };
            let has_blocks = of_domains.len() > 1 && batch == 1 && !is_triangle;
            let Some(areas) =
                has_blocks.then(|| jagged([m, n], granularity, &of_domains)).flatten()
            else {
                let tasks = cut(sizes, shares(threads, is_triangle), cycles);
                let of_domains = if tasks.len() < threads { vec![tasks.len()] } else { of_domains };
                let groups = Group::in_proportion(of_domains, tasks.len());
                return Self {
                    blocks: vec![Block { rows: 0..m, cols: 0..n, tasks, first_task: 0 }],
                    groups,
                };
            };
            let (mut blocks, mut groups, mut first_task) = (Vec::new(), Vec::new(), 0);
            for ([rows, cols], own) in areas.into_iter().zip(of_domains) {
                let sizes = [1, rows.len().max(1), cols.len().max(1)];
                let tasks = cut(sizes, own.max(1), cycles * own as f64 / threads as f64);
                let count = if rows.is_empty() || cols.is_empty() { 0 } else { tasks.len() };
                blocks.push(Block { rows, cols, tasks, first_task });
                groups.push(Group { threads: own, tasks: first_task..first_task + count });
                first_task += count;
            }
            Self { blocks, groups }
        })
    }

    /// A task, and the index of its block.
    pub fn get(&self, index: usize) -> (Task, usize) {
        let nth = self.blocks.partition_point(|block| block.first_task <= index) - 1;
        let Block { rows, cols, tasks, first_task } = &self.blocks[nth];
        let task = tasks.get(index - first_task);
        let within = |whole: &Range<usize>, part: Range<usize>| {
            whole.start + part.start..whole.start + part.end
        };
        (Task { rows: within(rows, task.rows), cols: within(cols, task.cols), ..task }, nth)
    }

    /// Calls `work` with a thread's number, a task and the index of its block, as [`pool::run`] does.
    pub fn run(&self, watch: Watch<'_>, work: &(dyn Fn(usize, &Task, usize) + Sync)) {
        pool::run_in_groups(&self.groups, watch, &|thread, index| {
            let (task, block) = self.get(index);
            work(thread, &task, block);
        });
    }
}
