//! The choice of devices for a product.

use std::fmt;
use std::sync::Arc;

use super::assignment::{Assignment, least_gpu_seconds};
use super::partition::{Partition, ShareCost};
use super::{DeviceSet, Target};
use crate::backend::{Backend, DeviceInfo};
use crate::error::{Result, error};
use crate::problem::{Offsets, Problem, Role, Space};
use crate::sort::sort_few;
use crate::tensor::Region;

/// The time to load the GPUs' drivers and list their devices.
const LISTING_SECONDS: f64 = 0.2;

/// The time for making a GPU's context, pinning its staging buffers and compiling a first kernel.
const START_SECONDS: f64 = 0.45;

/// One CPU thread does this many operations during the quickest round trip to a GPU.
const OPERATIONS_PER_THREAD_AND_ROUND_TRIP: f64 = 1e6;

/// A split over several devices is chosen only below this share of the best single device's time,
/// since its parts disturb each other in ways that the model doesn't know.
const SPLIT_MARGIN: f64 = 0.8;
const MIN_SPLIT_SECONDS: f64 = 5e-3;

/// Why a product runs where it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Named,
    HoldsTheOperands,
    Fastest,
    NoGpuWouldPay,
    NoGpuWouldRepayItsStart,
    LeavesCudaAlone,
    FloatMode,
    Invariant,
}

impl Reason {
    /// Whether gemmux chose the device, and not the caller.
    pub fn is_automatic(self) -> bool {
        !matches!(self, Self::Named | Self::HoldsTheOperands)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Named => "it was named",
            Self::HoldsTheOperands => "the operands are there",
            Self::Fastest => "that is predicted to be fastest",
            Self::NoGpuWouldPay => "no GPU would repay the copies",
            Self::NoGpuWouldRepayItsStart => "one such product wouldn't repay starting a GPU",
            Self::LeavesCudaAlone => {
                "a CUDA framework was loaded and had not yet initialised CUDA, and starting a GPU \
                 ahead of it would break its forked workers"
            }
            Self::FloatMode => "only the CPU follows this thread's rounding and flushing",
            Self::Invariant => "an invariant product must not change its device with its size",
        })
    }
}

/// A product that is not empty, and where it may run.
#[derive(Clone)]
pub(crate) struct Request {
    pub problem: Problem,
    pub target: Target,
    /// The device that some operand was put on.
    pub home: Option<Arc<dyn Backend>>,
    /// For each [`Role`], whether the operand is in host memory.
    pub in_host_memory: [bool; 4],
    pub kernel: Option<String>,
    /// Devices that have failed at this product.
    pub failed: Vec<Arc<dyn Backend>>,
}

/// One way to run a product.
#[derive(Clone)]
pub(crate) struct Placement {
    pub assignments: Vec<Assignment>,
    /// The predicted time, once every device is started.
    pub seconds: f64,
}

impl Placement {
    fn of(assignments: Vec<Assignment>) -> Self {
        let estimates = || assignments.iter().filter_map(|it| it.estimate.as_ref());
        let host_seconds = estimates().map(|estimate| estimate.host_seconds).sum();
        let slowest = estimates().map(|estimate| estimate.seconds).fold(0.0, f64::max);
        let seconds = if assignments.len() > 1 { slowest.max(host_seconds) } else { slowest };
        Self { assignments, seconds }
    }

    pub fn devices(&self) -> impl Iterator<Item = &Arc<dyn Backend>> {
        self.assignments.iter().map(|it| &it.device)
    }

    fn is_split(&self) -> bool {
        self.assignments.len() > 1
    }

    pub fn start_seconds(&self) -> f64 {
        self.devices().filter(|it| !it.is_started()).count() as f64 * START_SECONDS
    }

    pub fn is_possible(&self) -> bool {
        self.assignments.iter().all(|it| it.estimate.is_some())
    }
}

/// Whether `auto` can take the CPU without asking any cost model.
#[inline]
pub(super) fn is_always_for_the_cpu(problem: &Problem, target: &Target) -> bool {
    is_too_small_for_a_gpu(problem, target)
        || problem.is_invariant
        || target.machine.is_known_to_lack_gpus()
}

#[inline]
fn is_too_small_for_a_gpu(problem: &Problem, target: &Target) -> bool {
    problem.operations()
        < OPERATIONS_PER_THREAD_AND_ROUND_TRIP * target.machine.rates.threads as f64
}

/// Whether two devices run the same kernels on the same problem, and so give the same bits.
fn are_alike(one: &dyn Backend, other: &dyn Backend) -> bool {
    let (one, other) = (one.info(), other.info());
    one.backend() == other.backend()
        && *one == DeviceInfo { name: one.name.clone(), ..other.clone() }
}

impl Request {
    /// A request whose operands are all in plain host memory.
    pub fn on_host(problem: Problem, target: &Target) -> Self {
        let (target, failed) = (target.clone(), Vec::new());
        Self { problem, target, home: None, in_host_memory: [true; 4], kernel: None, failed }
    }

    fn assign(&self, device: &Arc<dyn Backend>, region: Option<&Region>) -> Assignment {
        let whole = || (self.problem.clone(), Offsets::default());
        let (problem, offsets) = region.map_or_else(whole, |region| self.problem.part(region));
        let is_copied = |role: Role| {
            let is_used = problem.dtype(role).is_some();
            is_used && self.in_host_memory[role as usize] && device.memory().is_some()
        };
        Assignment {
            device: Arc::clone(device),
            copied: Role::ALL.map(is_copied),
            own: Space::of(&problem).region(),
            problem,
            memory_limit: self.target.memory_limit,
            first_memory_limit: self.target.memory_limit,
            is_shared: region.is_some(),
            kernel: self.kernel.clone(),
            offsets,
            estimate: None,
        }
    }

    fn alone(&self, device: &Arc<dyn Backend>) -> Placement {
        Placement::of(vec![self.assign(device, None).estimated(&self.target.machine.rates)])
    }

    /// Whether other devices may take over after a failure.
    pub fn may_fall_back(&self, reason: Reason) -> bool {
        reason.is_automatic() || (reason == Reason::Named && self.target.falls_back_to_cpu)
    }

    fn has_lost_a_named_gpu(&self) -> bool {
        let Target { members, machine, falls_back_to_cpu, .. } = &self.target;
        let is_lost =
            |gpu: &Arc<dyn Backend>| !self.failed.is_empty() || machine.has_disabled(&**gpu);
        *falls_back_to_cpu && members.named().iter().any(is_lost)
    }

    /// The whole product on one device. Its time is not estimated, since only a choice needs that.
    fn without_estimate(&self, device: &Arc<dyn Backend>) -> Placement {
        Placement::of(vec![self.assign(device, None)])
    }

    /// The same placement with a time estimated for each assignment.
    pub fn with_estimates(&self, placement: &Placement) -> Placement {
        let estimated = |it: &Assignment| it.clone().estimated(&self.target.machine.rates);
        Placement::of(placement.assignments.iter().map(estimated).collect())
    }

    fn split(&self, devices: &[&Arc<dyn Backend>]) -> Placement {
        let (cut, rates) =
            (Partition::new(&self.problem, devices.len()), &self.target.machine.rates);
        let is_an_equal_gpu = |device: &&Arc<dyn Backend>| {
            are_alike(&***device, &**devices[0]) && device.memory().is_some()
        };
        if devices.iter().all(is_an_equal_gpu) {
            let assign = |(device, (region, own)): (&&Arc<dyn Backend>, (_, Region))| {
                let mut assignment = self.assign(device, Some(&region));
                // Its problem may have its axes folded, so `own` is set only if it overlaps another.
                if own.lens != region.lens {
                    assignment.own = own;
                }
                assignment.estimated(rates)
            };
            let regions = cut.equal_regions(devices.len());
            return Placement::of(devices.iter().zip(regions).map(assign).collect());
        }
        let assign = |device, region: Region| self.assign(device, Some(&region)).estimated(rates);
        let seconds = |device, region| assign(device, region).estimate.map_or(1.0, |it| it.seconds);
        let whole = Space::of(&self.problem).region();
        let costs = devices.iter().map(|&device| match self.problem.is_invariant {
            true => ShareCost::of_columns(&**device, &self.problem),
            false => ShareCost::new(seconds(device, whole), seconds(device, cut.half())),
        });
        let regions = devices.iter().zip(cut.regions(&Vec::from_iter(costs)));
        Placement::of(
            regions.filter_map(|(device, region)| Some(assign(device, region?))).collect(),
        )
    }

    /// Every placement that `auto` considers, the fastest first. Listing them loads the drivers.
    pub fn options(&self) -> Vec<Placement> {
        let Target { machine, takes_integrated_gpus, .. } = self.target;
        let has_failed = |device| self.failed.iter().any(|other| Arc::ptr_eq(other, device));
        let (cpu, mut gpus) = (machine.cpu().ok(), machine.gpus(takes_integrated_gpus));
        gpus.retain(|gpu| {
            gpu.info().dtypes.contains(&self.problem.required_dtype()) && !has_failed(gpu)
        });
        let singles = cpu.iter().chain(&gpus).map(|device| self.alone(device));
        let mut options: Vec<_> = singles.filter(Placement::is_possible).collect();
        let best = options.iter().map(|option| option.seconds).fold(f64::MAX, f64::min);
        if best > MIN_SPLIT_SECONDS && self.kernel.is_none() {
            // Equal rows must give equal results, whichever device gets them.
            let alike: Vec<_> =
                gpus.iter().copied().filter(|gpu| are_alike(&***gpu, &**gpus[0])).collect();
            let counts = (2..=alike.len()).filter(|&n| n.is_power_of_two() || n == alike.len());
            let splits = counts.map(|count| self.split(&alike[..count]));
            options.extend(splits.filter(|split| split.is_possible() && split.is_split()));
        }
        sort_few(&mut options, |one, other| one.seconds < other.seconds);
        options
    }

    /// Chooses the devices. The choice depends on the product and the machine, and never on what
    /// ran before.
    pub fn place(&self) -> Result<(Placement, Reason)> {
        Ok(match (&self.home, &self.target.members) {
            (Some(home), _) => (self.without_estimate(home), Reason::HoldsTheOperands),
            (None, _) if self.has_lost_a_named_gpu() => {
                (self.without_estimate(self.target.machine.cpu()?), Reason::Named)
            }
            (None, DeviceSet::One(device)) => (self.without_estimate(device), Reason::Named),
            (None, DeviceSet::Several { devices, .. }) => {
                (self.split(&Vec::from_iter(devices.iter())), Reason::Named)
            }
            (None, DeviceSet::Auto) => self.choose()?,
        })
    }

    /// As [`place`](Self::place), for a caller whose rounding or flushing is not the default.
    pub fn place_in_another_mode(&self) -> Result<(Placement, Reason)> {
        match (&self.home, &self.target.members) {
            (None, members) if members.may_choose_the_cpu() => {
                Ok((self.without_estimate(self.target.machine.cpu()?), Reason::FloatMode))
            }
            _ => self.place(),
        }
    }

    /// Makes `auto`'s choice. The cheap tests come first, because listing GPUs loads their drivers.
    fn choose(&self) -> Result<(Placement, Reason)> {
        let (machine, cpu) = (self.target.machine, self.target.machine.cpu()?);
        if self.problem.is_invariant {
            return Ok((self.without_estimate(cpu), Reason::Invariant));
        }
        if is_too_small_for_a_gpu(&self.problem, &self.target) {
            return Ok((self.without_estimate(cpu), Reason::NoGpuWouldPay));
        }
        let on_cpu = self.alone(cpu);
        let most_saved = on_cpu.seconds - least_gpu_seconds(&self.problem, &machine.rates);
        if most_saved <= 0.0 {
            return Ok((on_cpu, Reason::NoGpuWouldPay));
        }
        if self.target.counts_start_up && most_saved < LISTING_SECONDS + START_SECONDS {
            return Ok((on_cpu, Reason::NoGpuWouldRepayItsStart));
        }
        let mut options = self.options();
        let single = options.iter().find(|option| !option.is_split()).map(|it| it.seconds);
        let worthwhile = single.map_or(f64::MAX, |seconds| SPLIT_MARGIN * seconds);
        options.retain(|option| !option.is_split() || option.seconds < worthwhile);
        let gpus = |it: &Placement| it.devices().filter(|it| !Arc::ptr_eq(it, cpu)).count();
        let start_seconds = if self.target.counts_start_up { START_SECONDS } else { 0.0 };
        let cost = |it: &Placement| it.seconds + gpus(it) as f64 * start_seconds;
        let is_a_gpu_faster = options.first().is_some_and(|fastest| gpus(fastest) > 0);
        let chosen = options.into_iter().min_by(|one, other| cost(one).total_cmp(&cost(other)));
        let chosen = chosen.ok_or_else(|| error!(Unsupported, "no device can run this product"))?;
        let reason = match gpus(&chosen) {
            0 if machine.leaves_cuda_alone() => Reason::LeavesCudaAlone,
            0 if is_a_gpu_faster => Reason::NoGpuWouldRepayItsStart,
            0 => Reason::NoGpuWouldPay,
            _ => Reason::Fastest,
        };
        Ok((chosen, reason))
    }
}
