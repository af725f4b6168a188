//! CUDA streams and memory that belong to the caller.

use std::ffi::c_void;
use std::sync::Arc;

use super::{AnyOperand, AnyView, Device, View, ViewMut};
use crate::backend::cuda::{self, CudaAllocator};
use crate::backend::{Backend, registry};
use crate::error::{Result, bail};
use crate::format::{DType, Element};
use crate::schedule::Array;
use crate::tensor::Layout;

impl Device {
    /// The GPU `cuda:{ordinal}` with its work queued on the caller's `CUstream`, which may be null
    /// for the default stream. Its products can be captured in a CUDA graph.
    ///
    /// It is a device of its own: its tensors don't mix with those of any other stream. A captured
    /// graph owns its workspace, so it may run at any time and outlive the device.
    ///
    /// # Safety
    /// The stream must belong to that GPU's primary context, and outlive the device with all its
    /// tensors and plans. With `CU_STREAM_PER_THREAD`, which is another stream on each thread, the
    /// device's tensors must all stay on one thread.
    pub unsafe fn from_cuda_stream(ordinal: usize, stream: *mut c_void) -> Result<Self> {
        // SAFETY: the caller's contract.
        Ok(Self::of(&unsafe { cuda::on_stream(numbered(ordinal)?, stream, None) }?))
    }

    /// As [`from_cuda_stream`](Self::from_cuda_stream), with the workspace of each product borrowed
    /// from the program's own allocator. It is meant for frameworks: when a product needs a new
    /// kernel, idle cores also compile those of its gradients and of similar layers.
    ///
    /// # Safety
    /// As for `from_cuda_stream`, and the allocator must serve that stream.
    pub unsafe fn from_cuda_stream_with_allocator(
        ordinal: usize,
        stream: *mut c_void,
        allocator: Arc<dyn CudaAllocator>,
    ) -> Result<Self> {
        // SAFETY: the caller's contract.
        Ok(Self::of(&unsafe { cuda::on_stream(numbered(ordinal)?, stream, Some(allocator)) }?))
    }
}

fn numbered(ordinal: usize) -> Result<&'static Arc<dyn Backend>> {
    registry::find(&format!("cuda:{ordinal}"))
}

#[inline]
fn cuda_backend(device: &Device) -> Result<&Arc<dyn Backend>> {
    let (Some(backend), true) = (device.backend(), device.name().starts_with("cuda:")) else {
        bail!(DeviceMismatch, "CUDA memory needs a cuda device, not {device}");
    };
    Ok(backend)
}

fn cuda_array<'a>(
    device: &'a Device,
    dtype: DType,
    origin: u64,
    shape: &[usize],
    strides: &[isize],
) -> Result<Array<'a>> {
    let home = cuda_backend(device)?;
    if !origin.is_multiple_of(dtype.size() as u64) {
        bail!(InvalidArgument, "the address {origin:#x} is not aligned for {dtype}");
    }
    let layout = Layout::strided(shape, strides)?;
    Ok(Array { home: Some(home), ..Array::at(cuda::foreign_address(origin), dtype, layout) })
}

impl<'a, T: Element> View<'a, T> {
    /// Views the caller's CUDA memory, with element `[i, j, ...]` at `origin + i * strides[0] + ...`
    /// counted in elements.
    ///
    /// # Safety
    /// The elements must be in one allocation that `device` can access, and must stay there
    /// unchanged until the work that is queued on the view is done.
    pub unsafe fn from_cuda_ptr(
        device: &'a Device,
        origin: u64,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
    ) -> Result<Self> {
        cuda_array(device, T::DTYPE, origin, shape.as_ref(), strides.as_ref()).map(Self::wrap)
    }
}

impl<'a, T: Element> ViewMut<'a, T> {
    /// As [`View::from_cuda_ptr`], to write to.
    ///
    /// # Safety
    /// The elements must be in one allocation that `device` can access, and must stay there
    /// untouched by anything else until the work that is queued on the view is done.
    pub unsafe fn from_cuda_ptr(
        device: &'a Device,
        origin: u64,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
    ) -> Result<Self> {
        Self::distinct(cuda_array(device, T::DTYPE, origin, shape.as_ref(), strides.as_ref())?)
    }
}

impl<'a> AnyView<'a> {
    /// As [`View::from_cuda_ptr`], with elements of this type.
    ///
    /// # Safety
    /// As for [`View::from_cuda_ptr`].
    #[inline]
    pub unsafe fn from_cuda_ptr(
        device: &'a Device,
        dtype: DType,
        origin: u64,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
    ) -> Result<Self> {
        cuda_array(device, dtype, origin, shape.as_ref(), strides.as_ref()).map(Self::wrap)
    }
}

impl<'a> AnyOperand<'a> {
    /// The same operand for products on another stream of its GPU, such as one from
    /// [`Device::from_cuda_stream`]. Nothing is copied, so all streams can share one set of weights.
    ///
    /// # Safety
    /// The work that writes the operand must be done, as after [`Device::wait`]. Its owner must
    /// then be neither written nor dropped until the work that `stream` queues on it is done,
    /// because dropping it waits only for its own device.
    #[inline]
    pub unsafe fn on_cuda_stream(self, stream: &'a Device) -> Result<Self> {
        let home = cuda_backend(stream)?;
        let holder = self.0.home.map_or("the host", |device| &device.info().name);
        if holder != stream.name() {
            bail!(DeviceMismatch, "the operand is on {holder}, not on {stream}: move it there");
        }
        Ok(Self(Array { home: Some(home), ..self.0 }))
    }
}
