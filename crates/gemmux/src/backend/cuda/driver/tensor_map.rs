//! Descriptions of arrays for the tensor memory accelerator.

use std::ptr;

use super::check;
use super::sys::{
    self, TensorMap, TensorMapDataType as DataType, TensorMapL2Promotion as Promotion,
    TensorMapSwizzle as Swizzle,
};
use crate::backend::cuda::plan::Map;
use crate::error::Result;

/// `origin` is the address of the array's place.
pub(crate) fn encode(map: &Map, origin: u64) -> Result<TensorMap> {
    let (array, size) = (&map.array, map.array.dtype.size());
    let (matrix, [inner, outer]) = (array.along(map.axis), map.batch);
    let lengths = [matrix.cols, matrix.rows, inner, outer].map(|len| len as u64);
    // An axis of length 1 still needs a legal stride.
    let strides = [matrix.row_stride, array.batch_strides[0], array.batch_strides[1]]
        .map(|stride| (stride.unsigned_abs() * size).max(16) as u64);
    let data_type = match size {
        2 => DataType::Uint16,
        _ if map.rounds => DataType::Tfloat32,
        _ => DataType::Uint32,
    };
    let swizzle = match map.box_size[0] as usize * size {
        32 => Swizzle::Bytes32,
        64 => Swizzle::Bytes64,
        _ => Swizzle::Bytes128,
    };
    let promotion = match map.streams {
        true => Promotion::Bytes256,
        // The next box wants the rest of the line.
        false if array.straddles_cache_lines(map.axis) => Promotion::Bytes128,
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
