//! Any GPU with Vulkan 1.3, and its matrix units. The kernels are those of [`super::shader`].

mod description;
mod driver;
#[cfg(test)]
mod tests;

use std::path::Path;

use super::Discovery;
use super::shader::vendor::Vendor;

pub(super) fn discover() -> Discovery {
    let (mut devices, mut reasons) = (Vec::new(), Vec::new());
    for found in driver::list_devices()? {
        match found.inspect_err(|reason| tracing::info!("Vulkan: {reason}")) {
            Ok(physical) => devices.push(physical.into_device(devices.len())),
            Err(reason) => reasons.push(reason),
        }
    }
    match (devices.is_empty(), reasons.is_empty()) {
        (false, _) => Ok(devices),
        (true, true) => Err("no Vulkan driver has a device".into()),
        (true, false) => Err(reasons.join("; ")),
    }
}

/// Whether `auto` could use a device, given whether CUDA or Metal has a GPU. Vulkan's loader can only
/// load every driver, which takes time and memory.
pub(super) fn is_needed(has_native_gpu: bool) -> bool {
    match std::env::consts::OS {
        "linux" | "android" => has_another_gpu(Path::new("/"), has_native_gpu),
        "macos" => false,
        _ => true,
    }
}

fn has_another_gpu(root: &Path, has_cuda: bool) -> bool {
    Vendor::of_gpus(root).iter().any(|&vendor| !has_cuda || vendor != Some(Vendor::Nvidia))
}
