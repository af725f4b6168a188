//! `gemmux tune`: measuring the devices, for better choices later.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use gemmux::tune::{LinkMeasurement, Measurement, Tuner};
use gemmux::{DType, Device, Workload};
use serde_json::{Value, json};

use crate::arguments::{Method, one_of, open_device};
use crate::shape::Shape;
use crate::units;

const EXAMPLES: &str = "\
Each shape stands for those of the same type, layout and alignment within a factor of 1.4 in each
size. The results join the device's profile in GEMMUX_CACHE_DIR, or else in the user's cache
folder.

Examples:
  gemmux tune
  gemmux tune 32x4096x4096 2048x4096x4096 --device cuda --dtype bf16 --transpose-b";

/// Measure links and kernels, and save what is fastest for later products
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Products of M x K by K x N, or BxMxNxK for a batch of B [default: a few for each device]
    #[arg(value_name = "MxNxK")]
    shapes: Vec<Shape>,
    /// Devices to tune, such as cpu or cuda:0 [default: GEMMUX_DEVICE, or all that auto uses]
    #[arg(short, long)]
    device: Option<String>,
    /// Input types
    #[arg(long, value_delimiter = ',', default_value = "f32")]
    #[arg(value_parser = one_of(DType::ALL, DType::name))]
    dtype: Vec<DType>,
    #[command(flatten)]
    method: Method,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, out: &mut dyn Write) -> Result<()> {
    let devices = open_device(arguments.device.as_deref())?.members();
    let mut silence = io::sink();
    let text: &mut dyn Write = if arguments.json { &mut silence } else { out };
    let (mut reports, mut failures) = (Vec::new(), 0);
    for device in &devices {
        let report = tune(device, arguments, devices.len() > 1, text, &mut failures);
        reports.push(report.with_context(|| format!("can't tune {device}"))?);
    }
    if arguments.json {
        writeln!(out, "{:#}", json!({ "devices": reports }))?;
    }
    ensure!(failures == 0, "{failures} kernels failed: `gemmux check` says more");
    Ok(())
}

fn tune(
    device: &Device,
    arguments: &Arguments,
    is_one_of_several: bool,
    text: &mut dyn Write,
    failures: &mut usize,
) -> Result<Value> {
    let (mut tuner, info) = (Tuner::new(device)?, device.info().context("it is not one device")?);
    writeln!(text, "{device}: {}", info.model)?;
    let link = tuner.measure_link()?;
    if let Some(LinkMeasurement { round_trip, bytes_per_second, .. }) = link {
        let (rate, time) = (units::three_digits(bytes_per_second / 1e9), units::time(round_trip));
        writeln!(text, "  link: {rate} GB/s, and {time} for a round trip")?;
    }
    // Saving after each step fails early on a folder that can't be written, and loses nothing.
    let (profile, mut products) = (tuner.save()?, Vec::new());
    let shapes = match &arguments.shapes[..] {
        [] => Shape::to_tune(info.kind),
        given => given.into(),
    };
    // A type that one device lacks is an error only if that device was singled out.
    let dtypes = arguments.dtype.iter().filter(|it| !is_one_of_several || info.dtypes.contains(it));
    for (&dtype, shape) in dtypes.flat_map(|dtype| shapes.iter().map(move |shape| (dtype, shape))) {
        let workload = shape.workload(dtype, &arguments.method);
        let found = tuner.measure(&workload).with_context(|| workload.to_string())?;
        tuner.save()?;
        write_measurement(text, &workload, shape.operations(), &found)?;
        for cause in found.trials.iter().filter_map(|trial| trial.time.as_ref().err()) {
            writeln!(io::stderr(), "{workload}: {cause}")?;
            *failures += 1;
        }
        let trials = found.trials.iter().map(|trial| {
            let seconds = trial.time.as_ref().ok().map(|time| time.as_secs_f64());
            let error = trial.time.as_ref().err().map(ToString::to_string);
            json!({ "kernel": trial.kernel, "seconds": seconds, "error": error })
        });
        products.push(json!({
            "dtype": dtype.name(),
            "batch": shape.batch,
            "m": shape.m,
            "n": shape.n,
            "k": shape.k,
            "kernel": found.kernel,
            "seconds": found.time.as_secs_f64(),
            "trials": Value::from_iter(trials),
        }));
    }
    writeln!(text, "  saved in {}", profile.display())?;
    let link = link.map(|link| {
        let round_trip = link.round_trip.as_secs_f64();
        json!({ "round_trip_seconds": round_trip, "bytes_per_second": link.bytes_per_second })
    });
    let profile = profile.to_string_lossy();
    Ok(json!({ "device": device.name(), "profile": profile, "link": link, "products": products }))
}

fn write_measurement(
    text: &mut dyn Write,
    workload: &Workload,
    operations: f64,
    found: &Measurement,
) -> Result<()> {
    let (time, rate) = (units::time(found.time), units::rate(operations, found.time));
    write!(text, "  {:28} {time:>9} {rate:>14}  {}", workload.to_string(), found.kernel)?;
    if let Some(untuned) = found.trials.first().filter(|trial| trial.kernel != found.kernel)
        && let Ok(time) = untuned.time
    {
        let gain = time.as_secs_f64() / found.time.as_secs_f64();
        write!(text, ", {gain:.2}x as fast as {}", untuned.kernel)?;
    }
    Ok(writeln!(text)?)
}
