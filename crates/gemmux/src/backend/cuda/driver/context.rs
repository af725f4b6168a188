//! A started GPU, and the kernels that are compiled for it.

use std::ffi::{CStr, CString, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Card, check, sys};
use crate::backend::cuda::kernels::Source;
use crate::backend::cuda::ptx::{Block, Target};
use crate::error::{Error, Result, error};
use crate::sync::Cache;

/// Far more than a program uses, since unloading one waits for the whole GPU.
const MOST_MODULES: usize = 2048;

/// The first driver whose graphs can capture an early start.
const DRIVER_FOR_EARLY_STARTS: i32 = 12_030;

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

    pub fn enter_beside_capture(self) -> Result<BesideCapture> {
        let (_current, mut mode) = (self.enter()?, sys::STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: the call swaps one value.
        check(unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }, "relax a capture")?;
        Ok(BesideCapture { former_mode: mode, _current })
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this thread pushed the context.
        unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
    }
}

/// Also lets this thread allocate, free, compile and wait while any thread captures a graph, which
/// that would otherwise spoil.
pub(super) struct BesideCapture {
    former_mode: u32,
    _current: Current,
}

impl Drop for BesideCapture {
    fn drop(&mut self) {
        // SAFETY: the call swaps one value.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.former_mode) };
    }
}

pub(crate) struct Context {
    pub(super) handle: Handle,
    /// Whether a kernel may start while the one before it ends.
    pub(super) starts_early: bool,
    target: Target,
    modules: Cache<Source, Arc<Module>>,
}

/// One compiled kernel.
pub(crate) struct Module {
    context: Handle,
    module: sys::Module,
    pub(super) function: sys::Function,
    pub(super) block: Block,
    is_captured: AtomicBool,
}

// SAFETY: the driver lets any thread use a module and its functions.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Context {
    pub(super) fn new(card: &Card) -> Result<Self> {
        let (mut context, target) = (ptr::null_mut(), card.gpu.target());
        // SAFETY: the card's handle is valid, and the call writes one pointer.
        let code = unsafe { sys::cuDevicePrimaryCtxRetain(&mut context, card.handle) };
        check(code, "start the GPU")?;
        let starts_early = target >= Target::Sm90 && card.driver_version >= DRIVER_FOR_EARLY_STARTS;
        Ok(Self {
            handle: Handle(context),
            starts_early,
            target,
            modules: Cache::new(MOST_MODULES),
        })
    }

    pub(in crate::backend::cuda) fn module(&self, source: &Source) -> Result<Arc<Module>> {
        self.modules.get_or_make(source, || self.compile(source).map(Arc::new))
    }

    fn compile(&self, source: &Source) -> Result<Module> {
        let text =
            |text: String| CString::new(text).map_err(|cause| error!(DeviceFailure, "{cause}"));
        let (ptx, entry) = (text(source.ptx(self.target))?, text(source.entry().into())?);
        let _current = self.handle.enter_beside_capture()?;
        let mut log = [0u8; 2048];
        let mut options = [sys::JIT_ERROR_LOG_BUFFER, sys::JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values: [*mut c_void; 2] =
            [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len() - 1)];
        let mut raw = ptr::null_mut();
        // SAFETY: the PTX ends in a NUL, and the options are the log with its length.
        let code = unsafe {
            sys::cuModuleLoadDataEx(
                &mut raw,
                ptr::from_ref(&*ptx).cast(),
                2,
                options.as_mut_ptr(),
                values.as_mut_ptr(),
            )
        };
        check(code, "compile a kernel").map_err(|cause| {
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            Error::new(cause.kind(), format!("{cause}, for {source:?}\n{log}"))
        })?;
        let mut module = Module {
            context: self.handle,
            module: raw,
            function: ptr::null_mut(),
            block: source.block(),
            is_captured: false.into(),
        };
        let shared = sys::FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the module is loaded, and the name ends in a NUL.
        unsafe {
            check(
                sys::cuModuleGetFunction(&mut module.function, raw, entry.as_ptr()),
                "load a kernel",
            )?;
            let bytes = module.block.shared_bytes.cast_signed();
            check(
                sys::cuFuncSetAttribute(module.function, shared, bytes),
                "reserve shared memory",
            )?;
        }
        Ok(module)
    }
}

impl Module {
    /// A graph may launch it at any time from now on, so it is never unloaded.
    pub fn note_capture(&self) {
        self.is_captured.store(true, Ordering::Relaxed);
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        if !*self.is_captured.get_mut()
            && let Ok(_current) = self.context.enter_beside_capture()
        {
            // SAFETY: nothing can launch it any more, and what was launched is waited for.
            unsafe {
                sys::cuCtxSynchronize();
                sys::cuModuleUnload(self.module);
            }
        }
    }
}
