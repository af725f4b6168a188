//! Where a product runs, and why.

use std::sync::Arc;
use std::time::Duration;

use crate::schedule::{Assignment, Placement, Reason, Request};

/// The devices and kernels that a product gets, with what the others would have taken. Made by
/// [`Plan::explain`](crate::Plan::explain) and [`Device::explain`](crate::Device::explain).
///
/// All times are predictions, which [`tune`](crate::tune) makes better.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// An empty product has no shares.
    pub chosen: Schedule,
    /// Why, in words that may change between releases.
    pub reason: String,
    /// The other ways that `auto` considers for operands in host memory, the fastest first.
    pub alternatives: Vec<Schedule>,
}

/// One way to run a product.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Schedule {
    /// There is one share for each device, and all run at once.
    pub shares: Vec<Share>,
    /// The predicted time with the copies, once the devices are started.
    pub time: Duration,
    /// What starting those devices that aren't started yet would add, once.
    pub start_time: Duration,
}

/// One device's part of a product.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Share {
    /// The device's name.
    pub device: String,
    /// The device's part of the result, from 0 to 1.
    pub fraction: f64,
    /// The kernel that does most of it.
    pub kernel: String,
    /// The pieces in which it streams through the device's memory, or else 1.
    pub tiles: usize,
    /// The predicted time, with the copies.
    pub time: Duration,
}

fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}

impl Schedule {
    fn of(placement: &Placement) -> Self {
        let total: usize = placement.assignments.iter().map(Assignment::len).sum();
        let share = |assignment: &Assignment| {
            let estimate = assignment.estimate.clone().unwrap_or_default();
            Share {
                device: assignment.device.info().name.clone(),
                fraction: assignment.len() as f64 / total as f64,
                kernel: estimate.kernel,
                tiles: estimate.tiles,
                time: duration(estimate.seconds),
            }
        };
        Self {
            shares: placement.assignments.iter().map(share).collect(),
            time: duration(placement.seconds),
            start_time: duration(placement.start_seconds()),
        }
    }
}

impl Explanation {
    pub(super) fn of_an_empty_product() -> Self {
        let chosen = Schedule::of(&Placement { assignments: Vec::new(), seconds: 0.0 });
        Self { chosen, reason: "the result is empty".into(), alternatives: Vec::new() }
    }

    pub(super) fn new(request: &Request, chosen: &Placement, reason: Reason) -> Self {
        let has_the_same_devices = |other: &Placement| {
            chosen.assignments.len() == other.assignments.len()
                && chosen.devices().zip(other.devices()).all(|(one, other)| Arc::ptr_eq(one, other))
        };
        let options = if request.home.is_none() { request.options() } else { Vec::new() };
        let others = options.iter().filter(|option| !has_the_same_devices(option));
        Self {
            chosen: Schedule::of(&request.with_estimates(chosen)),
            reason: reason.to_string(),
            alternatives: others.map(Schedule::of).collect(),
        }
    }
}
