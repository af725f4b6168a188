//! Running one grouped or gated case on each of its kernels.

use std::sync::Arc;

use super::cases::grouped::{BUDGET_BYTES, Entry};
use super::trial::{Fault, Outcome, SharedDevice, require_unchanged_inputs};
use crate::backend::fixture::{Allocator, GroupedCase, GroupedFixture};
use crate::backend::{Backend, GroupedKernel};
use crate::error::{ErrorKind, Result};
use crate::rewrite::{self, grouped};

/// A case with the kernels to run it on, of which there is at least one.
pub(super) struct GroupedTrial {
    pub entry: Entry,
    pub kernels: Vec<String>,
}

impl Entry {
    fn budget(&self, device: &dyn Backend) -> usize {
        if self.is_cut { BUDGET_BYTES } else { rewrite::workspace_budget(device) }
    }

    /// The kernels that can run the case, the best first. There are none if the device lacks a type.
    pub(super) fn kernels(&self, device: &dyn Backend) -> Result<Vec<String>> {
        let (case, product) =
            (&self.grouped.case, self.grouped.product(device.memory().is_some())?);
        let types = [case.a.dtype, case.b.dtype, product.first.problem.input.dtype()];
        let is_served = types.iter().all(|it| device.info().dtypes.contains(it))
            && !device.accuracy_exceptions().sums_in_f16;
        let list = || grouped::kernels_within(self.budget(device), device, &product);
        Ok(if is_served { list() } else { Vec::new() })
    }

    fn prepare(
        &self,
        (case, name): (&GroupedCase, Option<&str>),
        device: &Arc<dyn Backend>,
    ) -> Result<Arc<dyn GroupedKernel>> {
        let product = case.product(device.memory().is_some())?;
        grouped::prepare_within(self.budget(&**device), device, &product, name)
    }
}

impl<'a> SharedDevice<'a> {
    pub fn run_grouped(
        &self,
        GroupedTrial { entry, kernels }: &'a GroupedTrial,
    ) -> Vec<Outcome<'a>> {
        let allocate = self.backend.memory().map(|memory| |bytes| memory.allocate(bytes));
        let new_fixture =
            |case| GroupedFixture::new(case, allocate.as_ref().map(|it| it as Allocator<'_>));
        let (case, mut fixture) = (&entry.grouped.case, new_fixture(&entry.grouped));
        self.run_each(kernels, case.number, &mut |name| {
            tracing::debug!("checking {name} on {}", case.name());
            let fixture = fixture.as_mut().map_err(|cause| cause.clone())?;
            let kernel = entry.prepare((&entry.grouped, Some(name)), self.backend)?;
            if kernel.name() != name {
                return Err(Fault::Kernel(format!(
                    "the device prepared {} instead",
                    kernel.name()
                )));
            }
            let run = |kernel: &dyn GroupedKernel, fixture: &mut GroupedFixture<'_>| {
                // SAFETY: each fixture's operands are valid for its own case's product.
                fixture
                    .run(|operands| self.complete((name, case), || unsafe { kernel.run(operands) }))
            };
            let output = match entry.grouped.is_faulty {
                true => self.run_faulty(&*kernel, fixture)?,
                false => run(&*kernel, fixture)?,
            };
            if let Some(mismatch) = fixture.plain.mismatch(&output) {
                return Err(Fault::Kernel(mismatch.description));
            }
            if !case.is_exact {
                let second = run(&*kernel, fixture)?;
                if second != output {
                    return Err(Fault::Kernel(fixture.plain.describe_difference(&output, &second)));
                }
            }
            if let Some(alone) = &entry.alone {
                let (kernel, mut own) =
                    (entry.prepare((alone, None), self.backend)?, new_fixture(alone)?);
                let row = run(&*kernel, &mut own)?;
                if own.first_row(&row) != fixture.first_row(&output) {
                    let fault =
                        format!("{} gave other bits for the first row alone", kernel.name());
                    return Err(Fault::Kernel(fault));
                }
            }
            require_unchanged_inputs(&mut fixture.plain)
        })
    }

    /// The call or the next wait must report the fault once. C may then hold anything, so the
    /// fixture is left to judge only its border. No other thread may be using the device.
    fn run_faulty(
        &self,
        kernel: &dyn GroupedKernel,
        fixture: &mut GroupedFixture<'_>,
    ) -> Result<Vec<u8>, Fault> {
        let output = fixture.run(|operands| {
            // SAFETY: the operands are valid, and a kernel must survive any indices.
            match unsafe { kernel.run(operands) }.and_then(|()| self.backend.wait()) {
                Ok(()) => Err(Fault::Kernel("its bad offset or index was not reported".into())),
                Err(cause) if cause.kind() == ErrorKind::InvalidArgument => {
                    Ok(self.backend.wait()?)
                }
                Err(cause) => Err(Fault::Kernel(format!("the error blames no argument: {cause}"))),
            }
        })?;
        fixture.allow(&output);
        Ok(output)
    }
}
