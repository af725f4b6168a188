//! Products with quantised weights. The cases are derived from [`Encoding::examples`].

use gemmux_quantised::{Codes, Encoding, UNIT, WeightFormat};

use super::builder::{DENSE, Formats, Shape, Spacings, Variant, any_spacings, single};
use super::{Example, LARGE, PANELS, QUANTISED, Suite};
use crate::backend::fixture::Values::{List, OneHot, Uniform};
use crate::backend::fixture::{Case, OperandSpec, Random, Values};
use crate::format::DType;
use crate::problem::Precision;

/// Activations that `fast` keeps when it rounds them to 8 bits, because each run has a largest
/// magnitude of 127. So the usual bound applies.
const BYTES: Values =
    List(&[127.0, -3.0, -127.0, 55.0, 127.0, -90.0, 127.0, 0.0, -127.0, 18.0, -127.0, 1.0, -41.0]);

/// In five rows of 64, two have an Inf, two a NaN, and one has neither.
const WITH_NON_FINITE: [f64; 193] = {
    let mut values = [127.0; 193];
    (values[3], values[100]) = (f64::INFINITY, f64::NAN);
    values
};

pub(super) fn add(suite: &mut Suite) {
    let random = &mut Random::new(6, 0);
    for (index, example) in Encoding::examples().into_iter().enumerate() {
        let is_lossless = example.1.codes == Codes::Bf16In12;
        let narrow = if index % 2 == 0 || is_lossless { DType::Bf16 } else { DType::F16 };
        // Each variant costs a GPU a compilation, so a format has one for each type.
        let fused = Variant::fused(narrow)[index % 5];
        for (dtype, variant) in [(DType::F32, Variant::default()), (narrow, fused)] {
            let case = |shape, spacings| weights(example, dtype, variant, shape, spacings);
            let [m, n] = [1 + random.below(8), 1 + random.below(70)];
            let [rows, k] = [random.pick(&[9, 20, 37]), random.pick(&[1088, 1280])];
            for shape in [single(1, 83, 1056), single(m, n, 333), single(37, 50, 544)] {
                suite.add(QUANTISED, case(shape, any_spacings(random)));
            }
            if dtype != DType::F32 {
                // Tensor cores with a pipeline of stages take k in steps of 64 or 128.
                suite.add(QUANTISED, case(single(rows, 141, k), DENSE));
            }
            let mut fast = case(single([1, 3, 21][random.below(3)], 70, 592), DENSE);
            (fast.options.precision, fast.a.values) = (Precision::Fast, BYTES);
            suite.add(QUANTISED, fast);
            if dtype != DType::F16 {
                // The results are finite, but sums of the codes before their scales might not be.
                let mut huge = case(single(2, 20, 64), DENSE);
                huge.a.values = Uniform(4e36);
                suite.add(QUANTISED, huge);
            }
            // This shows each weight by itself.
            let mut picked = case(single(16, 40, 288), DENSE);
            picked.a.values = OneHot;
            suite.add(QUANTISED, picked);
        }
        let plain = |shape| weights(example, DType::F32, Variant::default(), shape, DENSE);
        let mut non_finite = plain(single(5, 20, 64));
        non_finite.a.values = List(&WITH_NON_FINITE);
        non_finite.options.precision = random.pick(&[Precision::Accurate, Precision::Fast]);
        suite.add(QUANTISED, non_finite);
        suite.add(QUANTISED, Case { is_transposed: true, ..plain(single(3, 33, 96)) });
        // Kernels don't read weights whose rows are along n, so they are decoded panel by panel.
        let mut along_n = plain(single(3, 500, 40));
        along_n.b = OperandSpec::quantised(example, &[40, 500]);
        suite.add(PANELS, along_n);
        if index % 6 == 0 {
            add_other_operands(suite, example);
        }
        if example.0 == WeightFormat::Int8 {
            // Both operands are int8, with scales for whole rows or for groups.
            for (groups, m) in [([0, 0], 11), ([64, 0], 1), ([96, 64], 7), ([0, 16], 30)] {
                let [a, b] =
                    groups.map(|group| (example.0, Encoding { group, ..example.1 }, false));
                let mut both =
                    weights(b, DType::F32, Variant::default(), single(m, 37, 301), DENSE);
                both.a = OperandSpec::quantised(a, &[m, 301]);
                suite.add(QUANTISED, both);
            }
        }
        if matches!(example.0, WeightFormat::Int8 | WeightFormat::Fp8E5M2) {
            add_codes_by_codes(suite, example);
        }
        let large = weights(example, narrow, Variant::default(), single(300, 2100, 4096), DENSE);
        suite.add(LARGE, Case { is_sampled: true, ..large });
    }
}

/// Adds products of two 8-bit operands whose scales cover whole rows or long groups, as tensor cores
/// need.
fn add_codes_by_codes(suite: &mut Suite, (format, encoding, _): Example) {
    let other = match format {
        WeightFormat::Int8 => (format, encoding.codes),
        _ => (WeightFormat::Fp8, Codes::E4M3),
    };
    let shapes = [([0, 0], [5, 70, 1100]), ([0, 0], [150, 37, 301]), ([128, 256], [70, 130, 650])];
    for ((groups, [m, n, k]), variant) in shapes.into_iter().zip(Variant::fused(DType::F32)) {
        let a = (other.0, Encoding { codes: other.1, group: groups[0], ..encoding }, false);
        let b = (format, Encoding { group: groups[1], ..encoding }, false);
        for precision in [Precision::Accurate, Precision::Fast] {
            let mut case = weights(b, DType::F32, variant, single(m, n, k), DENSE);
            (case.a, case.options.precision) = (OperandSpec::quantised(a, &[m, k]), precision);
            suite.add(QUANTISED, case);
            if format != WeightFormat::Int8 {
                let shape = single(m, n, k.next_multiple_of(UNIT));
                let mut plain = weights(b, DType::F8E4M3, Variant::default(), shape, DENSE);
                plain.options.precision = precision;
                suite.add(QUANTISED, plain);
            }
        }
    }
}

/// Adds batches, many rows, and activations that are `f64`, 8-bit, or quantised themselves.
fn add_other_operands(suite: &mut Suite, example: Example) {
    let case = |dtype, shape| weights(example, dtype, Variant::default(), shape, DENSE);
    let batches: [[&[usize]; 2]; 3] = [[&[2], &[2]], [&[], &[3]], [&[3], &[]]];
    for ([a_batch, b_batch], n) in batches.into_iter().zip([19, 16, 1]) {
        // Permuted weights are never stacked.
        let b_batch = if example.2 { &[] } else { b_batch };
        suite.add(QUANTISED, case(DType::F32, Shape { a_batch, b_batch, sizes: [2, n, 64] }));
    }
    // Kernels for many rows have large tiles, and take k in steps of 64.
    suite.add(QUANTISED, case(DType::Bf16, single(131, 40, 448)));
    suite.add(QUANTISED, case(DType::F64, single(5, 20, 96)));
    suite.add(QUANTISED, case(DType::F8E4M3, single(5, 20, 96)));
    let mut both = case(DType::F32, single(18, 20, 160));
    both.a = OperandSpec::quantised(example, &[18, 160]);
    suite.add(QUANTISED, both);
}

/// The product of real activations and transposed weights.
fn weights(
    example: Example,
    activations: DType,
    variant: Variant,
    shape: Shape<'_>,
    spacings: Spacings,
) -> Case {
    let output = if activations.as_float().is_some() { activations } else { DType::F32 };
    let formats = Formats { a: activations, ..output.into() };
    let mut case = variant.case(formats, shape, spacings).with_reals();
    let [_, n, k] = shape.sizes;
    case.b = OperandSpec::quantised(example, &[shape.b_batch, &[n, k]].concat());
    case.b.layout = case.b.layout.transposed();
    case.a.values = Uniform(1.0);
    case
}
