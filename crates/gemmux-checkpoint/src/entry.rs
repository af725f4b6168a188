//! One tensor of a checkpoint: what is said of it, and how it is read.

use std::fs::File;
use std::ops::Range;

use gemmux::{AnyTensor, DType, Quantised};

use crate::error::Fault;
use crate::source::Span;

/// What a checkpoint says of a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The name that [`get`](crate::Checkpoint::get) takes.
    pub name: String,
    /// The shape in NumPy's order. It is empty for a layer whose format is unknown.
    pub shape: Vec<usize>,
    /// The name of a [`DType`], of a [`WeightFormat`](gemmux::WeightFormat), or of a format that
    /// gemmux doesn't read.
    pub format: String,
    /// What all its parts take in the files. It is 0 for an unknown type of GGUF.
    pub bytes: u64,
}

/// A tensor that has been read into host memory.
#[derive(Debug)]
pub enum Weights {
    /// Plain elements.
    Dense(AnyTensor),
    /// Quantised weights, which are on the CPU.
    Quantised(Quantised),
}

/// Where the row-major elements of a plain tensor lie, for a caller that maps the file.
#[derive(Debug)]
#[non_exhaustive]
pub struct Place<'a> {
    /// The file that holds them.
    pub file: &'a File,
    /// Their offsets, which need not be aligned.
    pub bytes: Range<u64>,
    /// Their type.
    pub dtype: DType,
}

pub(crate) type Load = Box<dyn Fn() -> Result<Quantised, Fault> + Send + Sync>;

pub(crate) enum Content {
    Dense(DType, Span),
    Quantised(Load),
    /// The reason why gemmux doesn't read it.
    Unsupported(String),
    /// The reason why its parts don't fit each other.
    Malformed(String),
}

pub(crate) type Entry = (TensorInfo, Content);
