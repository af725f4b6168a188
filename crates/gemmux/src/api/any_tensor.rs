//! Owned arrays whose element type is known only at run time.

use std::fmt;
use std::sync::Arc;

use super::view::restrided;
use super::{AnyView, AnyViewMut, Tensor};
use crate::backend::Backend;
use crate::error::Result;
use crate::format::DType;
use crate::schedule::Array;
use crate::tensor::Layout;

/// A [`Tensor`] that carries its element type as a value.
pub struct AnyTensor {
    /// The widest type serves as storage, so that it is aligned for every other.
    words: Tensor<f64>,
    dtype: DType,
    layout: Layout,
}

impl AnyTensor {
    /// Zeros in host memory.
    pub fn zeros(dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        Self::allocate(dtype, Layout::contiguous(shape.as_ref())?, None)
    }

    /// A tensor in host memory with each element [nearest](DType::encode) to the next of `values`,
    /// in row-major order. If they run out, the rest is 0.
    pub fn from_values(
        dtype: DType,
        shape: impl AsRef<[usize]>,
        values: impl IntoIterator<Item = f64>,
    ) -> Result<Self> {
        let mut tensor = Self::zeros(dtype, shape)?;
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(tensor.words.as_mut_slice()?);
        let elements = bytes.chunks_exact_mut(dtype.size()).take(tensor.layout.len());
        elements.zip(values).for_each(|(element, value)| dtype.encode(value, element));
        Ok(tensor)
    }

    pub(super) fn allocate(
        dtype: DType,
        layout: Layout,
        home: Option<&Arc<dyn Backend>>,
    ) -> Result<Self> {
        let words =
            Layout::contiguous(&[(layout.len() * dtype.size()).div_ceil(size_of::<f64>())])?;
        Ok(Self { words: Tensor::allocate(words, home)?, dtype, layout })
    }

    pub(super) fn clear(&mut self) -> Result<()> {
        self.words.clear_on_device()
    }

    pub(super) fn copy_of(source: AnyView<'_>, home: Option<&Arc<dyn Backend>>) -> Result<Self> {
        let mut tensor = Self::allocate(source.dtype(), Layout::contiguous(source.shape())?, home)?;
        tensor.words.fill(&source.array, &tensor.layout)?;
        Ok(tensor)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// Borrows the elements to read, where they are.
    pub fn view(&self) -> AnyView<'_> {
        AnyView::wrap(Array { dtype: self.dtype, layout: self.layout, ..self.words.view().array })
    }

    /// Borrows the elements to write, where they are.
    pub fn view_mut(&mut self) -> AnyViewMut<'_> {
        let Self { words, dtype, layout } = self;
        AnyViewMut::wrap(Array { dtype: *dtype, layout: *layout, ..words.view_mut().array })
    }

    /// See [`Tensor::strided`].
    pub fn strided(
        &self,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
        offset: usize,
    ) -> Result<AnyView<'_>> {
        restrided(self.view().array, shape.as_ref(), strides.as_ref(), offset).map(AnyView::wrap)
    }

    /// See [`Tensor::strided_mut`].
    pub fn strided_mut(
        &mut self,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
        offset: usize,
    ) -> Result<AnyViewMut<'_>> {
        let array = restrided(self.view_mut().array, shape.as_ref(), strides.as_ref(), offset)?;
        array.layout.check_distinct()?;
        Ok(AnyViewMut::wrap(array))
    }

    /// The elements in row-major order and the machine's byte order, if they are in host memory.
    pub fn as_bytes(&self) -> Result<&[u8]> {
        Ok(&bytemuck::cast_slice(self.words.as_slice()?)[..self.layout.len() * self.dtype.size()])
    }

    /// As [`as_bytes`](Self::as_bytes), to write to.
    pub fn as_bytes_mut(&mut self) -> Result<&mut [u8]> {
        let len = self.layout.len() * self.dtype.size();
        Ok(&mut bytemuck::cast_slice_mut(self.words.as_mut_slice()?)[..len])
    }

    /// The [value](DType::decode) of each element in row-major order, if they are in host memory.
    pub fn values(&self) -> Result<impl ExactSizeIterator<Item = f64>> {
        Ok(self.as_bytes()?.chunks_exact(self.dtype.size()).map(|bytes| self.dtype.decode(bytes)))
    }
}

impl fmt::Debug for AnyTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AnyTensor").field(&self.view()).finish()
    }
}
