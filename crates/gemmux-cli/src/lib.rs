//! The `gemmux` program, as a function that its own binary and the Python package both call.

mod arguments;
mod bench;
mod blocks;
mod check;
mod devices;
mod explain;
mod files;
mod inspect;
mod interrupt;
mod multiply;
mod operand;
mod preview;
mod report;
mod run;
mod shape;
#[cfg(unix)]
mod streams;
mod tune;
mod units;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use gemmux_checkpoint::escape;
use tracing::level_filters::LevelFilter;

#[cfg(target_os = "linux")]
pub use crate::run::before_runtime;

const EXAMPLES: &str = "\
Examples:
  gemmux run -- python train.py
  gemmux multiply a.npy b.npy -o c.npy
  gemmux multiply x.npy model.safetensors:dense.weight --transpose-b --device cuda
  gemmux inspect model.gguf
  gemmux devices
  gemmux check --quick
  gemmux bench 4096x4096x4096 --dtype bf16
  gemmux explain 8192x8192x8192
  gemmux tune

Environment:
  GEMMUX_DEVICE           the device for commands that name none
  GEMMUX_THREADS          the number of CPU threads
  GEMMUX_MEMORY_LIMIT     the most of each GPU's memory that a product uses, such as 2GiB
  GEMMUX_INTEGRATED_GPUS  1 lets auto use an integrated GPU beside a discrete one
  GEMMUX_CACHE_DIR        the folder of tuning profiles and of verdicts on kernels
  GEMMUX_LOG              what to log on stderr: off, error, warn, info, debug or trace";

/// Matrix multiplication on every processor in the machine
#[derive(Parser)]
#[command(name = "gemmux", version, after_help = EXAMPLES)]
struct Program {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Arguments),
    Multiply(Box<multiply::Arguments>),
    Inspect(inspect::Arguments),
    Devices(devices::Arguments),
    Check(check::Arguments),
    Bench(bench::Arguments),
    Explain(explain::Arguments),
    Tune(tune::Arguments),
}

/// Runs a command line that starts with the program's name, and returns the exit status.
///
/// The process must have nothing else to do, because a command may exit or replace it. `folder`
/// holds the library that `gemmux run` preloads, and is by default that of the executable.
pub fn main(arguments: impl IntoIterator<Item = OsString>, folder: Option<&Path>) -> u8 {
    #[cfg(unix)]
    streams::reserve_closed();
    let command = Program::parse_from(arguments).command;
    let outcome =
        start_logging().and_then(|()| dispatch(command, folder, &mut io::stdout().lock()));
    outcome.unwrap_or_else(|error| {
        print_error(&error);
        1
    })
}

fn dispatch(command: Command, folder: Option<&Path>, out: &mut dyn Write) -> Result<u8> {
    match command {
        Command::Run(arguments) => return run::run(&arguments, folder),
        Command::Multiply(arguments) => multiply::run(&arguments, out),
        Command::Inspect(arguments) => inspect::run(&arguments, out),
        Command::Devices(arguments) => devices::run(&arguments, out),
        Command::Check(arguments) => check::run(&arguments, out),
        Command::Bench(arguments) => bench::run(&arguments, out),
        Command::Explain(arguments) => explain::run(&arguments, out),
        Command::Tune(arguments) => tune::run(&arguments, out),
    }
    .map(|()| 0)
}

fn print_error(error: &anyhow::Error) {
    // A reader that has seen enough, such as `head`, needs no message.
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    if kind != Some(io::ErrorKind::BrokenPipe) {
        // Any message may quote a file, so nothing unprintable passes but line breaks.
        let lines = Vec::from_iter(format!("{error:#}").split('\n').map(escape::escaped));
        let _ = writeln!(io::stderr(), "error: {}", lines.join("\n"));
    }
}

fn start_logging() -> Result<()> {
    let level = match std::env::var("GEMMUX_LOG") {
        Ok(level) if !level.is_empty() => level.parse().context("GEMMUX_LOG")?,
        _ => LevelFilter::WARN,
    };
    let logger = tracing_subscriber::fmt().with_max_level(level).with_writer(io::stderr);
    // The Python package has started the same logger already.
    _ = logger.without_time().try_init();
    Ok(())
}
