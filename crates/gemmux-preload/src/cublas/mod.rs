//! cuBLAS and cuBLASLt calls, whose operands are on a GPU.
//!
//! A routine reads its arguments into a [`Request`]. That is judged, and queued on the caller's stream.

mod arguments;
mod handle;
mod lt;
mod routines;
mod torch;
mod types;

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use gemmux::drop_in::{self, Reason};
use gemmux::{Complex64, DType, Device, Precision};
use gemmux_interpose::{Learnt, Memory, Product, Site};

use self::torch::{Torch, TorchAllocator};
use crate::outcome::{Refusal, count, require};
use crate::settings::settings;

type Status = c_int;
type Stream = *mut c_void;

const SUCCESS: Status = 0;
const NOT_INITIALIZED: Status = 1;
const EXECUTION_FAILED: Status = 13;

/// A call whose arguments are read.
struct Request {
    product: Product,
    /// The least accuracy that the program accepts.
    asked: Precision,
    stream: Stream,
}

/// One caller's view of one routine.
struct Peer<G> {
    routine: &'static str,
    has_cublas: bool,
    /// The displaced library's functions that read a handle or a descriptor.
    getters: Option<G>,
    /// Whether cuBLAS itself calls, on behalf of a call that was passed on.
    is_nested: bool,
    /// Present if PyTorch calls.
    torch: Option<Torch>,
}

impl<G: Sync> Learnt for Peer<G> {
    fn passes_everything_on(&self) -> bool {
        self.is_nested
    }
}

impl<G: Getters> Peer<G> {
    fn learn(Site { name, caller, displaced }: &Site) -> Self {
        Self {
            routine: name,
            has_cublas: displaced.is_some(),
            getters: displaced.as_ref().and_then(|displaced| G::find(&displaced.library)),
            is_nested: caller.as_ref().is_some_and(|it| it.file_name().starts_with("libcublas")),
            torch: caller.as_ref().and_then(Torch::find),
        }
    }
}

trait Getters: Sized {
    fn find(library: &gemmux_interpose::Library) -> Option<Self>;
}

fn may_use_tf32(input: DType) -> bool {
    matches!(input, DType::F32 | DType::C64)
}

/// Returns the call's status, or `None` to pass it on.
///
/// # Safety
/// The request must describe valid operands and a valid stream.
#[inline]
unsafe fn serve<G>(
    peer: &Peer<G>,
    read: impl FnOnce(&G) -> Result<Request, Refusal>,
) -> Option<Status> {
    // Without cuBLAS the program has no handle, and found this name only because it is preloaded.
    if !peer.has_cublas {
        return Some(NOT_INITIALIZED);
    }
    if peer.is_nested {
        return None;
    }
    let request = peer.getters.as_ref().ok_or(Refusal::Option).and_then(read);
    // SAFETY: the caller's contract.
    let take = |request| unsafe { take(peer.routine, request, peer.torch) };
    let outcome = request.as_ref().map_err(|refusal| *refusal).and_then(take);
    count(peer.routine, request.as_ref().ok().map(|request| &request.product), outcome.err());
    outcome.ok()
}

/// # Safety
/// As for [`serve`].
#[inline]
unsafe fn take(routine: &str, request: &Request, torch: Option<Torch>) -> Result<Status, Refusal> {
    let (Request { product, asked, stream }, settings) = (request, settings());
    // The rules compare gemmux with cuBLAS at the accuracy that the program asked cuBLAS for.
    let (compared, precision) = match (*asked, settings.precision) {
        (Precision::Strict, _) | (_, Precision::Strict) => (Precision::Strict, Precision::Strict),
        (Precision::Fast, _) if settings.forbids_tf32 => (Precision::Accurate, settings.precision),
        (Precision::Fast, _) => (Precision::Fast, Precision::Fast),
        (asked, allowed) => (asked, allowed),
    };
    let precision = match precision {
        // The other types have no faster method, and would compile the same kernels again.
        Precision::Fast if !may_use_tf32(product.input) => Precision::Accurate,
        _ => precision,
    };
    let has_terms = product.multiply_adds() > 0 && product.alpha != Complex64::ZERO;
    require(has_terms, Reason::TooSmall.into())?;
    let has_operands = [product.a, product.b, product.c].iter().all(|it| it.origin != 0);
    require(has_operands, Refusal::Illegal)?;
    let (workload, is_aligned) = (product.workload().precision(compared), product.is_aligned());
    if !settings.takes_all {
        drop_in::on_hopper(&workload, is_aligned)?;
    }
    // SAFETY: the caller's contract.
    let (ordinal, gpu) =
        unsafe { drop_in::gpu_of_stream(*stream) }.ok_or(Refusal::ForeignContext)?;
    if !settings.takes_all {
        drop_in::on_gpu(&workload, is_aligned, gpu)?;
    }
    // SAFETY: the stream is valid, and in that GPU's primary context.
    let device = unsafe { device_of(ordinal, *stream, torch) }.map_err(|it| Refusal::after(&it))?;
    // SAFETY: the caller's contract. The program keeps the operands until the stream has used them.
    match unsafe { product.run(routine, (&device, Memory::Cuda), precision) } {
        Ok(has_run) => require(has_run, Refusal::Overlap).map(|()| SUCCESS),
        Err(cause) => match Refusal::after(&cause) {
            // The kernels compiled, so a launch failed, and C may be added to in part.
            Refusal::Failed
                if product.reads_output() && product.compile(&device, precision).is_ok() =>
            {
                Ok(EXECUTION_FAILED)
            }
            refusal => Err(refusal),
        },
    }
}

/// The device of this thread's last call serves again if the stream is the same. It holds nothing but
/// the stream's address, so it does no harm after the stream is destroyed.
///
/// # Safety
/// As for [`Device::from_cuda_stream`].
unsafe fn device_of(
    ordinal: usize,
    stream: Stream,
    torch: Option<Torch>,
) -> gemmux::Result<Device> {
    type Key = (usize, Stream, bool);
    thread_local!(static LAST: RefCell<Option<(Key, Device)>> = const { RefCell::new(None) });
    let key = (ordinal, stream, torch.is_some());
    let last = LAST.try_with(|last| last.borrow().clone()).ok().flatten();
    if let Some((_, device)) = last.filter(|(last, _)| *last == key) {
        return Ok(device);
    }
    let allocator = torch.map(|torch| Arc::new(TorchAllocator { torch, ordinal }));
    // SAFETY: the caller's contract. PyTorch gives cuBLAS the stream that its allocator serves.
    let device = unsafe {
        match allocator {
            None => Device::from_cuda_stream(ordinal, stream),
            Some(allocator) => Device::from_cuda_stream_with_allocator(ordinal, stream, allocator),
        }
    }?;
    _ = LAST.try_with(|last| last.replace(Some((key, device.clone()))));
    Ok(device)
}
