//! Listing and opening devices.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::{AnyTensor, AnyView, Explanation, Operand, Packed, Tensor, Workload};
use crate::backend::{AbsentBackend, Backend, DeviceInfo, DeviceUsage, duplicates, registry};
use crate::error::{Error, Result, bail};
use crate::format::Element;
use crate::host::float::{has_default_mode, in_default_mode};
use crate::schedule::{DeviceSet, Request, Target, check_support};

/// A processor to multiply on, several that share each product, or `auto`, which picks for each.
///
/// Every handle to one name shares one queue, on which work runs in the order of the calls.
///
/// ```
/// use gemmux::{Device, View};
///
/// let device = Device::open("auto")?; // or "cpu", "cuda", "cuda:1", "cpu,cuda:0"
/// let x = device.upload(View::new(&[1.0_f32, 2.0, 3.0, 4.0], [2, 2])?)?;
/// let y = gemmux::matmul(&x, &x)?; // queued on the device
/// assert_eq!(y.to_vec()?, [7.0, 10.0, 15.0, 22.0]); // waits
/// # Ok::<(), gemmux::Error>(())
/// ```
#[derive(Clone)]
pub struct Device {
    pub(crate) target: Target,
}

/// What [`devices`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inventory {
    /// The description of each device, the CPU first. [`Device::open`] takes their names.
    pub devices: Vec<DeviceInfo>,
    /// The back ends that have no device here, each with the reason.
    pub absent: Vec<AbsentBackend>,
}

/// Lists the machine's devices. It loads their drivers, but starts none of them.
pub fn devices() -> Inventory {
    Inventory {
        devices: registry::listed().map(|device| device.info().clone()).collect(),
        absent: registry::absent().collect(),
    }
}

impl Device {
    /// Opens `auto`, `cpu`, `cuda:N`, `opencl:N`, `vulkan:N`, `metal:N` or `coreml`. A bare `cuda` is the
    /// strongest device of that back end.
    ///
    /// With a comma-separated list, each product of host matrices is split over those devices, in
    /// proportion to their speed.
    pub fn open(name: &str) -> Result<Self> {
        Ok(Self { target: Target::open(name)? })
    }

    /// Where products go that name no device: what `GEMMUX_DEVICE` names, or else `auto`.
    pub fn from_env() -> Result<Self> {
        Ok(Self { target: Target::from_environment()?.clone() })
    }

    pub(crate) fn of(backend: &Arc<dyn Backend>) -> Self {
        Self { target: Target::of(DeviceSet::One(Arc::clone(backend))) }
    }

    pub(super) fn backend(&self) -> Option<&Arc<dyn Backend>> {
        if let DeviceSet::One(backend) = &self.target.members { Some(backend) } else { None }
    }

    /// Limits what one product of host matrices takes of each device's own memory, to 1 MiB or
    /// more. A larger product streams through it. The default is `GEMMUX_MEMORY_LIMIT`, or else
    /// three quarters of that memory.
    ///
    /// Tensors, and idle memory that earlier products left in the device's pool, don't count.
    pub fn with_memory_limit(mut self, bytes: u64) -> Result<Self> {
        self.target.limit_memory(bytes)?;
        Ok(self)
    }

    /// Says whether `auto` may use an integrated GPU in a machine that has a discrete one. By
    /// default it doesn't, unless `GEMMUX_INTEGRATED_GPUS` is 1.
    #[must_use]
    pub fn with_integrated_gpus(mut self, is_allowed: bool) -> Self {
        self.target.takes_integrated_gpus = is_allowed;
        self
    }

    /// Lets the CPU multiply the host matrices that a named GPU can't: for a type that it lacks, or
    /// when it fails or runs out of memory part-way. It is for callers that can't report an error.
    #[must_use]
    pub fn with_cpu_fallback(mut self) -> Self {
        self.target.falls_back_to_cpu = true;
        self
    }

    /// Says whether `auto` adds the time of starting a GPU, about half a second, to each product's.
    /// That suits a process that multiplies once. By default it doesn't, since later products repay it.
    #[must_use]
    pub fn with_start_up_counted(mut self, is_counted: bool) -> Self {
        self.target.counts_start_up = is_counted;
        self
    }

    /// The single devices that its products may run on. For `auto` they are each GPU once, the
    /// strongest first, and then the CPU; finding them loads their drivers, but starts none.
    pub fn members(&self) -> Vec<Self> {
        let member = |device| Target { members: DeviceSet::One(device), ..self.target.clone() };
        self.target.devices().into_iter().map(|device| Self { target: member(device) }).collect()
    }

    /// Says where this thread's product of host matrices would run, without starting any device.
    ///
    /// ```
    /// use gemmux::{DType, Device, Workload};
    ///
    /// let explanation = Device::open("auto")?.explain(&Workload::new(DType::F32, 64, 64, 64))?;
    /// assert_eq!(explanation.chosen.shares[0].device, "cpu");
    /// # Ok::<(), gemmux::Error>(())
    /// ```
    pub fn explain(&self, workload: &Workload) -> Result<Explanation> {
        check_support(self.target.members.named(), workload.dtype)?;
        let request = Request::on_host(workload.problem()?, &self.target);
        let place =
            if has_default_mode() { Request::place } else { Request::place_in_another_mode };
        in_default_mode(|| {
            let (placement, reason) = place(&request)?;
            if !request.with_estimates(&placement).is_possible() {
                bail!(Unsupported, "{self} has no kernel for {workload}");
            }
            Ok(Explanation::new(&request, &placement, reason))
        })
    }

    /// The full name, such as `cuda:0` for a device opened as `cuda`.
    pub fn name(&self) -> &str {
        self.target.members.name()
    }

    /// Describes the device, if the name stands for exactly one.
    pub fn info(&self) -> Option<&DeviceInfo> {
        self.backend().map(|backend| backend.info())
    }

    /// For an OpenCL or Vulkan device, the same processor under a better driver: the `cpu`, `cuda` or
    /// `metal` device, or another of those two. `auto` uses only that one.
    pub fn same_as(&self) -> Option<Self> {
        duplicates::preferred_duplicate(&**self.backend()?, registry::listed()).map(Self::of)
    }

    /// How busy the device is now.
    pub fn usage(&self) -> DeviceUsage {
        let usable = self.backend().filter(|backend| registry::check_process(&***backend).is_ok());
        usable.map_or_else(DeviceUsage::default, |backend| backend.usage())
    }

    /// Copies an array to a tensor that stays on this device. For `auto` or a list, that is its
    /// strongest member that has the type.
    pub fn upload<'a, T: Element>(
        &self,
        source: impl Operand<'a, Element = T>,
    ) -> Result<Tensor<T>> {
        Tensor::copy_of(source.into_view()?, Some(self.target.home(T::DTYPE)?))
    }

    /// Copies a matrix to this device as the B of many products, which then skip rearranging it.
    pub fn pack<'a, T: Element>(&self, source: impl Operand<'a, Element = T>) -> Result<Packed<T>> {
        Packed::new(source.into_view()?, self.target.home(T::DTYPE)?)
    }

    /// Zeros that stay on this device, as an output to reuse.
    pub fn zeros<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<Tensor<T>> {
        Tensor::zeros_on(shape.as_ref(), Some(self.target.home(T::DTYPE)?))
    }

    /// As [`upload`](Self::upload), for a type that is known only at run time.
    pub fn upload_any(&self, source: AnyView<'_>) -> Result<AnyTensor> {
        AnyTensor::copy_of(source, Some(self.target.home(source.dtype())?))
    }

    /// Returns when all work queued on this device is done, and reports any failure in it.
    pub fn wait(&self) -> Result<()> {
        match &self.target.members {
            DeviceSet::Auto => self.target.machine.used_gpus().try_for_each(|gpu| gpu.wait()),
            named => named.named().iter().try_for_each(|device| {
                registry::check_process(&**device).and_then(|()| device.wait())
            }),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::open(name)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|device| device.target.members.named().iter());
        let address = |backend: &Arc<dyn Backend>| Arc::as_ptr(backend).addr();
        ours.map(address).eq(theirs.map(address))
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
