//! A started device, and its allocator.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use ash::vk;
use gpu_allocator::AllocationSizes;
use gpu_allocator::vulkan::{Allocator, AllocatorCreateDesc};

use super::inventory::{BFLOAT16, Bfloat16Features};
use super::{Physical, failure};
use crate::backend::shader::Elements;
use crate::error::{Error, Result, error};

/// The sizes of the first blocks of device and of host memory. Drivers may allow only 4,096
/// allocations, so small buffers share blocks.
const BLOCK_BYTES: [u64; 2] = [64 << 20, 16 << 20];

pub(super) struct Gpu {
    pub name: String,
    pub physical: Physical,
    pub device: ash::Device,
    /// The family of the queue for kernels, and then that of the queue for copies, if there is one.
    pub families: Vec<u32>,
    pub allocator: ManuallyDrop<Mutex<Allocator>>,
}

fn queue_families(Physical { instance, raw, .. }: &Physical) -> Vec<u32> {
    // SAFETY: the device is the instance's.
    let families = unsafe { instance.get_physical_device_queue_family_properties(*raw) };
    let kinds = vk::QueueFlags::GRAPHICS | vk::QueueFlags::COMPUTE | vk::QueueFlags::TRANSFER;
    let with = |wanted: vk::QueueFlags, of: vk::QueueFlags| {
        families.iter().position(|it| it.queue_flags & of == wanted).map(|index| index as u32)
    };
    // A queue without graphics leaves a display responsive.
    let compute = with(vk::QueueFlags::COMPUTE, vk::QueueFlags::GRAPHICS | vk::QueueFlags::COMPUTE);
    let compute = compute.or_else(|| with(vk::QueueFlags::COMPUTE, vk::QueueFlags::COMPUTE));
    [compute.unwrap_or(0)].into_iter().chain(with(vk::QueueFlags::TRANSFER, kinds)).collect()
}

impl Gpu {
    pub fn start(name: &str, physical: &Physical) -> Result<Arc<Self>> {
        let (description, families) = (&physical.description, queue_families(physical));
        let core = vk::PhysicalDeviceFeatures::default()
            .shader_int64(true)
            .shader_int16(true)
            .shader_float64(description.has_f64);
        let mut v11 =
            vk::PhysicalDeviceVulkan11Features::default().storage_buffer16_bit_access(true);
        let mut v12 = vk::PhysicalDeviceVulkan12Features::default()
            .shader_int8(true)
            .storage_buffer8_bit_access(true)
            .shader_float16(description.has_f16)
            .buffer_device_address(true)
            .timeline_semaphore(true)
            .vulkan_memory_model(true);
        let mut v13 = vk::PhysicalDeviceVulkan13Features::default()
            .subgroup_size_control(true)
            .compute_full_subgroups(true);
        let mut matrices =
            vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
        let (mut bfloat16, mut extensions) = (Bfloat16Features::of_matrices(), Vec::new());
        let mut features = vk::PhysicalDeviceFeatures2::default().features(core);
        features = features.push_next(&mut v11).push_next(&mut v12).push_next(&mut v13);
        if !description.matrices.is_empty() {
            extensions.push(vk::KHR_COOPERATIVE_MATRIX_NAME.as_ptr());
            features = features.push_next(&mut matrices);
        }
        if description.matrices.iter().any(|it| it.0 == Elements::Bf16) {
            extensions.push(BFLOAT16.as_ptr());
            features = features.push_next(&mut bfloat16);
        }
        let queue = |&family| {
            vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&[0.5])
        };
        let queues = Vec::from_iter(families.iter().map(queue));
        let info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(&extensions);
        // SAFETY: the device has each feature, by its description or because Vulkan 1.3 requires it.
        let device = unsafe {
            physical.instance.create_device(physical.raw, &info.push_next(&mut features), None)
        };
        let device = device.map_err(|code| failure(name, "start", code))?;
        let allocator = Allocator::new(&AllocatorCreateDesc {
            instance: physical.instance.clone(),
            device: device.clone(),
            physical_device: physical.raw,
            debug_settings: Default::default(),
            buffer_device_address: true,
            allocation_sizes: AllocationSizes::new(BLOCK_BYTES[0], BLOCK_BYTES[1]),
        });
        let allocator =
            allocator.map_err(|cause| error!(DeviceFailure, "{name} failed to start: {cause}"))?;
        let (name, allocator) = (name.into(), ManuallyDrop::new(Mutex::new(allocator)));
        Ok(Arc::new(Self { name, physical: physical.clone(), device, families, allocator }))
    }

    pub fn failed<'a>(&'a self, action: &'a str) -> impl Fn(vk::Result) -> Error + Copy + 'a {
        move |code| failure(&self.name, action, code)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: every object of the device holds this value, so none is left.
        unsafe {
            ManuallyDrop::drop(&mut self.allocator);
            self.device.destroy_device(None);
        }
    }
}
