//! Finding a tensor's layout and memory, and making new tensors.

use std::cell::RefCell;

use gemmux::drop_in::CpuLibrary;
use gemmux::{DType, Device};
use once_cell::race::OnceBox;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyComplex, PyFloat, PyInt, PyTuple, PyType};

use super::allocator::Allocator;
use crate::stream;
use crate::strided::{Strided, check_rank, no_data};

/// The objects of PyTorch's that the Python package looked up.
#[derive(FromPyObject)]
pub struct Api {
    /// `Tensor` and `Parameter`.
    plain_types: [Py<PyType>; 2],
    /// PyTorch's type for each of [`DType::ALL`], or `None` where this version lacks it.
    dtypes: Vec<Py<PyAny>>,
    allocator: Allocator,
    storage_of: Py<PyAny>,
    has_names: Option<Py<PyAny>>,
    /// Each returns something true while this thread's operators are recorded or transformed.
    pub observers: Vec<Py<PyAny>>,
    pub forward_ad: Py<PyAny>,
    pub is_grad_enabled: Py<PyAny>,
    /// This maps a function's name to its address, or to `None` if PyTorch's libraries lack it.
    address_of: Py<PyAny>,
    get_num_threads: Py<PyAny>,
    /// This maps a GPU's ordinal to its current stream. A build without CUDA has no such function.
    current_stream: Option<Py<PyAny>>,
    pub mark_written: Py<PyAny>,
}

pub type Tensor<'py> = Bound<'py, PyAny>;

impl Api {
    pub fn has_plain_type(&self, object: &Bound<'_, PyAny>) -> bool {
        self.plain_types.iter().any(|plain| plain.as_ptr() == object.get_type_ptr().cast())
    }

    /// Whether the object is a tensor whose type and names add nothing to its numbers.
    pub fn is_plain(&self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        if !self.has_plain_type(object) {
            return Ok(false);
        }
        let Some(has_names) = &self.has_names else { return Ok(true) };
        Ok(!has_names.bind(object.py()).call1((object,))?.is_truthy()?)
    }

    /// Sparse and nested tensors have none.
    pub fn has_strides(&self, tensor: &Tensor<'_>) -> bool {
        self.storage_bytes(tensor).is_ok()
            && tensor.call_method0(intern!(tensor.py(), "stride")).is_ok()
    }

    /// `None` for a type that gemmux doesn't multiply.
    pub fn dtype(&self, tensor: &Tensor<'_>) -> PyResult<Option<DType>> {
        let dtype = tensor.getattr(intern!(tensor.py(), "dtype"))?;
        Ok(self.dtypes.iter().position(|known| dtype.is(known)).map(|index| DType::ALL[index]))
    }

    /// The ordinal of the GPU that holds the tensor, or `None` for the host.
    pub fn gpu(&self, tensor: &Tensor<'_>) -> PyResult<Option<usize>> {
        let py = tensor.py();
        if self.current_stream.is_some() && tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            return tensor.call_method0(intern!(py, "get_device"))?.extract().map(Some);
        }
        if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            return Ok(None);
        }
        Err(PyValueError::new_err(
            "tensors must be on the CPU or an NVIDIA GPU: move them with .cpu(), \
             and on a Mac pass device=\"metal\" for its GPU",
        ))
    }

    /// Completes the tensor's `layout`, after checking that its elements are all there.
    pub fn locate(&self, role: &str, tensor: &Tensor<'_>, layout: &mut Strided) -> PyResult<()> {
        let axes = layout.shape.iter().copied().zip(layout.strides.iter().copied());
        let held = self.storage_bytes(tensor).map_err(|_| no_data(role))?;
        if held < reach(tensor, axes)?.saturating_mul(layout.dtype.size()) {
            return Err(no_data(role));
        }
        layout.origin = address(tensor)?;
        layout.is_conjugated = layout.dtype.is_complex()
            && tensor.call_method0(intern!(tensor.py(), "is_conj"))?.is_truthy()?;
        layout.check_origin(role)
    }

    /// Fails if the elements of a tensor of any type go past the end of its storage.
    pub fn check_storage(&self, role: &str, tensor: &Tensor<'_>) -> PyResult<()> {
        // The wrappers of `torch.func` have no storage. What they wrap is checked in the kernel.
        let Ok(held) = self.storage_bytes(tensor) else { return Ok(()) };
        let Strided { shape, strides, .. } = layout(tensor, DType::F32)?;
        let size = tensor.call_method0(intern!(tensor.py(), "element_size"))?.extract()?;
        let needed = reach(tensor, shape.into_iter().zip(strides))?.saturating_mul(size);
        if held < needed { Err(no_data(role)) } else { Ok(()) }
    }

    fn storage_bytes(&self, tensor: &Tensor<'_>) -> PyResult<usize> {
        let py = tensor.py();
        self.storage_of.bind(py).call1((tensor,))?.call_method0(intern!(py, "nbytes"))?.extract()
    }

    /// The BLAS and the OpenMP runtime that PyTorch multiplies with on the CPU.
    pub fn cpu_library(&self, py: Python<'_>) -> &'static CpuLibrary {
        static LIBRARY: OnceBox<CpuLibrary> = OnceBox::new();
        let find = |name: &str| {
            let address: usize = self.address_of.bind(py).call1((name,)).ok()?.extract().ok()?;
            Some(address as *const _)
        };
        // SAFETY: the addresses are of PyTorch's own libraries, which Python never unloads.
        LIBRARY.get_or_init(|| Box::new(unsafe { CpuLibrary::recognise(find) }))
    }

    /// Runs `work` with no more threads than PyTorch's own operators would use.
    pub fn with_its_limit<R>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> PyResult<R>,
    ) -> PyResult<R> {
        gemmux::with_num_threads(self.get_num_threads.bind(py).call0()?.extract()?, work)
    }

    /// The current stream of `gpu`.
    pub fn stream(&self, py: Python<'_>, gpu: usize) -> PyResult<gemmux::Result<Device>> {
        thread_local! {
            /// The cached device holds only the stream's handle, so it is harmless after that
            /// stream is destroyed.
            static LAST: RefCell<Option<((usize, usize), Device)>> = const { RefCell::new(None) };
        }
        let Some(current_stream) = &self.current_stream else {
            return Err(PyValueError::new_err("this build of PyTorch has no CUDA"));
        };
        let key = (gpu, current_stream.bind(py).call1((gpu,))?.extract()?);
        let last = LAST.try_with(|last| last.borrow().clone()).ok().flatten();
        if let Some((_, device)) = last.filter(|(last, _)| *last == key) {
            return Ok(Ok(device));
        }
        // SAFETY: the device is used only while this is the thread's current stream.
        let device = unsafe { stream::device(gpu, key.1, self.allocator.on_stream(py, key)) };
        Ok(device
            .inspect(|device| _ = LAST.try_with(|last| last.replace(Some((key, device.clone()))))))
    }

    /// An uninitialised row-major tensor with the type and device of `like`, which is on `gpu`.
    pub fn empty<'py>(
        &self,
        like: &Tensor<'py>,
        (dtype, gpu): (DType, Option<usize>),
        shape: &[usize],
    ) -> PyResult<(Tensor<'py>, Strided)> {
        let py = like.py();
        let stride = |axis: usize| {
            let inner = shape[axis + 1..].iter();
            inner.fold(1_isize, |all, &len| all.saturating_mul(len.max(1) as isize))
        };
        let axes = shape.iter().enumerate().map(|(axis, &len)| (len, stride(axis)));
        let mut array = Strided::new(0, dtype, axes)?;
        let tensor = match gpu.zip(DType::ALL.iter().position(|&known| known == dtype)) {
            Some((gpu, index)) => {
                self.allocator.empty(gpu, self.dtypes[index].bind(py), shape, &array.strides)?
            }
            None => like.call_method1(intern!(py, "new_empty"), (PyTuple::new(py, shape)?,))?,
        };
        array.origin = address(&tensor)?;
        array.check_origin("the result")?;
        Ok((tensor, array))
    }
}

/// The tensor's shape and strides, with the origin left at 0.
pub fn layout(tensor: &Tensor<'_>, dtype: DType) -> PyResult<Strided> {
    let py = tensor.py();
    let shape = tensor.getattr(intern!(py, "shape"))?.cast_into::<PyTuple>()?;
    let strides = tensor.call_method0(intern!(py, "stride"))?.cast_into::<PyTuple>()?;
    check_rank(shape.len())?;
    let mut layout = Strided::new(0, dtype, std::iter::empty())?;
    for (len, stride) in shape.iter_borrowed().zip(strides.iter_borrowed()) {
        layout.shape.push(len.extract()?);
        layout.strides.push(stride.extract()?);
    }
    Ok(layout)
}

/// Whether a scalar is one of Python's numbers, and so has no gradient.
pub fn is_number(scalar: &Bound<'_, PyAny>) -> bool {
    scalar.is_instance_of::<PyFloat>()
        || scalar.is_instance_of::<PyInt>()
        || scalar.is_instance_of::<PyComplex>()
}

pub(super) fn address(tensor: &Tensor<'_>) -> PyResult<usize> {
    tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract()
}

/// How many elements its storage needs for a tensor with these axes. No stride is negative.
fn reach(tensor: &Tensor<'_>, axes: impl Iterator<Item = (usize, isize)>) -> PyResult<usize> {
    let mut last: usize = tensor.call_method0(intern!(tensor.py(), "storage_offset"))?.extract()?;
    for (len, stride) in axes {
        let Some(steps) = len.checked_sub(1) else { return Ok(0) };
        last = last.saturating_add(steps.saturating_mul(stride as usize));
    }
    Ok(last.saturating_add(1))
}
