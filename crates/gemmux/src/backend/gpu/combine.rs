//! The run-time arguments of a GPU's combination kernel, so that one kernel serves each pair of types.

use num_complex::Complex64;

use crate::format::{Band, Combination, Factor};

/// The shader layer's kernels/params.h mirrors this struct.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct CombineArguments {
    /// The bits of alpha's and beta's imaginary parts in the accumulator type, the low word first.
    pub imaginary: [[u32; 2]; 2],
    /// The first and the last diagonal that is written, if there is a band.
    pub band: [i32; 2],
    /// A bit for each [`Step`] that is taken.
    pub steps: u32,
    /// A CUDA block's threads lie in rows of 2 to this power.
    pub width_log: u32,
}

/// An optional step of a combination. The shader layer's kernels/combine.h has the same order.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    ReadsSource,
    ReadsTarget,
    ReadsTwin,
    WritesTwin,
    NegatesSourceTwin,
    NegatesTargetTwin,
    Conjugates,
    HasComplexAlpha,
    HasComplexBeta,
    HasBand,
}

impl CombineArguments {
    /// A matrix with a band is a part of a square, so its sides are far below 2^31.
    pub fn new(job: &Combination) -> Self {
        let Combination { types: [_, target], twins, band, alpha, beta, .. } = *job;
        let is_negative =
            twins.map(|twin| twin.is_some_and(|(_, factor)| factor == Factor::MinusI));
        let steps = [
            (Step::ReadsSource, alpha != Complex64::ZERO),
            (Step::ReadsTarget, beta != Complex64::ZERO),
            (Step::ReadsTwin, alpha != Complex64::ZERO && twins[0].is_some()),
            (Step::WritesTwin, twins[1].is_some()),
            (Step::NegatesSourceTwin, is_negative[0]),
            (Step::NegatesTargetTwin, is_negative[1]),
            (Step::Conjugates, job.conjugates),
            (Step::HasComplexAlpha, alpha.im != 0.0),
            (Step::HasComplexBeta, beta.im != 0.0),
            (Step::HasBand, band.first > Band::ALL.first / 2 || band.last < Band::ALL.last / 2),
        ];
        let words = |part: f64| match target.part().size() {
            8 => [part.to_bits() as u32, (part.to_bits() >> 32) as u32],
            _ => [(part as f32).to_bits(), 0],
        };
        Self {
            imaginary: [alpha.im, beta.im].map(words),
            band: [band.first, band.last]
                .map(|it| it.clamp(i32::MIN as isize, i32::MAX as isize) as i32),
            steps: steps.iter().map(|&(step, is_taken)| u32::from(is_taken) << step as u32).sum(),
            width_log: 0,
        }
    }
}
