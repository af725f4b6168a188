//! Complex numbers, integers and triangles, as the typed API offers them.

use gemmux::{
    Activation, AnyGemm, AnyView, Complex32, Complex64, DType, Device, ErrorKind, Gemm, Result,
    Tensor, Triangle, View,
};

use crate::{devices, square};

fn noise(shape: [usize; 2]) -> Result<Tensor<Complex32>> {
    let mut random = fastrand::Rng::with_seed(shape[0] as u64);
    let values = std::iter::repeat_with(|| Complex32::new(random.f32() - 0.5, random.f32() - 0.5));
    Tensor::from_vec(values.take(shape[0] * shape[1]).collect(), shape)
}

#[test]
fn a_conjugate_is_lazy_until_it_is_copied() -> Result<()> {
    let (x, y) = ([Complex32::new(1.0, 2.0)], [Complex32::new(3.0, -1.0)]);
    let view = View::new(&x, [1])?.conj();
    assert_eq!((view.to_vec()?, view.conj().to_vec()?), (vec![x[0].conj()], x.to_vec()));
    assert_eq!(square().conj().to_vec()?, square().to_vec()?);
    for device in devices(DType::C64) {
        let uploaded = device.upload(view)?;
        assert_eq!(uploaded.view().conj().to_vec()?, x);
        let product = Gemm::new(&uploaded, &y).alpha(Complex32::I).compute()?;
        assert_eq!(product.to_vec()?, [Complex32::I * x[0].conj() * y[0]]);
    }
    let plan = Gemm::new(view, &y).plan(View::new(&y, [0_usize; 0])?)?;
    let refusal = plan.run(&x, &y, &mut Tensor::zeros([0_usize; 0])?).unwrap_err();
    assert!(refusal.to_string().contains("the plan is for conjugated c64"), "{refusal}");
    Ok(())
}

#[test]
fn a_real_operand_has_no_imaginary_part_to_meet_an_infinity() -> Result<()> {
    let x = [Complex64::new(f64::INFINITY, 1.0)];
    assert_eq!(Gemm::mixed(&x, &[2.0_f32]).compute()?.as_slice()?, [x[0] * 2.0]);
    Ok(())
}

#[test]
fn integers_wrap_around_unless_the_result_is_wider() -> Result<()> {
    let gemm = Gemm::new(&[127_i8, -128, 100], &[127_i8, -128, 3]);
    assert_eq!(gemm.compute()?.as_slice()?, [32_813_i32 as i8]);
    assert_eq!(gemm.compute_as::<i32>()?.as_slice()?, [32_813]);
    assert_eq!(
        Gemm::new(&[u64::MAX, 1 << 40], &[3, 1 << 30]).compute()?.as_slice()?,
        [u64::MAX - 2]
    );
    assert_eq!(Gemm::mixed(&[u64::MAX], &[-1_i8]).compute()?.as_slice()?, [-(u64::MAX as f64)]);
    let paths = Gemm::new(&[true; 256], &[true; 256]);
    assert_eq!(
        (paths.compute()?.into_vec()?, paths.compute_as::<i32>()?.into_vec()?),
        (vec![true], vec![256])
    );
    let bytes = AnyView::new(DType::Bool, &[0, 7], [2])?.typed::<bool>().unwrap();
    assert_eq!(bytes.to_vec()?.into_iter().map(u8::from).collect::<Vec<_>>(), [0, 1]);
    Ok(())
}

#[test]
fn a_named_gpu_refuses_integers() -> Result<()> {
    for device in devices(DType::F32).filter(|it| it.name() != "cpu") {
        let refusal = Gemm::mixed(&[1_i16], &[1.0_f32]).on(&device).compute().unwrap_err();
        assert_eq!(refusal.to_string(), format!("{device} can't multiply i16: use cpu"));
    }
    Ok(())
}

#[test]
fn a_plan_follows_whether_b_is_the_adjoint_of_a() -> Result<()> {
    let (x, other, cpu) = (noise([100, 60])?, noise([101, 60])?, Device::open("cpu")?);
    let (x, y) = (x.view(), other.view().slice(0, ..100)?);
    let product =
        |b: View<'_, Complex32>| Gemm::new(x, b.t().conj()).on(&cpu).compute()?.into_vec();
    let mut c = Tensor::<Complex32>::zeros([100, 100])?;
    for planned in [x, y] {
        let plan = Gemm::new(x, planned.t().conj()).on(&cpu).plan(&c)?;
        for given in [x, y] {
            plan.run(x, given.t().conj(), &mut c)?;
            assert_eq!(c.as_slice()?, product(given)?);
        }
    }
    Ok(())
}

#[test]
fn options_that_do_not_suit_the_result_are_refused() -> Result<()> {
    let (whole, complex) = (View::new(&[1, 2, 3, 4], [2, 2])?, noise([2, 2])?);
    let (real, lower) = (Gemm::new(square(), square()), Triangle::Lower);
    let refusals: [(AnyGemm<'_>, &str); 7] = [
        (real.clone().alpha(Complex32::I).into(), "must be real for a result of type f32"),
        (Gemm::new(whole, whole).alpha(0.5).into(), "must be integers, not 0.5"),
        (Gemm::new(whole, whole).activation(Activation::Relu).into(), "a result of type i32"),
        (real.clone().triangle(lower).bias(&[1.0_f32; 2]).into(), "to one triangle"),
        (real.triangle(lower).activation(Activation::Relu).into(), "to one triangle"),
        (Gemm::new(square(), &[1.0; 2]).triangle(lower).into(), "C has shape [2]"),
        (Gemm::new(&complex, &complex).hermitian(lower).alpha(Complex32::I).into(), "Hermitian"),
    ];
    for (gemm, words) in refusals {
        let refusal = gemm.compute().unwrap_err();
        assert!(refusal.to_string().contains(words), "{refusal}");
    }
    let packed = Device::open("cpu")?.pack(View::new(&[1.0_f32; 4096], [64, 64])?)?;
    let refusal = Gemm::mixed(&[Complex32::I; 64], &packed).compute().unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unsupported);
    Ok(())
}
