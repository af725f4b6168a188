//! candle's CUDA buffers as gemmux's operands and results. Products run on candle's own stream.

use std::sync::Arc;

use candle_core::cuda::cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, SyncOnDrop,
};
use candle_core::cuda::{CudaDType, CudaStorageSlice};
use candle_core::{CudaDevice, CudaStorage, Error, Layout, Result, Shape, bail};
use gemmux::{AnyGemm, AnyOperand, AnyView, DType, Device, Element, Quantised, ViewMut};

use crate::storage::{UNSUPPORTED_TYPE, strides};

/// One product's access to candle's stream.
pub struct Queue {
    /// It is declared first, so that it is dropped before the stream.
    device: Device,
    stream: Arc<CudaStream>,
    gpu: CudaDevice,
}

/// An operand in candle's memory. Dropping it tells candle's other streams that it was read.
pub struct Borrowed<'a> {
    pub view: AnyView<'a>,
    _read: SyncOnDrop<'a>,
}

impl Queue {
    pub fn new(gpu: &CudaDevice) -> Result<Self> {
        let stream = gpu.cuda_stream();
        let (ordinal, raw) = (stream.context().ordinal(), stream.cu_stream().cast());
        // SAFETY: candle uses the primary context, the queue holds the stream, and the device gets no
        // tensors of its own.
        let device = unsafe { Device::from_cuda_stream(ordinal, raw) }.map_err(Error::wrap)?;
        Ok(Self { device, stream, gpu: gpu.clone() })
    }

    pub fn borrow<'a>(&'a self, storage: &'a CudaStorage, layout: &Layout) -> Result<Borrowed<'a>> {
        let (dtype, (start, read)) = match &storage.slice {
            CudaStorageSlice::BF16(slice) => (DType::Bf16, slice.device_ptr(&self.stream)),
            CudaStorageSlice::F16(slice) => (DType::F16, slice.device_ptr(&self.stream)),
            CudaStorageSlice::F32(slice) => (DType::F32, slice.device_ptr(&self.stream)),
            CudaStorageSlice::F64(slice) => (DType::F64, slice.device_ptr(&self.stream)),
            _ => bail!("{UNSUPPORTED_TYPE}"),
        };
        let origin = start + (layout.start_offset() * dtype.size()) as u64;
        // SAFETY: candle's layout lies within its buffer, which it writes and frees in its stream's order.
        let view = unsafe {
            AnyView::from_cuda_ptr(&self.device, dtype, origin, layout.dims(), strides(layout))
        };
        Ok(Borrowed { view: view.map_err(Error::wrap)?, _read: read })
    }

    /// # Safety
    /// The weights must have been uploaded, and must stay until [`wait_for_all_streams`] returns.
    pub unsafe fn share<'a>(&'a self, weights: AnyOperand<'a>) -> Result<AnyOperand<'a>> {
        // SAFETY: the caller's contract.
        unsafe { weights.on_cuda_stream(&self.device) }.map_err(Error::wrap)
    }

    /// Queues the product into a new buffer of the operands' promoted type.
    pub fn compute(&self, gemm: &AnyGemm<'_>) -> Result<(CudaStorage, Shape)> {
        match gemm.dtype().map_err(Error::wrap)? {
            DType::Bf16 => self.compute_in::<gemmux::bf16>(gemm),
            DType::F16 => self.compute_in::<gemmux::f16>(gemm),
            DType::F64 => self.compute_in::<f64>(gemm),
            _ => self.compute_in::<f32>(gemm),
        }
    }

    fn compute_in<T: Element + CudaDType + DeviceRepr>(
        &self,
        gemm: &AnyGemm<'_>,
    ) -> Result<(CudaStorage, Shape)> {
        let layout = Layout::contiguous(gemm.shape().map_err(Error::wrap)?);
        // SAFETY: the product writes every element.
        let mut result = unsafe { self.gpu.alloc::<T>(layout.shape().elem_count()) }?;
        let (origin, written) = result.device_ptr_mut(&self.stream);
        // SAFETY: the buffer has this shape, and nothing else knows it yet.
        let c = unsafe {
            ViewMut::<T>::from_cuda_ptr(&self.device, origin, layout.dims(), strides(&layout))
        };
        c.and_then(|c| gemm.write_to(c.into())).map_err(Error::wrap)?;
        drop(written);
        Ok((T::wrap_cuda_slice(result, self.gpu.clone()), layout.shape().clone()))
    }
}

/// Copies weights to the GPU, where they are ready for any stream.
pub fn upload(weights: &Quantised, gpu: &CudaDevice) -> gemmux::Result<Quantised> {
    // A device of their own ends with the weights, so it keeps none of their memory from candle.
    let ordinal = gpu.cuda_stream().context().ordinal();
    // SAFETY: the default stream lasts as long as its context.
    let device = unsafe { Device::from_cuda_stream(ordinal, std::ptr::null_mut()) }?;
    let copy = weights.to(&device)?;
    device.wait().map(|()| copy)
}

/// candle has a stream for each thread, and any of them may have work on shared weights.
pub fn wait_for_all_streams(gpu: &CudaDevice) {
    let stream = gpu.cuda_stream();
    let context = stream.context();
    // A pending error would skip the wait, so it is set aside, and candle's next call still reports it.
    let pending = context.check_err();
    context.record_err(pending.and(context.synchronize()));
}
