//! The families of kernels that a GPU has for each input type, and their names.
//!
//! A `wgmma` row gives the tile's m and n, and the cluster. A [`tile`] row gives the tile's m and n,
//! its k, the warps along m and n, the stages, and the blocks that share a multiprocessor.

use std::fmt;

use crate::backend::cuda::emulation;
use crate::backend::cuda::gpu::Gpu;
use crate::backend::cuda::kernels::pipelined::{self, Unit, tile};
use crate::backend::cuda::kernels::wgmma::{self, Method, cooperative, pingpong, sliced, tall};
use crate::backend::cuda::kernels::{direct, quantised};
use crate::backend::cuda::plan::Family;
use crate::backend::cuda::ptx::Target;
use crate::format::Float;
use crate::problem::{Precision, Problem};

const WGMMA: &[wgmma::Shape] = &[
    cooperative(128, 256, [2, 1]),
    cooperative(128, 256, [1, 1]),
    cooperative(128, 224, [2, 1]),
    cooperative(128, 192, [1, 2]),
    cooperative(128, 144, [1, 1]),
    cooperative(128, 112, [2, 1]),
    cooperative(128, 96, [1, 2]),
    cooperative(128, 80, [1, 2]),
    cooperative(128, 80, [1, 1]),
    cooperative(128, 64, [1, 1]),
    cooperative(128, 32, [1, 1]),
    cooperative(128, 16, [1, 1]),
    tall(160, [1, 2]),
    tall(144, [1, 2]),
    cooperative(64, 160, [1, 2]),
    cooperative(64, 128, [2, 1]),
    cooperative(64, 128, [1, 1]),
    cooperative(64, 96, [1, 2]),
    cooperative(64, 80, [2, 1]),
    cooperative(64, 64, [1, 2]),
    cooperative(64, 64, [1, 1]),
    cooperative(64, 48, [2, 1]),
    cooperative(64, 32, [1, 1]),
    cooperative(64, 16, [1, 1]),
    pingpong(128, 192, [2, 1]),
    pingpong(128, 176, [2, 1]),
    pingpong(128, 160, [2, 1]),
    pingpong(128, 144, [2, 1]),
    pingpong(128, 128, [2, 1]),
    pingpong(128, 128, [1, 1]),
    pingpong(64, 192, [1, 1]),
    pingpong(64, 128, [1, 1]),
    sliced(128, 80),
    sliced(128, 16),
    sliced(64, 192),
    sliced(64, 80),
    sliced(64, 64),
    sliced(64, 48),
    sliced(64, 32),
    sliced(64, 16),
];

const GROUPED_WGMMA: &[wgmma::Shape] = &[
    cooperative(128, 256, [2, 1]),
    cooperative(128, 256, [1, 1]),
    cooperative(128, 224, [2, 1]),
    cooperative(64, 128, [1, 1]),
    cooperative(64, 64, [1, 1]),
    cooperative(64, 32, [1, 1]),
    pingpong(128, 192, [2, 1]),
    pingpong(128, 192, [1, 1]),
    pingpong(128, 128, [1, 1]),
];

const WGMMA_TF32: &[wgmma::Shape] = &[
    cooperative(128, 256, [2, 1]),
    pingpong(128, 192, [2, 1]),
    cooperative(128, 160, [2, 1]),
    cooperative(128, 80, [1, 2]),
    cooperative(64, 128, [1, 2]),
    cooperative(64, 32, [1, 1]),
];

/// For f64 and for widened f32 alike.
const F64_MMA: &[wgmma::Shape] =
    &[cooperative(128, 128, [1, 1]), cooperative(128, 80, [1, 1]), cooperative(128, 64, [1, 1])];

/// Each `mma.sync` kernel fits the 99 KiB of shared memory that a GeForce card gives a block.
const MMA_16_BIT: &[pipelined::Shape] = &[
    tile([128, 256], 32, [2, 4], 4, 1),
    tile([128, 128], 64, [2, 2], 3, 2),
    tile([64, 128], 64, [2, 2], 3, 3),
    tile([64, 64], 64, [2, 2], 3, 4),
    tile([16, 64], 64, [1, 4], 4, 4),
];

/// These have two stages where an odd stride keeps them from using `cp.async`.
const MMA_RAGGED: &[pipelined::Shape] = &[
    tile([64, 64], 32, [2, 2], 4, 3),
    tile([64, 64], 64, [4, 2], 4, 1),
    tile([32, 32], 64, [2, 2], 4, 4),
    tile([16, 64], 64, [1, 4], 4, 3),
    tile([128, 64], 32, [4, 2], 4, 2),
    tile([64, 128], 32, [2, 4], 4, 2),
];

/// These have two stages, within Turing's 64 KiB.
const MMA_TURING: &[pipelined::Shape] = &[
    tile([128, 256], 32, [2, 4], 2, 1),
    tile([128, 128], 32, [2, 4], 2, 1),
    tile([64, 64], 32, [2, 2], 2, 3),
    tile([16, 64], 64, [1, 4], 2, 3),
];

const MMA_TF32: &[pipelined::Shape] =
    &[tile([128, 128], 32, [2, 4], 3, 1), tile([64, 64], 32, [2, 2], 3, 3)];

/// The first needs the shared memory of an H100.
const MMA_F64: &[pipelined::Shape] = &[
    tile([128, 128], 32, [2, 4], 3, 1),
    tile([64, 128], 16, [2, 2], 4, 2),
    tile([64, 64], 16, [2, 2], 4, 3),
    tile([64, 64], 32, [2, 2], 3, 2),
    tile([32, 64], 16, [1, 4], 4, 4),
    tile([32, 32], 32, [2, 2], 4, 3),
    tile([16, 16], 16, [1, 1], 2, 16),
];

const MMA_WIDE: &[pipelined::Shape] = &[
    tile([64, 64], 16, [2, 2], 4, 3),
    tile([32, 128], 32, [1, 4], 3, 3),
    tile([16, 64], 32, [1, 4], 4, 4),
];

const FMA_F32: &[pipelined::Shape] = &[
    tile([128, 256], 8, [2, 4], 4, 1),
    tile([128, 128], 16, [4, 2], 3, 2),
    tile([64, 128], 16, [2, 2], 3, 3),
    tile([128, 64], 16, [4, 1], 3, 3),
    tile([64, 64], 8, [2, 1], 4, 6),
    tile([64, 64], 16, [2, 2], 3, 4),
    tile([32, 128], 16, [1, 2], 3, 4),
    tile([16, 128], 16, [1, 4], 4, 5),
    tile([32, 32], 16, [2, 1], 3, 8),
];

const FMA_REPACKED: &[pipelined::Shape] = &[FMA_F32[0], FMA_F32[3]];

/// These types have tensor cores on most GPUs, so they need few FMA kernels.
const FMA_F64: &[pipelined::Shape] = &[tile([64, 64], 8, [2, 2], 4, 3)];
const FMA_16_BIT: &[pipelined::Shape] = &[FMA_F64[0], tile([128, 128], 8, [4, 2], 2, 1)];

/// The rows, tiles, warps, units, steps ahead and blocks for each multiprocessor of the kernels whose
/// warps share out k. See [`quantised::Shape`].
const QUANTISED_MMA: &[[u32; 6]] = &[
    [8, 1, 8, 4, 1, 3],
    [8, 1, 16, 4, 2, 2],
    [8, 2, 4, 4, 2, 4],
    [8, 2, 8, 4, 0, 2],
    [16, 1, 8, 4, 2, 3],
    [16, 2, 4, 4, 2, 4],
    [16, 2, 8, 4, 0, 2],
    [16, 2, 16, 4, 0, 1],
    [16, 2, 16, 4, 1, 1],
    [16, 4, 4, 2, 2, 3],
    [32, 2, 12, 2, 4, 1],
    [32, 4, 4, 1, 4, 2],
    [64, 2, 8, 1, 4, 1],
    [64, 4, 4, 1, 4, 2],
];

const QUANTISED_FMA: &[[u32; 6]] = &[
    [1, 1, 8, 4, 1, 3],
    [1, 1, 16, 4, 2, 2],
    [2, 2, 8, 2, 2, 2],
    [4, 2, 8, 1, 4, 2],
    [8, 2, 8, 1, 4, 1],
];

/// The same for `wgmma`, with the blocks of a cluster in the place of the units. Clusters of more than
/// two blocks were measured to spread unevenly over the multiprocessors.
const QUANTISED_WGMMA: &[[u32; 6]] = &[
    [16, 4, 4, 1, 0, 4],
    [16, 4, 4, 2, 0, 2],
    [32, 4, 4, 2, 0, 2],
    [32, 8, 8, 1, 0, 2],
    [32, 8, 8, 2, 0, 2],
    [64, 4, 4, 1, 0, 2],
    [64, 4, 4, 2, 0, 2],
    [64, 8, 8, 1, 0, 2],
    [64, 8, 8, 2, 0, 2],
    [64, 16, 8, 1, 0, 1],
    [128, 8, 8, 1, 0, 1],
    [128, 8, 8, 2, 0, 1],
    [128, 16, 8, 1, 0, 1],
    [256, 8, 8, 1, 0, 1],
    [256, 8, 8, 2, 0, 1],
];

/// Groups need fewer tiles, because the larger ones multiply only the rows that they have. A gate
/// needs two tiles of weights for each warp.
const GROUPED_QUANTISED_WGMMA: &[[u32; 6]] = &[
    [16, 8, 4, 1, 0, 3],
    [64, 16, 8, 1, 0, 1],
    [128, 8, 8, 1, 0, 1],
    [128, 16, 8, 1, 0, 1],
    [256, 8, 8, 1, 0, 1],
];

/// The tiles of [invariant](super::invariance) products. That of `wgmma` stands for all of its kind.
pub(super) const INVARIANT_WGMMA: [u32; 6] = QUANTISED_WGMMA[5];
pub(super) const INVARIANT_MMA: [u32; 6] = QUANTISED_MMA[6];
pub(super) const INVARIANT_FMA: [u32; 6] = QUANTISED_FMA[3];

pub(super) fn quantised_shape(
    method: quantised::Method,
    [rows, tiles, warps, either, steps_ahead, blocks_per_sm]: [u32; 6],
) -> quantised::Shape {
    let (units, cluster) =
        if method == quantised::Method::Wgmma { (4, either) } else { (either, 1) };
    quantised::Shape { method, rows, tiles, warps, cluster, units, steps_ahead, blocks_per_sm }
}

/// The families for grouped and gated products.
pub(super) fn grouped_families(gpu: &Gpu, problem: &Problem, is_gated: bool) -> Vec<Family> {
    let Problem { input, precision, .. } = *problem;
    let matrices = 1 + u32::from(is_gated);
    let list = if problem.is_quantised() { quantised_families } else { families };
    let mut all = list(gpu, input, precision);
    let is_wgmma = |it: &Family| match it {
        Family::Quantised(shape) => shape.method == quantised::Method::Wgmma,
        other => matches!(other, Family::Wgmma(Method::Plain(Float::F16 | Float::Bf16), _)),
    };
    if all.iter().any(is_wgmma) {
        all.retain(|it| !is_wgmma(it));
        let of_weights = |&row| Family::Quantised(quantised_shape(quantised::Method::Wgmma, row));
        match problem.is_quantised() {
            true => all.extend(GROUPED_QUANTISED_WGMMA.iter().map(of_weights)),
            false => {
                all.extend(GROUPED_WGMMA.iter().map(|&it| Family::Wgmma(Method::Plain(input), it)))
            }
        }
    }
    let has_mma = all
        .iter()
        .any(|it| matches!(it, Family::Quantised(it) if it.method == quantised::Method::Mma));
    all.retain(|family| match *family {
        Family::Direct(_) | Family::Pipelined(Unit::EmulatedMma | Unit::RepackedFma, _) => false,
        Family::Wgmma(..) => is_wgmma(family),
        // Beside tensor cores, one tile of FMAs serves the few rows that suit it.
        Family::Quantised(shape) if shape.method == quantised::Method::Fma && has_mma => {
            shape.rows == 4
        }
        Family::Pipelined(_, shape) => {
            let words = shape.tile[0] * shape.tile[1] * input.accumulator().size() as u32 / 4;
            words / shape.threads()
                <= if is_gated { 8 * input.accumulator().size() as u32 } else { 128 }
        }
        Family::Quantised(shape) => {
            let sharers = if is_wgmma(family) { shape.warps } else { 1 };
            let has_registers = is_wgmma(family)
                || (shape.rows * shape.tiles <= 128 && shape.warps * shape.blocks_per_sm <= 24);
            has_registers && (shape.tiles / sharers).is_multiple_of(matrices)
        }
    });
    all
}

/// The families that multiply by quantised weights. Those of `f32` are also for two quantised operands.
pub(super) fn quantised_families(gpu: &Gpu, input: Float, precision: Precision) -> Vec<Family> {
    use quantised::Method::{Fma, Mma, Wgmma};
    if input == Float::F64 {
        return Vec::new();
    }
    let has_tensor_cores = gpu.mma_rate(input).is_some() && precision != Precision::Strict;
    let lists = [
        (Wgmma, QUANTISED_WGMMA, has_tensor_cores && gpu.target() == Target::Sm90a),
        (Mma, QUANTISED_MMA, has_tensor_cores && input != Float::F32),
        (Fma, QUANTISED_FMA, true),
    ];
    let shapes = lists
        .into_iter()
        .filter(|list| list.2)
        .flat_map(|(method, list, _)| list.iter().map(move |&row| quantised_shape(method, row)));
    shapes.map(Family::Quantised).collect()
}

/// The shapes of the direct kernel, where `vector` elements make 16 bytes.
fn direct_shapes(vector: u32) -> [direct::Shape; 12] {
    let shape = |rows, cols, thread_k, team, interleaved| direct::Shape {
        rows,
        cols,
        thread_k,
        team,
        interleaved,
    };
    let dot = |rows, cols, vectors: u32, team| shape(rows, cols, vectors * vector, team, 1);
    let axpy = |rows, thread_k, team, interleaved| shape(rows, vector, thread_k, team, interleaved);
    let tiny = |rows, cols, thread_k| shape(rows, cols, thread_k, 1, 1);
    [
        dot(1, 2, 2, 8),
        dot(1, 2, 4, 32),
        dot(1, 1, 4, 128),
        dot(4, 4, 1, 64),
        dot(8, 4, 1, 32),
        axpy(1, 8, 8, 32),
        axpy(1, 8, 64, 8),
        axpy(1, 8, 128, 4),
        axpy(4, 4, 16, 16),
        tiny(1, 4, 4),
        tiny(4, 4, 4),
        // With one column, a warp's stores coalesce even where C's rows are not aligned.
        tiny(8, 1, 2),
    ]
}

pub(super) fn families(gpu: &Gpu, input: Float, precision: Precision) -> Vec<Family> {
    let mut all = Vec::from(direct_shapes(16 / input.size() as u32).map(Family::Direct));
    let on_hopper = |method, shapes: &'static [_]| {
        let shapes = shapes.iter().filter(|_| gpu.target() == Target::Sm90a);
        shapes.map(move |&shape| Family::Wgmma(method, shape))
    };
    let wgmma = |shapes| on_hopper(Method::Plain(input), shapes);
    let on = |unit, shapes: &'static [_]| shapes.iter().map(move |&it| Family::Pipelined(unit, it));
    match (input, precision) {
        _ if gpu.mma_rate(input).is_none() => {}
        // The f64 tensor cores do IEEE multiply-adds. The others truncate, which `strict` forbids.
        (Float::F64, _) => {
            all.extend(on_hopper(Method::F64Mma(input), F64_MMA).chain(on(Unit::Mma, MMA_F64)))
        }
        (_, Precision::Strict) => {}
        (Float::F32, Precision::Fast) => {
            all.extend(wgmma(WGMMA_TF32).chain(on(Unit::Mma, MMA_TF32)))
        }
        (Float::F32, Precision::Accurate) => {
            all.extend(emulation::families(gpu));
            all.extend(on_hopper(Method::F64Mma(input), F64_MMA));
            all.extend(on(Unit::WideMma, MMA_WIDE).filter(|_| gpu.widens_f32()));
        }
        (Float::F16 | Float::Bf16, _) => {
            all.extend(wgmma(WGMMA).chain(on(Unit::Mma, MMA_16_BIT)));
            all.extend(on(Unit::RaggedMma, MMA_RAGGED));
        }
    }
    if input == Float::F16 && precision != Precision::Strict && gpu.turing_mma_rate().is_some() {
        all.extend(on(Unit::TuringMma, MMA_TURING));
    }
    let fma_shapes = match input {
        Float::F32 => FMA_F32,
        Float::F64 => FMA_F64,
        Float::F16 | Float::Bf16 => FMA_16_BIT,
    };
    all.extend(on(Unit::Fma, fma_shapes));
    all.extend(on(Unit::RepackedFma, FMA_REPACKED).filter(|_| input == Float::F32));
    all
}

/// The kernel's name, as users see it.
impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Wgmma(method, shape) => {
                let kind = match method {
                    Method::Emulated => "wgmma-emulated",
                    Method::Fused => "wgmma-emulated-fused",
                    Method::F64Mma(Float::F32) => "mma-wide-tma",
                    Method::F64Mma(_) => "mma-tma",
                    Method::Plain(Float::F32) => "wgmma-tf32",
                    Method::Plain(Float::F16 | Float::Bf16 | Float::F64) => "wgmma",
                };
                let [rows, cols] = shape.tile();
                let schedule = if shape.is_pingpong { "-pingpong" } else { "" };
                write!(f, "{kind}-{rows}x{cols}{schedule}")?;
                match shape.cluster {
                    [1, 1] if shape.slices > 1 => write!(f, "-sliced"),
                    [1, 1] => Ok(()),
                    [down, across] => write!(f, "-cluster{down}x{across}"),
                }
            }
            Self::Pipelined(unit, pipelined::Shape { tile: [rows, cols], tile_k, .. }) => {
                let kind = match unit {
                    Unit::Fma => "fma",
                    Unit::RepackedFma => "fma-repacked",
                    Unit::Mma => "mma",
                    Unit::RaggedMma => "mma-ragged",
                    Unit::TuringMma => "mma-turing",
                    Unit::EmulatedMma => "mma-emulated",
                    Unit::WideMma => "mma-wide",
                };
                write!(f, "{kind}-{rows}x{cols}x{tile_k}")
            }
            Self::Quantised(shape @ quantised::Shape { rows, warps, steps_ahead, cluster, .. }) => {
                let unit = match shape.method {
                    quantised::Method::Fma => "fma",
                    quantised::Method::Mma => "mma",
                    quantised::Method::Wgmma => "wgmma",
                };
                write!(f, "quantised-{unit}-{rows}x{}", shape.cols())?;
                match (shape.method, cluster) {
                    (quantised::Method::Wgmma, 1) => Ok(()),
                    (quantised::Method::Wgmma, _) => write!(f, "-cluster{cluster}"),
                    _ => write!(f, "-warps{warps}-ahead{steps_ahead}"),
                }
            }
            Self::Direct(direct::Shape { rows, cols, team, interleaved, .. }) => {
                match (team, interleaved) {
                    (1, _) => write!(f, "tiny-{rows}x{cols}"),
                    (_, 1) => write!(f, "dot-{rows}-team{team}"),
                    _ => write!(f, "axpy-{rows}-team{team}"),
                }
            }
        }
    }
}
