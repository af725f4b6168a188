use gemmux_quantised::Encoding;

use super::{CudaCatalogue, MAX_AXIS_LEN};
use crate::backend::cuda::emulation::accuracy::expected_error;
use crate::backend::cuda::examples::{
    GROUPINGS, LAYOUTS, by_weights, choices_on, choices_within, grouped, grouped_choices, names,
    problem,
};
use crate::backend::cuda::gpu::Gpu;
use crate::backend::cuda::kernels::{Slot, Spec};
use crate::backend::cuda::plan::{Launch, Place, Program};
use crate::backend::{Ranking, SumOrder};
use crate::format::Float::{self, Bf16, F16, F32, F64};
use crate::problem::{Matrix, Precision, Problem};

const GPUS: [Gpu; 5] = [Gpu::H100, Gpu::A100, Gpu::RTX_4090, Gpu::T4, Gpu::P100];
const LARGE: [usize; 4] = [1, 4096, 4096, 4096];

fn best(gpu: &Gpu, problem: &Problem) -> (String, Program) {
    let choice = choices_on(gpu, problem).swap_remove(0);
    (choice.name, choice.program)
}

/// The best kernel's name without its sizes.
fn kind(gpu: &Gpu, problem: &Problem) -> String {
    let name = best(gpu, problem).0;
    name[..name.find(|letter: char| letter.is_ascii_digit()).unwrap() - 1].into()
}

fn with_precision(input: Float, precision: Precision) -> Problem {
    Problem { precision, ..problem(input, LARGE, "nt") }
}

#[test]
fn a_gpu_that_reports_no_bandwidth_or_clock_is_priced_near_its_real_speed() {
    let no_bandwidth = Gpu { bytes_per_second: 0.0, ..Gpu::THOR };
    for reported in [no_bandwidth, Gpu { cycles_per_second: 0.0, ..no_bandwidth }] {
        for sizes in [LARGE, [1, 1, 4096, 4096]] {
            let seconds = |gpu| choices_on(&gpu, &problem(Bf16, sizes, "nt"))[0].seconds;
            let ratio = seconds(reported.with_plausible_rates()) / seconds(Gpu::THOR);
            assert!((0.8..2.0).contains(&ratio), "{reported:?} on {sizes:?}: {ratio}");
        }
    }
    for gpu in GPUS {
        assert_eq!(format!("{:?}", gpu.with_plausible_rates()), format!("{gpu:?}"));
    }
}

#[test]
fn each_gpu_gets_its_fastest_unit_for_large_products() {
    let kinds = |input| GPUS.map(|gpu| kind(&gpu, &problem(input, LARGE, "nt")));
    assert_eq!(kinds(Bf16), ["wgmma", "mma", "mma", "fma", "fma"]);
    assert_eq!(kinds(F16), ["wgmma", "mma", "mma", "mma-turing", "fma"]);
    assert_eq!(
        kind(&Gpu { has_tensor_cores: false, ..Gpu::T4 }, &problem(F16, LARGE, "nt")),
        "fma"
    );
    assert_eq!(kinds(F64), ["mma-tma", "mma", "fma", "fma", "fma"]);
    assert_eq!(
        kinds(F32),
        ["wgmma-emulated", "mma-emulated", "fma", "fma-repacked", "fma-repacked"]
    );
}

#[test]
fn strict_offers_only_ieee_multiply_adds() {
    for (gpu, input) in GPUS.iter().flat_map(|gpu| [F32, F16, Bf16].map(|input| (gpu, input))) {
        let offered = choices_on(gpu, &with_precision(input, Precision::Strict));
        assert!(offered.iter().all(|choice| choice.name.starts_with("fma")));
    }
}

#[test]
fn only_fast_rounds_to_tf32() {
    assert!(best(&Gpu::H100, &with_precision(F32, Precision::Fast)).0.starts_with("wgmma-tf32"));
    assert_eq!(kind(&Gpu::A100, &with_precision(F32, Precision::Fast)), "mma");
    for choice in choices_on(&Gpu::H100, &with_precision(F32, Precision::Accurate)) {
        let kinds = ["wgmma-emulated", "mma-emulated", "mma-wide", "fma"];
        assert!(kinds.iter().any(|kind| choice.name.starts_with(kind)), "{}", choice.name);
    }
}

#[test]
fn each_regime_has_its_family() {
    for gpu in &GPUS {
        assert_eq!(kind(gpu, &problem(F32, [1, 1, 8192, 4096], "nt")), "dot");
        assert_eq!(kind(gpu, &problem(F32, [1, 8192, 1, 4096], "nn")), "dot");
        assert_eq!(kind(gpu, &problem(F32, [1, 1, 4096, 4096], "nn")), "axpy");
        assert_eq!(kind(gpu, &problem(F32, [500_000, 3, 3, 3], "nn")), "tiny");
        let deep = best(gpu, &problem(Bf16, [1, 48, 48, 300_000], "tn")).1;
        assert!(
            deep.launches[0].parts.count >= gpu.multiprocessors / 4 && deep.launches.len() == 2
        );
    }
}

#[test]
fn ragged_products_stay_on_tensor_cores() {
    let (name, program) = best(&Gpu::H100, &problem(Bf16, [1, 3333, 3333, 3333], "nn"));
    assert!(name.starts_with("wgmma") && program.launches[0].spec.prepares(), "{name}");
    assert_eq!(kind(&Gpu::H100, &problem(Bf16, [1, 13, 4001, 4001], "nt")), "mma-ragged");
}

#[test]
fn only_odd_strides_keep_ragged_copies_in_registers() {
    for (k, expected) in [(1002, true), (1004, true), (1001, false)] {
        let program = best(&Gpu::H100, &problem(Bf16, [1, 13, 4000, k], "nt")).1;
        let Spec::Pipelined(spec) = program.launches[0].spec else { panic!("{program:?}") };
        assert_eq!(spec.uses_cp_async, expected);
    }
}

#[test]
fn slices_take_one_launch_and_one_wave_and_never_serve_invariant_products() {
    let slices = |problem: &Problem| {
        let choices = choices_on(&Gpu::H100, problem).into_iter();
        Vec::from_iter(choices.filter(|it| it.name.ends_with("sliced")).map(|it| it.program))
    };
    let few_tiles = problem(Bf16, [1, 29, 4096, 4096], "nt");
    let best = slices(&few_tiles).swap_remove(0);
    assert_eq!((best.launches.len(), best.workspace_bytes), (1, 0));
    assert_eq!(best.launches[0].blocks, 2 * best.launches[0].raster.items);
    assert!(best.launches[0].blocks as usize <= Gpu::H100.multiprocessors);
    assert!(slices(&Problem { is_invariant: true, ..few_tiles }).is_empty());
    assert!(slices(&problem(Bf16, LARGE, "nt")).is_empty());
}

#[test]
fn both_operands_are_prepared_in_one_launch() {
    for (gpu, input) in [Gpu::H100, Gpu::A100].iter().flat_map(|gpu| [(gpu, Bf16), (gpu, F32)]) {
        let program = best(gpu, &problem(input, [1, 3333, 5555, 1111], "nt")).1;
        let [preparing, product] = &program.launches[..] else { panic!("{program:?}") };
        let sources = preparing.jobs().map(|job| job.array(Slot::A).unwrap().place);
        assert!(matches!(
            sources.collect::<Vec<_>>()[..],
            [Place::A, Place::B] | [Place::B, Place::A]
        ));
        assert_eq!(preparing.all_blocks(), preparing.jobs().map(|job| job.blocks).sum::<u32>());
        // An emulated product's fallback has no blocks of its own.
        assert_eq!(product.second_job.is_some(), input == F32);
        assert_eq!(product.all_blocks(), product.blocks);
    }
}

#[test]
fn an_emulated_product_is_as_accurate_as_an_sgemm_that_splits_k() {
    // cuBLAS 13.1's errors on uniform data, on an H100.
    let measured = [
        ([4096, 768, 50_257], 1.32e-7),
        ([2412, 2075, 15_567], 1.2e-7),
        ([2563, 3968, 5165], 1.52e-7),
        ([2048, 768, 3072], 1.09e-7),
        ([512, 512, 8192], 0.92e-7),
        ([640, 640, 2048], 0.85e-7),
        ([1500, 1500, 1500], 1.69e-7),
        ([4096, 4096, 256], 2.44e-7),
    ];
    for ([m, n, k], error) in measured {
        let offered = choices_on(&Gpu::H100, &problem(F32, [1, m, n, k], "nn"));
        let launches = offered.iter().flat_map(|choice| &choice.program.launches);
        let errors = launches.filter_map(|launch| match launch.spec {
            Spec::Wgmma(spec) => {
                let runs = launch.parts.len.div_ceil(64 * launch.run_stages.max(1) as usize);
                Some(expected_error(k, spec.promotion_interval?, launch.parts.count, runs))
            }
            _ => None,
        });
        let errors = Vec::from_iter(errors);
        assert!(
            errors.len() >= 3 && errors.iter().all(|&ours| ours <= error),
            "{m}x{n}x{k}: {errors:?}"
        );
    }
    // The second is where `gemmux check` meets the fastest kernel.
    for sizes in [LARGE, [1, 2600, 2312, 264]] {
        let launches = best(&Gpu::H100, &problem(F32, sizes, "nt")).1.launches;
        assert!(
            matches!(launches[1].spec, Spec::Wgmma(spec) if spec.promotion_interval == Some(64))
        );
        assert_eq!(launches.len(), 2);
    }
}

#[test]
fn every_product_has_a_kernel_that_fits_the_gpu() {
    let sizes = [1, 3, 17, 64, 1000, 9001];
    let shapes = sizes
        .iter()
        .flat_map(|&m| sizes.iter().flat_map(move |&n| [0, 1, 40, 5000].map(|k| [m, n, k])));
    for (turn, [m, n, k]) in shapes.enumerate() {
        for (gpu, input) in GPUS.iter().flat_map(|gpu| [F32, F64, Bf16].map(|input| (gpu, input))) {
            let problem = problem(input, [1 + turn % 3 * 50, m, n, k], LAYOUTS[turn / 4 % 4]);
            let (offered, known) = (choices_on(gpu, &problem), names(gpu));
            assert!(!offered.is_empty(), "{problem:?}");
            for choice in offered {
                assert!(
                    known.contains(&choice.name)
                        && choice.seconds > 0.0
                        && choice.seconds.is_finite()
                );
                assert!(choice.program.workspace_bytes <= gpu.max_workspace_bytes());
                let fits = |launch: &Launch| {
                    launch.blocks > 0
                        && launch.source().block().shared_bytes <= gpu.block_shared_bytes
                };
                assert!(choice.program.launches.iter().all(fits));
            }
        }
    }
}

#[test]
fn a_small_workspace_means_panels_that_cover_c_once() {
    let (problem, gpu) = (problem(F32, [1, 5000, 3000, 2048], "nt"), &Gpu::H100);
    let choice = choices_within(24 << 20, gpu, &problem).swap_remove(0);
    assert!(
        choice.name.starts_with("wgmma-emulated") && choice.program.workspace_bytes <= 24 << 20
    );
    let mut writes = vec![0u8; 5000 * 3000];
    let products = choice
        .program
        .launches
        .iter()
        .filter(|launch| matches!(launch.spec, Spec::Wgmma(_) | Spec::Direct(_)));
    for c in products.filter_map(|launch| launch.array(Slot::C)).filter(|c| c.place == Place::C) {
        let Matrix { rows, cols, row_stride, col_stride } = c.matrix;
        for (row, col) in
            (0..rows as isize).flat_map(|row| (0..cols as isize).map(move |col| (row, col)))
        {
            writes[(c.offset / 4 + row * row_stride + col * col_stride) as usize] += 1;
        }
    }
    assert!(writes.iter().all(|&count| count == 1));
    assert_eq!(choices_within(0, gpu, &problem)[0].program.launches.len(), 1);
}

#[test]
fn a_broadcast_operand_is_never_expanded() {
    let mut problem = problem(Bf16, [1, 4096, 4096, 4095], "nn");
    problem.a.row_stride = 0;
    for choice in choices_on(&Gpu::H100, &problem) {
        assert!(
            choice.program.launches.iter().all(|launch| !matches!(launch.spec, Spec::Repack(_)))
        );
    }
}

#[test]
fn sizes_beyond_32_bits_are_refused_but_offsets_are_not() {
    assert!(choices_on(&Gpu::H100, &problem(F32, [1, 1, 1, MAX_AXIS_LEN + 1], "nn")).is_empty());
    assert!(!choices_on(&Gpu::H100, &problem(F32, [1, 1, 1, MAX_AXIS_LEN], "nn")).is_empty());
    assert_eq!(kind(&Gpu::H100, &problem(Bf16, [1, 100_001, 100_001, 30_001], "nn")), "wgmma");
}

#[test]
fn each_candidate_states_its_order_of_summation() {
    let kernels = CudaCatalogue::new(Gpu::H100);
    let order = |input, sizes| kernels.candidates(&problem(input, sizes, "nt"), None)[0].sum_order;
    assert_eq!(order(Bf16, LARGE), SumOrder::sequential("wgmma"));
    let emulated = SumOrder { block_len: Some(64), ..SumOrder::sequential("wgmma, 3 x f16") };
    assert_eq!(order(F32, LARGE), emulated);
    let long = order(Bf16, [1, 64, 64, 1 << 18]);
    assert!(long.part_len.is_some_and(|len| len < 1 << 14) && long.part_lanes > 1, "{long}");
    assert!(order(F32, [1, 1, 8192, 4096]).lanes >= 8);
}

#[test]
fn a_matrix_times_its_transpose_takes_about_half_the_time() {
    for (side, layout) in [(4096, "nt"), (4096, "tn"), (5000, "nt"), (8192, "nt")] {
        let whole = problem(F32, [1, side, side, side], layout);
        let triangle = whole.triangle_if_aliased(1.0.into()).map(|it| it.before_mirror());
        let half = Problem { triangle, ..whole.clone() };
        let [whole, half] = [whole, half].map(|it| choices_on(&Gpu::H100, &it).remove(0));
        assert!(half.seconds < 0.6 * whole.seconds, "{} at {side} {layout}", half.name);
    }
}

#[test]
fn aligned_groups_take_one_launch_and_no_workspace() {
    for (gpu, grouping) in GPUS.iter().flat_map(|gpu| GROUPINGS.map(|it| (gpu, it))) {
        let layout = if grouping.has_grouped_terms() { "tn" } else { "nt" };
        for m in [8, 1024, 32768] {
            let dense = problem(Bf16, [1, m, 1536, 2048], layout);
            let weights = by_weights(&dense, Encoding::examples()[0]);
            for problem in
                [dense, weights].iter().take(if grouping.has_grouped_rows() { 2 } else { 1 })
            {
                let best = grouped_choices(gpu, &grouped(problem, 64, grouping)).swap_remove(0);
                assert_eq!((best.program.launches.len(), best.program.workspace_bytes), (1, 0));
            }
        }
    }
}

#[test]
fn only_long_groups_take_clusters() {
    for (m, count) in [(32768, 8), (32768, 64), (1024, 8), (8, 8)] {
        let product = grouped(&problem(Bf16, [1, m, 4096, 4096], "nt"), count, GROUPINGS[0]);
        let best = grouped_choices(&Gpu::H100, &product)[0].program.family().to_string();
        assert_eq!(best.contains("cluster"), m / count > 1000, "{best}");
    }
}
