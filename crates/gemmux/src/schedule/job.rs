//! The entry to scheduling: [`run_once`] runs a call at once, and a [`Job`] prepares it for many
//! runs.

use std::sync::Arc;
use std::{fmt, ptr};

use super::compiled::CompiledAssignment;
use super::placement::is_always_for_the_cpu;
use super::run::{CompiledPlacement, multiply, run_request};
use super::{Call, DeviceSet, Placement, Reason, Request, Target};
use crate::backend::{Candidate, Kernel, registry};
use crate::error::{Error, Result};
use crate::host::float::{has_default_mode, in_default_mode};
use crate::host::fork::LeakedInChild;
use crate::problem::Problem;
use crate::rewrite;

/// Checks, places and runs a call.
pub(crate) fn run_once(call: &Call<'_>, target: Option<&Target>) -> Result<()> {
    // The problem is borrowed, because moving it would take as long as a tiny product.
    let problem = call.problem();
    let problem = problem.as_ref().map_err(Error::clone)?;
    let (home, target) = call.destination(target, problem.required_dtype())?;
    if problem.is_empty() {
        return Ok(());
    }
    // Placement is skipped if the device is known without any cost model.
    let obvious = match (home, &target.members) {
        (Some(device), _) | (None, DeviceSet::One(device)) => Some(device),
        (None, DeviceSet::Auto) if is_always_for_the_cpu(problem, target) => {
            Some(target.machine.cpu()?)
        }
        (None, members) if members.may_choose_the_cpu() && !has_default_mode() => {
            Some(target.machine.cpu()?)
        }
        (None, _) => None,
    };
    let operands = call.operands(problem);
    // SAFETY: the problem was made from these operands, and `multiply` gets them only if they are
    // all in the device's memory.
    unsafe {
        match obvious.filter(|device| call.is_addressable_by(&***device)) {
            Some(device) => multiply(device, problem, &operands, target),
            None => run_request(call.request(problem.clone(), home, target, None), &operands),
        }
    }
}

/// A call that is checked, placed and compiled, and can run on any operands like its own.
pub(crate) struct Job {
    problem: Problem,
    /// The fast path: the CPU's kernel, if the job needs nothing but to run that kernel.
    cpu_kernel: Option<Arc<dyn Kernel>>,
    /// The device to report for an empty product, which is not placed.
    nominal: DeviceSet,
    /// Whether A and B started at the same address, if a call that differs in that needs another kernel.
    aliasing: Option<bool>,
    placed: LeakedInChild<Option<CompiledPlacement>>,
}

impl Job {
    pub fn new(call: &Call<'_>, target: Option<&Target>, kernel: Option<&str>) -> Result<Self> {
        let problem = call.problem()?;
        let (home, target) = call.destination(target, problem.required_dtype())?;
        let nominal = match (home, &target.members) {
            (Some(home), _) => DeviceSet::One(Arc::clone(home)),
            (None, DeviceSet::Auto) => DeviceSet::One(Arc::clone(target.machine.cpu()?)),
            (None, named) => named.clone(),
        };
        let prepare = || {
            in_default_mode(|| {
                CompiledPlacement::new(call.request(problem.clone(), home, target, kernel))
            })
        };
        let placed = (!problem.is_empty()).then(prepare).transpose()?;
        let cpu = target.machine.cpu().ok();
        let only_kernel = placed.as_ref().and_then(CompiledPlacement::only_kernel);
        let on_cpu =
            only_kernel.filter(|&(device, _)| cpu.is_some_and(|cpu| ptr::addr_eq(&**cpu, device)));
        let cpu_kernel = on_cpu.map(|(_, kernel)| Arc::clone(kernel));
        let is_aliased = call.a.origin.is(call.b.origin);
        let when_aliased = problem.triangle_if_aliased(call.options.complex_alpha());
        let is_always_right = cpu_kernel.is_some()
            && kernel.is_none()
            && cpu.is_some_and(|cpu| rewrite::triangle::needs_no_mirror(&**cpu, &problem));
        let may_differ = when_aliased.is_some() && (is_aliased || when_aliased != problem.triangle);
        let aliasing = (may_differ && !is_always_right).then_some(is_aliased);
        Ok(Self { problem, cpu_kernel, nominal, aliasing, placed: LeakedInChild::new(placed) })
    }

    fn placed(&self) -> Option<&CompiledPlacement> {
        self.placed.as_ref()
    }

    /// The assignment that delivers the most of C.
    fn largest(&self) -> Option<&CompiledAssignment> {
        self.placed()?.compiled.iter().max_by_key(|it| it.assignment.len())
    }

    /// What was asked, what was chosen and why, unless the product is empty.
    pub fn decision(&self) -> Option<(&Request, &Placement, Reason)> {
        self.placed().map(|placed| (&placed.request, &placed.placement, placed.reason))
    }

    pub fn members(&self) -> DeviceSet {
        let devices = |placed: &CompiledPlacement| placed.placement.devices().cloned().collect();
        self.placed().map_or_else(|| self.nominal.clone(), |placed| DeviceSet::of(devices(placed)))
    }

    pub fn kernel_name(&self) -> String {
        self.largest().map_or_else(|| "none".into(), |it| it.kernel().name())
    }

    /// The name of each assignment's kernel.
    pub fn kernel_names(&self) -> impl Iterator<Item = String> {
        self.placed().into_iter().flat_map(|placed| &placed.compiled).map(|it| it.kernel().name())
    }

    pub fn candidates(&self) -> Vec<Candidate> {
        let of = |CompiledAssignment { assignment, .. }: &CompiledAssignment| {
            in_default_mode(|| {
                rewrite::candidates(&*assignment.device, &assignment.whole_on_device())
            })
        };
        self.largest().map(of).unwrap_or_default()
    }

    /// Runs a call with the options, types, layouts and homes that the job was made for.
    #[inline(always)]
    pub fn run(&self, call: &Call<'_>) -> Result<()> {
        match &self.cpu_kernel {
            // SAFETY: the problem describes these operands, which are in the device's memory.
            Some(kernel) if self.suits(call) => unsafe {
                kernel.run(&call.operands(&self.problem))
            },
            _ => self.run_in_steps(call),
        }
    }

    /// Whether the call's addresses give the problem that the job was made for.
    #[inline(always)]
    fn suits(&self, call: &Call<'_>) -> bool {
        let is_aliased = || call.a.origin.is(call.b.origin);
        call.alignment() == self.problem.alignment
            && self.aliasing.is_none_or(|it| it == is_aliased())
    }

    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// The CPU's kernel, if the job needs nothing but to run it, given whether A and B start at the
    /// same address.
    #[inline]
    pub fn on_cpu(&self, is_aliased: bool) -> Option<&dyn Kernel> {
        self.cpu_kernel.as_deref().filter(|_| self.aliasing != Some(!is_aliased))
    }

    /// Runs a call that can't take the CPU's fast path.
    #[inline(never)]
    fn run_in_steps(&self, call: &Call<'_>) -> Result<()> {
        let Some(placed) = self.placed() else { return Ok(()) };
        let operands = call.operands(&self.problem);
        if !self.suits(call) {
            // Another slice of a device's tensor can need another kernel, and so can a symmetry.
            let request =
                Request { problem: call.problem()?, kernel: None, ..placed.request.clone() };
            // SAFETY: the problem describes these operands.
            return unsafe { run_request(request, &operands) };
        }
        let Request { home, target, kernel, .. } = &placed.request;
        let may_move = home.is_none() && kernel.is_none() && target.members.may_choose_the_cpu();
        // SAFETY: the problem describes these operands. Without a home, they are in host memory.
        unsafe {
            if may_move && !has_default_mode() {
                return multiply(target.machine.cpu()?, &self.problem, &operands, target);
            }
            match placed.only_kernel() {
                Some((device, kernel)) => {
                    registry::check_process(device)?;
                    in_default_mode(|| kernel.run(&operands))
                }
                None => placed.run(&operands),
            }
        }
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.problem, self.members().name())?;
        let (Some(placed), Some(largest)) = (self.placed(), self.largest()) else { return Ok(()) };
        let (name, candidates) = (largest.kernel().name(), self.candidates());
        write!(f, ", because {}; kernel {name}", placed.reason)?;
        if let Some(rank) = candidates.iter().position(|candidate| candidate.name == name) {
            let (microseconds, count) = (candidates[rank].seconds * 1e6, candidates.len());
            write!(f, ", ranked {} of {count} with a predicted {microseconds:.1} us", rank + 1)?;
            write!(f, "; sums by {}", candidates[rank].sum_order)?;
        }
        largest.kernel().remark().map_or(Ok(()), |remark| write!(f, "; {remark}"))
    }
}
