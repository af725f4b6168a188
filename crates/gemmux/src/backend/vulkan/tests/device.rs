//! Tests on a real Vulkan device. CI runs them apart, under the validation layers, because lavapipe
//! compiles too slowly to join the tests that take every device.

use std::ffi::c_void;
use std::sync::Arc;
use std::{fs, mem};

use ash::vk;
use gemmux_spirv::FloatControl;

use super::skip;
use crate::backend::Backend;
use crate::backend::known_answer::Policy;
use crate::backend::shader::tests::{converts_every_format, dequantises_every_encoding};
use crate::backend::shader::vendor::Vendor;
use crate::backend::vulkan::driver::{Physical, list_devices};
use crate::check::Check;
use crate::{DType, Device, ErrorKind, Gemm, View, f16};

/// The first device, as `change` makes it out to be.
fn first_device(change: impl FnOnce(&mut Physical)) -> Arc<dyn Backend> {
    let mut physical = list_devices().unwrap().swap_remove(0).unwrap();
    physical.policy = Policy::Trust;
    change(&mut physical);
    physical.into_device(0)
}

fn open(change: impl FnOnce(&mut Physical)) -> Device {
    Device::of(&first_device(change))
}

#[test]
#[ignore = "see .ci/vulkan.check"]
fn the_quick_suite_passes_on_every_kernel() {
    let device = first_device(|it| it.policy = Policy::Test { cache: None });
    let report = Check::of(device).quick(true).few_encodings().run().unwrap();
    assert!(report.passed(), "{report}");
    eprintln!("{}", report.summary());
}

/// lavapipe claims to keep no subnormal values, so it would otherwise never run `f64`.
#[test]
#[ignore = "see .ci/vulkan.check"]
fn the_activations_conform_in_f64() {
    let device = first_device(|it| it.description.vendor = Vendor::Nvidia);
    if !device.info().dtypes.contains(&DType::F64) {
        return skip("the Vulkan device has no f64");
    }
    let report =
        Check::of(device).dtype(DType::F64).case("tails").kernel("direct_1x4").run().unwrap();
    assert!(report.passed(), "{report}");
}

#[test]
#[ignore = "see .ci/vulkan.check"]
fn halves_are_converted_exactly_without_the_devices_help() {
    let change = |it: &mut Physical| {
        it.description.float_controls.retain(|it| *it != (FloatControl::RoundsToNearest, 16))
    };
    let device = open(change);
    let every: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).collect();
    // These factors keep each value, halve it into ties among the subnormal ones, and round it anywhere.
    let factors = [1.0, 0.5, 1.5, 1.0 + 1.0 / 1024.0].map(f16::from_f32);
    let (a, b) =
        (View::new(&every, [every.len(), 1]).unwrap(), View::new(&factors, [1, 4]).unwrap());
    let found =
        Gemm::new(a, b).on(&device).kernel("direct_1x4").compute().unwrap().to_vec().unwrap();
    for (index, found) in found.into_iter().enumerate() {
        let right = f16::from_f32(every[index / 4].to_f32() * factors[index % 4].to_f32());
        assert!(
            found == right || (found.is_nan() && right.is_nan()),
            "{index}: {found} is not {right}"
        );
    }
}

#[test]
#[ignore = "see .ci/vulkan.check"]
fn passes_are_exact_in_grids_of_few_workgroups() {
    let device = first_device(|it| it.hardware.max_groups = 3);
    converts_every_format(&*device, 1 << 16);
    dequantises_every_encoding(&*device, 150);
}

#[test]
#[ignore = "see .ci/vulkan.check"]
fn a_kernel_reaches_beyond_the_range_of_a_descriptor() {
    // Vulkan promises a descriptor no more than this, and lavapipe gives no more.
    const RANGE: usize = (128 << 20) / size_of::<f32>();
    let device = open(|_| {});
    let mut large = device.zeros::<f32>([RANGE + 8]).unwrap();
    let strides = [RANGE as isize + 2, 1];
    let (column, row) =
        (View::new(&[1.0_f32, 2.0], [2, 1]).unwrap(), View::new(&[3.0_f32, 4.0], [1, 2]).unwrap());
    let [column, row] = [column, row].map(|it| device.upload(it).unwrap());
    Gemm::new(&column, &row).write_to(large.strided_mut([2, 2], strides, 1).unwrap()).unwrap();
    let product = Gemm::new(large.strided([2, 2], strides, 1).unwrap(), &column).compute().unwrap();
    assert_eq!(product.to_vec().unwrap(), [11.0, 22.0]);
}

#[test]
#[ignore = "see .ci/vulkan.check"]
fn copies_and_commands_keep_their_order_past_every_buffer_and_batch() {
    let device = open(|_| {});
    let values = Vec::from_iter((0..900_001).map(|it| it as f32));
    assert!(device.upload(&values).unwrap().to_vec().unwrap() == values);
    let (one, mut count) =
        (device.upload(&[1.0_f32]).unwrap(), device.zeros::<f32>([0; 0]).unwrap());
    (0..3000).for_each(|_| Gemm::new(&one, &one).beta(1.0).write_to(count.view_mut()).unwrap());
    assert_eq!(count.to_vec().unwrap(), [3000.0]);
}

#[test]
#[ignore = "see .ci/vulkan.check"]
fn the_largest_allocation_is_usable_and_no_more() {
    let device = open(|it| it.hardware.max_buffer_bytes = 4112);
    assert_eq!(device.zeros::<f32>([1028]).unwrap().to_vec().unwrap(), [0.0; 1028]);
    assert_eq!(device.zeros::<f32>([1029]).unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[test]
#[ignore = "see .ci/vulkan.check"]
fn pipelines_are_kept_on_disk_and_a_damaged_one_is_built_again() {
    let cache = tempfile::tempdir().unwrap();
    let run = || {
        let device = open(|it| it.policy = Policy::Test { cache: Some(cache.path().into()) });
        let product = Gemm::new(&[2.0_f32, 3.0], &[4.0_f32, 5.0]).on(&device).compute().unwrap();
        assert_eq!(product.to_vec().unwrap(), [23.0]);
        let file = fs::read_dir(cache.path().join("vulkan")).unwrap().next().unwrap().unwrap();
        (file.path(), file.metadata().unwrap().modified().unwrap())
    };
    let first = run();
    assert_eq!(run(), first);
    let mut damaged = fs::read(&first.0).unwrap();
    damaged[20] ^= 1;
    fs::write(&first.0, &damaged).unwrap();
    assert_ne!(fs::read(run().0).unwrap(), damaged);
}

#[test]
#[ignore = "see .ci/vulkan.check"]
fn a_matrix_kernel_that_gets_its_known_answer_wrong_gives_way() {
    let device = open(|it| {
        it.planted_fault = Some(["own.col, j, own.slice + p", "own.col, j, own.slice"]);
        it.policy = Policy::Test { cache: None };
    });
    let ones = vec![f16::ONE; 64 * 64];
    let ones = View::new(&ones, [64, 64]).unwrap();
    let product = Gemm::new(ones, ones).on(&device);
    let plan = product.plan(ones).unwrap();
    let Some(matrix) = plan.candidates().into_iter().find(|it| it.starts_with("matrix_64x64"))
    else {
        return skip("the Vulkan device has no cooperative matrices");
    };
    assert_eq!(product.compute().unwrap().to_vec().unwrap(), [f16::from_f32(64.0); 64 * 64]);
    let refusal = product.kernel(&matrix).compute().unwrap_err().to_string();
    assert!(refusal.ends_with("known f16 product wrong"), "{refusal}");
}

/// The instance, but with devices whose every submission fails.
fn losing_its_devices(real: &'static ash::Instance) -> &'static ash::Instance {
    static REAL: std::sync::OnceLock<vk::PFN_vkGetDeviceProcAddr> = std::sync::OnceLock::new();
    unsafe extern "system" fn lost(
        _: vk::Queue,
        _: u32,
        _: *const c_void,
        _: vk::Fence,
    ) -> vk::Result {
        vk::Result::ERROR_DEVICE_LOST
    }
    unsafe extern "system" fn find(
        device: vk::Device,
        name: *const std::ffi::c_char,
    ) -> vk::PFN_vkVoidFunction {
        // SAFETY: the name is a C string, and the caller casts the function back to its type.
        unsafe {
            match std::ffi::CStr::from_ptr(name) == c"vkQueueSubmit" {
                true => mem::transmute::<*const (), vk::PFN_vkVoidFunction>(lost as *const ()),
                false => REAL.get()?(device, name),
            }
        }
    }
    REAL.get_or_init(|| real.fp_v1_0().get_device_proc_addr);
    let functions = ash::InstanceFnV1_0 { get_device_proc_addr: find, ..real.fp_v1_0().clone() };
    let instance = ash::Instance::from_parts_1_3(
        real.handle(),
        functions,
        real.fp_v1_1().clone(),
        real.fp_v1_3().clone(),
    );
    Box::leak(Box::new(instance))
}

#[test]
#[ignore = "see .ci/vulkan.check"]
fn a_lost_device_is_an_error_of_every_later_call_that_leaves_c_untouched() {
    let device = open(|it| it.instance = losing_its_devices(it.instance));
    let queued = device.zeros::<f32>([4]).unwrap();
    let report = device.wait().unwrap_err();
    assert_eq!(report.kind(), ErrorKind::DeviceFailure);
    assert_eq!(report.to_string(), "vulkan:0 failed to run queued work: VK_ERROR_DEVICE_LOST");
    assert!(queued.to_vec().is_err() && device.wait().is_err());
    let mut c = [7.0_f32];
    let target = crate::ViewMut::new(&mut c, [0; 0]).unwrap();
    assert!(Gemm::new(&[2.0_f32], &[4.0_f32]).on(&device).write_to(target).is_err());
    assert_eq!(c, [7.0]);
}
