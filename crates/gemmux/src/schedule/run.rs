//! Running a product on the devices that were chosen for it, and on others if `auto`'s choice fails.

use std::sync::Arc;

use super::compiled::{CompiledAssignment, Reserved};
use super::profile::MIN_TUNED_OPERATIONS;
use super::rates::Rates;
use super::stream::Unfinished;
use super::{Placement, Reason, Request, Target, subnormals, triangular};
use crate::backend::{Backend, Kernel, Operands, registry};
use crate::error::{Error, ErrorKind, Result, error};
use crate::host::float::in_default_mode;
use crate::host::threads::side_by_side;
use crate::problem::Problem;
use crate::rewrite;

/// Runs `work` in the caller's floating-point mode for the CPU, which multiplies in that mode. For
/// a GPU the host only plans, and uses the default mode.
#[inline]
fn in_mode_of<R>(device: &dyn Backend, work: impl FnOnce() -> R) -> R {
    if device.memory().is_none() { work() } else { in_default_mode(work) }
}

/// Runs a product on one device that can address all its operands. A small product on the CPU skips
/// the tuning profile.
///
/// # Safety
/// As for [`Backend::multiply`].
#[inline(always)]
pub(super) unsafe fn multiply(
    device: &Arc<dyn Backend>,
    problem: &Problem,
    operands: &Operands<'_>,
    target: &Target,
) -> Result<()> {
    // SAFETY: the caller's contract.
    unsafe {
        match problem.operations() < MIN_TUNED_OPERATIONS && device.memory().is_none() {
            true => rewrite::multiply(device, problem, operands),
            false => multiply_as_tuned(device, problem, operands, &target.machine.rates),
        }
    }
}

/// Runs the kernel that the tuning profile names for the problem, or else the device's own choice.
///
/// # Safety
/// As for [`Backend::multiply`].
#[inline(never)]
unsafe fn multiply_as_tuned(
    device: &Arc<dyn Backend>,
    problem: &Problem,
    operands: &Operands<'_>,
    rates: &Rates,
) -> Result<()> {
    // SAFETY: the caller's contract.
    unsafe {
        match rates.tuned_kernel(&**device, problem) {
            None => in_mode_of(&**device, || rewrite::multiply(device, problem, operands)),
            Some(_) => {
                let kernel = in_default_mode(|| rates.prepare(device, problem, None))?;
                in_mode_of(&**device, || kernel.run(operands))
            }
        }
    }
}

/// Places a request, compiles it and runs it once.
///
/// # Safety
/// The operands must be those of the request's problem, and where it says.
#[inline(never)]
pub(super) unsafe fn run_request(request: Request, operands: &Operands<'_>) -> Result<()> {
    let (placement, reason) = in_default_mode(|| request.place())?;
    // SAFETY: the caller's contract.
    unsafe {
        match &placement.assignments[..] {
            [only] if only.device.memory().is_none() => {
                multiply(&only.device, &request.problem, operands, &request.target)
            }
            _ => in_default_mode(|| CompiledPlacement::placed(request, placement, reason))?
                .run(operands),
        }
    }
}

/// A request that is placed and compiled.
pub(super) struct CompiledPlacement {
    pub request: Request,
    pub placement: Placement,
    pub reason: Reason,
    /// There is one for each of the placement's assignments.
    pub compiled: Vec<CompiledAssignment>,
}

impl CompiledPlacement {
    pub fn new(request: Request) -> Result<Self> {
        let (placement, reason) = request.place()?;
        Self::placed(request, placement, reason)
    }

    fn placed(mut request: Request, placement: Placement, reason: Reason) -> Result<Self> {
        let mut compiled = Vec::new();
        for assignment in &placement.assignments {
            match CompiledAssignment::new(assignment.clone(), &request.target.machine.rates) {
                Ok(each) => compiled.push(each),
                Err(cause) => {
                    exclude(&mut request, reason, &assignment.device, cause)?;
                    return Self::new(request);
                }
            }
        }
        Ok(Self { request, placement, reason, compiled })
    }

    /// The kernel and its device, if running that kernel in place is the whole product.
    pub fn only_kernel(&self) -> Option<(&dyn Backend, &Arc<dyn Kernel>)> {
        let [only] = &self.compiled[..] else { return None };
        let is_whole = only.assignment.problem.triangle == self.request.problem.triangle;
        Some((&*only.assignment.device, only.only_kernel().filter(|_| is_whole)?))
    }

    /// # Safety
    /// The operands must be those of the request's problem, and where it says.
    pub unsafe fn run(&self, operands: &Operands<'_>) -> Result<()> {
        let Request { problem, target, kernel, .. } = &self.request;
        let flushes = |it: &Arc<dyn Backend>| it.accuracy_exceptions().flushes_subnormals;
        let may_move = self.request.may_fall_back(self.reason) && kernel.is_none();
        // SAFETY: the caller's contract. A product that may move has its operands in host memory.
        unsafe {
            if may_move
                && self.placement.devices().any(flushes)
                && subnormals::matter_in(problem, operands)
            {
                return multiply(target.machine.cpu()?, problem, operands, target);
            }
            match problem.triangle.filter(|_| self.only_kernel().is_none()) {
                None => self.run_assignments(operands),
                Some(_) => {
                    triangular::run(&self.request, operands, || self.run_assignments(operands))
                }
            }
        }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn run_assignments(&self, operands: &Operands<'_>) -> Result<()> {
        let (problem, machine) = (&self.request.problem, self.request.target.machine);
        let (mut reserved, may_fall_back) = (Vec::new(), self.request.may_fall_back(self.reason));
        for each in &self.compiled {
            let device = &each.assignment.device;
            let reservation = match may_fall_back && machine.has_disabled(&**device) {
                true => Err(error!(DeviceFailure, "{} has failed before", device.info().name)),
                false => registry::check_process(&**device)
                    .and_then(|()| in_default_mode(|| each.reserve(&machine.rates))),
            };
            match reservation {
                Err(cause) if !may_fall_back => return Err(cause),
                reservation => reserved.push(reservation.map_err(|cause| each.untouched(cause))),
            }
        }
        let operands: Vec<_> =
            self.placement.assignments.iter().map(|it| operands.at(it.offsets, problem)).collect();
        let tasks = reserved.into_iter().zip(&self.compiled).zip(&operands).map(
            |((reserved, each), operands)| {
                // SAFETY: the caller's contract, and no element of C belongs to two assignments.
                let run = |it: Reserved<'_>| unsafe { it.run(operands, &machine.rates) };
                move || in_mode_of(&*each.assignment.device, || reserved.and_then(run))
            },
        );
        // The CPU's assignment stays on this thread, which may belong to a rayon pool.
        let on_cpu = self.placement.devices().position(|device| device.memory().is_none());
        let outcomes = side_by_side(tasks.collect(), on_cpu.unwrap_or(0));

        let mut request = self.request.clone();
        for (each, outcome) in self.compiled.iter().zip(&outcomes) {
            if let Err(Unfinished { cause, .. }) = outcome {
                exclude(&mut request, self.reason, &each.assignment.device, cause.clone())?;
            }
        }
        for ((each, outcome), operands) in self.compiled.iter().zip(outcomes).zip(operands) {
            for region in outcome.err().into_iter().flat_map(|unfinished| unfinished.regions) {
                let (problem, offsets) = each.assignment.problem.part(&region);
                let operands = operands.at(offsets, &problem);
                // SAFETY: it is a part of the caller's product, whose C is still as it was.
                unsafe { run_request(Request { problem, ..request.clone() }, &operands)? };
            }
        }
        Ok(())
    }
}

/// Whether an error is no failure of a device. A wait may report an earlier product's bad indices.
pub(super) fn is_the_callers(cause: &Error) -> bool {
    matches!(cause.kind(), ErrorKind::Interrupted | ErrorKind::InvalidArgument)
}

/// Removes a failed GPU from a request if another device may take over, and otherwise returns the
/// failure.
fn exclude(
    request: &mut Request,
    reason: Reason,
    device: &Arc<dyn Backend>,
    cause: Error,
) -> Result<()> {
    if is_the_callers(&cause)
        || !request.may_fall_back(reason)
        || request.kernel.is_some()
        || device.memory().is_none()
    {
        return Err(cause);
    }
    request.target.machine.note_failure(&**device, &cause);
    request.failed.push(Arc::clone(device));
    Ok(())
}
