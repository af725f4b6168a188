//! One OpenCL device as a back end.

use std::sync::{Arc, Mutex, OnceLock};

use super::driver::{Description, Queue};
use crate::backend::ranking::rank;
use crate::backend::shader::{Driver, Shaders, prepare_best};
use crate::backend::{
    AccuracyExceptions, Address, Backend, Buffer, Candidate, DeviceInfo, DeviceUsage,
    GroupedKernel, Kernel, Link, Memory, Ranking, StagingBuffer,
};
use crate::error::Result;
use crate::format::{Combination, Conversion, DType, Dequantisation, Float};
use crate::problem::{Grouped, Problem, Role};
use crate::sync::lock;

pub(super) struct OpenClDevice {
    info: DeviceInfo,
    description: Description,
    shaders: Shaders<Queue>,
    queue: OnceLock<Arc<Queue>>,
    /// This lock lets only one thread start the queue, since a context costs time and memory.
    starting: Mutex<()>,
}

impl OpenClDevice {
    pub fn new(index: usize, description: Description) -> Self {
        let hardware = description.hardware;
        let has = |dtype: &Float| *dtype != Float::F64 || description.has_f64;
        let info = DeviceInfo {
            name: format!("opencl:{index}"),
            model: description.model.clone(),
            kind: description.kind,
            architecture: description.language.clone(),
            driver: Some(description.driver.clone()),
            memory_bytes: Some(description.memory_bytes),
            compute_units: description.compute_units,
            dtypes: DType::served_by(&Vec::from_iter(Float::ALL.iter().copied().filter(has))),
            matrix_unit_dtypes: Vec::new(),
            limits: vec![
                ("work_group_items", hardware.max_group_threads as u64),
                ("local_memory_bytes", hardware.max_shared_bytes as u64),
                ("largest_allocation_bytes", hardware.max_buffer_bytes as u64),
            ],
        };
        let shaders = Shaders::new(&info, hardware, description.policy.clone());
        Self { info, description, shaders, queue: OnceLock::new(), starting: Mutex::default() }
    }

    /// Starts the device on first need.
    fn queue(&self) -> Result<&Arc<Queue>> {
        if let Some(queue) = self.queue.get() {
            return Ok(queue);
        }
        let _starting = lock(&self.starting);
        let started = self.queue.get().cloned();
        let queue = started.map_or_else(|| Queue::start(&self.info.name, &self.description), Ok)?;
        Ok(self.queue.get_or_init(|| queue))
    }
}

impl Backend for OpenClDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn usage(&self) -> DeviceUsage {
        DeviceUsage::default()
    }

    fn pci_address(&self) -> Option<[u32; 3]> {
        self.description.pci_address
    }

    fn is_started(&self) -> bool {
        self.queue.get().is_some()
    }

    fn accuracy_exceptions(&self) -> AccuracyExceptions {
        let flushes_subnormals = !self.description.keeps_f32_subnormals;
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
        self.queue.get().map_or(Ok(()), |queue| queue.wait())?;
        self.shaders.report_bad_indices()
    }
}

impl Memory for OpenClDevice {
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(self.queue()?.allocate(bytes)?))
    }

    fn largest_buffer_bytes(&self) -> usize {
        self.description.hardware.max_buffer_bytes
    }

    /// OpenCL says nothing of the link, so PCIe 3 is assumed.
    fn link(&self) -> Link {
        let pinned_bytes_per_second = Some(12e9);
        Link { round_trip_seconds: 100e-6, queue_bytes_per_second: 5e9, pinned_bytes_per_second }
    }

    fn staging_buffer(&self) -> Result<Box<dyn StagingBuffer>> {
        Ok(Box::new(self.queue()?.staging_buffer()?))
    }
}
