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

/// These hide GPUs from a program, as on a shared machine. Vulkan's drivers ignore them.
const MASKS: [&str; 5] = [
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
];

/// Whether `auto` could use a device, given whether CUDA or Metal has a GPU. Vulkan's loader can only
/// load every driver, which takes time and memory.
pub(super) fn is_needed(has_native_gpu: bool) -> bool {
    is_needed_on(std::env::consts::OS, has_native_gpu, |name| std::env::var_os(name).is_some())
}

fn is_needed_on(system: &str, has_native_gpu: bool, is_set: impl Fn(&str) -> bool) -> bool {
    match system {
        _ if MASKS.into_iter().any(is_set) => false,
        "linux" | "android" => has_another_gpu(Path::new("/"), has_native_gpu),
        "macos" => false,
        _ => true,
    }
}

fn has_another_gpu(root: &Path, has_cuda: bool) -> bool {
    Vendor::of_gpus(root).iter().any(|&vendor| !has_cuda || vendor != Some(Vendor::Nvidia))
}
