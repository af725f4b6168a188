//! The vectorised activations and conversions, over their whole range.

use std::f64::consts::{PI, SQRT_2};

use gemmux::{Activation, Gemm, View, bf16, f16};

use crate::support::{Number, fractions, with_each_kernel};

fn exact(activation: Activation, x: f64) -> f64 {
    let logistic = |t: f64| 1.0 / (1.0 + (-t).exp());
    match activation {
        _ if x == f64::NEG_INFINITY => 0.0,
        Activation::Relu => x * f64::from(u8::from(x > 0.0)),
        Activation::Gelu => x * (libm::erfc(-x / SQRT_2) / 2.0),
        Activation::GeluTanh => x * logistic((8.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))),
        _ => x * logistic(x),
    }
}

/// The product of 1 and a row, which is that row.
fn unchanged<'a, T: Number>(one: &'a [T; 1], row: &'a [T]) -> Gemm<'a, T> {
    Gemm::new(one, View::new(row, [1, row.len()]).unwrap())
}

fn keep_their_bound<T: Number>(epsilon: f64, largest: f64) {
    let mut inputs = vec![0.0, 1e-30, 87.0, 89.0, 104.0, 708.0, 710.0, 746.0, 1e13, 1e30, largest];
    inputs.extend([f64::INFINITY, f64::NAN]);
    inputs.extend(fractions::<f64>(2000, 1).into_iter().map(|x| 50.0 * x.powi(4)));
    let inputs: Vec<_> = inputs.into_iter().flat_map(|x| [T::of(x), T::of(-x)]).collect();
    for activation in [Activation::Relu, Activation::Gelu, Activation::GeluTanh, Activation::Silu] {
        let one = [T::of(1.0)];
        with_each_kernel(
            &unchanged(&one, &inputs).activation(activation),
            one[0],
            |kernel, results| {
                for (x, y) in inputs.iter().zip(results).map(|(x, y)| (x.value(), y.value())) {
                    let wanted = exact(activation, x);
                    // Half of what is promised.
                    let is_close = x.is_finite() && (y - wanted).abs() <= 4.0 * epsilon * x.abs();
                    let is_same = y == wanted || (y.is_nan() && wanted.is_nan());
                    assert!(
                        is_close || is_same,
                        "{kernel}: {activation}({x}) is {y}, not {wanted}"
                    );
                }
            },
        );
    }
}

#[test]
fn activations_keep_their_bound() {
    keep_their_bound::<f32>(f32::EPSILON.into(), f32::MAX.into());
    keep_their_bound::<f64>(f64::EPSILON, f64::MAX);
}

/// `alpha` puts the products on ties, beside them and past the largest number.
fn round_to_nearest_even<T: Number>(from_bits: fn(u16) -> T, round: fn(f32) -> T, ulp: f32) {
    let inputs: Vec<_> = (0..=u16::MAX).step_by(3).map(from_bits).collect();
    for alpha in [1.0, 1.5, 1.0 + ulp / 2.0 + f32::EPSILON] {
        let one = [T::of(1.0)];
        with_each_kernel(&unchanged(&one, &inputs).alpha(alpha), one[0], |kernel, results| {
            for (x, &y) in inputs.iter().zip(results) {
                let wanted = round(x.value() as f32 * alpha);
                let are_nan = y.value().is_nan() && wanted.value().is_nan();
                assert!(y == wanted || are_nan, "{kernel}: {alpha} * {x} is {y}, not {wanted}");
            }
        });
    }
}

#[test]
fn sixteen_bit_results_round_to_nearest_even() {
    round_to_nearest_even(f16::from_bits, f16::from_f32, f16::EPSILON.to_f32());
    round_to_nearest_even(bf16::from_bits, bf16::from_f32, bf16::EPSILON.to_f32());
}
