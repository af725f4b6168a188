//! How fast kernels, links and the host are: as their back ends predict, or as tuning measured.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use super::Profile;
use super::copier::MAX_THREADS;
use crate::backend::{Backend, Candidate, DeviceKind, Kernel, Link, Memory};
use crate::error::Result;
use crate::host::float::in_default_mode;
use crate::host::fork::PerProcess;
use crate::problem::Problem;
use crate::rewrite;
use crate::sync::Cache;

const MAX_CACHED_PROBLEMS: usize = 512;

/// The rate at which one thread fills or empties staging buffers, including its waits for the link.
const COPIED_BYTES_PER_THREAD_SECOND: f64 = 3.2e9;
const MAX_COPIED_BYTES_PER_SECOND: f64 = 28e9;

/// The rate at which one thread reads main memory.
const READ_BYTES_PER_THREAD_SECOND: f64 = 10e9;
const MAX_READ_BYTES_PER_SECOND: f64 = 55e9;

/// The CPU's cost model assumes a high clock and cores that don't slow each other, so an untuned
/// prediction is multiplied by this. The threads of a larger x86 machine nearly always share their
/// cores in pairs, though a virtual one doesn't say so.
pub(super) fn untuned_cpu_slowdown(threads: usize) -> f64 {
    if cfg!(target_arch = "x86_64") && threads >= 4 { 3.25 } else { 1.35 }
}

pub(crate) struct Rates {
    /// The machine's hardware threads, whatever the thread limit is.
    pub(super) threads: usize,
    cache: Option<PathBuf>,
    /// The tuning profiles, by device name.
    profiles: PerProcess<RwLock<HashMap<String, Arc<Profile>>>>,
    best_candidates: PerProcess<Cache<ChoiceKey, Option<Candidate>>>,
}

/// The key of a cached choice of kernel. Devices of one model share their entries.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ChoiceKey {
    make: (String, String, usize),
    problem: Problem,
    tuned_kernel: Option<String>,
}

impl Rates {
    pub(super) fn new(threads: usize, cache: Option<PathBuf>) -> Self {
        Self { threads, cache, profiles: PerProcess::new(), best_candidates: PerProcess::new() }
    }

    /// The folder of saved profiles, if the system has one.
    pub fn cache(&self) -> Option<&Path> {
        self.cache.as_deref()
    }

    /// The device's tuning profile, whose file is read only once.
    fn profile(&self, device: &dyn Backend) -> Arc<Profile> {
        let profiles = self.profiles.get().read().unwrap_or_else(PoisonError::into_inner);
        if let Some(profile) = profiles.get(&device.info().name) {
            return Arc::clone(profile);
        }
        drop(profiles);
        self.adopt(device, self.saved_profile(device))
    }

    pub fn saved_profile(&self, device: &dyn Backend) -> Profile {
        let info = device.info();
        self.cache().map_or_else(|| Profile::empty(info), |cache| Profile::load(info, cache))
    }

    /// Uses `profile` from now on.
    pub fn adopt(&self, device: &dyn Backend, profile: Profile) -> Arc<Profile> {
        let profile = Arc::new(profile);
        let mut profiles = self.profiles.get().write().unwrap_or_else(PoisonError::into_inner);
        profiles.insert(device.info().name.clone(), Arc::clone(&profile));
        profile
    }

    /// The kernel that tuning found for products like this, which may not suit this very one.
    #[inline]
    pub(super) fn tuned_kernel(&self, device: &dyn Backend, problem: &Problem) -> Option<String> {
        // The profile has classes only for whole products of real floats.
        if !problem.is_real_and_whole()
            || problem.is_quantised()
            || problem.operations() < super::profile::MIN_TUNED_OPERATIONS
        {
            return None;
        }
        in_default_mode(|| self.profile(device).find(problem)?.kernel.clone())
    }

    /// The kernel that will run a problem, with the time to expect of it.
    pub(super) fn best_candidate(
        &self,
        device: &dyn Backend,
        problem: &Problem,
    ) -> Option<Candidate> {
        let info = device.info();
        let key = ChoiceKey {
            make: (info.backend().into(), info.model.clone(), info.compute_units),
            problem: problem.clone(),
            tuned_kernel: self.tuned_kernel(device, problem),
        };
        let choose = || {
            let candidates = rewrite::candidates(device, problem);
            let is_tuned = |it: &&Candidate| Some(&it.name) == key.tuned_kernel.as_ref();
            Ok(candidates.first().map(|first| Candidate {
                seconds: first.seconds,
                ..candidates.iter().find(is_tuned).unwrap_or(first).clone()
            }))
        };
        let best_candidates = self.best_candidates.get_or_make(|| Cache::new(MAX_CACHED_PROBLEMS));
        let mut best = best_candidates.get_or_make(&key, choose).ok()??;
        let profile = self.profile(device);
        let measured = profile.find(problem).map(|tuned| tuned.slowdown);
        let is_a_cpu = info.kind == DeviceKind::Cpu;
        let untuned = if is_a_cpu { untuned_cpu_slowdown(info.compute_units) } else { 1.0 };
        best.seconds *=
            measured.or_else(|| profile.typical_slowdown(problem.input)).unwrap_or(untuned);
        Some(best)
    }

    /// Compiles the named kernel, or else the tuned one if it works, or else the device's choice.
    pub(super) fn prepare(
        &self,
        device: &Arc<dyn Backend>,
        problem: &Problem,
        named: Option<&str>,
    ) -> Result<Arc<dyn Kernel>> {
        if named.is_none()
            && let Some(tuned) = self.tuned_kernel(&**device, problem)
            && self.best_candidate(&**device, problem).is_some_and(|best| best.name == tuned)
            && let Ok(kernel) = rewrite::prepare(device, problem, Some(&tuned))
        {
            return Ok(kernel);
        }
        rewrite::prepare(device, problem, named)
    }

    pub(super) fn link(&self, device: &dyn Backend, memory: &dyn Memory) -> Link {
        let mut link = memory.link();
        let host_rate = self.copied_bytes_per_second();
        link.pinned_bytes_per_second = link.pinned_bytes_per_second.map(|rate| rate.min(host_rate));
        self.profile(device).link.unwrap_or(link)
    }

    /// The rate at which the host fills and empties the staging buffers of all devices together.
    pub(super) fn copied_bytes_per_second(&self) -> f64 {
        let threads = self.threads.min(MAX_THREADS) as f64;
        (threads * COPIED_BYTES_PER_THREAD_SECOND).min(MAX_COPIED_BYTES_PER_SECOND)
    }

    pub(super) fn read_bytes_per_second(&self) -> f64 {
        (self.threads as f64 * READ_BYTES_PER_THREAD_SECOND).min(MAX_READ_BYTES_PER_SECOND)
    }
}
