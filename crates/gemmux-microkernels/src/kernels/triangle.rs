//! The passes of a triangular product: the store of a block that the diagonal crosses, and the
//! transposing copy that mirrors the rest.

use super::epilogue::Epilogue;
use crate::RawMatrix;
use crate::float::Element;
use crate::simd::{MAX_LANES, Vector, transpose, unrolled};

/// The columns of each row that are in a triangle. They are clipped to the block.
#[derive(Clone, Copy, Debug)]
pub struct Staircase {
    /// The first column of row 0.
    pub start: isize,
    /// The column after the last of row 0.
    pub end: isize,
    /// Each row starts and ends this much further on than the one above.
    pub step: isize,
}

/// Copies the rows and columns of a source whose columns are contiguous to a target whose rows are.
/// Sizes and strides count whole numbers. With the flag, complex numbers are conjugated.
pub type TransposeKernel = unsafe fn(RawMatrix, (usize, usize), bool, RawMatrix);

/// Runs an epilogue with no bias and no activation on a staircase of a C whose rows are contiguous.
///
/// # Safety
/// The CPU must have `V`'s instructions, and the staircase of each matrix must be valid.
#[inline(always)]
pub unsafe fn staircase<V: Vector, C: Element>(args: &Epilogue, stairs: Staircase) {
    let Epilogue { size: (rows, cols), sums, c, alpha, beta, .. } = *args;
    // SAFETY: the CPU has the instructions, and each access is to `len` columns of the staircase.
    unsafe {
        let (alphas, betas) = (V::zero().constant(alpha), V::zero().constant(beta));
        for row in 0..rows {
            let shift = row as isize * stairs.step;
            let mut col = (stairs.start + shift).max(0) as usize;
            let end = (stairs.end + shift).clamp(0, cols as isize) as usize;
            let (from, to) =
                (sums.address(row, 0).cast::<V::Scalar>(), c.address(row, 0).cast::<C>());
            macro_rules! finish {
                ($len:expr) => {{
                    let mut x = V::load(from.add(col), $len).padded($len).mul(alphas);
                    if beta != 0.0 {
                        let old = V::load_as::<C>(to.add(col).cast(), $len);
                        x = old.padded_multiplicand($len).mul_add(betas, x);
                    }
                    x.store_as::<C>(to.add(col).cast(), $len);
                }};
            }
            while col + V::LANES <= end {
                finish!(V::LANES);
                col += V::LANES;
            }
            if col < end {
                finish!(end - col);
            }
        }
    }
}

/// A [`TransposeKernel`] for numbers of this many parts.
///
/// # Safety
/// The CPU must have `V`'s instructions, and every element of both matrices must be valid.
#[inline(always)]
pub unsafe fn copy_transposing<V: Vector, const PARTS: usize>(
    source: RawMatrix,
    (rows, cols): (usize, usize),
    conjugates: bool,
    target: RawMatrix,
) {
    let side = V::LANES / PARTS;
    // SAFETY: the CPU has the instructions, and each square is clipped to the matrices.
    unsafe {
        let signs = super::complex::signs::<V>([false, conjugates]);
        macro_rules! copy_square {
            ($row:expr, $col:expr, $height:expr, $width:expr) => {{
                let mut square = [V::zero(); MAX_LANES];
                unrolled!(for along in lanes of V, {
                    if along < $width {
                        square[along] = V::load(source.address($row, $col + along).cast(), PARTS * $height);
                    }
                });
                transpose::<V, PARTS>(&mut square);
                unrolled!(for down in lanes of V, {
                    if down < $height {
                        let values = if PARTS == 2 { square[down].mul(signs) } else { square[down] };
                        values.store(target.address($row + down, $col).cast(), PARTS * $width);
                    }
                });
            }};
        }
        for col in (0..cols).step_by(side) {
            for row in (0..rows).step_by(side) {
                match (side.min(rows - row), side.min(cols - col)) {
                    size if size == (side, side) => copy_square!(row, col, side, side),
                    (height, width) => copy_square!(row, col, height, width),
                }
            }
        }
    }
}
