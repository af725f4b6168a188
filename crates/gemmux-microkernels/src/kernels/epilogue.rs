//! The epilogue, which turns complete sums into C while they are still in cache.

use half::{bf16, f16};

use super::activation::{Activation, activate};
use super::convert::convert;
use super::pack::{gather, scatter};
use crate::RawMatrix;
use crate::float::{Element, Float};
use crate::simd::{MAX_LANES, Vector, transpose, unrolled};

/// The arguments of `C = act(alpha * sums + beta * C + bias)`.
#[derive(Clone, Copy)]
pub struct Epilogue {
    /// The rows and columns of each matrix.
    pub size: (usize, usize),
    /// The sums have the accumulator type and contiguous rows. They may be C itself.
    pub sums: RawMatrix,
    /// C may have any strides.
    pub c: RawMatrix,
    /// The bias may have any strides, and any type with the same accumulator.
    pub bias: Option<RawMatrix>,
    /// The scale of the sums.
    pub alpha: f64,
    /// The scale of the old C. With 0, C is not read.
    pub beta: f64,
    /// An activation may raise exception flags that its result doesn't justify.
    pub activation: Option<Activation>,
}

impl Epilogue {
    /// An epilogue that only converts the sums to the type and layout of `c`.
    #[inline]
    pub fn copy(sums: RawMatrix, size: (usize, usize), c: RawMatrix) -> Self {
        Self { size, sums, c, bias: None, alpha: 1.0, beta: 0.0, activation: None }
    }

    #[inline(always)]
    fn only_scales(&self) -> bool {
        self.beta == 0.0 && self.bias.is_none() && self.activation.is_none()
    }

    /// Whether squares are transposed in registers, for a C whose columns are contiguous.
    #[inline(always)]
    pub fn transposes(&self) -> bool {
        !self.c.has_contiguous_rows() && self.c.has_contiguous_cols() && self.only_scales()
    }
}

/// `C` is the type of C.
///
/// # Safety
/// The CPU must have `V`'s instructions, and every element of each matrix must be valid.
#[inline(always)]
pub unsafe fn epilogue<V: Vector, C: Element>(args: &Epilogue) {
    let Epilogue { size: (rows, cols), sums, c, bias, beta, activation, .. } = *args;
    // SAFETY: the CPU has the instructions.
    let alpha = unsafe { V::zero() }.constant(args.alpha);
    if args.transposes() {
        // SAFETY: the caller's contract holds.
        return unsafe { scale_and_transpose::<V, C>(args, alpha) };
    }
    let only_scales = args.only_scales() && c.has_contiguous_rows();
    if only_scales && args.alpha == 1.0 && C::FLOAT != V::Scalar::FLOAT {
        for row in 0..rows {
            // SAFETY: the caller guarantees both rows, and sums of another type are not C itself.
            unsafe { convert::<V, V::Scalar, C>(sums.address(row, 0), c.address(row, 0), cols) };
        }
        return;
    }
    for row in 0..rows {
        let (from, to) = (sums.address(row, 0).cast::<V::Scalar>(), c.address(row, 0).cast::<C>());
        let mut col = 0;
        // SAFETY: each access is to `len` elements of the row from `col` on, which are below
        // `cols`.
        unsafe {
            while only_scales && col + V::LANES <= cols {
                let x = V::load(from.add(col), V::LANES).mul(alpha);
                x.store_as::<C>(to.add(col).cast(), V::LANES);
                col += V::LANES;
            }
            while col < cols {
                let len = V::LANES.min(cols - col);
                let mut x = V::load(from.add(col), len).padded(len).mul(alpha);
                if beta != 0.0 {
                    x = load_row::<V, C>(c.at(row, col), len)
                        .padded_multiplicand(len)
                        .mul_add(x.constant(beta), x);
                }
                if let Some(bias) = bias {
                    x = x.add(load_bias(bias.at(row, col), len));
                }
                if let Some(activation) = activation {
                    x = activate(activation, x);
                }
                if c.has_contiguous_rows() {
                    x.store_as::<C>(to.add(col).cast(), len);
                } else {
                    scatter::<V, C>(x, c.at(row, col), len);
                }
                col += V::LANES;
            }
        }
    }
}

#[inline(always)]
unsafe fn scale_and_transpose<V: Vector, C: Element>(args: &Epilogue, alpha: V) {
    let Epilogue { size: (rows, cols), sums, c, .. } = *args;
    for col in (0..cols).step_by(V::LANES) {
        for row in (0..rows).step_by(V::LANES) {
            let (height, width) = (V::LANES.min(rows - row), V::LANES.min(cols - col));
            let (from, to) = (sums.at(row, col), c.at(row, col));
            // SAFETY: the square is clipped to the matrices. The first arm is the second without
            // masks.
            unsafe {
                if (height, width) == (V::LANES, V::LANES) {
                    transpose_square::<V, C>(from, (V::LANES, V::LANES), alpha, to);
                } else {
                    transpose_square::<V, C>(from, (height, width), alpha, to);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn transpose_square<V: Vector, C: Element>(
    sums: RawMatrix,
    (rows, cols): (usize, usize),
    alpha: V,
    c: RawMatrix,
) {
    let mut square = [alpha.constant(0.0); MAX_LANES];
    // SAFETY: the caller guarantees `rows` by `cols` of both matrices.
    unsafe {
        unrolled!(for row in lanes of V, {
            if row < rows {
                square[row] = V::load(sums.address(row, 0).cast(), cols).padded(cols).mul(alpha);
            }
        });
        transpose::<V, 1>(&mut square);
        unrolled!(for col in lanes of V, {
            if col < cols {
                square[col].store_as::<C>(c.address(0, col), rows);
            }
        });
    }
}

#[inline(always)]
unsafe fn load_bias<V: Vector>(row: RawMatrix, len: usize) -> V {
    // SAFETY: the caller guarantees `len` elements of the row, whose type is summed in `V`'s.
    unsafe {
        match row.dtype {
            _ if const { matches!(V::Scalar::FLOAT, Float::F64) } => load_row::<V, f64>(row, len),
            Float::F16 => load_row::<V, f16>(row, len),
            Float::Bf16 => load_row::<V, bf16>(row, len),
            Float::F32 | Float::F64 => load_row::<V, V::Scalar>(row, len),
        }
    }
}

#[inline(always)]
unsafe fn load_row<V: Vector, T: Element>(row: RawMatrix, len: usize) -> V {
    // SAFETY: the caller guarantees `len` elements of the row.
    unsafe {
        if row.has_contiguous_rows() {
            V::load_as::<T>(row.origin, len)
        } else if row.col_stride == 0 {
            let first = V::load_as::<T>(row.origin, 1);
            let bits = V::selector(0);
            let selector = bytemuck::try_cast(bits).unwrap_or_else(|_| bytemuck::cast(bits as u32));
            first.permute(V::splat(selector))
        } else {
            gather::<V, T>(row, len)
        }
    }
}
