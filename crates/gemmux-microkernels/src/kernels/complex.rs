//! Packing that turns a complex product into a real one, as in BLIS's 1m method.
//!
//! A row of A keeps its real and imaginary parts side by side. Each row `b` of B becomes the two
//! rows `b` and `i * b`, so that the real microkernel leaves both parts of C side by side.
//!
//! Sizes count real numbers. So do the strides, which along an axis with both parts are half of the
//! complex number's.

use super::pack::{Cursor, pack};
use crate::simd::{MAX_LANES, Vector, transpose, unrolled};
use crate::{Panels, RawMatrix};

/// A vector's worth of complex numbers is half of its lanes.
const fn pairs<V: Vector>() -> usize {
    V::LANES / 2
}

/// Visits each row of a strip that is up to one vector wide, as `$values`. The source's sizes and
/// strides count whole numbers. Contiguous columns are transposed in registers, a square at a time.
macro_rules! for_each_row {
    ($source:expr, ($rows:expr, $cols:expr), |$row:ident, $values:ident| $visit:expr) => {{
        let (source, rows, cols): (RawMatrix, usize, usize) = ($source, $rows, $cols);
        macro_rules! square {
                ($first:expr, $height:expr, $width:expr) => {{
                    let mut square = [V::zero(); MAX_LANES];
                    unrolled!(for col in ..pairs::<V>(), {
                        if col < $width {
                            square[col] = V::load(source.address($first, col).cast(), 2 * $height);
                        }
                    });
                    transpose::<V, 2>(&mut square);
                    unrolled!(for down in ..pairs::<V>(), {
                        if down < $height {
                            let ($row, $values) = ($first + down, square[down]);
                            $visit
                        }
                    });
                }};
            }
        let mut first = 0;
        if source.row_stride == 2 * size_of::<V::Scalar>() as isize {
            while cols == pairs::<V>() && first + pairs::<V>() <= rows {
                square!(first, pairs::<V>(), pairs::<V>());
                first += pairs::<V>();
            }
            while first < rows {
                square!(first, pairs::<V>().min(rows - first), cols);
                first += pairs::<V>();
            }
        }
        for $row in first..rows {
            let $values = gather::<V>(source.at($row, 0), cols);
            $visit
        }
    }};
}

/// Packs a block of A, whose columns alternate between real and imaginary parts.
///
/// # Safety
/// As for [`pack`].
#[inline(always)]
pub unsafe fn pack_a<V: Vector>(source: RawMatrix, size: (usize, usize), target: Panels) {
    let (rows, cols) = size;
    // SAFETY: the caller's contract holds, and each load is clipped to the block.
    unsafe {
        if source.has_contiguous_rows() {
            return pack::<V, V::Scalar>(source, size, None, target);
        }
        let source = RawMatrix { col_stride: 2 * source.col_stride, ..source };
        for col in (0..cols / 2).step_by(pairs::<V>()) {
            let width = pairs::<V>().min(cols / 2 - col);
            for_each_row!(source.at(0, col), (rows, width), |row, values| {
                values.store(target.first.address(row, 2 * col).cast(), V::LANES)
            });
        }
    }
}

/// Packs a block of B. The conjugation of A is applied here too, because it only changes the sign
/// of every second row.
///
/// # Safety
/// As for [`pack`].
#[inline(always)]
pub unsafe fn pack_b<V: Vector>(
    source: RawMatrix,
    (rows, cols): (usize, usize),
    [conjugates_a, conjugates_b]: [bool; 2],
    target: Panels,
) {
    let (row_stride, col_stride) = (2 * source.row_stride, 2 * source.col_stride);
    let (has_contiguous_rows, rows) = (source.has_contiguous_rows(), rows / 2);
    let source = RawMatrix { row_stride, col_stride, ..source };
    // SAFETY: the caller's contract holds, and each load is clipped to the block.
    unsafe {
        let of_b = signs::<V>([false, conjugates_b]);
        let of_turned = signs::<V>([conjugates_a == conjugates_b, conjugates_a]);
        macro_rules! store {
            ($values:expr, $to:expr) => {{
                let (values, to): (V, *mut u8) = ($values, $to);
                let (evens, odds) = values.exchange(values, 1);
                let turned = odds.exchange(evens, 1).0.mul(of_turned);
                values.mul(of_b).store(to.cast(), V::LANES);
                turned.store(to.wrapping_offset(target.first.row_stride).cast(), V::LANES);
            }};
        }
        if has_contiguous_rows {
            for row in 0..rows {
                let mut to = Cursor::new(target, 2 * row);
                let from = source.address(row, 0).cast::<V::Scalar>();
                for vector in 0..cols / V::LANES {
                    store!(V::load(from.add(vector * V::LANES), V::LANES), to.address);
                    to.advance::<V>(target, 1);
                }
                if let rest @ 1.. = cols % V::LANES {
                    store!(V::load(from.add(cols - rest), rest), to.address);
                }
            }
            return;
        }
        let mut to = Cursor::new(target, 0);
        for col in (0..cols / 2).step_by(pairs::<V>()) {
            let panel = RawMatrix { origin: to.address, ..target.first };
            let width = pairs::<V>().min(cols / 2 - col);
            for_each_row!(source.at(0, col), (rows, width), |row, values| {
                store!(values, panel.address(2 * row, 0))
            });
            to.advance::<V>(target, 1);
        }
    }
}

/// A vector of 1 and -1, given whether the even lanes are negative, and whether the odd ones are.
#[inline(always)]
pub(super) unsafe fn signs<V: Vector>([even, odd]: [bool; 2]) -> V {
    // SAFETY: the CPU has the instructions.
    let zero = unsafe { V::zero() };
    let even = zero.constant(if even { -1.0 } else { 1.0 });
    even.exchange(zero.constant(if odd { -1.0 } else { 1.0 }), 1).0
}

/// Loads one row of up to a vector's worth of complex numbers, with any stride.
#[inline(always)]
unsafe fn gather<V: Vector>(row: RawMatrix, len: usize) -> V {
    let mut numbers = [[V::Scalar::default(); 2]; MAX_LANES / 2];
    // SAFETY: the caller guarantees `len` numbers, and the array holds any vector.
    unsafe {
        for (col, number) in numbers.iter_mut().enumerate().take(len) {
            *number = row.address(0, col).cast::<[V::Scalar; 2]>().read_unaligned();
        }
        V::load(numbers.as_ptr().cast(), V::LANES)
    }
}
