//! Apple's Accelerate as one more kernel of the `cpu` device.

#[cfg(test)]
mod tests;

use std::ffi::c_int;
use std::sync::Arc;

use once_cell::race::OnceBox;

use super::pitched::Pitched;
use super::{
    AccuracyExceptions, Address, Backend, Candidate, DeviceInfo, DeviceUsage, Kernel, Memory,
    Operands, PackedMatrix, Ranking, SumOrder, not_a_candidate,
};
use crate::error::{Error, Result, bail, error};
use crate::format::{Conversion, Dequantisation, Float};
use crate::problem::{Matrix, Precision, Problem, Role};

const NAME: &str = "accelerate";

/// Apple doesn't document the order of summation, so the library shares it with no other kernel.
const SUMS: &str = "Accelerate's own order";

/// The library is opened by its path, because linking to `cblas_sgemm` could find our own.
const FRAMEWORK: &str = "/System/Library/Frameworks/Accelerate.framework/Accelerate";

const ROW_MAJOR: c_int = 101;
const NO_TRANS: c_int = 111;
const TRANS: c_int = 112;

#[rustfmt::skip]
type Gemm<T> = unsafe extern "C" fn(
    order: c_int, trans_a: c_int, trans_b: c_int, m: c_int, n: c_int, k: c_int,
    alpha: T, a: *const T, lda: c_int, b: *const T, ldb: c_int,
    beta: T, c: *mut T, ldc: c_int,
);

struct Blas {
    single: Gemm<f32>,
    double: Gemm<f64>,
    _library: libloading::Library,
}

impl Blas {
    fn open(path: &str) -> Result<Arc<Self>, libloading::Error> {
        // SAFETY: the library is the system's BLAS, and CBLAS fixes these signatures.
        unsafe {
            let library = libloading::Library::new(path)?;
            let (single, double) = (*library.get("cblas_sgemm")?, *library.get("cblas_dgemm")?);
            Ok(Arc::new(Self { single, double, _library: library }))
        }
    }
}

/// The CBLAS arguments for one product of a batch. They are checked here, because BLAS ends the
/// process on a bad one.
#[derive(Clone, Copy)]
struct Call {
    /// Whether this is for the problem's transpose, because C is column-major.
    is_swapped: bool,
    transposes: [c_int; 2],
    sizes: [c_int; 3],
    pitches: [c_int; 3],
}

impl Call {
    fn of(problem: &Problem) -> Option<Self> {
        if problem.b_is_packed || problem.is_quantised() || !problem.is_real_and_whole() {
            return None;
        }
        let is_swapped = Pitched::of(problem.c)?.is_transposed;
        let problem = if is_swapped { &problem.transposed() } else { problem };
        let matrices = [Pitched::of(problem.a)?, Pitched::of(problem.b)?, Pitched::of(problem.c)?];
        let is_legal = matches!(problem.input, Float::F32 | Float::F64)
            && problem.is_native(Role::A)
            && problem.is_native(Role::B)
            && problem.epilogue.bias.is_none()
            && problem.epilogue.activation.is_none()
            && problem.precision != Precision::Strict
            && problem.k() > 0
            && matrices.iter().all(|each| each.rows * each.pitch <= c_int::MAX as usize);
        let transpose = |each: Pitched| if each.is_transposed { TRANS } else { NO_TRANS };
        is_legal.then(|| Self {
            is_swapped,
            transposes: [transpose(matrices[0]), transpose(matrices[1])],
            sizes: [problem.m(), problem.n(), problem.k()].map(|size| size as c_int),
            pitches: matrices.map(|each| each.pitch as c_int),
        })
    }

    /// # Safety
    /// As for [`Kernel::run`], with `T` the problem's type.
    unsafe fn make<T>(
        self,
        gemm: Gemm<T>,
        operands: &Operands<'_>,
        scalar: fn(f64) -> T,
    ) -> Result<()> {
        let Operands { a, b, c, alpha, beta, .. } =
            if self.is_swapped { operands.transposed() } else { *operands };
        let (Address::Host(a), Address::Host(b), Address::Host(c)) = (a, b, c) else {
            bail!(DeviceMismatch, "an operand is not in host memory: download it first");
        };
        let Self {
            transposes: [trans_a, trans_b], sizes: [m, n, k], pitches: [lda, ldb, ldc], ..
        } = self;
        let (a, b, c, alpha, beta) = (a.cast(), b.cast(), c.cast(), scalar(alpha), scalar(beta));
        // SAFETY: the arguments describe the problem's matrices, which the caller guarantees.
        unsafe { gemm(ROW_MAJOR, trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc) };
        Ok(())
    }
}

struct BlasKernel {
    blas: Arc<Blas>,
    call: Call,
    problem: Problem,
}

impl Kernel for BlasKernel {
    fn name(&self) -> String {
        NAME.into()
    }

    unsafe fn run(&self, operands: &Operands<'_>) -> Result<()> {
        let Self { blas, call, problem } = self;
        (0..problem.batch.len()).try_for_each(|index| {
            let operands = &operands.at(problem.batch.offsets(index), problem);
            // SAFETY: the caller's contract holds.
            unsafe {
                match problem.input {
                    Float::F64 => call.make(blas.double, operands, |scalar| scalar),
                    Float::F32 => call.make(blas.single, operands, |scalar| scalar as f32),
                    Float::F16 | Float::Bf16 => unreachable!("BLAS has no 16-bit types"),
                }
            }
        })
    }
}

/// The CPU's back end, with the library as one more candidate.
struct Accelerated {
    cpu: Arc<dyn Backend>,
    path: &'static str,
    blas: OnceBox<Result<Arc<Blas>>>,
}

#[cfg(target_os = "macos")]
pub(super) fn around(cpu: Arc<dyn Backend>) -> Arc<dyn Backend> {
    Arc::new(Accelerated { cpu, path: FRAMEWORK, blas: OnceBox::new() })
}

impl Accelerated {
    fn blas(&self) -> Result<Arc<Blas>> {
        let failure = |cause| error!(DeviceUnavailable, "can't load {}: {cause}", self.path);
        let blas = self.blas.get_or_init(|| Box::new(Blas::open(self.path).map_err(failure)));
        blas.as_ref().map(Arc::clone).map_err(Error::clone)
    }
}

impl Ranking for Accelerated {
    fn kernel_names(&self) -> Vec<String> {
        self.cpu.ranking().kernel_names().into_iter().chain([NAME.into()]).collect()
    }

    fn constants(&self) -> Vec<(&'static str, f64)> {
        self.cpu.ranking().constants()
    }

    fn candidates(&self, problem: &Problem, constants: Option<&[f64]>) -> Vec<Candidate> {
        let mut candidates = self.cpu.ranking().candidates(problem, constants);
        // No model predicts the library, so it is ranked second until tuning chooses it.
        if let Some(best) = candidates.first().filter(|_| Call::of(problem).is_some()) {
            let (seconds, sum_order) = (1.1 * best.seconds, SumOrder::sequential(SUMS));
            candidates.insert(1, Candidate { name: NAME.into(), seconds, sum_order, ..*best });
        }
        candidates
    }
}

#[warn(clippy::missing_trait_methods, reason = "a default would hide the CPU's own method")]
impl Backend for Accelerated {
    fn info(&self) -> &DeviceInfo {
        self.cpu.info()
    }

    fn usage(&self) -> DeviceUsage {
        self.cpu.usage()
    }

    fn pci_address(&self) -> Option<[u32; 3]> {
        self.cpu.pci_address()
    }

    fn is_started(&self) -> bool {
        self.cpu.is_started()
    }

    fn accuracy_exceptions(&self) -> AccuracyExceptions {
        self.cpu.accuracy_exceptions()
    }

    fn ranking(&self) -> &dyn Ranking {
        self
    }

    fn reads(&self, problem: &Problem, role: Role) -> bool {
        self.cpu.reads(problem, role)
    }

    fn abilities(&self) -> super::Abilities {
        self.cpu.abilities()
    }

    unsafe fn combine(
        &self,
        job: &crate::format::Combination,
        from: Address<'_>,
        to: Address<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's contract holds.
        unsafe { self.cpu.combine(job, from, to) }
    }

    unsafe fn convert(&self, job: &Conversion, from: Address<'_>, to: Address<'_>) -> Result<()> {
        // SAFETY: the caller's contract holds.
        unsafe { self.cpu.convert(job, from, to) }
    }

    unsafe fn dequantise(
        &self,
        job: &Dequantisation,
        from: Address<'_>,
        to: Address<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's contract holds.
        unsafe { self.cpu.dequantise(job, from, to) }
    }

    fn prepare(&self, problem: &Problem, kernel: Option<&str>) -> Result<Arc<dyn Kernel>> {
        if kernel != Some(NAME) {
            return self.cpu.prepare(problem, kernel);
        }
        let call = Call::of(problem).ok_or_else(|| not_a_candidate(NAME, self, problem))?;
        Ok(Arc::new(BlasKernel { blas: self.blas()?, call, problem: problem.clone() }))
    }

    unsafe fn multiply(&self, problem: &Problem, operands: &Operands<'_>) -> Result<()> {
        // SAFETY: the caller's contract holds.
        unsafe { self.cpu.multiply(problem, operands) }
    }

    unsafe fn pack(
        &self,
        origin: Address<'_>,
        matrix: Matrix,
        dtype: Float,
    ) -> Result<Option<Box<dyn PackedMatrix>>> {
        // SAFETY: the caller's contract holds.
        unsafe { self.cpu.pack(origin, matrix, dtype) }
    }

    fn gains_by_fewer_bits(&self, bytes: usize) -> bool {
        self.cpu.gains_by_fewer_bits(bytes)
    }

    fn memory(&self) -> Option<&dyn Memory> {
        self.cpu.memory()
    }

    fn wait(&self) -> Result<()> {
        self.cpu.wait()
    }
}
