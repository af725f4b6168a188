//! The thin layer under the back end. Core ML implements it, and in tests an interpreter.

use std::fmt;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::error::{Result, bail};

pub(super) trait Runtime: Send + Sync + 'static {
    type Model: Send;

    /// Compiles the contents of an `.mlmodel` file.
    fn load(&self, specification: &[u8], units: Units) -> Result<Self::Model>;

    /// Where that model would run. Asking compiles it again.
    fn placement(&self, specification: &[u8], units: Units) -> Placement;

    /// Runs the model on A and B, and lends its result to `finish`.
    fn predict(
        &self,
        model: &mut Self::Model,
        inputs: [Input<'_>; 2],
        finish: &dyn Fn(Sums<'_>) -> Result<()>,
    ) -> Result<()>;
}

/// The processors that Core ML may choose from. Nothing can force it to use a given one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Units {
    NeuralEngineOrCpu,
    Any,
}

impl fmt::Display for Units {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NeuralEngineOrCpu => "neural_engine_or_cpu",
            Self::Any => "any_processor",
        })
    }
}

/// The processor that Core ML chose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Placement {
    Cpu,
    Gpu,
    NeuralEngine,
    /// Core ML tells only from macOS 14.4 on.
    Unknown,
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "Core ML placed it on the CPU",
            Self::Gpu => "Core ML placed it on the GPU",
            Self::NeuralEngine => "Core ML placed it on the Neural Engine",
            Self::Unknown => "Core ML doesn't say where it placed it",
        })
    }
}

/// A row-major array.
pub(super) struct Input<'a> {
    pub values: &'a [f16],
    pub shape: [usize; 3],
}

/// A model's result. The Neural Engine pads its rows.
#[derive(Clone, Copy)]
pub(super) struct Sums<'a> {
    pub values: &'a [f16],
    pub shape: [usize; 3],
    pub strides: [usize; 3],
}

impl Sums<'_> {
    pub const ZEROS: Self = Self { values: &[f16::ZERO], shape: [1; 3], strides: [0; 3] };

    fn index(self, position: [usize; 3]) -> usize {
        position.iter().zip(self.strides).map(|(steps, stride)| steps * stride).sum()
    }

    pub fn check(self, expected: [usize; 3]) -> Result<()> {
        let Self { shape, strides, values } = self;
        if shape != expected || self.index(shape.map(|len| len - 1)) >= values.len() {
            bail!(
                DeviceFailure,
                "Core ML returned {} values of shape {shape:?} and strides {strides:?}, \
                 not shape {expected:?}",
                values.len()
            );
        }
        Ok(())
    }

    /// Widens the run of a row that starts at `position`.
    pub fn widen(self, position: [usize; 3], target: &mut [f32]) {
        let values = &self.values[self.index(position)..];
        match self.strides[2] {
            1 => values[..target.len()].convert_to_f32_slice(target),
            stride => (0..).zip(target).for_each(|(col, sum)| *sum = values[col * stride].to_f32()),
        }
    }
}
