//! Borrowed arrays, in host or device memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use super::{Device, Tensor};
use crate::error::{Result, bail};
use crate::format::{DType, Element};
use crate::schedule::Array;
use crate::tensor::Layout;

/// A borrowed array with any strides, to read from. It is as cheap to copy as a slice.
///
/// A view of a [`Tensor`] stays on that tensor's device. No method copies elements unless its name
/// starts with `to_`.
///
/// ```
/// use gemmux::View;
///
/// let data = [0.0_f32, 1.0, 2.0, 3.0, 4.0, 5.0];
/// let matrix = View::new(&data, [2, 3])?;
/// assert_eq!(matrix.t().to_vec()?, [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
/// assert_eq!(matrix.slice(1, 1..)?.to_vec()?, [1.0, 2.0, 4.0, 5.0]);
///
/// let upside_down = View::strided(&data, [2, 3], [-3, 1], 3)?;
/// assert_eq!(upside_down.index(0, 0)?.to_vec()?, [3.0, 4.0, 5.0]);
/// # Ok::<(), gemmux::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct View<'a, T: Element> {
    pub(crate) array: Array<'a>,
    borrow: PhantomData<&'a [T]>,
}

/// A borrowed array with any strides that reach no element twice, to write a product to.
pub struct ViewMut<'a, T: Element> {
    pub(crate) array: Array<'a>,
    borrow: PhantomData<&'a mut [T]>,
}

#[inline]
pub(super) fn host_array<'a, T: Element>(origin: *const T, layout: Layout) -> Array<'a> {
    Array::on_host(origin.cast_mut().cast(), T::DTYPE, layout)
}

/// The row-major layout that `len` elements have under `shape`.
#[inline]
pub(super) fn filled_layout(len: usize, shape: &[usize]) -> Result<Layout> {
    let layout = Layout::contiguous(shape)?;
    if layout.len() != len {
        bail!(Shape, "shape {shape:?} has {} elements, but the data has {len}", layout.len());
    }
    Ok(layout)
}

/// Any layout within `whole`, which is contiguous.
pub(super) fn restrided<'a>(
    whole: Array<'a>,
    shape: &[usize],
    strides: &[isize],
    offset: usize,
) -> Result<Array<'a>> {
    let layout = Layout::strided(shape, strides)?;
    layout.check_within(offset, whole.layout.len())?;
    Ok(whole.with_layout((layout, offset as isize)))
}

impl<'a, T: Element> View<'a, T> {
    /// Views `data` as a row-major array, which must use all of it.
    #[inline]
    pub fn new(data: &'a [T], shape: impl AsRef<[usize]>) -> Result<Self> {
        Ok(Self::wrap(host_array(data.as_ptr(), filled_layout(data.len(), shape.as_ref())?)))
    }

    /// Views `data` with element `[i, j, ...]` at `offset + i * strides[0] + j * strides[1] + ...`.
    pub fn strided(
        data: &'a [T],
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
        offset: usize,
    ) -> Result<Self> {
        let whole = Self::new(data, [data.len()])?.array;
        restrided(whole, shape.as_ref(), strides.as_ref(), offset).map(Self::wrap)
    }

    /// Views host memory with element `[i, j, ...]` at `origin + i * strides[0] + ...`.
    ///
    /// # Safety
    /// Every element that the shape and strides reach must be initialised, aligned and in one
    /// allocation, and must not be written for `'a`. The gaps between them are never touched.
    pub unsafe fn from_raw_parts(
        origin: *const T,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
    ) -> Result<Self> {
        Ok(Self::wrap(host_array(origin, Layout::strided(shape.as_ref(), strides.as_ref())?)))
    }

    /// Repeats the elements to fill `shape` by NumPy's rule, with strides of 0.
    pub fn broadcast(self, shape: impl AsRef<[usize]>) -> Result<Self> {
        Ok(Self::wrap(self.array.with_layout((self.array.layout.broadcast(shape.as_ref())?, 0))))
    }

    /// The complex conjugate, which products apply as they read. A real view stays as it is.
    #[inline]
    #[must_use]
    pub fn conj(self) -> Self {
        Self::wrap(self.array.conjugated())
    }

    /// Whether the two may share memory, for callers that make an output from a raw pointer.
    ///
    /// `false` is certain. Separate blocks of one matrix give it, though their rows interleave.
    #[inline]
    pub fn may_overlap<U: Element>(&self, other: &View<'_, U>) -> bool {
        self.array.may_overlap(&other.array)
    }

    /// Copies the elements in row-major order, after waiting for their device.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.to_host()?.into_vec()
    }

    /// Copies the elements to a tensor in host memory, after waiting for their device.
    pub fn to_host(&self) -> Result<Tensor<T>> {
        Tensor::copy_of(*self, None)
    }
}

impl<'a, T: Element> ViewMut<'a, T> {
    /// Views `data` as a row-major array, which must use all of it.
    #[inline]
    pub fn new(data: &'a mut [T], shape: impl AsRef<[usize]>) -> Result<Self> {
        let layout = filled_layout(data.len(), shape.as_ref())?;
        Ok(Self::wrap(host_array(data.as_mut_ptr(), layout)))
    }

    /// Views `data` with element `[i, j, ...]` at `offset + i * strides[0] + j * strides[1] + ...`.
    pub fn strided(
        data: &'a mut [T],
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
        offset: usize,
    ) -> Result<Self> {
        let len = data.len();
        let whole = Self::new(data, [len])?.array;
        Self::distinct(restrided(whole, shape.as_ref(), strides.as_ref(), offset)?)
    }

    /// Views host memory with element `[i, j, ...]` at `origin + i * strides[0] + ...`.
    ///
    /// # Safety
    /// Every element that the shape and strides reach must be initialised, aligned and in one
    /// allocation, and nothing else may access it for `'a`. The gaps are never touched.
    pub unsafe fn from_raw_parts(
        origin: *mut T,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
    ) -> Result<Self> {
        Self::distinct(host_array(origin, Layout::strided(shape.as_ref(), strides.as_ref())?))
    }

    pub(super) fn distinct(array: Array<'a>) -> Result<Self> {
        array.layout.check_distinct()?;
        Ok(Self::wrap(array))
    }

    /// Borrows the same elements to read.
    #[inline]
    pub fn view(&self) -> View<'_, T> {
        View::wrap(self.array)
    }

    /// Borrows the same elements to write, so that `self` outlives a call that takes a view.
    #[inline]
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut::wrap(self.array)
    }
}

/// Defines the methods that typed and untyped views share. None of them needs the element type.
macro_rules! layout_methods {
    ($view:ident $(<$element:ident>)?) => {
        impl<'a $(, $element: Element)?> $view<'a $(, $element)?> {
            #[inline]
            pub(super) fn wrap(array: Array<'a>) -> Self {
                Self { array, borrow: PhantomData }
            }

            /// The type of the elements.
            #[inline]
            pub fn dtype(&self) -> DType {
                self.array.dtype
            }

            /// The length of each axis.
            #[inline]
            pub fn shape(&self) -> &[usize] {
                self.array.layout.shape()
            }

            /// The step along each axis, in elements.
            #[inline]
            pub fn strides(&self) -> &[isize] {
                self.array.layout.strides()
            }

            /// The device that the elements were put on, or `None` for plain host memory.
            pub fn device(&self) -> Option<Device> {
                self.array.home.map(Device::of)
            }

            /// Transposes each matrix: swaps the last two axes. A vector stays as it is.
            #[inline]
            #[must_use]
            pub fn t(self) -> Self {
                Self::wrap(Array { layout: self.array.layout.transposed(), ..self.array })
            }

            /// Reorders the axes: axis `i` of the result is axis `order[i]` of `self`.
            pub fn permute(self, order: impl AsRef<[usize]>) -> Result<Self> {
                let layout = self.array.layout.permuted(order.as_ref())?;
                Ok(Self::wrap(Array { layout, ..self.array }))
            }

            /// Gives the elements, in row-major order, another shape. It fails where that would
            /// need a copy.
            pub fn reshape(self, shape: impl AsRef<[usize]>) -> Result<Self> {
                let layout = self.array.layout.reshaped(shape.as_ref())?;
                Ok(Self::wrap(Array { layout, ..self.array }))
            }

            /// Keeps a range of one axis.
            pub fn slice(self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
                Ok(Self::wrap(self.array.with_layout(self.array.layout.sliced(axis, range)?)))
            }

            /// Keeps one index of an axis, and drops that axis.
            pub fn index(self, axis: usize, index: usize) -> Result<Self> {
                Ok(Self::wrap(self.array.with_layout(self.array.layout.indexed(axis, index)?)))
            }
        }

        impl$(<$element: Element>)? fmt::Debug for $view<'_ $(, $element)?> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let Array { dtype, layout, .. } = &self.array;
                write!(f, "{}<{dtype}> of {layout:?}", stringify!($view))?;
                self.array.home.map_or(Ok(()), |home| write!(f, " on {}", home.info().name))
            }
        }
    };
}

layout_methods!(View<T>);
layout_methods!(ViewMut<T>);
pub(super) use layout_methods;
