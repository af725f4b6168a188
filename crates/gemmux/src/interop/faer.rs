//! `faer`'s matrices. Its columns and rows are matrices of one column or row, here too.

use faer::traits::ComplexConj;
use faer::{Col, ColMut, ColRef, Mat, MatMut, MatRef, Row, RowMut, RowRef};
use num_complex::Complex;

use crate::api::operand::sealed::Sealed;
use crate::error::{Error, Result, error};
use crate::schedule::Array;
use crate::{Element, Operand, Tensor, View};

fn parts<T>(matrix: MatRef<'_, T>) -> (*const T, [usize; 2], [isize; 2]) {
    (matrix.as_ptr(), matrix.shape().into(), [matrix.row_stride(), matrix.col_stride()])
}

fn parts_mut<T>(matrix: MatMut<'_, T>) -> (*mut T, [usize; 2], [isize; 2]) {
    (matrix.as_ptr_mut(), matrix.shape().into(), [matrix.row_stride(), matrix.col_stride()])
}

borrowed_arrays!(Operand::into_view -> View, |it| parts(it.as_dyn()), {
    /// ```
    /// use faer::{Mat, mat};
    ///
    /// let a = mat![[1.0, 2.0], [3.0, 4.0]];
    /// let mut c = Mat::<f64>::zeros(2, 2);
    /// gemmux::Gemm::new(&a, a.transpose()).write_to(&mut c)?;
    /// assert_eq!(c, mat![[5.0, 11.0], [11.0, 25.0]]);
    /// # Ok::<(), gemmux::Error>(())
    /// ```
    [] &'a Mat<T>;
    [] MatRef<'a, T>;
});

borrowed_arrays!(Operand::into_view -> View, |it| parts(it.as_mat()), {
    [] &'a Col<T>;
    [] ColRef<'a, T>;
    [] &'a Row<T>;
    [] RowRef<'a, T>;
});

borrowed_arrays!(Output::into_view_mut -> ViewMut, |it| parts_mut(it.as_dyn_mut()), {
    [] &'a mut Mat<T>;
    [] MatMut<'a, T>;
});

borrowed_arrays!(Output::into_view_mut -> ViewMut, |it| parts_mut(it.as_mat_mut()), {
    [] &'a mut Col<T>;
    [] ColMut<'a, T>;
    [] &'a mut Row<T>;
    [] RowMut<'a, T>;
});

impl<'a, Part> Sealed<'a> for MatRef<'a, ComplexConj<Part>>
where
    Complex<Part>: Element,
{
    #[inline]
    fn lend<Lent>(self, borrower: impl FnOnce(&Array<'a>) -> Result<Lent>) -> Result<Lent> {
        borrower(&self.into_view()?.array)
    }
}

/// What `conjugate` and `adjoint` give.
///
/// ```
/// use faer::{Mat, c64, mat};
///
/// let z = mat![[c64::new(1.0, 2.0)], [c64::new(0.0, 3.0)]];
/// let norm: Mat<c64> = gemmux::matmul(z.adjoint(), &z)?.try_into()?;
/// assert_eq!(norm[(0, 0)], c64::new(14.0, 0.0));
/// # Ok::<(), gemmux::Error>(())
/// ```
impl<'a, Part> Operand<'a> for MatRef<'a, ComplexConj<Part>>
where
    Complex<Part>: Element,
{
    type Element = Complex<Part>;

    #[inline]
    fn into_view(self) -> Result<View<'a, Complex<Part>>> {
        let (origin, shape, strides) = parts(self);
        // SAFETY: the matrix borrows its elements for `'a`, and faer stores a conjugate as the
        // complex number that it is the conjugate of.
        unsafe { View::from_raw_parts(origin.cast(), shape, strides) }.map(View::conj)
    }
}

/// Copies the tensor to column-major order, which [`Gemm::write_to`](crate::Gemm::write_to) saves.
impl<T: Element> TryFrom<Tensor<T>> for Mat<T> {
    type Error = Error;

    fn try_from(tensor: Tensor<T>) -> Result<Self> {
        let [rows, cols] = super::matrix_shape(tensor.shape())?;
        let (elements, mut matrix) = (tensor.into_vec()?, Self::new());
        matrix.try_reserve(rows, cols).map_err(|_| {
            error!(OutOfMemory, "can't allocate a matrix of {rows} by {cols}: multiply in parts")
        })?;
        matrix.resize_with(rows, cols, |row, col| elements[row * cols + col]);
        Ok(matrix)
    }
}
