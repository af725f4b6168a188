//! Seeded products by quantised, packed and plain weights, with and without batch invariance.

use fastrand::Rng;
use gemmux::{
    AnyGemm, AnyOperand, AnyTensor, AnyView, DType, Device, Element, Quantised, Result,
    WeightFormat, bf16, f16,
};

use crate::cases::{Array, epsilon, for_each_seed_with_turn, rounded};

/// A product's weights, and the value of each, in rows of k.
struct Weights<'a> {
    operand: AnyOperand<'a>,
    values: Vec<f64>,
    /// The relative error with which a kernel may read a weight.
    rounding: f64,
}

fn run(random: &mut Rng, device: &Device, turn: usize) -> Result<Option<String>> {
    // A GPU compiles kernels for each format and type, so it keeps one pair for many seeds.
    let is_cpu = device.members().iter().all(|it| it.name() == "cpu");
    let turn = if is_cpu { random.usize(..1 << 16) } else { turn };
    let format = WeightFormat::ALL[turn % WeightFormat::ALL.len()];
    match (turn + turn / WeightFormat::ALL.len()) % 3 {
        0 => run_in::<f32>(random, device, format),
        1 => run_in::<f16>(random, device, format),
        _ => run_in::<bf16>(random, device, format),
    }
}

fn run_in<T: Element>(
    random: &mut Rng,
    device: &Device,
    format: WeightFormat,
) -> Result<Option<String>> {
    let [n, k] = [150.0_f64, 900.0].map(|longest| longest.powf(random.f64().sqrt()) as usize);
    let is_quantised = random.u8(..4) > 0;
    let stored = if is_quantised { DType::Bf16 } else { T::DTYPE };
    let values = Vec::from_iter((0..n * k).map(|_| rounded(stored, 2.0 * random.f64() - 1.0)));
    let plain = AnyTensor::from_values(stored, [n, k], values.clone())?;
    let home = device.info().map_or_else(|| Device::open("cpu"), |_| Ok(device.clone()))?;
    let mut multiply = |operand: AnyOperand<'_>, values, rounding| {
        multiply(random, device, T::DTYPE, &Weights { operand, values, rounding }, [n, k])
    };
    if is_quantised {
        let quantised = Quantised::quantise(plain.view(), format)?;
        let values = quantised.view().decode()?.into_vec()?.into_iter().map(f64::from).collect();
        let fault = multiply(quantised.to(&home)?.t().into(), values, epsilon(T::DTYPE))?;
        Ok(fault.map(|fault| format!("{format}: {fault}")))
    } else if n.is_multiple_of(2) {
        let packed = home.pack(plain.view().typed::<T>().unwrap().t())?;
        multiply((&packed).into(), values, 0.0)
    } else {
        multiply(plain.view().t().into(), values, 0.0)
    }
}

fn multiply(
    random: &mut Rng,
    device: &Device,
    dtype: DType,
    weights: &Weights<'_>,
    [n, k]: [usize; 2],
) -> Result<Option<String>> {
    let (m, is_invariant) = (80.0_f64.powf(random.f64()) as usize, random.bool());
    let x = Array::new(random, dtype, vec![m, k], true);
    let stored = x.tensor(Some(device).filter(|it| it.info().is_some() && random.bool()))?;
    let product = |x: AnyView<'_>| -> Result<Vec<f64>> {
        let y = AnyGemm::new(x, weights.operand).invariant(is_invariant).on(device).compute()?;
        Ok(y.view().to_host()?.values()?.collect())
    };
    let (found, shape) = (product(x.view(&stored)?)?, format!("{dtype} {m}x{n}x{k}"));
    let row_of = |row| Vec::from_iter(x.along(&[row, 0], 1, k));

    let (summing, output) = ((k + 8) as f64 * f64::from(f32::EPSILON), epsilon(dtype));
    // This is the smallest step of f16.
    let underflow = if dtype == DType::F16 { 6e-8 } else { 0.0 };
    for (row, found) in found.chunks(n).enumerate() {
        let inputs = row_of(row);
        for (col, (found, column)) in found.iter().zip(weights.values.chunks(k)).enumerate() {
            let terms = inputs.iter().zip(column).map(|(x, w)| x * w);
            let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), it| (sum + it, size + it.abs()));
            let allowed = (summing + weights.rounding) * size + output * sum.abs() + underflow;
            if found.is_nan() || (found - sum).abs() > allowed {
                return Ok(Some(format!("[{row}, {col}] of {shape} is {found}, not {sum}")));
            }
        }
    }
    if !is_invariant {
        return Ok(None);
    }
    let rows = Vec::from_iter((0..random.usize(1..4).pow(3)).map(|_| random.usize(..m)));
    let values = Vec::from_iter(rows.iter().flat_map(|&row| row_of(row)));
    let again = product(AnyTensor::from_values(dtype, [rows.len(), k], values)?.view())?;
    let before = rows.iter().flat_map(|row| &found[row * n..][..n]);
    let differs = before.zip(again).any(|(before, again)| before.to_bits() != again.to_bits());
    Ok(differs.then(|| format!("the rows {rows:?} of {shape} have other bits alone")))
}

#[test]
fn random_products_by_weights_keep_the_bound_and_their_bits() {
    for_each_seed_with_turn(run);
}
