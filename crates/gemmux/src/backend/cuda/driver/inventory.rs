//! The GPUs in the machine, described without starting any of them.

use std::ffi::CStr;
use std::sync::{Arc, LazyLock, OnceLock};

use nvml_wrapper::Nvml;

use super::sys::{self, DeviceAttribute as Attribute};
use super::{Context, check};
use crate::backend::DeviceUsage;
use crate::backend::cuda::gpu::{Gpu, has_tensor_cores};
use crate::error::{Result, bail};

/// The first driver with tensor maps and PTX 8.0, as `1000 * major + 10 * minor`.
const OLDEST_DRIVER: i32 = 12_000;

/// One physical GPU.
pub(crate) struct Card {
    pub ordinal: i32,
    pub model: String,
    pub is_integrated: bool,
    pub driver_version: i32,
    pub gpu: Gpu,
    pub(super) handle: sys::Device,
    bus_id: String,
    context: OnceLock<Arc<Context>>,
}

pub(crate) fn version_name(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// All GPUs, or why the driver can't list them.
pub(crate) fn cards() -> Result<Vec<Card>> {
    if let Err(cause) = sys::load_driver() {
        tracing::debug!("{cause:?}");
        bail!(DeviceUnavailable, "no NVIDIA driver is installed");
    }
    let (mut version, mut count) = (0, 0);
    // SAFETY: every driver has this function, and it writes one integer.
    check(unsafe { sys::cuDriverGetVersion(&mut version) }, "tell its version")?;
    if version < OLDEST_DRIVER {
        let name = version_name(version);
        bail!(
            DeviceUnavailable,
            "the NVIDIA driver is for CUDA {name}: install one for 12.0 or later"
        );
    }
    // SAFETY: the flags must be 0, and the count is one integer.
    unsafe {
        check(sys::cuInit(0), "start")?;
        check(sys::cuDeviceGetCount(&mut count), "count its GPUs")?;
    }
    (0..count).map(|ordinal| Card::describe(ordinal, version)).collect()
}

impl Card {
    fn describe(ordinal: i32, driver_version: i32) -> Result<Self> {
        const ACTION: &str = "describe a GPU";
        let (mut handle, mut memory_bytes, mut model, mut bus_id) = (0, 0, [0u8; 256], [0u8; 32]);
        // SAFETY: the driver is started, and each call writes one value, or text of the given length.
        unsafe {
            check(sys::cuDeviceGet(&mut handle, ordinal), ACTION)?;
            check(sys::cuDeviceTotalMem_v2(&mut memory_bytes, handle), ACTION)?;
            check(sys::cuDeviceGetName(model.as_mut_ptr().cast(), 255, handle), ACTION)?;
            check(sys::cuDeviceGetPCIBusId(bus_id.as_mut_ptr().cast(), 31, handle), ACTION)?;
        }
        let text = |bytes: &[u8]| {
            CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
        };
        let get = |attribute| -> Result<u32> {
            let mut value = 0;
            // SAFETY: the handle is valid, and the call writes one integer.
            check(unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, handle) }, ACTION)?;
            Ok(value.unsigned_abs())
        };
        let memory_hertz = 1e3 * f64::from(get(Attribute::MemoryClockRate).unwrap_or(0));
        let bus_bytes = f64::from(get(Attribute::GlobalMemoryBusWidth).unwrap_or(0) / 8);
        let capability =
            10 * get(Attribute::ComputeCapabilityMajor)? + get(Attribute::ComputeCapabilityMinor)?;
        let gpu = Gpu {
            capability,
            has_tensor_cores: has_tensor_cores(capability, &text(&model)),
            multiprocessors: get(Attribute::MultiprocessorCount)? as usize,
            block_shared_bytes: get(Attribute::MaxSharedMemoryPerBlockOptIn)?
                .max(get(Attribute::MaxSharedMemoryPerBlock)?),
            l2_bytes: get(Attribute::L2CacheSize)? as usize,
            memory_bytes,
            cycles_per_second: 1e3 * f64::from(get(Attribute::ClockRate).unwrap_or(0)),
            bytes_per_second: 2.0 * memory_hertz * bus_bytes,
        };
        Ok(Self {
            ordinal,
            model: text(&model),
            is_integrated: get(Attribute::Integrated)? != 0,
            driver_version,
            gpu: gpu.with_plausible_rates(),
            handle,
            bus_id: text(&bus_id),
            context: OnceLock::new(),
        })
    }

    /// Starts the GPU on first need, which takes about a quarter of a second.
    pub fn context(&self) -> Result<&Arc<Context>> {
        if let Some(context) = self.context.get() {
            return Ok(context);
        }
        let context = Context::new(self)?;
        Ok(self.context.get_or_init(|| Arc::new(context)))
    }

    /// The context, unless that would start the GPU.
    pub fn started_context(&self) -> Option<&Arc<Context>> {
        self.context.get().or_else(|| self.is_started().then(|| self.context().ok())?)
    }

    /// Whether gemmux or another library in the process has started the primary context.
    pub fn is_started(&self) -> bool {
        let (mut flags, mut is_active) = (0, 0);
        // SAFETY: the handle is valid, and the call writes two integers, or on failure none.
        unsafe { sys::cuDevicePrimaryCtxGetState(self.handle, &mut flags, &mut is_active) };
        is_active != 0
    }

    /// The domain, bus and device, from a `bus_id` such as `0000:3b:00.0`.
    pub fn pci_address(&self) -> Option<[u32; 3]> {
        let mut fields = self.bus_id.split([':', '.']).map(|field| u32::from_str_radix(field, 16));
        Some([fields.next()?.ok()?, fields.next()?.ok()?, fields.next()?.ok()?])
    }

    pub fn usage(&self) -> DeviceUsage {
        static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());
        let device = NVML.as_ref().and_then(|nvml| nvml.device_by_pci_bus_id(&*self.bus_id).ok());
        device.map_or_else(DeviceUsage::default, |device| DeviceUsage {
            busy_percent: device.utilization_rates().ok().map(|rates| rates.gpu),
            used_memory_bytes: device.memory_info().ok().map(|memory| memory.used),
        })
    }
}
