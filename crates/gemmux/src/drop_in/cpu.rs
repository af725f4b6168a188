//! Where gemmux beats a program's CPU library, and sharing that library's threads.
//!
//! The limits come from `crates/gemmux-bench/programs/shapes.py numpy --take-all`, and `torch`.
//! Those for complex numbers and triangles come from `gemmux-bench cpu --random 60 --peers openblas`.

use std::ffi::c_void;

use super::{Reason, multiply_adds, require};
use crate::backend::registry;
use crate::host::borrowed_pool::BorrowedPool;
use crate::{DType, Workload};

/// The library that would multiply a program's matrices on the CPU.
#[derive(Clone, Copy, Debug)]
pub struct CpuLibrary {
    class: Class,
    pool: Option<BorrowedPool>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Class {
    /// Netlib's plain loops.
    Reference,
    /// OpenBLAS, BLIS, and MKL on other makers' processors.
    Tuned,
    /// MKL on Intel's processors.
    Unbeaten,
    /// A tuned library, with an instruction set on which gemmux was not measured.
    Unmeasured,
}

impl CpuLibrary {
    /// Recognises a library by the names that it exports, or that its dependencies do.
    ///
    /// # Safety
    /// `find` must give the address of the named symbol, or `None`. The library must stay loaded.
    pub unsafe fn recognise(find: impl Fn(&str) -> Option<*const c_void>) -> Self {
        let has = |name| find(name).is_some();
        let cpu = registry::cpu().ok().map(|cpu| cpu.info());
        // SAFETY: the caller's contract.
        let pool = unsafe { BorrowedPool::find(&find) };
        let class = match cpu {
            // Wrappers such as FlexiBLAS have Netlib's C interface too, but also a thread limit.
            _ if has("CBLAS_CallFromC") && pool.is_none() => Class::Reference,
            Some(cpu) if cpu.model.contains("Intel") && has("MKL_Get_Max_Threads") => {
                Class::Unbeaten
            }
            Some(cpu) if cpu.architecture.starts_with("avx") => Class::Tuned,
            _ => Class::Unmeasured,
        };
        Self { class, pool }
    }

    /// Whether it is more than the reference's plain loops. gemmux then never takes a product of
    /// BLAS's types with a vector.
    pub fn is_tuned(&self) -> bool {
        self.class != Class::Reference
    }

    /// Whether gemmux's CPU kernels beat it.
    #[inline]
    pub fn is_slower_on(&self, workload: &Workload) -> Result<(), Reason> {
        let Workload { dtype, batch, sizes: [m, n, k], triangle, .. } = *workload;
        let work = multiply_adds(workload);
        // A BLAS has no such types, so the program's own loops would run.
        if dtype.is_integer() || matches!(dtype, DType::F16 | DType::Bf16) {
            return Ok(());
        }
        require(matches!(dtype.part(), DType::F32 | DType::F64), Reason::NoFaster)?;
        match self.class {
            Class::Reference => require(work >= 1 << 9, Reason::TooSmall),
            Class::Unbeaten => Err(Reason::NoFaster),
            Class::Unmeasured => Err(Reason::UnmeasuredCpu),
            Class::Tuned => {
                // With a vector, both wait for memory.
                require(m.min(n).min(k) >= 2, Reason::NoFaster)?;
                // A triangle of a few elements doesn't repay its masks.
                require(triangle.is_none() || m > 4, Reason::NoFaster)?;
                let is_skinny = m.min(n) <= 32 || k <= 16;
                require(is_skinny || work <= batch << 24, Reason::NoFaster)
            }
        }
    }

    /// Runs `work`, whose products on this thread keep to the library's thread limit, and use its
    /// threads where it has OpenBLAS's or OpenMP's. Those spin long after each of its calls, and
    /// would keep ours from their cores.
    ///
    /// `sizes` are the batch, m, n and k of the products.
    #[inline]
    pub fn on_its_threads<R>(&self, sizes: [usize; 4], work: impl FnOnce() -> R) -> R {
        // OpenBLAS multiplies on the caller alone up to about these sizes.
        let least = if sizes[1].min(sizes[2]) == 1 { 1 << 19 } else { 1 << 20 };
        match &self.pool {
            Some(pool) => {
                pool.lend(sizes.into_iter().fold(1, usize::saturating_mul) >= least, work)
            }
            None => work(),
        }
    }
}
