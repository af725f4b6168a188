//! Running one case on each of its kernels.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::cases::{PANEL_BUDGET_BYTES, PANELS};
use super::selection::Trial;
use crate::api::AnyTensor;
use crate::backend::fixture::{Allocator, Case, Fixture};
use crate::backend::{Backend, Operands};
use crate::error::{Error, Result};
use crate::format::DType;
use crate::rewrite;
use crate::sync::lock;

/// The device under test, as the threads share it.
pub(super) struct SharedDevice<'a> {
    pub backend: &'a Arc<dyn Backend>,
    /// A thread holds this from a launch to the end of its wait, so that a failure in the queue can
    /// be attributed to one kernel.
    queue: Mutex<()>,
    /// The kernel and the case of the thread that holds `queue`.
    pub running: Mutex<Option<(&'a str, &'a Case)>>,
    /// Whether the device has had a failure that it doesn't recover from.
    is_lost: AtomicBool,
}

/// Why a run didn't pass.
pub(super) enum Fault {
    /// The kernel itself went wrong.
    Kernel(String),
    /// A call failed, perhaps because another kernel had brought the device down.
    Call(String),
}

impl From<Error> for Fault {
    fn from(cause: Error) -> Self {
        Self::Call(cause.to_string())
    }
}

/// A kernel's name, and what went wrong in its run if anything did.
pub(super) type Outcome<'a> = (&'a str, Option<String>);

/// A copy of the bytes, aligned for their type.
pub(super) fn tensor_of(dtype: DType, bytes: &[u8]) -> Result<AnyTensor> {
    let mut tensor = AnyTensor::zeros(dtype, [bytes.len() / dtype.size()])?;
    tensor.as_bytes_mut()?.copy_from_slice(bytes);
    Ok(tensor)
}

pub(super) fn require_unchanged_inputs(fixture: &mut Fixture<'_>) -> Result<(), Fault> {
    match fixture.repair_inputs()? {
        true => Err(Fault::Kernel("it wrote to the buffer of an input".into())),
        false => Ok(()),
    }
}

impl<'a> SharedDevice<'a> {
    pub fn new(backend: &'a Arc<dyn Backend>) -> Self {
        Self { backend, queue: Mutex::new(()), running: Mutex::new(None), is_lost: false.into() }
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Ordering::Relaxed)
    }

    /// Runs each kernel of the trial.
    pub fn run(&self, trial: &'a Trial) -> Vec<Outcome<'a>> {
        let allocate = self.backend.memory().map(|memory| |bytes| memory.allocate(bytes));
        let mut fixture =
            Fixture::new(&trial.case, allocate.as_ref().map(|it| it as Allocator<'_>));
        let mut known_good = Vec::new();
        self.run_each(&trial.kernels, trial.case.number, &mut |name| match &mut fixture {
            Ok(fixture) => self.check_kernel(trial, name, fixture, &mut known_good),
            Err(cause) => Err(Fault::Call(format!("the operands could not be set up: {cause}"))),
        })
    }

    /// Checks each kernel on the case of this number. An error that only follows from the device's
    /// loss is left out.
    pub fn run_each(
        &self,
        kernels: &'a [String],
        number: usize,
        check: &mut dyn FnMut(&'a str) -> Result<(), Fault>,
    ) -> Vec<Outcome<'a>> {
        let run_kernel = |name: &'a str| {
            let attempt = AssertUnwindSafe(|| check(name));
            let outcome = catch_unwind(attempt).unwrap_or_else(|panic| {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
                Err(Fault::Kernel(format!("it panicked: {text}")))
            });
            match outcome {
                Ok(()) => Some((name, None)),
                Err(Fault::Kernel(fault)) => Some((name, Some(fault))),
                Err(Fault::Call(fault)) => {
                    // The kernel that holds the queue may be about to report the loss.
                    let _queue = lock(&self.queue);
                    (!self.is_lost()).then_some((name, Some(fault)))
                }
            }
        };
        // Threads that start at different kernels compile different ones.
        let (later, first) = kernels.split_at(number % kernels.len());
        first
            .iter()
            .chain(later)
            .map(String::as_str)
            .take_while(|_| !self.is_lost())
            .filter_map(run_kernel)
            .collect()
    }

    /// `known_good` is the last output that passed. Most kernels give the same bits, which then need
    /// no second comparison with the reference.
    fn check_kernel(
        &self,
        Trial { case, problem, default_kernel, .. }: &'a Trial,
        name: &'a str,
        fixture: &mut Fixture<'_>,
        known_good: &mut Vec<u8>,
    ) -> Result<(), Fault> {
        tracing::debug!("checking {name} on {}", case.name());
        let is_cut = case.group == PANELS;
        let kernel = match is_cut {
            true => rewrite::prepare_within(PANEL_BUDGET_BYTES, self.backend, problem)?,
            false => rewrite::prepare(self.backend, problem, Some(name))?,
        };
        if kernel.name() != name && !is_cut {
            return Err(Fault::Kernel(format!("the device prepared {} instead", kernel.name())));
        }
        let mut run_and_compare = |is_by_name: bool| {
            // SAFETY: the fixture's operands are valid for the case's problem.
            let launch = |operands: &Operands<'_>| unsafe {
                match is_by_name {
                    true => kernel.run(operands),
                    false => rewrite::multiply(self.backend, problem, operands),
                }
            };
            let output =
                fixture.run(|operands| self.complete((name, case), || launch(operands)))?;
            if output != *known_good {
                if let Some(mismatch) = fixture.mismatch(&output) {
                    return Err(Fault::Kernel(mismatch.description));
                }
                known_good.clone_from(&output);
            }
            Ok(output)
        };

        let first = run_and_compare(true)?;
        // The device's own choice runs again without a name, as a user's call does. Another kernel
        // runs again only if its result is inexact, because an exact one can't vary.
        let is_default = name == default_kernel && !is_cut;
        if is_default || !case.is_exact {
            let second = run_and_compare(!is_default)?;
            if second != first {
                return Err(Fault::Kernel(fixture.describe_difference(&first, &second)));
            }
        }
        require_unchanged_inputs(fixture)
    }

    /// Calls `launch`, and waits for the work that it queues.
    pub fn complete(
        &self,
        kernel_and_case: (&'a str, &'a Case),
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<(), Fault> {
        if self.backend.memory().is_none() {
            return Ok(launch().and_then(|()| self.backend.wait())?);
        }
        let _queue = lock(&self.queue);
        if self.is_lost() {
            return Err(Fault::Call("the device was lost".into()));
        }
        *lock(&self.running) = Some(kernel_and_case);
        let outcome = launch().and_then(|()| self.backend.wait());
        *lock(&self.running) = None;
        outcome.map_err(|cause| {
            let is_lost = self.backend.wait().is_err();
            self.is_lost.store(is_lost, Ordering::Relaxed);
            let sequel = if is_lost { "\nthe device stays failed, so the check ends" } else { "" };
            Fault::Kernel(format!("{cause}{sequel}"))
        })
    }
}
