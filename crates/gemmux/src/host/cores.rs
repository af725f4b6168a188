//! The cores of the machine, and those that the process may use.
//!
//! An affinity mask belongs to a thread. OpenMP pins single threads while `taskset` narrows them
//! all, so the process's cores are those that any of its threads may use.

use once_cell::race::OnceBox;

pub(crate) use affinity::{current_core, may_use_core};
pub(super) use affinity::{process_cores, with_process_affinity};

/// The cores of the machine or the container. No affinity mask or thread limit changes the count,
/// so placement may depend on it.
pub(crate) fn machine_cores() -> usize {
    static CORES: OnceBox<usize> = OnceBox::new();
    // The standard library follows the thread's mask and the cgroup's quota.
    let count = || std::thread::available_parallelism().map_or(1, usize::from);
    *CORES.get_or_init(|| Box::new(affinity::unpinned(count)))
}

#[cfg(target_os = "linux")]
mod affinity {
    use std::cell::Cell;
    use std::ffi::c_ulong;
    use std::time::{Duration, Instant};

    use once_cell::race::OnceBox;

    use super::machine_cores;
    use crate::host::{OnExit, fork, openmp};

    /// The process's mask is cached for this long. It may change at any time, but reading every
    /// thread's mask takes too long to do for each product.
    const CACHE_LIFETIME: Duration = Duration::from_millis(100);

    const WORD_BITS: usize = c_ulong::BITS as usize;
    const WORDS: usize = size_of::<libc::cpu_set_t>() / size_of::<c_ulong>();

    #[derive(Clone, Copy, PartialEq)]
    struct Mask([c_ulong; WORDS]);

    #[derive(Clone, Copy)]
    struct CachedMask {
        process: u32,
        expiry: Instant,
        mask: Option<Mask>,
    }

    impl Mask {
        /// Thread 0 is the caller. This fails if the machine has more cores than a mask has bits.
        fn of(thread: libc::pid_t) -> Option<Self> {
            let mut mask = Self([0; WORDS]);
            // SAFETY: the call writes at most the given number of bytes.
            let status = unsafe {
                libc::sched_getaffinity(thread, size_of::<Self>(), mask.0.as_mut_ptr().cast())
            };
            (status == 0).then_some(mask)
        }

        fn apply(&self) {
            // SAFETY: the call reads the given number of bytes. A refusal changes nothing.
            unsafe { libc::sched_setaffinity(0, size_of::<Self>(), self.0.as_ptr().cast()) };
        }

        fn len(&self) -> usize {
            self.0.iter().map(|word| word.count_ones() as usize).sum()
        }

        fn union(self, other: Self) -> Self {
            Self(std::array::from_fn(|word| self.0[word] | other.0[word]))
        }

        fn with_core(mut self, core: usize) -> Self {
            if let Some(word) = self.0.get_mut(core / WORD_BITS) {
                *word |= 1 << (core % WORD_BITS);
            }
            self
        }

        /// Runs `work` with these cores added to this thread's, as far as its cpuset allows.
        fn added_during<R>(self, work: impl FnOnce() -> R) -> R {
            let Some(own) = Self::of(0).filter(|&own| own.union(self) != own) else {
                return work();
            };
            own.union(self).apply();
            let has_changed = Self::of(0) != Some(own);
            let _restore = OnExit(|| {
                if has_changed {
                    own.apply()
                }
            });
            work()
        }

        fn of_process() -> Option<Self> {
            thread_local! {
                static LAST: Cell<Option<CachedMask>> = const { Cell::new(None) };
            }
            let (process, now) = (fork::process_id(), Instant::now());
            let last = LAST.get().filter(|it| it.process == process && now < it.expiry);
            let cached = last.unwrap_or_else(|| CachedMask {
                process,
                expiry: now + CACHE_LIFETIME,
                mask: Self::of_all_threads(),
            });
            LAST.set(Some(cached));
            cached.mask
        }

        fn of_all_threads() -> Option<Self> {
            let own = Self::of(0)?;
            if own.len() >= online_cores() {
                return Some(own);
            }
            let entries = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
            let threads = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
            let of_threads = threads.filter_map(Self::of).fold(own, Self::union);
            Some(openmp::cores_of_places().into_iter().fold(of_threads, Self::with_core))
        }
    }

    fn online_cores() -> usize {
        static CORES: OnceBox<usize> = OnceBox::new();
        // SAFETY: `sysconf` only reports.
        *CORES
            .get_or_init(|| Box::new(unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) } as usize))
    }

    pub fn unpinned<R>(work: impl FnOnce() -> R) -> R {
        match Mask::of(0).is_some_and(|own| own.len() < online_cores()) {
            true => Mask([!0; WORDS]).added_during(work),
            false => work(),
        }
    }

    pub fn process_cores() -> usize {
        Mask::of_process().map_or(usize::MAX, |mask| mask.len()).min(machine_cores())
    }

    pub fn may_use_core(core: usize) -> bool {
        Mask::of_process().is_none_or(|mask| mask.with_core(core) == mask)
    }

    pub fn current_core() -> Option<usize> {
        // SAFETY: the call only reports.
        unsafe { libc::sched_getcpu() }.try_into().ok()
    }

    /// Runs `work` on any of the process's cores, so that the threads that it starts inherit them all.
    pub fn with_process_affinity<R>(work: impl FnOnce() -> R) -> R {
        Mask::of_process().unwrap_or(Mask([0; WORDS])).added_during(work)
    }
}

/// macOS has no masks, and on Windows a new thread takes the process's.
#[cfg(not(target_os = "linux"))]
mod affinity {
    pub fn unpinned<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    pub fn process_cores() -> usize {
        super::machine_cores()
    }

    pub fn may_use_core(_core: usize) -> bool {
        true
    }

    pub fn current_core() -> Option<usize> {
        None
    }

    pub fn with_process_affinity<R>(work: impl FnOnce() -> R) -> R {
        work()
    }
}
