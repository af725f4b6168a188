//! cuBLAS's enumerations, with the values of `library_types.h` and `cublas_api.h`.

use std::ffi::{c_int, c_void};

use gemmux::{Complex32, Complex64, DType, Precision, Triangle, f16};
use gemmux_interpose::blas::{Operation, Scalar};

use crate::outcome::{Refusal, require};

/// A `cudaDataType`.
pub const R_32F: c_int = 0;
pub const R_64F: c_int = 1;
pub const R_16F: c_int = 2;
pub const C_32F: c_int = 4;
pub const C_64F: c_int = 5;
pub const R_16BF: c_int = 14;

/// A `cublasComputeType_t`.
pub const COMPUTE_16F: c_int = 64;
const COMPUTE_16F_PEDANTIC: c_int = 65;
pub const COMPUTE_32F: c_int = 68;
const COMPUTE_32F_PEDANTIC: c_int = 69;
pub const COMPUTE_64F: c_int = 70;
const COMPUTE_64F_PEDANTIC: c_int = 71;
const COMPUTE_32F_FAST_16F: c_int = 74;
const COMPUTE_32F_FAST_16BF: c_int = 75;
const COMPUTE_32F_FAST_TF32: c_int = 77;

pub fn dtype(data_type: c_int) -> Result<DType, Refusal> {
    match data_type {
        R_32F => Ok(DType::F32),
        R_64F => Ok(DType::F64),
        R_16F => Ok(DType::F16),
        R_16BF => Ok(DType::Bf16),
        C_32F => Ok(DType::C64),
        C_64F => Ok(DType::C128),
        _ => Err(Refusal::Types),
    }
}

/// Reads a `cublasOperation_t`.
pub fn operation(operation: c_int) -> Result<Operation, Refusal> {
    let read = Operation { is_transposed: operation != 0, is_conjugated: operation == 2 };
    (0..=2).contains(&operation).then_some(read).ok_or(Refusal::Illegal)
}

/// Reads a `cublasFillMode_t`.
pub fn triangle(fill_mode: c_int) -> Option<Triangle> {
    match fill_mode {
        0 => Some(Triangle::Lower),
        1 => Some(Triangle::Upper),
        _ => None,
    }
}

/// A combination of types that cuBLAS supports and gemmux has.
#[derive(Clone, Copy)]
pub struct Types {
    pub input: DType,
    pub output: DType,
    /// The type of alpha and beta.
    pub scalar: DType,
    pub asked: Precision,
}

impl Types {
    /// Translates cuBLAS's data types of A, B and C, and its compute type.
    pub fn new(data_types: [c_int; 3], compute_type: c_int) -> Result<Self, Refusal> {
        use DType::{Bf16, C64, C128, F16, F32, F64};
        let (scalar, asked) = match compute_type {
            // gemmux sums in f32 even where f16 would do.
            COMPUTE_16F => (F16, Precision::Accurate),
            COMPUTE_32F => (F32, Precision::Accurate),
            COMPUTE_64F => (F64, Precision::Accurate),
            COMPUTE_16F_PEDANTIC => (F16, Precision::Strict),
            COMPUTE_32F_PEDANTIC => (F32, Precision::Strict),
            COMPUTE_64F_PEDANTIC => (F64, Precision::Strict),
            // TF32 keeps as many bits as f16, and more than bf16.
            COMPUTE_32F_FAST_16F | COMPUTE_32F_FAST_16BF | COMPUTE_32F_FAST_TF32 => {
                (F32, Precision::Fast)
            }
            _ => return Err(Refusal::Types),
        };
        let [input, other, output] = data_types.map(dtype);
        let (input, output) = (input?, output?);
        let scalar = match (scalar, input) {
            (F32, C64) | (F64, C128) => input,
            _ => scalar,
        };
        let is_supported = match (scalar, input) {
            (F32, F16 | Bf16) => asked != Precision::Fast && (output == input || output == F32),
            _ => input == scalar && output == scalar,
        };
        let types = Self { input, output, scalar, asked };
        (is_supported && other? == input).then_some(types).ok_or(Refusal::Types)
    }
}

/// Reads an alpha or a beta.
///
/// # Safety
/// The pointer must be null, or point to a scalar of this type in host memory.
pub unsafe fn scalar(pointer: *const c_void, dtype: DType) -> Result<Complex64, Refusal> {
    require(!pointer.is_null(), Refusal::Illegal)?;
    // SAFETY: the caller's contract.
    Ok(unsafe {
        match dtype {
            DType::F16 => pointer.cast::<f16>().read_unaligned().to_f64().into(),
            DType::F32 => pointer.cast::<f32>().value(),
            DType::C64 => pointer.cast::<Complex32>().value(),
            DType::C128 => pointer.cast::<Complex64>().value(),
            _ => pointer.cast::<f64>().value(),
        }
    })
}
