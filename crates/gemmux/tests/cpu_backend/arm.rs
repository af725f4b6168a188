//! Arm's matrix instructions. The other tests run their kernels too, wherever the CPU has them, and
//! `.ci/cpu.check` runs these under qemu with several lengths of vector.

use std::arch::asm;

use gemmux::{Activation, Gemm, View, bf16};

use crate::support::{Number, cpu, integers, is_rounding_of, matrices, product_of_integers};

/// Whether the product has this kernel. Only under qemu is that required.
fn has<T: Number>(gemm: &Gemm<'_, T>, kernel: &str) -> bool {
    let like = vec![T::of(0.0); gemm.shape().unwrap().iter().product()];
    let plan = gemm.plan(View::new(&like, gemm.shape().unwrap()).unwrap()).unwrap();
    let exists = plan.candidates().iter().any(|it| it == kernel);
    if !exists {
        assert!(std::env::var_os("GEMMUX_REQUIRE_TOOLS").is_none(), "{kernel} is missing");
        eprintln!("skipped: this CPU has no {kernel}");
    }
    exists
}

fn sme_covers_several_blocks<T: Number>() {
    let device = cpu();
    for [m, n, k] in [[390, 5, 3], [5, 390, 3], [35, 67, 390]] {
        let (a, b) = (integers::<T>(m * k, 1), integers::<T>(k * n, 2));
        let b = matrices(&b, [1, k, n], false).index(0, 0).unwrap();
        let (a, packed) = (matrices(&a, [1, m, k], false), device.pack(b).unwrap());
        let mut exact = product_of_integers([1, m, n, k], [false; 2]);
        exact.iter_mut().for_each(|sum| *sum = (-2.0 * *sum).max(0.0));
        for gemm in [Gemm::new(a, b), Gemm::new(a, &packed)] {
            let gemm = gemm.alpha(-2.0).activation(Activation::Relu).on(&device);
            if has(&gemm, "neon_sme") {
                let c = gemm.kernel("neon_sme").compute().unwrap();
                assert!(is_rounding_of(c.as_slice().unwrap(), &exact), "{} {m}x{n}x{k}", T::DTYPE);
            }
        }
    }
}

#[test]
fn sme_covers_several_blocks_in_each_accumulator() {
    sme_covers_several_blocks::<bf16>();
    sme_covers_several_blocks::<f64>();
}

#[test]
fn sme_saves_the_sums_that_its_caller_left_in_the_unit() {
    let device = cpu();
    let gemm = Gemm::new(&[2.0_f32], &[3.0]).on(&device);
    if !has(&gemm, "neon_sme") {
        return;
    }
    // This is the first row of ZA, and the block by which Arm's convention asks for it to be saved.
    let (row, mut saved) = ([7_u8; 256], [0_u8; 256]);
    let block = [saved.as_mut_ptr() as usize, 1];
    let pending: usize;
    // SAFETY: the CPU has SME, and both arrays hold the longest vector.
    unsafe {
        asm!(
            ".arch_extension sme", "smstart za", "ldr za[w12, 0], [{}]", "msr tpidr2_el0, {}",
            in(reg) &raw const row, in(reg) &raw const block, in("w12") 0,
        );
        assert_eq!(gemm.kernel("neon_sme").compute().unwrap().as_slice().unwrap(), [6.0]);
        asm!(".arch_extension sme", "mrs {}, tpidr2_el0", out(reg) pending);
    }
    assert_eq!((pending, &saved[..16]), (0, &row[..16]));
}

/// qemu's `max` names no maker, and its `neoverse-n2` is one of Arm's own cores.
#[test]
#[cfg(target_os = "linux")]
fn the_mmla_instructions_are_the_default_on_arms_own_cores_alone() {
    use gemmux::{Quantised, WeightFormat};

    let Ok(model) = std::env::var("QEMU_CPU") else { return eprintln!("skipped: it needs qemu") };
    let (device, [m, n, k]) = (cpu(), [256, 256, 256]);
    let (halves, singles) = (integers::<bf16>(m * k, 1), integers::<f32>(n * k, 2));
    let (halves, singles) =
        (View::new(&halves, [m, k]).unwrap(), View::new(&singles, [n, k]).unwrap());
    let weights = Quantised::quantise(singles.into(), WeightFormat::Q4_0).unwrap();
    let dense = Gemm::new(halves, halves).on(&device);
    let by_weights = Gemm::new(singles, weights.t()).precision(gemmux::Precision::Fast).on(&device);
    assert!(has(&dense, "neon_pairs") && has(&by_weights, "neon_i8mm"));
    let chosen = [dense.plan(halves).unwrap().kernel(), by_weights.plan(singles).unwrap().kernel()];
    match model.starts_with("neoverse") {
        true => assert_eq!(chosen, ["neon_pairs", "neon_i8mm"]),
        false => assert_eq!(chosen, ["neon_packed", "neon_int8"]),
    }
}
