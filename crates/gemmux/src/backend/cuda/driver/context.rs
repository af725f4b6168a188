//! A started GPU, and the kernels that are compiled for it.

use std::collections::HashSet;
use std::sync::Arc;
use std::{ptr, thread};

use super::{Card, Module, check, sys};
use crate::backend::cuda::kernels::Source;
use crate::backend::cuda::ptx::Target;
use crate::error::Result;
use crate::host::limits::available_threads;
use crate::host::threads::starting_threads;
use crate::sync::Cache;

/// The limit is far more than a program uses, because unloading a module waits for the whole GPU.
const MAX_MODULES: usize = 2048;

/// The first driver whose graphs can capture a programmatic dependent launch.
const FIRST_DRIVER_WITH_PDL: i32 = 12_030;

/// The GPU's primary context, which other libraries in the process share. It is never released.
#[derive(Clone, Copy)]
pub(super) struct Handle(sys::Context);

// SAFETY: the driver lets any thread use a context, at any time.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

/// Keeps a context current, and gives the thread back the one that it had.
pub(crate) struct Current(std::marker::PhantomData<*const ()>);

impl Handle {
    pub fn enter(self) -> Result<Current> {
        // SAFETY: the context is never released.
        check(unsafe { sys::cuCtxPushCurrent_v2(self.0) }, "select the GPU")?;
        Ok(Current(std::marker::PhantomData))
    }

    pub fn enter_relaxed(self) -> Result<Relaxed> {
        let (_current, mut mode) = (self.enter()?, sys::STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: the call swaps one value.
        check(unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }, "relax a capture")?;
        Ok(Relaxed { former_mode: mode, _current })
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this thread pushed the context.
        unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
    }
}

/// Keeps a context current in the relaxed capture mode. The thread may then allocate, free, compile
/// and wait without invalidating a capture on any thread.
pub(super) struct Relaxed {
    former_mode: u32,
    _current: Current,
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: the call swaps one value.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.former_mode) };
    }
}

/// The GPU of the calling thread's context, if it has one. The driver must be loaded.
pub(crate) fn current_ordinal() -> Option<usize> {
    let (mut context, mut device) = (ptr::null_mut(), 0);
    // SAFETY: the call writes one pointer, or on failure none.
    unsafe { sys::cuCtxGetCurrent(&mut context) };
    // Without a context the next call would fail, and `compute-sanitizer` reports each call that fails.
    // SAFETY: the call writes one handle, and a device's handle is its ordinal.
    (!context.is_null() && unsafe { sys::cuCtxGetDevice(&mut device) } == sys::SUCCESS)
        .then_some(device as usize)
}

pub(crate) struct Context {
    pub(super) handle: Handle,
    pub(super) ordinal: i32,
    /// A reset of the GPU keeps the handle, but changes this and unloads every kernel.
    id: u64,
    /// Whether launches use programmatic dependent launch, to start before the kernel before them
    /// ends.
    pub(super) uses_pdl: bool,
    target: Target,
    modules: Cache<Source, Arc<Module>>,
}

impl Context {
    pub(super) fn new(card: &Card) -> Result<Self> {
        let (mut context, target) = (ptr::null_mut(), card.gpu.target());
        // SAFETY: the card's handle is valid, and the call writes one pointer.
        let code = unsafe { sys::cuDevicePrimaryCtxRetain(&mut context, card.handle) };
        check(code, "start the GPU")?;
        let uses_pdl = target >= Target::Sm90 && card.driver_version >= FIRST_DRIVER_WITH_PDL;
        let mut id = 0;
        // SAFETY: the context is retained, and the call writes one number.
        check(unsafe { sys::cuCtxGetId(context, &mut id) }, "identify the GPU's context")?;
        Ok(Self {
            handle: Handle(context),
            ordinal: card.ordinal,
            id,
            uses_pdl,
            target,
            modules: Cache::new(MAX_MODULES),
        })
    }

    /// Whether work on the stream runs in this context, and not in one that the program made, nor
    /// in what a reset of the GPU left.
    ///
    /// # Safety
    /// `stream` must be null or a stream.
    pub unsafe fn owns(&self, stream: sys::Stream) -> bool {
        let (mut context, mut id) = (ptr::null_mut(), 0);
        // SAFETY: the caller's contract, and each call writes one value.
        unsafe {
            sys::cuStreamGetCtx(stream, &mut context) == sys::SUCCESS
                && sys::cuCtxGetId(context, &mut id) == sys::SUCCESS
                && id == self.id
        }
    }

    /// Whether the kernel is compiled, or some thread is compiling it.
    pub(in crate::backend::cuda) fn has_module(&self, source: &Source) -> bool {
        self.modules.contains(source)
    }

    /// Compiles the kernel on first need.
    pub(in crate::backend::cuda) fn module(&self, source: &Source) -> Result<Arc<Module>> {
        let compile = || Module::compile(self.handle, source, self.target).map(Arc::new);
        self.modules.get_or_make(source, compile)
    }

    /// The module of each source. New modules compile in parallel, and cores that are left idle
    /// compile the first of the `likely` ones.
    ///
    /// No thread outlives the call, because the driver's compiler tears itself down at exit.
    pub(in crate::backend::cuda) fn modules(
        &self,
        sources: &[Source],
        likely: &[Source],
    ) -> Result<Vec<Arc<Module>>> {
        let module = |source| self.module(source);
        let mut seen = HashSet::new();
        let new =
            sources.iter().chain(likely).filter(|&it| !self.has_module(it) && seen.insert(it));
        thread::scope(|scope| {
            // If a thread fails, the product that needs its module meets the error again.
            for source in Vec::from_iter(new.skip(1).take(available_threads() - 1)) {
                _ = starting_threads(|| {
                    let builder = thread::Builder::new().name("gemmux-compile".into());
                    builder.spawn_scoped(scope, move || module(source))
                });
            }
            sources.iter().map(module).collect()
        })
    }
}
