//! Tests on a real OpenCL device. The conformance suite runs on each one too, in `check::tests`.

use std::path::Path;
use std::sync::Arc;

use super::driver::{Description, list_devices};
use super::installed::{Library, Need, libraries};
use crate::backend::Backend;
use crate::backend::known_answer::Policy;
use crate::backend::shader::tests::{
    converts_every_format, dequantises_every_encoding, multiplies_by_weights,
};
use crate::check::Check;
use crate::{
    Activation, Device, ErrorKind, Gemm, Quantised, ResultOf, Tensor, View, WeightFormat, bf16, f16,
};

pub(super) fn all_libraries() -> Vec<Library> {
    [Need::Always, Need::AsFallback, Need::Never].map(libraries).concat()
}

pub(super) fn all_devices() -> impl Iterator<Item = Result<Description, String>> {
    list_devices(&all_libraries()).into_iter()
}

pub(super) fn skip(reason: &str) {
    assert!(std::env::var_os("GEMMUX_REQUIRE_TOOLS").is_none(), "{reason}");
    eprintln!("skipped: {reason}");
}

pub(super) fn first_description() -> Option<Description> {
    let description = all_devices().flatten().next();
    if description.is_none() {
        skip("there is no OpenCL device");
    }
    description
}

/// The first device, as `change` makes it out to be.
fn first_device(change: impl FnOnce(&mut Description)) -> Option<Arc<dyn Backend>> {
    let mut description = first_description()?;
    description.policy = Policy::Trust;
    change(&mut description);
    Some(description.into_device(0))
}

fn open(change: impl FnOnce(&mut Description)) -> Option<Device> {
    first_device(change).as_ref().map(Device::of)
}

#[test]
fn a_small_device_conforms() {
    let shrink = |it: &mut Description| {
        (it.hardware.max_group_threads, it.hardware.max_shared_bytes) = (96, 6 << 10);
        it.policy = Policy::Test { cache: None };
    };
    let Some(device) = first_device(shrink) else { return };
    let check = Check::of(device).dtype(crate::DType::F32).few_encodings();
    let report = check.quick(true).at_most(1 << 20).run().unwrap();
    assert!(report.passed(), "{report}");
}

/// This device is the test's own, so it gets the cases with bad indices too.
#[test]
fn grouped_products_conform_without_a_loop_on_the_host() {
    let Some(device) = first_device(|it| it.policy = Policy::Test { cache: None }) else { return };
    let check = Check::of(device).dtype(crate::DType::Bf16).few_encodings();
    for group in ["grouped", "gated"] {
        let report = check.clone().case(group).run().unwrap();
        let has_looped = report.kernels.iter().any(|it| it.name == "loop");
        assert!(report.passed() && has_looped == (group == "gated"), "{report}");
    }
}

#[test]
#[ignore = "slow: see .ci/opencl.check"]
fn the_whole_suite_passes_with_a_few_encodings() {
    let report = Check::new(&Device::open("opencl").unwrap())
        .unwrap()
        .sharing_the_device()
        .few_encodings()
        .run()
        .unwrap();
    assert!(report.passed(), "{report}");
    eprintln!("{}", report.summary());
}

#[test]
fn a_kernel_that_fails_to_build_gives_way() {
    let break_all = |it: &mut Description| it.planted_fault = Some(["Acc4 widen(", "Acc4 ("]);
    let Some(broken) = open(break_all) else { return };
    let ones = Tensor::from_vec(vec![1.0_f32; 512 * 512], [512, 512]).unwrap();
    let refusal = Gemm::new(&ones, &ones).on(&broken).compute().unwrap_err().to_string();
    assert!(refusal.contains("failed to build tile_") && refusal.contains("error"), "{refusal}");

    let Some(device) = open(|it| it.planted_fault = Some(["void store_panel(", "void ("])) else {
        return;
    };
    let product = Gemm::new(&ones, &ones).on(&device);
    let plan = product.plan(&ones).unwrap();
    let best = &plan.candidates()[0];
    assert!(best.starts_with("tile_") && plan.kernel().starts_with("direct_"), "{plan}");
    assert!(product.compute().unwrap().to_vec().unwrap().iter().all(|&sum| sum == 512.0));
    assert!(product.kernel(best).compute().is_err());
}

/// A device in a new process, whose compiler makes a mistake.
fn miscompiling(fault: [&'static str; 2], cache: &Path) -> Option<Device> {
    open(|it| {
        it.planted_fault = Some(fault);
        it.policy = Policy::Test { cache: Some(cache.into()) };
    })
}

#[test]
fn a_kernel_that_gets_its_known_answer_wrong_gives_way() {
    let cache = tempfile::tempdir().unwrap();
    let ones = Tensor::from_vec(vec![1.0_f32; 64 * 64], [64, 64]).unwrap();
    let mut logs = Vec::new();
    for _process in 0..2 {
        let fault = ["stage ^= STAGE_LEN;", "acc.sums[0][1].z = 0;"];
        let Some(device) = miscompiling(fault, cache.path()) else { return };
        let product = Gemm::new(&ones, &ones).on(&device);
        let plan = product.plan(&ones).unwrap();
        let best = &plan.candidates()[0];
        assert!(best.starts_with("tile_") && !plan.kernel().starts_with("tile_"), "{plan}");
        assert_eq!(product.compute().unwrap().to_vec().unwrap(), [64.0; 64 * 64]);
        let refusal = product.kernel(best).compute().unwrap_err().to_string();
        let expected = format!("opencl:0 has set its kernel {best} aside: it got");
        assert!(refusal.starts_with(&expected), "{refusal}");
        logs.push(std::fs::read_to_string(cache.path().join("known-answers.txt")).unwrap());
    }
    assert!(logs[0].contains("wrong") && logs[0] == logs[1], "{logs:?}");
}

#[test]
fn known_answers_reach_the_edges_the_epilogue_and_every_pass() {
    let cache = tempfile::tempdir().unwrap();
    for (kernel, k, fault) in [
        ("direct_1x4", 1, ["if (count > 2) value.z", "if (count > 3) value.z"]),
        ("direct_1x4", 1, ["if (count > 1) to[stride]", "if (count > 0) to[stride]"]),
        ("direct_1x4", 1, ["if (params->c.is_read) {", "if (true) {"]),
        ("direct_1x4", 1, ["erfc(", "erf("]),
        (
            "direct_1x4",
            1,
            ["return bits;\n#endif", "return as_float4(as_int4(bits) & -8192);\n#endif"],
        ),
        ("direct_1x4", 5000, ["params->chunk_start == 0 ?", "true ?"]),
        ("gemv_1x4_split", 64, ["first + part * params.part_stride, 1", "first, 1"]),
    ] {
        let Some(device) = miscompiling(fault, cache.path()) else { return };
        let ones = vec![1.0_f32; k];
        let outcome = Gemm::new(&ones[..], &ones[..]).on(&device).kernel(kernel).compute();
        let refusal = outcome.err().map(|cause| cause.to_string()).unwrap_or_default();
        assert!(refusal.ends_with("known f32 product wrong"), "{fault:?}: {refusal}");
    }
}

#[test]
fn a_known_answer_reaches_the_second_block_of_a_launch() {
    let cache = tempfile::tempdir().unwrap();
    let fault = ["steps += steps_left;", "if (steps > 0) k_left = 0; steps += steps_left;"];
    let Some(device) = miscompiling(fault, cache.path()) else { return };
    let ([m, n, k], kernel) = ([64, 128, 20_001], "tile_64x128");
    let ones = vec![1.0_f32; k * n];
    let (a, b) = (View::new(&ones[..m * k], [m, k]).unwrap(), View::new(&ones, [k, n]).unwrap());
    let outcome = Gemm::new(a, b).on(&device).kernel(kernel).compute();
    let refusal = outcome.err().map(|cause| cause.to_string()).unwrap_or_default();
    assert!(refusal.ends_with("known f32 product wrong"), "{refusal}");
}

#[test]
fn the_suite_notices_a_lost_tail_and_a_long_sum() {
    let faults = [
        ("tails", ["LITERAL(0.5) * erfc(", "LITERAL(0.5) - LITERAL(0.5) * erf("]),
        ("f32-deep/0", ["% (BLOCK_TERMS / TILE_K) == 0", "== 0"]),
    ];
    for (cases, fault) in faults {
        let report = |fault| {
            let device = first_device(|it| {
                // Chunks of k would be blocks too.
                (it.planted_fault, it.hardware.seconds_per_launch) = (fault, f64::INFINITY);
            })?;
            let check = Check::of(device).dtype(crate::DType::F32).case(cases).kernel("direct_4x4");
            Some(check.at_most(1 << 25).run().unwrap())
        };
        let Some((sound, faulty)) = report(None).zip(report(Some(fault))) else { return };
        assert!(sound.passed(), "{sound}");
        assert!(faulty.to_string().contains("elements are wrong"), "{faulty}");
    }
}

#[test]
fn a_loop_for_each_block_changes_no_bit() {
    let flat = open(|it| it.planted_fault = Some(["#define NESTS_BLOCKS", ""]));
    let Some((nested, flat)) = open(|_| ()).zip(flat) else { return };
    let ([m, n, k], mut random) = ([64, 128, 20_001], fastrand::Rng::with_seed(1));
    let values: Vec<f32> = (0..k * (m + n)).map(|_| random.f32()).collect();
    let (a, b) = values.split_at(m * k);
    let (a, b) = (View::new(a, [m, k]).unwrap(), View::new(b, [k, n]).unwrap());
    for kernel in ["tile_64x128", "tile_128x128"] {
        let product = Gemm::new(a, b).kernel(kernel);
        let [nested, flat] = [&nested, &flat]
            .map(|device| product.clone().on(device).compute().unwrap().to_vec().unwrap());
        assert!(nested == flat, "{kernel}");
    }
}

#[test]
fn cutting_a_product_into_launches_changes_no_bit() {
    let cut =
        |seconds| open(|it| (it.hardware.cores, it.hardware.seconds_per_launch) = (1, seconds));
    let Some((whole, chunked)) = cut(f64::INFINITY).zip(cut(0.0)) else { return };
    let mut random = fastrand::Rng::with_seed(1);
    let values: Vec<f32> = (0..1 << 22).map(|_| random.f32()).collect();
    for (kernel, [m, n, k]) in [
        ("tile_64x128", [33, 300, 9000]),
        ("tile_64x128", [33, 130, 20_001]),
        ("tile_32x32_split", [9, 33, 70_001]),
        ("gemv_4x4", [3, 5, 600_001]),
        ("direct_4x4", [50, 250, 8193]),
    ] {
        let a = View::new(&values[..m * k], [m, k]).unwrap();
        let b = View::new(&values[values.len() - k * n..], [k, n]).unwrap();
        let product = Gemm::new(a, b).bias(&values[..n]).kernel(kernel);
        let [whole, chunked] = [&whole, &chunked]
            .map(|device| product.clone().on(device).compute().unwrap().to_vec().unwrap());
        assert!(whole == chunked, "{kernel}");
    }
}

#[test]
fn conversions_are_exact_however_they_are_cut_into_launches() {
    let cut = |it: &mut Description| {
        (it.hardware.cores, it.hardware.seconds_per_launch) = (1, 0.0);
        it.policy = Policy::Test { cache: None };
    };
    let Some(device) = first_device(cut) else { return };
    converts_every_format(&*device, 1 << 16);
    dequantises_every_encoding(&*device, 150);
}

#[test]
fn a_conversion_that_loses_subnormals_is_set_aside() {
    let cache = tempfile::tempdir().unwrap();
    let fault = ["exponent != 0 || fraction != 0", "exponent != 0"];
    let Some(device) = miscompiling(fault, cache.path()) else { return };
    let refusal = Gemm::mixed(&[1.0_f32], &[f16::ONE]).on(&device).compute().unwrap_err();
    assert!(refusal.to_string().ends_with("known conversion to f32 wrong"), "{refusal}");
}

#[test]
fn a_decoder_that_gets_its_known_answer_wrong_is_set_aside() {
    let cache = tempfile::tempdir().unwrap();
    let fault = ["position / SUPER_GROUP_LEN", "0u"];
    let Some(device) = miscompiling(fault, cache.path()) else { return };
    let weights = Quantised::from_blocks(WeightFormat::Q4_K, &[0; 144], [1, 256]).unwrap();
    let (weights, ones) = (weights.to(&device).unwrap(), vec![1.0_f32; 300 * 256]);
    for (rows, kernel, reason) in
        [(1, "gemv_1x4", "known f32 product wrong"), (300, "direct_1x4", "weights wrong in f32")]
    {
        let a = View::new(&ones[..rows * 256], [rows, 256]).unwrap();
        let refusal = Gemm::new(a, weights.t()).kernel(kernel).compute().unwrap_err();
        assert!(refusal.to_string().ends_with(reason), "{refusal}");
    }
}

#[test]
fn the_largest_allocation_is_usable_and_no_more() {
    let Some(device) = open(|it| it.hardware.max_buffer_bytes = 4100) else { return };
    assert_eq!(device.zeros::<f32>([1025]).unwrap().to_vec().unwrap(), [0.0; 1025]);
    let refusal = device.zeros::<f32>([1026]).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::OutOfMemory);
    assert!(refusal.to_string().contains("at most 4100 bytes"), "{refusal}");
}

/// A matrix of small integers whose last element is the last of its allocation.
struct AtTheEnd<T: ResultOf<T>> {
    tensor: Tensor<T>,
    shape: [usize; 2],
    strides: [isize; 2],
    offset: usize,
}

impl<T: ResultOf<T> + From<i8>> AtTheEnd<T> {
    fn new(device: &Device, shape @ [rows, cols]: [usize; 2], is_transposed: bool) -> Self {
        // The pool rounds no such size up.
        let len = (rows * cols).next_power_of_two().max(256);
        let values: Vec<T> = (0..len).map(|index| T::from((index * 7 % 5) as i8 - 2)).collect();
        let strides = if is_transposed { [1, rows as isize] } else { [cols as isize, 1] };
        Self { tensor: device.upload(&values).unwrap(), shape, strides, offset: len - rows * cols }
    }

    fn view(&self) -> View<'_, T> {
        self.tensor.strided(self.shape, self.strides, self.offset).unwrap()
    }
}

/// Without a kernel's name, the device chooses.
fn multiply<T: ResultOf<T> + From<i8>>(
    device: &Device,
    kernel: Option<&str>,
    [m, n, k]: [usize; 3],
    [a_is_transposed, b_is_transposed, is_fused]: [bool; 3],
) -> Vec<T> {
    let a = AtTheEnd::<T>::new(device, [m, k], a_is_transposed);
    let b = AtTheEnd::<T>::new(device, [k, n], b_is_transposed);
    let bias = AtTheEnd::<T>::new(device, [1, n], false);
    let mut c = AtTheEnd::<T>::new(device, [m, n], false);
    let mut product = Gemm::new(a.view(), b.view());
    if is_fused {
        product = product.beta(2.0).bias(bias.view()).activation(Activation::Relu);
    }
    if let Some(kernel) = kernel {
        product = product.kernel(kernel);
    }
    product.write_to(c.tensor.strided_mut(c.shape, c.strides, c.offset).unwrap()).unwrap();
    c.tensor.to_vec().unwrap()
}

/// Each kernel on a ragged product with an epilogue, and on whole blocks over three steps of k.
fn run_each_kernel<T: ResultOf<T> + From<i8>>(backend: &Arc<dyn Backend>, layout: [bool; 2]) {
    let (device, cpu) = (Device::of(backend), Device::open("cpu").unwrap());
    for kernel in backend.kernels() {
        let block = kernel.split('_').nth(1).and_then(|block| block.split_once('x')).unwrap();
        let whole = [block.0.parse().unwrap(), block.1.parse::<usize>().unwrap().max(8), 40];
        let [a, b] = layout;
        for (sizes, form) in [([3, 13, 19], [a, b, true]), (whole, [!a, !b, false])] {
            let found = multiply::<T>(&device, Some(&kernel), sizes, form);
            assert_eq!(found, multiply::<T>(&cpu, None, sizes, form), "{kernel} on {sizes:?}");
        }
    }
}

#[test]
#[ignore = "it is for Oclgrind, which reports races and bad accesses: see .ci/opencl.check"]
fn every_kernel_at_the_ends_of_its_buffers() {
    let device = first_device(|_| {}).unwrap();
    assert!(device.kernels().contains(&"tile_128x128_split".into()));
    run_each_kernel::<f32>(&device, [false, false]);
    run_each_kernel::<f64>(&device, [false, true]);
    run_each_kernel::<f16>(&device, [true, false]);
    run_each_kernel::<bf16>(&device, [true, true]);
    converts_every_format(&*device, 256);

    let chunked = open(|it| it.hardware.seconds_per_launch = 0.0).unwrap();
    let cpu = Device::open("cpu").unwrap();
    for (kernel, sizes) in [("direct_1x4", [2, 5, 4100]), ("tile_32x32", [6, 6, 4100])] {
        let found = multiply::<f32>(&chunked, Some(kernel), sizes, [true; 3]);
        assert_eq!(found, multiply::<f32>(&cpu, None, sizes, [true; 3]), "{kernel}");
    }
}

#[test]
#[ignore = "it is for Oclgrind too"]
fn quantised_weights_at_the_ends_of_their_buffers() {
    let device = first_device(|_| {}).unwrap();
    dequantises_every_encoding(&*device, 19);
    multiplies_by_weights(&*device);
}

#[test]
#[ignore = "it plants a race for Oclgrind to report: see .ci/opencl.check"]
fn a_kernel_without_barriers() {
    let device = open(|it| it.planted_fault = Some(["BARRIER();", ""])).unwrap();
    let racing = multiply::<f32>(&device, Some("gemv_1x4"), [1, 4, 64], [false; 3]);
    assert_eq!(racing.len(), 256);
}
