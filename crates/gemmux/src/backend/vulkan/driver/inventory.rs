//! The instance and its devices, described without starting any of them.

use std::ffi::{CStr, FromBytesUntilNulError, c_void};
use std::ptr;
use std::sync::{Arc, LazyLock};

use ash::khr::cooperative_matrix;
use ash::vk::{self, ComponentTypeKHR as Component};
use gemmux_spirv::FloatControl;

use crate::backend::known_answer::Policy;
use crate::backend::shader::device::ShaderDevice;
use crate::backend::shader::signals::keeping_handlers;
use crate::backend::shader::vendor::Vendor;
use crate::backend::shader::{Elements, Hardware};
use crate::backend::vulkan::description::Description;
use crate::backend::{Backend, DeviceKind};

const LOADER: &str = if cfg!(windows) {
    "vulkan-1.dll"
} else if cfg!(target_os = "android") {
    "libvulkan.so"
} else {
    "libvulkan.so.1"
};

/// `ash` predates this extension, whose one number is both a component type and a structure type.
pub(super) const BFLOAT16: &CStr = c"VK_KHR_shader_bfloat16";
const BFLOAT16_NUMBER: i32 = 1_000_141_000;

/// `VkPhysicalDeviceShaderBfloat16FeaturesKHR`.
#[repr(C)]
pub(super) struct Bfloat16Features {
    s_type: vk::StructureType,
    p_next: *mut c_void,
    /// They are the type, its dot product, and its cooperative matrices.
    features: [vk::Bool32; 3],
}

// SAFETY: the structure has the specification's layout, and extends that one there.
unsafe impl vk::ExtendsPhysicalDeviceFeatures2 for Bfloat16Features {}

impl Bfloat16Features {
    pub fn of_matrices() -> Self {
        let s_type = vk::StructureType::from_raw(BFLOAT16_NUMBER);
        Self { s_type, p_next: ptr::null_mut(), features: [vk::TRUE, vk::FALSE, vk::TRUE] }
    }
}

/// A device that can run our kernels.
#[derive(Clone)]
pub(in crate::backend::vulkan) struct Physical {
    pub instance: &'static ash::Instance,
    pub(super) raw: vk::PhysicalDevice,
    pub description: Description,
    pub hardware: Hardware,
    pub policy: Policy,
    /// The PCI domain, bus and device.
    pub(super) pci_address: Option<[u32; 3]>,
    /// It changes whenever compiled pipelines would.
    pub(super) cache_id: u128,
    /// Text in the sources, and the mistake that a test plants in its place.
    pub planted_fault: Option<[&'static str; 2]>,
}

impl Physical {
    pub fn into_device(self, index: usize) -> Arc<dyn Backend> {
        let info = self.description.info(index, &self.hardware);
        Arc::new(ShaderDevice::new(info, self.hardware, self.policy.clone(), self))
    }
}

/// Neither the loader nor the instance is ever closed, since drivers leave threads behind.
static INSTANCE: LazyLock<Result<(ash::Entry, ash::Instance), String>> = LazyLock::new(|| {
    let missing = |_| format!("no Vulkan loader is installed: {LOADER} can't be loaded");
    let application =
        vk::ApplicationInfo::default().engine_name(c"gemmux").api_version(vk::API_VERSION_1_3);
    // SAFETY: it is the loader that the machine's owner has installed for any program, the function has
    // its type in the specification, and the library stays loaded.
    unsafe {
        let loader = Box::leak(Box::new(libloading::Library::new(LOADER).map_err(missing)?));
        let get_instance_proc_addr = *loader.get(b"vkGetInstanceProcAddr").map_err(missing)?;
        let entry = ash::Entry::from_static_fn(ash::StaticFn { get_instance_proc_addr });
        match entry.create_instance(
            &vk::InstanceCreateInfo::default().application_info(&application),
            None,
        ) {
            Ok(instance) => Ok((entry, instance)),
            Err(vk::Result::ERROR_INCOMPATIBLE_DRIVER) => {
                Err("no Vulkan driver is installed".into())
            }
            Err(code) => Err(format!("Vulkan failed to start: VK_{code:?}")),
        }
    }
});

/// Loads every driver, and gives each of their devices, or why it is left out.
pub(in crate::backend::vulkan) fn list_devices() -> Result<Vec<Result<Physical, String>>, String> {
    keeping_handlers(|| {
        let (entry, instance) = INSTANCE.as_ref().map_err(String::clone)?;
        // SAFETY: the instance lasts for ever. A loader whose drivers have no device reports a failure.
        let devices = unsafe { instance.enumerate_physical_devices() }.unwrap_or_default();
        Ok(devices.into_iter().map(|raw| describe(entry, instance, raw)).collect())
    })
}

fn text(name: Result<&CStr, FromBytesUntilNulError>) -> String {
    name.unwrap_or_default().to_string_lossy().into()
}

/// The features that only some devices have, or else the name of a missing one that all must have.
/// [`Gpu::start`](super::gpu::Gpu::start) turns the same ones on.
fn optional_features(
    (instance, raw): (&ash::Instance, vk::PhysicalDevice),
    has: impl Fn(&CStr) -> bool,
) -> Result<[bool; 4], &'static str> {
    let mut v11 = vk::PhysicalDeviceVulkan11Features::default();
    let mut v12 = vk::PhysicalDeviceVulkan12Features::default();
    let mut matrices = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default();
    let mut bfloat16 =
        Bfloat16Features { features: [vk::FALSE; 3], ..Bfloat16Features::of_matrices() };
    let mut all = vk::PhysicalDeviceFeatures2::default().push_next(&mut v11).push_next(&mut v12);
    if has(cooperative_matrix::NAME) {
        all = all.push_next(&mut matrices);
    }
    if has(BFLOAT16) {
        all = all.push_next(&mut bfloat16);
    }
    // SAFETY: the device has the version or the extension of each structure.
    unsafe { instance.get_physical_device_features2(raw, &mut all) };
    let core = all.features;
    let required = [
        (core.shader_int64, "64-bit integers"),
        (core.shader_int16 & v11.storage_buffer16_bit_access, "16-bit integers"),
        (v12.shader_int8 & v12.storage_buffer8_bit_access, "8-bit integers"),
    ];
    match required.into_iter().find(|it| it.0 == vk::FALSE) {
        Some((_, missing)) => Err(missing),
        None => {
            let found = [
                v12.shader_float16,
                core.shader_float64,
                matrices.cooperative_matrix,
                bfloat16.features[2],
            ];
            Ok(found.map(|it| it != vk::FALSE))
        }
    }
}

/// Where the widths can't differ in a rule, it is asked for only if all of them have it.
fn float_controls(of: &vk::PhysicalDeviceVulkan12Properties) -> Vec<(FloatControl, u32)> {
    use vk::ShaderFloatControlsIndependence as Independence;
    let rules = [
        (
            FloatControl::KeepsSubnormals,
            of.denorm_behavior_independence,
            [
                of.shader_denorm_preserve_float16,
                of.shader_denorm_preserve_float32,
                of.shader_denorm_preserve_float64,
            ],
        ),
        (
            FloatControl::KeepsSpecialValues,
            Independence::ALL,
            [
                of.shader_signed_zero_inf_nan_preserve_float16,
                of.shader_signed_zero_inf_nan_preserve_float32,
                of.shader_signed_zero_inf_nan_preserve_float64,
            ],
        ),
        (
            FloatControl::RoundsToNearest,
            of.rounding_mode_independence,
            [
                of.shader_rounding_mode_rte_float16,
                of.shader_rounding_mode_rte_float32,
                of.shader_rounding_mode_rte_float64,
            ],
        ),
    ];
    let of_rule = |(control, independence, [half, single, double]): (_, _, [vk::Bool32; 3])| {
        let usable = match independence {
            Independence::ALL => [half, single, double],
            Independence::TYPE_32_ONLY => [half & double, single, half & double],
            _ => [half & single & double; 3],
        };
        usable
            .into_iter()
            .zip([16, 32, 64])
            .filter(|it| it.0 != vk::FALSE)
            .map(move |it| (control, it.1))
    };
    rules.into_iter().flat_map(of_rule).collect()
}

fn matrix_of(it: vk::CooperativeMatrixPropertiesKHR) -> Option<(Elements, [usize; 3])> {
    let elements = match (it.a_type, it.c_type) {
        (Component::FLOAT16, Component::FLOAT32) => Elements::F16,
        (own, Component::FLOAT32) if own.as_raw() == BFLOAT16_NUMBER => Elements::Bf16,
        (Component::SINT8, Component::SINT32) => Elements::Int8,
        _ => return None,
    };
    let is_plain = (it.a_type, it.c_type) == (it.b_type, it.result_type)
        && it.saturating_accumulation == vk::FALSE
        && it.scope == vk::ScopeKHR::SUBGROUP;
    is_plain.then_some((elements, [it.m_size, it.n_size, it.k_size].map(|len| len as usize)))
}

fn describe(
    entry: &ash::Entry,
    instance: &'static ash::Instance,
    raw: vk::PhysicalDevice,
) -> Result<Physical, String> {
    // SAFETY: the device is the instance's.
    let (core, extensions, memory) = unsafe {
        let extensions = instance.enumerate_device_extension_properties(raw).unwrap_or_default();
        (
            instance.get_physical_device_properties(raw),
            extensions,
            instance.get_physical_device_memory_properties(raw),
        )
    };
    let model = text(core.device_name_as_c_str());
    if core.api_version < vk::API_VERSION_1_3 {
        return Err(format!("{model} is older than Vulkan 1.3"));
    }
    let has = |name: &CStr| extensions.iter().any(|it| it.extension_name_as_c_str() == Ok(name));
    let [has_f16, has_f64, has_matrices, has_bf16] = optional_features((instance, raw), has)
        .map_err(|missing| format!("{model} lacks {missing}"))?;

    let mut v11 = vk::PhysicalDeviceVulkan11Properties::default();
    let mut v12 = vk::PhysicalDeviceVulkan12Properties::default();
    let mut v13 = vk::PhysicalDeviceVulkan13Properties::default();
    let mut pci = vk::PhysicalDevicePCIBusInfoPropertiesEXT::default();
    let mut nvidia = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
    let mut amd = vk::PhysicalDeviceShaderCoreProperties2AMD::default();
    let mut arm = vk::PhysicalDeviceShaderCoreBuiltinsPropertiesARM::default();
    let optional: [(_, &mut dyn vk::ExtendsPhysicalDeviceProperties2); 4] = [
        (vk::EXT_PCI_BUS_INFO_NAME, &mut pci),
        (vk::NV_SHADER_SM_BUILTINS_NAME, &mut nvidia),
        (vk::AMD_SHADER_CORE_PROPERTIES2_NAME, &mut amd),
        (vk::ARM_SHADER_CORE_BUILTINS_NAME, &mut arm),
    ];
    let all = vk::PhysicalDeviceProperties2::default()
        .push_next(&mut v11)
        .push_next(&mut v12)
        .push_next(&mut v13);
    let mut all =
        optional.into_iter().filter(|it| has(it.0)).fold(all, |all, it| all.push_next(it.1));
    // SAFETY: the device has the version or the extension of each structure.
    unsafe { instance.get_physical_device_properties2(raw, &mut all) };
    if v12.shader_signed_zero_inf_nan_preserve_float32 == vk::FALSE {
        return Err(format!("{model} doesn't keep Inf and NaN"));
    }

    let mut shapes = Vec::new();
    if has_matrices
        && has_f16
        && v13.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE)
    {
        let extension = cooperative_matrix::Instance::new(entry, instance);
        // SAFETY: the device has the extension.
        let listed = unsafe { extension.get_physical_device_cooperative_matrix_properties(raw) };
        shapes.extend(listed.into_iter().flatten().filter_map(matrix_of));
        shapes.retain(|it| has_bf16 || it.0 != Elements::Bf16);
    }
    let (kind, vendor) = match core.device_type {
        vk::PhysicalDeviceType::CPU => (DeviceKind::Cpu, Vendor::Cpu),
        vk::PhysicalDeviceType::DISCRETE_GPU => (DeviceKind::Discrete, Vendor::of(core.vendor_id)),
        _ => (DeviceKind::Integrated, Vendor::of(core.vendor_id)),
    };
    // An Intel thread has twice the registers in subgroups of 16.
    let subgroup_threads =
        if vendor == Vendor::Intel { v13.min_subgroup_size.max(16) } else { v11.subgroup_size };
    let heaps = memory
        .memory_heaps_as_slice()
        .iter()
        .filter(|it| it.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (limits, memory_bytes) = (core.limits, heaps.map(|heap| heap.size).max().unwrap_or(0));
    let largest_buffer = v13.max_buffer_size.min(v11.max_memory_allocation_size).min(memory_bytes);
    let cores = nvidia.shader_sm_count | amd.active_compute_unit_count | arm.shader_core_count;
    let description = Description {
        model,
        kind,
        vendor,
        driver: format!(
            "{} {}",
            text(v12.driver_name_as_c_str()),
            text(v12.driver_info_as_c_str())
        ),
        version: [vk::api_version_major(core.api_version), vk::api_version_minor(core.api_version)],
        memory_bytes,
        cores: (cores > 0).then_some(cores as usize),
        limits: [
            limits.max_compute_work_group_invocations.min(limits.max_compute_work_group_size[0])
                as usize,
            limits.max_compute_shared_memory_size as usize,
            // Buffers are allocated in whole vectors.
            usize::try_from(largest_buffer).unwrap_or(usize::MAX) & !15,
        ],
        max_groups: limits.max_compute_work_group_count[0] as usize,
        max_subgroups: v13.max_compute_workgroup_subgroups as usize,
        subgroup_threads: subgroup_threads as usize,
        matrices: shapes,
        has_f16,
        has_f64,
        float_controls: float_controls(&v12),
    };
    tracing::debug!("Vulkan has {description:?}");
    Ok(Physical {
        instance,
        raw,
        hardware: description.hardware(),
        description,
        policy: Policy::of_device(false),
        pci_address: has(vk::EXT_PCI_BUS_INFO_NAME).then_some([
            pci.pci_domain,
            pci.pci_bus,
            pci.pci_device,
        ]),
        cache_id: u128::from_be_bytes(core.pipeline_cache_uuid),
        planted_fault: None,
    })
}
