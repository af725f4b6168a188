//! The conformance suite on every kernel, and proof that the emulator would notice a fault.

use std::process::{Command, Output};

use half::f16;

use super::{Fixture, Model};
use crate::backend::metal::emulator::{has_clang, is_sanitized, lint, sanitizer_runtime};
use crate::backend::ranking::{Catalogue, Ranked, rank};
use crate::backend::shader::tests::{
    converts_every_format, dequantises_every_encoding, multiplies_by_weights, product_by_weights,
};
use crate::backend::shader::{Method, Program};
use crate::check::Check;
use crate::format::Float;
use crate::{Activation, DType, Device, Gemm, ResultOf, View, WeightFormat};

#[track_caller]
fn passes(check: Check) {
    let report = check.run().unwrap();
    assert!(report.passed(), "{report}");
    eprintln!("{}", report.summary());
}

#[test]
#[ignore = "slow"]
fn the_matrix_kernels_pass_the_whole_suite() {
    passes(Model::apple().start().check().kernel("matrix"));
}

/// The test above covers the matrix kernels. These are the others, and the choice among all of them.
#[test]
#[ignore = "slow"]
fn a_row_gets_the_same_bits_from_plain_kernels_and_beside_the_libraries() {
    for model in [Model::m5(), Model::amd()] {
        passes(model.start().check().case("invariant").dtype(DType::F16).at_most(1_500_000));
    }
}

#[test]
#[ignore = "slow"]
fn the_libraries_pass_the_whole_suite() {
    passes(Model::apple().start().check().kernel("mps"));
    passes(Model::m5().start().check().kernel("mps_graph").dtype(DType::F16).at_most(500_000));
}

/// The same kernels get all of the suite's larger cases on PoCL, which runs them far faster.
#[test]
#[ignore = "slow"]
fn an_amd_gpu_passes_every_small_case_and_a_sample_of_the_others() {
    let gpu = Model::amd().start();
    passes(gpu.check().at_most(500_000));
    passes(gpu.check().quick(true).at_most(20_000_000));
}

#[test]
#[ignore = "slow"]
fn an_old_intel_gpu_passes_with_32_bit_indices_and_every_dispatch_cut_up() {
    let model = Model::intel().with(|model| model.limits.seconds_per_launch = 0.0);
    let gpu = model.start();
    passes(gpu.check().quick(true).at_most(500_000));
    converts_every_format(&*gpu.metal, 1 << 16);
    dequantises_every_encoding(&*gpu.metal, 150);
    multiplies_by_weights(&*gpu.metal);
}

#[test]
#[ignore = "slow"]
#[cfg(target_arch = "x86_64")]
fn a_gpu_that_flushes_subnormals_passes_all_but_the_cases_about_them() {
    let gpu = Model::apple().with(|model| model.description.may_flush_subnormals = true).start();
    let (tiny, large) = ([1e-39_f32], [1e30_f32]);
    assert_eq!(
        Gemm::new(&tiny, &large).on(&gpu.device).compute().unwrap().as_slice().unwrap(),
        [0.0]
    );
    for group in ["subnormal", "f32-ranges", "f32-exact"] {
        passes(gpu.check().case(group).kernel("matrix_64x64x16_s4"));
    }
    passes(gpu.check().quick(true).at_most(500_000));
    converts_every_format(&*gpu.metal, 1 << 16);
    dequantises_every_encoding(&*gpu.metal, 19);
}

#[test]
fn the_sources_pass_the_lint_which_refuses_what_metal_would() {
    if !has_clang() {
        return;
    }
    let (device, narrow_device) = (Model::apple().description, Model::intel().description);
    let (hardware, source) = (device.hardware(), |program: &_| device.source(program));
    let source_of = |method, input| {
        source(&Program { sums_in_blocks: true, ..hardware.fit(method, input).unwrap() })
    };
    let [matrix, tile] = ["matrix_64x64x16_s4", "tile_64x64"]
        .map(|name| hardware.kernels().find(|it| it.to_string() == name).unwrap().method);
    let others = [Method::Gemv { rows: 1 }, Method::Direct { rows: 4 }, Method::Reduce];
    let types = [Float::F16, Float::Bf16, Float::F32].into_iter().cycle();
    let narrow = DType::ALL
        .iter()
        .filter(|dtype| dtype.is_real_float() && dtype.decodes_to().contains(&Float::F32));
    let conversions = narrow.map(|&dtype| (Method::Convert(dtype), Float::F32));
    for (method, input) in [matrix, tile].into_iter().chain(others).zip(types).chain(conversions) {
        lint(&source_of(method, input)).unwrap_or_else(|cause| panic!("{method}: {cause}"));
    }
    lint(&source_of(Method::Dequantise, Float::F16)).unwrap();
    lint(&source_of(Method::Route, Float::F32)).unwrap();
    for method in [matrix, Method::Gemv { rows: 1 }] {
        lint(&source(&Program { is_grouped: true, ..hardware.fit(method, Float::F16).unwrap() }))
            .unwrap();
    }
    for types in [[DType::C64; 2], [DType::Bf16, DType::C64], [DType::F16, DType::C64]] {
        lint(&source_of(Method::Combine(types), Float::F32)).unwrap();
    }
    // Every program's use of `long` goes through the dialect.
    let narrow = narrow_device.source(&hardware.fit(tile, Float::F16).unwrap());
    lint(
        &narrow
            .replace("typedef int Index;", "typedef int Index;\n#pragma clang poison long ulong"),
    )
    .unwrap();
    let by_weights = product_by_weights(WeightFormat::Q4_K, [8, 64, 256]);
    for Ranked { config: plan, .. } in rank(&hardware, &by_weights) {
        lint(&source(&plan.program)).unwrap_or_else(|cause| panic!("{plan:?}: {cause}"));
    }
    for (text, mistake, complaint) in [
        ("(GLOBAL Acc*)buffer", "(SHARED Acc*)buffer", "address space"),
        ("threadgroup Acc4* strip", "thread Acc4* strip", "address space"),
        ("PRIVATE Acc4* rows", "Acc4* rows", "no address space"),
        ("Acc4 y;", "double y;", "poisoned"),
        ("value.x = from", "value.s0 = from", "poisoned"),
    ] {
        let refusal = lint(&source_of(matrix, Float::F32).replace(text, mistake)).unwrap_err();
        assert!(refusal.to_string().contains(complaint), "{refusal}");
    }
}

/// The reason for which a kernel is set aside once `text` in its source is replaced.
fn verdict_on(kernel: &str, text: &'static str, replacement: &'static str) -> String {
    let gpu = Model::apple().with(|model| model.traits.edit = Some((text, replacement))).start();
    let report = gpu.check().dtype(DType::F32).case("few-rows/13").kernel(kernel).run().unwrap();
    assert!(!report.passed(), "{kernel} passes with `{replacement}` for `{text}`");
    report.failures[0].details.clone()
}

#[test]
#[ignore = "slow"]
fn every_removed_barrier_is_noticed() {
    const SIMD: &str = "simdgroup_barrier(mem_flags::mem_threadgroup);\n";
    let without = |barrier: &str, next: &'static str| (&*[barrier, next].concat().leak(), next);
    for (kernel, (text, replacement)) in [
        ("matrix_32x32x16_s4", ("if (!is_whole) BARRIER();", "")),
        ("matrix_32x32x16_s4", without("BARRIER();\n", "#endif")),
        ("matrix_32x32x16_s4", without(SIMD, "#pragma")),
        ("matrix_32x32x16_s4", without(SIMD, "    }")),
        ("tile_32x32", ("if (!is_whole) BARRIER();", "")),
        ("gemv_4x4", without("BARRIER();\n", "\n    const Output")),
    ] {
        let verdict = verdict_on(kernel, text, replacement);
        assert!(verdict.contains("elements of a known f32 product wrong"), "{verdict}");
    }
    // These two run only with a long k.
    let ones = vec![1.0_f32; 20_000];
    let a = View::strided(&ones, [32, ones.len()], [0, 1], 0).unwrap();
    for (kernel, edit) in [
        ("matrix_64x64x16_s4", ("if (BLOCKED_SUM) BARRIER();", "")),
        ("tile_32x32_split", without("BARRIER();\n", "\n    if (has_tile && lane")),
    ] {
        let gpu = Model::apple().with(|model| model.traits.edit = Some(edit)).start();
        let refusal = Gemm::new(a, a.t()).on(&gpu.device).kernel(kernel).compute().unwrap_err();
        assert!(refusal.to_string().ends_with("known f32 product wrong"), "{refusal}");
    }
}

#[test]
#[ignore = "slow"]
fn swapped_bindings_and_divergence_are_noticed() {
    let verdict = verdict_on("direct_4x4", "bias [[buffer(6)]]", "bias [[buffer(5)]]");
    assert!(verdict.contains("product wrong"), "{verdict}");
    let verdict = verdict_on("direct_4x4", "alpha [[buffer(1)]]", "alpha [[buffer(2)]]");
    assert!(verdict.contains("product wrong"), "{verdict}");

    let barrier = "BARRIER();\n\n    const Output";
    let verdict = verdict_on("gemv_4x4", barrier, "if (index < 64) BARRIER();\nconst Output");
    assert!(verdict.contains("a threadgroup diverges"), "{verdict}");
}

/// Buffers of exactly their tensors' size.
fn unpooled(model: Model) -> Model {
    model.with(|model| model.limits.idle_bytes = 0)
}

/// Every kernel on ragged operands that end where their buffers do, unlike those of the suite.
fn multiply_without_borders<T: ResultOf<T>>(gpu: &Fixture, from: fn(f32) -> T) {
    let (device, cpu) = (&gpu.device, Device::open("cpu").unwrap());
    let values: Vec<T> =
        (0..1_usize << 15).map(|index| from((index * index % 5) as f32 - 2.0)).collect();
    for [m, n, k] in [[1, 70, 134], [6, 18, 262], [66, 34, 138], [64, 64, 32]] {
        for (a_is_transposed, b_is_transposed) in
            [(false, false), (false, true), (true, false), (true, true)]
        {
            let view = |rows, cols, is_transposed: bool| {
                let shape = if is_transposed { [2, cols, rows] } else { [2, rows, cols] };
                let view = View::new(&values[..2 * rows * cols], shape).unwrap();
                if is_transposed { view.t() } else { view }
            };
            let mut product = Gemm::new(view(m, k, a_is_transposed), view(k, n, b_is_transposed));
            if a_is_transposed {
                product = product.bias(&values[..n]).activation(Activation::Relu);
            }
            let right = product.clone().on(&cpu).compute().unwrap();
            let product = product.on(device);
            for kernel in product.plan(&right).unwrap().candidates() {
                let found = product.clone().kernel(&kernel).compute().unwrap();
                assert!(found.as_slice().unwrap() == right.as_slice().unwrap(), "{kernel}");
            }
        }
    }
}

/// Runs one test of this file again, in a process whose kernels are sanitised.
fn sanitized(test: &str) -> (bool, String) {
    let name = format!("backend::metal::tests::conformance::{test}");
    let Output { status, stdout, stderr } = Command::new(std::env::current_exe().unwrap())
        .args(["--ignored", "--exact", "--nocapture", &name])
        .env("LD_PRELOAD", sanitizer_runtime())
        .env("ASAN_OPTIONS", "detect_leaks=0")
        .output()
        .unwrap();
    (status.success(), String::from_utf8_lossy(&[stdout, stderr].concat()).into())
}

#[test]
#[ignore = "slow"]
fn the_sanitizers_find_nothing() {
    if !is_sanitized() {
        let (passed, output) = sanitized("the_sanitizers_find_nothing");
        return assert!(passed && output.contains("1 passed"), "{output}");
    }
    let gpu =
        unpooled(Model::apple().with(|model| model.limits.min_borrowed_bytes = usize::MAX)).start();
    multiply_without_borders(&gpu, |value| value);
    multiply_without_borders(&gpu, f16::from_f32);
    // bf16 is accessed by the same code as f16, and each type takes 20 more compilations.
    multiply_without_borders(&unpooled(Model::amd()).start(), f16::from_f32);
    passes(gpu.check().dtype(DType::F32).dtype(DType::F16).quick(true).at_most(300_000));
    converts_every_format(&*gpu.metal, 256);
    dequantises_every_encoding(&*gpu.metal, 19);
    multiplies_by_weights(&*gpu.metal);
}

/// Rows beyond the last go into no result, so nothing else can see that they are read.
#[test]
#[ignore = "slow"]
fn the_sanitizers_find_a_removed_bounds_check() {
    if !is_sanitized() {
        let (passed, output) = sanitized("the_sanitizers_find_a_removed_bounds_check");
        return assert!(!passed && output.contains("heap-buffer-overflow"), "{output}");
    }
    let edit = Some(("terms, rows - i,", "terms, 4,"));
    let gpu = unpooled(Model::apple().with(|model| model.traits.edit = edit)).start();
    let a = gpu.device.zeros::<f32>([3, 16]).unwrap();
    Gemm::new(&a, a.t()).kernel("gemv_4x4").compute().unwrap().to_vec().unwrap();
}
