//! What `gemmux.Checkpoint` wraps.

use std::path::PathBuf;

use gemmux_checkpoint::{Checkpoint, Error, Weights};
use pyo3::exceptions::{PyKeyError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use super::held::{Held, Storage};
use crate::raise;

#[pyclass(frozen)]
pub struct Reader(Checkpoint);

#[pymethods]
impl Reader {
    #[new]
    fn open(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        py.detach(|| Checkpoint::open(path)).map(Self).map_err(raise_for_file)
    }

    /// The name, the format and the bytes of each tensor.
    fn tensors(&self) -> Vec<(&str, &str, u64)> {
        self.0.tensors().iter().map(|it| (it.name.as_str(), it.format.as_str(), it.bytes)).collect()
    }

    /// The metadata as JSON.
    fn metadata(&self, py: Python<'_>) -> PyResult<String> {
        let text = py.detach(|| serde_json::to_string(self.0.metadata()));
        text.map_err(|cause| PyValueError::new_err(cause.to_string()))
    }

    fn read(&self, py: Python<'_>, name: &str) -> PyResult<Held> {
        py.detach(|| {
            let storage = match self.0.get(name).map_err(raise_for_file)? {
                Weights::Dense(tensor) if !tensor.dtype().is_real_float() => {
                    let message =
                        format!("{name:?} holds {}, and weights are floats", tensor.dtype());
                    return Err(PyTypeError::new_err(message));
                }
                Weights::Dense(tensor) => Storage::Plain(tensor),
                Weights::Quantised(weights) => Storage::Quantised(weights),
            };
            Held::new(storage).map_err(raise)
        })
    }
}

fn raise_for_file(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        // The kind picks the subclass of `OSError`.
        Error::Io { cause, .. } => std::io::Error::new(cause.kind(), message).into(),
        Error::Unsupported { .. } => PyTypeError::new_err(message),
        Error::NoSuchTensor { .. } => PyKeyError::new_err(message),
        Error::Gemmux(error) => raise(error),
        _ => PyValueError::new_err(message),
    }
}
