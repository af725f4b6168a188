//! The platform's own library, where one is installed: a CBLAS for the CPU, and cuBLAS for CUDA.
//! Metal's libraries are among that device's kernels.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gemmux::{AnyTensor, DType, Device};
use libloading::Library;

use crate::bench::{median_time, random};
use crate::shape::Shape;

const CBLAS: &[&str] = &[
    "/System/Library/Frameworks/Accelerate.framework/Accelerate",
    "libarmpl_lp64_mp.so",
    "libmkl_rt.so.2",
    "mkl_rt.2.dll",
    "libopenblas.so.0",
    "libopenblas.dll",
    "libblas.so.3",
];
const CUBLAS: &[&str] =
    &["libcublas.so.13", "libcublas.so.12", "cublas64_13.dll", "cublas64_12.dll"];
const CUDA_DRIVER: &[&str] = &["libcuda.so.1", "nvcuda.dll"];

type Handle = *mut c_void;

pub struct Peer {
    pub name: &'static str,
    library: &'static Library,
    /// The driver, and the GPU's ordinal.
    cuda: Option<(&'static Library, c_int)>,
}

/// A library is never unloaded, because it may leave threads running.
fn open(names: &[&'static str]) -> Result<(&'static str, &'static Library)> {
    // SAFETY: these are numerical libraries and a driver, whose initialisers ask nothing of us.
    let found = names.iter().find_map(|&name| Some((name, unsafe { Library::new(name) }.ok()?)));
    let (name, library) =
        found.with_context(|| format!("none of {} is installed", names.join(", ")))?;
    Ok((name, Box::leak(Box::new(library))))
}

/// Calls a function of CUDA or cuBLAS, which returns 0 for success.
macro_rules! call {
    ($library:expr, $name:literal, $($argument:expr => $type:ty),*) => {
        ($library.get::<unsafe extern "C" fn($($type),*) -> c_int>($name).context($name))
            .and_then(|function| {
                let status = function($($argument),*);
                ensure!(status == 0, "{} failed with status {status}", $name);
                Ok(())
            })
    };
}

impl Peer {
    pub fn of(device: &Device) -> Result<Self> {
        let (names, cuda) = match device.name().split_once(':') {
            None if device.name() == "cpu" => (CBLAS, None),
            Some(("cuda", ordinal)) => (CUBLAS, Some((open(CUDA_DRIVER)?.1, ordinal.parse()?))),
            Some(("metal", _)) => bail!("the kernels mps and mps_graph"),
            _ => bail!("none"),
        };
        open(names).map(|(name, library)| Self { name, library, cuda })
    }

    /// The time of `A * B'`, unless the library lacks the type.
    pub fn time(&self, dtype: DType, shape: Shape, budget: Duration) -> Option<Result<Duration>> {
        let Shape { m, n, k, .. } = shape;
        let time = || {
            let [a, b, c] = [[1, m, k], [1, n, k], [1, m, n]].map(|shape| random(dtype, shape));
            let (operands, sizes) = ([a?, b?, c?], [m, n, k].map(|size| size as c_int));
            match self.cuda {
                Some(gpu) => self.time_cublas(gpu, &operands, sizes, budget),
                None if dtype == DType::F32 => {
                    self.time_cblas::<f32>("cblas_sgemm", operands, sizes, budget)
                }
                None => self.time_cblas::<f64>("cblas_dgemm", operands, sizes, budget),
            }
        };
        (self.cuda.is_some() || [DType::F32, DType::F64].contains(&dtype)).then(time)
    }

    fn time_cblas<T: From<u8>>(
        &self,
        name: &str,
        [a, b, mut c]: [AnyTensor; 3],
        [m, n, k]: [c_int; 3],
        budget: Duration,
    ) -> Result<Duration> {
        #[rustfmt::skip]
        type Gemm<T> = unsafe extern "C" fn(
            c_int, c_int, c_int, c_int, c_int, c_int,
            T, *const u8, c_int, *const u8, c_int, T, *mut u8, c_int,
        );
        const ROW_MAJOR: c_int = 101;
        const NO_TRANS: c_int = 111;
        const TRANS: c_int = 112;
        let (a, b, c) =
            (a.as_bytes()?.as_ptr(), b.as_bytes()?.as_ptr(), c.as_bytes_mut()?.as_mut_ptr());
        // SAFETY: CBLAS fixes the signature, and the operands are dense arrays of these sizes.
        unsafe {
            let gemm = self.library.get::<Gemm<T>>(name)?;
            let run = || {
                gemm(ROW_MAJOR, NO_TRANS, TRANS, m, n, k, 1.into(), a, k, b, k, 0.into(), c, n);
                Ok(())
            };
            median_time(budget, run, || Ok(()))
        }
    }

    /// cuBLAS is column-major, so it computes `C' = B * A'`.
    fn time_cublas(
        &self,
        (driver, ordinal): (&Library, c_int),
        operands: &[AnyTensor; 3],
        [m, n, k]: [c_int; 3],
        budget: Duration,
    ) -> Result<Duration> {
        // These are the values of `cudaDataType` and `cublasComputeType_t`.
        let (data, compute) = match operands[0].dtype() {
            DType::F32 => (0, 68),
            DType::F64 => (1, 70),
            DType::F16 => (2, 68),
            _ => (14, 68),
        };
        let [one, zero]: [*const c_void; 2] = match operands[0].dtype() {
            DType::F64 => [&1.0_f64, &0.0].map(|it| std::ptr::from_ref(it).cast()),
            _ => [&1.0_f32, &0.0].map(|it| std::ptr::from_ref(it).cast()),
        };
        let (mut gpu, mut context, mut handle, mut addresses) = (0, null_mut(), null_mut(), [0; 3]);
        // SAFETY: the types are those of cuda.h and cublas_api.h, and each buffer holds its operand.
        unsafe {
            call!(driver, "cuDeviceGet", &raw mut gpu => *mut c_int, ordinal => c_int)?;
            call!(driver, "cuDevicePrimaryCtxRetain", &raw mut context => *mut Handle, gpu => c_int)?;
            call!(driver, "cuCtxPushCurrent_v2", context => Handle)?;
            let mut time = || {
                for (address, operand) in addresses.iter_mut().zip(operands) {
                    let bytes = operand.as_bytes()?;
                    call!(driver, "cuMemAlloc_v2", address => *mut u64, bytes.len() => usize)?;
                    call!(driver, "cuMemcpyHtoD_v2", *address => u64, bytes.as_ptr() => *const u8, bytes.len() => usize)?;
                }
                call!(self.library, "cublasCreate_v2", &raw mut handle => *mut Handle)?;
                #[rustfmt::skip]
                type GemmEx = unsafe extern "C" fn(
                    Handle, c_int, c_int, c_int, c_int, c_int,
                    *const c_void, u64, c_int, c_int, u64, c_int, c_int,
                    *const c_void, u64, c_int, c_int, c_int, c_int,
                ) -> c_int;
                let (gemm, [a, b, c]) = (self.library.get::<GemmEx>("cublasGemmEx")?, addresses);
                let run = || {
                    #[rustfmt::skip]
                    let status = gemm(
                        handle, 1, 0, n, m, k, one, b, data, k, a, data, k, zero, c, data, n, compute, -1,
                    );
                    ensure!(status == 0, "cublasGemmEx failed with status {status}");
                    Ok(())
                };
                median_time(budget, run, || call!(driver, "cuCtxSynchronize",))
            };
            let time = time();
            // Whatever was never made is null, and freeing it only fails.
            _ = call!(self.library, "cublasDestroy_v2", handle => Handle);
            addresses.into_iter().for_each(|it| _ = call!(driver, "cuMemFree_v2", it => u64));
            _ = call!(driver, "cuCtxPopCurrent_v2", &raw mut context => *mut Handle);
            time
        }
    }
}
