//! Seeded random products through the public API, against a plain loop in `f64`.

use std::sync::Mutex;
use std::{iter, thread};

use fastrand::Rng;
use gemmux::{Activation, AnyGemm, AnyTensor, AnyView, DType, Device, Precision, Result};

/// The distance from 1 to the next value of a result's type.
pub fn epsilon(dtype: DType) -> f64 {
    let steps = (1..).map(|bits| 0.5_f64.powi(bits));
    steps.take_while(|step| rounded(dtype, 1.0 + step) - 1.0 == *step).last().unwrap()
}

pub fn rounded(dtype: DType, value: f64) -> f64 {
    let mut bytes = [0; 8];
    dtype.encode(value, &mut bytes);
    dtype.decode(&bytes)
}

/// An array with any order, direction and spacing of its axes, among NaNs.
pub struct Array {
    dtype: DType,
    /// Every element of the storage, rounded to `dtype`.
    pub data: Vec<f64>,
    pub shape: Vec<usize>,
    pub strides: Vec<isize>,
    pub offset: usize,
}

/// Every index of a shape, in row-major order.
pub fn for_each_index(shape: &[usize], mut visit: impl FnMut(&[usize])) {
    let mut index = vec![0; shape.len()];
    for _ in 0..shape.iter().product() {
        visit(&index);
        for (position, &len) in index.iter_mut().zip(shape).rev() {
            *position = (*position + 1) % len;
            if *position > 0 {
                break;
            }
        }
    }
}

impl Array {
    pub fn new(random: &mut Rng, dtype: DType, shape: Vec<usize>, may_repeat: bool) -> Self {
        let (mut finest_first, is_plain) = (Vec::from_iter((0..shape.len()).rev()), random.bool());
        if random.bool() {
            let count = if is_plain { 2 } else { shape.len() };
            random.shuffle(&mut finest_first[..count.min(shape.len())]);
        }
        let mut strides = vec![0; shape.len()];
        let (mut extent, mut offset) = (1, if is_plain { 0 } else { random.usize(..9) });
        for axis in finest_first {
            let steps = [1, 1, 1, 1, 1, -1, 2, isize::from(!may_repeat)];
            let step = if is_plain { 1 } else { steps[random.usize(..8)] };
            strides[axis] = step * extent as isize;
            offset += shape[axis].saturating_sub(1) * strides[axis].min(0).unsigned_abs();
            extent = extent * (shape[axis] * step.unsigned_abs()).max(1)
                + if is_plain { 0 } else { random.usize(..3) };
        }
        let mut array = Self { dtype, data: vec![f64::NAN; extent + 9], shape, strides, offset };
        for_each_index(&array.shape.clone(), |index| {
            let position = array.position(index);
            array.data[position] = rounded(dtype, 2.0 * random.f64() - 1.0);
        });
        array
    }

    /// As in NumPy, indices align at the right, and an axis of length 1 ignores its own.
    pub fn position(&self, index: &[usize]) -> usize {
        let axes = self.shape.iter().zip(&self.strides).rev().zip(index.iter().rev());
        axes.fold(self.offset, |at, ((&len, stride), &index)| {
            at.wrapping_add_signed(if len > 1 { index as isize * stride } else { 0 })
        })
    }

    /// The `count` values along an axis that is counted from the end.
    pub fn along(
        &self,
        index: &[usize],
        from_end: usize,
        count: usize,
    ) -> impl Iterator<Item = f64> + use<'_> {
        let (start, stride) = (self.position(index), self.strides[self.shape.len() - from_end]);
        (0..count as isize).map(move |step| self.data[start.wrapping_add_signed(step * stride)])
    }

    pub fn tensor(&self, home: Option<&Device>) -> Result<AnyTensor> {
        let tensor = AnyTensor::from_values(self.dtype, [self.data.len()], self.data.clone())?;
        match home {
            Some(device) => device.upload_any(tensor.view()),
            None => Ok(tensor),
        }
    }

    pub fn view<'a>(&self, tensor: &'a AnyTensor) -> Result<AnyView<'a>> {
        tensor.strided(&self.shape, &self.strides, self.offset)
    }
}

fn activated(activation: Option<Activation>, x: f64) -> f64 {
    match activation {
        None => x,
        Some(Activation::Relu) => x.max(0.0),
        Some(Activation::Gelu) => x / 2.0 * libm::erfc(-x / 2_f64.sqrt()),
        Some(Activation::GeluTanh) => {
            let inner = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
            x / (1.0 + (-2.0 * inner).exp())
        }
        Some(_) => x / (1.0 + (-x).exp()),
    }
}

/// The shapes of A, B and C.
pub fn shapes(random: &mut Rng) -> [Vec<usize>; 3] {
    let batch: Vec<_> =
        (0..[0, 0, 0, 1, 2, 3][random.usize(..6)]).map(|_| random.usize(1..5)).collect();
    let longest: f64 = if batch.is_empty() { 200.0 } else { 30.0 };
    let [m, n, k] = [(); 3].map(|()| longest.powf(1.02 * random.f64() - 0.02) as usize);
    let mut own = |matrix: [usize; 2]| {
        let axes = batch.iter().map(|&len| if random.u8(..4) == 0 { 1 } else { len });
        Vec::from_iter(axes.chain(matrix))
    };
    let (a, b) = (own([m, k]), own([k, n]));
    let c = (0..batch.len()).map(|axis| a[axis].max(b[axis])).chain([m, n]).collect();
    [a, b, c]
}

/// The types of A, B, C and the bias. One product in four may have any legal combination.
fn formats(random: &mut Rng, device: &Device) -> [DType; 4] {
    use DType::{Bf16, F16, F32, F64};
    let is_served =
        |dtype| device.members().iter().all(|it| it.info().unwrap().dtypes.contains(&dtype));
    let is_mixed = random.u8(..4) == 0;
    loop {
        let [a, b, c, bias] = if is_mixed {
            [(); 4].map(|()| DType::ALL[random.usize(..DType::ALL.len())])
        } else {
            let input = [F32, F64, F16, Bf16][random.usize(..4)];
            let output = if random.bool() { input } else { input.accumulator() };
            [input, input, output, output]
        };
        if c.is_real_float()
            && [a, b].iter().all(|it| it.is_real_float())
            && AnyGemm::accepts(a, b, Some(bias), c)
            && [a, b, c].into_iter().all(is_served)
        {
            return [a, b, c, bias];
        }
    }
}

/// Runs one random product, and says what is wrong with its result if anything is.
fn run(random: &mut Rng, device: &Device) -> Result<Option<String>> {
    let types @ [a_type, b_type, c_type, bias_type] = formats(random, device);
    let [a, b, c] = shapes(random);
    let (rank, k) = (c.len(), a[c.len() - 1]);
    // A GPU compiles a kernel for each kind of epilogue, so there are few kinds.
    let (beta, bias_shape, activation) = match random.u8(..8) {
        0 => (random.f32() - 2.0, None, None),
        1 => (0.0, Some(vec![c[rank - 1]]), Some(Activation::GeluTanh)),
        2 => (1.0, Some(vec![c[rank - 2], 1]), Some([Activation::Relu, Activation::Silu][k % 2])),
        3 => (0.0, Some(c.clone()), Some(Activation::Gelu)),
        _ => (0.0, None, None),
    };
    let (alpha, beta) =
        (f64::from([1.0, 1.0, 0.0, 4.0 * random.f32() - 2.0][random.usize(..4)]), f64::from(beta));
    let precision = [Precision::Accurate, Precision::Strict][usize::from(random.u8(..4) == 0)];
    let (a, b) = (Array::new(random, a_type, a, true), Array::new(random, b_type, b, true));
    let c = Array::new(random, c_type, c, false);
    let bias = bias_shape.map(|shape| Array::new(random, bias_type, shape, true));

    let may_upload = device.info().is_some() && random.bool();
    let mut home = || Some(device).filter(|_| may_upload && random.u8(..4) > 0);
    let (a_data, b_data, mut c_data) = (a.tensor(home())?, b.tensor(home())?, c.tensor(home())?);
    let bias_data = bias.as_ref().map(|bias| bias.tensor(home())).transpose()?;
    let mut gemm = AnyGemm::new(a.view(&a_data)?, b.view(&b_data)?).on(device).precision(precision);
    if let Some((bias, data)) = bias.as_ref().zip(bias_data.as_ref()) {
        gemm = gemm.bias(bias.view(data)?);
    }
    let gemm = gemm.alpha(alpha).beta(beta).activation(activation);
    gemm.write_to(c_data.strided_mut(&c.shape, &c.strides, c.offset)?)?;

    let (mut found, mut fault) = (Vec::from_iter(c_data.view().to_host()?.values()?), None);
    let (epsilon, output_epsilon) = (epsilon(c_type.accumulator()), epsilon(c_type));
    for_each_index(&c.shape, |index| {
        let (batch, row, col) = (&index[..rank - 2], index[rank - 2], index[rank - 1]);
        let terms = a.along(&[batch, &[row, 0]].concat(), 1, k).zip(b.along(
            &[batch, &[0, col]].concat(),
            2,
            k,
        ));
        let (sum, size) =
            terms.fold((0.0, 0.0), |(sum, size), (a, b)| (sum + a * b, size + (a * b).abs()));
        let (position, bias) =
            (c.position(index), bias.as_ref().map_or(0.0, |it| it.data[it.position(index)]));
        let old = beta * c.data[position];
        let before = alpha * sum + old + bias;
        // No activation is steeper than 1.13. The last term is the smallest step of f16.
        let summing =
            epsilon * ((k + 8) as f64 * (alpha * size).abs() + 2.0 * (old.abs() + bias.abs()));
        let expected = activated(activation, before);
        let activating =
            if activation.is_some() { 0.13 * summing + 8.0 * epsilon * before.abs() } else { 0.0 };
        let underflow = if c_type == DType::F16 { 6e-8 } else { 0.0 };
        let allowed = summing + activating + output_epsilon * expected.abs() + underflow;
        let value = std::mem::replace(&mut found[position], f64::NAN);
        if value.is_nan() || (value - expected).abs() > allowed {
            fault.get_or_insert(format!(
                "{types:?}: {index:?} of {:?} is {value}, not {expected}",
                c.shape
            ));
        }
    });
    let has_written_beside = found.into_iter().any(|value| !value.is_nan());
    Ok(fault.or_else(|| has_written_beside.then(|| "it wrote beside C".into())))
}

#[test]
fn random_products_keep_the_bound() {
    for_each_seed(run);
}

/// Runs each seed's product on a random device, on `auto` or on a list of them all.
pub fn for_each_seed(run: fn(&mut Rng, &Device) -> Result<Option<String>>) {
    for_each_seed_with_turn(|random, device, _| run(random, device));
}

/// The same, with a number that grows by one after every 2,000 seeds.
pub fn for_each_seed_with_turn(
    run: impl Fn(&mut Rng, &Device, usize) -> Result<Option<String>> + Sync,
) {
    let seeds = std::env::var("GEMMUX_STRESS_CASES").unwrap_or_else(|_| "0..2000".into());
    let (first, end) = seeds.split_once("..").expect("GEMMUX_STRESS_CASES is FIRST..END");
    let seeds = Mutex::new(first.parse().unwrap()..end.parse().unwrap());
    let mut devices = crate::devices();
    let all = Vec::from_iter(devices.iter().map(Device::name)).join(",");
    devices.extend(["auto", &all].map(|name| Device::open(name).unwrap()));
    let run_seeds = || {
        for seed in iter::from_fn(|| seeds.lock().unwrap().next()) {
            let random = &mut Rng::with_seed(seed);
            let device = &devices[random.usize(..devices.len())];
            let outcome = run(random, device, seed as usize / 2000);
            assert!(matches!(outcome, Ok(None)), "seed {seed} on {device}: {outcome:?}");
        }
    };
    // A GPU's driver compiles kernels in parallel only for several threads.
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(run_seeds);
        }
    });
}
