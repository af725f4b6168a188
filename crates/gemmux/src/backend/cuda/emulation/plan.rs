//! The launches of an emulated product. One or two launches split both operands into f16 planes,
//! and the last multiplies the planes.

use super::accuracy::{PROMOTION_INTERVALS, best_runs, error_budget, expected_error};
use super::split::{self, Pass};
use super::{MAX_K, MIN_K};
use crate::backend::cuda::gpu::Gpu;
use crate::backend::cuda::kernels::pipelined::{Unit, tile};
use crate::backend::cuda::kernels::wgmma::Method;
use crate::backend::cuda::kernels::{Major, Slot, Spec};
use crate::backend::cuda::plan::{Array, Builder, Family, Launch, Parts, Product};
use crate::backend::gpu::SplitK;
use crate::format::Float;

/// The workspace holds records as elements of this type, which has their size.
const RECORD: Float = Float::F64;

/// The emulation's specialisations that depend on a product's sizes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Choices {
    pub promotion_interval: Option<u32>,
    /// For A and B: the split kernel's threads along the major axis, and whether it runs twice.
    strips: [Option<(u32, bool)>; 2],
}

/// An operand in the workspace, and the launches that put it there.
struct SplitOperand {
    planes: Array,
    records: Array,
    /// This launch is needed only where a part of k is spread over several blocks.
    measure: Option<Launch>,
    split: Launch,
}

impl SplitOperand {
    /// A's planes as those of B. B keeps its jobs, with no blocks, so that the kernels are those of
    /// any other product.
    fn reused(&self, builder: &mut Builder<'_>) -> Self {
        let strips = &mut builder.choices.emulation.strips;
        strips[1] = strips[0];
        let idle = |job: &Launch| Launch { blocks: 0, arrays: [None; Slot::COUNT], ..job.clone() };
        Self { measure: self.measure.as_ref().map(idle), split: idle(&self.split), ..*self }
    }
}

/// The family's promotion intervals, the fastest first. There are none unless it emulates.
fn intervals(family: Family) -> &'static [u32] {
    match family {
        _ if !family.is_emulated() => &[],
        Family::Wgmma(..) => &PROMOTION_INTERVALS,
        _ => &PROMOTION_INTERVALS[2..],
    }
}

/// How the stages of a part are cut into runs. Only a fused kernel has more than one.
fn runs(family: Family, interval: u32, parts: Parts) -> SplitK {
    let is_fused = matches!(family, Family::Wgmma(Method::Fused, _));
    SplitK::new(
        parts.len / family.tile().1,
        if is_fused { best_runs(parts.len, interval) } else { 1 },
    )
}

/// The accuracy rule for this product, as a test of a promotion interval and a split of k.
fn accuracy_rule(
    family: Family,
    product: &Product,
    gpu: &Gpu,
) -> impl Fn(u32, Parts) -> bool + use<> {
    let (k, budget) =
        (product.k(), error_budget(product.k(), product.whole_c, gpu.multiprocessors));
    move |interval, parts| {
        expected_error(k, interval, parts.count, runs(family, interval, parts).parts) <= budget
    }
}

/// For each of the family's promotion intervals, the fewest parts of k that meet the accuracy rule.
pub(crate) fn accurate_splits(
    family: Family,
    product: &Product,
    gpu: &Gpu,
) -> impl Iterator<Item = usize> {
    intervals(family).iter().filter_map(move |&interval| {
        let (k, tile_k, is_accurate) =
            (product.k(), family.tile().1, accuracy_rule(family, product, gpu));
        // Beyond this, more parts add to the error.
        let useful = (k as f64).cbrt() as usize;
        (1..useful).find(|&parts| is_accurate(interval, Parts::new(k, tile_k, parts)))
    })
}

/// Adds the launches of an emulated product. The result is `None` if no interval is accurate with
/// these parts.
pub(crate) fn add_launches(builder: &mut Builder<'_>, product: &Product) -> Option<()> {
    let Builder { gpu, family, parts, .. } = *builder;
    let chosen = &mut builder.choices.emulation.promotion_interval;
    let is_enough = |&interval: &u32| accuracy_rule(family, product, gpu)(interval, parts);
    let interval = chosen.or_else(|| intervals(family).iter().copied().find(is_enough))?;
    *chosen = Some(interval);
    let a = match family {
        Family::Wgmma(Method::Fused, _) if !product.operands[0].suits_tma(product.major_of(0)) => {
            return None;
        }
        Family::Wgmma(Method::Fused, _) => None,
        _ => Some(split_operand(builder, product, 0)?),
    };
    let b = match a.as_ref().filter(|_| product.triangle.is_some_and(|it| it.shares_operand)) {
        Some(a) => a.reused(builder),
        None => split_operand(builder, product, 1)?,
    };
    let (measure, split, records, planes) = match a {
        Some(a) => (a.measure, Some(a.split), Some(a.records), a.planes),
        None => (None, None, None, product.operands[0]),
    };
    builder.push_together([measure, b.measure])?;
    builder.push_together([split, Some(b.split)])?;

    let planes = Product { operands: [planes, b.planes], ..*product };
    // The fallback recomputes the tile that one warpgroup or one block checks as a whole.
    let (mut launch, [rows, cols]) = match family {
        Family::Wgmma(method, shape) => {
            let guarded = [shape.consumer_rows, shape.cols];
            let tiles = [0, 1].map(|side| product.mn()[side].div_ceil(guarded[side] as usize));
            let flags =
                builder.allocate(Float::F32, tiles, Major::ROW, product.batch, parts.count)?;
            (builder.wgmma_launch(&planes, method, shape)?.with(Slot::Auxiliary, flags), guarded)
        }
        Family::Pipelined(unit, shape) => {
            (builder.pipelined_launch(&planes, unit, shape)?, shape.tile)
        }
        Family::Direct(_) | Family::Quantised(_) => return None,
    };
    // The fallback's width is a power of two, so it covers other tiles in pieces. A narrow fallback takes
    // more terms at once.
    let cols = 1 << cols.trailing_zeros();
    let (unit, k, stages) =
        if gpu.widens_f32() { (Unit::WideMma, 16, 3) } else { (Unit::Fma, 8, 4) };
    let shape = match cols {
        ..64 => tile([rows, cols], 64, [4, 1], stages, 1),
        _ => tile([rows, cols], k, [rows / 32, 2], stages, 1),
    };
    let fallback = builder.pipelined_launch(product, unit, shape)?;
    launch.arrays[Slot::RecordsOfA as usize] = records;
    launch.run_stages = runs(family, interval, parts).steps_per_part as u32;
    builder.push(launch.with(Slot::RecordsOfB, b.records).with_second_job(fallback))
}

fn split_operand(
    builder: &mut Builder<'_>,
    product: &Product,
    side: usize,
) -> Option<SplitOperand> {
    let (source, multiprocessors) = (product.operands[side], builder.gpu.multiprocessors);
    let (batch, rows, k) = (source.own_batch(product.batch), source.matrix.rows, product.k());
    if source.repeats_itself() || !(MIN_K..=MAX_K).contains(&k) {
        return None;
    }
    let (parts, given) = (builder.parts, builder.choices.emulation.strips[side]);
    let access = source.access(split::Spec::VECTOR, split::Spec::VECTOR);
    let all_parts = batch[0] * batch[1] * parts.count;
    // A strip is the rows that one block splits. Strips as narrow as a cache line avoid the
    // separate measuring launch, if they are short or fill the GPU.
    let fills_gpu = 8 * rows.div_ceil(32) * all_parts >= 7 * multiprocessors;
    // A strip that is too long to stay cached is read twice anyway, and wider ones read faster.
    let are_plenty = rows.div_ceil(128) * all_parts >= 2 * multiprocessors;
    let threads_along = match (given, access.major) {
        (Some((threads_along, _)), _) => threads_along,
        (_, Major::Mn) if are_plenty && parts.len > 2048 => 32,
        (_, Major::Mn) if fills_gpu || parts.len <= 512 => 8,
        (_, Major::Mn) => 16,
        (_, Major::K) if parts.len <= 64 => 4,
        (_, Major::K) if parts.len <= 256 => 8,
        (_, Major::K) if parts.len <= 2048 => 32,
        (_, Major::K) => 256,
    };
    let spec = split::Spec { access, threads_along, pass: Pass::Both };
    let strips = rows.div_ceil(spec.rows() as usize);
    // With one launch, each block reads its strip twice, the second time from the cache. With two
    // launches, k can be spread over the whole GPU.
    let (blocks, wanted) = (strips * all_parts, 8 * multiprocessors);
    let k_tiles = parts.len.div_ceil(spec.tile_k() as usize);
    let pieces = match given {
        Some((_, runs_twice)) => 1 + usize::from(runs_twice),
        None if k_tiles <= 4 || fills_gpu || 4 * blocks >= wanted => 1,
        None => SplitK::new(k_tiles, wanted / blocks).parts,
    };
    builder.choices.emulation.strips[side] = Some((threads_along, pieces > 1));

    let planes = builder.allocate(Float::F16, [rows, k], access.major, batch, 2)?.padded();
    let records = builder.allocate(RECORD, [rows, 1], Major::Mn, batch, parts.count)?;
    let partials = builder.allocate(RECORD, [rows, pieces], Major::Mn, batch, parts.count)?;
    let launch = |pass| {
        let spec = Spec::Split(split::Spec { pass, ..spec });
        let launch = Launch::new(spec, [rows, pieces, k], [strips, pieces], strips, parts, batch)?;
        let launch = launch.with(Slot::A, source).with(Slot::C, planes);
        Some(launch.with(Slot::RecordsOfA, records).with(Slot::Auxiliary, partials))
    };
    let (measure, split) = match pieces {
        1 => (None, launch(Pass::Both)?),
        _ => (Some(launch(Pass::Measure)?), launch(Pass::Split)?),
    };
    Some(SplitOperand { planes, records, measure, split })
}
