//! One GPU with one stream, as a back end.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use super::driver::{Card, FaultFlag, Stream, version_name};
use super::known_answers::KnownAnswers;
use super::prepared::{Inputs, Prepared};
use super::queue::Queue;
use super::select::{CudaCatalogue, MAX_AXIS_LEN};
use super::workspace::{CudaAllocator, WorkspaceKind, Workspaces};
use super::{combination, conversion, dequantisation, foreign_address, precompile};
use crate::backend::ranking::rank;
use crate::backend::{
    Abilities, Address, Backend, Buffer, Candidate, DeviceInfo, DeviceKind, DeviceUsage,
    GroupedKernel, GroupedOperands, Kernel, Link, Memory, Operands, Ranking, StagingBuffer,
    not_a_candidate,
};
use crate::error::{ErrorKind, Result, bail};
use crate::format::{Combination, Conversion, DType, Dequantisation, Float};
use crate::host::float::in_default_mode;
use crate::host::fork;
use crate::problem::{Grouped, Problem, Role};
use crate::sync::Cache;

const MAX_CACHED_PROBLEMS: usize = 2048;

/// What all the streams of one GPU share.
struct Shared {
    card: Card,
    info: DeviceInfo,
    catalogue: CudaCatalogue,
    workspaces: Arc<Workspaces>,
    known_answers: KnownAnswers,
    /// The process that loaded the driver.
    process: u32,
    /// Calls without a plan find their kernel here, so that it is chosen once.
    recent: Cache<(Problem, Option<String>), Arc<Prepared>>,
    recent_grouped: Cache<(Grouped, Option<String>), Option<Arc<Prepared>>>,
    /// A graph may be replayed on any stream, so the streams share one flag.
    fault: OnceLock<FaultFlag>,
    /// Whether each recent product by quantised weights reads them as they are stored.
    reads_weights: Cache<Problem, bool>,
}

#[derive(Clone)]
pub(super) struct CudaDevice {
    shared: Arc<Shared>,
    queue: OnceLock<Arc<Queue>>,
}

impl CudaDevice {
    pub fn new(card: Card) -> Self {
        let info = describe(&card);
        let shared = Shared {
            catalogue: CudaCatalogue::new(card.gpu),
            workspaces: Arc::new(Workspaces::new(card.gpu.max_workspace_bytes())),
            known_answers: KnownAnswers::new(&card, &info),
            process: fork::process_id(),
            recent: Cache::new(MAX_CACHED_PROBLEMS),
            recent_grouped: Cache::new(MAX_CACHED_PROBLEMS),
            fault: OnceLock::new(),
            reads_weights: Cache::new(MAX_CACHED_PROBLEMS),
            card,
            info,
        };
        Self { shared: Arc::new(shared), queue: OnceLock::new() }
    }

    pub fn card(&self) -> &Card {
        &self.shared.card
    }

    /// The same GPU with the caller's stream.
    ///
    /// # Safety
    /// See [`Stream::borrow`].
    pub unsafe fn on_stream(
        &self,
        stream: *mut c_void,
        allocator: Option<Arc<dyn CudaAllocator>>,
    ) -> Result<Self> {
        // SAFETY: the caller's contract.
        let stream = unsafe { Stream::borrow(self.card().context()?, stream) };
        let queue = self.queue_on(stream, allocator).into();
        Ok(Self { shared: Arc::clone(&self.shared), queue })
    }

    fn queue_on(&self, stream: Stream, allocator: Option<Arc<dyn CudaAllocator>>) -> Arc<Queue> {
        let workspaces = Arc::clone(&self.shared.workspaces);
        Arc::new(Queue::new(stream, &self.card().gpu, workspaces, allocator))
    }

    fn queue(&self) -> Result<&Arc<Queue>> {
        if let Some(queue) = self.queue.get() {
            return Ok(queue);
        }
        let stream = Stream::new(self.card().context()?)?;
        Ok(self.queue.get_or_init(|| self.queue_on(stream, None)))
    }

    /// Compiles the best program among `kernels`, or that of the named kernel. A program that gets
    /// its known answer wrong gives way to the next.
    fn compile(
        &self,
        problem: &Problem,
        name: Option<&str>,
        catalogue: &CudaCatalogue,
    ) -> Result<Option<Prepared>> {
        let mut first_refusal = None;
        let programs = rank(catalogue, problem).into_iter().map(|ranked| ranked.config);
        for program in programs.filter(|it| name.is_none_or(|name| name == it.name())) {
            let context = self.card().context()?;
            let is_new = |source| !context.has_module(&source);
            let precompiles = self.queue()?.serves_a_framework() && !catalogue.is_for_grouped();
            if precompiles && program.sources().any(is_new) {
                // A kernel that doesn't compile is dealt with below.
                let likely = precompile::related_sources(problem, &self.shared.catalogue);
                _ = context.modules(&Vec::from_iter(program.sources()), &likely);
            }
            match self.shared.known_answers.require(self.card(), &program) {
                Ok(()) => return Prepared::new(problem, program, context).map(Some),
                Err(cause) if cause.kind() == ErrorKind::OutOfMemory => return Err(cause),
                Err(cause) => _ = first_refusal.get_or_insert(cause),
            }
        }
        first_refusal.map_or(Ok(None), Err)
    }

    fn prepared(&self, problem: &Problem, kernel: Option<&str>) -> Result<Arc<Prepared>> {
        let make = || match (self.compile(problem, kernel, &self.shared.catalogue)?, kernel) {
            (Some(prepared), _) => Ok(Arc::new(prepared)),
            (None, Some(name)) => Err(not_a_candidate(name, self, problem)),
            (None, None) => bail!(
                Unsupported,
                "{problem} is too large for {}, which takes m, n, k and tile counts up to \
                 {MAX_AXIS_LEN}: multiply it in pieces",
                self.info().name
            ),
        };
        self.shared.recent.get_or_make(&(problem.clone(), kernel.map(String::from)), make)
    }

    /// Queues a product. If its workspace can't be had, smaller panels may still fit, or another
    /// kernel unless this one `is_named`. That choice is not remembered, so a passing shortage has
    /// no effect on later calls.
    ///
    /// # Safety
    /// As for [`Kernel::run`].
    unsafe fn run(
        &self,
        (prepared, catalogue): (&Prepared, &CudaCatalogue),
        is_named: bool,
        inputs: Inputs<'_>,
    ) -> Result<()> {
        let bytes = prepared.program.workspace_bytes;
        // SAFETY: the caller's contract.
        match unsafe { prepared.run(self.queue()?, inputs) } {
            Err(cause) if cause.kind() == ErrorKind::OutOfMemory && bytes > 0 => {
                tracing::info!("choosing again, with a smaller workspace: {cause}");
                // Each refusal makes a framework empty its cache, so its requests shrink faster.
                let divisor = if self.queue()?.serves_a_framework() { 8 } else { 2 };
                let catalogue = catalogue.within(bytes / divisor);
                let name = is_named.then(|| prepared.program.name());
                let smaller =
                    self.compile(&prepared.problem, name.as_deref(), &catalogue)?.ok_or(cause)?;
                // SAFETY: the caller's contract, and a run that lacks its workspace queues nothing.
                unsafe { self.run((&smaller, &catalogue), is_named, inputs) }
            }
            outcome => outcome,
        }
    }
}

/// A compiled program, and the stream that it runs on.
struct CudaKernel {
    device: CudaDevice,
    prepared: Arc<Prepared>,
    /// The catalogue that it came from.
    catalogue: CudaCatalogue,
    is_named: bool,
}

impl Kernel for CudaKernel {
    fn name(&self) -> String {
        self.prepared.program.name()
    }

    unsafe fn run(&self, operands: &Operands<'_>) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe {
            self.device.run(
                (&self.prepared, &self.catalogue),
                self.is_named,
                Inputs::plain(operands),
            )
        }
    }
}

impl GroupedKernel for (CudaKernel, FaultFlag) {
    fn name(&self) -> String {
        self.0.prepared.program.name()
    }

    unsafe fn run(&self, operands: &GroupedOperands<'_>) -> Result<()> {
        let (CudaKernel { device, prepared, catalogue, is_named }, fault) = self;
        fault.take()?;
        // SAFETY: the caller's contract, and the kernels check every index.
        unsafe {
            device.run((prepared, catalogue), *is_named, Inputs::grouped(operands, fault.address()))
        }
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        // In a child of `fork`, the queue's locks and driver can't be relied on.
        if fork::process_id() != self.shared.process {
            std::mem::forget(self.queue.take());
        }
    }
}

fn describe(card: &Card) -> DeviceInfo {
    let gpu = &card.gpu;
    let on_tensor_cores = Float::ALL.iter().filter(|&&dtype| match dtype {
        Float::F16 => gpu.turing_mma_rate().is_some(),
        _ => gpu.mma_rate(dtype).is_some(),
    });
    DeviceInfo {
        name: format!("cuda:{}", card.ordinal),
        model: card.model.clone(),
        kind: if card.is_integrated { DeviceKind::Integrated } else { DeviceKind::Discrete },
        architecture: format!("sm_{}", gpu.capability),
        driver: Some(format!("CUDA {}", version_name(card.driver_version))),
        memory_bytes: Some(gpu.memory_bytes as u64),
        compute_units: gpu.multiprocessors,
        matrix_unit_dtypes: on_tensor_cores.map(|float| float.dtype()).collect(),
        dtypes: DType::served_by(Float::ALL),
        limits: vec![
            ("shared_memory_per_block_bytes", gpu.block_shared_bytes.into()),
            ("l2_cache_bytes", gpu.l2_bytes as u64),
            ("workspace_bytes", gpu.max_workspace_bytes() as u64),
            ("longest_axis_elements", MAX_AXIS_LEN as u64),
        ],
    }
}

impl Backend for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.shared.info
    }

    fn usage(&self) -> DeviceUsage {
        self.card().usage()
    }

    fn pci_address(&self) -> Option<[u32; 3]> {
        self.card().pci_address()
    }

    fn is_started(&self) -> bool {
        self.card().is_started()
    }

    fn ranking(&self) -> &dyn Ranking {
        &self.shared.catalogue
    }

    /// The epilogue combines parts as the tensor cores lay them out, so even the fallback must use them.
    fn abilities(&self) -> Abilities {
        Abilities { combines_parts: self.card().gpu.widens_f32(), ..Abilities::default() }
    }

    fn reads(&self, problem: &Problem, role: Role) -> bool {
        if !problem.is_quantised() || problem.is_native(role) {
            return problem.is_native(role);
        }
        let Shared { catalogue, reads_weights, .. } = &*self.shared;
        let decide = || Ok(in_default_mode(|| catalogue.prefers_quantised_kernel(problem)));
        reads_weights.get_or_make(problem, decide).unwrap_or(false)
    }

    fn prepare(&self, problem: &Problem, kernel: Option<&str>) -> Result<Arc<dyn Kernel>> {
        // The queue is created before the device is cloned, or the clone would create its own
        // stream.
        self.queue()?;
        let prepared = self.prepared(problem, kernel)?;
        let (catalogue, is_named) = (self.shared.catalogue, kernel.is_some());
        Ok(Arc::new(CudaKernel { device: self.clone(), prepared, catalogue, is_named }))
    }

    fn grouped_candidates(&self, grouped: &Grouped) -> Vec<Candidate> {
        self.shared.catalogue.for_grouped(grouped).candidates(&grouped.problem, None)
    }

    fn prepare_grouped(
        &self,
        grouped: &Grouped,
        kernel: Option<&str>,
    ) -> Result<Option<Arc<dyn GroupedKernel>>> {
        let (shared, context) = (&*self.shared, &self.queue()?.stream.context);
        let catalogue = shared.catalogue.for_grouped(grouped);
        let make = || match kernel.is_none() && shared.catalogue.prefers_two_products(grouped) {
            true => Ok(None),
            false => Ok(self.compile(&grouped.problem, kernel, &catalogue)?.map(Arc::new)),
        };
        let key = (grouped.clone(), kernel.map(String::from));
        let Some(prepared) = shared.recent_grouped.get_or_make(&key, make)? else {
            return Ok(None);
        };
        let fault = shared.fault.get().copied().map_or_else(|| FaultFlag::new(context), Ok)?;
        let kernel =
            CudaKernel { device: self.clone(), prepared, catalogue, is_named: kernel.is_some() };
        Ok(Some(Arc::new((kernel, *shared.fault.get_or_init(|| fault)))))
    }

    unsafe fn multiply(&self, problem: &Problem, operands: &Operands<'_>) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe {
            self.run(
                (&*self.prepared(problem, None)?, &self.shared.catalogue),
                false,
                Inputs::plain(operands),
            )
        }
    }

    unsafe fn combine(&self, job: &Combination, from: Address<'_>, to: Address<'_>) -> Result<()> {
        let stream = &self.queue()?.stream;
        let module = in_default_mode(|| {
            self.shared.known_answers.require_combination(self.card(), job.types)?;
            stream.context.module(&combination::source(job.types))
        })?;
        // SAFETY: the caller's contract, and the module is for these two types.
        unsafe { combination::queue(stream, &module, job, [from, to]) }
    }

    unsafe fn convert(
        &self,
        conversion: &Conversion,
        source: Address<'_>,
        target: Address<'_>,
    ) -> Result<()> {
        let stream = &self.queue()?.stream;
        // The host computes the kernel's table and its known answer, and must keep subnormal values.
        let module = in_default_mode(|| {
            self.shared.known_answers.require_conversion(self.card(), conversion)?;
            stream.context.module(&conversion::source(conversion.source, conversion.target))
        })?;
        // SAFETY: the caller's contract, and the module is for these two types.
        unsafe { conversion::queue(stream, &module, conversion, [source, target]) }
    }

    unsafe fn dequantise(
        &self,
        job: &Dequantisation,
        source: Address<'_>,
        target: Address<'_>,
    ) -> Result<()> {
        let stream = &self.queue()?.stream;
        // The host computes the kernel's known answer, and must keep subnormal values.
        let module = in_default_mode(|| {
            self.shared.known_answers.require_dequantisation(self.card(), job)?;
            stream.context.module(&dequantisation::source(job.source.layout, job.target))
        })?;
        // SAFETY: the caller's contract, and the module is for this encoding and type.
        unsafe { dequantisation::queue(stream, &module, job, [source, target]) }
    }

    fn memory(&self) -> Option<&dyn Memory> {
        Some(self)
    }

    fn wait(&self) -> Result<()> {
        self.queue.get().map_or(Ok(()), |queue| queue.stream.wait())?;
        self.shared.fault.get().map_or(Ok(()), |fault| fault.take())
    }
}

impl Memory for CudaDevice {
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Buffer>> {
        self.queue()?.allocate(bytes)
    }

    fn with_workspace(&self, bytes: usize, work: &dyn Fn(Address<'_>) -> Result<()>) -> Result<()> {
        let queue = self.queue()?;
        let capture = queue.stream.capture(&queue.stream.enter()?)?;
        WorkspaceKind::within_rewrite(|kind| {
            queue.with_workspace(kind, bytes, capture.as_ref(), &|at| work(foreign_address(at)))
        })
    }

    fn link(&self) -> Link {
        let pinned_bytes_per_second = Some(self.card().gpu.link_bytes_per_second());
        // The round trip and the rate of pageable copies were measured on an H100.
        Link { round_trip_seconds: 40e-6, queue_bytes_per_second: 5.5e9, pinned_bytes_per_second }
    }

    fn staging_buffer(&self) -> Result<Box<dyn StagingBuffer>> {
        self.queue()?.staging_buffer()
    }
}
