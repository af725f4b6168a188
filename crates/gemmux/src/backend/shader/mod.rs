//! The kernels, planner and launcher that the back ends for shader languages share.
//!
//! A back end describes its device as [`Hardware`], which ranks the kernels for a problem as
//! [`Plan`]s. [`Shaders`] compiles, tests and launches them through the back end's [`Driver`].
//! docs/shaders.md describes the kernels, and what a back end supplies.

mod combine;
mod cooperative;
#[cfg(any(feature = "opencl", feature = "vulkan"))]
pub(super) mod device;
mod grouped;
mod hardware;
mod known_answers;
mod launch;
mod params;
mod plan;
mod program;
#[cfg(any(feature = "opencl", feature = "vulkan"))]
pub(super) mod signals;
#[cfg(test)]
pub(super) mod tests;
#[cfg(any(feature = "opencl", feature = "vulkan"))]
pub(super) mod vendor;
mod weights;

use std::sync::{Arc, OnceLock};

pub(super) use cooperative::{Cooperative, Elements};
pub(super) use hardware::{Core, Hardware};
pub(super) use launch::{Driver, Launch};
#[allow(unused_imports, reason = "only Metal has kernels of its own beside these")]
pub(super) use {
    launch::Pass,
    params::{Params, is_col_major},
    plan::{CostModel, KernelName, LaunchLimit, Plan},
    program::{Method, Program, Tile, Units},
};

use self::grouped::FaultFlag;
use self::launch::{Pipeline, Product};
use self::weights::Decoding;
use super::known_answer::{Policy, Verdicts};
use super::ranking::{Catalogue, Ranked};
use super::{Address, Backend, DeviceInfo, Kernel, Operands, not_a_candidate};
use crate::error::{ErrorKind, Result, bail, error};
use crate::format::{Conversion, Dequantisation};
use crate::host::float::in_default_mode;
use crate::problem::Problem;
use crate::sync::Cache;

/// The cache has room for every plain kernel in every type and layout, and for those of a dozen encodings.
const MAX_PIPELINES: usize = 512;

/// Some drivers count the threads of a launch in 32 bits.
const MAX_THREADS_PER_LAUNCH: usize = 1 << 30;

/// One device's compiled kernels, and the verdicts of their known-answer tests.
pub(super) struct Shaders<D: Driver> {
    device: String,
    pub hardware: Hardware,
    /// A failed compilation is kept too, because it would take as long, and fail, in every call.
    pipelines: Cache<Program, Result<Arc<Pipeline<D>>>>,
    /// A key is a program, with the one that reduces its parts under split-K, or routes its groups.
    verdicts: Verdicts<(Program, Option<Program>)>,
    fault_flag: OnceLock<Arc<FaultFlag<D>>>,
}

impl<D: Driver> Shaders<D> {
    pub fn new(info: &DeviceInfo, hardware: Hardware, policy: Policy) -> Self {
        let (pipelines, verdicts) = (Cache::new(MAX_PIPELINES), Verdicts::new(info, policy));
        Self {
            device: info.name.clone(),
            hardware,
            pipelines,
            verdicts,
            fault_flag: OnceLock::new(),
        }
    }

    fn pipeline(&self, driver: &D, program: Program) -> Result<Arc<Pipeline<D>>> {
        self.pipelines.get_or_make(&program, || match self.compile(driver, program) {
            Err(cause) if cause.kind() == ErrorKind::OutOfMemory => Err(cause),
            outcome => Ok(outcome.map(Arc::new).inspect_err(|cause| tracing::warn!("{cause}"))),
        })?
    }

    fn compile(&self, driver: &D, program: Program) -> Result<Pipeline<D>> {
        // A kernel that needs many registers gets fewer threads than the device's limit.
        let (compiled, max_threads) = driver.compile(&program)?;
        if max_threads < program.threads && program.has_fixed_group_size() {
            let (device, threads) = (&self.device, program.threads);
            bail!(
                Unsupported,
                "{device} failed to build {program}: it needs {threads} threads, \
                 but may have {max_threads}"
            );
        }
        let group_threads = program.threads.min(1 << max_threads.max(1).ilog2());
        let max_groups = (MAX_THREADS_PER_LAUNCH / program.threads)
            .min(self.hardware.max_groups / (program.threads / group_threads));
        Ok(Pipeline { compiled, program, group_threads, max_groups })
    }

    /// Compiles a plan's programs, which must pass their known-answer test.
    pub fn prepare(&self, driver: &Arc<D>, plan: &Plan) -> Result<Arc<dyn Kernel>> {
        let product = Product::new(self, driver, plan, LaunchLimit::new(&self.hardware, plan))?;
        let key @ (multiply, reduce) = (plan.program, plan.split.map(|split| split.reduce));
        let sources = || (driver.source(&multiply), reduce.map(|it| driver.source(&it)));
        let test = || known_answers::test_product(self, &driver.for_known_answers(), plan);
        self.verdicts.require((&key, plan.name()), sources, test)?;
        Ok(Arc::new(product))
    }

    /// Implements [`Backend::convert`].
    ///
    /// # Safety
    /// As for that method.
    pub unsafe fn convert(
        &self,
        driver: &Arc<D>,
        conversion: &Conversion,
        [source, target]: [Address<'_>; 2],
    ) -> Result<()> {
        // The decoding table and the known answers must keep their subnormal values.
        let pass = in_default_mode(|| {
            let pass = Pass::convert(self, driver, conversion)?;
            let program = pass.program();
            let test =
                || known_answers::test_conversion(self, &driver.for_known_answers(), conversion);
            let key = (&(program, None), program.method);
            self.verdicts.require(key, || driver.source(&program), test).map(|()| pass)
        })?;
        // SAFETY: the caller's contract.
        unsafe { pass.launch(driver, &unary(source, target), Address::NULL)? };
        driver.flush()
    }

    /// Implements [`Backend::dequantise`].
    ///
    /// # Safety
    /// As for that method.
    pub unsafe fn dequantise(
        &self,
        driver: &Arc<D>,
        job: &Dequantisation,
        [source, target]: [Address<'_>; 2],
    ) -> Result<()> {
        let pass = in_default_mode(|| {
            let pass = Pass::dequantise(self, driver, job, target.alignment())?;
            let program = pass.program();
            // One program serves every encoding, but each has its own branches and test.
            let tested = Program { decoding: Some(Decoding::of(job.source.layout)), ..program };
            let test =
                || known_answers::test_dequantisation(self, &driver.for_known_answers(), job);
            let key = (&(tested, None), program.method);
            self.verdicts.require(key, || driver.source(&program), test).map(|()| pass)
        })?;
        // SAFETY: the caller's contract.
        unsafe { pass.launch(driver, &unary(source, target), Address::NULL)? };
        driver.flush()
    }
}

/// The operands of a pass that reads A and writes C.
fn unary<'a>(a: Address<'a>, c: Address<'a>) -> Operands<'a> {
    Operands::plain(a, Address::NULL, c)
}

/// Prepares the named kernel, or else the best one that compiles and passes its known-answer test.
/// If none does, the error is the best one's.
pub(super) fn prepare_best<C: Catalogue>(
    (backend, problem): (&dyn Backend, &Problem),
    mut ranked: Vec<Ranked<C>>,
    name: Option<&str>,
    prepare: impl Fn(&Ranked<C>) -> Result<Arc<dyn Kernel>>,
) -> Result<Arc<dyn Kernel>> {
    if let Some(name) = name {
        ranked.retain(|candidate| candidate.kernel.to_string() == name);
        return prepare(ranked.first().ok_or_else(|| not_a_candidate(name, backend, problem))?);
    }
    let has_none = || error!(Unsupported, "{} has no kernel for this product", backend.info().name);
    first_usable(ranked.iter().map(prepare)).unwrap_or_else(|| Err(has_none()))
}

/// The first success, or else the first failure. A lack of memory ends the attempts.
fn first_usable<T>(attempts: impl Iterator<Item = Result<T>>) -> Option<Result<T>> {
    let mut first_failure = None;
    for attempt in attempts {
        match attempt {
            Err(cause) if cause.kind() != ErrorKind::OutOfMemory => {
                first_failure.get_or_insert(cause)
            }
            outcome => return Some(outcome),
        };
    }
    first_failure.map(Err)
}
