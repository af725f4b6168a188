//! candle's CPU buffers as gemmux's operands and results.

use candle_core::{CpuStorage, Error, Layout, Result, Shape, WithDType, bail};
use gemmux::{AnyGemm, AnyView, DType, Element, View, ViewMut};

pub const UNSUPPORTED_TYPE: &str =
    "gemmux multiplies candle's bf16, f16, f32 and f64: convert it with to_dtype";

pub fn strides(layout: &Layout) -> Vec<isize> {
    layout.stride().iter().map(|&stride| stride as isize).collect()
}

pub fn view<'a>(storage: &'a CpuStorage, layout: &Layout) -> Result<AnyView<'a>> {
    fn of<'a, T: Element>(values: &'a [T], layout: &Layout) -> Result<AnyView<'a>> {
        let view = View::strided(values, layout.dims(), strides(layout), layout.start_offset());
        view.map(AnyView::from).map_err(Error::wrap)
    }
    match storage {
        CpuStorage::BF16(values) => of(values, layout),
        CpuStorage::F16(values) => of(values, layout),
        CpuStorage::F32(values) => of(values, layout),
        CpuStorage::F64(values) => of(values, layout),
        _ => bail!("{UNSUPPORTED_TYPE}"),
    }
}

/// The product in a new buffer of the operands' promoted type.
pub fn compute(gemm: &AnyGemm<'_>) -> Result<(CpuStorage, Shape)> {
    fn of<T: Element + WithDType>(gemm: &AnyGemm<'_>) -> gemmux::Result<(CpuStorage, Shape)> {
        let shape = gemm.shape()?;
        let mut result = gemmux::Tensor::<T>::zeros(&shape)?.into_vec()?;
        gemm.write_to(ViewMut::new(&mut result, &shape)?.into())?;
        Ok((T::to_cpu_storage_owned(result), shape.into()))
    }
    let result = gemm.dtype().and_then(|dtype| match dtype {
        DType::Bf16 => of::<gemmux::bf16>(gemm),
        DType::F16 => of::<gemmux::f16>(gemm),
        DType::F64 => of::<f64>(gemm),
        _ => of::<f32>(gemm),
    });
    result.map_err(Error::wrap)
}
