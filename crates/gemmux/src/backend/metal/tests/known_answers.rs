//! The known-answer tests of kernels, conversions and libraries.

use half::f16;

use super::Model;
use crate::backend::known_answer::examples::any_problem;
use crate::backend::metal::emulator::has_clang;
use crate::backend::metal::library::{Library, LibraryCall};
use crate::format::Float;
use crate::{Gemm, View};

#[test]
fn a_library_accepts_the_product_that_tests_it() {
    let (device, mut random) = (Model::apple().description, fastrand::Rng::with_seed(15));
    for _ in 0..3000 {
        let problem = any_problem(&mut random, &[Float::F32, Float::F16, Float::Bf16]);
        for real in Library::ALL.iter().filter_map(|&it| LibraryCall::new(it, &problem, &device)) {
            let small = LibraryCall::new(real.library, &real.known_problem(), &device);
            let small = small.unwrap_or_else(|| panic!("{real:?}"));
            assert!(small.problem.operations() < 2e7, "{small:?}");
            assert_eq!(small.problem.output, problem.output);
        }
    }
}

#[test]
fn a_fault_in_one_program_sets_only_that_aside() {
    if !has_clang() {
        return;
    }
    let fault = ("to_f16(value);", "to_f16(TILE_M == 1 ? -value : value);");
    let gpu = Model::apple().with(|model| model.traits.edit = Some(fault)).start();
    let single = Gemm::new(&[-1.0_f32], &[2.0]).on(&gpu.device).kernel("direct_1x4");
    assert_eq!(single.compute().unwrap().as_slice().unwrap(), [-2.0]);
    let half = Gemm::new(&[f16::ONE], &[f16::ONE]).on(&gpu.device);
    let refusal = half.clone().kernel("direct_1x4").compute().unwrap_err().to_string();
    assert!(refusal.ends_with("known f16 product wrong"), "{refusal}");
    assert_eq!(half.compute().unwrap().as_slice().unwrap(), [f16::ONE]);
}

#[test]
fn the_pipeline_that_is_tested_is_the_one_that_runs() {
    if !has_clang() {
        return;
    }
    let (gpu, ones) = (Model::apple().start(), [f16::ONE; 64 * 64]);
    let square = View::new(&ones, [64, 64]).unwrap();
    let first_use = || {
        let product = Gemm::new(square, square.t()).bias(&ones[..64]).on(&gpu.device);
        let c = product.kernel("matrix_32x32x16_s4").compute().unwrap();
        assert_eq!(c.as_slice().unwrap(), [f16::from_f32(65.0); 64 * 64]);
    };
    assert_eq!(gpu.rise(|counts| &counts.pipelines, first_use), 1);
}
