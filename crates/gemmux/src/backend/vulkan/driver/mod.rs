//! The calls into Vulkan's loader, which is opened at run time.

mod gpu;
mod inventory;
mod memory;
mod pipelines;
mod queue;
mod stream;

use ash::vk;
pub(super) use inventory::{Physical, list_devices};

use crate::error::{Error, error};

fn failure(device: &str, action: &str, code: vk::Result) -> Error {
    let message = format!("{device} failed to {action}: VK_{code:?}");
    match code {
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY | vk::Result::ERROR_OUT_OF_HOST_MEMORY => {
            error!(OutOfMemory, "{message}: free some tensors, or multiply in parts")
        }
        _ => error!(DeviceFailure, "{message}"),
    }
}
