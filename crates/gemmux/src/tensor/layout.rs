//! Shapes and strides, and the checks that make them safe to index with.

use std::fmt;
use std::ops::Range;

use arrayvec::ArrayVec;

use super::zeroed_vec;
use crate::error::{Result, bail, error};

/// The most axes that an array may have. Views are `Copy`, so their axes are stored inline.
pub(crate) const MAX_RANK: usize = 8;

/// The most elements that an array may have or span: counted in bytes, they still fit an `isize`.
const MAX_ELEMENTS: usize = isize::MAX as usize / 16;

/// A shape with signed strides, in elements, around an origin: the element whose indices are all 0.
///
/// Neither the count of its elements nor the distance between any two exceeds [`MAX_ELEMENTS`], so
/// index arithmetic on it can't overflow.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [isize; MAX_RANK],
}

impl Layout {
    /// A row-major layout with no gaps.
    #[inline]
    pub fn contiguous(shape: &[usize]) -> Result<Self> {
        let mut layout = Self::without_strides(shape)?;
        let mut stride = 1;
        for axis in (0..shape.len()).rev() {
            layout.strides[axis] = stride;
            stride *= shape[axis].max(1) as isize;
        }
        Ok(layout)
    }

    pub fn strided(shape: &[usize], strides: &[isize]) -> Result<Self> {
        if shape.len() != strides.len() {
            bail!(Shape, "shape {shape:?} needs one stride for each axis, not {strides:?}");
        }
        let mut layout = Self::without_strides(shape)?;
        layout.strides[..strides.len()].copy_from_slice(strides);
        let reach = layout.axes().fold(0_usize, |reach, (len, stride)| {
            reach.saturating_add(len.saturating_sub(1).saturating_mul(stride.unsigned_abs()))
        });
        if reach > MAX_ELEMENTS {
            bail!(Shape, "{layout:?} spans more memory than can be addressed");
        }
        Ok(layout)
    }

    #[inline]
    fn without_strides(shape: &[usize]) -> Result<Self> {
        let rank = shape.len();
        if rank > MAX_RANK {
            bail!(Shape, "shape {shape:?} has {rank} axes and the limit is {MAX_RANK}: merge some");
        }
        let mut layout = Self { rank, shape: [1; MAX_RANK], strides: [0; MAX_RANK] };
        let mut count = 1_usize;
        for (slot, &len) in layout.shape.iter_mut().zip(shape) {
            *slot = len;
            count = count.saturating_mul(len.max(1));
        }
        if count > MAX_ELEMENTS {
            bail!(Shape, "shape {shape:?} has more elements than can be addressed");
        }
        Ok(layout)
    }

    /// Builds a layout whose axes come from a checked one, so that the limits still hold.
    pub(super) fn from_axes(axes: impl IntoIterator<Item = (usize, isize)>) -> Self {
        let mut layout = Self { rank: 0, shape: [1; MAX_RANK], strides: [0; MAX_RANK] };
        for (len, stride) in axes {
            layout.shape[layout.rank] = len;
            layout.strides[layout.rank] = stride;
            layout.rank += 1;
        }
        layout
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    #[inline]
    pub fn strides(&self) -> &[isize] {
        &self.strides[..self.rank]
    }

    /// The length and stride of each axis, outermost first.
    #[inline]
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + ExactSizeIterator {
        self.shape().iter().copied().zip(self.strides().iter().copied())
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    /// Swaps the last two axes, if there are two.
    #[inline]
    pub fn transposed(mut self) -> Self {
        if self.rank >= 2 {
            self.shape.swap(self.rank - 2, self.rank - 1);
            self.strides.swap(self.rank - 2, self.rank - 1);
        }
        self
    }

    /// The smallest range of offsets from the origin that holds every element.
    pub fn span(&self) -> Range<isize> {
        if self.is_empty() {
            return 0..0;
        }
        self.axes().fold(0..1, |span, (len, stride)| {
            let reach = (len as isize - 1) * stride;
            span.start + reach.min(0)..span.end + reach.max(0)
        })
    }

    /// Checks that every element lies in a buffer of `available` elements, given the origin's index.
    pub fn check_within(&self, origin: usize, available: usize) -> Result<()> {
        let span = self.span();
        let (first, end) = (origin as i128 + span.start as i128, origin as i128 + span.end as i128);
        if !self.is_empty() && (first < 0 || end > available as i128) {
            bail!(
                Shape,
                "{self:?} at offset {origin} reaches elements {first} to {}, \
                 but the data has {available}",
                end - 1
            );
        }
        Ok(())
    }

    /// Checks that no two indices lead to one element, which an output needs.
    pub fn check_distinct(&self) -> Result<()> {
        if self.is_empty() || self.axes_nest() || !self.revisits_an_element()? {
            return Ok(());
        }
        Err(error!(Shape, "{self:?} reaches an element twice, so it can't be written to"))
    }

    /// Whether each axis steps over all the finer ones, as in any slice of an ordinary array.
    fn axes_nest(&self) -> bool {
        let mut reach = 0;
        self.axes_finest_first().into_iter().all(|axis| {
            let stride = self.strides[axis].unsigned_abs();
            let nests = stride > reach;
            reach += (self.shape[axis] - 1) * stride;
            nests
        })
    }

    /// The exact test, for axes that interleave.
    fn revisits_an_element(&self) -> Result<bool> {
        let span = self.span();
        if self.len() > span.len() {
            return Ok(true);
        }
        let mut seen = zeroed_vec::<u8>(span.len().div_ceil(8))?;
        Ok(self.offsets().any(|offset| {
            let index = (offset - span.start) as usize;
            let (byte, bit) = (&mut seen[index / 8], 1 << (index % 8));
            let revisited = *byte & bit != 0;
            *byte |= bit;
            revisited
        }))
    }

    /// The axes that are longer than 1, by the size of their stride.
    pub(super) fn axes_finest_first(&self) -> ArrayVec<usize, MAX_RANK> {
        let mut axes: ArrayVec<_, _> = (0..self.rank).filter(|&i| self.shape[i] > 1).collect();
        axes.sort_unstable_by_key(|&axis| self.strides[axis].unsigned_abs());
        axes
    }

    /// The offset of every element from the origin, in row-major order.
    pub fn offsets(&self) -> impl Iterator<Item = isize> + use<> {
        let layout = *self;
        (0..self.len()).map(move |mut index| {
            layout.axes().rev().fold(0, |offset, (len, stride)| {
                let position = index % len;
                index /= len;
                offset + position as isize * stride
            })
        })
    }
}

/// Layouts are equal when they reach the same elements in the same order, so the stride of an
/// axis of length 1 doesn't count.
impl PartialEq for Layout {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        // Plans compare on every run, and mostly vectors and matrices with the very same strides.
        let matrix = |layout: &Self| {
            (
                layout.rank,
                [layout.shape[0], layout.shape[1]],
                [layout.strides[0], layout.strides[1]],
            )
        };
        (self.rank <= 2 && matrix(self) == matrix(other)) || self.has_the_axes_of(other)
    }
}

impl Layout {
    #[inline(never)]
    fn has_the_axes_of(&self, other: &Self) -> bool {
        self.rank == other.rank
            && self
                .axes()
                .zip(other.axes())
                .all(|(ours, theirs)| ours.0 == theirs.0 && (ours.1 == theirs.1 || ours.0 <= 1))
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shape {:?} with strides {:?}", self.shape(), self.strides())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_that_overflow_are_refused() {
        assert!(Layout::contiguous(&[1 << 40, 1 << 40]).is_err());
        assert!(Layout::contiguous(&[0, usize::MAX, 2]).is_err());
        assert!(Layout::strided(&[3, 3], &[isize::MAX, isize::MIN]).is_err());
        assert!(Layout::strided(&[1, 3], &[isize::MIN, 1]).is_ok());
        assert!(Layout::contiguous(&[1; MAX_RANK + 1]).is_err());
    }

    #[test]
    fn bounds_count_negative_strides() {
        let reversed = Layout::strided(&[2, 2], &[-2, -1]).unwrap();
        assert_eq!(reversed.span(), -3..1);
        assert!(reversed.check_within(3, 4).is_ok());
        assert!(reversed.check_within(2, 4).is_err());
        assert!(reversed.check_within(4, 4).is_err());
    }

    #[test]
    fn only_layouts_that_revisit_an_element_are_refused_as_outputs() {
        let distinct = |shape: &[usize], strides: &[isize]| {
            Layout::strided(shape, strides).unwrap().check_distinct().is_ok()
        };
        assert!(distinct(&[2, 3], &[-1, 2]));
        assert!(distinct(&[2, 3], &[3, 2]));
        assert!(distinct(&[1, 3], &[0, 1]));
        assert!(!distinct(&[2, 3], &[0, 1]));
        assert!(!distinct(&[2, 3], &[4, 2]));
    }
}
