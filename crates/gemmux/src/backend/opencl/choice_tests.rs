//! The choice of kernels on described devices.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::WeightFormat;
use crate::backend::Ranking;
use crate::backend::ranking::{Ranked, rank};
use crate::backend::shader::tests::product_by_weights;
use crate::backend::shader::vendor::Vendor;
use crate::backend::shader::{Hardware, LaunchLimit};
use crate::format::Float;
use crate::problem::{Alignment, Options, Problem, Role, Signature, result_layout};
use crate::tensor::Layout;

/// What a driver reports. The limits are in threads, KiB and MiB.
#[derive(Clone, Copy, Debug)]
struct Device {
    vendor: Vendor,
    chip: &'static str,
    compute_units: usize,
    megahertz: u32,
    limits: [usize; 3],
}

const fn device(
    vendor: Vendor,
    compute_units: usize,
    megahertz: u32,
    limits: [usize; 3],
) -> Device {
    Device { vendor, chip: "sm_90", compute_units, megahertz, limits }
}

const H100: Device = device(Vendor::Nvidia, 132, 1980, [1024, 48, 2048]);
const RADEON: Device = device(Vendor::Amd, 60, 2100, [256, 64, 2048]);
const ARC: Device = device(Vendor::Intel, 512, 2400, [1024, 64, 2048]);
const MOBILE: Device = device(Vendor::Other, 2, 600, [64, 8, 16]);
/// The least that OpenCL allows.
const MINIMAL: Device = device(Vendor::Other, 1, 300, [1, 1, 1]);
const ALL: [Device; 5] = [H100, RADEON, ARC, MOBILE, MINIMAL];

impl Device {
    fn hardware(self) -> Hardware {
        let [threads, kib, mib] = self.limits;
        let limits = [threads, kib << 10, mib << 20];
        self.vendor.hardware(self.chip, self.compute_units, self.megahertz, limits)
    }

    fn best(self, dtype: Float, sizes: [usize; 4]) -> Ranked<Hardware> {
        rank(&self.hardware(), &problem(dtype, sizes, false)).remove(0)
    }
}

fn problem(input: Float, [batch, m, n, k]: [usize; 4], b_is_transposed: bool) -> Problem {
    let a = &Layout::contiguous(&[batch, m, k]).unwrap();
    let b = &match b_is_transposed {
        true => Layout::contiguous(&[batch, n, k]).unwrap().transposed(),
        false => Layout::contiguous(&[batch, k, n]).unwrap(),
    };
    let c = &result_layout(a.shape(), b.shape()).unwrap();
    let [a, b, c] = [a, b, c].map(|layout| (input.dtype(), layout));
    Problem::new(
        Signature {
            a,
            b,
            c,
            bias: None,
            alignment: Alignment::FULL,
            quantised: [None; 2],
            conjugated: [false; 3],
        },
        &Options::PLAIN,
    )
    .unwrap()
}

fn best(device: &Device, sizes: [usize; 4]) -> String {
    rank(&device.hardware(), &problem(Float::F32, sizes, true))[0].kernel.to_string()
}

#[test]
fn large_products_get_a_large_tile_that_the_registers_hold() {
    let chosen = ALL.map(|hardware| best(&hardware, [1, 4096, 4096, 4096]));
    assert_eq!(chosen, ["tile_64x128", "tile_128x128", "tile_64x64", "tile_32x32", "direct_4x4"]);
}

#[test]
fn each_kind_of_shape_gets_its_kind_of_kernel() {
    for hardware in [H100, RADEON, ARC] {
        let best = |sizes| best(&hardware, sizes);
        assert!(best([1, 1, 5000, 5000]).starts_with("gemv_1x4"), "{hardware:?}");
        assert!(best([1, 5000, 1, 5000]).starts_with("gemv_1x4"), "{hardware:?}");
        assert!(best([200, 1, 3000, 128]).starts_with("gemv_1x4"), "{hardware:?}");
        assert!(best([1, 50, 60, 300_000]).ends_with("_split"), "{hardware:?}");
        assert!(best([500_000, 3, 3, 3]).starts_with("direct_"), "{hardware:?}");
    }
}

#[test]
fn kernels_decode_weights_themselves_for_few_rows() {
    for hardware in [H100, RADEON, ARC].map(Device::hardware) {
        for (format, m, kernel) in [
            (WeightFormat::Q4_K, 1, Some("gemv_1x4")),
            (WeightFormat::Q4_K, 4, Some("gemv_4x4")),
            (WeightFormat::Q4_K, 256, Some("tile_32x128")),
            (WeightFormat::Q4_K, 257, None),
            // This example has permuted columns.
            (WeightFormat::Gptq4, 16, Some("gemv_4x4")),
            (WeightFormat::Gptq4, 17, None),
        ] {
            let problem = product_by_weights(format, [m, 4096, 14_336]);
            for (problem, role) in [(problem.transposed(), Role::A), (problem, Role::B)] {
                let best = rank(&hardware, &problem).first().map(|it| it.kernel.method.to_string());
                assert_eq!(best.as_deref(), kernel, "{problem} on {hardware:?}");
                assert_eq!(hardware.reads(&problem, role), kernel.is_some());
            }
        }
    }
}

#[test]
fn f64_is_priced_at_the_chips_own_rate() {
    let slowdown = |device, chip| {
        let seconds = |dtype| Device { chip, ..device }.best(dtype, [1, 4096, 4096, 4096]).seconds;
        seconds(Float::F64) / seconds(Float::F32)
    };
    for (hardware, chip, range) in [
        (H100, "sm_90", 1.5..3.0),
        (H100, "sm_89", 30.0..64.0),
        (RADEON, "gfx90a:sramecc+:xnack-", 1.5..3.0),
        (RADEON, "gfx1030", 8.0..16.0),
        (RADEON, "gfx1100", 16.0..32.0),
        (ARC, "Intel(R) Arc(TM) B580 Graphics", 6.0..16.0),
    ] {
        let slowdown = slowdown(hardware, chip);
        assert!(range.contains(&slowdown), "{chip}: {slowdown}");
    }
}

#[test]
fn a_device_that_reports_no_clock_is_priced_near_its_real_speed() {
    for real in [RADEON, ARC, MOBILE] {
        let seconds = |megahertz| {
            Device { megahertz, ..real }.best(Float::F32, [1, 4096, 4096, 4096]).seconds
        };
        for megahertz in [0, 1] {
            assert!(
                (1.0..3.0).contains(&(seconds(megahertz) / seconds(real.megahertz))),
                "{real:?}"
            );
        }
    }
}

#[test]
fn ordinary_products_on_an_h100_are_one_launch() {
    for sizes in [[1, 4096, 4096, 4096], [1, 8192, 8192, 8192], [1, 64, 64, 1 << 22]] {
        let plan = H100.best(Float::F32, sizes).config;
        assert_eq!(LaunchLimit::new(&H100.hardware(), &plan), LaunchLimit::NONE, "{plan:?}");
        assert!(sizes[3] > 4096 || !plan.program.sums_in_blocks, "{plan:?}");
    }
}

#[test]
fn no_launch_comes_near_a_watchdogs_limit() {
    let shapes = [[1, 16_384, 16_384, 16_384], [1, 1, 1, 1 << 31], [1, 2048, 2048, 1 << 22]];
    for sizes in shapes.into_iter().chain([[1 << 24, 4, 4, 64], [1, 3, 1 << 16, 1 << 18]]) {
        let problem = problem(Float::F32, sizes, false);
        for hardware in ALL.map(Device::hardware) {
            for Ranked { config: plan, seconds, .. } in rank(&hardware, &problem) {
                let limit = LaunchLimit::new(&hardware, &plan);
                let launches = plan.groups().div_ceil(limit.groups)
                    * plan.part_len().div_ceil(limit.chunk_len);
                assert!(seconds / launches as f64 <= 0.11, "{hardware:?}: {plan:?}");
                assert!(limit.carry_bytes <= hardware.max_buffer_bytes);
            }
        }
    }
}

#[test]
fn candidates_state_their_order_of_summation() {
    let order = |name: &str, sizes| {
        let candidates = H100.hardware().candidates(&problem(Float::F32, sizes, true), None);
        candidates.into_iter().find(|candidate| candidate.name == name).unwrap().sum_order
    };
    assert_eq!(order("tile_64x64", [1, 512, 512, 4096]).to_string(), "fma");
    assert_eq!(order("tile_64x64", [1, 512, 512, 4097]).to_string(), "fma, blocks of 4096 terms");
    assert_eq!(order("gemv_1x4", [1, 1, 64, 4096]).lanes, 128);
    assert!(order("tile_32x32_split", [1, 32, 32, 4096]).part_len.is_some_and(|len| len <= 2048));
}

fn size(bits: u32) -> impl Strategy<Value = usize> {
    (0..=bits).prop_flat_map(|bits| 1_usize << bits >> 1..=1 << bits).prop_map(|size| size.max(1))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_choice_is_within_the_limits(
        sizes in [size(12), size(15), size(15), size(18)],
        dtype in prop::sample::select(Float::ALL),
        b_is_transposed: bool,
    ) {
        let problem = problem(dtype, sizes, b_is_transposed);
        for hardware in ALL.map(Device::hardware) {
            let (ranked, names) = (rank(&hardware, &problem), hardware.kernel_names());
            prop_assert!(ranked.iter().any(|it| it.kernel.to_string() == "direct_1x4"));
            for Ranked { config: plan, seconds, .. } in ranked {
                prop_assert!(names.contains(&plan.name()) && seconds.is_finite());
                let reduce = plan.split.map(|split| (split.reduce, split.reduce_lanes));
                for (program, lanes) in reduce.into_iter().chain([(plan.program, plan.lanes)]) {
                    prop_assert!(program.threads <= hardware.max_group_threads);
                    prop_assert!(program.shared_bytes() <= hardware.max_shared_bytes);
                    prop_assert!(program.threads.is_multiple_of(lanes));
                }
                let Some(split) = plan.split else { continue };
                prop_assert!(plan.parts_bytes() <= hardware.max_buffer_bytes.min(64 << 20));
                prop_assert_eq!(problem.k().div_ceil(plan.part_len()), split.k.parts);
            }
        }
    }
}
