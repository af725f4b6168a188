//! Data that tempts a kernel to break a promise: Inf and NaN, operands that must not be read, and
//! magnitudes that a method of scaling or splitting loses.

use super::builder::{ALIGNED, DENSE, ODD, Shape, Variant, any_spacings, batch, single};
use super::{LARGE, Suite};
use crate::backend::fixture::Values::{
    self, Constant, Diagonal, Graded, Integers, List, NonFinite, OneHot, Outliers, Permutation,
    Positive, ScaledRows, Softmax, Sparse, Spread, Uniform,
};
use crate::backend::fixture::{Case, Random};
use crate::format::{DType, Float};
use crate::problem::{Activation, Precision};

const ORDINARY: Values = Uniform(1.0);

/// This is twice NumPy's error on 2^19 positive f32 terms. One running sum has ten times as much.
const LONG_SUM_ERROR: f64 = 3.6e-6;

/// One shape from each regime.
const SHAPES: [Shape<'static>; 9] = [
    single(264, 136, 75),
    single(5, 264, 203),
    single(264, 12, 136),
    single(1, 264, 203),
    single(264, 1, 203),
    single(24, 24, 4100),
    batch(&[3], 72, 72, 40),
    batch(&[70], 4, 4, 4),
    batch(&[20], 15, 16, 13),
];

pub(super) fn add(suite: &mut Suite, float: Float) {
    let dtype = float.dtype();
    let random = &mut Random::new(2, dtype as usize);
    for shape in SHAPES {
        for (a, b) in [(NonFinite, Sparse), (ORDINARY, NonFinite), (NonFinite, NonFinite)] {
            let case = Variant::any(dtype, random).case(dtype, shape, any_spacings(random));
            let mut case = case.with_inputs(a, b).with_addends(NonFinite);
            case.options.precision = random.pick(Precision::ALL);
            suite.add("non-finite", case);
        }
        for (alpha, k) in [(0.0, shape.sizes[2]), (f64::INFINITY, 0)] {
            let shape = Shape { sizes: [shape.sizes[0], shape.sizes[1], k], ..shape };
            let mut case = Variant::any(dtype, random).case(dtype, shape, any_spacings(random));
            (case.options.alpha, case.is_transposed) = (alpha, random.one_in(3));
            suite.add("unread", case.with_addends(Integers(8)).exact());
        }
        let (subnormal, large) = subnormal_and_large(float);
        let (a, b) = either_way(random, (Uniform(subnormal), Uniform(large)));
        suite.add("subnormal", plain(dtype, shape, random).with_inputs(a, b));
    }
    add_tails(suite, dtype);
    if dtype == DType::F32 {
        add_f32_ranges(suite, random);
        add_f32_exact(suite, random);
        add_f32_many_tiles(suite);
    }
}

/// Far below 0, an activation is much smaller than its promised error, yet must keep 8 bits.
fn add_tails(suite: &mut Suite, dtype: DType) {
    for variant in Variant::fused(dtype) {
        let tail: &[f64] = match variant.activation {
            Some(Activation::Gelu) => &[-6.0, -4.0, -5.0, -9.0, -12.0],
            Some(Activation::GeluTanh) => &[-6.0, -4.0, -5.0, -7.5, -9.0],
            Some(Activation::Silu) => &[-6.0, -12.0, -20.0, -40.0, -80.0],
            Some(Activation::Relu) | None => continue,
        };
        for shape in [single(1, 1, 1), single(4, 136, 136), single(136, 136, 136)] {
            let case = Variant { is_scaled: false, ..variant }.case(dtype, shape, ALIGNED);
            let case = case.with_inputs(List(tail), Diagonal(1.0)).with_addends(Constant(0.0));
            suite.add("tails", case.exact().within(2_f64.powi(-8)));
        }
    }
}

/// A subnormal magnitude, and one that makes its products normal.
pub(super) fn subnormal_and_large(float: Float) -> (f64, f64) {
    match float {
        Float::F16 => (3e-5, 1e3),
        Float::F32 | Float::Bf16 => (5e-39, 1e30),
        Float::F64 => (1e-308, 1e300),
    }
}

fn plain(dtype: DType, shape: Shape<'_>, random: &mut Random) -> Case {
    random.pick(&Variant::plain()).case(dtype, shape, any_spacings(random))
}

fn either_way(random: &mut Random, (a, b): (Values, Values)) -> (Values, Values) {
    random.pick(&[(a, b), (b, a)])
}

/// Uses each pair as A and B and the other way round, at a size for tensor cores, at a small k,
/// where the error bound is tightest, and by a few aligned rows, for kernels that split as they go.
fn both_ways(pairs: &[(Values, Values)], random: &mut Random) -> Vec<Case> {
    let mut cases = Vec::new();
    for &(a, b) in pairs {
        for (a, b) in [(a, b), (b, a)].into_iter().take(if a == b { 1 } else { 2 }) {
            for shape in [single(256, 256, 512), single(200, 264, 40)] {
                cases.push(plain(DType::F32, shape, random).with_inputs(a, b));
            }
            let by_few = random.pick(&[single(136, 40, 1032), single(40, 136, 1032)]);
            cases.push(
                random.pick(&Variant::plain()).case(DType::F32, by_few, ALIGNED).with_inputs(a, b),
            );
        }
    }
    cases
}

fn add_f32_ranges(suite: &mut Suite, random: &mut Random) {
    let largest = f64::from(f32::MAX);
    let pairs = [
        (Positive, Positive),
        (ScaledRows(100), ORDINARY),
        (ScaledRows(55), ScaledRows(55)),
        (Graded(1), Graded(-1)),
        (Spread(30), Spread(30)),
        (Spread(30), Sparse),
        (Softmax, ORDINARY),
        (Softmax, Sparse),
        (Sparse, Sparse),
        (Outliers, ORDINARY),
        (Outliers, Sparse),
        (Uniform(1e-39), Uniform(1e30)),
        (Uniform(1e-39), ORDINARY),
        (Uniform(1e-21), Uniform(1e-21)),
        (Uniform(largest), Uniform(1e-3)),
        (Uniform(largest), Uniform(1e-39)),
        (NonFinite, ORDINARY),
        (NonFinite, Spread(30)),
    ];
    both_ways(&pairs, random).into_iter().for_each(|case| suite.add("f32-ranges", case));

    // Kernels that fall back for part of the work must still apply the epilogue exactly once.
    for variant in Variant::fused(DType::F32) {
        for (a, b) in [(Graded(1), Graded(-1)), either_way(random, (NonFinite, Positive))] {
            let case = variant.case(DType::F32, batch(&[2], 150, 140, 264), any_spacings(random));
            suite.add("f32-ranges", case.with_inputs(a, b).with_addends(ORDINARY));
        }
    }
    let [_, nt, tn, _] = Variant::plain();
    let deep = |variant: Variant, side, k| variant.case(DType::F32, single(side, side, k), DENSE);
    let positive = |case: Case| case.with_inputs(Positive, Positive).within(LONG_SUM_ERROR);
    suite.add("f32-deep", positive(deep(tn, 8, 1 << 19)));
    suite.add("f32-deep", deep(nt, 8, 1 << 20).with_integers());
    suite.add("f32-deep", positive(deep(tn, 64, 1 << 16)));
    suite.add("f32-deep", deep(nt, 64, 1 << 16).with_integers());
}

/// Products that pick values out, and integers whose sums of magnitudes stay under 2^22.
fn add_f32_exact(suite: &mut Suite, random: &mut Random) {
    let pairs = [
        (ORDINARY, Diagonal(1.0)),
        (ORDINARY, Permutation),
        (ORDINARY, OneHot),
        (Spread(30), Permutation),
        (ScaledRows(100), OneHot),
        (Uniform(f64::from(f32::MAX)), Diagonal(1.0)),
        (Uniform(1e-39), Permutation),
        (Integers(90), Integers(90)),
        (Integers(8191), Integers(1)),
        (Integers(2700), Integers(3)),
        (Integers((1 << 22) - 1), OneHot),
    ];
    both_ways(&pairs, random).into_iter().for_each(|case| suite.add("f32-exact", case.exact()));
    for (a, b) in [(Integers(65_535), Integers(4)), (Integers(60), Integers(4100))] {
        let case = Variant::default().case(DType::F32, single(256, 256, 16), ALIGNED);
        suite.add("f32-exact", case.with_inputs(a, b).exact());
    }
}

/// Each block of a persistent kernel takes several tiles, and falls back for none, some or all.
fn add_f32_many_tiles(suite: &mut Suite) {
    let ([nn, nt, ..], [accumulating, ..]) = (Variant::plain(), Variant::fused(DType::F32));
    let case = |variant: Variant, spacings, a, b| {
        let case = variant.case(DType::F32, single(2600, 2312, 264), spacings);
        Case { is_sampled: true, ..case.with_inputs(a, b).with_addends(ORDINARY) }
    };
    suite.add("many-tiles", case(nt, ALIGNED, Integers(90), Integers(90)).exact());
    suite.add(LARGE, case(nn, DENSE, ORDINARY, Diagonal(1.0)).exact());
    // A long product of such rows skips the emulation.
    let long =
        nn.case(DType::F32, single(2048, 2048, 2056), ALIGNED).with_inputs(ORDINARY, Permutation);
    suite.add(LARGE, Case { is_sampled: true, ..long }.exact());
    let pairs = [
        (Positive, Positive),
        (Positive, Diagonal(1.0)),
        (NonFinite, Positive),
        (Graded(1), Graded(-1)),
    ];
    for (a, b) in pairs {
        suite.add(LARGE, case(nt, ALIGNED, a, b));
        suite.add(LARGE, case(accumulating, ODD, a, b));
    }
}
