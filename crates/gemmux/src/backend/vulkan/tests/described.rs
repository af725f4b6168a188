//! Tests on descriptions of devices, which need no driver.

use std::io::Write;
use std::process::{Command, Stdio};

use gemmux_quantised::WeightFormat;
use gemmux_spirv::FloatControl::{KeepsSpecialValues, KeepsSubnormals, RoundsToNearest};
use rayon::prelude::*;

use super::skip;
use crate::backend::DeviceKind::{self, Discrete, Integrated};
use crate::backend::ranking::{Catalogue, rank};
use crate::backend::shader::Elements::{self, Bf16, F16, Int8};
use crate::backend::shader::tests::{every_program, product_by_weights, product_of_codes};
use crate::backend::shader::vendor::Vendor;
use crate::backend::shader::{LaunchLimit, Program};
use crate::backend::vulkan::description::Description;
use crate::backend::vulkan::{has_another_gpu, is_needed_on};
use crate::format::{DType, Float};
use crate::problem::{Precision, Problem};

fn described(
    (model, vendor, kind): (&str, Vendor, DeviceKind),
    [subgroup_threads, shared_kib]: [usize; 2],
    cores: Option<usize>,
    matrices: &[(Elements, [usize; 3])],
) -> Description {
    let controls = [KeepsSubnormals, KeepsSpecialValues, RoundsToNearest];
    Description {
        model: model.into(),
        kind,
        vendor,
        driver: "a driver".into(),
        version: [1, 3],
        memory_bytes: 8 << 30,
        cores,
        limits: [1024, shared_kib << 10, 1 << 31],
        max_groups: 65535,
        max_subgroups: 1024 / subgroup_threads,
        subgroup_threads,
        matrices: matrices.into(),
        has_f16: true,
        has_f64: kind == Discrete,
        float_controls: controls
            .into_iter()
            .flat_map(|it| [(it, 16), (it, 32), (it, 64)])
            .collect(),
    }
}

fn h100() -> Description {
    let matrices = [(F16, [16, 8, 16]), (F16, [16; 3]), (Bf16, [16; 3]), (Int8, [16, 16, 32])];
    described(("NVIDIA H100 80GB HBM3", Vendor::Nvidia, Discrete), [32, 48], Some(132), &matrices)
}

fn rdna3() -> Description {
    let matrices = [F16, Bf16, Int8].map(|it| (it, [16; 3]));
    described(("AMD Radeon RX 7900 XTX", Vendor::Amd, Discrete), [64, 64], Some(96), &matrices)
}

fn arc() -> Description {
    let matrices = [(F16, [8, 8, 16]), (Int8, [8, 8, 32])];
    described(
        ("Intel(R) Arc(tm) A770 Graphics", Vendor::Intel, Discrete),
        [16, 48],
        None,
        &matrices,
    )
}

/// It has no cooperative matrices, and rounds halves as it likes.
fn adreno() -> Description {
    let gpu = described(("Adreno (TM) 740", Vendor::Other, Integrated), [64, 32], None, &[]);
    Description { float_controls: vec![(KeepsSpecialValues, 32)], ..gpu }
}

/// A newer one, whose matrices are too large for most tiles.
fn adreno_with_matrices() -> Description {
    Description { matrices: vec![(F16, [64, 64, 16]), (F16, [64, 16, 16])], ..adreno() }
}

fn all() -> [Description; 5] {
    [h100(), rdna3(), arc(), adreno(), adreno_with_matrices()]
}

fn choice(device: &Description, problem: &Problem) -> String {
    rank(&device.hardware(), problem).first().map_or("none".into(), |it| it.kernel.to_string())
}

fn families(problem: &Problem) -> [String; 5] {
    all().map(|device| choice(&device, problem).split('_').next().unwrap().into())
}

#[test]
fn large_products_take_the_matrix_units_that_a_device_has_for_their_type() {
    let large = |input| Problem::plain(input, [4096; 3]);
    assert_eq!(families(&large(Float::F16)), ["matrix", "matrix", "matrix", "tile", "matrix"]);
    assert_eq!(families(&large(Float::Bf16)), ["matrix", "matrix", "tile", "tile", "tile"]);
    assert_eq!(families(&product_of_codes([4096; 3])), ["int8", "int8", "int8", "none", "none"]);
    let weights = product_by_weights(WeightFormat::Q4_K, [16, 4096, 4096]);
    assert_eq!(families(&weights)[..3], ["matrix"; 3]);
    let info = arc().info(0, &arc().hardware());
    assert!(
        info.matrix_unit_dtypes.contains(&DType::F16)
            && !info.matrix_unit_dtypes.contains(&DType::Bf16)
    );
}

#[test]
fn f32_is_emulated_only_where_that_is_allowed_and_faster() {
    let large = Problem::plain(Float::F32, [4096; 3]);
    assert_eq!(families(&large), ["emulated", "tile", "tile", "tile", "tile"]);
    for problem in [
        Problem { precision: Precision::Strict, ..large.clone() },
        Problem { is_invariant: true, ..large.clone() },
        Problem::plain(Float::F32, [4096, 4096, 255]),
    ] {
        assert!(choice(&h100(), &problem).starts_with("tile_"), "{problem:?}");
    }
    let strict = Problem { precision: Precision::Strict, ..Problem::plain(Float::F16, [4096; 3]) };
    assert_eq!(families(&strict), ["tile"; 5]);
}

#[test]
fn every_product_has_a_kernel_within_the_devices_limits_and_its_watchdog() {
    let mut random = fastrand::Rng::with_seed(23);
    for hardware in all().map(|it| it.hardware()) {
        for _ in 0..200 {
            let sizes = [(); 3].map(|()| 1 + (random.usize(..16384) >> random.u32(..14)));
            let mut problem = Problem::plain(Float::ALL[random.usize(..4)], sizes);
            problem.is_invariant = random.bool();
            let best = rank(&hardware, &problem).swap_remove(0);
            let (program, limit) = (best.config.program, LaunchLimit::new(&hardware, &best.config));
            assert!(program.shared_bytes() <= hardware.max_shared_bytes, "{program}");
            assert!(program.sum_words() <= hardware.core.thread_acc_words, "{program}");
            assert!(
                best.seconds <= hardware.seconds_per_launch || limit != LaunchLimit::NONE,
                "{problem}"
            );
        }
        // An invariant product's order of summation doesn't depend on its rows.
        let order = |m| {
            let problem =
                Problem { is_invariant: true, ..Problem::plain(Float::F16, [m, 4096, 4096]) };
            hardware.sum_order(&rank(&hardware, &problem)[0].config, &problem)
        };
        assert_eq!([order(1), order(17)], [order(4096); 2]);
    }
}

#[test]
fn f64_is_offered_only_with_its_subnormal_values() {
    let has_f64 = |it: &Description| it.info(0, &it.hardware()).dtypes.contains(&DType::F64);
    let silent = |it| Description { float_controls: Vec::new(), ..it };
    let devices = [rdna3(), silent(rdna3()), silent(h100()), adreno()];
    assert_eq!(devices.each_ref().map(has_f64), [true, false, true, false]);
}

#[test]
fn auto_loads_vulkan_only_for_a_gpu_that_cuda_does_not_drive() {
    let with_gpu = |vendor: Option<&str>| {
        let root = tempfile::tempdir().unwrap();
        let files = vendor
            .map(|it| [("dev/dri/renderD128", ""), ("sys/class/drm/renderD128/device/vendor", it)]);
        for (path, text) in files.into_iter().flatten() {
            std::fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(path), text).unwrap();
        }
        [false, true].map(|has_cuda| has_another_gpu(root.path(), has_cuda))
    };
    assert_eq!(
        [None, Some("0x10de"), Some("0x1002")].map(with_gpu),
        [[false; 2], [true, false], [true; 2]]
    );
}

#[test]
fn auto_takes_no_gpu_that_the_user_may_have_hidden() {
    let with = |variable| is_needed_on("windows", false, |name| name == variable);
    assert_eq!(
        ["PATH", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"].map(with),
        [true, false, false]
    );
}

fn validate(device: &Description, program: &Program) {
    let words = gemmux_spirv::translate(&device.source(program), &device.options(program));
    let words = words.unwrap_or_else(|cause| panic!("{program:?}: {cause}"));
    let mut validator = (Command::new("spirv-val").args(["--target-env", "vulkan1.3", "-"]))
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    validator.stdin.take().unwrap().write_all(bytemuck::cast_slice(&words)).unwrap();
    let output = validator.wait_with_output().unwrap();
    assert!(output.status.success(), "{program:?}: {}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn every_kernel_is_valid_spirv() {
    if Command::new("spirv-val").arg("--version").output().is_err() {
        return skip("spirv-val is not on the PATH");
    }
    for (index, device) in all().iter().enumerate() {
        let mut programs = every_program(&device.hardware(), Float::ALL);
        // The first device has every kernel. The others differ from it in their matrices and their
        // conversions, so they take the dense matrix kernels, and a share of the rest.
        programs.sort_by_cached_key(|it| format!("{it:?}"));
        let mut turns = index..;
        programs.retain(|it| {
            let is_dense_matrix = it.method.uses_matrix_units() && it.decoding.is_none();
            index == 0 || is_dense_matrix || turns.next().is_some_and(|turn| turn % 4 == 0)
        });
        programs.par_iter().for_each(|program| validate(device, program));
    }
}
