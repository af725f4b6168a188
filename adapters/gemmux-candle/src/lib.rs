//! gemmux's products for candle's tensors, on the CPU and with the feature `cuda` on NVIDIA's GPUs.
//! Beyond candle's own, they take `bf16`, vectors, any strides and batches that broadcast, and quantised
//! weights pass gradients on.
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//!
//! let x = Tensor::ones((8, 4, 3), DType::BF16, &Device::Cpu)?;
//! let w = Tensor::ones((5, 3), DType::BF16, &Device::Cpu)?;
//! assert_eq!(gemmux_candle::matmul(&x, &w.t()?)?.dims(), [8, 4, 5]);
//! # Ok::<(), candle_core::Error>(())
//! ```

#[cfg(feature = "cuda")]
mod cuda;
mod dense;
mod quantised;
mod storage;

pub use dense::matmul;
pub use quantised::QuantisedLinear;
