//! NVIDIA GPUs, through the driver alone.
//!
//! [`kernels`] generates each kernel in the [`ptx`] builder. [`plan`] turns a product and a family
//! of kernels into a program of launches, and [`select`] ranks those programs by a cost model.
//! [`emulation`] adds f32 products on f16 tensor cores. All of that is pure: only [`driver`]
//! touches hardware, on behalf of [`device`].

#[cfg(test)]
mod assembly_tests;
mod combination;
mod conversion;
mod dequantisation;
mod device;
mod driver;
mod emulation;
#[cfg(test)]
mod examples;
mod gpu;
mod kernels;
mod known_answers;
mod plan;
mod precompile;
mod prepared;
mod ptx;
mod queue;
mod select;
mod workspace;

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;

use self::device::CudaDevice;
pub(crate) use self::driver::{current_ordinal, installed_models, is_yet_to_be_initialised};
use self::gpu::Gpu;
pub use self::workspace::CudaAllocator;
use super::{Address, Backend, DeviceInfo, Discovery};
use crate::error::Result;

pub(super) fn discover() -> Discovery {
    let cards = driver::cards().map_err(|cause| cause.to_string())?;
    let (usable, old): (Vec<_>, Vec<_>) =
        cards.into_iter().partition(|card| card.gpu.capability >= Gpu::OLDEST_CAPABILITY);
    match (&usable[..], &old[..]) {
        ([], []) => Err("the NVIDIA driver lists no GPU".into()),
        ([], [card, ..]) => Err(format!("{} is older than compute capability 6.0", card.model)),
        _ => Ok(usable.into_iter().map(|card| Arc::new(CudaDevice::new(card)) as _).collect()),
    }
}

fn downcast(device: &Arc<dyn Backend>) -> Option<&CudaDevice> {
    (&**device as &dyn Any).downcast_ref()
}

/// The GPU of `device`, which must be a CUDA device, with its work queued on the caller's stream.
///
/// # Safety
/// See `Device::from_cuda_stream`.
pub(crate) unsafe fn on_stream(
    device: &Arc<dyn Backend>,
    stream: *mut c_void,
    allocator: Option<Arc<dyn CudaAllocator>>,
) -> Result<Arc<dyn Backend>> {
    let device = downcast(device).expect("the caller found it by a CUDA device's name");
    // SAFETY: the caller's contract.
    Ok(Arc::new(unsafe { device.on_stream(stream, allocator) }?))
}

/// Finds the stream's GPU among `devices`, and gives its ordinal and description.
///
/// # Safety
/// See `drop_in::gpu_of_stream`.
pub(crate) unsafe fn gpu_of_stream(
    devices: &[Arc<dyn Backend>],
    stream: *mut c_void,
) -> Option<(usize, &DeviceInfo)> {
    let ordinal = current_ordinal()?;
    let device =
        devices.iter().filter_map(downcast).find(|it| it.card().ordinal as usize == ordinal)?;
    // A program that has only contexts of its own must not pay for starting the primary one.
    let context = device.card().started_context()?;
    // SAFETY: the caller's contract.
    unsafe { context.owns(stream) }.then(|| (ordinal, device.info()))
}

/// An address in the caller's own device memory.
pub(crate) fn foreign_address(address: u64) -> Address<'static> {
    Address::Device { buffer: &queue::ForeignMemory, byte: address as usize }
}
