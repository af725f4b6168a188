//! Borrowed arrays whose element type is known only at run time.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use super::view::{filled_layout, layout_methods};
use super::{AnyTensor, Device, View, ViewMut};
use crate::error::{Result, bail};
use crate::format::{DType, Element};
use crate::schedule::Array;
use crate::tensor::Layout;

/// A [`View`] that carries its element type as a value. Any `View` converts into one.
#[derive(Clone, Copy)]
pub struct AnyView<'a> {
    pub(crate) array: Array<'a>,
    borrow: PhantomData<&'a [u8]>,
}

/// A [`ViewMut`] that carries its element type as a value. Any `ViewMut` converts into one.
pub struct AnyViewMut<'a> {
    pub(crate) array: Array<'a>,
    borrow: PhantomData<&'a mut [u8]>,
}

#[inline]
fn aligned<'a>(origin: *mut u8, dtype: DType, layout: Layout) -> Result<Array<'a>> {
    if origin.addr() & (dtype.part().size() - 1) != 0 && !layout.is_empty() {
        bail!(InvalidArgument, "the address {origin:p} is not aligned for {dtype}: copy the data");
    }
    Ok(Array::on_host(origin, dtype, layout))
}

fn row_major<'a>(bytes: *mut [u8], dtype: DType, shape: &[usize]) -> Result<Array<'a>> {
    if !bytes.len().is_multiple_of(dtype.size()) {
        bail!(Shape, "{} bytes are not a whole number of {dtype} elements", bytes.len());
    }
    aligned(bytes.cast(), dtype, filled_layout(bytes.len() / dtype.size(), shape)?)
}

impl<'a> AnyView<'a> {
    /// Views `bytes` as a row-major array in the machine's byte order. They must be aligned for
    /// `dtype`, and the array must use all of them.
    pub fn new(dtype: DType, bytes: &'a [u8], shape: impl AsRef<[usize]>) -> Result<Self> {
        row_major(std::ptr::from_ref(bytes).cast_mut(), dtype, shape.as_ref()).map(Self::wrap)
    }

    /// As [`View::from_raw_parts`], with elements of this type. Strides count elements.
    ///
    /// # Safety
    /// As for [`View::from_raw_parts`], except that a misaligned `origin` is an error.
    #[inline]
    pub unsafe fn from_raw_parts(
        dtype: DType,
        origin: *const u8,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
    ) -> Result<Self> {
        let layout = Layout::strided(shape.as_ref(), strides.as_ref())?;
        aligned(origin.cast_mut(), dtype, layout).map(Self::wrap)
    }

    /// The same elements as an output. It fails if the strides reach an element twice, or if the
    /// view is conjugated.
    ///
    /// # Safety
    /// The view must come from a raw pointer through which its elements may be written, and nothing
    /// else may access them for `'a`.
    #[inline]
    pub unsafe fn assume_mut(self) -> Result<AnyViewMut<'a>> {
        if self.array.is_conjugated {
            bail!(InvalidArgument, "an output can't be conjugated: conjugate the inputs instead");
        }
        self.array.layout.check_distinct()?;
        Ok(AnyViewMut::wrap(self.array))
    }

    /// The same view with its type, if that is `T`.
    pub fn typed<T: Element>(self) -> Option<View<'a, T>> {
        (self.array.dtype == T::DTYPE).then(|| View::wrap(self.array))
    }

    /// See [`View::broadcast`].
    pub fn broadcast(self, shape: impl AsRef<[usize]>) -> Result<Self> {
        Ok(Self::wrap(self.array.with_layout((self.array.layout.broadcast(shape.as_ref())?, 0))))
    }

    /// See [`View::conj`].
    #[inline]
    #[must_use]
    pub fn conj(self) -> Self {
        Self::wrap(self.array.conjugated())
    }

    /// Whether the elements stand for the conjugates of what memory holds.
    #[inline]
    pub fn is_conj(&self) -> bool {
        self.array.is_conjugated
    }

    /// See [`View::may_overlap`].
    #[inline]
    pub fn may_overlap(&self, other: &AnyView<'_>) -> bool {
        self.array.may_overlap(&other.array)
    }

    /// Copies the elements to a tensor in host memory, after waiting for their device.
    pub fn to_host(&self) -> Result<AnyTensor> {
        AnyTensor::copy_of(*self, None)
    }
}

impl<'a> AnyViewMut<'a> {
    /// As [`AnyView::new`], to write to.
    pub fn new(dtype: DType, bytes: &'a mut [u8], shape: impl AsRef<[usize]>) -> Result<Self> {
        row_major(bytes, dtype, shape.as_ref()).map(Self::wrap)
    }

    /// As [`AnyView::typed`].
    pub fn typed<T: Element>(self) -> Option<ViewMut<'a, T>> {
        (self.dtype() == T::DTYPE).then(|| ViewMut::wrap(self.array))
    }
}

impl<'a, T: Element> From<View<'a, T>> for AnyView<'a> {
    #[inline]
    fn from(view: View<'a, T>) -> Self {
        Self::wrap(view.array)
    }
}

impl<'a, T: Element> From<ViewMut<'a, T>> for AnyViewMut<'a> {
    #[inline]
    fn from(view: ViewMut<'a, T>) -> Self {
        Self::wrap(view.array)
    }
}

layout_methods!(AnyView);
layout_methods!(AnyViewMut);
