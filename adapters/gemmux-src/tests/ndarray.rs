//! ndarray's products, with no other BLAS linked, against its own loops for integers.

extern crate gemmux_src;

use gemmux::{Complex32, Complex64};
use ndarray::{Array2, LinalgScalar, s};

fn agrees<T: LinalgScalar + PartialEq + std::fmt::Debug>(convert: fn(i32) -> T) {
    let exact = Array2::from_shape_fn((40, 70), |(i, j)| (i * 5 + j * 3) as i32 % 7 - 3);
    let a = exact.mapv(convert);
    let (left, right) = (s![.., ..50], s![.., 20..]);
    let product = exact.slice(left).t().dot(&exact.slice(right));
    assert_eq!(a.slice(left).t().dot(&a.slice(right)), product.mapv(convert));
    assert_eq!(a.dot(&a.row(3)), exact.dot(&exact.row(3)).mapv(convert));
    assert_eq!(a.row(2).dot(&a.row(9)), convert(exact.row(2).dot(&exact.row(9))));
    let backwards = s![..;-1, 5];
    let sum = exact.column(2).dot(&exact.slice(backwards));
    assert_eq!(a.column(2).dot(&a.slice(backwards)), convert(sum));
}

#[test]
fn matrices_and_vectors_of_every_type() {
    agrees(|it| it as f32);
    agrees(f64::from);
    agrees(|it| Complex32::from(it as f32));
    agrees(|it| Complex64::from(f64::from(it)));
}
