//! A short benchmark of the default kernel, its likeliest rivals, and the platform's own library.

use std::time::Duration;

use anyhow::Result;
use gemmux::{AnyGemm, AnyTensor, DType, Device, Precision};
use serde_json::{Value, json};

use super::peers::Peer;
use crate::bench::{median_time, random};
use crate::shape::Shape;

const DTYPES: [DType; 4] = [DType::F32, DType::F64, DType::F16, DType::Bf16];

/// These are m, n and k of linear layers, whose B is transposed. The smaller come first.
const SIZES: [[usize; 3]; 6] =
    [[64, 64, 64], [256, 256, 256], [1, 4096, 4096], [32, 4096, 4096], [1024; 3], [4096; 3]];

/// A product is left out if the best rate so far would take longer over it.
const MAX_SECONDS: f64 = 0.3;
const BUDGET: Duration = Duration::from_millis(60);

/// The first kernels in the ranking are measured, and those that no measurement has yet ranked.
const FIRST_KERNELS: usize = 2;
const UNRANKED_KERNELS: [&str; 5] = ["accelerate", "sme", "pairs", "mps", "mps_graph"];

/// The rate in GFLOP/s, or why there is none.
fn outcome(shape: Shape, time: Result<Duration>) -> Value {
    match time {
        Ok(time) => ((shape.operations() / time.as_secs_f64() / 1e7).round() / 100.0).into(),
        Err(cause) => format!("{cause:#}").into(),
    }
}

/// Each kernel's outcome, the default first.
fn of_kernels(device: &Device, dtype: DType, shape: Shape) -> Result<Value> {
    let Shape { m, n, k, .. } = shape;
    let [a, b] = [m, n].map(|rows| device.upload_any(random(dtype, [1, rows, k])?.view()));
    let (a, b, mut c) = (a?, b?, device.upload_any(AnyTensor::zeros(dtype, [1, m, n])?.view())?);
    let (a, b) = (a.view(), b.view().t());
    let precision = if device.name() == "coreml" { Precision::Fast } else { Precision::Accurate };
    let product = AnyGemm::new(a, b).precision(precision).on(device);
    let default = product.plan(c.view())?;
    let mut rates = json!({});
    for (rank, kernel) in [default.kernel()].into_iter().chain(default.candidates()).enumerate() {
        let is_unranked = UNRANKED_KERNELS.iter().any(|name| kernel.ends_with(name));
        if (rank <= FIRST_KERNELS || is_unranked) && rates.get(&kernel).is_none() {
            let mut time = || {
                let plan = product.clone().kernel(&kernel).plan(c.view())?;
                median_time(
                    BUDGET,
                    || Ok(plan.run(a, b, None, c.view_mut())?),
                    || Ok(device.wait()?),
                )
            };
            rates[&kernel] = outcome(shape, time());
        }
    }
    Ok(rates)
}

pub fn measure(device: &Device, wanted: &[DType]) -> Value {
    let (peer, mut products) = (Peer::of(device), Vec::new());
    let has = |dtype: &DType| device.info().is_some_and(|info| info.dtypes.contains(dtype));
    for dtype in
        DTYPES.into_iter().filter(has).filter(|it| wanted.is_empty() || wanted.contains(it))
    {
        let mut best_rate = 1e7;
        for shape in SIZES.map(|[m, n, k]| Shape { batch: 1, m, n, k }) {
            if shape.operations() / best_rate > MAX_SECONDS {
                continue;
            }
            let kernels =
                of_kernels(device, dtype, shape).unwrap_or_else(|it| outcome(shape, Err(it)));
            let rates = kernels.as_object().into_iter().flat_map(|rates| rates.values());
            best_rate =
                rates.filter_map(Value::as_f64).fold(best_rate, |best, it| best.max(it * 1e9));
            let library = peer.as_ref().ok().and_then(|peer| peer.time(dtype, shape, BUDGET));
            products.push(json!({
                "dtype": dtype.name(),
                "shape": shape.to_string(),
                "kernels": kernels,
                "library": library.map(|time| outcome(shape, time)),
            }));
        }
    }
    let library = peer.map_or_else(|cause| format!("{cause:#}"), |peer| peer.name.into());
    json!({ "unit": "GFLOP/s", "library": library, "products": products })
}
