//! Products with an operand that must be decoded, or whose operands differ in format.
//!
//! The cases are derived from [`DType::ALL`], so a new float format is checked as soon as it has a row.

use super::builder::{DENSE, Formats, Shape, Variant, any_spacings, single};
use super::numerics::subnormal_and_large;
use super::{FORMATS, LARGE, PANELS, Suite, random};
use crate::backend::fixture::Values::{Constant, EveryByte, Integers, NonFinite, Uniform};
use crate::backend::fixture::{Case, Random};
use crate::format::{DType, Decoder, Types};

pub(super) fn add(suite: &mut Suite) {
    let random = &mut Random::new(5, 0);
    for &dtype in &DType::real_floats() {
        for &other in &DType::real_floats() {
            if other != dtype || dtype.as_float().is_none() {
                add_set(suite, random, &|random| {
                    let formats = Formats::any(dtype, other, random);
                    (formats, Variant::any(formats.c, random))
                });
            }
            let is_legal_bias = Types::new(dtype, dtype, Some(other), dtype).is_some();
            if is_legal_bias && ![dtype, dtype.accumulator()].contains(&other) {
                let [_, biased @ .., _] = Variant::fused(dtype);
                add_set(suite, random, &|random| {
                    let variant = Variant { has_wide_bias: false, ..random.pick(&biased) };
                    (Formats { bias: other, ..dtype.into() }, variant)
                });
            }
        }
        if dtype.as_float().is_none() {
            // The decoded A is larger than a GPU's whole workspace.
            let formats = Formats::any(dtype, dtype, random);
            let case = Variant::default().case(formats, single(33_000, 16, 4096), DENSE);
            suite.add(LARGE, Case { is_sampled: true, ..case.with_integers() });
        }
    }
}

/// Adds a few cases of each kind. `draw` chooses the formats and the variant of each.
fn add_set(
    suite: &mut Suite,
    random: &mut Random,
    draw: &dyn Fn(&mut Random) -> (Formats, Variant),
) {
    let case = |shape, random: &mut Random| {
        let (formats, variant) = draw(random);
        variant.case(formats, shape, any_spacings(random))
    };
    let edges =
        [(); 2].map(|()| single(1 + random.below(72), 1 + random.below(72), 1 + random.below(72)));
    let batch = Shape { a_batch: &[2, 1], b_batch: &[3], sizes: [17, 24, 33] };
    for shape in edges.into_iter().chain([batch, single(136, 72, 80), single(1, 136, 75)]) {
        suite.add(FORMATS, case(shape, random).varied(random));
    }
    let (formats, variant) = draw(random);
    suite.add(FORMATS, random::case(formats, variant, random));
    // A few rows against weights in either layout are what back ends have mixed kernels for.
    for is_transposed in [false, true] {
        let variant = Variant { transposed: [false, is_transposed], ..draw(random).1 };
        let few_rows = variant.case(formats, single(5, 136, 139), any_spacings(random));
        suite.add(FORMATS, few_rows.with_reals());
    }

    let small = single(20, 35, 27);
    let non_finite = case(small, random).with_inputs(NonFinite, NonFinite);
    suite.add(FORMATS, non_finite.with_addends(NonFinite));
    let mut unread = case(small, random).with_addends(Integers(8)).exact();
    unread.options.alpha = 0.0;
    suite.add(FORMATS, unread);
    let plain = |shape| Variant::default().case(formats, shape, DENSE);
    suite.add(
        FORMATS,
        match formats.a.decoder() {
            Decoder::Byte(_) => {
                plain(single(256, 3, 1)).with_inputs(EveryByte, Constant(1.0)).exact()
            }
            Decoder::Complex(_) | Decoder::Integer(_) => {
                unreachable!("only real floats are converted")
            }
            Decoder::Float(float) => {
                plain(small).with_inputs(Uniform(subnormal_and_large(float).0), Uniform(1.0))
            }
        },
    );

    // Within the group's budget, the first shape takes several panels, and the second a cut of k.
    let converts_a = formats.a != formats.a.promoted(formats.b);
    let long = if converts_a { single(2100, 5, 12) } else { single(5, 2100, 12) };
    for shape in [long, single(6, 5, 4001)] {
        suite.add(PANELS, case(shape, random).with_integers());
    }
}
