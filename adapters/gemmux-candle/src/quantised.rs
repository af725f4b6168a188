//! A linear layer whose weights stay compressed.

use std::sync::Arc;

use candle_core::quantized::QTensor;
use candle_core::{CpuStorage, CustomOp1, Device, Error, Layout, Module, Result, Shape, Tensor};
use gemmux::{AnyGemm, Precision, Quantised, QuantisedView};

use crate::storage::{compute, view};

/// `x * weights^T`, as candle's `QMatMul`. It passes gradients on to `x`.
#[derive(Clone)]
pub struct QuantisedLinear {
    weights: Arc<Weights>,
    precision: Precision,
    /// The gradient is the product with the weights as they are stored.
    is_backward: bool,
}

struct Weights {
    stored: Quantised,
    /// It is a GPU only if [`QuantisedLinear::to_device`] put the weights there.
    device: Device,
}

#[cfg(feature = "cuda")]
impl Drop for Weights {
    fn drop(&mut self) {
        if let Device::Cuda(gpu) = &self.device {
            crate::cuda::wait_for_all_streams(gpu);
        }
    }
}

impl QuantisedLinear {
    /// Takes weights of the shape (outputs, inputs), such as those of `gemmux-checkpoint`.
    pub fn new(weights: Quantised) -> Self {
        let weights = Arc::new(Weights { stored: weights, device: Device::Cpu });
        Self { weights, precision: Precision::Accurate, is_backward: false }
    }

    /// Copies candle's weights, which must be quantised, and keeps them on their device.
    pub fn from_qtensor(weights: &QTensor) -> Result<Self> {
        // candle writes Q4_K as Q4K.
        let name = format!("{:?}", weights.dtype()).replace('K', "_k").to_lowercase();
        let (format, blocks) = (name.parse().map_err(Error::wrap)?, weights.data()?);
        let stored = Quantised::from_blocks(format, &blocks, weights.shape().dims());
        Self::new(stored.map_err(Error::wrap)?).to_device(&weights.device())
    }

    /// The same layer for tensors on this device.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        if device.same_device(&self.weights.device) {
            return Ok(self.clone());
        }
        let stored = match device {
            Device::Cpu => gemmux::Device::open("cpu").and_then(|cpu| self.weights.stored.to(&cpu)),
            #[cfg(feature = "cuda")]
            Device::Cuda(gpu) => crate::cuda::upload(&self.weights.stored, gpu),
            _ => {
                candle_core::bail!("gemmux-candle serves the CPU, and CUDA with its feature `cuda`")
            }
        };
        let weights = Weights { stored: stored.map_err(Error::wrap)?, device: device.clone() };
        Ok(Self { weights: weights.into(), ..*self })
    }

    /// On the CPU, [`Precision::Fast`] rounds `x` to 8 bits, as candle always does. By default it is not rounded.
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    fn operand(&self) -> QuantisedView<'_> {
        if self.is_backward { self.weights.stored.view() } else { self.weights.stored.t() }
    }
}

impl Module for QuantisedLinear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.apply_op1(self.clone())
    }
}

impl CustomOp1 for QuantisedLinear {
    fn name(&self) -> &'static str {
        "gemmux-quantised-linear"
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        if !self.weights.device.is_cpu() {
            candle_core::bail!("the weights are on a GPU: use to_device");
        }
        compute(&AnyGemm::new(view(x, layout)?, self.operand()).precision(self.precision))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        x: &candle_core::CudaStorage,
        layout: &Layout,
    ) -> Result<(candle_core::CudaStorage, Shape)> {
        if !self.weights.device.is_cuda() {
            candle_core::bail!("the weights are on the CPU: use to_device");
        }
        let queue = crate::cuda::Queue::new(&x.device)?;
        // SAFETY: `to_device` waited for the upload, and dropping the weights waits for every stream.
        let weights = unsafe { queue.share(self.operand().into()) }?;
        let x = queue.borrow(x, layout)?;
        queue.compute(&AnyGemm::new(x.view, weights).precision(self.precision))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        Self { is_backward: !self.is_backward, ..self.clone() }.forward(gradient).map(Some)
    }
}
