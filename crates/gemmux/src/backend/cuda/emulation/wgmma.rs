//! The emulating consumer of the `wgmma` kernel.

use super::fallback::{FallbackFlags, is_worth_trying};
use super::guard::{read_rows, unscale};
use super::{HIGH, LOW, LOW_SCALE, fused};
use crate::backend::cuda::kernels::pipelined;
use crate::backend::cuda::kernels::wgmma::{
    self, Consumer, Item, K_BLOCKS, Method, Spec, store_tile,
};
use crate::backend::cuda::ptx::*;
use crate::format::Float;

pub(super) fn generate(spec: &Spec, fallback: &pipelined::Spec) {
    let consume = |consumer: &Consumer<'_>, is_tried| {
        when(is_tried, || run_tiles(consumer));
        FallbackFlags(consumer).recompute_flagged_tiles(fallback, !is_tried);
    };
    wgmma::generate_with(spec, || is_worth_trying(spec), consume);
}

fn run_tiles(consumer: &Consumer<'_>) {
    let (spec, flags) = (consumer.spec, FallbackFlags(consumer));
    let is_fused = spec.method == Method::Fused;
    consumer.for_each_tile(|item, epilogue, corner| {
        let ([sums, cross], own_rows) = match is_fused {
            true => fused::multiply_tile(consumer, item),
            false => (multiply_tile(consumer, item), Vec::new()),
        };
        let total = |(&sum, cross): (&Real, &Real)| cross.mul_add(1.0 / LOW_SCALE, sum);
        let [sums, cross] = [sums.iter().zip(&cross).map(total).collect(), cross]
            .map(|it| corner.fragment(0, 0..spec.shape.cols, &it));
        let rows = if is_fused { own_rows } else { read_rows(&corner.tile, &sums) };
        let (values, needs_fallback) =
            unscale(&corner.tile, (&sums, &cross.values), &rows, flags.barrier());
        flags.set(&corner.tile, needs_fallback);
        let in_register_order = |i: usize| values[i / 2 % 2][i / 4 * 2 + i % 2];
        let values = Vec::from_iter((0..2 * sums.cols.len()).map(in_register_order));
        let values = [if is_fused { fused::in_usual_rows(spec, values) } else { values }];
        when(!needs_fallback, || store_tile(spec, epilogue, corner, &values));
    });
}

/// Returns the sums of the high planes and the cross sums. The cross products are too small for truncation to
/// matter, so they are never promoted, and they keep the tensor cores busy during each promotion.
fn multiply_tile(consumer: &Consumer<'_>, item: Item) -> [Vec<Real>; 2] {
    let interval = consumer.spec.promotion_interval.expect("an emulated product has an interval");
    let run = K_BLOCKS * interval / consumer.spec.method.tile_k();
    let sums = consumer.accumulators(|| Real::constant(Float::F32, 0.0));
    let [main, cross] = [(); 2].map(|()| consumer.accumulators(|| Real::undefined(Float::F32)));
    let promote = || sums.iter().zip(&main).for_each(|(&sum, &main)| sum.set(sum + main));
    let multiply_stage = |stage: Word, continues: Pred, release_previous: &dyn Fn()| {
        let multiply =
            |sums, planes, k_block, add| consumer.multiply(sums, stage, planes, (0, k_block), add);
        for first in (0..K_BLOCKS).step_by(run as usize) {
            if first > 0 {
                promote();
            }
            wgmma_fence();
            for k_block in first..first + run {
                multiply(&main, [HIGH, HIGH], k_block, Pred::constant(k_block > first));
            }
            wgmma_commit();
            for k_block in first..first + run {
                let add = if k_block == 0 { continues } else { Pred::constant(true) };
                multiply(&cross, [LOW, HIGH], k_block, add);
                multiply(&cross, [HIGH, LOW], k_block, Pred::constant(true));
            }
            wgmma_commit();
            wgmma_wait(1);
        }
        release_previous();
        promote();
    };
    consumer.mainloop(item, multiply_stage);
    [sums, cross]
}
