//! The comparison with ggml on GGUF's formats.

use anyhow::{Result, ensure};
use clap::Args;
use gemmux::{Gemm, Precision, Quantised, QuantisedView, View, ViewMut, WeightFormat};

use super::{Shapes, copies_for, normal_values, summarise, time_in_turn};
use crate::peers::ggml::Ggml;

/// This many rows are quantised, and then repeated. Errors are measured on them.
pub(super) const DISTINCT_ROWS: usize = 64;

#[derive(Args)]
pub struct Options {
    /// GGUF formats
    #[arg(long, value_delimiter = ',', default_value = "q4_0,q4_k,q6_k,q8_0")]
    format: Vec<WeightFormat>,
    #[command(flatten)]
    shapes: Shapes,
    /// Multiplies by the blocks as they are in a file, instead of by a repacked copy
    #[arg(long)]
    borrowed: bool,
}

/// The relative error in the Frobenius norm, on the first row's distinct elements.
pub(super) fn error(result: &[f32], x: &[f32], weights: &[f32], k: usize) -> f64 {
    let dot =
        |row: &[f32]| row.iter().zip(x).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum::<f64>();
    let pairs = weights.chunks(k).map(dot).zip(result);
    let (lost, all) = pairs.fold((0.0, 0.0), |(lost, all), (exact, &value)| {
        (lost + (exact - f64::from(value)).powi(2), all + exact * exact)
    });
    (lost / all).sqrt()
}

/// The seconds and the errors of ggml, `fast` and `accurate`.
fn measure(
    ggml: &Ggml,
    format: WeightFormat,
    [m, n, k]: [usize; 3],
    options: &Options,
) -> Result<[(f64, f64); 3]> {
    let distinct = ggml.quantise(format, &normal_values(DISTINCT_ROWS * k, 1), k)?;
    let mut blocks = distinct.repeat(n.div_ceil(DISTINCT_ROWS));
    blocks.truncate(distinct.len() / DISTINCT_ROWS * n);
    let (copies, x) = (copies_for([m, n, k], blocks.len()), normal_values(m * k, 2));
    let graphs =
        ggml.graphs((format, &blocks), (&x, [m, n, k]), (copies, gemmux::num_threads()))?;
    let stack = blocks.repeat(copies);
    let borrowed = QuantisedView::from_blocks(format, &stack, [copies, n, k])?;
    let repacked = Quantised::from_blocks(format, &stack, [copies, n, k])?;
    let stack = if options.borrowed { borrowed } else { repacked.view() };
    let decoded = stack.index(0)?.decode_rows(0..n.min(DISTINCT_ROWS))?.into_vec()?;

    let mut ours = [(); 2].map(|()| vec![0.0; m * n]);
    let seconds = time_in_turn(2 + graphs.len(), options.shapes.rounds, |side| {
        let Some(&precision) = [Precision::Fast, Precision::Accurate].get(side) else {
            return graphs[side - 2].run();
        };
        for copy in 0..copies {
            let product = Gemm::new(View::new(&x, [m, k])?, stack.index(copy)?.t());
            product.precision(precision).write_to(ViewMut::new(&mut ours[side], [m, n])?)?;
        }
        Ok(())
    })?;
    let results = ours.into_iter().chain(graphs.iter().map(|graph| graph.result()));
    let figures = |(seconds, result): (f64, Vec<f32>)| {
        (seconds / copies as f64, error(&result, &x, &decoded, k))
    };
    let mut sides = Vec::from_iter(seconds.into_iter().zip(results).map(figures));
    sides[2..].sort_by(|one, other| one.0.total_cmp(&other.0));
    Ok([sides[2], sides[0], sides[1]])
}

/// Prints a row for each product, and returns whether all our results were right.
pub fn run(options: &Options) -> Result<bool> {
    let ggml = Ggml::open()?;
    ensure!(ggml.is_vectorised(), "this ggml has no SIMD kernels: build it with GGML_NATIVE=ON");
    println!("{} thread(s); our speed is given over ggml's", gemmux::num_threads());
    println!("format            m x n x k   ggml us   error |  fast   error | accurate   error");
    let (mut of_fast, mut of_accurate, mut is_right) = (Vec::new(), Vec::new(), true);
    for &format in &options.format {
        for [m, n, k] in options.shapes.iter() {
            let [peer, fast, accurate] = measure(&ggml, format, [m, n, k], options)?;
            print!(
                "{format:<7}{:>20}{:>10.1}  {:.1e}",
                format!("{m}x{n}x{k}"),
                peer.0 * 1e6,
                peer.1
            );
            println!(
                " | {:5.2}  {:.1e} | {:8.2}  {:.1e}",
                peer.0 / fast.0,
                fast.1,
                peer.0 / accurate.0,
                accurate.1
            );
            of_fast.push(peer.0 / fast.0);
            of_accurate.extend((m == 1).then_some(peer.0 / accurate.0));
            is_right &= fast.1 < 0.02 && accurate.1 < 1e-4;
        }
    }
    summarise("fast", of_fast);
    summarise("accurate at one row", of_accurate);
    Ok(is_right)
}
