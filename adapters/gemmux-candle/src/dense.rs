//! The product of two tensors.

use candle_core::{CpuStorage, CustomOp2, Layout, Result, Shape, Tensor};
use gemmux::AnyGemm;

use crate::storage::{compute, view};

/// Multiplies by the rules of NumPy's `matmul`. The operands may differ in type, and neither is copied.
pub fn matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    // The gradients are simpler if a vector is a matrix of one row or column.
    match (a.rank(), b.rank()) {
        (1, _) => matmul(&a.unsqueeze(0)?, b)?.squeeze(b.rank().saturating_sub(2)),
        (_, 1) => matmul(a, &b.unsqueeze(1)?)?.squeeze(a.rank() - 1),
        _ => a.apply_op2(b, Matmul),
    }
}

struct Matmul;

impl CustomOp2 for Matmul {
    fn name(&self) -> &'static str {
        "gemmux-matmul"
    }

    fn cpu_fwd(
        &self,
        a: &CpuStorage,
        a_layout: &Layout,
        b: &CpuStorage,
        b_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        compute(&AnyGemm::new(view(a, a_layout)?, view(b, b_layout)?))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        a: &candle_core::CudaStorage,
        a_layout: &Layout,
        b: &candle_core::CudaStorage,
        b_layout: &Layout,
    ) -> Result<(candle_core::CudaStorage, Shape)> {
        let queue = crate::cuda::Queue::new(&a.device)?;
        let (a, b) = (queue.borrow(a, a_layout)?, queue.borrow(b, b_layout)?);
        queue.compute(&AnyGemm::new(a.view, b.view))
    }

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let of_a = || summed_to(&matmul(gradient, &b.t()?)?, a);
        let of_b = || match b.rank() {
            // Shared weights get one product over all rows, and not one for each member of the batch.
            2 => {
                let [a, gradient] = [a, gradient].map(|it| it.flatten_to(it.rank() - 2));
                matmul(&a?.t()?, &gradient?)?.to_dtype(b.dtype())
            }
            _ => summed_to(&matmul(&a.t()?, gradient)?, b),
        };
        Ok((a.track_op().then(of_a).transpose()?, b.track_op().then(of_b).transpose()?))
    }
}

/// Sums a gradient over the axes along which its operand was broadcast.
fn summed_to(gradient: &Tensor, operand: &Tensor) -> Result<Tensor> {
    let added = gradient.rank() - operand.rank();
    let is_broadcast =
        |&axis: &usize| axis < added || operand.dims()[axis - added] != gradient.dims()[axis];
    let sum = match Vec::from_iter((0..gradient.rank()).filter(is_broadcast)) {
        axes if axes.is_empty() => gradient.clone(),
        // candle would sum 16-bit floats in their own type.
        axes => gradient.to_dtype(candle_core::DType::F64)?.sum_keepdim(axes)?,
    };
    sum.reshape(operand.shape())?.to_dtype(operand.dtype())
}
