use std::sync::atomic::Ordering::Relaxed;

use super::{Case, cpu, gpu, machine_of, named};
use crate::backend::mock::Mock;
use crate::{
    Complex32, DType, Device, ErrorKind, Gemm, Result, Tensor, Triangle, View, Workload, bf16, f16,
};

const MIB: u64 = 1 << 20;

fn one_gpu(gpu: Mock) -> (Device, std::sync::Arc<crate::backend::mock::State>) {
    let name = gpu.info.name.clone();
    let (auto, mut states) = machine_of(vec![cpu(4, 1e11), gpu], None);
    (named(&auto, &[&name]), states.remove(1))
}

#[test]
fn each_operand_crosses_once_when_it_fits() {
    for (sizes @ [m, n, k], beta) in [([3504, 3712, 20], 0.0), ([6112, 2128, 9], 1.0)] {
        let (device, state) = one_gpu(gpu("cuda:0", 1e13, 1024 * MIB));
        Case::new(sizes, beta).assert_right_on(&device);
        let (sent, fetched) = (state.sent_bytes.load(Relaxed), state.fetched_bytes.load(Relaxed));
        assert_eq!((sent / 4, fetched / 4), (m * k + k * n + n + beta as usize * m * n, m * n));
        assert!(state.launches.load(Relaxed) > 1, "nothing overlapped");
        assert_eq!(state.used_bytes.load(Relaxed), 0);
    }
}

#[test]
fn a_larger_product_stays_within_the_limit_with_or_without_pinned_memory() -> Result<()> {
    for pinned_rate in [Some(24e9), None] {
        for sizes in [[700, 900, 800], [3, 5, 400_000], [1, 300_000, 7], [900, 1100, 0]] {
            let (device, state) = one_gpu(Mock { pinned_rate, ..gpu("cuda:0", 1e13, 1024 * MIB) });
            Case::new(sizes, -1.0).assert_right_on(&device.with_memory_limit(MIB)?);
            assert!(state.peak_bytes.load(Relaxed) <= 1 << 20, "{sizes:?}");
        }
    }
    Ok(())
}

#[test]
fn a_device_whose_memory_is_mostly_taken_gets_smaller_tiles() -> Result<()> {
    let (device, _) = one_gpu(gpu("cuda:0", 1e13, 64 * MIB));
    let _ballast = device.zeros::<f32>([15 << 20])?;
    Case::new([900, 900, 900], 1.0).assert_right_on(&device);
    Ok(())
}

#[test]
fn a_product_that_finds_no_memory_leaves_c_untouched() -> Result<()> {
    let (auto, _) = machine_of(vec![cpu(4, 1e11), gpu("cuda:0", 1e13, 4 * MIB)], None);
    let _ballast = auto.zeros::<f32>([1 << 20])?;
    let case = Case::new([900, 900, 900], 1.0);
    for names in [&["cuda:0"][..], &["cpu", "cuda:0"]] {
        let (outcome, c) = case.run(&named(&auto, names));
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert!(c == case.data[2]);
    }
    Ok(())
}

#[test]
fn a_cut_sum_of_narrow_types_is_rounded_once() -> Result<()> {
    let (device, state) = one_gpu(gpu("cuda:0", 1e13, 16 << 10));
    // Each part's sum is large and needs many bits; only all together are small.
    let k = 30_001;
    let a: Vec<_> = (0..k).map(|i| if i <= k / 2 { 3.0 } else { -3.0 }).collect();
    let halves = Vec::from_iter(a.iter().copied().map(f16::from_f32));
    let sum = Gemm::new(&halves, &vec![f16::from_f32(7.0); k]).on(&device).compute()?;
    assert_eq!(sum.as_slice()?, [f16::from_f32(21.0)]);
    let (a, b) = (Vec::from_iter(a.into_iter().map(bf16::from_f32)), vec![bf16::from_f32(7.0); k]);
    let sum = Gemm::new(&a, &b).alpha(f64::INFINITY).on(&device).compute()?;
    assert_eq!(sum.as_slice()?, [bf16::INFINITY]);
    assert!(state.launches.load(Relaxed) > 8);
    Ok(())
}

#[test]
fn a_limit_of_a_third_of_the_operands_costs_under_twice_the_time() -> Result<()> {
    let (auto, _) = machine_of(vec![cpu(16, 1e12), gpu("cuda:0", 2e14, 80 << 30)], None);
    let (device, large) =
        (named(&auto, &["cuda:0"]), Workload::new(DType::F32, 16384, 16384, 16384));
    let free = device.explain(&large)?.chosen.time;
    let limited = device.with_memory_limit(1 << 30)?.explain(&large)?.chosen.time;
    assert!(limited > free && limited < free.mul_f64(1.5), "{limited:?} against {free:?}");
    Ok(())
}

#[test]
fn large_tensors_go_up_and_down_pinned_transfer() -> Result<()> {
    let (device, state) = one_gpu(gpu("cuda:0", 1e13, 1024 * MIB));
    let data: Vec<_> = (0..3 * 1001 * 997).map(|index| index as f32).collect();
    let view = View::new(&data, [3, 1001, 997])?.t();
    let tensor = device.upload(view)?;
    assert!(tensor.to_vec()? == view.to_vec()? && tensor.t().to_vec()? == data);
    assert!(state.pinned_copies.load(Relaxed) >= 3 * 12);
    let repeated = View::new(&data[..997], [997])?.broadcast([3003, 997])?;
    assert!(device.upload(repeated)?.to_vec()? == repeated.to_vec()?);
    Ok(())
}

#[test]
fn a_list_shares_by_batch_rows_or_columns_in_proportion_to_speed() -> Result<()> {
    let mocks = vec![cpu(4, 1e8), gpu("cuda:0", 3e8, 64 * MIB), gpu("opencl:1", 4e8, 64 * MIB)];
    let (auto, states) = machine_of(mocks, None);
    let device = named(&auto, &["cpu", "cuda:0", "opencl:1"]);
    for sizes in [[1600, 70, 90], [70, 1600, 90]] {
        Case::new(sizes, 1.0).assert_right_on(&device);
    }
    let batch = Tensor::from_vec((0..800 * 900).map(|i| (i % 7) as f32).collect(), [800, 30, 30])?;
    let product = |device| Gemm::new(&batch, batch.t()).on(device).compute()?.into_vec();
    let cpu = Device::open("cpu")?;
    assert!(product(&device)? == product(&cpu)?);

    let done: Vec<_> = states.iter().map(|state| state.operations.load(Relaxed) as f64).collect();
    let shares = done.iter().map(|part| part / done.iter().sum::<f64>());
    for (share, expected) in shares.zip([0.125, 0.375, 0.5]) {
        assert!((share - expected).abs() < 0.03, "{done:?}");
    }
    let plan = Gemm::new(&batch, batch.t()).on(&device).plan(&batch)?;
    assert_eq!((plan.device(), plan.explain().chosen.shares.len()), (device, 3));
    Ok(())
}

/// The first shape is cut along m and n, and the second along k.
#[test]
fn complex_products_and_triangles_stream_through_a_small_memory() -> Result<()> {
    let (auto, _) = machine_of(vec![cpu(2, 1e9), gpu("cuda:0", 1e9, 200_000)], None);
    let (small, cpu) = (named(&auto, &["cuda:0"]), Device::open("cpu")?);
    let integers = |rows: usize, cols: usize, seed: usize| {
        let number = |it: usize| Complex32::new((it * seed % 5) as f32 - 2.0, (it % 3) as f32);
        Tensor::from_vec((0..rows * cols).map(number).collect(), [rows, cols])
    };
    for (m, k) in [(170, 20), (5, 9000)] {
        let (a, b, bias) = (integers(m, k, 1)?, integers(m, k, 2)?, integers(1, m, 3)?);
        let scaled =
            Gemm::new(a.view().conj(), b.t()).alpha(Complex32::I).beta(Complex32::new(2.0, 1.0));
        for gemm in [scaled.clone().bias(bias.view().conj()), scaled.triangle(Triangle::Upper)] {
            let on = |device| {
                let mut c = integers(m, m, 4)?;
                gemm.clone().on(device).write_to(&mut c).and_then(|()| c.into_vec())
            };
            assert!(on(&small)? == on(&cpu)?, "{m}x{m}x{k}: {gemm:?}");
        }
    }
    Ok(())
}
