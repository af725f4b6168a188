//! An A whose packed copy is too large to be made at once.

use gemmux::{Gemm, View, ViewMut};

use crate::support::{Number, cpu, exact_product, integers, matrices};

/// Compares `C * x` with `A * (B * x)`, because an exact product of this size takes too long.
fn multiply_in_slabs<T: Number>([m, n, k]: [usize; 3], beta: f64) {
    let (a, b, bias) = (integers::<T>(m * k, 1), integers::<T>(k * n, 2), integers::<T>(n, 3));
    let (device, mut c) = (cpu(), vec![T::of(1.0); m * n]);
    let gemm = Gemm::new(matrices(&a, [1, m, k], true), matrices(&b, [1, k, n], false));
    let gemm = gemm.alpha(-2.0).beta(beta).bias(&bias).on(&device);
    let kernels = gemm.plan(matrices(&c, [1, m, n], false)).unwrap().candidates();
    let packed = kernels.iter().find(|kernel| kernel.ends_with("packed")).unwrap();
    gemm.kernel(packed).write_to(ViewMut::new(&mut c, [1, m, n]).unwrap()).unwrap();

    let times = |matrix: &[T], rows: usize, by_columns: bool, x: &[f64]| {
        let values: Vec<_> = matrix.iter().map(|it| it.value()).collect();
        let x = View::new(x, [1, x.len(), 1]).unwrap();
        exact_product(matrices(&values, [1, rows, values.len() / rows], by_columns), x)
    };
    let x: Vec<_> = (1..=n).map(|it| it as f64).collect();
    let added = times(&bias, 1, false, &x)[0] + beta * x.iter().sum::<f64>();
    let expected = times(&a, m, true, &times(&b, k, false, &x));
    let expected: Vec<_> = expected.iter().map(|sum| added - 2.0 * sum).collect();
    assert!(times(&c, m, false, &x) == expected, "{} {m}x{n}x{k}, beta {beta}", T::DTYPE);
}

#[test]
fn slabs_along_k_add_up_and_are_finished_once() {
    multiply_in_slabs::<f32>([1301, 1303, 1709], 0.0);
    multiply_in_slabs::<f64>([701, 1103, 3001], 0.0);
}

#[test]
fn slabs_of_rows_serve_a_product_that_reads_c() {
    multiply_in_slabs::<f32>([1301, 1303, 1709], 2.0);
}
