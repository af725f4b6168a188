//! Operands of different types, which the kernels read in place or the conversion pass decodes.

use gemmux::{
    AnyGemm, AnyTensor, AnyView, DType, ErrorKind, Gemm, Promote, bf16, f16, interruptible,
};

use crate::support::{
    Number, cpu, exact_product, integers, is_rounding_of, matrices, with_each_kernel,
};

/// Batch, m, n and k that reach every method, the fast path and split-K.
const SHAPES: [[usize; 4]; 8] = [
    [1, 3, 3, 3],
    [5, 4, 4, 4],
    [3, 9, 13, 7],
    [1, 37, 1, 33],
    [1, 5, 131, 2],
    [2, 14, 70, 35],
    [1, 2, 5, 131],
    [1, 2, 3, 30_001],
];

fn read_in_place<A: Number + Promote<B, Output = f32>, B: Number>() {
    for ([batch, m, n, k], layout) in
        SHAPES.into_iter().flat_map(|it| (0..4).map(move |layout| (it, layout)))
    {
        let (a_shape, b_shape) = ([batch, m, k], [batch, k, n]);
        let [a_by_columns, b_by_columns] = [1, 2].map(|bit| layout & bit != 0);
        let (a, b) = (integers::<f32>(batch * m * k, 1), integers::<f32>(batch * k * n, 2));
        let exact =
            exact_product(matrices(&a, a_shape, a_by_columns), matrices(&b, b_shape, b_by_columns));
        let (a, b) = (integers::<A>(a.len(), 1), integers::<B>(b.len(), 2));
        let (a, b) = (matrices(&a, a_shape, a_by_columns), matrices(&b, b_shape, b_by_columns));
        let case = format!("{} by {}, {batch}x{m}x{n}x{k}, layout {layout}", A::DTYPE, B::DTYPE);
        let judge =
            |kernel: &str, c: &[f32]| assert!(is_rounding_of(c, &exact), "{kernel}, {case}");
        with_each_kernel(&Gemm::mixed(a, b), f32::NAN, judge);
        if batch == 1 {
            let packed = cpu().pack(b.index(0, 0).unwrap()).unwrap();
            with_each_kernel(&Gemm::mixed(a, &packed), f32::NAN, judge);
        }

        let (device, bias) = (cpu(), integers::<bf16>(n, 3));
        let gemm = Gemm::mixed(a, b).mixed_bias(&bias).on(&device);
        let c = gemm.compute().unwrap();
        let biased = exact.iter().zip(bias.iter().cycle()).map(|(sum, bias)| sum + bias.value());
        assert!(is_rounding_of(c.as_slice().unwrap(), &Vec::from_iter(biased)), "{case}");
        let plan = gemm.plan(&c).unwrap().to_string();
        assert!(!plan.contains("converted"), "{plan}");
    }
}

#[test]
fn sixteen_bit_operands_of_an_f32_product_are_read_in_place() {
    read_in_place::<f32, f16>();
    read_in_place::<bf16, f32>();
    read_in_place::<f16, bf16>();
}

fn small_integers(dtype: DType, shape: [usize; 2]) -> AnyTensor {
    AnyTensor::from_values(dtype, shape, (0..5).map(|it| f64::from(it) - 2.0).cycle()).unwrap()
}

/// The rows are longer than the pass's buffer, and its tasks start in the middle of them.
#[test]
fn a_large_operand_is_converted_with_any_strides() {
    let (device, [k, n]) = (cpu(), [67, 1031]);
    let row = small_integers(DType::F64, [1, k]);
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.name().starts_with(['f', 'i', 'c'])) {
        let pattern = small_integers(dtype, [1, 5]);
        let bytes = pattern.as_bytes().unwrap().repeat(2 * k * n / 5 + 1);
        let mut words = vec![0_u64; bytes.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(&bytes);
        for (strides, first) in [([n as isize + 1, 1], 0), ([2 * n as isize, -2], 2 * n - 2)] {
            let origin = words.as_ptr().cast::<u8>().wrapping_add(first * dtype.size());
            // SAFETY: both layouts stay within the first `2 * k * n` elements.
            let b = unsafe { AnyView::from_raw_parts(dtype, origin, [k, n], strides) }.unwrap();
            let value = |index: isize| (index % 5 - 2) as f64;
            let term = |i: isize, j: isize| {
                value(i) * value(first as isize + i * strides[0] + j * strides[1])
            };
            let exact = (0..n as isize).map(|j| (0..k as isize).map(|i| term(i, j)).sum::<f64>());
            let c = AnyGemm::new(row.view(), b).on(&device).compute().unwrap();
            assert!(c.values().unwrap().eq(exact), "{dtype} with strides {strides:?}");
        }
    }
}

/// Each panel's product is too short to poll, so the conversion must.
#[test]
fn a_long_conversion_ends_when_the_caller_says_so() {
    let (device, data) = (cpu(), vec![1.0_f32; 1 << 18]);
    let (row, b) = (vec![1.0_f64; 512], matrices(&data, [1, 512, 512], false));
    let gemm = Gemm::mixed(&row, b).on(&device);
    let failure = interruptible(&|| true, || (0..100_000).find_map(|_| gemm.compute().err()));
    assert_eq!(failure.map(|it| it.kind()), Some(ErrorKind::Interrupted));
}
