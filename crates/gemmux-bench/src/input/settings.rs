//! What to measure, and how.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use gemmux::{DType, Precision};

use super::data::Distribution;
use super::generator::{Limits, generate};
use super::shape::{self, Shape};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Platform {
    Cpu,
    Cuda,
    Opencl,
    Vulkan,
    Metal,
    #[value(skip)]
    Host,
}

impl Platform {
    /// The name of its command, and of its back end unless it is `Host`.
    pub fn name(self) -> String {
        if self == Self::Host { "host".into() } else { spelling(&self) }
    }
}

/// How a value is written on the command line.
pub fn spelling(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Statistic {
    Median,
    /// For a machine that other programs disturb
    Min,
}

impl Statistic {
    /// Picks the figure from a list that is not empty.
    pub fn pick<T>(self, mut items: Vec<T>, seconds: impl Fn(&T) -> f64) -> T {
        items.sort_by(|a, b| seconds(a).total_cmp(&seconds(b)));
        items.swap_remove(if self == Self::Median { items.len() / 2 } else { 0 })
    }
}

#[derive(Args, Clone)]
pub struct Settings {
    /// f32, f64, f16, bf16, and on the CPU c64 or c128. There the peer of a 16-bit type is our own f32
    #[arg(long, value_delimiter = ',', default_value = "f32")]
    pub dtype: Vec<DType>,
    /// Keep these suites, such as square,model
    #[arg(long, value_delimiter = ',')]
    suite: Vec<String>,
    /// Keep the shapes whose description or sizes contain one of these
    #[arg(long, value_delimiter = ',', value_name = "TEXT")]
    only: Vec<String>,
    /// Measure the shapes of a CSV file with the columns suite,what,batch,m,n,k,layout
    #[arg(long, value_name = "FILE")]
    shapes: Option<PathBuf>,
    /// Measure these shapes
    #[arg(long, value_delimiter = ',', value_name = "[BATCHx]MxNxK[:LAYOUT]")]
    shape: Vec<Shape>,
    /// Measure N shapes with log-uniform sizes: up to 2048 on the CPU, and up to 16384 on a GPU,
    /// where every other one has multiples of 64
    #[arg(long, value_name = "N")]
    pub random: Option<usize>,
    /// Measure N shapes from published models' layers, gradients and attention, and of arbitrary sizes
    #[arg(long, value_name = "N")]
    pub generated: Option<usize>,
    /// The seed of --random and --generated
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Use only these peers, or `none`
    #[arg(long, value_delimiter = ',', value_parser = PEERS)]
    pub peers: Vec<String>,
    /// accurate, strict or fast. With fast, cuBLAS may use TF32
    #[arg(long, default_value = "accurate")]
    pub precision: Precision,
    /// Make our side batch-invariant. The peer gemmux-default is then our side without that
    #[arg(long)]
    pub invariant: bool,
    /// Add a bias and apply gelu_tanh. Of the peers, only cuBLASLt does that
    #[arg(long)]
    pub epilogue: bool,
    /// CPU: multiply each shape's smaller operand by its transpose, into the lower triangle
    #[arg(long, conflicts_with = "epilogue")]
    pub syrk: bool,
    /// The operands' values
    #[arg(long, value_enum, default_value = "normal")]
    pub data: Distribution,
    /// Force this kernel of ours, or else the best-ranked one whose name contains this
    #[arg(long, value_name = "NAME")]
    pub kernel: Option<String>,
    /// Also time our N best-ranked kernels (with --kernel, among those that it matches)
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub sweep: usize,
    /// Call `Gemm::write_to` each time, instead of a plan
    #[arg(long)]
    pub no_plan: bool,
    /// Compile nothing ahead, and print how long each plan took to make
    #[arg(long)]
    pub first_use: bool,
    /// The timed rounds of each side
    #[arg(long, default_value = "7")]
    pub rounds: NonZeroUsize,
    /// The figure taken from the rounds
    #[arg(long, value_enum, default_value = "median")]
    pub statistic: Statistic,
    /// CPU: the threads of both sides, each a number or `all`
    #[arg(long, value_delimiter = ',', default_value = "1,all", value_parser = thread_count)]
    pub threads: Vec<usize>,
    /// CPU: hold both sides to AVX2, which leaves out the Rust peers
    #[arg(long)]
    pub avx2: bool,
    /// GPU: the N of the device's name
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub gpu: usize,
    /// Host: our side's device
    #[arg(long, default_value = "auto")]
    pub device: String,
    /// Host: the most of each GPU's memory that our side may use
    #[arg(long, value_name = "MIB")]
    pub memory_limit: Option<u64>,
    /// Give up on a shape when one step of it takes this long
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    pub timeout: u64,
    /// Save the results here, after each row
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Measure the default list of shapes too, beside those that are asked for
    #[arg(skip)]
    pub keeps_default_shapes: bool,
    /// Be the worker process, starting at this case
    #[arg(long, hide = true)]
    pub worker_from: Option<usize>,
}

const PEERS: [&str; 14] = [
    "none",
    "openblas",
    "mkl",
    "blis",
    "faer",
    "gemm",
    "matrixmultiply",
    "gemmux-f32",
    "gemmux-default",
    "cublas",
    "cublaslt",
    "cublasxt",
    "clblast",
    "members",
];

pub fn thread_count(text: &str) -> Result<usize> {
    Ok(match text {
        "all" => std::thread::available_parallelism()?.get(),
        _ => text.parse::<NonZeroUsize>().context("use a positive number or `all`")?.get(),
    })
}

/// One row of the results.
#[derive(Clone)]
pub struct Case {
    pub shape: Shape,
    pub dtype: DType,
    /// The CPU's threads, or `None` on a GPU.
    pub threads: Option<usize>,
}

impl Settings {
    pub fn wants(&self, peer: &str) -> bool {
        self.peers.is_empty() || self.peers.iter().any(|wanted| wanted == peer)
    }

    /// The settings of the peer `gemmux-default`.
    pub fn without_invariance(&self) -> Self {
        Self { invariant: false, kernel: None, sweep: 0, ..self.clone() }
    }

    pub fn lists_shapes(&self) -> bool {
        !self.shape.is_empty() || self.shapes.is_some()
    }

    /// The name of the one device that a platform other than `Host` measures.
    pub fn device_name(&self, platform: Platform) -> String {
        match platform {
            Platform::Cpu => platform.name(),
            _ => format!("{}:{}", platform.name(), self.gpu),
        }
    }

    /// The cases are ordered by threads, then by type, and then by shape.
    pub fn cases(&self, platform: Platform) -> Result<Vec<Case>> {
        let shapes = self.chosen_shapes(platform)?;
        let mut thread_counts = match platform {
            Platform::Cpu => self.threads.iter().copied().map(Some).collect(),
            _ => vec![None],
        };
        thread_counts.dedup();
        let mut cases = Vec::new();
        for threads in thread_counts {
            for &dtype in &self.dtype {
                let is_real = matches!(dtype, DType::F32 | DType::F64 | DType::F16 | DType::Bf16);
                ensure!(
                    is_real || dtype.is_complex() && platform == Platform::Cpu && !self.epilogue,
                    "{dtype} can't be compared here: use f32, f64, f16 or bf16, or on the CPU c64 or c128 without an epilogue"
                );
                cases.extend(shapes.iter().cloned().map(|shape| Case { shape, dtype, threads }));
            }
        }
        Ok(cases)
    }

    fn chosen_shapes(&self, platform: Platform) -> Result<Vec<Shape>> {
        let on_cpu = platform == Platform::Cpu;
        let mut shapes = self.shape.clone();
        if let Some(path) = &self.shapes {
            let read = || shape::parse_csv(&std::fs::read(path)?);
            shapes.extend(read().with_context(|| path.display().to_string())?);
        }
        if let Some(count) = self.random {
            let (largest, multiple) = if on_cpu { (2048, 1) } else { (16384, 64) };
            shapes.extend(shape::random(count, self.seed, largest, multiple));
        }
        if let Some(count) = self.generated {
            shapes.extend(generate(
                count,
                self.seed,
                if on_cpu { Limits::CPU } else { Limits::GPU },
            ));
        }
        if self.keeps_default_shapes
            || (!self.lists_shapes() && self.random.or(self.generated).is_none())
        {
            shapes.extend(shape::parse_csv(if on_cpu {
                shape::CPU_LIST
            } else {
                shape::GPU_LIST
            })?);
        }
        let mut suites: Vec<_> = shapes.iter().map(|shape| shape.suite.as_str()).collect();
        suites.dedup();
        for suite in &self.suite {
            let known = suites.contains(&suite.as_str());
            ensure!(known, "there is no suite {suite:?}: use {}", suites.join(", "));
        }
        shapes.retain(|shape| {
            let text = format!("{} {shape}", shape.what);
            (self.suite.is_empty() || self.suite.contains(&shape.suite))
                && (self.only.is_empty() || self.only.iter().any(|part| text.contains(part)))
        });
        if self.syrk {
            ensure!(on_cpu, "--syrk is only for the CPU");
            shapes = shapes.iter().filter_map(Shape::as_syrk).collect();
        }
        ensure!(!shapes.is_empty(), "no shape is left to measure");
        Ok(shapes)
    }

    /// The settings that differ from the standard method, in words.
    pub fn variations(&self) -> Vec<String> {
        let variations = [
            (self.precision != Precision::Accurate).then(|| self.precision.to_string()),
            self.invariant.then(|| "invariant".into()),
            self.syrk.then(|| "syrk".into()),
            self.epilogue.then(|| "bias + gelu_tanh".into()),
            (self.data != Distribution::Normal)
                .then(|| format!("{:?} data", self.data).to_lowercase()),
            self.kernel.as_ref().map(|kernel| format!("kernel {kernel}")),
            self.memory_limit.map(|mebibytes| format!("within {mebibytes} MiB")),
            self.no_plan.then(|| "no plan".into()),
            self.avx2.then(|| "AVX2".into()),
            (self.statistic == Statistic::Min).then(|| "fastest round".into()),
        ];
        variations.into_iter().flatten().collect()
    }
}
