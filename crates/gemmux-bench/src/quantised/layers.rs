//! A model's layers on a GPU, against our other back ends for the same GPU and ggml's for Vulkan.

use anyhow::{Result, ensure};
use clap::Args;
use gemmux::{
    AnyGemm, AnyOperand, AnyTensor, AnyView, DType, Device, Quantised, WeightFormat, f16,
};

use super::against_ggml::{DISTINCT_ROWS, error};
use super::{COLD_BYTES, Shapes, median, normal_values, summarise};
use crate::measure::compare::seconds_of;
use crate::peers::ggml::Ggml;

/// A round has about this many products, so that the last wait counts for little, or as many as have
/// this many operations.
const ROUND_PRODUCTS: usize = 256;
const ROUND_OPERATIONS: usize = 1 << 41;

#[derive(Args)]
pub struct Options {
    /// Our device
    #[arg(long, default_value = "vulkan")]
    device: String,
    /// Other devices of ours, and `ggml`
    #[arg(long, value_delimiter = ',', default_value = "cuda")]
    peers: Vec<String>,
    /// The weights: f16, f32, or a quantised format, which has f16 activations
    #[arg(long, value_delimiter = ',', default_value = "f16,q4_k")]
    format: Vec<String>,
    #[command(flatten)]
    shapes: Shapes,
    /// Also times this many of our best-ranked kernels
    #[arg(long, default_value_t = 0)]
    sweep: usize,
    /// Gives each copy of the weights its own result, as ggml has, so that a GPU may overlap products
    #[arg(long)]
    independent: bool,
}

/// One matrix of weights, whose first rows repeat.
struct Layer {
    dtype: DType,
    format: Option<WeightFormat>,
    /// The values of the first rows.
    distinct: Vec<f32>,
    /// The matrix as a GGUF file would hold it.
    bytes: Vec<u8>,
}

/// The copies of a layer on one device.
enum Copies {
    Plain(AnyTensor),
    Quantised(Quantised),
}

fn encoded(values: &[f32], dtype: DType) -> Vec<u8> {
    match dtype {
        DType::F16 => values.iter().flat_map(|&it| f16::from_f32(it).to_le_bytes()).collect(),
        _ => bytemuck::cast_slice(values).into(),
    }
}

fn upload(device: &Device, (dtype, bytes): (DType, &[u8]), shape: &[usize]) -> Result<AnyTensor> {
    Ok(device.upload_any(AnyView::new(dtype, bytes, shape)?)?)
}

impl Layer {
    fn new(name: &str, [n, k]: [usize; 2]) -> Result<Self> {
        let mut distinct = normal_values(DISTINCT_ROWS * k, 1);
        let (dtype, format) = name
            .parse()
            .map_or_else(|_| name.parse().map(|it| (DType::F16, Some(it))), |it| Ok((it, None)))?;
        ensure!(matches!(dtype, DType::F16 | DType::F32), "plain weights must be f16 or f32");
        let rows = match format {
            None => encoded(&distinct, dtype),
            Some(format) => {
                let blocks = Ggml::open()?.quantise(format, &distinct, k)?;
                let weights = Quantised::from_blocks(format, &blocks, [DISTINCT_ROWS, k])?;
                distinct = weights.view().decode_rows(0..DISTINCT_ROWS)?.into_vec()?;
                blocks
            }
        };
        let mut bytes = rows.repeat(n.div_ceil(DISTINCT_ROWS));
        bytes.truncate(rows.len() / DISTINCT_ROWS * n);
        distinct.truncate(n * k);
        Ok(Self { dtype, format, distinct, bytes })
    }

    fn copies(&self) -> usize {
        COLD_BYTES.div_ceil(self.bytes.len()).min(ROUND_PRODUCTS)
    }

    fn on(&self, device: &Device, [n, k]: [usize; 2]) -> Result<Copies> {
        let (stack, shape) = (self.bytes.repeat(self.copies()), [self.copies(), n, k]);
        Ok(match self.format {
            None => Copies::Plain(upload(device, (self.dtype, &stack), &shape)?),
            Some(format) => {
                Copies::Quantised(Quantised::from_blocks(format, &stack, shape)?.to(device)?)
            }
        })
    }
}

impl Copies {
    fn get(&self, copy: usize) -> Result<AnyOperand<'_>> {
        Ok(match self {
            Self::Plain(stack) => stack.view().index(0, copy)?.t().into(),
            Self::Quantised(stack) => stack.view().index(copy)?.t().into(),
        })
    }
}

/// Each side's name and its seconds for one product. The first is ours, and the peers follow.
fn measure(
    options: &Options,
    (layer, devices): (&Layer, &[(Device, Copies)]),
    sizes @ [m, n, k]: [usize; 3],
) -> Result<Vec<(String, f64)>> {
    let (values, copies) = (normal_values(DISTINCT_ROWS.min(m) * k, 2), layer.copies());
    let values = &values.repeat(m.div_ceil(DISTINCT_ROWS))[..m * k];
    let passes = (ROUND_PRODUCTS.min(ROUND_OPERATIONS / (2 * m * n * k)) / copies).max(1);
    let inputs = devices
        .iter()
        .map(|(device, _)| upload(device, (layer.dtype, &encoded(values, layer.dtype)), &[m, k]));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let mut sides = Vec::new();
    for (index, ((device, weights), x)) in devices.iter().zip(&inputs).enumerate() {
        let product = AnyGemm::new(x.view(), weights.get(0)?);
        let side = |product: AnyGemm<'_>| -> Result<_> {
            let count = if options.independent { copies } else { 1 };
            let results = (0..count)
                .map(|_| product.clone().compute())
                .collect::<gemmux::Result<Vec<_>>>()?;
            Ok((device, weights, x, product.plan(results[0].view())?, results))
        };
        sides.push(side(product.clone())?);
        let candidates = if index == 0 { sides[0].3.candidates() } else { Vec::new() };
        for kernel in candidates.iter().take(options.sweep).skip(1) {
            sides.push(side(product.clone().kernel(kernel))?);
        }
    }
    let swept = sides.len() - devices.len();
    let wants_ggml = options.peers.iter().any(|it| it == "ggml") && layer.dtype == DType::F16;
    let ggml = wants_ggml.then(Ggml::open).transpose()?;
    let graph = ggml
        .as_ref()
        .map(|it| it.vulkan_graph((layer.format, &layer.bytes), (values, sizes), copies));
    let graph = graph.transpose()?;
    let count = sides.len() + usize::from(wants_ggml);
    let mut run = |side: usize, passes: usize| {
        let Some((device, weights, x, plan, y)) = sides.get_mut(side) else {
            return graph.iter().try_for_each(|it| it.run_times(passes));
        };
        for copy in (0..copies).cycle().take(copies * passes) {
            let own = copy % y.len();
            plan.run(x.view(), weights.get(copy)?, None, y[own].view_mut())?;
        }
        Ok(device.wait()?)
    };
    let mut rounds = vec![Vec::new(); count];
    for side in (0..count).cycle().take(count * options.shapes.rounds) {
        // The GPU takes a while to switch from the last side's context.
        run(side, 1)?;
        rounds[side].push(seconds_of(|| run(side, passes))?);
    }
    let seconds = Vec::from_iter(rounds.iter_mut().map(|it| median(it)));
    let mut names = Vec::new();
    for (device, _, _, plan, y) in &sides {
        let first_row =
            Vec::from_iter(y[0].view().index(0, 0)?.to_host()?.values()?.map(|it| it as f32));
        let error = error(&first_row, values, &layer.distinct, k);
        ensure!(
            error < if layer.dtype == DType::F16 { 2e-3 } else { 1e-5 },
            "{} is off by {error:.1e}",
            plan.kernel()
        );
        names.push(if names.len() <= swept { plan.kernel() } else { device.name().into() });
    }
    let of_ggml = graph.map(|it| error(&it.result(), values, &layer.distinct, k));
    names.extend(of_ggml.map(|error| format!("ggml (error {error:.0e})")));
    let mut figures = Vec::from_iter(
        names.into_iter().zip(seconds.iter().map(|it| it / (copies * passes) as f64)),
    );
    figures[1..].rotate_left(swept);
    Ok(figures)
}

/// Prints a row for each product. A wrong result of ours is an error.
pub fn run(options: &Options) -> Result<bool> {
    let names =
        [&options.device].into_iter().chain(options.peers.iter().filter(|it| *it != "ggml"));
    let peers = Vec::from_iter(
        names.clone().skip(1).chain(options.peers.iter().filter(|it| *it == "ggml")),
    );
    for format in &options.format {
        let mut ratios = vec![Vec::new(); peers.len()];
        for &(n, k) in &options.shapes.layer {
            let layer = Layer::new(format, [n, k])?;
            let on = |name: &String| {
                Device::open(name)
                    .map_err(Into::into)
                    .and_then(|it| Ok((it.clone(), layer.on(&it, [n, k])?)))
            };
            let devices = names.clone().map(on).collect::<Result<Vec<_>>>()?;
            for &m in &options.shapes.rows {
                let figures = measure(options, (&layer, &devices), [m, n, k])?;
                let cells = Vec::from_iter(
                    figures.iter().map(|(name, seconds)| format!("{name} {:.1}", seconds * 1e6)),
                );
                println!("{format} {m}x{n}x{k}, us: {}", cells.join("; "));
                let of_peers = figures[1..]
                    .iter()
                    .take(devices.len() - 1 + usize::from(layer.dtype == DType::F16));
                ratios
                    .iter_mut()
                    .zip(of_peers)
                    .for_each(|(all, peer)| all.push(peer.1 / figures[0].1));
            }
        }
        peers
            .iter()
            .zip(ratios)
            .for_each(|(peer, ratios)| summarise(&format!("{format} over {peer}"), ratios));
    }
    Ok(true)
}
