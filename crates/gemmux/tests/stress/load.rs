//! Many threads, early drops, long runs and exhausted memory.

use std::thread;
#[cfg(target_os = "linux")]
use std::{env, fs, process::Command};

use fastrand::Rng;
use gemmux::{Device, ErrorKind, Gemm, Result, Tensor, View};

use crate::distinct_devices;

fn filled(value: f32, shape: [usize; 2]) -> Result<Tensor<f32>> {
    Tensor::from_vec(vec![value; shape[0] * shape[1]], shape)
}

/// Multiplies constants, with each operand in host memory or on the device. The operands on the
/// device, and the handle to it, are dropped while the product may still be queued.
fn multiply(name: &str, random: &mut Rng, longest: usize) -> Result<()> {
    let [m, n, k] = [(); 3].map(|()| (longest as f64).powf(random.f64()) as usize);
    let (value, device) = (f32::from(random.u8(1..50)), Device::open(name)?);
    let mut placed = |tensor| if random.bool() { device.upload(&tensor) } else { Ok(tensor) };
    let (a, b) = (placed(filled(value, [m, k])?)?, placed(filled(2.0, [n, k])?)?);
    let product = Gemm::new(&a, b.t()).on(&device).compute()?;
    drop(Gemm::new(&a, b.t()).alpha(-1.0).on(&device).compute()?);
    drop((a, b, device));
    let is_right = product.into_vec()?.into_iter().all(|sum| sum == 2.0 * value * k as f32);
    assert!(is_right, "{m}x{n}x{k} on {name}");
    Ok(())
}

#[test]
fn sixteen_threads_share_a_device_and_drop_what_is_queued() {
    for device in &distinct_devices() {
        thread::scope(|scope| {
            for mut random in (0..16).map(Rng::with_seed) {
                let mut run =
                    move || (0..25).try_for_each(|_| multiply(device.name(), &mut random, 900));
                scope.spawn(move || run().unwrap());
            }
        });
    }
}

/// Runs an ignored test in a process of its own, after a line of shell.
#[cfg(target_os = "linux")]
fn alone(limits: &str, test: &str) {
    let script = format!("{limits}; exec \"$0\" --exact load::{test} --ignored --nocapture");
    let mut shell = Command::new("sh");
    let output = shell.args(["-c", &script]).arg(env::current_exe().unwrap()).output().unwrap();
    let [printed, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(printed.contains("1 passed"), "{printed}{errors}");
}

#[test]
#[cfg(target_os = "linux")]
fn memory_and_handles_level_off() {
    alone("true", "ever_new_shapes");
}

#[test]
#[ignore = "runs in a process of its own"]
#[cfg(target_os = "linux")]
fn ever_new_shapes() -> Result<()> {
    let count = |folder| fs::read_dir(folder).unwrap().count();
    let resident_bytes = || {
        let pages = fs::read_to_string("/proc/self/statm").unwrap();
        pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * 4096
    };
    let mut random = Rng::with_seed(1);
    for device in distinct_devices() {
        let mut run = |products: usize| {
            (0..products).try_for_each(|_| multiply(device.name(), &mut random, 400))?;
            Ok::<_, gemmux::Error>((
                resident_bytes(),
                count("/proc/self/fd") + count("/proc/self/task"),
            ))
        };
        let marks = [run(3000)?, run(2000)?, run(2000)?, run(2000)?];
        // A leak grows in every run, and one run's products alone would leave over 60 MB. A kernel
        // that is first needed late is a single step, which the median leaves out.
        let mut growths = [0, 1, 2].map(|run| marks[run + 1].0.saturating_sub(marks[run].0));
        growths.sort_unstable();
        assert!(growths[1] < 16 << 20, "{device}: bytes and handles of {marks:?}");
        assert!(marks[3].1 <= marks[0].1 + 16, "{device}: bytes and handles of {marks:?}");
    }
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn host_memory_runs_out_as_an_error() {
    alone("ulimit -v 1048576", "under_a_cap_of_one_gibibyte");
}

#[test]
#[ignore = "runs in a process of its own"]
fn under_a_cap_of_one_gibibyte() -> Result<()> {
    let (cpu, one) = (Device::open("cpu")?, View::new(&[1.0_f32], [1, 1])?);
    for side in [20_000, 1 << 25] {
        let column = one.broadcast([side, 1])?;
        let refusal = Gemm::new(column, column.t()).on(&cpu).compute().unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::OutOfMemory);
    }
    let column = one.broadcast([1 << 40, 1])?;
    assert_eq!(gemmux::matmul(column, column.t()).unwrap_err().kind(), ErrorKind::Shape);
    assert!(View::strided(&[1.0_f32], [3, 3], [isize::MAX, isize::MAX], 0).is_err());
    multiply("cpu", &mut Rng::with_seed(1), 900)
}

#[test]
fn a_tensor_beyond_a_device_is_an_error_and_the_next_call_works() -> Result<()> {
    for device in distinct_devices() {
        assert_eq!(device.zeros::<f32>([1 << 50]).unwrap_err().kind(), ErrorKind::OutOfMemory);
        multiply(device.name(), &mut Rng::with_seed(1), 900)?;
    }
    Ok(())
}

#[test]
#[ignore = "it takes all of each GPU's memory from other programs"]
fn a_full_gpu_refuses_tensors_and_still_streams() -> Result<()> {
    let gpus = Device::open("auto")?.members();
    for gpu in gpus.iter().filter(|member| member.name() != "cpu") {
        let (a, mut ballast) = (filled(1.0, [8192, 8192])?, Vec::new());
        let is_right =
            |product: Tensor<f32>| product.as_slice().unwrap().iter().all(|&sum| sum == 8192.0);
        let refusal = loop {
            match gpu.zeros::<f32>([64 << 20]) {
                Ok(tensor) => ballast.push(tensor),
                Err(refusal) => break refusal,
            }
        };
        assert_eq!(refusal.kind(), ErrorKind::OutOfMemory);
        assert!(is_right(Gemm::new(&a, &a).on(&Device::open("auto")?).compute()?));
        ballast.pop();
        assert!(is_right(Gemm::new(&a, &a).on(gpu).compute()?));
    }
    Ok(())
}
