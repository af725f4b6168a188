//! The arrays of `ndarray`, `nalgebra` and `faer` as operands and outputs.

use faer::{Col, Mat, mat};
use gemmux::{Complex64, ErrorKind, Gemm, Operand, Result, Tensor, Triangle, bf16, matmul};
use nalgebra::{DMatrix, DVector, Matrix2, Matrix2x3, RowDVector};
use ndarray::{
    Array, Array0, Array1, Array2, Array4, ArrayD, ArrayRef2, ArrayView4, Axis, array, s,
};

fn counting(len: usize) -> Array1<f64> {
    Array::range(0.0, len as f64, 1.0)
}

#[test]
fn ndarray_batches_broadcast_with_any_strides() -> Result<()> {
    let a = counting(96).into_shape_with_order((2, 1, 6, 8)).unwrap();
    let b = counting(60).into_shape_with_order((5, 3, 4)).unwrap();
    let (a, b): (ArrayView4<f64>, _) =
        (a.slice(s![.., .., ..;-1, 1..;2]), b.view().permuted_axes([1, 2, 0]));
    let c: Array4<f64> = matmul(a, b)?.try_into()?;
    assert_eq!(c.dim(), (2, 3, 6, 5));
    for (i, j) in [(0, 0), (0, 2), (1, 1)] {
        let left = a.index_axis(Axis(0), i).index_axis_move(Axis(0), 0);
        let expected = left.dot(&b.index_axis(Axis(0), j));
        assert_eq!(c.slice(s![i, j, .., ..]), expected);
    }
    Ok(())
}

#[test]
fn ndarray_outputs_are_written_in_place() -> Result<()> {
    let a = array![[1.0_f32, 2.0], [3.0, 4.0]];
    let mut c = Array2::from_elem((2, 4), -1.0_f32);
    Gemm::new(&a, &a).bias(&array![100.0_f32, 0.0]).write_to(c.slice_mut(s![..;-1, ..;2]))?;
    assert_eq!(c, array![[115.0, -1.0, 22.0, -1.0], [107.0, -1.0, 10.0, -1.0]]);

    let square = |a: &ArrayRef2<f32>, c: &mut ArrayRef2<f32>| Gemm::new(a, a).write_to(c);
    let mut c = Array2::zeros((2, 2));
    square(&a, &mut c)?;
    assert_eq!(c, a.dot(&a));
    Ok(())
}

#[test]
fn a_shared_ndarray_is_unshared_before_it_is_written() -> Result<()> {
    let whole = Array2::from_elem((2, 16), 1.0_f32).into_shared();
    let mut part = whole.clone().slice_move(s![.., ..;8]);
    let a = array![[1.0_f32, 2.0], [3.0, 4.0]];
    Gemm::new(&a, &a).beta(1.0).write_to(&mut part)?;
    assert_eq!((part, whole.sum()), (array![[8.0, 11.0], [16.0, 23.0]].into_shared(), 32.0));
    Ok(())
}

#[test]
fn results_become_ndarrays_of_their_rank() -> Result<()> {
    let ones = Array1::from_elem(3, bf16::ONE);
    let dot = || Gemm::new(&ones, &ones).compute_as::<f32>();
    assert_eq!(Array0::try_from(dot()?)?.into_scalar(), 3.0);
    assert_eq!(ArrayD::try_from(dot()?)?.ndim(), 0);
    assert!(Array2::try_from(dot()?).unwrap_err().to_string().contains("2 axes"));

    let empty = Array2::<f32>::zeros((0, 3));
    assert_eq!(Array2::try_from(matmul(empty.t(), &empty)?)?, Array2::<f32>::zeros((3, 3)));
    let product = matmul(&array![[2.0_f32]], &array![[3.0_f32]])?;
    let address = product.as_slice()?.as_ptr();
    assert_eq!(Array2::try_from(product)?.as_ptr(), address);
    Ok(())
}

#[test]
fn nalgebra_matrices_and_views() -> Result<()> {
    let a = DMatrix::from_fn(6, 7, |i, j| (i * 7 + j) as f64);
    let (left, right) = (a.view_with_steps((0, 1), (3, 2), (1, 2)), a.fixed_view::<2, 4>(3, 2));
    let product = left.clone_owned() * right.clone_owned();
    assert_eq!(DMatrix::try_from(matmul(left, right)?)?, product);

    let (mut c, mut expected) = (a.clone(), a.clone());
    let bias = RowDVector::from_row_slice(&[1.0, 2.0, 3.0, 4.0]);
    Gemm::new(left, right).beta(1.0).bias(&bias).write_to(c.view_mut((1, 1), (3, 4)))?;
    let mut block = expected.view_mut((1, 1), (3, 4));
    block += product + DVector::from_element(3, 1.0) * bias;
    assert_eq!(c, expected);

    let fixed = Matrix2x3::new(1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0);
    let gram = || matmul(&fixed, &fixed.transpose());
    assert_eq!(Matrix2::try_from(gram()?)?, Matrix2::new(14.0, 32.0, 32.0, 77.0));
    assert_eq!(DVector::try_from(gram()?).unwrap_err().kind(), ErrorKind::Shape);
    assert_eq!(DVector::try_from(matmul(&fixed, &[1.0_f32; 3])?)?.as_slice(), [6.0, 15.0]);
    Ok(())
}

#[test]
fn faer_matrices_columns_and_rows() -> Result<()> {
    let a = mat![[1.0, 2.0, 3.0], [4.0, 5.0, 6.0_f64]];
    let gram = Mat::try_from(matmul(a.reverse_rows(), a.transpose())?)?;
    assert_eq!(gram, mat![[32.0, 77.0], [14.0, 32.0]]);

    let (mut c, ones) = (Mat::<f64>::zeros(3, 3), Col::from_fn(3, |_| 1.0));
    Gemm::new(a.col(2), a.row(0)).write_to(c.submatrix_mut(1, 0, 2, 3))?;
    Gemm::new(ones.transpose(), a.transpose()).write_to(c.row_mut(0).subcols_mut(1, 2))?;
    assert_eq!(c, mat![[0.0, 6.0, 15.0], [3.0, 6.0, 9.0], [6.0, 12.0, 18.0]]);

    let mut sums = Col::<f64>::zeros(2);
    Gemm::new(&a, &ones).write_to(&mut sums)?;
    assert_eq!([sums[0], sums[1]], [6.0, 15.0]);
    let batch = Mat::try_from(Tensor::<f32>::zeros([2, 2, 2])?);
    assert!(batch.unwrap_err().to_string().contains("is a batch"));
    Ok(())
}

#[test]
fn each_crate_takes_complex_numbers_and_their_adjoint() -> Result<()> {
    let element = |i: usize, j: usize| Complex64::new((i + 2 * j) as f64, 1.0 - (i * j) as f64);
    let own = DMatrix::from_fn(3, 2, element);
    let expected = own.map(|it| it.conj()).transpose() * &own;
    assert_eq!(DMatrix::try_from(matmul((&own).into_view()?.t().conj(), &own)?)?, expected);

    let own = Array2::from_shape_fn((3, 2), |(i, j)| element(i, j));
    let gram = Array2::try_from(matmul(own.t().into_view()?.conj(), &own)?)?;
    assert!(gram.indexed_iter().all(|(at, &it)| it == expected[at]));

    let (own, mut lower) = (Mat::from_fn(3, 2, element), Mat::<Complex64>::zeros(2, 2));
    Gemm::new(own.adjoint(), &own).triangle(Triangle::Lower).write_to(&mut lower)?;
    assert_eq!([lower[(1, 0)], lower[(0, 1)]], [expected[(1, 0)], Complex64::ZERO]);
    Ok(())
}

#[test]
fn integers_wrap_and_booleans_stay_booleans() -> Result<()> {
    let bytes = array![[100_i8, 100], [-1, 2]];
    assert_eq!(Array2::try_from(matmul(&bytes, &bytes)?)?, array![[-84_i8, -40], [-102, -96]]);
    let exact = Gemm::new(&bytes, &bytes).compute_as::<i32>()?;
    assert_eq!(Matrix2::try_from(exact)?, Matrix2::new(9900, 10200, -102, -96));

    let counts = Mat::from_fn(2, 2, |i, j| (i + j) as u64);
    assert_eq!(Mat::try_from(matmul(&counts, &counts)?)?[(1, 1)], 5);
    let edges = Matrix2::new(false, true, true, false);
    assert_eq!(Matrix2::try_from(matmul(&edges, &edges)?)?, Matrix2::new(true, false, false, true));
    Ok(())
}

#[test]
fn the_crates_mix() -> Result<()> {
    let mut c = Mat::<f32>::zeros(2, 2);
    Gemm::new(&array![[1.0, 2.0], [3.0, 4.0]], &Matrix2::new(0.0_f32, 1.0, 1.0, 0.0))
        .write_to(&mut c)?;
    assert_eq!(c, mat![[2.0, 1.0], [4.0, 3.0_f32]]);
    Ok(())
}
