//! Descriptions of arrays for the tensor memory accelerator.

use std::ptr;

use super::check;
use super::sys::{
    self, TensorMap, TensorMapDataType as DataType, TensorMapL2Promotion as Promotion,
    TensorMapSwizzle as Swizzle,
};
use crate::backend::cuda::plan::Map;
use crate::error::Result;
use crate::format::Float;

/// Encodes a tensor map. `origin` is the address of the memory that holds its array.
pub(crate) fn encode(map: &Map, origin: u64) -> Result<TensorMap> {
    let (array, size) = (&map.array, map.array.dtype.size());
    let (matrix, [inner, outer]) = (array.along(map.major), map.batch);
    let lengths = [matrix.cols, matrix.rows, inner, outer].map(|len| len as u64);
    // An axis of length 1 still needs a legal stride.
    let strides = [matrix.row_stride, array.batch_strides[0], array.batch_strides[1]]
        .map(|stride| (stride.unsigned_abs() * size).max(16) as u64);
    let data_type = match array.dtype {
        Float::F16 | Float::Bf16 => DataType::Uint16,
        Float::F32 if map.rounds => DataType::Tfloat32,
        Float::F32 => DataType::Uint32,
        Float::F64 => DataType::Uint64,
    };
    let swizzle = match map.box_size[0] as usize * size {
        _ if !map.swizzles => Swizzle::None,
        32 => Swizzle::Bytes32,
        64 => Swizzle::Bytes64,
        _ => Swizzle::Bytes128,
    };
    let promotion = match map.streams {
        true => Promotion::Bytes256,
        // The next box needs the rest of the cache line.
        false if array.straddles_cache_lines(map.major) => Promotion::Bytes128,
        false => Promotion::None,
    };
    let mut encoded = TensorMap::default();
    // SAFETY: the lists have the lengths for four axes. The address is checked, and not followed.
    let code = unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut encoded,
            data_type,
            4,
            ptr::without_provenance_mut(array.arguments(origin).address as usize),
            lengths.as_ptr(),
            strides.as_ptr(),
            [map.box_size[0], map.box_size[1], 1, 1].as_ptr(),
            [1; 4].as_ptr(),
            sys::TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            promotion,
            sys::TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    };
    check(code, "describe an operand").map(|()| encoded)
}
