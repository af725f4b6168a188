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
            for row in (0..rows).step_by(pairs::<V>()) {
                let size = (pairs::<V>().min(rows - row), pairs::<V>().min(cols / 2 - col));
                let square = load_square::<V>(source.at(row, col), size);
                unrolled!(for down in ..pairs::<V>(), {
                    if down < size.0 {
                        let to = target.first.address(row + down, 2 * col);
                        square[down].store(to.cast(), V::LANES);
                    }
                });
            }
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
            for row in (0..rows).step_by(pairs::<V>()) {
                let size = (pairs::<V>().min(rows - row), pairs::<V>().min(cols / 2 - col));
                let square = load_square::<V>(source.at(row, col), size);
                unrolled!(for down in ..pairs::<V>(), {
                    if down < size.0 {
                        store!(square[down], panel.address(2 * (row + down), 0));
                    }
                });
            }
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

/// Loads the rows of a square of complex numbers, whose size and strides count whole numbers.
#[inline(always)]
unsafe fn load_square<V: Vector>(
    source: RawMatrix,
    (rows, cols): (usize, usize),
) -> [V; MAX_LANES] {
    // SAFETY: the caller guarantees `rows` by `cols` numbers, and the array holds any vector.
    unsafe {
        let mut square = [V::zero(); MAX_LANES];
        if source.row_stride == 2 * size_of::<V::Scalar>() as isize {
            unrolled!(for col in ..pairs::<V>(), {
                if col < cols {
                    square[col] = V::load(source.address(0, col).cast(), 2 * rows);
                }
            });
            transpose::<V, 2>(&mut square);
            return square;
        }
        for (row, vector) in square.iter_mut().enumerate().take(rows) {
            let mut numbers = [[V::Scalar::default(); 2]; MAX_LANES / 2];
            for (col, number) in numbers.iter_mut().enumerate().take(cols) {
                *number = source.address(row, col).cast::<[V::Scalar; 2]>().read_unaligned();
            }
            *vector = V::load(numbers.as_ptr().cast(), V::LANES);
        }
        square
    }
}
