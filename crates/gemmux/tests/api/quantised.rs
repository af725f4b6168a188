//! Quantised weights on every device.

use gemmux::{
    AnyGemm, AnyTensor, DType, Device, ErrorKind, Gemm, Quantised, QuantisedView, View,
    WeightFormat, bf16,
};

use crate::devices;

/// Small integers, plain and as int8.
fn integers(shape: &[usize]) -> (AnyTensor, Quantised) {
    let cols = shape[shape.len() - 1];
    let value =
        |at: usize| if at.is_multiple_of(cols) { 127.0 } else { (at * 7 % 23) as f64 - 11.0 };
    let plain = AnyTensor::from_values(DType::F32, shape, (0..).map(value)).unwrap();
    let codes = Vec::from_iter(plain.values().unwrap().map(|value| value as i8 as u8));
    let one = View::new(&[1.0_f32], [1]).unwrap().into();
    let weights = Quantised::scaled(WeightFormat::Int8, &codes, shape, one, None).unwrap();
    (plain, weights)
}

fn values(gemm: AnyGemm<'_>) -> (Vec<usize>, Vec<f64>) {
    let result = gemm.compute().unwrap().view().to_host().unwrap();
    (result.shape().to_vec(), result.values().unwrap().collect())
}

#[test]
fn either_operand_in_either_orientation_gives_the_plain_product() {
    let shapes: [&[usize]; 6] =
        [&[19, 21], &[1, 21], &[19, 1], &[3, 16, 21], &[3, 1, 21], &[2, 0, 21]];
    for (device, shape) in
        devices(DType::F32).flat_map(|it| shapes.map(|shape| (it.clone(), shape)))
    {
        let (plain, weights) = integers(shape);
        let weights = weights.to(&device).unwrap();
        for (plain, weights) in [(plain.view(), weights.view()), (plain.view().t(), weights.t())] {
            let [.., rows, cols] = *weights.shape() else { unreachable!() };
            let ones = |shape: &[usize]| {
                AnyTensor::from_values(DType::F32, shape, (1..).map(f64::from)).unwrap()
            };
            for (left, right) in
                [(ones(&[2, rows]), ones(&[cols, 2])), (ones(&[rows]), ones(&[cols]))]
            {
                let (left, right) = (left.view(), right.view());
                assert_eq!(values(AnyGemm::new(left, weights)), values(AnyGemm::new(left, plain)));
                assert_eq!(
                    values(AnyGemm::new(weights, right)),
                    values(AnyGemm::new(plain, right))
                );
            }
            assert_eq!(
                values(AnyGemm::new(weights, weights.t())),
                values(AnyGemm::new(plain, plain.t()))
            );
        }
    }
}

#[test]
fn weights_come_back_from_every_device_unchanged() {
    let (plain, weights) = integers(&[3, 19, 21]);
    for device in devices(DType::F32) {
        let there = weights.t().to(&device).unwrap();
        let back = there.view().index(2).unwrap().to(&Device::open("cpu").unwrap()).unwrap();
        let expected =
            plain.view().index(0, 2).unwrap().t().typed::<f32>().unwrap().to_vec().unwrap();
        assert_eq!((there.device(), back.shape()), (device, &[21, 19][..]));
        assert_eq!(back.view().decode().unwrap().to_vec().unwrap(), expected);
        assert_eq!(there.view().index(2).unwrap().decode().unwrap().to_vec().unwrap(), expected);
    }
}

#[test]
fn tall_host_activations_stream_past_weights_on_a_device() {
    let (plain, weights) = integers(&[40, 300]);
    let x =
        AnyTensor::from_values(DType::F32, [1500, 300], (0..).map(|at| f64::from(at % 5))).unwrap();
    for device in devices(DType::F32).take(2) {
        let (weights, device) =
            (weights.to(&device).unwrap(), device.with_memory_limit(1 << 20).unwrap());
        let mut c = AnyTensor::zeros(DType::F32, [1500, 40]).unwrap();
        AnyGemm::new(x.view(), weights.t()).on(&device).write_to(c.view_mut()).unwrap();
        assert!(c.values().unwrap().eq(values(AnyGemm::new(x.view(), plain.view().t())).1));
    }
}

#[test]
fn a_plan_takes_other_weights_of_its_own_kind_only() {
    let (plain, weights) = integers(&[4, 8]);
    let (x, mut y) = ([1.0_f32; 8], [0.0_f32; 4]);
    let plan = Gemm::new(&x, weights.t()).plan(&y).unwrap();
    plan.run(&x, integers(&[4, 8]).1.t(), &mut y).unwrap();
    assert!(
        y.map(f64::from).iter().eq(&values(AnyGemm::new(
            View::new(&x, [8]).map(gemmux::AnyView::from).unwrap(),
            plain.view().t()
        ))
        .1)
    );
    let other = Quantised::quantise(plain.view(), WeightFormat::Q4_0).unwrap();
    let refusal = plan.run(&x, other.t(), &mut y).unwrap_err().to_string();
    assert!(refusal.contains("B is q4_0") && refusal.contains("plan is for int8"), "{refusal}");
}

#[test]
fn blocks_that_dont_fit_their_shape_are_refused() {
    let refusal = |format, bytes: usize, shape: &[usize]| {
        let error =
            QuantisedView::from_blocks(format, &vec![0; bytes], shape).map(drop).unwrap_err();
        (error.kind(), error.to_string())
    };
    let message = "shape [2, 32] takes 36 bytes in q4_0, but there are 35";
    assert_eq!(refusal(WeightFormat::Q4_0, 35, &[2, 32]), (ErrorKind::Shape, message.into()));
    assert!(refusal(WeightFormat::Q4_K, 144, &[2, 128]).1.contains("a multiple of 256"));
    assert!(refusal(WeightFormat::Q4_0, 18, &[32]).1.contains("two axes"));
    assert!(refusal(WeightFormat::Q4_0, 0, &[usize::MAX / 4, 8, 32]).1.contains("too many"));
    assert_eq!(refusal(WeightFormat::Nf4, 18, &[1, 32]).0, ErrorKind::Unsupported);
}

#[test]
fn a_plan_takes_packed_weights_whether_or_not_their_values_compress() {
    let ([n, k], device) = ([2048, 2048], Device::open("cpu").unwrap());
    let ordinary =
        Vec::from_iter((0..n * k).map(|at| bf16::from_bits(0x3f80 + (at % 3) as u16 * 0x80)));
    let mut pruned = ordinary.clone();
    pruned.iter_mut().step_by(2).for_each(|value| *value = bf16::ZERO);
    let packed =
        [&ordinary, &pruned].map(|it| device.pack(View::new(it, [n, k]).unwrap().t()).unwrap());
    let compresses = device.info().unwrap().architecture == "avx512";
    assert_eq!(packed.each_ref().map(|it| it.bytes() < 2 * n * k), [compresses, false]);
    let (x, mut y) = (vec![bf16::ONE; k], vec![0_f32; n]);
    for planned in &packed {
        let plan = Gemm::new(&x, planned).plan(&y).unwrap();
        for (weights, values) in packed.iter().zip([&ordinary, &pruned]) {
            plan.run(&x, weights, &mut y).unwrap();
            assert_eq!(y[n - 1], values[(n - 1) * k..].iter().map(|it| it.to_f32()).sum::<f32>());
        }
    }
}

#[test]
fn complex_weights_are_refused_and_not_cut_to_their_real_parts() {
    let weights = AnyTensor::zeros(DType::C64, [2, 32]).unwrap();
    let refusal = Quantised::quantise(weights.view(), WeightFormat::Int8).unwrap_err();
    assert_eq!(refusal.to_string(), "int8 holds real numbers, not c64");
}
