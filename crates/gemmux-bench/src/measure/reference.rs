//! Checking a sample of a result against f64.

use std::ops::Range;

use anyhow::{Result, ensure};
use gemmux::{DType, Precision};
use rayon::prelude::*;

use crate::input::data::{Placement, Values, parts_of, rounded};
use crate::input::shape::Shape;

const SAMPLES_PER_MATRIX: usize = 256;

/// At a large k the promised bound exceeds the values themselves, so an element must also be within
/// this share of its typical size. Peers are held to this bound alone.
const GROSS_ERROR: f64 = 0.01;

/// The steepest slope of `gelu_tanh`.
const GELU_SLOPE: f64 = 1.13;

/// Exact elements of the first copy's product, the corners among them.
///
/// Each part of a complex element is a column of its own, and a real sum of twice as many terms.
pub struct Reference {
    /// The type of one part.
    dtype: DType,
    row_len: usize,
    rows: Vec<SampledRow>,
}

struct SampledRow {
    /// The row is counted over the whole batch.
    index: usize,
    /// How many of its elements the product writes.
    len: usize,
    samples: Vec<Sample>,
}

struct Sample {
    col: usize,
    exact: f64,
    promised_error: f64,
    gross_error: f64,
}

/// Up to `count` indices below `len`: both ends, and random ones.
fn spread(len: usize, count: usize, random: &mut fastrand::Rng) -> Vec<usize> {
    if len <= count {
        return (0..len).collect();
    }
    [0, len - 1].into_iter().chain((2..count).map(|_| random.usize(1..len - 1))).collect()
}

fn gelu_tanh(x: f64) -> f64 {
    let inner = std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3));
    x / 2.0 * (1.0 + inner.tanh())
}

/// The sum of products, with the sums of their magnitudes and their squares. It is compensated, so
/// that it can judge f64 too.
fn dot(a: &[f64], b: &[f64]) -> [f64; 3] {
    let [mut sum, mut lost, mut magnitude, mut squares] = [0.0_f64; 4];
    for product in a.iter().zip(b).map(|(a, b)| a * b) {
        let next = sum + product;
        let added = next - sum;
        lost += (sum - (next - added)) + (product - added);
        sum = next;
        magnitude += product.abs();
        squares += product * product;
    }
    [sum + lost, magnitude, squares]
}

impl Reference {
    pub fn new(shape: &Shape, values: &Values, precision: Precision, epilogue: bool) -> Self {
        let (dtype, parts) = parts_of(values.dtype);
        let eps = if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        let narrowed = dtype == DType::F32 && precision == Precision::Fast;
        let bound = (shape.k + 8) as f64 * eps + if narrowed { 2.0_f64.powi(-9) } else { 0.0 };
        let sample = |col, [sum, magnitude, squares]: [f64; 3]| {
            let bias = if epilogue { values.at(col) } else { 0.0 };
            let (x, error) = (sum + bias, bound * (magnitude + bias.abs()));
            let gross_error = GROSS_ERROR * (x.abs() + squares.sqrt() + bias.abs());
            let (exact, promised_error) = match epilogue {
                true => (gelu_tanh(x), GELU_SLOPE * error + 8.0 * eps * x.abs()),
                false => (x, error),
            };
            Sample { col, exact, promised_error, gross_error }
        };
        let along_k = |start: usize, step: usize| -> Vec<f64> {
            let at = |index: usize| (start + index / parts * step) * parts + index % parts;
            (0..shape.k * parts).map(|index| values.at(at(index))).collect()
        };
        // What the values of A's row are multiplied by, for each part of the result.
        let factors = |col: usize, b: Vec<f64>| match b.as_chunks() {
            (pairs, _) if parts == 2 => vec![
                (2 * col, pairs.iter().flat_map(|&[re, im]| [re, -im]).collect()),
                (2 * col + 1, pairs.iter().flat_map(|&[re, im]| [im, re]).collect()),
            ],
            _ => vec![(col, b)],
        };

        let [a_start, b_start, _] = Placement::new(shape, 1).offsets(0);
        let ([a_row, a_col], [b_row, b_col]) = (shape.a().strides(), shape.b().strides());
        let row_count = shape.m.min((SAMPLES_PER_MATRIX / shape.n).clamp(16, 64));
        let mut random = fastrand::Rng::with_seed(3);
        let mut rows = Vec::new();
        for matrix in spread(shape.batch, 3, &mut random) {
            let (a, b) = (a_start + matrix * shape.a().len(), b_start + matrix * shape.b().len());
            let cols = spread(shape.n, SAMPLES_PER_MATRIX / row_count, &mut random);
            let cols: Vec<_> = cols
                .into_par_iter()
                .flat_map(|col| factors(col, along_k(b + col * b_col, b_row)))
                .collect();
            rows.par_extend(spread(shape.m, row_count, &mut random).into_par_iter().map(|row| {
                let a = along_k(a + row * a_row, a_col);
                let len = if shape.is_syrk { row + 1 } else { shape.n };
                let written = cols.iter().filter(|(col, _)| *col < len * parts);
                let samples = written.map(|(col, b)| sample(*col, dot(&a, b))).collect();
                SampledRow { index: matrix * shape.m + row, len, samples }
            }));
        }
        Self { dtype, row_len: shape.n, rows }
    }

    /// The sample's relative error in the Frobenius norm, or else the first wrong element.
    pub fn check(
        &self,
        read: impl Fn(Range<usize>) -> Result<Vec<f64>>,
        held_to_promise: bool,
    ) -> Result<f64> {
        let (mut error_squares, mut exact_squares) = (0.0, 0.0);
        for SampledRow { index, len, samples } in &self.rows {
            let row = read(index * self.row_len..index * self.row_len + len)?;
            if let Some(col) = row.iter().position(|value| value.is_nan()) {
                anyhow::bail!("wrong result: row {index}, column {col} is NaN or was not written");
            }
            for &Sample { col, exact, promised_error, gross_error } in samples {
                let slack =
                    if held_to_promise { promised_error.min(gross_error) } else { gross_error };
                let [low, high] = [exact - slack, exact + slack].map(|x| rounded(self.dtype, x));
                let found = row[col];
                ensure!(
                    (low..=high).contains(&found),
                    "wrong result: row {index}, column {col} is {found}, not {exact} +- {slack:.1e}"
                );
                // f16 may rightly overflow.
                if found.is_finite() {
                    error_squares += (found - exact).powi(2);
                    exact_squares += exact * exact;
                }
            }
        }
        Ok((error_squares / f64::max(exact_squares, f64::MIN_POSITIVE)).sqrt())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::input::data::Distribution;

    #[test]
    fn a_dropped_step_and_an_unwritten_element_are_caught() {
        let shape: Shape = "2x3x5x40:tn".parse().unwrap();
        let values = Values::new(DType::F32, Distribution::Normal);
        let reference = Reference::new(&shape, &values, Precision::Accurate, false);
        let [a, b, _] = Placement::new(&shape, 1).offsets(0);
        let element = |index: usize, terms: usize| -> f64 {
            let (a, b) = (a + index / 15 * 120 + index / 5 % 3, b + index / 15 * 200 + index % 5);
            let sum = (0..terms).map(|p| values.at(a + p * 3) * values.at(b + p * 5)).sum();
            rounded(DType::F32, sum)
        };
        let check = |element: &dyn Fn(usize) -> f64| {
            reference.check(|range| Ok(range.map(element).collect()), true)
        };
        assert!(check(&|index| element(index, 40)).unwrap() < 1e-7);
        assert!(check(&|index| element(index, 39)).is_err());
        assert!(check(&|index| if index == 29 { f64::NAN } else { element(index, 40) }).is_err());
    }
}
