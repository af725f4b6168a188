//! AMD, Intel and other GPUs, through OpenCL 1.2. The kernels are those of [`super::shader`].

#[cfg(test)]
mod choice_tests;
mod device;
mod driver;
#[cfg(all(test, target_os = "linux"))]
mod guest_tests;
mod installed;
#[cfg(test)]
mod tests;

use std::sync::{Arc, LazyLock};

use super::Backend;
use super::Discovery;
use driver::Description;
use installed::Need;

/// Each device of some drivers, or why it is left out.
type Found = Vec<Result<Arc<dyn Backend>, String>>;

/// The devices of the drivers with each [`Need`], in the order of the devices' numbers.
static FOUND: [LazyLock<Found>; 3] = [
    LazyLock::new(|| load(Need::Always)),
    LazyLock::new(|| load(Need::AsFallback)),
    LazyLock::new(|| load(Need::Never)),
];

fn usable(found: &'static [LazyLock<Found>]) -> impl Iterator<Item = &'static Arc<dyn Backend>> {
    found.iter().flat_map(|found| found.iter().flatten())
}

/// A broken driver or device hides no other.
fn load(need: Need) -> Found {
    let mut numbers = usable(&FOUND[..need as usize]).count()..;
    let mut device = |found: Description| found.into_device(numbers.next().unwrap_or(0));
    let log = |reason: &String| tracing::info!("OpenCL: {reason}");
    let found = driver::list_devices(&installed::libraries(need)).into_iter();
    found.map(|description| description.map(&mut device).inspect_err(log)).collect()
}

/// Loads every driver.
pub(super) fn discover() -> Discovery {
    let reasons = FOUND.iter().flat_map(|found| found.iter().filter_map(|it| it.clone().err()));
    match (Vec::from_iter(usable(&FOUND).cloned()), Vec::from_iter(reasons)) {
        (devices, _) if !devices.is_empty() => Ok(devices),
        (_, reasons) if reasons.is_empty() => Err("no OpenCL driver is installed".into()),
        (_, reasons) => Err(reasons.join("; ")),
    }
}

/// Loads only the drivers that `auto` could use, given whether CUDA or Metal has a GPU.
pub(super) fn for_auto(has_native_gpu: bool) -> impl Iterator<Item = &'static Arc<dyn Backend>> {
    let last = if has_native_gpu { Need::Always } else { Need::AsFallback };
    usable(&FOUND[..=last as usize])
}
