//! The choices on described Macs, and the library's conformance. On Linux the system's CBLAS stands
//! in for Accelerate, and checks its arguments as strictly. `.ci/cpu.check` runs SME under qemu.

use std::cell::Cell;
use std::ffi::{c_int, c_uint};
use std::sync::Arc;

use gemmux_microkernels::{InstructionSet, SmeKernel};

use super::accelerate::{Blas, FRAMEWORK, SINGLE_THREADED};
use super::{Accelerate, parts};
use crate::api::Device;
use crate::backend::cpu::machine::Machine;
use crate::backend::cpu::units::Units;
use crate::backend::cpu::{Cores, Cpu};
use crate::backend::{Backend, registry};
use crate::check::Check;
use crate::format::Float;
use crate::problem::Problem;
use crate::{Activation, ErrorKind, Gemm, Precision, View, with_num_threads};

const PATH: &str = if cfg!(target_os = "macos") { FRAMEWORK } else { "libblas.so.3" };

thread_local! {
    /// This thread's setting, and how often it has been made single-threaded.
    static THREADING: Cell<(c_uint, usize)> = const { Cell::new((0, 0)) };
}

extern "C" fn get_threading() -> c_uint {
    THREADING.get().0
}

extern "C" fn set_threading(threading: c_uint) -> c_int {
    THREADING.set((threading, THREADING.get().1 + usize::from(threading == SINGLE_THREADED)));
    0
}

static MACOS_15: Accelerate = Accelerate::new(|| {
    let mut blas = Blas::open(PATH)?;
    blas.threading = Some((get_threading, set_threading));
    Ok(blas)
});
static MACOS_14: Accelerate = Accelerate::new(|| {
    let mut blas = Blas::open(PATH)?;
    blas.threading = None;
    Ok(blas)
});
static MISSING: Accelerate = Accelerate::new(|| Blas::open("/no/such/library"));
static NEVER_RUN: SmeKernel = SmeKernel { side: || unreachable!(), multiply: |_| unreachable!() };

fn has_blas() -> bool {
    let outcome = MACOS_15.blas().map(drop).inspect_err(|cause| eprintln!("skipped: {cause}"));
    assert!(outcome.is_ok() || std::env::var_os("GEMMUX_REQUIRE_TOOLS").is_none());
    outcome.is_ok()
}

/// A CPU whose vectors are as wide as NEON's.
fn cpu_with(units: Units) -> Arc<dyn Backend> {
    let mut sets = InstructionSet::available(0);
    sets.retain(|set| set.kernels(Float::F32.into()).lanes == 4);
    let cores = Cores { sets, machine: Machine { units, ..Machine::detect() } };
    let info = registry::cpu().unwrap().info().clone();
    Arc::new(Cpu { info, cores: Box::leak(Box::new(cores)) })
}

fn m1(library: &'static Accelerate) -> Units {
    Units { accelerate: Some(library), is_apple: true, ..Units::default() }
}

#[test]
fn the_library_conforms() {
    if has_blas() {
        let check = Check::of(cpu_with(m1(&MACOS_15))).kernel("accelerate");
        let report = check.at_most(2_000_000).run().unwrap();
        assert!(report.passed() && report.cases > 200, "{report}");
    }
}

#[test]
fn a_unit_is_the_default_only_where_it_wins_and_keeps_the_promises() {
    if !has_blas() {
        return;
    }
    let with_sme = |units| Units { sme: [Some(&NEVER_RUN); 2], ..units };
    let machines = [
        m1(&MACOS_15),
        with_sme(m1(&MACOS_15)),
        m1(&MACOS_14),
        Units { is_apple: false, ..m1(&MACOS_15) },
        with_sme(Units::default()),
    ]
    .map(cpu_with);
    let plain = Problem::plain;
    let strict = |input| Problem { precision: Precision::Strict, ..plain(input, [1024; 3]) };
    for (problem, on_m1, on_m4) in [
        (plain(Float::F32, [128; 3]), "accelerate", "accelerate"),
        (plain(Float::F64, [2048; 3]), "accelerate", "accelerate"),
        (plain(Float::Bf16, [2048; 3]), "accelerate", "accelerate"),
        (strict(Float::F32), "", "sme"),
        (strict(Float::F64), "", ""),
        (plain(Float::F32, [32; 3]), "", ""),
        (plain(Float::F32, [8, 4096, 4096]), "", ""),
    ] {
        let units = machines.each_ref().map(|cpu| {
            let best = cpu.candidates(&problem).remove(0).name;
            ["accelerate", "sme"].into_iter().find(|unit| best.ends_with(unit)).unwrap_or("")
        });
        assert_eq!(units, [on_m1, on_m4, "", "", ""], "{problem:?}");
    }
}

#[test]
fn a_plain_call_takes_the_library_on_our_threads_and_in_the_default_mode_only() {
    if !has_blas() {
        return;
    }
    let (device, [m, n, k]) = (Device::of(&cpu_with(m1(&MACOS_15))), [513, 530, 300]);
    let mut random = fastrand::Rng::with_seed(22);
    let values = Vec::from_iter((0..n * k).map(|_| f32::from(random.i8(-3..4))));
    let (a, b) =
        (View::new(&values[..m * k], [m, k]).unwrap(), View::new(&values, [k, n]).unwrap());
    let packed = device.pack(b).unwrap();
    let layer = |product: Gemm<'_, f32>| {
        let product = product.on(&device).bias(&values[..n]).activation(Activation::Relu);
        let before = THREADING.get().1;
        let c = with_num_threads(1, || product.compute().unwrap().into_vec().unwrap());
        (c, THREADING.get().1 - before)
    };
    let (right, calls) = layer(Gemm::new(a, b).precision(Precision::Strict));
    assert_eq!(calls, 0);
    assert!(layer(Gemm::new(a, b)) == (right.clone(), 4));
    assert!(layer(Gemm::new(a, &packed)) == (right.clone(), 8));
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    assert!(crate::host::float::flushing(|| layer(Gemm::new(a, b))) == (right, 0));
    assert_eq!(get_threading(), 0, "the caller's setting is restored");
}

#[test]
fn a_missing_library_is_an_error_only_when_it_is_named() {
    let (device, ones) = (Device::of(&cpu_with(m1(&MISSING))), [1.0_f32; 64 * 64]);
    let square = View::new(&ones, [64, 64]).unwrap();
    let product = Gemm::new(square, square).on(&device);
    assert_eq!(product.compute().unwrap().as_slice().unwrap(), [64.0; 64 * 64]);
    let failure = product.kernel("accelerate").compute().unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::DeviceUnavailable, "{failure}");
}

#[test]
fn blocks_cover_an_axis_and_none_is_thin() {
    for len in 1..3000 {
        let (count, part) = parts(len, 256);
        assert_eq!((part(0).start, part(count - 1).end), (0, len));
        assert!((0..count).all(|it| (len.min(65)..=256).contains(&part(it).len())), "{len}");
    }
}
