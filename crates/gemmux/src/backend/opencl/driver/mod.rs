//! The calls into OpenCL's drivers, which are loaded at run time.

mod api;
mod inventory;
mod kernels;
mod library;
mod memory;
mod queue;
mod staging_buffer;

use opencl_sys::{
    CL_INVALID_BUFFER_SIZE, CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_HOST_MEMORY,
    CL_OUT_OF_RESOURCES,
};

pub(super) use inventory::{Description, list_devices};
pub(super) use queue::Queue;

use crate::error::{Error, error};

fn failure(device: &str, action: &str, code: i32) -> Error {
    let message = format!("{device} failed to {action}: {}", api::code_name(code));
    match code {
        CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_OUT_OF_HOST_MEMORY | CL_INVALID_BUFFER_SIZE => {
            error!(OutOfMemory, "{message}: free some tensors, or multiply in parts")
        }
        _ => error!(DeviceFailure, "{message}"),
    }
}

/// `CL_OUT_OF_RESOURCES` means a lack of memory in an allocation, but may mean a fault elsewhere.
fn allocation_failure(device: &str, action: &str, code: i32) -> Error {
    let is_exhausted = code == CL_OUT_OF_RESOURCES;
    failure(device, action, if is_exhausted { CL_MEM_OBJECT_ALLOCATION_FAILURE } else { code })
}
