//! Complex, integer and triangular products. They have cases and a reference of their own, because
//! those of the other groups know only whole results of real floats.

mod cases;
mod reference;

use std::sync::Arc;

pub(super) use cases::{Case, all};
use reference::Reference;

use super::trial::tensor_of;
use crate::api::Device;
use crate::backend::{Address, Backend};
use crate::error::Result;
use crate::format::DType;
use crate::problem::Alignment;
use crate::rewrite;
use crate::schedule::{Array, Call};

/// A case that is cut gets this much workspace.
const BUDGET_BYTES: usize = 24 << 10;

impl Case {
    /// Lends the call, given the start of the buffers of A, B, C and any bias.
    fn with_call<R>(&self, starts: &[Address<'_>], work: impl FnOnce(&Call<'_>) -> R) -> R {
        let array = |(role, stored): (usize, &cases::Stored)| {
            let start = starts[if role == 1 && self.is_aliased { 0 } else { role }];
            let origin = start.moved_by((stored.origin * stored.dtype.size()) as isize);
            Array {
                is_conjugated: stored.is_conjugated,
                ..Array::at(origin, stored.dtype, stored.layout)
            }
        };
        let arrays = Vec::from_iter(self.arrays.iter().chain(&self.bias).enumerate().map(array));
        let (a, b, c) = (&arrays[0], &arrays[1], &arrays[2]);
        work(&Call { a, b, c, bias: arrays.get(3), options: self.options })
    }

    /// The kernels to run the case on. A GPU's real kernels have cases of their own and take long to
    /// compile, so it gets only its own choice, and for a triangle of several tiles one more.
    pub fn kernels(&self, device: &dyn Backend) -> Result<Vec<String>> {
        let starts = [0, 1, 2, 3].map(|role| Address::NULL.moved_by(role << 30));
        let mut problem = self.with_call(&starts, |call| call.problem())?;
        if device.memory().is_some() {
            let [a, b, c] = self
                .arrays
                .map(|it| 1 << ((it.origin * it.dtype.size()) | Alignment::MAX).trailing_zeros());
            problem.alignment = Alignment { a, b, c };
        }
        let types = [self.arrays[0].dtype, self.arrays[1].dtype, problem.required_dtype()];
        if !types.iter().all(|it| device.info().dtypes.contains(it))
            || device.accuracy_exceptions().sums_in_f16
        {
            return Ok(Vec::new());
        }
        let mut names =
            Vec::from_iter(rewrite::candidates(device, &problem).into_iter().map(|it| it.name));
        if self.is_cut || !(device.abilities().expands_complex || self.is_large()) {
            let has_several_tiles = problem.triangle.is_some() && problem.m() > 64 && !self.is_cut;
            let other = if has_several_tiles { self.number / 12 % names.len().max(1) } else { 0 };
            names = (0..)
                .zip(names)
                .filter(|(rank, _)| [0, other].contains(rank))
                .map(|it| it.1)
                .collect();
        }
        Ok(names)
    }

    /// Runs the case on each kernel, and says what is wrong with each result. `own_choice` runs
    /// without a name, as a user's call does.
    pub fn run(
        &self,
        device: &Arc<dyn Backend>,
        kernels: &[String],
        own_choice: &str,
    ) -> Vec<Option<String>> {
        let stored = Vec::from_iter(self.arrays.iter().chain(&self.bias));
        let stream = |role: usize| if role == 1 && self.is_aliased { 0 } else { role };
        let buffers =
            Vec::from_iter(stored.iter().enumerate().map(|(role, it)| self.data(it, stream(role))));
        let (reference, mut known_good) = (Reference::new(self, &buffers), Vec::new());
        let run = |name: &str| -> Result<Vec<u8>> {
            let upload = |bytes: &Vec<u8>| {
                Device::of(device).upload_any(tensor_of(DType::U8, bytes)?.view())
            };
            let mut tensors = buffers.iter().map(upload).collect::<Result<Vec<_>>>()?;
            let starts = Vec::from_iter(tensors.iter_mut().map(|it| it.view_mut().array.origin));
            self.with_call(&starts, |call| {
                let problem = call.problem()?;
                let operands = call.operands(&problem);
                // SAFETY: each buffer is in the device's memory, and holds its array.
                unsafe {
                    match (self.is_cut, name == own_choice) {
                        (true, _) => {
                            rewrite::prepare_within(BUDGET_BYTES, device, &problem)?.run(&operands)
                        }
                        (false, true) => rewrite::multiply(device, &problem, &operands),
                        (false, false) => {
                            rewrite::prepare(device, &problem, Some(name))?.run(&operands)
                        }
                    }
                }
            })?;
            Ok(tensors[2].view().to_host()?.as_bytes()?.to_vec())
        };
        let judge = |name: &String| match run(name) {
            Err(cause) => Some(cause.to_string()),
            // Most kernels give the same bits, which need no second comparison.
            Ok(found) if found == known_good => None,
            Ok(found) => reference.fault(&found).or_else(|| {
                known_good = found;
                None
            }),
        };
        kernels.iter().map(judge).collect()
    }
}
