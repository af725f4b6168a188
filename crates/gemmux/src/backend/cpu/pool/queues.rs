//! Handing out tasks. A thread takes its own share first, whose data its cache may hold from the last
//! call. It then steals within its group, and last from other groups.

use std::iter;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Some threads that share a cache, and the tasks that should stay with them.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::backend::cpu) struct Group {
    pub threads: usize,
    pub tasks: Range<usize>,
}

impl Group {
    /// Gives each group of threads a run of the tasks.
    pub fn in_proportion(threads: Vec<usize>, tasks: usize) -> Vec<Self> {
        let (all, mut before) = (threads.iter().sum::<usize>(), 0);
        let group = |threads| {
            before += threads;
            Self { threads, tasks: (before - threads) * tasks / all..before * tasks / all }
        };
        threads.into_iter().map(group).collect()
    }
}

/// Numbers that are handed out in turn. Each counter has a cache line of its own.
#[repr(align(128))]
struct Counter {
    next: AtomicUsize,
    end: usize,
}

impl Counter {
    fn new(Range { start, end }: Range<usize>) -> Self {
        Self { next: AtomicUsize::new(start), end }
    }

    fn take(&self) -> Option<usize> {
        self.next.fetch_update(Relaxed, Relaxed, |it| (it < self.end).then_some(it + 1)).ok()
    }
}

pub(super) struct Queues {
    /// Each thread's share of the tasks.
    shares: Vec<Counter>,
    /// For each group, its shares that no thread has made its own, and those that may not be empty.
    /// Thieves move the second counter on together, so no empty share is searched again and again.
    groups: Vec<[Counter; 2]>,
}

impl Queues {
    pub fn new(groups: &[Group]) -> Self {
        let mut shares = Vec::with_capacity(groups.iter().map(|it| it.threads).sum());
        let add = |Group { threads, tasks }: &Group| {
            let (first, start) = (shares.len(), |nth| tasks.start + nth * tasks.len() / threads);
            shares.extend((0..*threads).map(|nth| Counter::new(start(nth)..start(nth + 1))));
            [(); 2].map(|()| Counter::new(first..shares.len()))
        };
        let groups = groups.iter().map(add).collect();
        Self { shares, groups }
    }

    fn steal(&self, [_, victims]: &[Counter; 2]) -> Option<usize> {
        loop {
            let victim = Some(victims.next.load(Relaxed)).filter(|&it| it < victims.end)?;
            if let Some(task) = self.shares[victim].take() {
                return Some(task);
            }
            victims.next.fetch_max(victim + 1, Relaxed);
        }
    }

    /// The tasks for a thread that runs in this group's domain. It ends only when none is left.
    pub fn tasks_of(&self, thread: usize, group: usize) -> impl Iterator<Item = usize> {
        let (before, after) = self.groups.split_at(group.min(self.groups.len() - 1));
        let own = if self.groups.len() == 1 { Some(thread) } else { after[0][0].take() };
        let stolen =
            after.iter().chain(before).flat_map(move |it| iter::from_fn(move || self.steal(it)));
        iter::from_fn(move || self.shares[own?].take()).chain(stolen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_takes_its_share_then_its_groups_tasks_and_then_all_others() {
        let queues = Queues::new(&Group::in_proportion(vec![2, 0, 2, 1], 10));
        let (mut first, second) = (queues.tasks_of(0, 2), queues.tasks_of(1, 2));
        assert_eq!(first.next(), Some(4));
        assert_eq!(Vec::from_iter(second), [6, 7, 5, 8, 9, 0, 1, 2, 3]);
        assert_eq!((first.next(), queues.tasks_of(2, 1).next()), (None, None));
    }
}
