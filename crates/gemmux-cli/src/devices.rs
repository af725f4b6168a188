//! `gemmux devices`: what the machine has, and why it lacks the rest.

use std::io::Write;

use anyhow::Result;
use gemmux::{DType, Device, DeviceInfo, DeviceUsage, Inventory};
use indicatif::HumanBytes;
use serde_json::{Map, Value, json};

const EXAMPLES: &str = "\
Examples:
  gemmux devices
  gemmux devices --json";

/// List the devices, and the back ends that have none here
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, out: &mut dyn Write) -> Result<()> {
    let inventory = gemmux::devices();
    let devices =
        inventory.devices.iter().map(|info| Ok((info, Device::open(&info.name)?.usage())));
    let devices = devices.collect::<Result<Vec<_>>>()?;
    let auto = Vec::from_iter(Device::open("auto")?.members().iter().map(Device::to_string));
    if arguments.json {
        let devices = Value::from_iter(devices.iter().map(|(info, usage)| to_json(info, usage)));
        let absent = absent_as_json(&inventory);
        writeln!(out, "{:#}", json!({ "devices": devices, "absent": absent, "auto": auto }))?;
        return Ok(());
    }
    for (info, usage) in &devices {
        writeln!(out, "{}: {}", info.name, info.model)?;
        let facts = facts(info, usage);
        let width = facts.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
        facts.iter().try_for_each(|(name, value)| writeln!(out, "  {name:width$}  {value}"))?;
        writeln!(out)?;
    }
    for absent in &inventory.absent {
        writeln!(out, "{} is absent: {}", absent.name, absent.reason)?;
    }
    Ok(writeln!(out, "auto chooses among {}", auto.join(", "))?)
}

fn same_as(info: &DeviceInfo) -> Option<String> {
    Some(Device::open(&info.name).ok()?.same_as()?.name().into())
}

fn names(dtypes: &[DType]) -> Vec<&'static str> {
    dtypes.iter().map(|dtype| dtype.name()).collect()
}

fn facts(info: &DeviceInfo, usage: &DeviceUsage) -> Vec<(String, String)> {
    let bytes = |count: u64| HumanBytes(count).to_string();
    let list = |dtypes: &[DType]| match dtypes {
        [] => "none".into(),
        _ => names(dtypes).join(", "),
    };
    let general = [
        ("same as", same_as(info)),
        ("kind", Some(info.kind.to_string())),
        ("architecture", Some(info.architecture.clone())),
        ("driver", info.driver.clone()),
        ("compute units", Some(info.compute_units.to_string())),
        ("memory", info.memory_bytes.map(bytes)),
        ("memory in use", usage.used_memory_bytes.map(bytes)),
        ("busy", usage.busy_percent.map(|percent| format!("{percent}%"))),
        ("types", Some(list(&info.dtypes))),
        ("matrix units", Some(list(&info.matrix_unit_dtypes))),
    ];
    let limits = info.limits.iter().map(|&(name, value)| match name.strip_suffix("_bytes") {
        Some(name) => (name.replace('_', " "), bytes(value)),
        None => (name.replace('_', " "), value.to_string()),
    });
    general
        .into_iter()
        .filter_map(|(name, value)| Some((name.into(), value?)))
        .chain(limits)
        .collect()
}

fn to_json(info: &DeviceInfo, usage: &DeviceUsage) -> Value {
    let mut device = facts_as_json(info);
    device["used_memory_bytes"] = usage.used_memory_bytes.into();
    device["busy_percent"] = usage.busy_percent.into();
    device
}

pub fn absent_as_json(inventory: &Inventory) -> Value {
    inventory.absent.iter().map(|it| json!({ "name": it.name, "reason": it.reason })).collect()
}

pub fn facts_as_json(info: &DeviceInfo) -> Value {
    let limits = info.limits.iter().map(|&(name, value)| (name.into(), value.into()));
    json!({
        "name": info.name,
        "model": info.model,
        "same_as": same_as(info),
        "kind": info.kind.name(),
        "architecture": info.architecture,
        "driver": info.driver,
        "compute_units": info.compute_units,
        "memory_bytes": info.memory_bytes,
        "dtypes": names(&info.dtypes),
        "matrix_unit_dtypes": names(&info.matrix_unit_dtypes),
        "limits": Map::from_iter(limits),
    })
}
