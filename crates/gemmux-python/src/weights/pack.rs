//! Making weights of the caller's arrays.

use gemmux::{
    AnyOperand, AnyView, DType, Device, Element, F8E4M3, F8E5M2, Packed, Quantised, Result,
    WeightFormat, bf16, f16,
};
use numpy::PyReadonlyArray1;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use super::held::{Held, Storage};
use crate::raise;

/// A [`Packed`] matrix of any type.
pub trait AnyPacked: Send + Sync {
    fn operand(&self) -> AnyOperand<'_>;
    fn dtype(&self) -> DType;
    fn device(&self) -> Device;
    fn bytes(&self) -> usize;
}

impl<T: Element> AnyPacked for Packed<T> {
    fn operand(&self) -> AnyOperand<'_> {
        self.into()
    }

    fn dtype(&self) -> DType {
        T::DTYPE
    }

    fn device(&self) -> Device {
        self.device()
    }

    fn bytes(&self) -> usize {
        self.bytes()
    }
}

/// A row-major array in host memory: NumPy's name for its type, its bytes and its shape. NumPy
/// itself needn't have that type.
#[derive(FromPyObject)]
pub struct Raw<'py>(String, PyReadonlyArray1<'py, u8>, Vec<usize>);

impl Raw<'_> {
    fn view(&self) -> PyResult<AnyView<'_>> {
        AnyView::new(dtype_named(&self.0)?, self.1.as_slice()?, &self.2).map_err(raise)
    }
}

pub fn dtype_named(name: &str) -> PyResult<DType> {
    let dtype = DType::ALL.iter().copied().find(|it| it.is_real_float() && it.numpy_name() == name);
    dtype.ok_or_else(|| PyTypeError::new_err(format!("expected floats, not {name}: convert them")))
}

fn format_named(name: &str) -> PyResult<WeightFormat> {
    name.parse().map_err(|cause| PyValueError::new_err(format!("{cause}")))
}

/// Weights with the array's values on the device, in this format or else without loss.
#[pyfunction]
pub fn hold(py: Python<'_>, array: Raw<'_>, format: Option<&str>, device: &str) -> PyResult<Held> {
    let view = array.view()?;
    py.detach(|| convert(view, format, device))
}

/// Weights on the CPU that are these 8-bit codes times their scales.
#[pyfunction]
pub fn hold_scaled(
    py: Python<'_>,
    codes: Raw<'_>,
    format: &str,
    scales: Raw<'_>,
    block: Option<[usize; 2]>,
) -> PyResult<Held> {
    let (format, scales) = (format_named(format)?, scales.view()?);
    let (bytes, shape) = (codes.1.as_slice()?, &codes.2);
    let scaled = || Quantised::scaled(format, bytes, shape, scales, block);
    py.detach(|| Held::new(Storage::Quantised(scaled()?))).map_err(raise)
}

pub fn convert(view: AnyView<'_>, format: Option<&str>, device: &str) -> PyResult<Held> {
    let device = Device::open(device).map_err(raise)?;
    let storage = match format {
        Some(name) => quantise(view, format_named(name)?, &device).map(Storage::Quantised),
        None if view.shape().len() == 2 => pack_any(view.t(), &device)?.map(Storage::Packed),
        // Devices rearrange only single matrices, so a stack or a vector stays as it is.
        None => device.upload_any(view).map(Storage::Plain),
    };
    storage.and_then(Held::new).map_err(raise)
}

fn quantise(view: AnyView<'_>, format: WeightFormat, device: &Device) -> Result<Quantised> {
    let weights = Quantised::quantise(view, format)?;
    if weights.device() == *device { Ok(weights) } else { weights.to(device) }
}

fn pack_any(view: AnyView<'_>, device: &Device) -> PyResult<Result<Box<dyn AnyPacked>>> {
    fn pack<T: Element>(view: AnyView<'_>, device: &Device) -> Option<Result<Box<dyn AnyPacked>>> {
        Some(device.pack(view.typed::<T>()?).map(|packed| Box::new(packed) as _))
    }
    let packers =
        [pack::<f32>, pack::<bf16>, pack::<f16>, pack::<f64>, pack::<F8E4M3>, pack::<F8E5M2>];
    let packed = packers.iter().find_map(|pack| pack(view, device));
    packed.ok_or_else(|| PyTypeError::new_err(format!("{} can't be packed", view.dtype())))
}
