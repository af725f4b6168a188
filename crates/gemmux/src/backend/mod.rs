//! The contract that every kind of processor fulfils, and one folder for each.
//!
//! Back ends never import each other. A new one is a folder here and a line in [`registry`].

#[cfg(all(feature = "coreml", any(target_os = "macos", all(test, target_os = "linux"))))]
mod coreml;
mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod duplicates;
pub(crate) mod fixture;
#[cfg(any(
    feature = "cuda",
    feature = "opencl",
    feature = "vulkan",
    all(feature = "metal", any(target_os = "macos", all(test, target_os = "linux")))
))]
mod gpu;
mod info;
#[cfg(any(
    feature = "cuda",
    feature = "opencl",
    feature = "vulkan",
    all(feature = "metal", any(target_os = "macos", all(test, target_os = "linux")))
))]
mod known_answer;
mod memory;
#[cfg(all(feature = "metal", any(target_os = "macos", all(test, target_os = "linux"))))]
pub(crate) mod metal;
#[cfg(test)]
pub(crate) mod mock;
#[cfg(feature = "opencl")]
mod opencl;
mod operands;
#[cfg(any(feature = "coreml", feature = "metal"))]
#[cfg(any(target_os = "macos", all(test, target_os = "linux")))]
mod pitched;
pub(crate) mod ranking;
pub(crate) mod registry;
#[cfg(any(
    feature = "opencl",
    feature = "vulkan",
    all(feature = "metal", any(target_os = "macos", all(test, target_os = "linux")))
))]
mod shader;
#[cfg(feature = "vulkan")]
mod vulkan;

use std::any::Any;
use std::sync::Arc;

pub use info::{AbsentBackend, DeviceInfo, DeviceKind, DeviceUsage};
pub(crate) use memory::{Buffer, Link, Memory, STAGING_BYTES, StagingBuffer};
pub(crate) use operands::{Address, GroupedOperands, Operands};
pub(crate) use ranking::{Candidate, Ranking, SumOrder};

use crate::error::{Error, Result, error};
use crate::format::{Combination, Conversion, Dequantisation, Float};
use crate::host::interrupt::Watch;
use crate::problem::{Grouped, Matrix, Problem, Role};

/// A back end's devices, of which there is at least one, or the reason that it has none.
type Discovery = Result<Vec<Arc<dyn Backend>>, String>;

/// One device with one queue. Work on it runs in the order of the calls, from whichever thread.
///
/// Problems that reach it are not empty, their input type is among [`DeviceInfo::dtypes`], and it
/// [`reads`](Self::reads) each of their operands. Callers go through [`crate::rewrite`] for that.
pub(crate) trait Backend: Any + Send + Sync {
    /// Describes the device without starting it.
    fn info(&self) -> &DeviceInfo;

    /// How busy the device is now, as far as its driver says.
    fn usage(&self) -> DeviceUsage;

    /// The PCI domain, bus and device, which tell when two back ends drive one GPU.
    fn pci_address(&self) -> Option<[u32; 3]> {
        None
    }

    /// Whether the device has its context already, so that a product pays no start-up.
    fn is_started(&self) -> bool {
        true
    }

    /// The device's exceptions to the promise of accuracy, if it has any.
    fn accuracy_exceptions(&self) -> AccuracyExceptions {
        AccuracyExceptions::default()
    }

    /// Its kernels and their cost model.
    fn ranking(&self) -> &dyn Ranking;

    /// Whether its kernels read this operand as it is stored. If not, the operand is decoded first.
    fn reads(&self, problem: &Problem, role: Role) -> bool {
        problem.is_native(role)
    }

    /// What its kernels do themselves, so that no rewrite has to.
    fn abilities(&self) -> Abilities {
        Abilities::default()
    }

    /// Queues a combination. The default serves only a device that works in host memory.
    ///
    /// # Safety
    /// As for [`convert`](Self::convert).
    unsafe fn combine(
        &self,
        job: &Combination,
        source: Address<'_>,
        target: Address<'_>,
    ) -> Result<()> {
        let [source, target] = on_host(self.info(), [source, target])?;
        // SAFETY: the caller's contract.
        unsafe { job.run_on_host(0..job.groups(), [source, target]) };
        Ok(())
    }

    /// Queues a conversion. The default serves only a device that works in host memory.
    ///
    /// # Safety
    /// Both addresses must be in this device's memory. Every element of the source must be valid,
    /// and nothing may access the target except through the same queue.
    unsafe fn convert(
        &self,
        conversion: &Conversion,
        source: Address<'_>,
        target: Address<'_>,
    ) -> Result<()> {
        let [source, target] = on_host(self.info(), [source, target])?;
        // SAFETY: the caller's contract.
        unsafe { conversion.run_on_host(source, target) };
        Ok(())
    }

    /// Queues the decoding of a rectangle of quantised weights. The default serves only a device
    /// that works in host memory.
    ///
    /// # Safety
    /// As for [`convert`](Self::convert). The source is the address of the whole operand.
    unsafe fn dequantise(
        &self,
        job: &Dequantisation,
        source: Address<'_>,
        target: Address<'_>,
    ) -> Result<()> {
        let [source, target] = on_host(self.info(), [source, target])?;
        // SAFETY: the caller's contract.
        unsafe { job.run_on_host(source, target) }
    }

    /// Compiles the named candidate, or else the first.
    fn prepare(&self, problem: &Problem, kernel: Option<&str>) -> Result<Arc<dyn Kernel>>;

    /// Runs the first candidate once.
    ///
    /// # Safety
    /// As for [`Kernel::run`].
    unsafe fn multiply(&self, problem: &Problem, operands: &Operands<'_>) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.prepare(problem, None)?.run(operands) }
    }

    /// Its own kernels that can run a grouped or gated product as it is stored, the best first.
    fn grouped_candidates(&self, _grouped: &Grouped) -> Vec<Candidate> {
        Vec::new()
    }

    /// Compiles the named one of those, or else the first. It is `None` if there are none, and the
    /// product must then be rewritten.
    fn prepare_grouped(
        &self,
        _grouped: &Grouped,
        _kernel: Option<&str>,
    ) -> Result<Option<Arc<dyn GroupedKernel>>> {
        Ok(None)
    }

    /// Calls `work` once with each number below `threads`, side by side if the device is the CPU.
    fn on_threads(&self, threads: usize, _watch: Watch<'_>, work: &(dyn Fn(usize) + Sync)) {
        (0..threads).for_each(work);
    }

    /// Copies a matrix into the order in which this device's kernels read a B fastest. With `None`,
    /// a row-major copy serves. See [`Problem::b_is_packed`].
    ///
    /// # Safety
    /// The matrix must be in host memory and not empty, and every element must be valid.
    unsafe fn pack(
        &self,
        _origin: Address<'_>,
        _matrix: Matrix,
        _dtype: Float,
    ) -> Result<Option<Box<dyn PackedMatrix>>> {
        Ok(None)
    }

    /// Whether a `bf16` matrix of this many bytes is multiplied faster if it is packed in 12 bits.
    /// Only the CPU may say so, because such weights stay in host memory.
    fn gains_by_fewer_bits(&self, _bytes: usize) -> bool {
        false
    }

    /// The device's own memory. Without any, it works on host addresses and finishes in the call.
    fn memory(&self) -> Option<&dyn Memory>;

    /// Returns when all queued work is done, with the first failure in it.
    fn wait(&self) -> Result<()>;
}

/// The pointers for a pass that the device leaves to the host.
fn on_host(device: &DeviceInfo, addresses: [Address<'_>; 2]) -> Result<[*mut u8; 2]> {
    match addresses {
        [Address::Host(source), Address::Host(target)] => Ok([source, target]),
        _ => Err(error!(Unsupported, "{} can't convert arrays in its own memory", device.name)),
    }
}

impl dyn Backend {
    /// The name of every kernel that this device can run on some problem.
    pub fn kernels(&self) -> Vec<String> {
        self.ranking().kernel_names()
    }

    /// The kernels that can run `problem`, the best first. It is a pure function.
    pub fn candidates(&self, problem: &Problem) -> Vec<Candidate> {
        self.ranking().candidates(problem, None)
    }
}

/// The parts of complex and triangular products that a device's own kernels take over.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Abilities {
    /// It runs problems of [`Domain::Interleaved`](crate::problem::Domain::Interleaved).
    pub expands_complex: bool,
    /// It runs problems of [`Domain::Outer`](crate::problem::Domain::Outer), unless they are strict.
    pub combines_parts: bool,
    /// It runs problems that must leave [the rest](crate::problem::Rest::Kept) of C untouched.
    pub keeps_triangles: bool,
    /// Its own choice of kernel sums every element in one order, so a real matrix times its
    /// transpose is exactly symmetric without a mirror.
    pub sums_symmetrically: bool,
}

/// The documented exceptions to the promise of accuracy. The conformance suite leaves out the
/// cases that depend on what a device lacks.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AccuracyExceptions {
    /// It may take `f32` and `bf16` values below 2^-126 for 0, in inputs and in results.
    pub flushes_subnormals: bool,
    /// It may sum in `f16`, and so requires [`Precision::Fast`](crate::Precision::Fast).
    pub sums_in_f16: bool,
}

/// A candidate made ready for one problem.
pub(crate) trait Kernel: Send + Sync {
    fn name(&self) -> String;

    /// What preparing it brought to light, for a plan's description.
    fn remark(&self) -> Option<String> {
        None
    }

    /// Queues the product, or refuses it with C untouched.
    ///
    /// # Safety
    /// The addresses must be in this device's memory and as aligned as the problem says, and every
    /// element that the problem reaches from them must be valid. Nothing else may access C, or
    /// write the others, except through the same queue.
    unsafe fn run(&self, operands: &Operands<'_>) -> Result<()>;
}

/// As [`Kernel`], for a [`Grouped`] product.
pub(crate) trait GroupedKernel: Send + Sync {
    fn name(&self) -> String;

    /// Queues the product. Offsets that decrease or pass their limit, and rows beyond theirs, never
    /// cause an access outside the operands. They are an `InvalidArgument` of this call, or else of
    /// the device's next wait or next grouped product, whichever comes first.
    ///
    /// # Safety
    /// As for [`Kernel::run`], except that the indices may have any values.
    unsafe fn run(&self, operands: &GroupedOperands<'_>) -> Result<()>;
}

/// A matrix that a device has rearranged, in its own memory.
pub(crate) trait PackedMatrix: Send + Sync {
    /// What its kernels get as the address of B.
    fn origin(&self) -> Address<'_>;
}

/// The refusal of a kernel name that is not among a problem's candidates.
pub(crate) fn not_a_candidate(name: &str, backend: &dyn Backend, problem: &Problem) -> Error {
    let names: Vec<_> = backend.candidates(problem).into_iter().map(|each| each.name).collect();
    error!(
        Unsupported,
        "{} has no kernel {name:?} for this product: use one of {}",
        backend.info().name,
        names.join(", ")
    )
}
