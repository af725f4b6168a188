//! Decoding within budgets that are small enough to cut every axis.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::ConversionPlan;
use crate::backend::mock::Mock;
use crate::backend::{Backend, Kernel};
use crate::problem::{Activation, Options};
use crate::schedule::Call;
use crate::{AnyGemm, AnyTensor, AnyView, DType, Device};

/// Small integers, so that every order of summation gives the same result.
fn integers(dtype: DType, shape: &[usize], random: &mut fastrand::Rng) -> AnyTensor {
    let values = std::iter::repeat_with(|| random.i8(-1..=1).into());
    AnyTensor::from_values(dtype, shape, values).unwrap()
}

fn values(view: AnyView<'_>) -> Vec<f64> {
    view.to_host().unwrap().values().unwrap().collect()
}

#[test]
fn any_budget_gives_the_whole_product_and_is_kept() {
    let mock = Mock::new("mock");
    let state = Arc::clone(&mock.state);
    let backend: Arc<dyn Backend> = Arc::new(mock);
    let (device, cpu) = (Device::of(&backend), Device::open("cpu").unwrap());
    let mut random = fastrand::Rng::with_seed(17);
    let (mut cut_k, mut cut_c) = (0, 0);
    for _ in 0..300 {
        let [a_type, b_type] = [(); 2].map(|()| *random.choice(&DType::real_floats()).unwrap());
        let [batch, m, n, k] = [4, 40, 40, 60].map(|most| random.usize(1..=most));
        let b_shape = if random.bool() { vec![n, k] } else { vec![2, 1, n, k] };
        let a = integers(a_type, &[batch, m, k + 3], &mut random);
        let b = integers(b_type, &b_shape, &mut random);
        let bias_shape = if random.bool() { [1, n] } else { [m, n] };
        let bias = integers(DType::Bf16, &bias_shape, &mut random);
        let c_shape = &[2, batch, m, n][usize::from(b_shape.len() == 2)..];
        let c = integers(a_type.promoted(b_type), c_shape, &mut random);
        let beta = f64::from(random.u8(..2));
        let options =
            Options { alpha: 2.0, beta, activation: Some(Activation::Relu), ..Options::PLAIN };

        let widened = |it: &AnyTensor| {
            AnyTensor::from_values(DType::F64, it.shape(), it.values().unwrap()).unwrap()
        };
        let [wide_a, wide_b, mut expected] = [&a, &b, &c].map(widened);
        (AnyGemm::new(wide_a.view().slice(2, 3..).unwrap(), wide_b.view().t()).on(&cpu))
            .alpha(options.alpha)
            .beta(beta)
            .bias(widened(&bias).view())
            .activation(options.activation)
            .write_to(expected.view_mut())
            .unwrap();

        let [a, b, bias, mut c] = [a, b, bias, c].map(|it| device.upload_any(it.view()).unwrap());
        let (a, b) = (a.view().slice(2, 3..).unwrap(), b.view().t());
        let (bias, output) = (bias.view(), c.view_mut());
        let call =
            Call { a: &a.array, b: &b.array, c: &output.array, bias: Some(&bias.array), options };
        let (problem, budget) = (call.problem().unwrap(), 1 << random.u8(7..15));
        let plan = ConversionPlan::within(budget, &*backend, &problem).unwrap();
        let best = plan.candidates(&*backend).remove(0);
        let kernel = plan.prepare(&backend, None).unwrap();
        let (held, launches) = (state.used_bytes.load(Relaxed), state.launches.load(Relaxed));
        state.peak_bytes.store(held, Relaxed);
        // SAFETY: the problem was made from these operands, which are on the mock.
        unsafe { kernel.run(&call.operands(&problem)) }.unwrap();

        assert_eq!(values(c.view()), values(expected.view()), "{problem:?} within {budget}");
        assert_eq!(state.peak_bytes.load(Relaxed) - held, best.workspace_bytes);
        // Each of the workspace's four parts is rounded up.
        assert!(best.workspace_bytes < budget + 4 * 256, "{problem:?} within {budget}");
        cut_k += usize::from(best.sum_order.part_len.is_some());
        let has_tiles = state.launches.load(Relaxed) > launches + 3;
        cut_c += usize::from(has_tiles);
    }
    assert!(cut_k > 30 && cut_c > 30, "only {cut_k} cut k, and {cut_c} had several tiles");
}

#[test]
fn a_device_that_is_short_of_memory_gets_smaller_panels() {
    // The operands take 2.1 MB, and all of B in f32 would take 4.2 MB more.
    let mut mock = Mock::new("mock");
    mock.info.memory_bytes = Some(3 << 20);
    let device = Device::of(&(Arc::new(mock) as Arc<dyn Backend>));
    let mut random = fastrand::Rng::with_seed(5);
    let x = integers(DType::F32, &[2, 512], &mut random);
    let w = integers(DType::F16, &[512, 2048], &mut random);
    let cpu = Device::open("cpu").unwrap();
    let expected = AnyGemm::new(x.view(), w.view()).on(&cpu).compute().unwrap();
    let [x, w] = [x, w].map(|it| device.upload_any(it.view()).unwrap());
    let result = AnyGemm::new(x.view(), w.view()).compute().unwrap();
    assert_eq!(values(result.view()), values(expected.view()));
}
