//! Apple's Accelerate, which is the only way to the matrix units of the M1 to M3.

use std::ffi::{c_int, c_uint};

use gemmux_microkernels::{Float, RawMatrix};
use once_cell::race::OnceBox;

use crate::error::{Result, error};
use crate::host::float::without_flags;

/// The library is opened by its path, because linking to `cblas_sgemm` could find our own.
pub(super) const FRAMEWORK: &str = "/System/Library/Frameworks/Accelerate.framework/Accelerate";

const ROW_MAJOR: c_int = 101;
const NO_TRANS: c_int = 111;
const TRANS: c_int = 112;
pub(super) const SINGLE_THREADED: c_uint = 1;

#[rustfmt::skip]
type Gemm<T> = unsafe extern "C" fn(
    order: c_int, trans_a: c_int, trans_b: c_int, m: c_int, n: c_int, k: c_int,
    alpha: T, a: *const T, lda: c_int, b: *const T, ldb: c_int,
    beta: T, c: *mut T, ldc: c_int,
);

/// `BLASGetThreading` and `BLASSetThreading`, whose setting is the calling thread's own.
type Threading = (extern "C" fn() -> c_uint, extern "C" fn(c_uint) -> c_int);

pub(super) struct Blas {
    single: Gemm<f32>,
    double: Gemm<f64>,
    /// macOS has these from version 15 on.
    pub threading: Option<Threading>,
}

/// The library, which is loaded when a product first needs it.
pub struct Accelerate {
    load: fn() -> Result<Blas, String>,
    blas: OnceBox<Result<Blas, String>>,
}

impl Accelerate {
    pub(super) const fn new(load: fn() -> Result<Blas, String>) -> Self {
        Self { load, blas: OnceBox::new() }
    }

    pub fn of_this_system() -> Option<&'static Self> {
        static THIS: Accelerate = Accelerate::new(|| Blas::open(FRAMEWORK));
        cfg!(all(feature = "accelerate", target_os = "macos")).then_some(&THIS)
    }

    pub(super) fn blas(&self) -> Result<&Blas> {
        let blas = self.blas.get_or_init(|| Box::new((self.load)()));
        blas.as_ref().map_err(|cause| error!(DeviceUnavailable, "can't load Accelerate: {cause}"))
    }
}

/// Whether BLAS can read a matrix of this size in place. It ends the process on a bad argument.
pub(super) fn is_pitched(matrix: RawMatrix, (rows, cols): (usize, usize)) -> bool {
    let (stored, rows, cols) = match matrix.has_contiguous_rows() {
        true => (matrix, rows, cols),
        false => (matrix.transposed(), cols, rows),
    };
    let pitch = usize::try_from(stored.row_stride).unwrap_or(0) / stored.dtype.size();
    stored.has_contiguous_rows()
        && pitch >= cols
        && rows.saturating_mul(pitch) <= c_int::MAX as usize
}

/// The transposition and the leading dimension of a matrix that [`is_pitched`].
fn form(matrix: RawMatrix) -> (c_int, c_int) {
    let (transposition, stride) = match matrix.has_contiguous_rows() {
        true => (NO_TRANS, matrix.row_stride),
        false => (TRANS, matrix.col_stride),
    };
    (transposition, (stride / matrix.dtype.size() as isize) as c_int)
}

impl Blas {
    #[cfg(any(all(feature = "accelerate", target_os = "macos"), all(test, target_os = "linux")))]
    pub fn open(path: &str) -> Result<Self, String> {
        // SAFETY: the library is the system's BLAS, whose headers fix these signatures. It is never
        // unloaded, so the functions stay valid.
        let open = || unsafe {
            let library = std::mem::ManuallyDrop::new(libloading::Library::new(path)?);
            let threading = || {
                Some((
                    *library.get("BLASGetThreading").ok()?,
                    *library.get("BLASSetThreading").ok()?,
                ))
            };
            let (single, double) = (*library.get("cblas_sgemm")?, *library.get("cblas_dgemm")?);
            Ok(Self { single, double, threading: threading() })
        };
        open().map_err(|cause: libloading::Error| cause.to_string())
    }

    #[cfg(not(any(
        all(feature = "accelerate", target_os = "macos"),
        all(test, target_os = "linux")
    )))]
    pub fn open(_path: &str) -> Result<Self, String> {
        Err("it needs macOS, and gemmux's `accelerate` feature".into())
    }

    /// Computes `C = alpha * A * B + beta * C`, on this thread alone if the library can be told so.
    /// On the M4 it raises exception flags for no reason, so its flags are dropped.
    ///
    /// # Safety
    /// Each matrix must be valid, have the accumulator type and be [pitched](is_pitched), and C must
    /// have contiguous rows.
    pub unsafe fn multiply(&self, sizes: [usize; 3], [a, b, c]: [RawMatrix; 3], scalars: [f64; 2]) {
        let ([m, n, k], [alpha, beta]) = (sizes.map(|size| size as c_int), scalars);
        let [(trans_a, lda), (trans_b, ldb), (_, ldc)] = [a, b, c].map(form);
        macro_rules! gemm {
            ($function:expr, $type:ty) => {{
                let (alpha, beta) = (alpha as $type, beta as $type);
                let (a, b, c) = (a.origin.cast(), b.origin.cast(), c.origin.cast());
                $function(ROW_MAJOR, trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)
            }};
        }
        let callers = self.threading.map(|(get, set)| (set, get(), set(SINGLE_THREADED)));
        // SAFETY: the caller's contract holds.
        without_flags(|| unsafe {
            if c.dtype == Float::F64 { gemm!(self.double, f64) } else { gemm!(self.single, f32) }
        });
        if let Some((set, threading, _)) = callers {
            set(threading);
        }
    }
}
