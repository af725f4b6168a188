//! Tensors on a CUDA GPU, in DLPack capsules.

use std::ffi::c_void;
use std::slice;

use gemmux::DType;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::strided::Strided;

/// `DLTensor`, with which the `DLManagedTensor` of a capsule starts.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    type_code: u8,
    type_bits: u8,
    type_lanes: u16,
    shape: *const i64,
    /// The strides are in elements. Null stands for row-major order.
    strides: *const i64,
    byte_offset: u64,
}

const CUDA: i32 = 2;
const CUDA_MANAGED: i32 = 13;

/// `gpu` is where the tensor must be. The capsule is not consumed, so it frees its own tensor.
pub fn describe(role: &str, capsule: &Bound<'_, PyCapsule>, gpu: usize) -> PyResult<Strided> {
    // SAFETY: a capsule of this name points to a managed tensor for as long as it lives.
    let tensor = unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref() };
    if !matches!(tensor.device_type, CUDA | CUDA_MANAGED) || tensor.device_id as usize != gpu {
        return Err(PyValueError::new_err(format!("{role} is not on cuda:{gpu}: move it there")));
    }
    let described = (tensor.type_code, usize::from(tensor.type_bits), tensor.type_lanes);
    let Some(&dtype) = DType::ALL.iter().find(|it| (it.dlpack_code(), it.bits(), 1) == described)
    else {
        return Err(PyTypeError::new_err(format!(
            "{role} has a type that gemmux doesn't multiply"
        )));
    };
    // SAFETY: each list that is not null has an entry for each axis.
    let list = |start: *const i64| unsafe {
        (!start.is_null()).then(|| slice::from_raw_parts(start, tensor.ndim as usize))
    };
    let (shape, strides) = (list(tensor.shape).unwrap_or_default(), list(tensor.strides));
    let stride = |axis| strides.map_or_else(|| shape[axis + 1..].iter().product(), |all| all[axis]);
    // CuPy divides a negative stride in bytes as if it had no sign.
    let size = dtype.size() as i64;
    let signed = |stride: i64| (stride.wrapping_mul(size) / size) as isize;
    let axes = shape.iter().enumerate().map(|(axis, &len)| (len as usize, signed(stride(axis))));
    let origin =
        if tensor.data.is_null() { 0 } else { tensor.data as usize + tensor.byte_offset as usize };
    let array = Strided::new(origin, dtype, axes)?;
    array.check_origin(role)?;
    Ok(array)
}
