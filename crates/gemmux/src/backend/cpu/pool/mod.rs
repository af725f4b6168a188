//! The thread pool.
//!
//! The caller works too, and waits only for workers that have begun, so a worker that is asleep or
//! has no core delays nothing. A rayon scope waits for every job it spawned, and sleeps to do so,
//! which costs more than a 128 x 128 x 128 product takes. So rayon is used only for callers that
//! are already inside it.

mod queues;
mod workers;

use std::sync::Arc;

pub(super) use queues::Group;
use queues::Queues;
use workers::wait_for_worker;

use super::topology::Topology;
use crate::host::borrowed_pool::Runner;
use crate::host::float::SharedEnvironment;
use crate::host::interrupt::Watch;

/// What each thread does, given its number, of which the caller's is 0. It asks before each task
/// whether it may go on.
type Job<'a> = &'a (dyn Fn(usize, &dyn Fn() -> bool) + Sync);

/// Does one task, given the thread's number and the task's.
type TaskBody<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// Calls `work(thread, task)` for each task. No two calls at once have the same `thread`, which is
/// below `threads`. The caller polls `watch` while it waits for the others.
pub(super) fn run(threads: usize, tasks: usize, watch: Watch<'_>, work: TaskBody<'_>) {
    match threads.min(tasks) {
        ..=1 => (0..tasks).take_while(|_| !watch.is_raised()).for_each(|task| work(0, task)),
        threads => {
            let groups = Group::in_proportion(Topology::get().share_out(threads), tasks);
            run_in_groups(&groups, watch, work);
        }
    }
}

/// As [`run`], where each group's tasks go first to the threads in its domain of the [`Topology`].
pub(super) fn run_in_groups(groups: &[Group], watch: Watch<'_>, work: TaskBody<'_>) {
    let (threads, queues) = (groups.iter().map(|it| it.threads).sum(), Queues::new(groups));
    let take_tasks = |thread, may_go_on: &dyn Fn() -> bool| {
        let domain = if groups.len() > 1 { Topology::get().of_this_thread() } else { 0 };
        let mut tasks = queues.tasks_of(thread, domain);
        // A worker may leave before a task. The caller recruits instead, which it should only with work left.
        while !watch.is_raised()
            && (thread == 0 || may_go_on())
            && let Some(task) = tasks.next()
            && (thread > 0 || may_go_on())
        {
            work(thread, task);
        }
    };
    if threads == 1 {
        return take_tasks(0, &|| true);
    }
    let environment = SharedEnvironment::of_this_thread();
    let job = |thread, may_go_on: &dyn Fn() -> bool| match thread {
        0 => take_tasks(0, may_go_on),
        _ => environment.apply(|| take_tasks(thread, may_go_on)),
    };
    match (rayon::current_thread_index(), Runner::lent(threads)) {
        (Some(_), _) => run_in_rayon(threads, watch, &job),
        (None, Some(runner)) => runner.run(threads, &|thread| job(thread, &|| true)),
        (None, None) => workers::run(threads, watch, &job),
    }
    environment.raise_flags();
}

fn run_in_rayon(threads: usize, watch: Watch<'_>, job: Job<'_>) {
    // Each worker holds a clone while it works, and drops it even if it panics.
    let at_work = &Arc::new(());
    rayon::in_place_scope(|scope| {
        for thread in 1..threads {
            scope.spawn(move |_| {
                let _token = watch.is_active().then(|| Arc::clone(at_work));
                job(thread, &|| true);
            });
        }
        job(0, &|| true);
        // The end of the scope would wait without polling the watch.
        wait_for_worker(|| Arc::strong_count(at_work) == 1, watch);
    });
}
