//! An array that something else keeps alive.

use std::ops::Range;

use arrayvec::ArrayVec;
use gemmux::DType;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// The library's limit.
pub const MAX_RANK: usize = 8;

#[derive(Clone, PartialEq)]
pub struct Strided {
    pub origin: usize,
    pub dtype: DType,
    pub shape: ArrayVec<usize, MAX_RANK>,
    /// The step along each axis, in elements.
    pub strides: ArrayVec<isize, MAX_RANK>,
    /// Whether its values are the conjugates of those in memory.
    pub is_conjugated: bool,
}

impl Strided {
    /// Each axis is a length and a stride in elements.
    pub fn new(
        origin: usize,
        dtype: DType,
        axes: impl ExactSizeIterator<Item = (usize, isize)>,
    ) -> PyResult<Self> {
        check_rank(axes.len())?;
        let (shape, strides) = axes.unzip();
        Ok(Self { origin, dtype, shape, strides, is_conjugated: false })
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Fails if the elements can't be at `origin`.
    pub fn check_origin(&self, role: &str) -> PyResult<()> {
        if self.origin == 0 && !self.is_empty() {
            return Err(no_data(role));
        }
        if !self.origin.is_multiple_of(self.dtype.part().size()) {
            let message = format!("{role} is not aligned for {}: copy it", self.dtype);
            return Err(PyValueError::new_err(message));
        }
        Ok(())
    }

    /// Whether the bytes from the first element to the last meet those of `other`.
    pub fn may_overlap(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.span(), other.span());
        ours.start < theirs.end && theirs.start < ours.end
    }

    fn span(&self) -> Range<usize> {
        let mut span = self.origin..self.origin + self.dtype.size();
        for (&len, &stride) in self.shape.iter().zip(&self.strides) {
            let bytes = len.saturating_sub(1) * stride.unsigned_abs() * self.dtype.size();
            if stride < 0 {
                span.start -= bytes;
            } else {
                span.end += bytes;
            }
        }
        span
    }
}

pub fn check_rank(rank: usize) -> PyResult<()> {
    if rank > MAX_RANK {
        let message = format!("an array has {rank} axes and the limit is {MAX_RANK}: merge some");
        return Err(PyValueError::new_err(message));
    }
    Ok(())
}

pub fn no_data(role: &str) -> PyErr {
    PyValueError::new_err(format!("{role} has no data for its shape: pass an array that has"))
}
