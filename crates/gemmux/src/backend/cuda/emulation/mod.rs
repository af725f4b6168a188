//! f32 products on f16 tensor cores, with the accuracy of f32. docs/precision.md has the analysis.
//!
//! The idea is Ootomo and Yokota's ("Recovering single precision accuracy from Tensor Cores while
//! surpassing the FP32 theoretical peak performance", 2022): keep the bits that f16 loses in a second
//! f16, and keep the tensor cores' rounding out of the long sum. A product has these steps:
//!
//! 1. [`split`] scales each row of A and column of B by a power of two, so that its largest value is
//!    just under 2^15. It stores each value as `high + low / 2^11` in two f16 *planes*, and writes a
//!    [`record`] of each row. Under split-K, each part of a row has its own scale.
//! 2. The mainloops in [`wgmma`] and [`mma`] sum `high * high`, and apart from it the *cross*
//!    products `low * high` and `high * low`. Tensor cores truncate, so the first sum is *promoted*
//!    at an interval of k: it is added to f32 registers, and starts again from 0.
//! 3. The [`guard`] undoes the scales, and finds the tiles with Inf, NaN or too much underflow.
//! 4. The [`fallback`] computes those tiles again with IEEE arithmetic, in the same kernel.
//!
//! Where a large operand meets few rows, a pass over it would take most of the time. The [`fused`]
//! mainloop then splits it in registers.
//!
//! [`accuracy`] chooses the promotion interval and the least split of k, [`plan`] makes the
//! launches, and [`cost`] prices them.

pub(super) mod accuracy;
mod cost;
mod fallback;
mod fused;
mod guard;
mod mma;
mod plan;
mod record;
pub(super) mod split;
#[cfg(test)]
mod tests;
mod wgmma;

pub(super) use cost::{RISK, split_cycles, wgmma_overheads};
pub(super) use plan::{Choices, accurate_splits, add_launches};

use super::gpu::Gpu;
use super::kernels::Spec;
use super::kernels::pipelined::{self, Unit, tile};
use super::kernels::wgmma::{Method, cooperative, pingpong};
use super::plan::Family;
use super::ptx::Target;
use crate::format::Float;

/// The indices of the planes.
const HIGH: u32 = 0;
const LOW: u32 = 1;

/// The low plane is scaled by this, which keeps it out of f16's subnormal range.
const LOW_SCALE: f64 = 2048.0;

/// Below this k, the emulation's error would be above that of a plain FMA sum.
pub(super) const MIN_K: usize = 64;

/// This limit keeps a count of underflows below [`record::ALWAYS_FALLS_BACK`].
const MAX_K: usize = 1 << 29;

/// The emulating kernels that are worth having on this GPU.
pub(super) fn families(gpu: &Gpu) -> Vec<Family> {
    let mut families = Vec::new();
    if gpu.target() == Target::Sm90a {
        // Three sets of accumulators leave registers for 128 columns at most.
        let shapes = [
            cooperative(128, 128, [2, 1]),
            pingpong(64, 128, [2, 1]),
            cooperative(128, 64, [1, 2]),
        ];
        families.extend(shapes.map(|shape| Family::Wgmma(Method::Emulated, shape)));
        // A fused kernel has a fourth set, and A's planes.
        let shapes = [(80, 2), (80, 1), (64, 2), (64, 1), (48, 1), (32, 1)];
        let fused =
            |(cols, across)| Family::Wgmma(Method::Fused, cooperative(128, cols, [1, across]));
        families.extend(shapes.map(fused));
    }
    // Three f16 products and the split must still be faster than one product with FMAs.
    if gpu.mma_rate(Float::F16) > Some(4.0 * gpu.fma_rate(Float::F32)) {
        let shapes = [tile([128, 128], 32, [2, 4], 3, 1), tile([64, 64], 32, [2, 2], 4, 2)];
        families.extend(shapes.map(|shape| Family::Pipelined(Unit::EmulatedMma, shape)));
    }
    families
}

/// Writes the kernel that multiplies the planes, with its fallback.
pub(super) fn generate(main: &Spec, fallback: &pipelined::Spec) {
    match main {
        Spec::Wgmma(spec) => wgmma::generate(spec, fallback),
        Spec::Pipelined(spec) => mma::generate(spec, fallback),
        _ => unreachable!("only the tiled kernels emulate f32"),
    }
}
