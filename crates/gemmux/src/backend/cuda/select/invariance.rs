//! The one order of summation that a GPU keeps for invariant products.
//!
//! It is a single sum from the first term to the last, on the fastest unit that treats every row alike.
//! Any tile of that unit may run it, with either operand first. Emulated f32 is no such unit, because
//! a whole tile falls back for the sake of one row.

use super::families::{INVARIANT_FMA, INVARIANT_MMA, INVARIANT_WGMMA, quantised_shape};
use crate::backend::cuda::gpu::Gpu;
use crate::backend::cuda::kernels::pipelined::Unit;
use crate::backend::cuda::kernels::quantised::{self, Method, Stage};
use crate::backend::cuda::kernels::{EpilogueSpec, Grouping};
use crate::backend::cuda::plan::{Family, Product};
use crate::backend::cuda::ptx::Target;
use crate::format::Float;
use crate::problem::{Alignment, Precision};

/// Whether the family sums in that order, if k is not split.
pub(super) fn keeps_order(family: Family, product: &Product, gpu: &Gpu) -> bool {
    let (input, precision) = (product.input(), product.precision);
    let has_tensor_cores =
        gpu.mma_rate(input).is_some() && (precision != Precision::Strict || input == Float::F64);
    let has_wgmma = has_tensor_cores && gpu.target() == Target::Sm90a;
    // A gated B is never repacked.
    let suits_wgmma = !product.is_gated || product.operands[1].suits_tma(product.major_of(1));
    let is_unit = |units: &[Unit]| match family {
        Family::Pipelined(Unit::RepackedFma, _) => units.contains(&Unit::Fma),
        _ => matches!(family, Family::Pipelined(it, _) if units.contains(&it)),
    };
    match (family, input, precision) {
        _ if product.k() == 0 => true,
        (Family::Quantised(shape), Float::F16 | Float::Bf16, _) if has_tensor_cores => {
            match has_wgmma && wgmma_takes_weights(product) {
                true => shape.method == Method::Wgmma && shape.cluster == 1,
                // The warps' shares of k, and where scales are applied, depend on the tile.
                false => shape == quantised_shape(Method::Mma, INVARIANT_MMA),
            }
        }
        (Family::Quantised(shape), ..) => shape == quantised_shape(Method::Fma, INVARIANT_FMA),
        (_, Float::F16, Precision::Accurate | Precision::Fast)
            if !has_tensor_cores && gpu.turing_mma_rate().is_some() =>
        {
            is_unit(&[Unit::TuringMma])
        }
        _ if !has_tensor_cores => is_unit(&[Unit::Fma]),
        (_, Float::F32, Precision::Fast) if has_wgmma && product.grouping().is_plain() => {
            matches!(family, Family::Wgmma(..))
        }
        (_, Float::F32, Precision::Fast) | (_, Float::F64, _) => is_unit(&[Unit::Mma]),
        (_, Float::F32, _) => is_unit(&[if gpu.widens_f32() { Unit::WideMma } else { Unit::Fma }]),
        (_, Float::F16 | Float::Bf16, _) if has_wgmma && suits_wgmma => {
            matches!(family, Family::Wgmma(_, shape) if shape.slices == 1)
        }
        (_, Float::F16 | Float::Bf16, _) => is_unit(&[Unit::Mma, Unit::RaggedMma]),
    }
}

/// Whether `wgmma` reads these weights, whatever the rows.
fn wgmma_takes_weights(product: &Product) -> bool {
    let Some(weights) = product.quantised[1] else { return false };
    let spec = quantised::Spec {
        shape: quantised::Shape { units: 2, ..quantised_shape(Method::Wgmma, INVARIANT_WGMMA) },
        encoding: weights.layout.encoding,
        input: product.input(),
        coded: None,
        epilogue: EpilogueSpec { grouping: Grouping::default(), ..product.epilogue(2) },
    };
    Stage(spec).takes(&weights.layout) && product.operands[1].alignment == Alignment::MAX
}

#[cfg(test)]
mod tests {
    use gemmux_quantised::Encoding;

    use super::*;
    use crate::backend::cuda::examples::{
        GROUPINGS, LAYOUTS, by_weights, grouped, grouped_choices, problem,
    };
    use crate::backend::cuda::select::CudaCatalogue;
    use crate::backend::{Ranking, SumOrder};
    use crate::problem::Problem;

    /// The orders of every candidate, for rows of any number and layout, must be one and the same.
    fn assert_one_order(gpu: Gpu, with_rows: impl Fn(usize, &str) -> Problem) {
        let mut orders = Vec::new();
        for (turn, m) in [1, 5, 16, 70, 300, 9000].into_iter().enumerate() {
            let mut problem =
                Problem { is_invariant: true, ..with_rows(m, LAYOUTS[turn % 2 * 2 + 1]) };
            match turn % 3 {
                1 => problem.alignment.a = problem.input.size(),
                2 => problem.a.row_stride = 0,
                _ => {}
            }
            let candidates = CudaCatalogue::new(gpu).candidates(&problem, None);
            assert!(!candidates.is_empty(), "{problem:?} on {gpu:?}");
            orders.extend(candidates.into_iter().map(|it| it.sum_order));
        }
        // The length of a stage makes no difference to one run of `wgmma`.
        let is_same = |it: &SumOrder| match it.arithmetic.starts_with("wgmma, a run") {
            true => orders[0].arithmetic.starts_with("wgmma, a run") && it.lanes == 1,
            false => *it == orders[0],
        };
        assert!(orders.iter().all(is_same), "{orders:?}");
    }

    #[test]
    fn an_invariant_product_has_one_order_for_all_rows() {
        for gpu in [Gpu::H100, Gpu::A100, Gpu::RTX_4090, Gpu::T4] {
            for (&input, &precision) in
                Float::ALL.iter().flat_map(|it| Precision::ALL.iter().map(move |mode| (it, mode)))
            {
                assert_one_order(gpu, |m, layout| Problem {
                    precision,
                    ..problem(input, [1, m, 520, 8200], layout)
                });
            }
            let inputs = [Float::Bf16, Float::F16, Float::F32].into_iter().cycle();
            for (example, input) in Encoding::examples().into_iter().zip(inputs) {
                assert_one_order(gpu, |m, it| {
                    by_weights(&problem(input, [1, m, 512, 4096], it), example)
                });
            }
        }
    }

    #[test]
    fn copies_that_exceed_the_workspace_keep_the_order() {
        let invariant = |problem| Problem { is_invariant: true, ..problem };
        let permuted = Encoding::examples().into_iter().find(|it| it.2).unwrap();
        let tall = |m, layout| invariant(problem(Float::Bf16, [1, m, 4096, 28672], layout));
        for gpu in [Gpu::H100, Gpu::A100] {
            let kernels = CudaCatalogue::new(gpu);
            let mut broadcast = tall(300_000, "nt");
            broadcast.a.row_stride = 0;
            assert!(!kernels.candidates(&broadcast, None).is_empty());
            assert!(kernels.prefers_quantised_kernel(&by_weights(&tall(90_000, "nt"), permuted)));
            let ragged = invariant(problem(Float::Bf16, [1, 50, 100, 64], "nn"));
            for (problem, grouping) in [(tall(90_000, "tt"), GROUPINGS[0]), (ragged, GROUPINGS[1])]
            {
                assert!(!grouped_choices(&gpu, &grouped(&problem, 8, grouping)).is_empty());
            }
        }
    }
}
