//! Least squares on the logarithm of time, by the Levenberg-Marquardt method.
//!
//! The unknowns are the logarithms of each constant over its old value, so every constant stays
//! positive. The derivatives are forward differences, because a cost model is only piecewise smooth
//! and has no others. Nothing is random, so the same file always gives the same constants.

use anyhow::Result;
use levenberg_marquardt::{LeastSquaresProblem, LevenbergMarquardt};
use nalgebra::storage::Owned;
use nalgebra::{DMatrix, DVector, Dyn};
use rayon::prelude::*;

use super::samples::{Predict, Product};

/// Changing a constant by a factor of e costs as much as one time that is 10% off. This keeps the
/// old value of a constant that the times say nothing about.
const PRIOR_WEIGHT: f64 = 0.1;

/// An error that all kernels of a product have in common changes no choice, so most of it is forgiven.
const FORGIVEN_SHARE: f64 = 0.7;

const DIFFERENCE_STEP: f64 = 1e-3;

struct Objective<'a> {
    predict: Predict<'a>,
    products: &'a [Product],
    old: &'a [f64],
    log_ratios: DVector<f64>,
}

impl Objective<'_> {
    fn constants(&self, log_ratios: &DVector<f64>) -> Vec<f64> {
        self.old.iter().zip(log_ratios).map(|(old, log_ratio)| old * log_ratio.exp()).collect()
    }

    fn residuals_at(&self, log_ratios: &DVector<f64>) -> Result<DVector<f64>> {
        let (constants, mut residuals) = (self.constants(log_ratios), Vec::new());
        for product in self.products {
            // The choice is among the fastest kernels, so their errors count most.
            let best = product.times.iter().map(|it| it.1).fold(f64::INFINITY, f64::min);
            let errors = product.log_errors(&(self.predict)(product, &constants)?)?;
            let weights = Vec::from_iter(product.times.iter().map(|it| (best / it.1).powi(2)));
            let weighted = errors.iter().zip(&weights);
            let common = weighted.clone().map(|(error, weight)| error * weight).sum::<f64>()
                / weights.iter().sum::<f64>();
            residuals
                .extend(weighted.map(|(error, weight)| (error - FORGIVEN_SHARE * common) * weight));
        }
        residuals.extend(log_ratios.iter().map(|log_ratio| PRIOR_WEIGHT * log_ratio));
        Ok(residuals.into())
    }
}

impl LeastSquaresProblem<f64, Dyn, Dyn> for Objective<'_> {
    type ResidualStorage = Owned<f64, Dyn>;
    type JacobianStorage = Owned<f64, Dyn, Dyn>;
    type ParameterStorage = Owned<f64, Dyn>;

    fn set_params(&mut self, log_ratios: &DVector<f64>) {
        self.log_ratios.clone_from(log_ratios);
    }

    fn params(&self) -> DVector<f64> {
        self.log_ratios.clone()
    }

    fn residuals(&self) -> Option<DVector<f64>> {
        self.residuals_at(&self.log_ratios).ok()
    }

    fn jacobian(&self) -> Option<DMatrix<f64>> {
        let here = self.residuals()?;
        let column = |constant: usize| {
            let mut moved = self.log_ratios.clone();
            moved[constant] += DIFFERENCE_STEP;
            Some((self.residuals_at(&moved).ok()? - &here) / DIFFERENCE_STEP)
        };
        let columns: Option<Vec<_>> = (0..self.old.len()).into_par_iter().map(column).collect();
        Some(DMatrix::from_columns(&columns?))
    }
}

/// The constants that predict the products' times best, starting from the `old` ones.
pub fn fit(predict: Predict<'_>, products: &[Product], old: &[f64]) -> Result<Vec<f64>> {
    let start = Objective { predict, products, old, log_ratios: DVector::zeros(old.len()) };
    // All unknowns have one scale, and the first step changes none by more than a factor of e.
    let method = LevenbergMarquardt::new().with_scale_diag(false).with_stepbound(1.0);
    let (end, report) = method.with_tol(1e-5).with_patience(20).minimize(start);
    // If the model refused some constants, the search ended there, and this call says why.
    end.residuals_at(&end.log_ratios)?;
    if !report.termination.was_successful() {
        eprintln!("warning: the fit stopped before it converged: {:?}", report.termination);
    }
    Ok(end.constants(&end.log_ratios))
}

#[cfg(test)]
mod tests {
    use gemmux::tune::CostModel;
    use gemmux::{DType, Device, Workload};

    use super::*;
    use crate::fit::accuracy::Accuracy;
    use crate::input::shape::{self, Shape};

    /// Random shapes, whose best-ranked kernels take the times that these constants predict.
    fn synthetic(predict: Predict<'_>, constants: &[f64], count: usize, seed: u64) -> Vec<Product> {
        let product = |shape: Shape| {
            let workload = Workload::new(DType::F32, shape.m, shape.n, shape.k)
                .transpose_a(shape.a().transposed)
                .transpose_b(shape.b().transposed);
            let mut product = Product {
                shape: shape.to_string(),
                workload,
                quantised: [None; 2],
                times: Vec::new(),
            };
            product.times = predict(&product, constants).unwrap().into_iter().take(6).collect();
            product
        };
        shape::random(count, seed, 2048, 1).into_iter().map(product).collect()
    }

    #[test]
    fn a_roofline_is_recovered_from_noisy_times_and_an_unused_constant_stays() {
        let roofline = |product: &Product, values: &[f64]| {
            let (shape, &[launch, rate, bandwidth, _]) = (product.shape.parse::<Shape>()?, values)
            else {
                unreachable!()
            };
            let busy = f64::max(shape.operations() / rate, shape.elements() as f64 / bandwidth);
            Ok(vec![("only".into(), launch + busy)])
        };
        let (old, truth) = ([1e-6, 1e11, 1e9, 7.0], [3e-6, 4e10, 2e9, 7.0]);
        let (mut products, mut random) =
            (synthetic(&roofline, &truth, 300, 1), fastrand::Rng::with_seed(1));
        products.iter_mut().for_each(|product| product.times[0].1 *= 0.95 + 0.1 * random.f64());
        let new = fit(&roofline, &products, &old).unwrap();
        assert!(
            new.iter().zip(truth).all(|(new, truth)| (new / truth - 1.0).abs() < 0.02),
            "{new:?}"
        );
        assert_eq!(new, fit(&roofline, &products, &old).unwrap());
    }

    #[test]
    fn the_cpu_model_learns_perturbed_constants_well_enough_for_other_shapes() {
        let model = CostModel::new(&Device::open("cpu").unwrap()).unwrap();
        let predict = |it: &Product, values: &[f64]| Ok(model.predict(&it.workload, values)?);
        let old: Vec<_> = model.constants().into_iter().map(|(_, value)| value).collect();
        let mut random = fastrand::Rng::with_seed(2);
        let truth: Vec<_> = old.iter().map(|old| old * (0.6 + random.f64())).collect();
        let [fitted, held_out] = [1, 2].map(|seed| synthetic(&predict, &truth, 60, seed));
        let new = fit(&predict, &fitted, &old).unwrap();
        let [before, after, ideal] =
            [old, new, truth].map(|it| Accuracy::new(&predict, &held_out, &it).unwrap());
        assert!(before.median_error > 0.03 && after.median_error < 0.005, "{before:?} {after:?}");
        // Even the true constants have a regret, because kernels are ranked by their tier first.
        assert!(after.mean_regret < ideal.mean_regret + 0.002, "{after:?} {ideal:?}");
    }
}
