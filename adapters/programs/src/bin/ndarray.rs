//! Times three programs in ndarray, and loops of small `dot` calls.

#[cfg(feature = "gemmux-src")]
extern crate gemmux_src;

use std::hint::black_box;

use ndarray::{Array1, Array2, Axis};
use programs::{time, value};

fn matrix(rows: usize, cols: usize) -> Array2<f32> {
    Array2::from_shape_fn((rows, cols), |(row, col)| value(row * cols + col))
}

/// Returns the loss after ten steps of gradient descent on a network of two layers.
fn train(inputs: &Array2<f32>, targets: &Array2<f32>, mut weights: [Array2<f32>; 2]) -> f32 {
    let mut loss = 0.0;
    for _ in 0..10 {
        let hidden = inputs.dot(&weights[0]).mapv_into(|it| it.max(0.0));
        let error = hidden.dot(&weights[1]) - targets;
        let mut hidden_error = error.dot(&weights[1].t());
        hidden_error.zip_mut_with(&hidden, |error, &it| *error *= f32::from(it > 0.0));
        weights[1].scaled_add(-1e-6, &hidden.t().dot(&error));
        weights[0].scaled_add(-1e-6, &inputs.t().dot(&hidden_error));
        loss = error.pow2().sum();
    }
    loss
}

fn main() {
    let (inputs, targets) = (matrix(128, 784), matrix(128, 10));
    let weights = [matrix(784, 256), matrix(256, 10)];
    time("training", || train(&inputs, &targets, weights.clone()));

    let samples = matrix(20_000, 200);
    time("covariance", || {
        let centred = &samples - &samples.mean_axis(Axis(0)).expect("there are samples");
        centred.t().dot(&centred).diag().sum()
    });

    let positive = matrix(2000, 2000) + 0.5;
    time("power iteration", || {
        let (mut vector, mut norm) = (Array1::ones(2000), 1.0_f32);
        for _ in 0..20 {
            vector = positive.dot(&(vector / norm));
            norm = vector.dot(&vector).sqrt();
        }
        norm
    });

    let repeat = |product: &dyn Fn() -> f32| (0..1000).map(|_| product()).sum();
    for len in [32, 256, 4096] {
        let vector = Array1::from_shape_fn(len, value);
        time(&format!("vectors of {len}"), || repeat(&|| black_box(&vector).dot(&vector)));
    }
    for side in [3, 8, 16, 64] {
        let square = matrix(side, side);
        time(&format!("matrices of {side}"), || {
            repeat(&|| black_box(&square).dot(&square)[(1, 1)])
        });
    }
}
