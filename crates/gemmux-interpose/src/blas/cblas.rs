//! The C routines.

use std::ffi::c_int;

use gemmux::{Complex64, DType, Triangle};

use super::gemm::{Argument, Gemm};
use super::gemv::Gemv;
use super::triangular::{Routine, Triangular};
use super::{Blas, Call, Illegal, Int, Operation, Serve};

#[inline]
fn is_row_major(layout: c_int) -> Result<bool, Illegal> {
    match layout {
        101 => Ok(true),
        102 => Ok(false),
        _ => Err(Illegal::at(1)),
    }
}

/// OpenBLAS accepts 114, `CblasConjNoTrans`.
#[inline]
fn operation(transpose: c_int) -> Option<Operation> {
    (111..=114).contains(&transpose).then_some(Operation {
        is_transposed: matches!(transpose, 112 | 113),
        is_conjugated: transpose >= 113,
    })
}

/// A layout or a transpose as one byte of a key. Every value that doesn't fit is illegal, as is 0.
#[inline]
pub fn mode_byte(mode: c_int) -> u8 {
    mode.try_into().unwrap_or(0)
}

/// Checks a `gemm` with the layout and transposes of its first three arguments.
#[inline]
pub fn check_gemm([layout, transa, transb]: [c_int; 3], gemm: Gemm, is_batched: bool) -> Call {
    let is_row_major = is_row_major(layout)?;
    let a = operation(transa).ok_or(Illegal::at(2))?;
    let gemm = gemm.with_operations([a, operation(transb).ok_or(Illegal::at(3))?]);
    let illegal = |passed: Argument, found: Argument| match is_batched {
        // The reference's handler takes any name with `gemm` in it for `cblas_dgemm`, and would swap
        // the wrong numbers, so it is given the true position.
        true => Illegal::at(passed.position_in_batch()),
        false => Illegal { position: passed.position() + 1, when_transposed: found.position() + 1 },
    };
    if is_row_major {
        gemm.transposed().check().map_err(|found| illegal(found.transposed(), found))
    } else {
        gemm.check().map_err(|found| illegal(found, found))
    }
}

/// Checks a `gemv` with the layout and transpose of its first two arguments.
#[inline]
pub fn check_gemv([layout, trans]: [c_int; 2], gemv: Gemv) -> Call {
    let is_row_major = is_row_major(layout)?;
    let gemv = gemv.with_operation(operation(trans).ok_or(Illegal::at(2))?);
    if is_row_major {
        gemv.transposed().check().map_err(|found| Illegal {
            position: found.transposed() as c_int + 1,
            when_transposed: found as c_int + 1,
        })
    } else {
        gemv.check().map_err(|found| Illegal::at(found as c_int + 1))
    }
}

/// Serves a routine that updates one triangle. `integers` are n, k and the leading dimensions.
///
/// # Safety
/// The arguments must be as the reference BLAS describes them.
pub unsafe fn serve_triangular(
    (blas, serve): (&'static Blas, Serve),
    (routine, dtype): (Routine, DType),
    modes @ [layout, uplo, transa, transb]: [c_int; 4],
    integers: [Int; 5],
    scalars: [Complex64; 2],
    origins: [usize; 3],
) -> Option<()> {
    let [n, k, lda, ldb, ldc] = integers.map(|integer| blas.integer(integer));
    let integers = [n, n, k, lda, ldb, ldc];
    let check = |origins| {
        let triangle = match uplo {
            121 => Some(Triangle::Upper),
            122 => Some(Triangle::Lower),
            _ => None,
        };
        let (is_row_major, operations) = (is_row_major(layout)?, [transa, transb].map(operation));
        let gemm = Gemm::single(dtype, integers, scalars, origins);
        let call = Triangular { routine, is_row_major, triangle, operations, gemm };
        call.check().map_err(|position| Illegal::at(position + 1))
    };
    crate::serve_or_repeat!(blas, serve, modes.map(mode_byte), integers, scalars, origins, check)
}

/// Exports one C routine. It receives alpha and beta as `$scalar`, `$floats` of them in registers.
#[doc(hidden)]
#[macro_export]
macro_rules! cblas_routine {
    (gemm, $name:expr, [$dtype:ident, $scalar:ty, $floats:literal], [$learn:expr, $serve:path]) => {
        export!($name, Lookup::Plain, Blas = $learn, floats: $floats, fn(
            layout: c_int, transa: c_int, transb: c_int, m: Int, n: Int, k: Int,
            alpha: $scalar, a: usize, lda: Int, b: usize, ldb: Int, beta: $scalar, c: usize, ldc: Int,
        ) -> (), |blas| {
            // SAFETY: the program passes arguments as the reference BLAS describes them.
            let (modes, scalars) = ([layout, transa, transb], unsafe { [alpha.value(), beta.value()] });
            let integers = [m, n, k, lda, ldb, ldc].map(|integer| blas.integer(integer));
            serve_or_repeat!(
                blas, $serve, [layout, transa, transb, 0].map(cblas::mode_byte), integers, scalars, [a, b, c],
                move |at| cblas::check_gemm(modes, Gemm::single(DType::$dtype, integers, scalars, at), false)
            )
        });
    };
    (batch, $name:expr, [$dtype:ident, $scalar:ty, $floats:literal], [$learn:expr, $serve:path]) => {
        export!($name, Lookup::Plain, Blas = $learn, floats: $floats, fn(
            layout: c_int, transa: c_int, transb: c_int, m: Int, n: Int, k: Int,
            alpha: $scalar, a: usize, lda: Int, stridea: Int, b: usize, ldb: Int, strideb: Int,
            beta: $scalar, c: usize, ldc: Int, stridec: Int, batch_size: Int,
        ) -> (), |blas| {
            let integers = [m, n, k, lda, ldb, ldc].map(|integer| blas.integer(integer));
            // SAFETY: the program passes each product's arguments as for `gemm`.
            unsafe {
                let mut gemm = Gemm::single(DType::$dtype, integers, [alpha.value(), beta.value()], [a, b, c]);
                gemm.batch_size = blas.integer(batch_size);
                for (operand, stride) in gemm.operands.iter_mut().zip([stridea, strideb, stridec]) {
                    operand.stride = blas.integer(stride);
                }
                $serve(blas, cblas::check_gemm([layout, transa, transb], gemm, true)).result()
            }
        });
    };
    (gemv, $name:expr, [$dtype:ident, $scalar:ty, $floats:literal], [$learn:expr, $serve:path]) => {
        export!($name, Lookup::Plain, Blas = $learn, floats: $floats, fn(
            layout: c_int, trans: c_int, m: Int, n: Int, alpha: $scalar, a: usize, lda: Int,
            x: usize, incx: Int, beta: $scalar, y: usize, incy: Int,
        ) -> (), |blas| {
            // SAFETY: the program passes arguments as the reference BLAS describes them.
            let scalars = unsafe { [alpha.value(), beta.value()] };
            let integers = [m, n, 0, lda, incx, incy].map(|integer| blas.integer(integer));
            serve_or_repeat!(
                blas, $serve, [layout, trans, 0, 0].map(cblas::mode_byte), integers, scalars, [a, x, y],
                move |at| cblas::check_gemv([layout, trans], Gemv::single(DType::$dtype, integers, scalars, at))
            )
        });
    };
    (Gemmt, $name:expr, [$dtype:ident, $scalar:ty, $floats:literal], [$learn:expr, $serve:path]) => {
        export!($name, Lookup::Plain, Blas = $learn, floats: $floats, fn(
            layout: c_int, uplo: c_int, transa: c_int, transb: c_int, n: Int, k: Int,
            alpha: $scalar, a: usize, lda: Int, b: usize, ldb: Int, beta: $scalar, c: usize, ldc: Int,
        ) -> (), |blas| {
            // SAFETY: the program passes arguments as the reference BLAS describes them.
            unsafe {
                cblas::serve_triangular(
                    (blas, $serve), (Routine::Gemmt, DType::$dtype), [layout, uplo, transa, transb],
                    [n, k, lda, ldb, ldc], [alpha.value(), beta.value()], [a, b, c],
                )
            }
        });
    };
    ($rank_k:ident, $name:expr, [$dtype:ident, $scalar:ty, $floats:literal], [$learn:expr, $serve:path]) => {
        export!($name, Lookup::Plain, Blas = $learn, floats: $floats, fn(
            layout: c_int, uplo: c_int, trans: c_int, n: Int, k: Int,
            alpha: $scalar, a: usize, lda: Int, beta: $scalar, c: usize, ldc: Int,
        ) -> (), |blas| {
            // SAFETY: the program passes arguments as the reference BLAS describes them.
            unsafe {
                cblas::serve_triangular(
                    (blas, $serve), (Routine::$rank_k, DType::$dtype), [layout, uplo, trans, 0],
                    [n, k, lda, lda, ldc], [alpha.value(), beta.value()], [a, a, c],
                )
            }
        });
    };
}
