//! BLAS calls, under the standard names and those of SciPy's and 64-bit builds.

use gemmux::drop_in::{self, Reason};
use gemmux::{DType, Device, DeviceKind};
use gemmux_interpose::blas::{Blas, Call, Naming, Served};
use gemmux_interpose::{Product, Site, blas_routines, host_device, run_on_host};
use once_cell::race::OnceBox;

use crate::outcome::{Refusal, count, require};
use crate::settings::settings;

macro_rules! families {
    ($($prefix:literal $suffix:literal),+) => {$(
        blas_routines!(
            $prefix,
            $suffix,
            |site| learn(site, Naming { prefix: $prefix, suffix: $suffix }),
            serve
        );
    )+};
}

families!("" "", "" "64_", "scipy_" "", "scipy_" "64_");

pub fn learn(site: &Site, naming: Naming) -> Blas {
    let (mut blas, settings) = (Blas::learn(site, naming, true), settings());
    let is_never_faster = site.name.contains("gemv") && blas.peer.is_some_and(|it| it.is_tuned());
    blas.is_bypassed = is_never_faster && !settings.takes_all && settings.counts.is_none();
    blas
}

/// # Safety
/// The call's operands must be valid.
pub unsafe fn serve(blas: &Blas, call: Call) -> Served {
    let product = call.as_ref().ok().filter(|_| blas.is_understood());
    let take = || {
        require(blas.is_understood(), Refusal::UnknownIntegers)?;
        let product = product.ok_or(Refusal::Illegal)?;
        let device = choose_device(blas, product)?;
        // SAFETY: the caller's contract.
        unsafe { run(blas, product, device) }.map(|()| device)
    };
    let outcome = take();
    count(blas.routine, product, outcome.err());
    // A call that is repeated from memory would not be counted.
    let may_repeat = settings().counts.is_none();
    match (outcome, call) {
        (Ok(device), _) if may_repeat => Served::AlwaysOn(device, settings().precision),
        (Ok(_), _) => Served::Done,
        (Err(Refusal::Slower(_)), _) if may_repeat => Served::AlwaysPassOn,
        (Err(_), _) if blas.peer.is_some() => Served::PassOn,
        (Err(_), Err(illegal)) => {
            illegal.report(blas.routine);
            Served::Done
        }
        (Err(refusal), Ok(_)) => blas.abort(&refusal.describe()),
    }
}

/// The device that is faster than the program's BLAS. Without one of those, every call is ours.
#[inline]
pub fn choose_device(blas: &Blas, product: &Product) -> Result<&'static Device, Refusal> {
    let Devices { named, cpu } = devices().ok_or(Refusal::Failed)?;
    let Some(peer) = blas.peer.as_ref().filter(|_| !settings().takes_all) else { return Ok(named) };
    let workload = product.workload();
    match (drop_in::through_gpu(&workload, named), cpu) {
        (Ok(()), _) => Ok(named),
        (Err(reason), None) => Err(reason.into()),
        // A library that has `sbgemm` has kernels for it, which gemmux was not compared with.
        (Err(_), Some(_)) if product.input == DType::Bf16 => Err(Reason::UnmeasuredCpu.into()),
        (Err(_), Some(cpu)) => Ok(peer.is_slower_on(&workload).map(|()| cpu)?),
    }
}

struct Devices {
    /// What `--device` names.
    named: &'static Device,
    /// The CPU alone, if that is among its members.
    cpu: Option<Device>,
}

#[inline]
fn devices() -> Option<&'static Devices> {
    static DEVICES: OnceBox<Option<Devices>> = OnceBox::new();
    let open = || {
        let named = host_device().inspect_err(|cause| _ = Refusal::after(cause)).ok()?;
        let is_a_cpu = |member: &Device| member.info().is_some_and(|it| it.kind == DeviceKind::Cpu);
        // Listing the members of `auto` would load drivers.
        let has_cpu = named.name() == "auto" || named.members().iter().any(is_a_cpu);
        Some(Devices { named, cpu: Device::open("cpu").ok().filter(|_| has_cpu) })
    };
    DEVICES.get_or_init(|| Box::new(open())).as_ref()
}

/// # Safety
/// The product's operands must be valid.
#[inline]
pub unsafe fn run(blas: &Blas, product: &Product, device: &Device) -> Result<(), Refusal> {
    // SAFETY: the caller's contract.
    match unsafe { run_on_host(product, blas, device, settings().precision, blas.peer.is_none()) } {
        Ok(has_run) => require(has_run, Refusal::Overlap),
        Err(cause) => {
            let refusal = Refusal::after(&cause);
            // A C that is added to may be half done, and then nobody can finish it.
            if refusal != Refusal::Layout && product.reads_output() {
                blas.abort(&cause);
            }
            Err(refusal)
        }
    }
}
