//! Matrix multiplication on every processor in the machine, with no toolkit to install.
//!
//! [`matmul`] follows NumPy's rules and picks the device:
//!
//! ```
//! use gemmux::View;
//!
//! let a = View::new(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3])?;
//! let c = gemmux::matmul(a, a.t())?;
//! assert_eq!(c.shape(), [2, 2]);
//! assert_eq!(c.as_slice()?, [14.0, 32.0, 32.0, 77.0]);
//! # Ok::<(), gemmux::Error>(())
//! ```
//!
//! [`Gemm`] is the full product `C = act(alpha * A * B + beta * C + bias)`, a [`Plan`] prepares
//! one for hot loops, and a [`Device`] keeps [`Tensor`]s and [`Packed`] weights in its own memory.
//!
//! [`Gemm::mixed`] takes operands of different types. [`AnyGemm`] and [`AnyView`] carry the types as
//! values, for data whose type is known only at run time. [`Quantised`] weights stay compressed, and
//! are decoded inside the kernel.
//!
//! [`grouped_matmul`] and [`gated_matmul`] are the products of a mixture of experts, and
//! [`GroupedGemm`] has their options.
//!
//! Elements may also be complex numbers, integers or `bool`s. A matrix times its own transpose or
//! [adjoint](View::conj) computes one triangle and mirrors it, and [`Gemm::triangle`] gives one alone.
//!
//! With the features `ndarray`, `nalgebra` and `faer`, the arrays and views of those crates are
//! [`Operand`]s and [`Output`]s too.
//!
//! # What every product promises, on every device
//!
//! 1. **Shapes** follow NumPy's `matmul`. A 1-D operand is promoted and that axis is dropped
//!    again, batch axes broadcast from the right, and any size may be 0. Ranks go from 1 to 8.
//! 2. **Any strides** work: padded, transposed, negative and, for inputs, zero. A broadcast
//!    operand is never expanded, and no byte outside a view is read or written.
//! 3. **Types** are those of [`DType`]. Floats of 16 bits or fewer are summed in `f32`, rounded
//!    once, and may be written as `f32`. Integers wrap around as NumPy's do.
//!    Nothing is narrowed silently. Beside such activations, a
//!    quantised weight may be rounded once to their type.
//! 4. **Accuracy**: each element, or each part of a complex one, is
//!    within `(k + 8) * eps * sum(|a||b|)` of the exact product,
//!    plus the output's rounding and underflow, where `eps` is that of the accumulator type. Inf and
//!    NaN land where IEEE arithmetic puts them. See [`Precision`].
//! 5. **BLAS scalars**: with `beta = 0`, C is never read. With `alpha = 0` or `k = 0`, A and B
//!    are never read.
//! 6. **Repeatable**: the same call on the same machine with the same tuning profile gives the same
//!    bits, under `auto` too, with any number of threads, whatever ran before. Only a GPU that fails
//!    or runs short of memory leads to another order of summation.
//! 7. **Errors are values**, exhausted memory included. A refused call leaves C untouched, and a
//!    failure in queued work is reported by the next wait.
//! 8. **No surprises**: a named device is used or the call fails; only `auto` falls back. Nothing
//!    is benchmarked inside a call, every cache is bounded, and any number of threads may call at
//!    once.
//! 9. **A good guest**: the host program's signal handlers, floating-point mode, thread limits,
//!    streams, graphs and children work as they did without gemmux.
//!
//! There are two exceptions. A `metal` device, an `opencl` one without `CL_FP_DENORM`, and some
//! `vulkan` ones may take `f32` and `bf16` values below 2^-126 for 0. The sums of `coreml` are Core
//! ML's own, which promises 3, 4 and 6 don't bind, so that device requires [`Precision::Fast`].

mod api;
mod backend;
mod cache;
pub mod check;
pub mod drop_in;
mod error;
mod format;
mod host;
#[cfg(any(feature = "faer", feature = "nalgebra", feature = "ndarray"))]
mod interop;
mod names;
mod problem;
mod rewrite;
mod schedule;
mod sort;
mod sync;
mod tensor;
pub mod tune;

pub use api::{
    AnyGemm, AnyGroupedGemm, AnyOperand, AnyPlan, AnyTensor, AnyView, AnyViewMut, Device,
    Explanation, Gemm, GroupedGemm, IndexElement, Inventory, Operand, Output, Packed, Plan,
    Quantised, QuantisedView, RightOperand, Schedule, Share, Tensor, View, ViewMut, Workload,
    devices, gated_matmul, grouped_matmul, matmul,
};
#[cfg(feature = "cuda")]
pub use backend::cuda::CudaAllocator;
pub use backend::{AbsentBackend, DeviceInfo, DeviceKind, DeviceUsage};
pub use error::{Error, ErrorKind, Result};
pub use float8::{F8E4M3, F8E5M2};
pub use format::{DType, Element, Promote, ResultOf, Scalar};
pub use gemmux_quantised::WeightFormat;
pub use half::{bf16, f16};
pub use host::interrupt::interruptible;
pub use host::limits::{num_threads, set_num_threads, with_num_threads};
pub use num_complex::{Complex32, Complex64};
pub use problem::{Activation, Precision, Triangle};

/// The manual's examples run as tests.
#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/devices.md")]
#[doc = include_str!("../../../docs/quantised.md")]
#[doc = include_str!("../../../docs/rust.md")]
#[doc = include_str!("../../../docs/types.md")]
struct Manual;
