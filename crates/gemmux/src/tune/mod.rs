//! Measuring a device's kernels and link, so that later products are placed and run better.
//!
//! The defaults come from models of the devices. Tuning replaces their predictions with
//! measurements, and is how a GPU that gemmux has never seen gets its best kernels.
//!
//! ```no_run
//! use gemmux::tune::Tuner;
//! use gemmux::{DType, Device, Workload};
//!
//! let mut tuner = Tuner::new(&Device::open("cpu")?)?;
//! let result = tuner.measure(&Workload::new(DType::F32, 512, 512, 512))?;
//! println!("{} takes {:?}", result.kernel, result.time);
//! println!("saved in {}", tuner.save()?.display());
//! # Ok::<(), gemmux::Error>(())
//! ```

mod link;
mod model;
mod sample;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::model::CostModel;
use self::sample::Sample;
use crate::api::{Device, Workload};
use crate::backend::{Backend, Link};
use crate::error::{Result, bail, error};
use crate::problem::Problem;
use crate::schedule::{DeviceSet, Tuned, check_support};
use crate::sort::sort_few;

/// Only the model's best-ranked kernels are tried, because each costs a compilation.
const MAX_CANDIDATES: usize = 12;

/// Another kernel replaces the model's choice only if it takes less than this share of its time. A
/// smaller gain may be noise, or may not hold for sizes nearby.
const WINNING_RATIO: f64 = 0.95;

/// Measures one device, and saves its profile.
pub struct Tuner {
    device: Device,
    backend: Arc<dyn Backend>,
    link: Option<Link>,
    products: Vec<(Problem, Tuned)>,
}

/// What [`Tuner::measure`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Measurement {
    /// The kernel that such products get.
    pub kernel: String,
    /// That kernel's time, with the operands on the device.
    pub time: Duration,
    /// Every kernel that was tried, in the order of the device's model.
    pub trials: Vec<Trial>,
}

/// One kernel's part in a [`Measurement`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trial {
    /// The kernel's name.
    pub kernel: String,
    /// The kernel's time, or why it failed. A wrong result is a failure.
    pub time: Result<Duration>,
}

/// What [`Tuner::measure_link`] found.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LinkMeasurement {
    /// The time of a product of tiny matrices from and to host memory.
    pub round_trip: Duration,
    /// The rate of large copies from and to pageable memory.
    pub bytes_per_second: f64,
}

impl Tuner {
    /// Starts to tune one named device. [`Device::members`] gives those of `auto` or of a list.
    pub fn new(device: &Device) -> Result<Self> {
        let backend = one_backend(device)?;
        if backend.accuracy_exceptions().sums_in_f16 {
            bail!(Unsupported, "{device} chooses its own methods, so there is nothing to tune");
        }
        Ok(Self { device: device.clone(), backend, link: None, products: Vec::new() })
    }

    /// Measures the copies between the host and the device. The CPU has none.
    pub fn measure_link(&mut self) -> Result<Option<LinkMeasurement>> {
        let memory = self.backend.memory();
        self.link = memory.map(|memory| link::measure(&self.device, memory)).transpose()?;
        Ok(self.link.map(|link| LinkMeasurement {
            round_trip: Duration::from_secs_f64(link.round_trip_seconds),
            bytes_per_second: link.pinned_bytes_per_second.unwrap_or(link.queue_bytes_per_second),
        }))
    }

    /// Checks every element that the likeliest kernels give for a product, and times the right ones.
    ///
    /// The result applies to products of the same type, precision, layout and alignment whose sizes
    /// are nearest to the same powers of two. Under a million operations, the model's choice stays.
    /// For a complex type, it measures the real product of the same sizes.
    pub fn measure(&mut self, workload: &Workload) -> Result<Measurement> {
        let workload = &as_kernels_see_it(workload, &self.backend)?;
        let problem = workload.problem()?;
        let mut candidates = self.backend.candidates(&problem);
        candidates.truncate(MAX_CANDIDATES);
        let names: Vec<_> = candidates.iter().map(|candidate| candidate.name.as_str()).collect();
        let trials = self.time_kernels(workload, &names)?;

        let score = |(rank, trial): (usize, &Trial)| {
            let weight = if rank == 0 { WINNING_RATIO } else { 1.0 };
            trial.time.as_ref().ok().map(|time| (time.mul_f64(weight), rank, *time))
        };
        let Some((_, rank, time)) = trials.iter().enumerate().filter_map(score).min() else {
            let cause = trials.into_iter().find_map(|trial| trial.time.err());
            let has_none = || error!(Unsupported, "{} has no kernel for {workload}", self.device);
            return Err(cause.unwrap_or_else(has_none));
        };
        let (kernel, slowdown) =
            (trials[rank].kernel.clone(), time.as_secs_f64() / candidates[0].seconds);
        self.products
            .push((problem, Tuned { kernel: (rank > 0).then(|| kernel.clone()), slowdown }));
        Ok(Measurement { kernel, time, trials })
    }

    /// The kernels run in turn, so that a device that warms up or slows down favours none.
    fn time_kernels(&self, workload: &Workload, kernels: &[&str]) -> Result<Vec<Trial>> {
        const ROUNDS: usize = 5;
        /// A kernel whose first round takes this many times as long as the best is not run again.
        const CUTOFF: u32 = 2;

        let mut sample = Sample::new(&self.device, workload)?;
        let plans: Vec<_> = kernels.iter().map(|name| sample.verified_plan(name)).collect();
        let mut rounds = vec![Vec::new(); plans.len()];
        for _ in 0..ROUNDS {
            let best = rounds.iter().flatten().min().copied().unwrap_or_default();
            for (plan, times) in plans.iter().zip(&mut rounds) {
                if let (Ok(plan), false) = (plan, times.first() > Some(&(best * CUTOFF))) {
                    times.push(time_per_run(&self.device, || sample.run(plan))?);
                }
            }
        }
        let trial = |((kernel, plan), times): ((&&str, Result<_>), Vec<Duration>)| Trial {
            kernel: (*kernel).into(),
            time: plan.map(|_| median(times)),
        };
        Ok(kernels.iter().zip(plans).zip(rounds).map(trial).collect())
    }

    /// Adds the measurements to the device's saved profile, and returns its file. This process uses
    /// them from now on even if they can't be saved, and others from their start.
    pub fn save(&self) -> Result<PathBuf> {
        let rates = &self.device.target.machine.rates;
        let mut profile = rates.saved_profile(&*self.backend);
        profile.link = self.link.or(profile.link);
        self.products.iter().for_each(|(problem, tuned)| profile.record(problem, tuned.clone()));
        let profile = rates.adopt(&*self.backend, profile);
        let Some(cache) = rates.cache() else {
            bail!(InvalidArgument, "this system names no cache folder: set GEMMUX_CACHE_DIR");
        };
        profile.save(cache).map_err(|cause| {
            let path = profile.path(cache);
            error!(Io, "can't write {}: {cause}; set GEMMUX_CACHE_DIR", path.display())
        })
    }
}

impl fmt::Debug for Tuner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tuner").field(&self.device.name()).finish()
    }
}

fn one_backend(device: &Device) -> Result<Arc<dyn Backend>> {
    let DeviceSet::One(backend) = &device.target.members else {
        bail!(InvalidArgument, "{device} is not one device: tune each of its members");
    };
    Ok(Arc::clone(backend))
}

/// A format that is decoded first runs the kernels of the type that it decodes to.
fn as_kernels_see_it(workload: &Workload, backend: &Arc<dyn Backend>) -> Result<Workload> {
    if workload.dtype.is_integer() {
        bail!(Unsupported, "{} has one kernel, so there is nothing to tune", workload.dtype);
    }
    let dtype = workload.problem()?.input.dtype();
    check_support(std::slice::from_ref(backend), dtype)?;
    Ok(Workload { dtype, ..workload.clone() })
}

/// Repeats `run` for long enough that the clock, and the wait at the end, count for little.
fn time_per_run(device: &Device, mut run: impl FnMut() -> Result<()>) -> Result<Duration> {
    const LONG_ENOUGH: Duration = Duration::from_millis(2);
    let mut runs = 1;
    loop {
        let start = Instant::now();
        (0..runs).try_for_each(|_| run())?;
        device.wait()?;
        if start.elapsed() >= LONG_ENOUGH {
            return Ok(start.elapsed() / runs);
        }
        runs *= 4;
    }
}

fn median(mut times: Vec<Duration>) -> Duration {
    sort_few(&mut times, Duration::lt);
    times[times.len() / 2]
}
