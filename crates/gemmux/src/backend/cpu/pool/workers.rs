//! The worker threads, which all callers share.
//!
//! A caller recruits idle workers into a team. When another caller arrives, the workers beyond the
//! team's fair share leave between two tasks, and the other caller recruits them between its own.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::Job;
use crate::host::fork::{self, PerProcess};
use crate::host::interrupt::Watch;
use crate::host::limits::num_threads;
use crate::host::threads::starting_threads;
use crate::sync::lock;

/// A thread spins for this long before it sleeps, which is a few times the cost of waking it.
const SPIN_TIME: Duration = Duration::from_micros(100);

/// After the system has refused a thread, the pool doesn't ask for another for this long.
const RETRY_TIME: Duration = Duration::from_secs(1);

thread_local! {
    /// The process in which this thread is in a team already, so that a product within a task works alone.
    static IN_TEAM: Cell<Option<u32>> = const { Cell::new(None) };
}

#[derive(Default)]
struct Pool {
    /// The callers that have a team now.
    callers: AtomicUsize,
    /// The threads that they share, themselves included. Only a caller that meets another asks for it.
    limit: AtomicUsize,
    /// Only the holder of this lock recruits.
    workers: Mutex<Workers>,
}

#[derive(Default)]
struct Workers {
    /// They last as long as the process.
    all: Vec<&'static Worker>,
    last_refusal: Option<Instant>,
}

#[derive(Default)]
#[repr(align(128))]
struct Worker {
    /// It is null for an idle worker, then the [`Team`] that has recruited it, and then [`WORKING`].
    team: AtomicPtr<()>,
    /// Its number in that team.
    number: AtomicUsize,
    thread: OnceLock<Thread>,
}

const WORKING: *mut () = ptr::without_provenance_mut(1);

/// One caller's job, and the workers on it.
struct Team<'a> {
    pool: &'a Pool,
    job: Job<'a>,
    /// The worker with each number, or null. The first place is the caller's.
    places: Vec<AtomicPtr<Worker>>,
    /// The workers that have been recruited, and may still touch the team.
    members: AtomicUsize,
    has_panicked: AtomicBool,
}

pub(super) fn run(threads: usize, watch: Watch<'_>, job: Job<'_>) {
    static POOL: PerProcess<Pool> = PerProcess::new();
    POOL.get().run(threads, (watch, &num_threads), job);
}

impl Pool {
    fn run(&self, threads: usize, (watch, limit): (Watch<'_>, &dyn Fn() -> usize), job: Job<'_>) {
        // A child that the watch's function has forked has none of this team's workers.
        let process = fork::process_id();
        if IN_TEAM.replace(Some(process)) == Some(process) {
            return job(0, &|| true);
        }
        if self.callers.fetch_add(1, Relaxed) > 0 {
            self.limit.store(limit(), Relaxed);
        }
        let (members, has_panicked) = Default::default();
        let places = Vec::from_iter((0..threads).map(|_| AtomicPtr::default()));
        let team = Team { pool: self, job, places, members, has_panicked };
        let recruit = || {
            if team.members.load(Relaxed) + 1 < team.fair_share() && fork::process_id() == process {
                team.recruit();
            }
            true
        };
        let has_panicked = catch_unwind(AssertUnwindSafe(|| job(0, &recruit))).is_err();
        self.callers.fetch_sub(1, Relaxed);
        // Workers that have not begun are dismissed.
        for worker in (1..threads).filter_map(|number| team.worker(number)) {
            if worker.team.compare_exchange(team.address(), null_mut(), AcqRel, Relaxed).is_ok() {
                team.members.fetch_sub(1, Relaxed);
            }
        }
        wait_for_worker(|| team.members.load(Acquire) == 0 || fork::process_id() != process, watch);
        IN_TEAM.set(None);
        assert!(!has_panicked && !team.has_panicked.load(Relaxed), "a thread of gemmux panicked");
    }
}

impl Team<'_> {
    fn address(&self) -> *mut () {
        ptr::from_ref(self).cast_mut().cast()
    }

    fn worker(&self, number: usize) -> Option<&'static Worker> {
        // SAFETY: workers are never freed.
        unsafe { self.places.get(number)?.load(Acquire).as_ref() }
    }

    /// The threads that the team may have now, with its caller.
    fn fair_share(&self) -> usize {
        match self.pool.callers.load(Relaxed) {
            ..=1 => self.places.len(),
            callers => self.places.len().min(self.pool.limit.load(Relaxed).div_ceil(callers)),
        }
    }

    /// Gives an empty place to the worker, if that is idle.
    fn enlist(&self, number: usize, worker: &'static Worker) -> bool {
        let is_idle = worker.team.load(Acquire).is_null();
        if is_idle {
            self.members.fetch_add(1, Relaxed);
            self.places[number].store(ptr::from_ref(worker).cast_mut(), Release);
            worker.number.store(number, Relaxed);
            worker.team.store(self.address(), Release);
        }
        is_idle
    }

    fn recruit(&self) {
        let (mut workers, share) = (lock(&self.pool.workers), self.fair_share());
        let callers = self.pool.callers.load(Relaxed);
        let of_all =
            if callers > 1 { self.pool.limit.load(Relaxed).min(callers * share) } else { share };
        workers.grow_to(of_all.saturating_sub(callers));
        // Each number prefers the same worker every time, whose cache may hold its share. The last comes
        // first, so that a worker that starts finds those that it wakes in their places.
        let is_empty = |&number: &usize| self.worker(number).is_none();
        let has_own =
            |number: usize| workers.all.get(number - 1).is_some_and(|it| self.enlist(number, it));
        let unfilled = Vec::from_iter((1..share).rev().filter(|it| !is_empty(it) || !has_own(*it)));
        if unfilled.is_empty() {
            return self.wake_after(0);
        }
        let mut others = workers.all.iter();
        for number in unfilled.into_iter().rev().filter(is_empty) {
            others.any(|worker| self.enlist(number, worker));
        }
        (1..share).for_each(|number| self.wake(number));
    }

    /// Each thread wakes two more, so that many wake in little time.
    fn wake_after(&self, number: usize) {
        (1..=2).for_each(|child| self.wake(2 * number + child));
    }

    fn wake(&self, number: usize) {
        let waiting = self.worker(number).filter(|it| it.team.load(Relaxed) == self.address());
        waiting.and_then(|it| it.thread.get()).inspect(|thread| thread.unpark());
    }
}

impl Workers {
    /// If the system refuses a thread, the others take its share.
    fn grow_to(&mut self, count: usize) {
        while self.all.len() < count
            && self.last_refusal.is_none_or(|time| time.elapsed() > RETRY_TIME)
        {
            let (number, worker) = (self.all.len() + 1, Arc::new(Worker::default()));
            let (builder, served) =
                (thread::Builder::new().name(format!("gemmux-{number}")), Arc::clone(&worker));
            match starting_threads(|| builder.spawn(move || served.serve())) {
                Ok(handle) => {
                    // SAFETY: this reference is never given back, so the worker is never freed.
                    let worker: &'static Worker = unsafe { &*Arc::into_raw(worker) };
                    _ = worker.thread.set(handle.thread().clone());
                    self.all.push(worker);
                }
                Err(cause) => {
                    if self.last_refusal.replace(Instant::now()).is_none() {
                        tracing::warn!("multiplying on {number} threads only: {cause}");
                    }
                }
            }
        }
    }
}

impl Worker {
    fn serve(&self) {
        IN_TEAM.set(Some(fork::process_id()));
        loop {
            spin_until(|| !self.team.load(Relaxed).is_null(), thread::park);
            let start = |team: *mut ()| (!team.is_null()).then_some(WORKING);
            let Ok(team) = self.team.fetch_update(Acquire, Relaxed, start) else { continue };
            // SAFETY: the caller keeps the team alive until this worker is no longer a member.
            let members = unsafe { self.work_in(&*team.cast::<Team<'_>>()) };
            self.team.store(null_mut(), Release);
            // SAFETY: as above.
            unsafe { (*members).fetch_sub(1, Release) };
        }
    }

    /// Returns the team's count of members, as a pointer since the team may end as soon as that falls.
    fn work_in(&self, team: &Team<'_>) -> *const AtomicUsize {
        let number = self.number.load(Relaxed);
        team.wake_after(number);
        let work = || (team.job)(number, &|| number < team.fair_share());
        if catch_unwind(AssertUnwindSafe(work)).is_err() {
            team.has_panicked.store(true, Relaxed);
        }
        team.places[number].store(null_mut(), Release);
        &team.members
    }
}

pub(super) fn wait_for_worker(is_done: impl Fn() -> bool, watch: Watch<'_>) {
    spin_until(is_done, || {
        watch.poll();
        thread::sleep(SPIN_TIME / 4);
    });
}

/// Spins for a short while, then sleeps once and starts over.
fn spin_until(is_ready: impl Fn() -> bool, sleep: impl Fn()) {
    let mut start = Instant::now();
    loop {
        for _ in 0..64 {
            if is_ready() {
                return;
            }
            std::hint::spin_loop();
        }
        if start.elapsed() < SPIN_TIME {
            thread::yield_now();
        } else {
            sleep();
            start = Instant::now();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A job that goes on until `is_done`, and counts the threads in it.
    fn stay_until(pool: &Pool, present: &AtomicUsize, is_done: impl Fn() -> bool + Sync) {
        let (start, numbers) = (Instant::now(), [(); 8].map(|()| AtomicBool::new(false)));
        pool.run(8, (Watch::NEVER, &|| 8), &|number, may_go_on| {
            assert!(!numbers[number].swap(true, AcqRel), "two threads have one number");
            present.fetch_add(1, Relaxed);
            while !is_done() && may_go_on() {
                assert!(start.elapsed() < Duration::from_secs(60), "the workers were not shared");
                thread::yield_now();
            }
            present.fetch_sub(1, Relaxed);
            numbers[number].store(false, Release);
        });
    }

    #[test]
    fn a_second_caller_gets_half_of_the_workers_and_gives_them_back() {
        let (pool, [first, second]) = (Pool::default(), [(); 2].map(|()| AtomicUsize::new(0)));
        let [has_shared, has_ended] = [(); 2].map(|()| AtomicBool::new(false));
        let latch = |flag: &AtomicBool, is_true: bool| flag.fetch_or(is_true, Relaxed) || is_true;
        let has = |team: &AtomicUsize, count| team.load(Relaxed) == count;
        thread::scope(|scope| {
            scope.spawn(|| {
                stay_until(&pool, &first, || {
                    latch(&has_ended, has_shared.load(Relaxed) && has(&first, 8))
                })
            });
            wait_for_worker(|| has(&first, 8), Watch::NEVER);
            stay_until(&pool, &second, || latch(&has_shared, has(&first, 4) && has(&second, 4)));
        });
        assert_eq!(lock(&pool.workers).all.len(), 7);
    }
}
