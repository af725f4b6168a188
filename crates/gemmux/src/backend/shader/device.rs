//! A whole back end for a device that has only the shared kernels, and memory of its own.

use std::sync::{Arc, Mutex, OnceLock};

use super::{Driver, Hardware, Shaders, prepare_best};
use crate::backend::known_answer::Policy;
use crate::backend::ranking::rank;
use crate::backend::{
    AccuracyExceptions, Address, Backend, Buffer, Candidate, DeviceInfo, DeviceUsage,
    GroupedKernel, Kernel, Link, Memory, Ranking, StagingBuffer,
};
use crate::error::Result;
use crate::format::{Combination, Conversion, Dequantisation};
use crate::problem::{Grouped, Problem, Role};
use crate::sync::lock;

/// A device as its driver lists it, before it is started.
pub(crate) trait Adapter: Send + Sync + 'static {
    type Queue: Driver;

    fn start(&self, name: &str) -> Result<Arc<Self::Queue>>;

    /// The PCI domain, bus and device.
    fn pci_address(&self) -> Option<[u32; 3]>;

    fn keeps_f32_subnormals(&self) -> bool;

    /// Returns when all queued work is done, with the first failure in it.
    fn wait(queue: &Self::Queue) -> Result<()>;

    fn staging_buffer(queue: &Self::Queue) -> Result<Box<dyn StagingBuffer>>;
}

pub(crate) struct ShaderDevice<A: Adapter> {
    info: DeviceInfo,
    adapter: A,
    shaders: Shaders<A::Queue>,
    queue: OnceLock<Arc<A::Queue>>,
    /// This lock lets only one thread start the queue, since a context costs time and memory.
    starting: Mutex<()>,
}

impl<A: Adapter> ShaderDevice<A> {
    pub(in crate::backend) fn new(
        info: DeviceInfo,
        hardware: Hardware,
        policy: Policy,
        adapter: A,
    ) -> Self {
        let shaders = Shaders::new(&info, hardware, policy);
        Self { info, adapter, shaders, queue: OnceLock::new(), starting: Mutex::default() }
    }

    /// Starts the device on first need.
    fn queue(&self) -> Result<&Arc<A::Queue>> {
        if let Some(queue) = self.queue.get() {
            return Ok(queue);
        }
        let _starting = lock(&self.starting);
        let started = self.queue.get().cloned();
        let queue = started.map_or_else(|| self.adapter.start(&self.info.name), Ok)?;
        Ok(self.queue.get_or_init(|| queue))
    }
}

impl<A: Adapter> Backend for ShaderDevice<A> {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn usage(&self) -> DeviceUsage {
        DeviceUsage::default()
    }

    fn pci_address(&self) -> Option<[u32; 3]> {
        self.adapter.pci_address()
    }

    fn is_started(&self) -> bool {
        self.queue.get().is_some()
    }

    fn accuracy_exceptions(&self) -> AccuracyExceptions {
        let flushes_subnormals = !self.adapter.keeps_f32_subnormals();
        AccuracyExceptions { flushes_subnormals, ..AccuracyExceptions::default() }
    }

    fn ranking(&self) -> &dyn Ranking {
        &self.shaders.hardware
    }

    fn reads(&self, problem: &Problem, role: Role) -> bool {
        self.shaders.hardware.reads(problem, role)
    }

    fn prepare(&self, problem: &Problem, kernel: Option<&str>) -> Result<Arc<dyn Kernel>> {
        let (queue, ranked) = (self.queue()?, rank(&self.shaders.hardware, problem));
        prepare_best((self, problem), ranked, kernel, |it| self.shaders.prepare(queue, &it.config))
    }

    fn grouped_candidates(&self, grouped: &Grouped) -> Vec<Candidate> {
        self.shaders.grouped_candidates(grouped)
    }

    fn prepare_grouped(
        &self,
        grouped: &Grouped,
        kernel: Option<&str>,
    ) -> Result<Option<Arc<dyn GroupedKernel>>> {
        self.shaders.prepare_grouped(self.queue()?, grouped, kernel)
    }

    unsafe fn convert(&self, what: &Conversion, source: Address, target: Address) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.shaders.convert(self.queue()?, what, [source, target]) }
    }

    unsafe fn combine(&self, job: &Combination, from: Address, to: Address) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.shaders.combine(self.queue()?, job, [from, to]) }
    }

    unsafe fn dequantise(&self, job: &Dequantisation, from: Address, to: Address) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.shaders.dequantise(self.queue()?, job, [from, to]) }
    }

    fn memory(&self) -> Option<&dyn Memory> {
        Some(self)
    }

    fn wait(&self) -> Result<()> {
        self.queue.get().map_or(Ok(()), |queue| A::wait(queue))?;
        self.shaders.report_bad_indices()
    }
}

impl<A: Adapter> Memory for ShaderDevice<A> {
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(self.queue()?.allocate(bytes)?))
    }

    fn largest_buffer_bytes(&self) -> usize {
        self.shaders.hardware.max_buffer_bytes
    }

    /// The drivers say nothing of the link, so PCIe 3 is assumed.
    fn link(&self) -> Link {
        let pinned_bytes_per_second = Some(12e9);
        Link { round_trip_seconds: 100e-6, queue_bytes_per_second: 5e9, pinned_bytes_per_second }
    }

    fn staging_buffer(&self) -> Result<Box<dyn StagingBuffer>> {
        A::staging_buffer(self.queue()?)
    }
}
