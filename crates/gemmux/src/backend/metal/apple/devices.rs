//! Finding and describing a Mac's GPUs.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock};

use objc2::rc::autoreleasepool;
use objc2::runtime::ProtocolObject;
use objc2::{Message, available};
use objc2_foundation::{NSPageSize, NSProcessInfo};
use objc2_metal::{MTLCopyAllDevices, MTLCreateSystemDefaultDevice, MTLDevice, MTLGPUFamily};
use objc2_metal_performance_shaders::MPSSupportsMTLDevice;

use super::{Apple, io_registry};
use crate::backend::Discovery;
use crate::backend::known_answer::Policy;
use crate::backend::metal::Metal;
use crate::backend::metal::description::{self, Description, Family};
use crate::backend::metal::gpu::{Gpu, QueueLimits};
use crate::backend::{Backend, DeviceKind};
use crate::error::{Result, error};
use crate::sync::lock;

// Without CoreGraphics, a program that has no windows finds no default device.
#[link(name = "CoreGraphics", kind = "framework")]
unsafe extern "C" {}

/// Apple's families count up from 1001, and a GPU denies those that it doesn't know.
const NEWEST_APPLE_FAMILY: u8 = 20;

fn describe(device: &ProtocolObject<dyn MTLDevice>) -> Description {
    let is_apple = |&family: &u8| device.supportsFamily(MTLGPUFamily(1000 + isize::from(family)));
    let family = match (3..=NEWEST_APPLE_FAMILY).rfind(is_apple) {
        Some(generation) => Family::Apple(generation),
        None if device.supportsFamily(MTLGPUFamily::Mac2) => Family::Mac2,
        None => Family::Mac1,
    };
    let architecture = available!(macos = 14.0).then(|| device.architecture().name().to_string());
    let system = NSProcessInfo::processInfo().operatingSystemVersion();
    Description {
        model: device.name().to_string(),
        registry_id: device.registryID(),
        family,
        architecture: architecture.unwrap_or_default(),
        system: (system.majorVersion as usize, system.minorVersion as usize),
        has_unified_memory: device.hasUnifiedMemory(),
        is_low_power: device.isLowPower(),
        supports_metal3: device.supportsFamily(MTLGPUFamily::Metal3),
        // SAFETY: the function takes any device.
        supports_mps: unsafe { MPSSupportsMTLDevice(Some(device)) },
        // The language allows flushing even without fast math, and no GPU says if it flushes.
        may_flush_subnormals: true,
        cores: io_registry::cores(device.registryID()),
        max_buffer_bytes: device.maxBufferLength(),
        working_set_bytes: device.recommendedMaxWorkingSetSize() as usize,
        max_threads: device.maxThreadsPerThreadgroup().width,
        max_threadgroup_bytes: device.maxThreadgroupMemoryLength(),
        page_bytes: NSPageSize(),
    }
}

/// The one back end of a GPU, so that all its users share a queue and the lock on graphs.
fn backend_of(device: &ProtocolObject<dyn MTLDevice>) -> Arc<dyn Backend> {
    static KNOWN: Mutex<Vec<(u64, Arc<dyn Backend>)>> = Mutex::new(Vec::new());
    let mut known = lock(&KNOWN);
    if let Some((_, backend)) = known.iter().find(|(id, _)| *id == device.registryID()) {
        return Arc::clone(backend);
    }
    let description = autoreleasepool(|_| describe(device));
    let limits = QueueLimits::of(&description);
    let driver = Apple { device: device.retain(), queue: OnceLock::new() };
    let backend: Arc<dyn Backend> = Arc::new(Metal::new(
        Gpu::new(driver, description, limits),
        known.len(),
        Policy::of_device(false),
    ));
    known.push((device.registryID(), Arc::clone(&backend)));
    backend
}

/// Unlike asking for the default device, this doesn't switch a laptop to its discrete GPU.
fn all() -> Vec<Arc<dyn Backend>> {
    autoreleasepool(|_| MTLCopyAllDevices().iter().map(|device| backend_of(&device)).collect())
}

pub(crate) fn discover() -> Discovery {
    Some(all()).filter(|all| !all.is_empty()).ok_or_else(|| "this Mac has no GPU for Metal".into())
}

/// # Safety
/// `device` must point to an `id<MTLDevice>`.
pub(crate) unsafe fn adopt(device: NonNull<c_void>) -> Arc<dyn Backend> {
    // Listing them first keeps their numbers the same as in any other process.
    all();
    // SAFETY: the caller's contract.
    backend_of(unsafe { device.cast().as_ref() })
}

pub(crate) fn system_default() -> Result<Arc<dyn Backend>> {
    let device = autoreleasepool(|_| MTLCreateSystemDefaultDevice())
        .ok_or_else(|| error!(DeviceUnavailable, "macOS offers no default Metal device"))?;
    // SAFETY: the pointer is to a live `MTLDevice`.
    Ok(unsafe { adopt(NonNull::from(&*device).cast()) })
}

pub(crate) fn nth_of_kind(kind: DeviceKind, index: usize) -> Result<Arc<dyn Backend>> {
    let devices = discover().map_err(|reason| error!(DeviceUnavailable, "{reason}"))?;
    let infos: Vec<_> = devices.iter().map(|device| device.info()).collect();
    Ok(Arc::clone(&devices[description::nth_of_kind(&infos, kind, index)?]))
}
