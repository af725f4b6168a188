//! A device's cost model, as `gemmux-bench fit` sees it.

use std::sync::Arc;

use super::{as_kernels_see_it, one_backend};
use crate::WeightFormat;
use crate::api::{Device, Workload};
use crate::backend::Backend;
use crate::error::{Result, bail};
use crate::format::Quantisation;
use crate::host::float::in_default_mode;

/// The model that predicts the times of a device's kernels, with constants that a fit can vary.
///
/// The names and the number of the constants change between releases.
pub struct CostModel(Arc<dyn Backend>);

impl CostModel {
    /// The model of one named device. It doesn't start the device.
    pub fn new(device: &Device) -> Result<Self> {
        one_backend(device).map(Self)
    }

    /// The name and the built-in value of each constant.
    pub fn constants(&self) -> Vec<(&'static str, f64)> {
        self.0.ranking().constants()
    }

    /// The name and the predicted seconds of each kernel that can run the workload, starting with
    /// the one that the device would choose. `values` replaces the [constants](Self::constants).
    pub fn predict(&self, workload: &Workload, values: &[f64]) -> Result<Vec<(String, f64)>> {
        self.predict_quantised(workload, [None; 2], values)
    }

    /// As [`predict`](Self::predict), with A or B in a quantised format whose rows are along k.
    pub fn predict_quantised(
        &self,
        workload: &Workload,
        formats: [Option<WeightFormat>; 2],
        values: &[f64],
    ) -> Result<Vec<(String, f64)>> {
        let count = self.constants().len();
        if values.len() != count || !values.iter().all(|&it| it > 0.0 && it.is_finite()) {
            bail!(InvalidArgument, "the model needs {count} positive constants, not {values:?}");
        }
        let [a, b] = formats.map(|it| it.map(|it| Quantisation::usual(it, workload.sizes[2])));
        let quantised = [a.transpose()?, b.transpose()?];
        let problem = as_kernels_see_it(workload, &self.0)?.quantised_problem(quantised)?;
        let candidates = in_default_mode(|| self.0.ranking().candidates(&problem, Some(values)));
        Ok(candidates.into_iter().map(|it| (it.name, it.seconds)).collect())
    }
}
