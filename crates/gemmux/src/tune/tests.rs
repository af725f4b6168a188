use std::fs;
use std::path::Path;
use std::time::Duration;

use super::{CostModel, Tuner};
use crate::backend::mock::{Behaviour, Mock};
use crate::schedule::tests::{cpu, gpu, machine_of, named};
use crate::{DType, Device, Gemm, Result, Tensor, Workload};

fn workload() -> Workload {
    Workload::new(DType::F32, 128, 128, 64)
}

/// A GPU whose model prefers a kernel that is in truth far slower than its other.
fn open(cache: &Path, change: impl FnOnce(Mock) -> Mock) -> Device {
    let slow = Mock { delay: Duration::from_millis(40), ..gpu("cuda:0", 1e12, 1 << 30) };
    named(&machine_of(vec![cpu(2, 1e10), change(slow)], Some(cache.into())).0, &["cuda:0"])
}

fn kernel_for(device: &Device, [m, n, k]: [usize; 3]) -> Result<String> {
    let ones = |shape: [usize; 2]| Tensor::from_vec(vec![1.0_f32; shape[0] * shape[1]], shape);
    let (a, b, mut c) = (ones([m, k])?, ones([k, n])?, ones([m, n])?);
    let gemm = Gemm::new(&a, &b).on(device);
    gemm.write_to(&mut c)?;
    assert!(c.as_slice()?.iter().all(|&sum| sum == k as f32));
    Ok(gemm.plan(&c)?.kernel())
}

fn tune(device: &Device) -> Result<std::path::PathBuf> {
    let mut tuner = Tuner::new(device)?;
    tuner.measure(&workload())?;
    tuner.save()
}

#[test]
fn the_measured_winner_serves_similar_products_in_later_processes() -> Result<()> {
    let cache = tempfile::tempdir().unwrap();
    let device = open(cache.path(), |mock| mock);
    assert_eq!(kernel_for(&device, [128, 128, 64])?, "sound");
    tune(&device)?;
    for device in [device, open(cache.path(), |mock| mock)] {
        assert_eq!(kernel_for(&device, [136, 120, 72])?, "planted");
        assert_eq!(kernel_for(&device, [512, 128, 64])?, "sound");
        assert_eq!(device.explain(&workload())?.chosen.shares[0].kernel, "planted");
    }
    let with_another_driver = open(cache.path(), |mut mock| {
        mock.info.driver = Some("another".into());
        mock
    });
    assert_eq!(kernel_for(&with_another_driver, [128, 128, 64])?, "sound");
    Ok(())
}

#[test]
fn a_fast_kernel_that_is_wrong_in_one_column_or_term_loses() -> Result<()> {
    let skips_a_term: Behaviour = |mut product| {
        product.problem.a.cols -= 1;
        product.problem.b.rows -= 1;
        // SAFETY: it touches less than before.
        unsafe { product.compute() }
    };
    let skips_a_column: Behaviour = |mut product| {
        product.problem.b.cols -= 1;
        product.problem.c.cols -= 1;
        // SAFETY: it touches less than before.
        unsafe { product.compute() }
    };
    for behaviour in [skips_a_term, skips_a_column] {
        let cache = tempfile::tempdir().unwrap();
        let device = open(cache.path(), |mock| mock.with_planted(behaviour));
        let found = Tuner::new(&device)?.measure(&workload())?;
        assert_eq!(found.kernel, "sound");
        assert!(found.trials[1].time.as_ref().unwrap_err().to_string().contains("is wrong at"));
    }
    Ok(())
}

#[test]
fn every_type_layout_and_batch_verifies_on_the_real_cpu() -> Result<()> {
    let mut tuner = Tuner::new(&Device::open("cpu")?)?;
    for (index, &dtype) in DType::real_floats().iter().enumerate() {
        let workload = Workload::new(dtype, 70, 131, 33).batch(3);
        let found = tuner.measure(&workload.transpose_a(index % 2 == 1).transpose_b(index > 1))?;
        assert!(found.trials.iter().all(|trial| trial.time.is_ok()), "{found:?}");
    }
    assert!(tuner.measure_link()?.is_none());
    Ok(())
}

#[test]
fn a_damaged_or_stale_profile_fails_no_product_and_is_replaced() -> Result<()> {
    let cache = tempfile::tempdir().unwrap();
    let path = tune(&open(cache.path(), |mock| mock))?;
    let whole = fs::read_to_string(&path).unwrap();
    let damaged = [
        String::new(),
        whole[..whole.len() / 2].into(),
        whole.replace("\"format\": 1", "\"format\": 2"),
        whole.replace(env!("CARGO_PKG_VERSION"), "0.0.0"),
        whole.replace("\"slowdown\": ", "\"slowdown\": -"),
        whole.replace("planted", "gone"),
    ];
    for text in damaged {
        fs::write(&path, &text).unwrap();
        assert_eq!(
            kernel_for(&open(cache.path(), |mock| mock), [128, 128, 64])?,
            "sound",
            "{text}"
        );
    }
    tune(&open(cache.path(), |mock| mock))?;
    assert_eq!(kernel_for(&open(cache.path(), |mock| mock), [128, 128, 64])?, "planted");
    Ok(())
}

#[test]
fn a_profile_that_cannot_be_saved_says_so_and_still_serves_this_process() -> Result<()> {
    let not_a_folder = tempfile::NamedTempFile::new().unwrap();
    let device = open(not_a_folder.path(), |mock| mock);
    assert!(tune(&device).unwrap_err().to_string().contains("set GEMMUX_CACHE_DIR"));
    assert_eq!(kernel_for(&device, [128, 128, 64])?, "planted");
    Ok(())
}

#[test]
fn readers_see_a_whole_profile_while_others_write_it() -> Result<()> {
    let cache = tempfile::tempdir().unwrap();
    let mut tuner = Tuner::new(&open(cache.path(), |mock| mock))?;
    tuner.measure(&workload())?;
    let path = tuner.save()?;
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| (0..50).for_each(|_| drop(tuner.save().unwrap())));
        }
        for _ in 0..50 {
            let explanation = open(cache.path(), |mock| mock).explain(&workload()).unwrap();
            assert_eq!(explanation.chosen.shares[0].kernel, "planted");
        }
    });
    assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
    Ok(())
}

#[test]
fn a_measured_link_replaces_the_assumed_one() -> Result<()> {
    let cache = tempfile::tempdir().unwrap();
    let device =
        open(cache.path(), |mock| Mock { pinned_rate: Some(1e3), delay: Duration::ZERO, ..mock });
    let large = Workload::new(DType::F32, 2048, 2048, 2048);
    let assumed = device.explain(&large)?.chosen.time;
    let mut tuner = Tuner::new(&device)?;
    assert!(tuner.measure_link()?.is_some());
    tuner.save()?;
    assert!(device.explain(&large)?.chosen.time < assumed / 100);
    Ok(())
}

#[test]
fn a_cost_model_ranks_as_its_device_does_and_refuses_other_constants() -> Result<()> {
    let cache = tempfile::tempdir().unwrap();
    let model = CostModel::new(&open(cache.path(), |mock| mock))?;
    let (kernel, seconds) = model.predict(&workload(), &[])?.remove(0);
    assert_eq!((&*kernel, seconds), ("sound", 1e-6 + 2.0 * 128.0 * 128.0 * 64.0 / 1e12));
    let refusal = model.predict(&workload(), &[1.0]).unwrap_err();
    assert_eq!(refusal.to_string(), "the model needs 0 positive constants, not [1.0]");
    assert!(CostModel::new(&Device::open("auto")?).is_err());
    Ok(())
}
