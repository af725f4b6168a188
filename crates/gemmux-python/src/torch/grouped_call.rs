//! One call of `_grouped_mm`, as a product of gemmux's.

use gemmux::DType;
use pyo3::prelude::*;

use super::call::{Backend, Call};
use super::reason::{Exit, Reason, require};
use super::rule::{self, Sizes};
use super::tensor::Tensor;
use crate::grouped::Grouped;
use crate::input::Input;
use crate::product::{Options, Place};
use crate::strided::Strided;

impl<'py> Call<'_, 'py> {
    /// As [`take`](Self::take). It takes the two forms whose first operand is a matrix, and passes
    /// on whatever PyTorch would refuse.
    pub fn take_grouped(&self, backend: Backend, dtype: DType) -> Result<Tensor<'py>, Exit> {
        let (py, args) = (self.args.py(), Vec::from_iter(self.args));
        let [_, a, b, offsets, rest @ ..] = &args[..] else { return Err(Reason::Arguments.into()) };
        let own_type = a.getattr(intern!(py, "dtype"))?;
        let is_plain = rest.iter().all(|it| it.is_none() || it.is(&own_type));
        let is_float = matches!(dtype, DType::Bf16 | DType::F16 | DType::F32);
        let has_keywords = self.kwargs.is_some_and(|it| !it.is_empty());
        require(is_plain && is_float && !has_keywords && !offsets.is_none(), Reason::Arguments)?;
        let gpu = self.api.gpu(a).map_err(|_| Reason::OtherBackend)?;
        require(gpu.is_some() == (backend == Backend::Cuda), Reason::Arguments)?;
        let located = |tensor: &Tensor<'py>, dtype| {
            let mut argument = self.argument(tensor.clone(), dtype)?;
            self.locate(&mut argument, gpu).map(|()| argument.array)
        };
        let (x, w, ends) = (located(a, dtype)?, located(b, dtype)?, located(offsets, DType::I32)?);

        let (shape, sizes) = match (&x.shape[..], &w.shape[..], &ends.shape[..]) {
            (&[m, k], &[_, _, n], &[batch]) if batch > 0 => {
                (vec![m, n], Sizes { batch, m: m.div_ceil(batch), n, k })
            }
            (&[m, k], &[_, n], &[batch]) if batch > 0 => {
                (vec![batch, m, n], Sizes { batch, m, n, k: k.div_ceil(batch) })
            }
            _ => return Err(Reason::Arguments.into()),
        };
        // PyTorch refuses other operands, and pads the rows of any other result.
        let is_aligned = |it: &Strided| {
            it.strides[it.strides.len() - 2..].contains(&1) && rule::has_aligned_rows(it)
        };
        let has_aligned_result = (sizes.n * dtype.size()).is_multiple_of(rule::ROW_ALIGNMENT);
        require(is_aligned(&x) && is_aligned(&w) && has_aligned_result, Reason::Arguments)?;
        let host = match gpu {
            None => {
                Some(self.peer.grouped_on_host(py, self.api.cpu_library(py), [&x, &w], sizes)?)
            }
            Some(gpu) => self.peer.grouped_on_gpu(gpu).map(|()| None)?,
        };

        let (result, c) = self.api.empty(a, (dtype, gpu), &shape).map_err(Exit::Raise)?;
        let arrays = [Some(x), Some(w), Some(ends), None, None, None, None, None, Some(c)];
        let product = Grouped(arrays.map(|array| array.map(Input::Array)));
        let options = Options::plain(self.peer.is_invariant());
        // SAFETY: the tensors were checked to have their elements there, the dispatcher keeps them
        // alive, and PyTorch reuses their memory only in the order of its stream.
        let attempt = |place: Place<'_>| unsafe { product.attempt(py, (&options, None), place) };
        self.finish(result, (gpu, host), sizes, attempt)
    }
}
