//! The library under load, on every device of the machine.
//!
//! `GEMMUX_STRESS_CASES=FIRST..END` chooses the seeds of the random cases.

mod cases;
mod grouped;
mod load;
mod structured;
mod weights;

use gemmux::Device;

/// Opens each device except Core ML, which keeps fewer promises.
fn devices() -> Vec<Device> {
    let names = gemmux::devices().devices.into_iter().map(|info| info.name);
    names.filter(|name| name != "coreml").map(|name| Device::open(&name).unwrap()).collect()
}

/// One device of each back end and model. A second would only run the same code again.
fn distinct_devices() -> Vec<Device> {
    let (mut devices, mut seen) = (devices(), std::collections::HashSet::new());
    devices.retain(|device| {
        let backend = device.name().split(':').next().map(str::to_owned);
        seen.insert((backend, device.info().unwrap().model.clone()))
    });
    devices
}
