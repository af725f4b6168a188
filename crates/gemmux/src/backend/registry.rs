//! The back ends of this build, and their devices by name.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use once_cell::race::OnceBox;

use super::{AbsentBackend, Backend, DeviceKind, Discovery};
use crate::error::{Error, Result, bail, error};
use crate::format::Float;
use crate::host::float::in_default_mode;
use crate::host::fork;
use crate::problem::Problem;

/// A back end, which is asked for its devices only when they are needed, because that loads its
/// driver.
struct Entry {
    name: &'static str,
    discover: fn() -> Discovery,
    /// The process that began to load the driver, or 0. No driver survives a `fork`.
    owner: AtomicU32,
    found: OnceLock<Discovery>,
}

const fn entry(name: &'static str, discover: fn() -> Discovery) -> Entry {
    Entry { name, discover, owner: AtomicU32::new(0), found: OnceLock::new() }
}

const FORKED: &str = "this process was forked after the driver was loaded: use cpu or auto here, or \
                      spawn the process instead of forking it";

static ACCELERATORS: [Entry; 4] = [
    #[cfg(feature = "cuda")]
    entry("cuda", super::cuda::discover),
    #[cfg(not(feature = "cuda"))]
    entry("cuda", || Err("gemmux was built without its `cuda` feature".into())),
    #[cfg(all(feature = "metal", target_os = "macos"))]
    entry("metal", super::metal::discover),
    #[cfg(not(all(feature = "metal", target_os = "macos")))]
    entry("metal", || Err(needs_a_mac("metal"))),
    #[cfg(feature = "opencl")]
    entry("opencl", super::opencl::discover),
    #[cfg(not(feature = "opencl"))]
    entry("opencl", || Err("gemmux was built without its `opencl` feature".into())),
    #[cfg(feature = "vulkan")]
    entry("vulkan", super::vulkan::discover),
    #[cfg(not(feature = "vulkan"))]
    entry("vulkan", || Err("gemmux was built without its `vulkan` feature".into())),
];

/// Core ML is listed and can be named, but [`all`] leaves it out, so that `auto` never picks it.
#[cfg(all(feature = "coreml", target_os = "macos"))]
static CORE_ML: Entry = entry("coreml", super::coreml::discover);
#[cfg(not(all(feature = "coreml", target_os = "macos")))]
static CORE_ML: Entry = entry("coreml", || Err(needs_a_mac("coreml")));

#[cfg(not(all(feature = "metal", feature = "coreml", target_os = "macos")))]
fn needs_a_mac(feature: &str) -> String {
    if cfg!(target_os = "macos") {
        format!("gemmux was built without its `{feature}` feature")
    } else {
        "it needs macOS".into()
    }
}

fn entries() -> impl Iterator<Item = &'static Entry> {
    ACCELERATORS.iter().chain([&CORE_ML])
}

impl Entry {
    /// Records that this process uses the driver, which bars its forked children from it. Returns
    /// `false` if a parent has done so already.
    fn claim(&self) -> bool {
        let process = fork::process_id();
        _ = self.owner.compare_exchange(0, process, SeqCst, SeqCst);
        !self.is_inherited()
    }

    /// Whether a parent process loaded the driver. A driver that was missing doesn't count.
    fn is_inherited(&self) -> bool {
        ![0, fork::process_id()].contains(&self.owner.load(SeqCst))
            && !matches!(self.found.get(), Some(Err(_)))
    }

    fn devices(&self) -> Result<&[Arc<dyn Backend>], &str> {
        if !self.claim() {
            return Err(FORKED);
        }
        self.found.get_or_init(|| in_default_mode(self.discover)).as_deref().map_err(String::as_str)
    }
}

fn unavailable(name: &str, reason: &str) -> Error {
    error!(DeviceUnavailable, "{name} is unavailable: {reason}")
}

/// The CPU has no driver, so a child of `fork` keeps it.
#[inline]
fn cpus() -> Result<&'static [Arc<dyn Backend>], &'static str> {
    static CPUS: OnceBox<Discovery> = OnceBox::new();
    CPUS.get_or_init(|| Box::new(super::cpu::discover())).as_deref().map_err(String::as_str)
}

#[inline]
pub(crate) fn cpu() -> Result<&'static Arc<dyn Backend>> {
    Ok(&cpus().map_err(|reason| unavailable("cpu", reason))?[0])
}

/// Refuses a device whose driver was loaded before this process was forked.
#[inline]
pub(crate) fn check_process(device: &dyn Backend) -> Result<()> {
    if fork::is_a_child() { check_inheritance(device) } else { Ok(()) }
}

#[cold]
fn check_inheritance(device: &dyn Backend) -> Result<()> {
    if entries().any(|entry| entry.is_inherited() && entry.name == device.info().backend()) {
        return Err(unavailable(&device.info().name, FORKED));
    }
    Ok(())
}

/// The devices of one accelerator back end. It loads that driver and no other.
#[cfg(feature = "cuda")]
pub(crate) fn devices_of(backend: &str) -> Result<&'static [Arc<dyn Backend>]> {
    let entry = ACCELERATORS.iter().find(|entry| entry.name == backend);
    entry.map_or(Ok(&[][..]), Entry::devices).map_err(|reason| unavailable(backend, reason))
}

/// The devices that `auto` may use. It loads OpenCL's and Vulkan's drivers only if they may have one.
pub(crate) fn all() -> impl Iterator<Item = &'static Arc<dyn Backend>> {
    let mut devices = Vec::from_iter(cpu());
    // A vendor's drivers share their state, so one that was inherited may break the others.
    if !entries().any(Entry::is_inherited) {
        let [cuda, metal, _opencl, _vulkan] = &ACCELERATORS;
        let native = [cuda, metal].map(Entry::devices);
        devices.extend(native.into_iter().flatten().flatten());
        #[cfg(feature = "opencl")]
        if _opencl.claim() {
            let has_native_gpu = native.iter().any(Result::is_ok);
            in_default_mode(|| devices.extend(super::opencl::for_auto(has_native_gpu)));
        }
        #[cfg(feature = "vulkan")]
        if super::vulkan::is_needed(native.iter().any(Result::is_ok)) {
            devices.extend(_vulkan.devices().unwrap_or_default());
        }
    }
    devices.into_iter()
}

/// The devices that can be named.
pub(crate) fn listed() -> impl Iterator<Item = &'static Arc<dyn Backend>> {
    cpu().into_iter().chain(entries().flat_map(|entry| entry.devices().unwrap_or_default()))
}

pub(crate) fn absent() -> impl Iterator<Item = AbsentBackend> {
    let all = std::iter::once(("cpu", cpus()))
        .chain(entries().map(|entry| (entry.name, entry.devices())));
    all.filter_map(|(name, devices)| Some(AbsentBackend { name, reason: devices.err()?.into() }))
}

/// The best of these devices. Discrete GPUs beat integrated ones, which beat CPUs. Within a kind,
/// the fastest at a large product wins, and then the first.
pub(crate) fn strongest<'a>(
    devices: impl Iterator<Item = &'a Arc<dyn Backend>>,
) -> Option<&'a Arc<dyn Backend>> {
    let rank = |device: &dyn Backend| {
        let best = device.candidates(&Problem::plain(Float::F32, [4096; 3])).into_iter().next();
        rank(device.info().kind, best.map(|candidate| candidate.seconds))
    };
    // A single device needs no prediction.
    devices.min_by(|one, other| in_default_mode(|| rank(&***one).cmp(&rank(&***other))))
}

/// The sort key of a device, which is lower for a better one.
pub(crate) fn rank(kind: DeviceKind, seconds: Option<f64>) -> impl Ord {
    (kind != DeviceKind::Discrete, kind == DeviceKind::Cpu, seconds.unwrap_or(f64::MAX).to_bits())
}

/// Finds one device by its name, or a back end's strongest by the back end's name.
pub(crate) fn find(name: &str) -> Result<&'static Arc<dyn Backend>> {
    let backend = name.split_once(':').map_or(name, |(backend, _)| backend);
    let entry = entries().find(|entry| entry.name == backend);
    let Some(devices) = entry.map(Entry::devices).or((backend == "cpu").then(cpus)) else {
        let names: Vec<_> =
            ACCELERATORS.iter().map(|entry| format!("{}[:N]", entry.name)).collect();
        bail!(
            InvalidArgument,
            "unknown device {name:?}: use auto, cpu, {}, coreml",
            names.join(", ")
        );
    };
    let devices = devices.map_err(|reason| unavailable(backend, reason))?;
    let named = devices.iter().filter(|device| name == backend || name == device.info().name);
    strongest(named).ok_or_else(|| {
        let names: Vec<_> = devices.iter().map(|device| device.info().name.as_str()).collect();
        error!(DeviceUnavailable, "there is no device {name:?}: use {}", names.join(" or "))
    })
}
