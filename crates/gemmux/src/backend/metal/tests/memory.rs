//! Buffers, copies, and host memory that is not copied.

use std::sync::atomic::Ordering::Relaxed;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::{Fixture, Model};
use crate::backend::metal::emulator::has_clang;
use crate::backend::{Backend, Memory};
use crate::{DType, ErrorKind, Gemm, View, ViewMut, Workload, matmul};

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    /// The emulator panics at a copy that is not in whole words.
    #[test]
    fn any_range_is_written_and_read_in_the_queues_order(
        is_unified: bool,
        len in 0..70_usize,
        steps in prop::collection::vec((0..4, any::<usize>(), any::<usize>()), 1..12),
    ) {
        let model = Model::apple().with(|model| model.description.has_unified_memory = is_unified);
        let gpu = model.with(|model| model.limits.staging_bytes = 16).start();
        let (buffer, mut copy) = (gpu.metal.allocate(len).unwrap(), vec![0; len]);
        buffer.clear().unwrap();
        for (step, (action, start, count)) in steps.into_iter().enumerate() {
            let start = start % (len + 1);
            let range = start..start + count % (len - start + 1);
            let mut bytes: Vec<_> = range.clone().map(|at| (at + 100 * step + 1) as u8).collect();
            match action {
                0 => buffer.clear().map(|()| copy.fill(0)).unwrap(),
                1 | 2 => buffer.write(start, &bytes).map(|()| copy[range].copy_from_slice(&bytes)).unwrap(),
                _ => {
                    buffer.read(start, &mut bytes).unwrap();
                    prop_assert_eq!(&bytes, &copy[range]);
                }
            }
        }
        let mut all = vec![0; len];
        buffer.read(0, &mut all).unwrap();
        prop_assert_eq!(all, copy);
        prop_assert!(buffer.write(len, &[0]).is_err() && buffer.read(usize::MAX, &mut [0]).is_err());
    }
}

#[test]
fn only_private_or_busy_buffers_need_copy_commands() {
    if !has_clang() {
        return;
    }
    for (model, when_idle, when_busy) in [(Model::apple(), 0, 1), (Model::amd(), 2, 2)] {
        let gpu = model.start();
        let mut x = gpu.device.upload(&[3.0_f32]).unwrap();
        assert_eq!(matmul(&x, &x).unwrap().to_vec().unwrap(), [9.0]);
        let copies = |work: &mut dyn FnMut()| gpu.rise(|counts| &counts.copies, work);
        let mut round_trip =
            || assert_eq!(x.copy_from(&[4.0]).and_then(|()| x.to_vec()).unwrap(), [4.0]);
        assert_eq!(copies(&mut round_trip), when_idle);

        let square = matmul(&x, &x).unwrap();
        x.copy_from(&[5.0]).unwrap();
        assert_eq!(copies(&mut || assert_eq!(square.to_vec().unwrap(), [16.0])), when_busy);
    }
}

#[test]
fn memory_levels_off_even_if_nobody_waits() {
    if !has_clang() {
        return;
    }
    for model in [Model::apple(), Model::amd()] {
        let gpu = model.start();
        let x = gpu.device.upload(&[1.0_f32; 3]).unwrap();
        let new_buffers = || {
            gpu.rise(
                |counts| &counts.buffers,
                || (0..1000).for_each(|_| drop(matmul(&x, &[1.0; 3]).unwrap())),
            )
        };
        new_buffers();
        assert_eq!(new_buffers(), 0);
        assert!(gpu.metal.usage().used_memory_bytes.unwrap() < 1 << 20);
    }
}

#[test]
fn exhausted_memory_is_an_error_and_queued_work_gives_its_buffers_back() {
    let limit = |model: &mut Model| {
        (model.description.max_buffer_bytes, model.description.working_set_bytes) =
            (600_000, 1_000_000);
        model.limits.idle_bytes = 300_000;
    };
    let device = Model::apple().with(limit).start().device;
    let too_long = device.zeros::<f32>([150_001]).unwrap_err();
    assert!(too_long.to_string().contains("at most 600000"), "{too_long}");
    for len in [150_000, 70_000, 150_000, 149_999] {
        drop(device.zeros::<f32>([len]).unwrap());
    }
    let _held = device.zeros::<f32>([150_000]).unwrap();
    assert_eq!(device.zeros::<f32>([150_000]).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert!(device.zeros::<f32>([100_000]).is_ok());
}

/// Three pages, of which the first holds a 32x32 matrix.
#[repr(align(4096))]
struct Pages([f32; 3072]);

#[test]
fn unified_memory_works_on_host_arrays_in_place_where_it_can() {
    let (ones, mut c) = (Box::new(Pages([1.0; 3072])), Box::new(Pages([7.0; 3072])));
    for (is_unified, a_start, c_start, beta, wrapped) in [
        (true, 0, 0, 0.0, 3),
        (true, 4, 0, 0.0, 3),
        (true, 1, 0, 0.0, 2),
        (true, 0, 4, 0.0, 2),
        (true, 0, 0, 1.0, 2),
        (false, 0, 0, 0.0, 0),
    ] {
        let model = Model::apple().with(|model| model.limits.min_borrowed_bytes = 4096);
        let gpu = model.with(|model| model.description.has_unified_memory = is_unified).start();
        let matrix = |start: usize| View::new(&ones.0[start..][..1024], [32, 32]).unwrap();
        let product =
            Gemm::new(matrix(a_start), matrix(2048)).on(&gpu.device).beta(beta).kernel("mps");
        c.0.fill(7.0);
        product.write_to(ViewMut::new(&mut c.0[c_start..][..1024], [32, 32]).unwrap()).unwrap();
        assert_eq!(gpu.emulator().counts.wrapped_buffers.load(Relaxed), wrapped);
        let expected = |at| {
            if (c_start..c_start + 1024).contains(&at) { 32.0 + 7.0 * beta as f32 } else { 7.0 }
        };
        assert!(c.0.iter().copied().eq((0..3072).map(expected)));
    }
}

#[test]
fn host_memory_is_not_borrowed_past_the_end_of_the_call() {
    let gpu = Model::apple().with(|model| model.limits.min_borrowed_bytes = 0).start();
    let mut host = Box::new(Pages([1.0; 3072]));
    let on_device = gpu.device.upload(&host.0).unwrap();
    let queued = Gemm::new(&on_device, &host.0).kernel("mps").compute().unwrap();
    host.0.fill(0.0);
    assert_eq!(queued.to_vec().unwrap(), [3072.0]);

    host.0.fill(1.0);
    // SAFETY: the array outlives the buffer, and is not touched meanwhile.
    let borrowed = unsafe { gpu.metal.borrow(host.0.as_mut_ptr().cast(), 4096, true) }.unwrap();
    borrowed.clear().unwrap();
    drop(borrowed);
    assert_eq!((host.0[1023], host.0[1024]), (0.0, 1.0));
}

#[test]
fn a_prediction_charges_the_start_and_only_the_copies_that_are_made() {
    let explain = |gpu: &Fixture, n| {
        gpu.device.explain(&Workload::new(DType::F32, 1024, n, 64 << 10)).unwrap().chosen
    };
    let unified = Model::apple().start();
    let copying = Model::apple().with(|model| model.limits.min_borrowed_bytes = usize::MAX).start();
    let saved = explain(&copying, 1024).time - explain(&unified, 1024).time;
    // The operands have 516 MiB, which take 36 ms to copy and 8 ms to map.
    assert!((25..30).contains(&saved.as_millis()), "{saved:?}");

    assert!(!explain(&unified, 8).start_time.is_zero());
    Gemm::new(&[1.0_f32], &[1.0]).on(&unified.device).kernel("mps").compute().unwrap();
    assert!(explain(&unified, 8).start_time.is_zero());
}
