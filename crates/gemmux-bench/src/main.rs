//! Compares gemmux with other matrix-multiplication libraries, and fits its cost models.
//!
//! Each module imports only those before it in this list: `input`, `report`, `measure`, `fixtures`,
//! `peers`, `suites`, `run`, `quantised`, `grouped`, `fit`.

mod fit;
mod fixtures;
mod grouped;
mod input;
mod measure;
mod peers;
mod quantised;
mod report;
mod run;
mod suites;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use input::settings::{Platform, Settings};
use report::{Report, text};
use run::{baseline, supervisor};

/// Compares gemmux with the fastest peer on each shape, and checks every result.
#[derive(Parser)]
#[command(after_help = "\
Examples:
  gemmux-bench cpu --dtype f32,f64 --threads 1,all --json cpu.json
  gemmux-bench cpu --suite decode --peers openblas
  gemmux-bench cuda --dtype bf16 --shape 4096x4096x4096:nt --sweep 8
  gemmux-bench cpu --baseline old/gemmux-bench
  gemmux-bench fit measure cpu --csv cpu.csv && gemmux-bench fit solve cpu.csv
  gemmux-bench chart cpu.json > cpu.svg")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Against OpenBLAS, MKL and BLIS, and with the `rust-peers` feature faer, gemm and
    /// matrixmultiply
    Cpu(Comparison),
    /// Against cuBLAS and cuBLASLt
    Cuda(Comparison),
    /// Against CLBlast
    Opencl(Comparison),
    /// Against CLBlast on the same GPU
    Vulkan(Comparison),
    /// A model's layers on Vulkan, against our other back ends and ggml's for Vulkan
    Layers(quantised::layers::Options),
    /// From and to host memory: against cuBLAS with its copies, cublasXt, and each device by name
    Host(Comparison),
    /// Quantised weights on the CPU, against ggml
    Quantised(quantised::against_ggml::Options),
    /// bf16 weights in 12 bits on the CPU, against plain and packed ones
    Lossless(quantised::Shapes),
    /// Grouped products on the CPU, against a loop over OpenBLAS, MKL, BLIS and our own products
    Grouped(grouped::Options),
    /// Fits the constants of a device's cost model to measured times
    #[command(subcommand)]
    Fit(fit::Step),
    /// Prints saved results as a Markdown table
    Table {
        /// Files written by --json
        #[arg(required = true)]
        files: Vec<PathBuf>,
    },
    /// Prints saved results as an SVG chart
    Chart {
        /// Files written by --json
        #[arg(required = true)]
        files: Vec<PathBuf>,
    },
}

#[derive(Args)]
struct Comparison {
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    baseline: baseline::Options,
}

/// Returns whether our side ran and was right in every case.
fn compare(platform: Platform, Comparison { settings, baseline }: Comparison) -> Result<bool> {
    let report = match &baseline.baseline {
        Some(program) => Some(baseline::run(platform, &settings, program, baseline.passes)?),
        None => supervisor::run(platform, &settings)?,
    };
    let Some(report) = report else { return Ok(true) };
    print!("{}", text::summary(&report));
    Ok(report.rows.iter().all(|row| row.failures.is_empty()))
}

fn run(command: Command) -> Result<bool> {
    match command {
        Command::Cpu(comparison) => return compare(Platform::Cpu, comparison),
        Command::Cuda(comparison) => return compare(Platform::Cuda, comparison),
        Command::Opencl(comparison) => return compare(Platform::Opencl, comparison),
        Command::Vulkan(comparison) => return compare(Platform::Vulkan, comparison),
        Command::Layers(options) => return quantised::layers::run(&options),
        Command::Host(comparison) => return compare(Platform::Host, comparison),
        Command::Quantised(options) => return quantised::against_ggml::run(&options),
        Command::Lossless(shapes) => return quantised::lossless::run(&shapes),
        Command::Grouped(options) => {
            for (name, value) in peers::blas::SHORT_SPINS {
                // SAFETY: no other thread has started yet.
                unsafe { std::env::set_var(name, value) };
            }
            return grouped::run(&options);
        }
        Command::Fit(step) => return fit::run(step),
        Command::Table { files } => print!("{}", report::markdown(&Report::load_all(&files)?)),
        Command::Chart { files } => println!("{}", report::chart(&Report::load_all(&files)?)),
    }
    Ok(true)
}

fn main() -> ExitCode {
    match run(Arguments::parse().command) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(cause) => {
            eprintln!("error: {cause:#}");
            ExitCode::FAILURE
        }
    }
}
