//! Owned arrays, in host or device memory.

use std::fmt;
use std::sync::Arc;

use super::view::{filled_layout, host_array, restrided};
use super::{AnyTensor, AnyView, Device, Operand, View, ViewMut};
use crate::backend::{Address, Backend, Buffer, registry};
use crate::error::{Error, Result, bail, error};
use crate::format::{DType, Element};
use crate::host::float::in_default_mode;
use crate::host::fork::LeakedInChild;
use crate::schedule::{Array, download, upload};
use crate::tensor::{Layout, zeroed_vec};

/// An owned row-major array, in host memory or on a [`Device`].
///
/// Products of a device's tensors run there, return at once, and leave their result there.
/// [`to_host`](Self::to_host) waits for them. A tensor may be dropped while work on it is queued.
pub struct Tensor<T: Element> {
    storage: Storage<T>,
    layout: Layout,
    home: Option<Arc<dyn Backend>>,
}

enum Storage<T> {
    Host(Vec<T>),
    Device(LeakedInChild<Box<dyn Buffer>>),
}

impl<T: Element> Tensor<T> {
    /// Takes `data` as a row-major array in host memory, without copying.
    pub fn from_vec(data: Vec<T>, shape: impl AsRef<[usize]>) -> Result<Self> {
        let layout = filled_layout(data.len(), shape.as_ref())?;
        Ok(Self { storage: Storage::Host(data), layout, home: None })
    }

    /// Zeros in host memory. [`Device::zeros`] makes them on a device.
    pub fn zeros(shape: impl AsRef<[usize]>) -> Result<Self> {
        Self::zeros_on(shape.as_ref(), None)
    }

    pub(super) fn zeros_on(shape: &[usize], home: Option<&Arc<dyn Backend>>) -> Result<Self> {
        let mut tensor = Self::allocate(Layout::contiguous(shape)?, home)?;
        tensor.clear_on_device()?;
        Ok(tensor)
    }

    /// Zeroes a new tensor, which in host memory is zeroed already.
    pub(super) fn clear_on_device(&mut self) -> Result<()> {
        if let Storage::Device(buffer) = &self.storage { buffer.clear() } else { Ok(()) }
    }

    /// Host memory is zeroed. Device memory holds whatever it held before.
    pub(super) fn allocate(layout: Layout, home: Option<&Arc<dyn Backend>>) -> Result<Self> {
        home.map_or(Ok(()), |home| registry::check_process(&**home))?;
        let storage = match home.and_then(|device| device.memory()) {
            Some(memory) => {
                let buffer = in_default_mode(|| memory.allocate(layout.len() * size_of::<T>()))?;
                Storage::Device(LeakedInChild::new(buffer))
            }
            None => Storage::Host(zeroed_vec(layout.len())?),
        };
        Ok(Self { storage, layout, home: home.cloned() })
    }

    pub(super) fn copy_of(source: View<'_, T>, home: Option<&Arc<dyn Backend>>) -> Result<Self> {
        let mut tensor = Self::allocate(Layout::contiguous(source.shape())?, home)?;
        tensor.copy_from(source)?;
        Ok(tensor)
    }

    /// Overwrites the elements with those of `source`, which has the same shape and may be
    /// anywhere.
    pub fn copy_from<'a>(&mut self, source: impl Operand<'a, Element = T>) -> Result<()> {
        let layout = self.layout;
        self.fill(&source.into_view()?.array, &layout)
    }

    /// Copies `source` to the start of the storage, which holds `layout` in the source's type.
    pub(super) fn fill(&mut self, source: &Array<'_>, layout: &Layout) -> Result<()> {
        let (from, to) = (source.layout.shape(), layout.shape());
        if from != to {
            bail!(Shape, "can't copy shape {from:?} into shape {to:?}");
        }
        assert!(layout.len() * source.dtype.size() <= self.layout.len() * size_of::<T>());
        match &mut self.storage {
            // SAFETY: the vector holds the whole layout, and is borrowed exclusively. Its bytes are
            // valid elements again before anything reads them as such.
            Storage::Host(data) => unsafe {
                let (origin, len) = (data.as_mut_ptr().cast(), layout.len() * source.dtype.size());
                let outcome = download(source, origin, layout);
                resolve(source, std::slice::from_raw_parts_mut(origin, len));
                outcome
            },
            Storage::Device(_) if source.is_conjugated => {
                let resolved = AnyTensor::copy_of(AnyView::wrap(*source), None)?;
                self.fill(&resolved.view().array, layout)
            }
            Storage::Device(buffer) => {
                let home = self.home.as_deref().expect("a buffer belongs to a device");
                upload(source, (home, &***buffer), layout)
            }
        }
    }

    /// The length of each axis. The product of two vectors has none.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The device that the tensor was put on, or `None` for plain host memory.
    pub fn device(&self) -> Option<Device> {
        self.home.as_ref().map(Device::of)
    }

    /// `host_origin` is used only if the elements are in host memory.
    #[inline]
    fn array(&self, host_origin: *const T) -> Array<'_> {
        let array = Array { home: self.home.as_ref(), ..host_array(host_origin, self.layout) };
        match &self.storage {
            Storage::Host(_) => array,
            Storage::Device(buffer) => {
                Array { origin: Address::Device { buffer: &***buffer, byte: 0 }, ..array }
            }
        }
    }

    /// Borrows the elements to read, where they are.
    #[inline]
    pub fn view(&self) -> View<'_, T> {
        View::wrap(self.array(match &self.storage {
            Storage::Host(data) => data.as_ptr(),
            Storage::Device(_) => std::ptr::null(),
        }))
    }

    /// Borrows the elements to write, where they are.
    #[inline]
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        let origin = match &mut self.storage {
            Storage::Host(data) => data.as_mut_ptr(),
            Storage::Device(_) => std::ptr::null_mut(),
        };
        ViewMut::wrap(self.array(origin))
    }

    /// A view with each matrix transposed.
    #[inline]
    pub fn t(&self) -> View<'_, T> {
        self.view().t()
    }

    /// Views the elements, counted in row-major order, as [`View::strided`] views a slice.
    pub fn strided(
        &self,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
        offset: usize,
    ) -> Result<View<'_, T>> {
        restrided(self.view().array, shape.as_ref(), strides.as_ref(), offset).map(View::wrap)
    }

    /// Views the elements, counted in row-major order, as [`ViewMut::strided`] views a slice.
    pub fn strided_mut(
        &mut self,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
        offset: usize,
    ) -> Result<ViewMut<'_, T>> {
        ViewMut::distinct(restrided(
            self.view_mut().array,
            shape.as_ref(),
            strides.as_ref(),
            offset,
        )?)
    }

    /// The elements in row-major order, if they are in host memory.
    pub fn as_slice(&self) -> Result<&[T]> {
        match &self.storage {
            Storage::Host(data) => Ok(data),
            Storage::Device(_) => Err(not_in_host_memory(self.home.as_ref())),
        }
    }

    /// The elements in row-major order to change, if they are in host memory.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        match &mut self.storage {
            Storage::Host(data) => Ok(data),
            Storage::Device(_) => Err(not_in_host_memory(self.home.as_ref())),
        }
    }

    /// Copies the tensor to host memory. It waits for queued work, and reports any failure in it.
    pub fn to_host(&self) -> Result<Self> {
        self.view().to_host()
    }

    /// Copies the elements in row-major order, after waiting for their device.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.view().to_vec()
    }

    /// The elements in row-major order, copied only if they are not in host memory.
    pub fn into_vec(self) -> Result<Vec<T>> {
        match self.storage {
            Storage::Host(data) => Ok(data),
            Storage::Device(_) => self.to_vec(),
        }
    }
}

/// Makes a copy of an array's bytes hold its values: conjugates, and only 0 and 1 for `bool`.
fn resolve(source: &Array<'_>, bytes: &mut [u8]) {
    let size = source.dtype.size();
    if source.is_conjugated {
        let sign_byte = if cfg!(target_endian = "big") { size / 2 } else { size - 1 };
        bytes.chunks_exact_mut(size).for_each(|number| number[sign_byte] ^= 0x80);
    } else if source.dtype == DType::Bool {
        bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
    }
}

fn not_in_host_memory(home: Option<&Arc<dyn Backend>>) -> Error {
    let device = home.map_or("a device", |device| &device.info().name);
    error!(DeviceMismatch, "the tensor is on {device}: download it with `to_host` first")
}

impl<T: Element> fmt::Debug for Tensor<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor<{}> of shape {:?}", T::DTYPE, self.shape())?;
        self.home.as_ref().map_or(Ok(()), |home| write!(f, " on {}", home.info().name))
    }
}
