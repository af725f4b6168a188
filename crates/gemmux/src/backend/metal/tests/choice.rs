//! Descriptions and the choice of kernels, neither of which runs anything.

use super::Model;
use crate::backend::DeviceKind::{Cpu, Discrete, Integrated};
use crate::backend::Ranking;
use crate::backend::metal::description::{Description, Family, nth_of_kind};
use crate::backend::ranking::Catalogue;
use crate::backend::shader::tests::product_by_weights;
use crate::format::Float;
use crate::problem::{Alignment, Options, Problem, Signature, result_layout};
use crate::tensor::Layout;
use crate::{Activation, DType, ErrorKind, Precision, WeightFormat};

pub(super) fn problem_of(dtype: Float, a: &Layout, b: &Layout) -> Problem {
    let (c, alignment) = (&result_layout(a.shape(), b.shape()).unwrap(), Alignment::FULL);
    let [a, b, c] = [a, b, c].map(|layout| (dtype.dtype(), layout));
    let signature =
        Signature { a, b, c, bias: None, alignment, quantised: [None; 2], conjugated: [false; 3] };
    Problem::new(signature, &Options::PLAIN).unwrap()
}

/// With B transposed if `is_nt`.
pub(super) fn problem(dtype: Float, [batch, m, n, k]: [usize; 4], is_nt: bool) -> Problem {
    let strides = if is_nt { [n * k, 1, k] } else { [n * k, n, 1] }.map(|stride| stride as isize);
    let b = Layout::strided(&[batch, k, n], &strides).unwrap();
    problem_of(dtype, &Layout::contiguous(&[batch, m, k]).unwrap(), &b)
}

pub(super) fn names(problem: &Problem, device: &Description) -> Vec<String> {
    device.candidates(problem, None).into_iter().map(|candidate| candidate.name).collect()
}

fn apple(architecture: &str) -> Description {
    Description { architecture: architecture.into(), cores: None, ..Model::apple().description }
}

#[test]
fn the_tile_follows_the_class_the_size_the_type_and_the_layout() {
    let (a, b, c, d) = ("64x64x16_s4", "64x64x16_s2", "64x32x32_s4", "32x64x16_s2");
    let (small, large, deep) = ([1, 960, 960, 96], [1, 2048, 2048, 2048], [1, 1024, 1024, 8192]);
    for (architectures, sizes, tiles) in [
        (["applegpu_g16p", "applegpu_g15g"], small, [c, a, c, b]),
        (["applegpu_g16p", "applegpu_g15g"], large, [c, a, c, b]),
        (["applegpu_g15s", "applegpu_g14d"], small, [d, c, c, b]),
        (["applegpu_g15s", "applegpu_g14d"], large, [a, a, b, b]),
        (["applegpu_g15s", "an unknown one"], deep, [a, a, c, d]),
    ] {
        let forms =
            [(Float::F32, true), (Float::F32, false), (Float::F16, true), (Float::Bf16, false)];
        for device in architectures.map(apple) {
            let best =
                forms.map(|(dtype, nt)| names(&problem(dtype, sizes, nt), &device).remove(0));
            assert_eq!(best, tiles.map(|tile| format!("matrix_{tile}")), "{sizes:?} on {device:?}");
        }
    }
}

#[test]
fn each_regime_gets_its_kernel() {
    let (apple, amd) = (apple("applegpu_g15g"), Model::amd().description);
    for (sizes, on_apple, on_amd) in [
        ([1, 4096, 4096, 4096], "matrix_64x32x32_s4", "tile_64x64"),
        ([1, 64, 64, 16_384], "matrix_32x32x16_s4_split", "tile_64x64_split"),
        ([1, 1, 8192, 4096], "gemv_1x4", "gemv_1x4"),
        ([1, 8192, 1, 4096], "gemv_1x4", "gemv_1x4"),
        ([1, 1, 64, 65_536], "gemv_1x4_split", "gemv_1x4_split"),
        ([1, 3, 8192, 4096], "gemv_4x4", "gemv_4x4"),
        ([1, 8, 8192, 4096], "gemv_8x4", "gemv_8x4"),
        ([100_000, 3, 3, 3], "direct_4x4", "direct_4x4"),
    ] {
        let problem = problem(Float::F16, sizes, true);
        assert_eq!([&*names(&problem, &apple)[0], &names(&problem, &amd)[0]], [on_apple, on_amd]);
    }
}

#[test]
fn quantised_weights_get_the_matrix_units_but_no_library() {
    let names = |m| {
        names(&product_by_weights(WeightFormat::Mlx4, [m, 4096, 4096]), &apple("applegpu_g15g"))
    };
    assert_eq!(names(128), ["matrix_32x64x16_s2", "tile_32x128_split", "tile_32x128"]);
    assert!(names(1).iter().all(|name| name.starts_with("gemv_")), "{:?}", names(1));
}

#[test]
fn a_broadcast_batch_is_one_taller_product() {
    let (a, b) =
        (Layout::contiguous(&[512, 2, 64]).unwrap(), Layout::contiguous(&[64, 1024]).unwrap());
    let problem = problem_of(Float::F32, &a, &b);
    let best = names(&problem, &apple("applegpu_g15g")).remove(0);
    assert_eq!((problem.m(), &*best), (1024, "matrix_64x64x16_s4"));
}

#[test]
fn strict_precision_uses_neither_matrix_units_nor_libraries() {
    let problem =
        Problem { precision: Precision::Strict, ..problem(Float::F32, [1, 99, 99, 99], false) };
    let names = names(&problem, &apple("applegpu_g15g"));
    assert!(names[0].starts_with("tile_"), "{names:?}");
    assert!(!names.iter().any(|name| name.starts_with("matrix") || name.starts_with("mps")));
}

#[test]
fn a_small_device_has_the_kernels_that_fit() {
    let kernels = |max_threads, max_threadgroup_bytes| {
        let device = Description {
            max_threads,
            max_threadgroup_bytes,
            supports_mps: false,
            ..Model::intel().description
        };
        device.kernel_names()
    };
    let tiles =
        |mut names: Vec<String>| names.extract_if(.., |it| it.starts_with("tile")).collect();
    let tiles: Vec<_> = tiles(kernels(64, 16 << 10));
    assert_eq!(tiles, ["tile_32x32", "tile_32x32_split"]);
    assert_eq!(kernels(1024, 0), ["direct_1x4", "direct_4x4"]);
}

#[test]
fn counts_beyond_32_bits_have_kernels() {
    let device = Model::amd().description;
    let best = |sizes| names(&problem(Float::Bf16, sizes, false), &device).remove(0);
    assert!(best([1, 66_000, 66_000, 16]).starts_with("tile_"));
    assert!(best([1 << 32, 1, 1, 2]).starts_with("direct_"));
}

#[test]
fn devices_are_described_and_found_by_kind_not_by_name() {
    let separate_memory = Description { has_unified_memory: false, ..Model::intel().description };
    let descriptions = [Model::amd().description, separate_memory, Model::amd().description];
    let infos = [0, 1, 2].map(|ordinal| descriptions[ordinal].info(ordinal, Some(64)));
    let find = |kind, index| nth_of_kind(&infos.each_ref(), kind, index);
    let found =
        [(Discrete, 0), (Integrated, 0), (Discrete, 1)].map(|(kind, index)| find(kind, index));
    assert_eq!(found.map(Result::unwrap), [0, 1, 2]);
    let absent = find(Integrated, 1).unwrap_err().to_string();
    assert!(absent.ends_with("metal:1 (integrated) or metal:2 (discrete)"), "{absent}");
    assert_eq!(find(Cpu, 0).unwrap_err().kind(), ErrorKind::InvalidArgument);

    let max = apple("applegpu_g15s").info(0, Some(32));
    assert_eq!((&*max.architecture, &*infos[0].architecture), ("apple9-max", "mac2"));
    assert_eq!(
        (max.kind, max.matrix_unit_dtypes),
        (Integrated, vec![DType::F32, DType::F16, DType::Bf16])
    );
    assert!(
        max.limits.contains(&("has_simd_matrices", 1))
            && max.limits.contains(&("registry_id", 0x1_0000_0a01))
    );
    assert!(
        infos[0].limits.contains(&("has_simd_matrices", 0))
            && infos[0].matrix_unit_dtypes.is_empty()
    );
    assert!(infos[1].limits.contains(&("has_float_atomics", 0)));
}

#[test]
fn the_m5_gives_mps_graph_the_products_that_reach_its_tensor_units() {
    let m5 = Model::m5().description;
    let is_first = |problem: &Problem, device: &_| names(problem, device)[0] == "mps_graph";
    let large = problem(Float::Bf16, [1, 2048, 2048, 2048], true);
    let prompt = problem(Float::F16, [1, 128, 4096, 4096], true);
    assert!(is_first(&large, &m5) && is_first(&prompt, &m5));
    assert!(!is_first(&large, &Description { system: (26, 1), ..m5.clone() }));
    let mut activated = large.clone();
    activated.epilogue.activation = Some(Activation::Relu);
    for ours in [
        problem(Float::F32, [1, 2048, 2048, 2048], true),
        problem(Float::F16, [8, 1024, 1024, 1024], true),
        problem(Float::F16, [1, 1, 4096, 4096], true),
        problem(Float::F16, [1, 4, 16_384, 4096], true),
        problem(Float::F16, [1, 512, 64, 64], true),
        Problem { precision: Precision::Strict, ..large },
        activated,
    ] {
        assert!(!is_first(&ours, &m5), "{ours:?}");
    }
}

#[test]
fn a_gpu_without_64_bit_integers_keeps_its_indices_below_2_to_the_31() {
    let with_room = |model: Model| Description { max_buffer_bytes: 8 << 30, ..model.description };
    let [old, new] = [Model::intel(), Model::amd()].map(with_room);
    let in_a_vm = Description { family: Family::Apple(5), ..old.clone() };
    let largest = [&old, &new, &in_a_vm].map(|device| device.hardware().max_buffer_bytes);
    assert_eq!(largest, [2 << 30, 8 << 30, 8 << 30]);
    let repeated = Layout::strided(&[1 << 31], &[0]).unwrap();
    let long = problem_of(Float::F32, &repeated, &repeated);
    assert!(names(&long, &old).is_empty() && !names(&long, &new).is_empty());
}

#[test]
fn only_f16_panels_of_the_matrix_kernel_are_half_the_size() {
    let hardware = Model::apple().description.hardware();
    let bytes = |name: &str| {
        let method = hardware.kernels().find(|it| it.to_string() == name).unwrap().method;
        [Float::F16, Float::F32].map(|input| hardware.fit(method, input).unwrap().shared_bytes())
    };
    assert_eq!([bytes("matrix_64x64x16_s4"), bytes("tile_64x64")], [[4608, 8704], [17_408; 2]]);
}
