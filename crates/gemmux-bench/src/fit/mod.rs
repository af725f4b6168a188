//! Fitting the constants of a device's cost model, in two steps that share a CSV file.

mod accuracy;
mod least_squares;
mod samples;
mod weights;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use gemmux::Device;
use gemmux::tune::CostModel;

use self::accuracy::Accuracy;
use self::samples::{Product, Samples};
use crate::input::settings::{Platform, Settings, spelling, thread_count};
use crate::report::distinct;
use crate::run::supervisor;

const DEFAULT_KERNELS: usize = 6;
const DEFAULT_GENERATED_SHAPES: usize = 200;

#[derive(Subcommand)]
pub enum Step {
    /// Times the 6 best-ranked kernels (or --sweep N) on the default shapes and 200 generated ones (or
    /// --generated N, or --random N), without peers. The CPU uses all its threads, as its model assumes
    Measure {
        platform: Platform,
        /// Write the times here
        #[arg(long, value_name = "FILE")]
        csv: PathBuf,
        #[command(flatten)]
        settings: Box<Settings>,
    },
    /// Times every CUDA kernel for quantised weights
    Weights(weights::Options),
    /// Prints the constants that fit such times best. It needs the hardware that was measured,
    /// because a cost model reads its device's description
    Solve {
        /// A file written by `fit measure`
        file: PathBuf,
        /// The percentage of the shapes that the fit doesn't see
        #[arg(long, value_name = "PERCENT", default_value_t = 25)]
        #[arg(value_parser = clap::value_parser!(u8).range(..100))]
        hold_out: u8,
        /// Fit only the constants whose names start with one of these
        #[arg(long, value_name = "PREFIX", value_delimiter = ',', default_value = "")]
        only: Vec<String>,
    },
}

/// Returns whether every kernel that was measured ran and was right.
pub fn run(step: Step) -> Result<bool> {
    match step {
        Step::Measure { platform, csv, settings } => measure(platform, &csv, *settings),
        Step::Weights(options) => weights::measure(&options),
        Step::Solve { file, hold_out, only } => solve(&file, hold_out, &only).map(|()| true),
    }
}

fn measure(platform: Platform, path: &Path, mut settings: Settings) -> Result<bool> {
    ensure!(
        !settings.epilogue && !settings.no_plan && !settings.avx2,
        "a fit takes plain, planned products: leave out --epilogue, --no-plan and --avx2"
    );
    settings.peers = vec!["none".into()];
    settings.threads = vec![thread_count("all")?];
    if settings.sweep == 0 {
        settings.sweep = DEFAULT_KERNELS;
    }
    if !settings.lists_shapes() {
        settings.keeps_default_shapes = true;
        if settings.random.is_none() {
            settings.generated.get_or_insert(DEFAULT_GENERATED_SHAPES);
        }
    }
    if platform == Platform::Cpu && settings.kernel.is_none() {
        // The CPU's model doesn't compare instruction sets, so only the best one is measured.
        settings.kernel = Device::open("cpu")?.info().map(|info| info.architecture.clone());
    }
    let Some(report) = supervisor::run(platform, &settings)? else { return Ok(true) };

    let clock = match platform {
        Platform::Cuda => {
            "CUDA events around a replayed graph, over copies that exceed the L2 cache"
        }
        Platform::Opencl | Platform::Vulkan | Platform::Metal => {
            "the host's clock, until the queue is empty"
        }
        Platform::Cpu | Platform::Host => "the host's clock, with warm caches and all threads",
    };
    let [statistic, data] = [spelling(&settings.statistic), spelling(&settings.data)];
    let method = format!("{statistic} of up to 3 rounds by {clock}; {data} data; results checked");
    let device = Device::open(&settings.device_name(platform))?;
    let samples = Samples::of_report(&device, method, &report, settings.precision);
    samples.save(path).with_context(|| format!("can't write {}", path.display()))?;
    println!("\n{} times are in {}", samples.len(), path.display());
    Ok(report.rows.iter().all(|row| row.failures.is_empty()))
}

fn solve(path: &Path, held_out_percent: u8, prefixes: &[String]) -> Result<()> {
    let samples = Samples::load(path).with_context(|| path.display().to_string())?;
    let model = CostModel::new(&samples.open_device()?)?;
    let constants = model.constants();
    let is_fitted = |name: &str| prefixes.iter().any(|prefix| name.starts_with(prefix));
    let (names, old): (Vec<&str>, Vec<f64>) =
        constants.iter().copied().filter(|it| is_fitted(it.0)).unzip();
    ensure!(!old.is_empty(), "this device's cost model has no such constants to fit");
    let predict = |product: &Product, values: &[f64]| {
        let value =
            |&(name, old)| names.iter().position(|&it| it == name).map_or(old, |at| values[at]);
        let values = Vec::from_iter(constants.iter().map(value));
        Ok(model.predict_quantised(&product.workload, product.quantised, &values)?)
    };

    let mut products = samples.products()?;
    for product in &mut products {
        let ranked = predict(product, &old)?;
        let is_priced = |kernel| ranked.iter().any(|it| it.0 == kernel && it.1.is_finite());
        product.times.retain(|(kernel, _)| is_priced(kernel.clone()));
    }
    products.retain(|product| !product.times.is_empty());
    let used: usize = products.iter().map(|product| product.times.len()).sum();
    ensure!(used > 0, "the file has no time of a kernel that this build has: measure again");
    println!("{used} times; {} more are of kernels that this build lacks\n", samples.len() - used);

    let (held_out, fitted) = split(products, held_out_percent);
    let new = least_squares::fit(&predict, &fitted, &old)?;
    let width = names.iter().map(|name| name.len()).fold("constant".len(), usize::max);
    println!("{:width$} {:>10} {:>10} {:>8}", "constant", "old", "new", "new/old");
    for ((name, old), new) in names.iter().zip(&old).zip(&new) {
        println!("{name:width$} {old:>10.3e} {new:>10.3e} {:>8.2}", new / old);
    }
    println!("\n{:18}{}", "shapes   values", Accuracy::HEADING);
    for (name, products) in [("fitted", &fitted), ("held out", &held_out)] {
        for (age, values) in
            [("old", &old), ("new", &new)].into_iter().filter(|_| !products.is_empty())
        {
            println!("{name:9}{age:9}{}", Accuracy::new(&predict, products, values)?);
        }
    }
    Ok(())
}

/// Returns the held-out products and the others. All types of one shape stay on one side.
fn split(products: Vec<Product>, held_out_percent: u8) -> (Vec<Product>, Vec<Product>) {
    let mut shapes = distinct(products.iter().map(|product| product.shape.clone()));
    fastrand::Rng::with_seed(1).shuffle(&mut shapes);
    shapes.truncate(shapes.len() * usize::from(held_out_percent) / 100);
    products.into_iter().partition(|product| shapes.contains(&product.shape))
}
