//! The devices of every platform, described without starting any of them.

use std::ptr;
use std::sync::{Arc, Mutex};

use opencl_sys as cl;

use super::api::{self, Handle, Status, call, code_name};
use super::library::platforms;
use crate::backend::DeviceKind;
use crate::backend::known_answer::Policy;
use crate::backend::opencl::installed::Library;
use crate::backend::shader::Hardware;
use crate::backend::shader::signals::keeping_handlers;
use crate::backend::shader::vendor::Vendor;
use crate::sync::lock;

/// What OpenCL says of one device that can run our kernels.
#[derive(Clone)]
pub(in crate::backend::opencl) struct Description {
    pub(super) platform: Arc<Handle>,
    pub(super) device: Arc<Handle>,
    pub model: String,
    pub kind: DeviceKind,
    /// The version of its language, such as `OpenCL C 1.2`.
    pub language: String,
    pub driver: String,
    pub memory_bytes: u64,
    pub compute_units: usize,
    pub has_f64: bool,
    pub keeps_f32_subnormals: bool,
    /// The PCI domain, bus and device.
    pub pci_address: Option<[u32; 3]>,
    pub hardware: Hardware,
    pub policy: Policy,
    /// Text in the sources, and the mistake that a test plants in its place.
    pub planted_fault: Option<[&'static str; 2]>,
}

/// Loads the libraries, and gives each of their devices, or why it is left out.
pub(in crate::backend::opencl) fn list_devices(
    libraries: &[Library],
) -> Vec<Result<Description, String>> {
    // While one thread starts PoCL's devices, another is shown none, or ones that crash when asked.
    static LISTING: Mutex<()> = Mutex::new(());
    let _alone = lock(&LISTING);
    let (mut found, mut seen) = (Vec::new(), Vec::new());
    for library in libraries {
        keeping_handlers(|| match platforms(library) {
            Err(reason) => found.push(Err(reason)),
            Ok(mut platforms) => {
                // Installers often register one driver twice.
                platforms.retain(|platform| !seen.contains(&platform.raw));
                seen.extend(platforms.iter().map(|platform| platform.raw));
                found.extend(platforms.into_iter().flat_map(|it| describe_platform(&Arc::new(it))));
            }
        });
    }
    found
}

fn describe_platform(platform: &Arc<Handle>) -> Vec<Result<Description, String>> {
    // SAFETY: `text` passes room for the size that it gives.
    let name = api::text(|size, to, needed| unsafe {
        call!(platform.api, clGetPlatformInfo(platform.raw, cl::CL_PLATFORM_NAME, size, to, needed))
    });
    let name = name.unwrap_or_else(|_| "a platform".into());
    let describe_or_skip = |device: Device| {
        let describe = || match obstacle(&device)? {
            Some(obstacle) => Ok(Err(format!("{} {obstacle}", device.text(cl::CL_DEVICE_NAME)?))),
            None => describe(device, platform, &name).map(Ok),
        };
        let failed = |code| Err(format!("{name} can't describe a device: {}", code_name(code)));
        describe().unwrap_or_else(failed)
    };
    match devices_of(platform) {
        Ok(devices) => devices.into_iter().map(describe_or_skip).collect(),
        Err(cl::CL_DEVICE_NOT_FOUND) => vec![Err(format!("{name} has no device"))],
        Err(code) => vec![Err(format!("{name} can't list its devices: {}", code_name(code)))],
    }
}

struct Device(Handle);

fn devices_of(&Handle { raw, api, .. }: &Handle) -> Status<Vec<Device>> {
    let (all, mut count) = (cl::CL_DEVICE_TYPE_ALL, 0);
    // SAFETY: the call writes one integer.
    unsafe { call!(api, clGetDeviceIDs(raw, all, 0, ptr::null_mut(), &mut count))? };
    let mut ids = vec![ptr::null_mut(); count as usize];
    // SAFETY: the call writes at most `count` devices.
    unsafe { call!(api, clGetDeviceIDs(raw, all, count, ids.as_mut_ptr(), ptr::null_mut()))? };
    Ok(ids.into_iter().map(|raw| Device(Handle { raw, api, release: None })).collect())
}

impl Device {
    fn query(&self, name: u32) -> impl Fn(usize, *mut std::ffi::c_void, *mut usize) -> Status {
        // SAFETY: only the functions of `api` call this, and they pass room for `size` bytes.
        move |size, to, needed| unsafe {
            call!(self.0.api, clGetDeviceInfo(self.0.raw, name, size, to, needed))
        }
    }

    fn get<T: bytemuck::Pod>(&self, name: u32) -> Status<T> {
        api::value(self.query(name))
    }

    fn is(&self, name: u32) -> Status<bool> {
        self.get::<u32>(name).map(|flag| flag != 0)
    }

    fn text(&self, name: u32) -> Status<String> {
        api::text(self.query(name))
    }
}

/// Why gemmux can't use the device, if it can't.
fn obstacle(device: &Device) -> Status<Option<&'static str>> {
    let lacks_long = device.text(cl::CL_DEVICE_PROFILE)?.contains("EMBEDDED")
        && !device.text(cl::CL_DEVICE_EXTENSIONS)?.contains("cles_khr_int64");
    let is_little_endian = device.is(cl::CL_DEVICE_ENDIAN_LITTLE)?;
    let obstacles = [
        (!device.is(cl::CL_DEVICE_AVAILABLE)?, "is not available"),
        (!device.is(cl::CL_DEVICE_COMPILER_AVAILABLE)?, "has no compiler"),
        (is_before_1_2(&device.text(cl::CL_DEVICE_OPENCL_C_VERSION)?), "is older than OpenCL 1.2"),
        (is_little_endian != cfg!(target_endian = "little"), "has another byte order"),
        (lacks_long, "lacks 64-bit integers"),
    ];
    Ok(obstacles.into_iter().find_map(|(applies, obstacle)| applies.then_some(obstacle)))
}

fn is_before_1_2(language: &str) -> bool {
    matches!(language.split_whitespace().nth(2), Some("1.0" | "1.1"))
}

fn pci_address(device: &Device, has: impl Fn(&str) -> bool) -> Option<[u32; 3]> {
    if has("cl_khr_pci_bus_info") {
        let [domain, bus, slot, _] = device.get::<[u32; 4]>(cl::CL_DEVICE_PCI_BUS_INFO_KHR).ok()?;
        return Some([domain, bus, slot]);
    }
    // AMD's own answer starts with 1 for PCIe, and ends in the bus, device and function.
    let is_amd = has("cl_amd_device_attribute_query");
    let topology = is_amd.then(|| device.get::<[u32; 6]>(cl::CL_DEVICE_TOPOLOGY_AMD).ok())??;
    let [_, bus, slot, _] = topology[5].to_ne_bytes();
    (topology[0] == 1).then_some([0, bus.into(), slot.into()])
}

fn describe(device: Device, platform: &Arc<Handle>, platform_name: &str) -> Status<Description> {
    let is_cpu = device.get::<u64>(cl::CL_DEVICE_TYPE)? & cl::CL_DEVICE_TYPE_CPU != 0;
    let vendor =
        if is_cpu { Vendor::Cpu } else { Vendor::of(device.get(cl::CL_DEVICE_VENDOR_ID)?) };
    let kind = match device.is(cl::CL_DEVICE_HOST_UNIFIED_MEMORY) {
        _ if is_cpu => DeviceKind::Cpu,
        Ok(true) => DeviceKind::Integrated,
        _ => DeviceKind::Discrete,
    };
    let extensions = device.text(cl::CL_DEVICE_EXTENSIONS)?;
    let has = |extension: &str| extensions.split_whitespace().any(|name| name == extension);
    let size = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
    let axes = api::list::<usize>(device.query(cl::CL_DEVICE_MAX_WORK_ITEM_SIZES))?;
    let first_axis = axes.first().copied().unwrap_or(1);
    let name = device.text(cl::CL_DEVICE_NAME)?;
    let megahertz = device.get(cl::CL_DEVICE_MAX_CLOCK_FREQUENCY).unwrap_or(0);
    let capability = has("cl_nv_device_attribute_query").then(|| {
        let digit = |name| device.get::<u32>(name).unwrap_or(0);
        let major = digit(cl::CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV);
        format!("sm_{major}{}", digit(cl::CL_DEVICE_COMPUTE_CAPABILITY_MINOR_NV))
    });
    let compute_units = device.get::<u32>(cl::CL_DEVICE_MAX_COMPUTE_UNITS)? as usize;
    let limits = [
        device.get::<usize>(cl::CL_DEVICE_MAX_WORK_GROUP_SIZE)?.min(first_axis).max(1),
        size(device.get(cl::CL_DEVICE_LOCAL_MEM_SIZE)?),
        size(device.get(cl::CL_DEVICE_MAX_MEM_ALLOC_SIZE)?),
    ];
    let chip = capability.as_ref().unwrap_or(&name);
    let hardware = vendor.hardware(chip, compute_units, megahertz, limits);
    // AMD's own name for a device is only that of its instruction set.
    let board = has("cl_amd_device_attribute_query")
        .then(|| device.text(cl::CL_DEVICE_BOARD_NAME_AMD).ok());
    let model = board.flatten().filter(|board| !board.is_empty()).unwrap_or(name);
    let language = device.text(cl::CL_DEVICE_OPENCL_C_VERSION)?;
    let driver = format!("{platform_name} {}", device.text(cl::CL_DRIVER_VERSION)?);
    Ok(Description {
        model,
        kind,
        language: language.split(' ').take(3).collect::<Vec<_>>().join(" "),
        driver,
        policy: Policy::of_device(false),
        memory_bytes: device.get(cl::CL_DEVICE_GLOBAL_MEM_SIZE)?,
        compute_units,
        has_f64: has("cl_khr_fp64"),
        keeps_f32_subnormals: device.get::<u64>(cl::CL_DEVICE_SINGLE_FP_CONFIG)? & cl::CL_FP_DENORM
            != 0,
        pci_address: pci_address(&device, has),
        hardware,
        planted_fault: None,
        platform: Arc::clone(platform),
        device: Arc::new(device.0),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::opencl::tests::{all_devices, all_libraries};

    #[test]
    fn threads_that_list_at_once_see_the_same_devices() {
        let models = || {
            Vec::from_iter(
                all_devices().map(|description| description.map(|description| description.model)),
            )
        };
        let lists = std::thread::scope(|scope| {
            [(); 8].map(|()| scope.spawn(models)).map(|thread| thread.join().unwrap())
        });
        assert_eq!(lists, [(); 8].map(|()| models()));
    }

    #[test]
    fn a_broken_driver_is_only_a_reason_and_one_that_is_named_twice_counts_once() {
        let libraries =
            [vec![Library::Icd("/no/such.so".into())], all_libraries(), all_libraries()];
        let found = list_devices(&libraries.concat());
        assert!(found[0].as_ref().is_err_and(|why| why.starts_with("/no/such.so can't be loaded")));
        assert_eq!(found.iter().flatten().count(), all_devices().flatten().count());
        assert!(is_before_1_2("OpenCL C 1.1 ") && !is_before_1_2("OpenCL C 3.0 v1.r32p1"));
    }
}
