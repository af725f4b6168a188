//! The operators against candle's own arithmetic, and candle's `matmul` on the stand-in for `gemm`.

use std::sync::LazyLock;

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{D, DType, Device, Module, Result, Tensor, Var};
use gemmux_candle::{QuantisedLinear, matmul};

/// The GPU with the feature `cuda`, and else the CPU.
static DEVICE: LazyLock<Device> = LazyLock::new(|| Device::cuda_if_available(0).unwrap());

/// Small integers keep every sum exact.
fn integers(shape: &[usize]) -> Result<Tensor> {
    let values = (0..shape.iter().product()).map(|it: usize| (it * 7 % 5) as f32 - 2.0);
    Tensor::from_iter(values, &DEVICE)?.reshape(shape)
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_dtype(DType::F32).and_then(|it| it.flatten_all()?.to_vec1()).unwrap()
}

/// The product by elementwise operations, which owe nothing to gemmux.
fn by_definition(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    match (a.rank(), b.rank()) {
        (_, 1) => a.broadcast_mul(b)?.sum(D::Minus1),
        (1, _) => a.unsqueeze(1)?.broadcast_mul(b)?.sum(D::Minus2),
        (rank, other) => a.unsqueeze(rank)?.broadcast_mul(&b.unsqueeze(other - 2)?)?.sum(D::Minus2),
    }
}

#[test]
fn products_and_gradients_of_every_shape_and_type() -> Result<()> {
    let shapes: [[&[usize]; 2]; 6] = [
        [&[4, 3], &[3, 5]],
        [&[2, 4, 3], &[3, 2]],
        [&[2, 1, 2, 3], &[3, 3, 2]],
        [&[3], &[2, 3, 4]],
        [&[2, 4, 3], &[3]],
        [&[3], &[3]],
    ];
    for ([a, b], dtype) in shapes.into_iter().zip([DType::BF16, DType::F16, DType::F64].repeat(2)) {
        let run = |multiply: fn(&Tensor, &Tensor) -> Result<Tensor>, dtype| {
            let (a, b) = (
                Var::from_tensor(&integers(a)?.to_dtype(dtype)?)?,
                Var::from_tensor(&integers(b)?.to_dtype(dtype)?)?,
            );
            let c = multiply(&a, &b)?;
            let gradients = (&c * integers(c.dims())?.to_dtype(dtype)?)?.sum_all()?.backward()?;
            let all = [&c, gradients.get(&a).unwrap(), gradients.get(&b).unwrap()];
            Result::Ok(all.map(|it| (it.dims().to_vec(), values(it))))
        };
        assert_eq!(run(matmul, dtype)?, run(by_definition, DType::F32)?, "{a:?} by {b:?}");
    }
    Ok(())
}

#[test]
fn strided_operands_through_the_operator_and_through_candle() -> Result<()> {
    let (a, b) = (integers(&[3, 9, 20])?.narrow(1, 2, 6)?, integers(&[3, 17, 20])?.t()?);
    let expected = values(&by_definition(&a, &b)?);
    assert_eq!(values(&matmul(&a, &b)?), expected);
    assert_eq!(values(&a.contiguous()?.matmul(&b)?), expected);
    let refusal = matmul(&a, &a).unwrap_err().to_string();
    assert!(refusal.contains("[3, 6, 20] by B of shape [3, 6, 20]"), "{refusal}");
    Ok(())
}

#[test]
fn quantised_weights_match_their_decoded_values() -> Result<()> {
    use GgmlDType::{Q2K, Q3K, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0};
    let x = Var::from_tensor(&integers(&[2, 3, 256])?)?;
    for format in [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K] {
        let weights = QTensor::quantize(&integers(&[20, 256])?.sin()?, format)?;
        let decoded = weights.dequantize(&DEVICE)?.t()?;
        let results =
            [QuantisedLinear::from_qtensor(&weights)?.forward(&x)?, by_definition(&x, &decoded)?];
        let [ours, theirs] = results.map(|y| {
            let gradients =
                (&y * integers(y.dims()).unwrap()).and_then(|it| it.sum_all()?.backward());
            [values(&y), values(gradients.unwrap().get(&x).unwrap())].concat()
        });
        // No sum of magnitudes exceeds 512, and each has 256 terms at most.
        let bound = 2.0 * 264.0 * f32::EPSILON * 512.0;
        assert!(ours.iter().zip(theirs).all(|(x, y)| (x - y).abs() <= bound), "{format:?}");
    }
    Ok(())
}

#[test]
fn weights_keep_their_values_between_devices() -> Result<()> {
    let weights = QTensor::quantize(&integers(&[20, 64])?, GgmlDType::Q8_0)?;
    let (layer, x) = (QuantisedLinear::from_qtensor(&weights)?, integers(&[64, 64])?);
    let identity = Tensor::eye(64, DType::F32, &Device::Cpu)?;
    let on_cpu = layer.to_device(&Device::Cpu)?;
    assert_eq!(values(&on_cpu.forward(&identity)?), values(&weights.dequantize(&DEVICE)?.t()?));
    assert_eq!(values(&on_cpu.to_device(&DEVICE)?.forward(&x)?), values(&layer.forward(&x)?));
    assert_eq!(layer.forward(&x.narrow(0, 0, 0)?)?.dims(), [0, 20]);
    Ok(())
}
