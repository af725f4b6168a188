//! The state of a cuBLAS handle, as the library that made it reports it.

use std::ffi::{c_int, c_void};
use std::ptr;

use gemmux::Precision;
use gemmux_interpose::Library;

use super::types::Types;
use super::{Getters, SUCCESS, Status, Stream, may_use_tf32};
use crate::outcome::{Refusal, require};

pub type Handle = *mut c_void;
type Getter<T> = unsafe extern "C" fn(Handle, &mut T) -> Status;

const POINTER_MODE_HOST: c_int = 0;

/// A `cublasMath_t`.
const DEFAULT_MATH: c_int = 0;
const TENSOR_OP_MATH: c_int = 1;
const PEDANTIC_MATH: c_int = 2;
const TF32_TENSOR_OP_MATH: c_int = 3;
/// A flag beside those. gemmux never adds partial sums in fewer bits.
const DISALLOW_REDUCED_PRECISION_REDUCTION: c_int = 16;

pub struct HandleGetters {
    stream: Getter<Stream>,
    pointer_mode: Getter<c_int>,
    math_mode: Getter<c_int>,
    sm_count_target: Option<Getter<c_int>>,
}

impl Getters for HandleGetters {
    fn find(library: &Library) -> Option<Self> {
        // SAFETY: these are the signatures in `cublas_api.h`.
        unsafe {
            Some(Self {
                stream: library.function("cublasGetStream_v2")?,
                pointer_mode: library.function("cublasGetPointerMode_v2")?,
                math_mode: library.function("cublasGetMathMode")?,
                sm_count_target: library.function("cublasGetSmCountTarget"),
            })
        }
    }
}

impl HandleGetters {
    /// The handle's stream, and the accuracy that its math mode and the call's types ask for.
    ///
    /// # Safety
    /// The handle must be null or this library's.
    #[inline]
    pub unsafe fn read(
        &self,
        handle: Handle,
        types: Types,
    ) -> Result<(Stream, Precision), Refusal> {
        require(!handle.is_null(), Refusal::Illegal)?;
        let (mut stream, mut pointer_mode, mut math_mode, mut sm_count) =
            (ptr::null_mut(), 0, 0, 0);
        // SAFETY: the caller's contract, and each call writes one value.
        let statuses = unsafe {
            [
                (self.stream)(handle, &mut stream),
                (self.pointer_mode)(handle, &mut pointer_mode),
                (self.math_mode)(handle, &mut math_mode),
                self.sm_count_target.map_or(SUCCESS, |get| get(handle, &mut sm_count)),
            ]
        };
        require(statuses == [SUCCESS; 4], Refusal::Illegal)?;
        // Reading them would make the host wait for the stream.
        require(pointer_mode == POINTER_MODE_HOST, Refusal::DeviceScalars)?;
        // The program keeps some multiprocessors for other work, and our kernels would take them all.
        require(sm_count == 0, Refusal::Option)?;
        let asked = match (math_mode & !DISALLOW_REDUCED_PRECISION_REDUCTION, types.asked) {
            (PEDANTIC_MATH, _) | (_, Precision::Strict) => Precision::Strict,
            (TENSOR_OP_MATH | TF32_TENSOR_OP_MATH, _) if may_use_tf32(types.input) => {
                Precision::Fast
            }
            (DEFAULT_MATH | TENSOR_OP_MATH | TF32_TENSOR_OP_MATH, asked) => asked,
            _ => return Err(Refusal::Option),
        };
        Ok((stream, asked))
    }
}
