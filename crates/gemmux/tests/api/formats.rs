//! Every format, and every pair of formats, on every device that serves them.

use gemmux::{
    AnyGemm, AnyTensor, AnyView, DType, Device, Element, ErrorKind, Gemm, Precision, Promote,
    Result, View, bf16, f16,
};

/// The devices that keep the promise of accuracy.
fn devices() -> impl Iterator<Item = Device> {
    let names = gemmux::devices().devices.into_iter().map(|info| info.name);
    names.filter(|name| name != "coreml").map(|name| Device::open(&name).unwrap())
}

fn serves(device: &Device, dtype: DType) -> bool {
    device.info().unwrap().dtypes.contains(&dtype)
}

/// Small integers, which every format holds and whose sums are exact.
fn integers(dtype: DType, shape: &[usize], seed: u64) -> AnyTensor {
    let mut random = fastrand::Rng::with_seed(seed);
    AnyTensor::from_values(dtype, shape, std::iter::repeat_with(|| random.i8(-2..=2).into()))
        .unwrap()
}

fn values(view: AnyView<'_>) -> Vec<f64> {
    view.to_host().unwrap().values().unwrap().collect()
}

fn in_f64(view: AnyView<'_>) -> AnyTensor {
    AnyTensor::from_values(DType::F64, view.shape(), values(view)).unwrap()
}

#[test]
fn every_pair_gives_the_exact_product_in_the_promoted_type() -> Result<()> {
    let cpu = Device::open("cpu")?;
    let pairs = DType::ALL.iter().flat_map(|&a| DType::ALL.iter().map(move |&b| (a, b)));
    for device in devices() {
        for (a, b) in pairs
            .clone()
            .filter(|&(a, b)| [a, b, a.promoted(b)].iter().all(|&it| serves(&device, it)))
        {
            if a.promoted(b).is_integer() {
                continue;
            }
            let (x, w) = (integers(a, &[2, 1, 5, 19], 1), integers(b, &[3, 7, 23], 2));
            let bias = integers(DType::Bf16, &[7], 3);
            let product = |x: &AnyTensor, w: &AnyTensor, device| {
                let w = w.view().slice(2, 3..22)?.t();
                AnyGemm::new(x.view(), w).bias(bias.view()).on(device).compute()
            };
            let exact = product(&in_f64(x.view()), &in_f64(w.view()), &cpu)?;
            let from_host = product(&x, &w, &device)?;
            let (x, w) = (device.upload_any(x.view())?, device.upload_any(w.view())?);
            for result in [from_host, product(&x, &w, &device)?] {
                assert_eq!(result.dtype(), a.promoted(b));
                assert_eq!(values(result.view()), values(exact.view()), "{a} by {b} on {device}");
            }
        }
    }
    Ok(())
}

#[test]
fn every_value_of_a_narrow_format_is_decoded_exactly() -> Result<()> {
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.size() <= 2 && dtype.is_real_float()) {
        let count = 1 << dtype.bits();
        let codes: Vec<u16> = match dtype.size() {
            1 => (0..=u8::MAX).step_by(2).map(|low| u16::from_ne_bytes([low, low + 1])).collect(),
            _ => (0..=u16::MAX).collect(),
        };
        let column = AnyView::new(dtype, bytemuck::cast_slice(&codes), [count, 1])?;
        for device in devices() {
            for wide in [DType::F32, DType::F64].into_iter().filter(|&it| serves(&device, it)) {
                let one = AnyTensor::from_values(wide, [1], [1.0])?;
                let gemm = AnyGemm::new(column, one.view()).precision(Precision::Strict);
                let decoded = gemm.on(&device).compute()?;
                // Only the CPU and CUDA promise to keep what is subnormal in f32.
                let keeps_all = device.name() == "cpu" || device.name().starts_with("cuda");
                for (decoded, exact) in decoded.values()?.zip(values(column)) {
                    let is_flushed = !keeps_all && decoded == 0.0 && (exact as f32).is_subnormal();
                    let is_same = decoded == exact || (decoded.is_nan() && exact.is_nan());
                    assert!(is_same || is_flushed, "{exact} in {dtype} on {device}: {decoded}");
                }
            }
        }
    }
    Ok(())
}

#[test]
fn the_traits_promote_as_the_values_do() {
    fn check<A: Promote<B>, B: Element>() {
        assert_eq!(<A::Output>::DTYPE, A::DTYPE.promoted(B::DTYPE));
    }
    macro_rules! check_pairs {
        ($($type:ty),+) => { check_pairs!(@each [$($type),+] [$($type),+]) };
        (@each [$($a:ty),+] $all:tt) => { $(check_pairs!(@with $a, $all);)+ };
        (@with $a:ty, [$($b:ty),+]) => { $(check::<$a, $b>();)+ };
    }
    use gemmux::{Complex32, Complex64, F8E4M3};
    check_pairs!(
        F8E4M3, f16, bf16, f32, f64, Complex32, Complex64, bool, i8, i16, i32, i64, u8, u16, u32,
        u64
    );
}

#[test]
fn packed_weights_serve_activations_of_another_type() -> Result<()> {
    let weights: Vec<_> = (0..3 * 200).map(|i| f16::from_f32((i % 7) as f32)).collect();
    let weights = View::new(&weights, [3, 200])?;
    let packed = Device::open("cpu")?.pack(weights)?;
    let x = [0.5_f32, 1.0 + f32::EPSILON * 8.0, -2.0];
    let expected = Gemm::mixed(&x, weights).compute()?;
    assert_eq!(Gemm::mixed(&x, &packed).compute()?.as_slice()?, expected.as_slice()?);
    let refusal = Gemm::mixed(&[1.0_f64; 3], &packed).compute().unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unsupported);
    assert!(refusal.to_string().ends_with("pack it as f64"), "{refusal}");
    Ok(())
}

#[test]
fn a_product_that_would_narrow_is_refused_with_c_untouched() -> Result<()> {
    let (wide, narrow) = (integers(DType::F32, &[2, 2], 1), integers(DType::F16, &[2, 2], 2));
    let mut c = AnyTensor::from_values(DType::F16, [2, 2], [7.0; 4])?;
    let refusal = AnyGemm::new(wide.view(), narrow.view()).write_to(c.view_mut()).unwrap_err();
    assert_eq!(refusal.to_string(), "the result of f32 times f16 must be f32, not f16");
    assert!(c.values()?.eq([7.0; 4]));
    Ok(())
}

#[test]
fn bytes_that_cannot_be_the_array_are_refused() {
    let words = [0_u32; 3];
    let bytes: &[u8] = bytemuck::cast_slice(&words);
    let refusal = |bytes, shape| AnyView::new(DType::F32, bytes, [shape]).unwrap_err().to_string();
    assert!(refusal(&bytes[1..9], 2).contains("not aligned for f32"));
    assert!(refusal(&bytes[..7], 2).contains("7 bytes are not a whole number"));
    assert!(refusal(bytes, 2).contains("has 2 elements, but the data has 3"));
}
