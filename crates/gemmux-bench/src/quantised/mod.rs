//! Products by a model's weights, each on weights that are not in a cache.

pub mod against_ggml;
pub mod layers;
pub mod lossless;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;

/// A round passes over copies of the weights that take this much, so that none stays in a cache.
const COLD_BYTES: usize = 160 << 20;

/// A round has fewer copies if they would take more operations than this.
const ROUND_OPERATIONS: usize = 20_000_000_000;

#[derive(Args)]
pub struct Shapes {
    /// The rows of activations
    #[arg(long, value_delimiter = ',', value_parser = count, default_value = "1,4,16,64,512")]
    pub rows: Vec<usize>,
    /// The weights' shapes, as OUTPUTSxINPUTS
    #[arg(long, value_delimiter = ',', value_parser = layer, default_value = "4096x4096,14336x4096,4096x14336,1536x1536")]
    pub layer: Vec<(usize, usize)>,
    /// Each figure is the median of this many rounds, which the sides take in turn
    #[arg(long, value_parser = count, default_value_t = 7)]
    pub rounds: usize,
}

pub fn count(text: &str) -> Result<usize> {
    Ok(text.parse::<std::num::NonZero<usize>>()?.get())
}

fn layer(text: &str) -> Result<(usize, usize)> {
    let (n, k) = text.split_once('x').context("give two sizes, as in 4096x4096")?;
    Ok((count(n)?, count(k)?))
}

impl Shapes {
    /// Each m, n and k.
    fn iter(&self) -> impl Iterator<Item = [usize; 3]> {
        self.layer.iter().flat_map(|&(n, k)| self.rows.iter().map(move |&m| [m, n, k]))
    }
}

fn copies_for([m, n, k]: [usize; 3], bytes: usize) -> usize {
    COLD_BYTES.div_ceil(bytes).min(ROUND_OPERATIONS.div_ceil(2 * m * n * k)).min(512)
}

pub fn normal_values(len: usize, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| (0..12).map(|_| random.f32() - 0.5).sum()).collect()
}

pub fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median seconds of each side's rounds, after one round to warm up.
pub fn time_in_turn(
    sides: usize,
    rounds: usize,
    mut run: impl FnMut(usize) -> Result<()>,
) -> Result<Vec<f64>> {
    let mut seconds = vec![Vec::new(); sides];
    for _ in 0..=rounds {
        for (side, seconds) in seconds.iter_mut().enumerate() {
            // The previous side's threads stop spinning meanwhile.
            std::thread::sleep(Duration::from_millis(10));
            let start = Instant::now();
            run(side)?;
            seconds.push(start.elapsed().as_secs_f64());
        }
    }
    Ok(seconds.iter_mut().map(|seconds| median(&mut seconds[1..])).collect())
}

pub fn summarise(name: &str, mut ratios: Vec<f64>) {
    if !ratios.is_empty() {
        let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
        let median = median(&mut ratios);
        println!("{name}: geometric mean {mean:.2}, median {median:.2}, worst {:.2}", ratios[0]);
    }
}
