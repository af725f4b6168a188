//! Host memory: getting it without aborting, and copying between layouts.

use std::ptr;

use arrayvec::ArrayVec;
use bytemuck::Zeroable;

use super::{Layout, MAX_RANK};
use crate::error::{Error, Result, error};
use crate::format::DType;

/// `len` zeros, or an error where `vec!` would abort.
pub(crate) fn zeroed_vec<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| no_memory(len as u128 * size_of::<T>() as u128))
}

/// An empty vector with room for `bytes`, or an error where `with_capacity` would abort.
pub(crate) fn reserved_words(bytes: usize) -> Result<Vec<u64>> {
    let mut words = Vec::new();
    words
        .try_reserve_exact(bytes.div_ceil(size_of::<u64>()))
        .map_err(|_| no_memory(bytes as u128))?;
    Ok(words)
}

fn no_memory(bytes: u128) -> Error {
    error!(OutOfMemory, "can't allocate {bytes} bytes of host memory: multiply in parts")
}

/// One axis of a copy, with its strides in the source and the target.
#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    source: isize,
    target: isize,
}

/// Copies every element between two layouts of one shape. An axis that the target broadcasts is
/// copied once.
///
/// # Safety
/// Each pointer must be the origin of its layout, whose elements are aligned and valid to read
/// (source) or write (target). The two must not overlap.
pub(crate) unsafe fn copy_strided(
    dtype: DType,
    (source, from): (*const u8, &Layout),
    (target, to): (*mut u8, &Layout),
) {
    if to.is_empty() {
        return;
    }
    let axes: ArrayVec<Axis, MAX_RANK> = (to.axes_finest_first().into_iter().rev())
        .map(|i| Axis { len: to.shape()[i], source: from.strides()[i], target: to.strides()[i] })
        .filter(|axis| axis.target != 0)
        .collect();
    // SAFETY: the caller's contract, with integers as wide as the element.
    unsafe {
        match dtype.size() {
            1 => copy_axes::<u8>(&axes, source, target),
            2 => copy_axes::<u16>(&axes, source.cast(), target.cast()),
            4 => copy_axes::<u32>(&axes, source.cast(), target.cast()),
            // A complex number is aligned only for its parts.
            8 => copy_axes::<[u32; 2]>(&axes, source.cast(), target.cast()),
            16 => copy_axes::<[u64; 2]>(&axes, source.cast(), target.cast()),
            size => unreachable!("no format has {size} bytes"),
        }
    }
}

/// # Safety
/// As for [`copy_strided`].
unsafe fn copy_axes<T: Copy>(axes: &[Axis], source: *const T, target: *mut T) {
    /// A transposing copy reads this many source rows at a time, so that their cache lines stay in
    /// L1.
    const STRIP: usize = 32;

    // SAFETY: every offset is an index below its axis's length times that axis's stride.
    unsafe {
        match *axes {
            [] => target.write(source.read()),
            [Axis { len, source: 1, target: 1 }] => ptr::copy_nonoverlapping(source, target, len),
            [outer, inner] if inner.len > STRIP && inner.source.abs() > outer.source.abs() => {
                for start in (0..inner.len).step_by(STRIP) {
                    let strip = Axis { len: STRIP.min(inner.len - start), ..inner };
                    let source = source.offset(start as isize * inner.source);
                    copy_axes(
                        &[outer, strip],
                        source,
                        target.offset(start as isize * inner.target),
                    );
                }
            }
            [axis] => {
                for i in 0..axis.len as isize {
                    target.offset(i * axis.target).write(source.offset(i * axis.source).read());
                }
            }
            [axis, ref inner @ ..] => {
                for i in 0..axis.len as isize {
                    copy_axes(
                        inner,
                        source.offset(i * axis.source),
                        target.offset(i * axis.target),
                    );
                }
            }
        }
    }
}
