//! What each element of C must be, by plain loops over the case's bytes.

use num_complex::Complex64;

use super::cases::{Case, Stored};
use crate::format::{DType, Integer};
use crate::problem::Triangle;

/// One part of a sum, and the sum of its terms' magnitudes.
#[derive(Clone, Copy, Default)]
struct Sum {
    value: f64,
    size: f64,
}

/// A number whose imaginary part is absent if its type is real, so that it makes no NaN of an Inf.
type Number = (f64, Option<f64>);

/// Adds a product to the two parts of a sum.
fn add_product(sums: &mut [Sum; 2], x: Number, y: Number) {
    let both = x.1.zip(y.1).map(|(x, y)| -x * y);
    let terms = [[Some(x.0 * y.0), both], [y.1.map(|im| x.0 * im), x.1.map(|im| im * y.0)]];
    for (sum, terms) in sums.iter_mut().zip(terms) {
        for term in terms.into_iter().flatten() {
            (sum.value, sum.size) = (sum.value + term, sum.size + term.abs());
        }
    }
}

/// The distance from 1 to the next value of a result's type.
fn epsilon(dtype: DType) -> f64 {
    match dtype.part() {
        DType::F64 => f64::EPSILON,
        DType::F16 => half::f16::EPSILON.into(),
        DType::Bf16 => half::bf16::EPSILON.into(),
        _ => f32::EPSILON.into(),
    }
}

pub(super) struct Reference<'a> {
    case: &'a Case,
    /// A, B, the old C and the bias, with the bytes of their buffers.
    arrays: Vec<(&'a Stored, &'a [u8])>,
    /// The same buffers, decoded.
    numbers: Vec<Vec<Number>>,
    integers: Vec<Vec<i64>>,
}

impl<'a> Reference<'a> {
    pub fn new(case: &'a Case, buffers: &'a [Vec<u8>]) -> Self {
        let arrays = Vec::from_iter(
            case.arrays.iter().chain(&case.bias).zip(buffers.iter().map(Vec::as_slice)),
        );
        let (mut numbers, mut integers) = (Vec::new(), Vec::new());
        for &(&Stored { dtype, is_conjugated, .. }, bytes) in &arrays {
            let elements = || bytes.chunks_exact(dtype.size());
            let number = |Complex64 { re, im }| {
                (re, dtype.is_complex().then_some(if is_conjugated { -im } else { im }))
            };
            numbers.push(elements().map(|it| number(dtype.decode_complex(it))).collect());
            integers.push(
                elements().filter_map(|it| Some(dtype.as_integer()?.decode(it) as i64)).collect(),
            );
        }
        Self { case, arrays, numbers, integers }
    }

    /// The places in A's and B's buffers of an element's terms. There are none if alpha is 0.
    fn terms(&self, [outer, inner, row, col]: [usize; 4]) -> impl Iterator<Item = (usize, usize)> {
        let ([a, b, _], options) = (&self.case.arrays, self.case.options);
        let (first_a, first_b) =
            (a.position([outer, inner, row, 0]), b.position([outer, inner, 0, col]));
        let (along, down) = (a.layout.strides()[3], b.layout.strides()[2]);
        let k = if options.complex_alpha() == Complex64::ZERO { 0 } else { self.case.k() as isize };
        (0..k).map(move |it| {
            (first_a.wrapping_add_signed(it * along), first_b.wrapping_add_signed(it * down))
        })
    }

    fn is_right_integer(&self, format: Integer, index: [usize; 4], found: &[u8]) -> bool {
        // Booleans only count, so no sum may cancel.
        let scalar = |it: f64| if format == Integer::Bool { (it != 0.0).into() } else { it as i64 };
        let [a, b] = [&self.integers[0], &self.integers[1]];
        let sum =
            self.terms(index).fold(0_i64, |sum, (i, j)| sum.wrapping_add(a[i].wrapping_mul(b[j])));
        let mut total = sum.wrapping_mul(scalar(self.case.options.alpha));
        for (role, factor) in (2..self.arrays.len()).zip([scalar(self.case.options.beta), 1]) {
            total = total.wrapping_add(
                self.integers[role][self.arrays[role].0.position(index)].wrapping_mul(factor),
            );
        }
        let mut right = [0; 8];
        format.encode(total.into(), &mut right);
        found == &right[..found.len()]
    }

    /// The two parts of an element of a float result, each with the error that it may have.
    fn parts(&self, index: [usize; 4]) -> [(f64, f64); 2] {
        let (options, output) = (self.case.options, self.case.arrays[2].dtype);
        let (mut sums, mut totals, mut addends) =
            ([Sum::default(); 2], [Sum::default(); 2], [Sum::default(); 2]);
        self.terms(index)
            .for_each(|(i, j)| add_product(&mut sums, self.numbers[0][i], self.numbers[1][j]));
        let scalar = |it: Complex64| (it.re, (it.im != 0.0).then_some(it.im));
        let (alpha, beta) = (options.complex_alpha(), options.complex_beta());
        add_product(&mut totals, scalar(alpha), (sums[0].value, Some(sums[1].value)));
        for (role, factor) in (2..self.arrays.len()).zip([beta, Complex64::ONE]) {
            if factor != Complex64::ZERO {
                add_product(
                    &mut addends,
                    scalar(factor),
                    self.numbers[role][self.arrays[role].0.position(index)],
                );
            }
        }
        let (step, k) = (epsilon(output.accumulator()), self.case.k() as f64);
        [0, 1].map(|part| {
            let value = totals[part].value + addends[part].value;
            let crossed = if alpha.im == 0.0 { 0.0 } else { alpha.im.abs() * sums[1 - part].size };
            let size = alpha.re.abs() * sums[part].size + crossed;
            // The last term is the smallest step of f16.
            let rounding =
                epsilon(output) * value.abs() + if output == DType::F16 { 6e-8 } else { 0.0 };
            (value, step * ((k + 8.0) * size + 2.0 * addends[part].size) + rounding)
        })
    }

    /// Describes the first fault in the bytes of C's buffer, if there is one.
    pub fn fault(&self, found: &[u8]) -> Option<String> {
        let (case, (c, old)) = (self.case, self.arrays[2]);
        let (size, shape, options) = (c.dtype.size(), c.layout.shape(), case.options);
        let at = |index| c.position(index) * size..(c.position(index) + 1) * size;
        let is_adjoint = case.arrays[0].is_conjugated != case.arrays[1].is_conjugated;
        let is_symmetric = case.is_aliased
            && options.complex_beta() == Complex64::ZERO
            && !(is_adjoint && options.imaginary[0] != 0.0);
        let mut rest = found.to_vec();
        for number in 0..c.layout.len() {
            let index @ [outer, inner, row, col] = [0, 1, 2, 3]
                .map(|axis| number / shape[axis + 1..].iter().product::<usize>() % shape[axis]);
            match options.triangle {
                Some(Triangle::Upper) if col < row => continue,
                Some(Triangle::Lower) if col > row => continue,
                _ => rest[at(index)].copy_from_slice(&old[at(index)]),
            }
            let value = c.dtype.decode_complex(&found[at(index)]);
            if let Some(format) = c.dtype.as_integer() {
                if !self.is_right_integer(format, index, &found[at(index)]) {
                    return Some(format!("element {index:?} is wrong: it is {}", value.re));
                }
                continue;
            }
            let mut parts = self.parts(index);
            if !c.dtype.is_complex()
                || (row == col && (options.is_hermitian || (is_symmetric && is_adjoint)))
            {
                parts[1] = (0.0, 0.0);
            }
            let is_near = |found: f64, (right, error): (f64, f64)| match right.is_finite() {
                true => (found - right).abs() <= error,
                false => found == right || (found.is_nan() && right.is_nan()),
            };
            if !is_near(value.re, parts[0]) || !is_near(value.im, parts[1]) {
                return Some(format!(
                    "element {index:?} is {value}; its parts and their bounds are {parts:?}"
                ));
            }
            if is_symmetric && options.triangle.is_none() {
                let other = c.dtype.decode_complex(&found[at([outer, inner, col, row])]);
                let other = if is_adjoint { other.conj() } else { other };
                if !is_near(value.re, (other.re, 0.0)) || !is_near(value.im, (other.im, 0.0)) {
                    return Some(format!(
                        "element {index:?} is {value}, but its mirror image is {other}"
                    ));
                }
            }
        }
        (rest != old).then(|| "it wrote outside C, or outside its triangle".into())
    }
}
