//! The Fortran routines. The lengths that Fortran passes after its strings are not needed.

use std::ffi::{c_int, c_void};

use gemmux::{Complex64, DType, Triangle};

use super::gemm::Gemm;
use super::gemv::Gemv;
use super::triangular::{Routine, Triangular};
use super::{Blas, Call, Illegal, Operation, Serve};

/// A pointer to an integer, which has 32 or 64 bits as in the displaced library.
pub type Integer = *const c_void;

#[inline]
fn operation(letter: u8, position: c_int) -> Result<Operation, Illegal> {
    Operation::from_letter(letter).ok_or(Illegal::at(position))
}

/// Checks a `gemm` with the letters of its first two arguments.
#[inline]
pub fn check_gemm([transa, transb]: [u8; 2], gemm: Gemm) -> Call {
    let gemm = gemm.with_operations([operation(transa, 1)?, operation(transb, 2)?]);
    gemm.check().map_err(|illegal| Illegal::at(illegal.position()))
}

/// Checks a `gemv` with the letter of its first argument.
#[inline]
pub fn check_gemv(trans: u8, gemv: Gemv) -> Call {
    let gemv = gemv.with_operation(operation(trans, 1)?);
    gemv.check().map_err(|illegal| Illegal::at(illegal as c_int))
}

/// Serves a routine that updates one triangle. `integers` are n, k and the leading dimensions.
///
/// # Safety
/// The arguments must be as the reference BLAS describes them.
pub unsafe fn serve_triangular(
    (blas, serve): (&'static Blas, Serve),
    (routine, dtype): (Routine, DType),
    [uplo, transa, transb]: [u8; 3],
    integers: [Integer; 5],
    scalars: [Complex64; 2],
    origins: [usize; 3],
) -> Option<()> {
    // SAFETY: the caller's contract.
    let [n, k, lda, ldb, ldc] = integers.map(|integer| unsafe { blas.read(integer, 0) });
    let integers = [n, n, k, lda, ldb, ldc];
    let check = |origins| {
        let triangle = match uplo.to_ascii_uppercase() {
            b'U' => Some(Triangle::Upper),
            b'L' => Some(Triangle::Lower),
            _ => None,
        };
        let operations = [transa, transb].map(Operation::from_letter);
        let gemm = Gemm::single(dtype, integers, scalars, origins);
        let call = Triangular { routine, is_row_major: false, triangle, operations, gemm };
        call.check().map_err(Illegal::at)
    };
    let modes = [uplo, transa, transb, 0];
    crate::serve_or_repeat!(blas, serve, modes, integers, scalars, origins, check)
}

/// Exports one Fortran routine, whose alpha and beta point to a `$scalar`.
#[doc(hidden)]
#[macro_export]
macro_rules! fortran_routine {
    (gemm, $name:expr, [$dtype:ident, $scalar:ty], [$learn:expr, $serve:path]) => {
        export!($name, Lookup::Plain, Blas = $learn, floats: 0, fn(
            transa: *const u8, transb: *const u8, m: Integer, n: Integer, k: Integer,
            alpha: *const $scalar, a: usize, lda: Integer, b: usize, ldb: Integer,
            beta: *const $scalar, c: usize, ldc: Integer,
        ) -> (), |blas| {
            // SAFETY: the program passes arguments as the reference BLAS describes them.
            let ([ta, tb], integers, scalars) = unsafe {
                let integers = [m, n, k, lda, ldb, ldc].map(|integer| blas.read(integer, 0));
                ([*transa, *transb], integers, [alpha.value(), beta.value()])
            };
            serve_or_repeat!(
                blas, $serve, [ta, tb, 0, 0], integers, scalars, [a, b, c],
                move |at| fortran::check_gemm([ta, tb], Gemm::single(DType::$dtype, integers, scalars, at))
            )
        });
    };
    (gemv, $name:expr, [$dtype:ident, $scalar:ty], [$learn:expr, $serve:path]) => {
        export!($name, Lookup::Plain, Blas = $learn, floats: 0, fn(
            trans: *const u8, m: Integer, n: Integer, alpha: *const $scalar, a: usize, lda: Integer,
            x: usize, incx: Integer, beta: *const $scalar, y: usize, incy: Integer,
        ) -> (), |blas| {
            // SAFETY: the program passes arguments as the reference BLAS describes them.
            let (letter, integers, scalars) = unsafe {
                let integers = [m, n, n, lda, incx, incy].map(|integer| blas.read(integer, 0));
                (*trans, integers, [alpha.value(), beta.value()])
            };
            serve_or_repeat!(
                blas, $serve, [letter, 0, 0, 0], integers, scalars, [a, x, y],
                move |at| fortran::check_gemv(letter, Gemv::single(DType::$dtype, integers, scalars, at))
            )
        });
    };
    (Gemmt, $name:expr, [$dtype:ident, $scalar:ty], [$learn:expr, $serve:path]) => {
        export!($name, Lookup::Plain, Blas = $learn, floats: 0, fn(
            uplo: *const u8, transa: *const u8, transb: *const u8, n: Integer, k: Integer,
            alpha: *const $scalar, a: usize, lda: Integer, b: usize, ldb: Integer,
            beta: *const $scalar, c: usize, ldc: Integer,
        ) -> (), |blas| {
            // SAFETY: the program passes arguments as the reference BLAS describes them.
            unsafe {
                fortran::serve_triangular(
                    (blas, $serve), (Routine::Gemmt, DType::$dtype), [*uplo, *transa, *transb],
                    [n, k, lda, ldb, ldc], [alpha.value(), beta.value()], [a, b, c],
                )
            }
        });
    };
    ($rank_k:ident, $name:expr, [$dtype:ident, $scalar:ty], [$learn:expr, $serve:path]) => {
        export!($name, Lookup::Plain, Blas = $learn, floats: 0, fn(
            uplo: *const u8, trans: *const u8, n: Integer, k: Integer, alpha: *const $scalar,
            a: usize, lda: Integer, beta: *const $scalar, c: usize, ldc: Integer,
        ) -> (), |blas| {
            // SAFETY: the program passes arguments as the reference BLAS describes them.
            unsafe {
                fortran::serve_triangular(
                    (blas, $serve), (Routine::$rank_k, DType::$dtype), [*uplo, *trans, 0],
                    [n, k, lda, lda, ldc], [alpha.value(), beta.value()], [a, a, c],
                )
            }
        });
    };
}
