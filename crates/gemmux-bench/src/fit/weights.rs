//! Times every CUDA kernel for quantised weights, for a fit.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use gemmux::{AnyGemm, AnyOperand, AnyTensor, DType, Device, Precision, Quantised, WeightFormat};
use gemmux_quantised::{TILE_ROWS, Tiled};
use rayon::prelude::*;

use super::samples::{Sample, Samples};
use crate::fixtures::cuda::Gpu;
use crate::quantised::{Shapes, median, normal_values};

/// Weights repeat after this many rows, because quantising takes far longer than measuring.
const PERIOD: usize = 2 * TILE_ROWS;

/// A round has about this many operations, within the limits of its number of calls.
const ROUND_OPERATIONS: usize = 500_000_000_000;
const CALLS: (usize, usize) = (2, 24);

#[derive(Args)]
pub struct Options {
    /// Write the times here
    #[arg(long, value_name = "FILE")]
    csv: PathBuf,
    /// The products, as ACTIVATIONS:WEIGHTS with an optional :PRECISION. Both may be quantised
    #[arg(long, value_delimiter = ',', default_value = "bf16:gptq4,bf16:q4_k,int8:int8")]
    types: Vec<String>,
    /// Time only the kernels whose names contain this
    #[arg(long, default_value = "")]
    kernel: String,
    #[command(flatten)]
    shapes: Shapes,
}

/// A matrix whose rows are normal values that repeat.
fn quantised([rows, cols]: [usize; 2], format: WeightFormat) -> Result<Quantised> {
    let values = normal_values(PERIOD * cols, 1);
    let row = |index: usize| values[index % PERIOD * cols..][..cols].iter().map(|it| it / 50.0);
    if format == WeightFormat::Bf16In12 {
        let read = |index, bits: &mut [u16]| {
            bits.iter_mut().zip(row(index)).for_each(|(to, it)| *to = (it.to_bits() >> 16) as u16);
        };
        return Ok(Quantised::from_tiles(Tiled::lossless(&[rows, cols], read)?)?);
    }
    let period = Tiled::quantise(format, &[PERIOD, cols], |index, values| {
        values.iter_mut().zip(row(index)).for_each(|(to, value)| *to = value);
        anyhow::Ok(())
    })?;
    let repeat = |bytes: &mut [u8]| {
        let chunks = bytes.chunks_mut(period.bytes().len());
        chunks.for_each(|chunk| chunk.copy_from_slice(&period.bytes()[..chunk.len()]));
        anyhow::Ok(())
    };
    let bytes = period.layout().tile_offset(rows.next_multiple_of(TILE_ROWS));
    // SAFETY: whole tiles of this layout are repeated, as many as the shape has.
    let tiled = unsafe { Tiled::copied(format, period.layout(), (&[rows, cols], bytes), repeat) };
    Ok(Quantised::from_tiles(tiled?)?)
}

enum Activations {
    Plain(AnyTensor),
    Quantised(Quantised),
}

impl Activations {
    /// The activations on the device, and the values of their last row.
    fn new(device: &Device, name: &str, [m, k]: [usize; 2]) -> Result<(Self, Vec<f64>)> {
        if let Ok(format) = name.parse() {
            let codes = quantised([m, k], format)?;
            let last = codes.view().decode_rows(m - 1..m)?.to_vec()?;
            return Ok((
                Self::Quantised(codes.to(device)?),
                last.into_iter().map(f64::from).collect(),
            ));
        }
        let period = normal_values(PERIOD * k + 1, 2);
        let values = period.iter().cycle().take(m * k).map(|&it| f64::from(it));
        let plain = AnyTensor::from_values(name.parse::<DType>()?, [m, k], values)?;
        let last = plain.view().index(0, m - 1)?.to_host()?.values()?.collect();
        Ok((Self::Plain(device.upload_any(plain.view())?), last))
    }

    fn operand(&self) -> AnyOperand<'_> {
        match self {
            Self::Plain(tensor) => tensor.view().into(),
            Self::Quantised(codes) => codes.view().into(),
        }
    }
}

/// One layer's weights, as copies on the GPU that exceed its cache, and as their distinct rows.
struct Layer {
    copies: Vec<Quantised>,
    rows: Vec<f32>,
}

impl Layer {
    fn new(gpu: &Gpu, device: &Device, shape: [usize; 2], format: WeightFormat) -> Result<Self> {
        let weights = quantised(shape, format)?;
        let count = (3 * gpu.l2_bytes).div_ceil(weights.bytes()).min(CALLS.1);
        let copies = (0..count).map(|_| weights.to(device)).collect::<gemmux::Result<_>>()?;
        Ok(Self { copies, rows: weights.view().decode_rows(0..PERIOD.min(shape[0]))?.to_vec()? })
    }

    /// Compares one row of a result with f64. Weights and results may be rounded to 8 bits.
    fn check(&self, activations: &[f64], found: &AnyTensor) -> Result<()> {
        let dot = |row: &[f32]| row.iter().zip(activations).map(|(&w, x)| f64::from(w) * x).sum();
        let exact: Vec<f64> = self.rows.chunks(activations.len()).map(dot).collect();
        let slack = exact.iter().fold(0.0, |most, it| it.abs().max(most)) / 64.0;
        for (col, (found, exact)) in found.values()?.zip(exact.iter().cycle()).enumerate() {
            ensure!((found - exact).abs() <= slack, "column {col} is {found}, not {exact}");
        }
        Ok(())
    }
}

/// Returns whether every kernel ran and was right.
pub fn measure(options: &Options) -> Result<bool> {
    let gpu = Gpu::open(0)?;
    // SAFETY: the stream is in the primary context and outlives the device, and every graph is
    // replayed on it while its plan lives.
    let device = unsafe { Device::from_cuda_stream(0, gpu.stream().cast()) }?;
    let method = "median of rounds by CUDA events around a replayed graph, over copies that exceed \
                  the L2 cache; normal data; results checked";
    let (mut samples, mut is_right) = (Samples::new(&device, method.into(), Vec::new()), true);
    for types in &options.types {
        let (dtype, weights) = types.split_once(':').context("give two types, as in bf16:q4_k")?;
        let (weights, precision) = weights.split_once(':').unwrap_or((weights, "accurate"));
        let (format, mode): (_, Precision) = (weights.parse()?, precision.parse()?);
        for &(n, k) in &options.shapes.layer {
            let layer = Layer::new(&gpu, &device, [n, k], format)?;
            for &m in &options.shapes.rows {
                let activations = Activations::new(&device, dtype, [m, k])?;
                let shape = format!("{m}x{n}x{k}:nt");
                let mut times = Vec::new();
                for (kernel, seconds) in sweep(&gpu, options, &layer, &activations, mode)? {
                    match seconds {
                        Ok(seconds) => times.push((kernel, seconds)),
                        Err(cause) => {
                            println!("{types} {shape}: {kernel} failed: {cause:#}");
                            is_right = false;
                        }
                    }
                }
                let best = times.iter().min_by(|a, b| a.1.total_cmp(&b.1));
                if let Some(((_, chosen), (name, best))) = times.first().zip(best) {
                    let [chosen, best] = [chosen, best].map(|seconds| seconds * 1e6);
                    println!("{types} {shape}: {chosen:.1} us, and at best {best:.1} with {name}");
                }
                samples.rows.extend(times.into_iter().map(|(kernel, seconds)| Sample {
                    shape: shape.clone(),
                    dtype: dtype.into(),
                    weights: Some(weights.into()),
                    precision: precision.into(),
                    kernel,
                    seconds,
                }));
                samples.save(&options.csv)?;
            }
        }
    }
    Ok(is_right)
}

/// Each candidate's time, in the order of their ranks.
fn sweep(
    gpu: &Gpu,
    options: &Options,
    layer: &Layer,
    (x, last_row): &(Activations, Vec<f64>),
    precision: Precision,
) -> Result<Vec<(String, Result<f64>)>> {
    let gemm = AnyGemm::new(x.operand(), layer.copies[0].t()).precision(precision);
    let mut c = gemm.compute()?;
    let operations = 2 * c.shape().iter().product::<usize>() * last_row.len();
    let calls = (ROUND_OPERATIONS / operations).clamp(CALLS.0, CALLS.1);
    let mut names = gemm.plan(c.view())?.candidates();
    // Weights that are decoded first have all the dense kernels as candidates.
    names.truncate(names.iter().take_while(|it| it.starts_with("quantised")).count().max(1));
    names.retain(|name| name.contains(&options.kernel));
    let plans: Vec<_> = names.par_iter().map(|it| gemm.clone().kernel(it).plan(c.view())).collect();
    let time = |plan: gemmux::Result<gemmux::AnyPlan>| {
        let (plan, last) = (plan?, c.shape()[0] - 1);
        // This clears what the previous kernel wrote.
        gemm.clone().alpha(0.0).write_to(c.view_mut())?;
        let mut call = |nth: usize| {
            let weights = layer.copies[nth % layer.copies.len()].t();
            anyhow::Ok(plan.run(x.operand(), weights, None, c.view_mut())?)
        };
        call(0)?;
        let calls = calls.next_multiple_of(layer.copies.len().min(calls));
        let graph = gpu.capture(|| (0..calls).try_for_each(&mut call))?;
        let round = |_| gpu.replay(&graph).and_then(|()| gpu.time(|| gpu.replay(&graph)));
        let mut rounds = (0..options.shapes.rounds).map(round).collect::<Result<Vec<_>>>()?;
        layer.check(last_row, &c.view().index(0, last)?.to_host()?)?;
        Ok(median(&mut rounds) / calls as f64)
    };
    Ok(names.into_iter().zip(plans.into_iter().map(time)).collect())
}
