//! The part of a batch that one launch covers.

use crate::problem::{Batch, BatchAxis, Offsets};
use crate::sort::sort_few;

/// A batch as two axes that a kernel walks, and a host loop over any others.
///
/// Two axes serve every contiguous batch, and also heads that are interleaved within each sequence.
#[derive(Clone, Debug)]
pub(crate) struct GridBatch {
    /// Product `i` of a launch is at `i % inner.len` along `inner`, and `i / inner.len` along `outer`.
    pub inner: BatchAxis,
    pub outer: BatchAxis,
    others: Batch,
}

impl GridBatch {
    pub fn new(batch: &Batch) -> Self {
        let mut axes = batch.axes().to_vec();
        sort_few(&mut axes, |one, other| one.len > other.len);
        let mut longest_first = axes.into_iter();
        let mut next = || longest_first.next().unwrap_or(BatchAxis::SINGLE);
        Self { inner: next(), outer: next(), others: Batch::new(longest_first) }
    }

    /// Where each launch starts.
    pub fn launches(&self) -> impl ExactSizeIterator<Item = Offsets> {
        (0..self.others.len()).map(|index| self.others.offsets(index))
    }
}
