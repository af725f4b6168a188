//! Starting the command, with the options in its environment.

use std::env;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use gemmux::{Device, Precision};

use super::inherited::Signals;
use super::report::Report;
use super::supervise::{Supervisor, end_like};
use super::{Arguments, library};
use crate::arguments::open_device;

const PRECISION: &str = "GEMMUX_RUN_PRECISION";
const TAKE_ALL: &str = "GEMMUX_RUN_TAKE_ALL";

/// Without a report to print, it returns only if the command can't be started.
pub fn run(arguments: &Arguments, folder: Option<&Path>) -> Result<u8> {
    // Checking a named device loads its driver, which may set variables and handle signals.
    let (signals, mut command) = (Signals::inherited(), command(arguments, folder)?);
    check_settings(arguments)?;
    signals.restore();
    let restore = move || {
        signals.restore();
        Ok(())
    };
    // SAFETY: restoring makes only calls that are allowed after a `fork`.
    unsafe { command.pre_exec(restore) };
    if !arguments.report {
        let cause = command.exec();
        return Ok(failure_to_start(&command, cause));
    }

    let supervisor = Supervisor::new()?;
    let report = Report::new().context("can't make a temporary file for the report")?;
    command.env(gemmux_interpose::report::VARIABLE, report.path());
    let status = match supervisor.run(&mut command) {
        Ok(status) => status,
        Err(cause) => return Ok(failure_to_start(&command, cause)),
    };
    // The status is the command's, even if nobody reads the report.
    _ = io::stderr().write_all(report.finish().as_bytes());
    Ok(end_like(status))
}

/// An option that isn't given keeps the value of an outer `gemmux run`.
fn command(arguments: &Arguments, folder: Option<&Path>) -> Result<Command> {
    let mut command = Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]).env_clear().envs(env::vars_os());
    command.env("LD_PRELOAD", library::preload_list(folder)?);
    command.envs(arguments.device.iter().map(|device| ("GEMMUX_DEVICE", device)));
    command.envs(arguments.precision.map(|precision| (PRECISION, precision.name())));
    command.envs(arguments.invariant.then_some(("GEMMUX_INVARIANT", "1")));
    command.envs(arguments.take_all.then_some((TAKE_ALL, "1")));
    Ok(command)
}

/// The library can't report a bad setting to the program, so one is refused here.
fn check_settings(arguments: &Arguments) -> Result<()> {
    open_device(arguments.device.as_deref())?;
    // A named GPU doesn't read the CPU's settings, but its fallback will.
    Device::open("cpu")?;
    let inherited = env::var_os(PRECISION).filter(|name| !name.is_empty());
    if let (None, Some(name)) = (arguments.precision, inherited) {
        name.to_string_lossy().parse::<Precision>().context(PRECISION)?;
    }
    Ok(())
}

/// Returns the status that a shell would give.
fn failure_to_start(command: &Command, cause: io::Error) -> u8 {
    let status = if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
    let program = command.get_program().display();
    crate::print_error(&anyhow::Error::new(cause).context(format!("can't run {program}")));
    status
}
