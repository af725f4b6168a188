//! `gemmux check`: the conformance suite.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use gemmux::check::{Check, Report};
use gemmux::{DType, Device};
use indicatif::ProgressBar;
use serde_json::{Value, json};

use crate::arguments::{each_device, one_of};
use crate::report::ReportFile;

const EXAMPLES: &str = "\
Examples:
  gemmux check --quick
  gemmux check --report gemmux-report.json
  gemmux check --device cuda --large
  gemmux check --device cpu --dtype bf16 --case tiles/17";

/// Check every kernel against an independent f64 reference
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Devices to check, such as cpu or cuda:0 [default: GEMMUX_DEVICE, or all]
    #[arg(short, long, value_delimiter = ',')]
    device: Vec<String>,
    /// Run about a tenth of the cases, which still reach every kernel
    #[arg(long)]
    quick: bool,
    /// Add products of thousands of tiles and of over 2^31 elements (up to 10 GB of memory)
    #[arg(long)]
    large: bool,
    /// Only these input types
    #[arg(long, value_delimiter = ',', value_parser = one_of(DType::ALL, DType::name))]
    dtype: Vec<DType>,
    /// Only the kernels whose names contain this
    #[arg(long, value_name = "SUBSTRING")]
    kernel: Option<String>,
    /// Only one group of cases, or one case, as a failure names it
    #[arg(long, value_name = "GROUP[/N]")]
    case: Option<String>,
    /// Add this many random cases, as the group `extra`
    #[arg(long, value_name = "COUNT", default_value_t = 0)]
    #[arg(value_parser = clap::value_parser!(u32).range(..=1_000_000))]
    random: u32,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also measure each device beside the platform's own library, and write it all to this file,
    /// which is fit to attach to a bug report
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

pub fn run(arguments: &Arguments, out: &mut dyn Write) -> Result<()> {
    let devices = each_device(&arguments.device)?;
    let (mut reports, mut refusals) = (Vec::new(), Vec::new());
    let mut file = arguments.report.as_deref().map(ReportFile::create).transpose()?;
    for device in &devices {
        file.iter_mut().try_for_each(|file| file.begin(device))?;
        let start = Instant::now();
        let outcome = check(device, arguments);
        let summary = outcome.as_ref().map_or_else(|refusal| refusal.to_string().into(), to_json);
        match outcome {
            Ok(report) => {
                if !arguments.json {
                    writeln!(
                        out,
                        "{} in {:.1} s",
                        report.summary(),
                        start.elapsed().as_secs_f64()
                    )?;
                }
                reports.push(report);
            }
            Err(refusal) => refusals.push(refusal.to_string()),
        }
        if let Some(file) = &mut file {
            writeln!(io::stderr(), "measuring {device} for the report")?;
            file.finish(device, summary, &arguments.dtype)?;
        }
    }
    // Filters may leave out some of several devices, but not all.
    ensure!(!reports.is_empty(), "{}", refusals.join("\n"));
    for refusal in refusals {
        writeln!(io::stderr(), "skipped: {refusal}")?;
    }
    if arguments.json {
        writeln!(out, "{:#}", json!({ "devices": Value::from_iter(reports.iter().map(to_json)) }))?;
    }
    let failed: Vec<_> =
        reports.iter().filter(|report| !report.passed()).map(|report| &*report.device).collect();
    ensure!(failed.is_empty(), "the check failed on {}", failed.join(" and "));
    Ok(())
}

/// Prints failures as they come, so that a kernel that hangs later loses none.
fn check(device: &Device, arguments: &Arguments) -> gemmux::Result<Report> {
    let mut check = (Check::new(device)?.quick(arguments.quick).large(arguments.large))
        .random_cases(arguments.random as usize);
    check = arguments.dtype.iter().copied().fold(check, Check::dtype);
    check = arguments.kernel.as_deref().into_iter().fold(check, Check::kernel);
    check = arguments.case.as_deref().into_iter().fold(check, Check::case);
    let bar = ProgressBar::no_length();
    let report = check.run_with_progress(|progress| {
        bar.set_length(progress.total as u64);
        bar.set_position(progress.done as u64);
        for failure in progress.failures {
            let _ = bar.suspend(|| writeln!(io::stderr(), "{failure}\n"));
        }
    });
    bar.finish_and_clear();
    report
}

fn to_json(report: &Report) -> Value {
    let kernels = (report.kernels.iter())
        .map(|it| json!({ "name": it.name, "passed": it.passed, "failed": it.failed }));
    let failures = (report.failures.iter())
        .map(|it| json!({ "kernel": it.kernel, "case": it.case, "details": it.details }));
    json!({
        "device": report.device,
        "ok": report.passed(),
        "cases": report.cases,
        "kernels": Value::from_iter(kernels),
        "failures": Value::from_iter(failures),
    })
}
