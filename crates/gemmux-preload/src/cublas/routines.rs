//! The products of `cublas_api.h`, with their `Ex`, strided-batched and `_64` forms.

use std::ffi::c_int;

use gemmux_interpose::blas::triangular::Routine;
use gemmux_interpose::{Lookup, export};

use super::arguments::{Arguments, Pointer, Shape};
use super::handle::{Handle, HandleGetters};
use super::types::{C_32F, C_64F, R_16BF, R_16F, R_32F, R_64F};
use super::types::{COMPUTE_16F, COMPUTE_32F, COMPUTE_64F};
use super::{Peer, Status};

const DEFAULT_ALGORITHM: c_int = -1;

/// Exports a routine, and its twin with 64-bit integers. `Int` is the one or the other.
macro_rules! routine {
    ($name:expr, fn $arguments:tt => $read:expr) => {
        routine!(@one $name, c_int, fn $arguments => $read);
        routine!(@one concat!($name, "_64"), i64, fn $arguments => $read);
    };
    (@one $name:expr, $int:ty, fn($($argument:ident: $type:ty),* $(,)?) => $read:expr) => {
        #[allow(clippy::useless_conversion, reason = "`Int` varies")]
        const _: () = {
            type Int = $int;
            export!($name, Lookup::Versioned, Peer<HandleGetters> = Peer::learn, floats: 0, fn(
                $($argument: $type),*
            ) -> Status, |peer| {
                let arguments = $read;
                // SAFETY: the program passes arguments as cuBLAS's documentation describes them.
                unsafe { arguments.serve(peer) }
            });
        };
    };
}

macro_rules! gemm {
    ($name:literal, $batched:literal, $data_type:expr, $compute_type:expr) => {
        routine!($name, fn(
            handle: Handle, transa: c_int, transb: c_int, m: Int, n: Int, k: Int, alpha: Pointer,
            a: Pointer, lda: Int, b: Pointer, ldb: Int, beta: Pointer, c: Pointer, ldc: Int,
        ) => Arguments {
            handle,
            shape: Shape::Gemm([transa, transb], [m.into(), n.into(), k.into()]),
            scalars: [alpha, beta],
            operands: [(a, lda.into(), 0), (b, ldb.into(), 0), (c, ldc.into(), 0)],
            batch_size: 1,
            data_types: [$data_type; 3],
            compute_type: $compute_type,
            algorithm: DEFAULT_ALGORITHM,
        });

        routine!($batched, fn(
            handle: Handle, transa: c_int, transb: c_int, m: Int, n: Int, k: Int, alpha: Pointer,
            a: Pointer, lda: Int, stride_a: i64, b: Pointer, ldb: Int, stride_b: i64,
            beta: Pointer, c: Pointer, ldc: Int, stride_c: i64, batch_count: Int,
        ) => Arguments {
            handle,
            shape: Shape::Gemm([transa, transb], [m.into(), n.into(), k.into()]),
            scalars: [alpha, beta],
            operands: [(a, lda.into(), stride_a), (b, ldb.into(), stride_b), (c, ldc.into(), stride_c)],
            batch_size: batch_count.into(),
            data_types: [$data_type; 3],
            compute_type: $compute_type,
            algorithm: DEFAULT_ALGORITHM,
        });
    };
}

gemm!("cublasSgemm_v2", "cublasSgemmStridedBatched", R_32F, COMPUTE_32F);
gemm!("cublasDgemm_v2", "cublasDgemmStridedBatched", R_64F, COMPUTE_64F);
gemm!("cublasCgemm_v2", "cublasCgemmStridedBatched", C_32F, COMPUTE_32F);
gemm!("cublasZgemm_v2", "cublasZgemmStridedBatched", C_64F, COMPUTE_64F);
gemm!("cublasHgemm", "cublasHgemmStridedBatched", R_16F, COMPUTE_16F);

macro_rules! gemm_ex {
    ($name:literal, $is_complex:literal) => {
        routine!($name, fn(
            handle: Handle, transa: c_int, transb: c_int, m: Int, n: Int, k: Int, alpha: Pointer,
            a: Pointer, a_type: c_int, lda: Int, b: Pointer, b_type: c_int, ldb: Int,
            beta: Pointer, c: Pointer, c_type: c_int, ldc: Int,
        ) => Arguments {
            handle,
            shape: Shape::Gemm([transa, transb], [m.into(), n.into(), k.into()]),
            scalars: [alpha, beta],
            operands: [(a, lda.into(), 0), (b, ldb.into(), 0), (c, ldc.into(), 0)],
            batch_size: 1,
            data_types: [a_type, b_type, c_type],
            // The name fixes the scalars' type, so operands of the other kind are not supported.
            compute_type: if (c_type == C_32F) == $is_complex { COMPUTE_32F } else { -1 },
            algorithm: DEFAULT_ALGORITHM,
        });
    };
}

gemm_ex!("cublasSgemmEx", false);
gemm_ex!("cublasCgemmEx", true);

/// `cublasGemmEx` still accepts a data type as its compute type, as it did before CUDA 11.
fn migrated(compute_type: c_int) -> c_int {
    match compute_type {
        R_16F => COMPUTE_16F,
        R_32F | C_32F => COMPUTE_32F,
        R_64F | C_64F => COMPUTE_64F,
        other => other,
    }
}

routine!("cublasGemmEx", fn(
    handle: Handle, transa: c_int, transb: c_int, m: Int, n: Int, k: Int, alpha: Pointer,
    a: Pointer, a_type: c_int, lda: Int, b: Pointer, b_type: c_int, ldb: Int,
    beta: Pointer, c: Pointer, c_type: c_int, ldc: Int, compute_type: c_int, algorithm: c_int,
) => Arguments {
    handle,
    shape: Shape::Gemm([transa, transb], [m.into(), n.into(), k.into()]),
    scalars: [alpha, beta],
    operands: [(a, lda.into(), 0), (b, ldb.into(), 0), (c, ldc.into(), 0)],
    batch_size: 1,
    data_types: [a_type, b_type, c_type],
    compute_type: migrated(compute_type),
    algorithm,
});

routine!("cublasGemmStridedBatchedEx", fn(
    handle: Handle, transa: c_int, transb: c_int, m: Int, n: Int, k: Int, alpha: Pointer,
    a: Pointer, a_type: c_int, lda: Int, stride_a: i64,
    b: Pointer, b_type: c_int, ldb: Int, stride_b: i64,
    beta: Pointer, c: Pointer, c_type: c_int, ldc: Int, stride_c: i64,
    batch_count: Int, compute_type: c_int, algorithm: c_int,
) => Arguments {
    handle,
    shape: Shape::Gemm([transa, transb], [m.into(), n.into(), k.into()]),
    scalars: [alpha, beta],
    operands: [(a, lda.into(), stride_a), (b, ldb.into(), stride_b), (c, ldc.into(), stride_c)],
    batch_size: batch_count.into(),
    data_types: [a_type, b_type, c_type],
    compute_type: migrated(compute_type),
    algorithm,
});

macro_rules! gemv {
    ($name:literal, $data_type:expr, $compute_type:expr) => {
        routine!($name, fn(
            handle: Handle, trans: c_int, m: Int, n: Int, alpha: Pointer, a: Pointer, lda: Int,
            x: Pointer, incx: Int, beta: Pointer, y: Pointer, incy: Int,
        ) => Arguments {
            handle,
            shape: Shape::Gemv(trans, [m.into(), n.into()]),
            scalars: [alpha, beta],
            operands: [(a, lda.into(), 0), (x, incx.into(), 0), (y, incy.into(), 0)],
            batch_size: 1,
            data_types: [$data_type; 3],
            compute_type: $compute_type,
            algorithm: DEFAULT_ALGORITHM,
        });
    };
}

gemv!("cublasSgemv_v2", R_32F, COMPUTE_32F);
gemv!("cublasDgemv_v2", R_64F, COMPUTE_64F);
gemv!("cublasCgemv_v2", C_32F, COMPUTE_32F);
gemv!("cublasZgemv_v2", C_64F, COMPUTE_64F);

macro_rules! batched_gemv {
    ($name:literal, $input:expr, $output:expr, $compute_type:expr) => {
        routine!($name, fn(
            handle: Handle, trans: c_int, m: Int, n: Int, alpha: Pointer,
            a: Pointer, lda: Int, stride_a: i64, x: Pointer, incx: Int, stride_x: i64,
            beta: Pointer, y: Pointer, incy: Int, stride_y: i64, batch_count: Int,
        ) => Arguments {
            handle,
            shape: Shape::Gemv(trans, [m.into(), n.into()]),
            scalars: [alpha, beta],
            operands: [(a, lda.into(), stride_a), (x, incx.into(), stride_x), (y, incy.into(), stride_y)],
            batch_size: batch_count.into(),
            data_types: [$input, $input, $output],
            compute_type: $compute_type,
            algorithm: DEFAULT_ALGORITHM,
        });
    };
}

batched_gemv!("cublasSgemvStridedBatched", R_32F, R_32F, COMPUTE_32F);
batched_gemv!("cublasDgemvStridedBatched", R_64F, R_64F, COMPUTE_64F);
batched_gemv!("cublasCgemvStridedBatched", C_32F, C_32F, COMPUTE_32F);
batched_gemv!("cublasZgemvStridedBatched", C_64F, C_64F, COMPUTE_64F);
batched_gemv!("cublasHSHgemvStridedBatched", R_16F, R_16F, COMPUTE_32F);
batched_gemv!("cublasHSSgemvStridedBatched", R_16F, R_32F, COMPUTE_32F);
batched_gemv!("cublasTSTgemvStridedBatched", R_16BF, R_16BF, COMPUTE_32F);
batched_gemv!("cublasTSSgemvStridedBatched", R_16BF, R_32F, COMPUTE_32F);

/// Exports `syrk` or `herk`, and the form with a B of its own, which is cuBLAS's `gemmt`.
macro_rules! rank_k {
    ($name:literal, $routine:expr, $data_type:expr, $compute_type:expr) => {
        routine!(concat!($name, "_v2"), fn(
            handle: Handle, uplo: c_int, trans: c_int, n: Int, k: Int, alpha: Pointer,
            a: Pointer, lda: Int, beta: Pointer, c: Pointer, ldc: Int,
        ) => Arguments {
            handle,
            shape: Shape::RankK {
                routine: $routine,
                are_real: [$routine == Routine::Herk; 2],
                modes: [uplo, trans],
                sizes: [n.into(), k.into()],
            },
            scalars: [alpha, beta],
            operands: [(a, lda.into(), 0), (a, lda.into(), 0), (c, ldc.into(), 0)],
            batch_size: 1,
            data_types: [$data_type; 3],
            compute_type: $compute_type,
            algorithm: DEFAULT_ALGORITHM,
        });

        routine!(concat!($name, "x"), fn(
            handle: Handle, uplo: c_int, trans: c_int, n: Int, k: Int, alpha: Pointer,
            a: Pointer, lda: Int, b: Pointer, ldb: Int, beta: Pointer, c: Pointer, ldc: Int,
        ) => Arguments {
            handle,
            shape: Shape::RankK {
                routine: $routine,
                are_real: [false, $routine == Routine::Herk],
                modes: [uplo, trans],
                sizes: [n.into(), k.into()],
            },
            scalars: [alpha, beta],
            operands: [(a, lda.into(), 0), (b, ldb.into(), 0), (c, ldc.into(), 0)],
            batch_size: 1,
            data_types: [$data_type; 3],
            compute_type: $compute_type,
            algorithm: DEFAULT_ALGORITHM,
        });
    };
}

rank_k!("cublasSsyrk", Routine::Syrk, R_32F, COMPUTE_32F);
rank_k!("cublasDsyrk", Routine::Syrk, R_64F, COMPUTE_64F);
rank_k!("cublasCsyrk", Routine::Syrk, C_32F, COMPUTE_32F);
rank_k!("cublasZsyrk", Routine::Syrk, C_64F, COMPUTE_64F);
rank_k!("cublasCherk", Routine::Herk, C_32F, COMPUTE_32F);
rank_k!("cublasZherk", Routine::Herk, C_64F, COMPUTE_64F);
