//! The combination pass, which is kernels/combine.h.

use std::sync::Arc;

use super::{Driver, Method, Params, Pass, Shaders, unary};
use crate::backend::{Address, known_answer};
use crate::error::Result;
use crate::format::{Combination, DType, Float};
use crate::host::float::in_default_mode;

/// The names of the bits of [`CombineArguments::steps`](crate::backend::gpu::CombineArguments).
const STEPS: [&str; 10] = [
    "READS_SOURCE",
    "READS_TARGET",
    "READS_TWIN",
    "WRITES_TWIN",
    "NEGATES_SOURCE_TWIN",
    "NEGATES_TARGET_TWIN",
    "CONJUGATES",
    "HAS_COMPLEX_ALPHA",
    "HAS_COMPLEX_BETA",
    "HAS_BAND",
];

fn float_of(dtype: DType) -> Float {
    dtype.part().as_float().expect("only floats and complex numbers are combined")
}

/// The definitions that the kernel needs for these types of the source and the target.
pub(super) fn defines([source, target]: [DType; 2]) -> impl Iterator<Item = String> {
    let parts = |dtype: DType| 1 + u8::from(dtype.is_complex());
    let of_types = [
        format!("SOURCE_{}", source.part().name().to_uppercase()),
        format!("SOURCE_TYPE {}", if source.part().size() == 2 { "ushort" } else { "float" }),
        format!("SOURCE_IS_TARGET_TYPE {}", u8::from(source.part() == target.part())),
        format!("SOURCE_PARTS {}", parts(source)),
        format!("TARGET_PARTS {}", parts(target)),
    ];
    STEPS.iter().enumerate().map(|(bit, name)| format!("{name} {}u", 1 << bit)).chain(of_types)
}

impl<D: Driver> Shaders<D> {
    fn combination(&self, driver: &D, job: &Combination) -> Result<Pass<D>> {
        let [source, target] = job.types.map(float_of);
        let (kernel, element_bytes) =
            ((Method::Combine(job.types), target), [source.size(), 0, target.size(), 0]);
        Pass::elementwise(self, driver, kernel, Params::combine(job), element_bytes)
    }

    /// Implements [`Backend::combine`](crate::backend::Backend::combine).
    ///
    /// # Safety
    /// As for that method.
    pub unsafe fn combine(
        &self,
        driver: &Arc<D>,
        job: &Combination,
        [source, target]: [Address<'_>; 2],
    ) -> Result<()> {
        let launch = |driver: &D, job: &Combination, from: Address<'_>, to: Address<'_>| {
            let (pass, operands) =
                (self.combination(driver, job)?, unary(from, to).scaled(job.alpha.re, job.beta.re));
            // SAFETY: the buffers are the caller's or the test's own, and hold the job's elements.
            unsafe { pass.launch(driver, &operands, Address::NULL) }
        };
        in_default_mode(|| {
            let program = self.combination(driver, job)?.program();
            let test = || {
                let driver = driver.for_known_answers();
                let allocate = |bytes| Ok(Box::new(driver.allocate(bytes)?) as _);
                known_answer::run_combination(job.types, &allocate, &|job, from, to| {
                    launch(&driver, job, from, to)
                })
            };
            self.verdicts.require(
                (&(program, None), program.method),
                || driver.source(&program),
                test,
            )?;
            launch(driver, job, source, target)
        })?;
        driver.flush()
    }
}
