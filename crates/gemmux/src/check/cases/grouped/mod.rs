//! Grouped and gated products. Most are small, because their faults lie at the groups' edges.

mod recipe;

use gemmux_quantised::{Codes, Encoding, WeightFormat};
use recipe::{Form, Recipe};

use super::Example;
use super::builder::{ALIGNED, Formats, ODD, Spacing, any_spacings, place};
use crate::backend::fixture::{GroupedCase, OperandSpec, Random, Values};
use crate::format::{DType, Float};
use crate::problem::{Activation, Precision};

/// A case that is cut gets this much workspace.
pub(in crate::check) const BUDGET_BYTES: usize = 12 << 10;

/// Sizes of groups on both sides of every tile's height.
const AROUND_TILES: [&[usize]; 4] = [
    &[7, 8, 9, 0, 15, 16, 17, 1],
    &[31, 32, 33, 63, 64, 65],
    &[127, 0, 128, 129],
    &[255, 256, 257],
];

const UNEVEN: &[usize] = &[3, 0, 18, 1, 0, 9];

pub(in crate::check) struct Entry {
    pub grouped: GroupedCase,
    /// Whether it gets only [`BUDGET_BYTES`].
    pub is_cut: bool,
    /// The same product of its first row alone, which must give the same bits.
    pub alone: Option<GroupedCase>,
}

struct Suite {
    entries: Vec<Entry>,
    random: Random,
    counts: [usize; 2],
}

impl Suite {
    /// Adds the recipe's case, and returns it for changes that no recipe describes.
    fn add(&mut self, recipe: Recipe) -> &mut Entry {
        let (mut grouped, index) = (recipe.build(&mut self.random), usize::from(recipe.is_gated));
        (grouped.case.group, grouped.case.number) =
            (["grouped", "gated"][index], self.counts[index]);
        self.counts[index] += 1;
        self.entries.push(Entry { grouped, is_cut: false, alone: None });
        self.entries.last_mut().expect("it was just added")
    }

    /// Adds the recipe without and with a gate.
    fn add_both(&mut self, recipe: Recipe) {
        self.add(Recipe { is_gated: true, ..recipe.clone() });
        self.add(recipe);
    }

    fn sizes(&mut self) -> Vec<usize> {
        let (count, random) = (1 + self.random.below(9), &mut self.random);
        let mut size = |_| {
            let limit = random.pick(&[1, 3, 10, 10, 40]);
            random.below(limit)
        };
        (0..count).map(&mut size).chain([1]).collect()
    }
}

pub(in crate::check) fn all() -> Vec<Entry> {
    let mut suite = Suite { entries: Vec::new(), random: Random::new(19, 0), counts: [0; 2] };
    for dtype in Float::ALL.iter().map(|float| float.dtype()) {
        add_rows(&mut suite, dtype);
        add_terms(&mut suite, dtype);
        add_dense(&mut suite, dtype);
        add_faults(&mut suite, dtype);
        add_invariant(&mut suite, Recipe::new(dtype, &[], [72, 584]));
        add_invariant(
            &mut suite,
            Recipe { transposed: [false; 2], ..Recipe::new(dtype, &[], [21, 203]) },
        );
    }
    add_formats(&mut suite);
    for (index, example) in Encoding::examples().into_iter().enumerate() {
        add_weights(&mut suite, example, index);
    }
    suite.entries
}

fn add_rows(suite: &mut Suite, dtype: DType) {
    let new = |sizes: &[usize], sides| Recipe::new(dtype, sizes, sides);
    for (index, sizes) in AROUND_TILES.into_iter().enumerate() {
        let sides = [[136, 328], [72, 136], [40, 64], [24, 72]][index];
        suite.add(Recipe { spare: 11 * (index % 2), ..new(sizes, sides) });
        suite.add(Recipe { transposed: [false; 2], spare: 140 * (index / 3), ..new(sizes, sides) });
        suite.add(new(sizes, sides).fused(index));
        suite.add(Recipe { is_gated: true, ..new(sizes, sides) }.fused(index % 2 * 2));
    }
    let mostly_empty =
        Vec::from_iter((0..1024).map(|it| [2, 0, 0, 1, 0][it % 5] * usize::from(it % 61 == 47)));
    let tiny = Vec::from_iter((0..300).map(|group| group % 3));
    let skewed = [1, 0, 0, 300, 0, 2];
    for (sizes, sides) in [(&mostly_empty[..], [16, 16]), (&tiny, [8, 24]), (&skewed, [16, 40])] {
        suite.add(new(sizes, sides));
        suite.add(Recipe { is_gated: true, ..new(sizes, sides) }.fused(2));
    }
    suite.add_both(new(&[21], [264, 72]));
    suite.add_both(Recipe { has_reals: true, ..new(&[1, 2, 0, 1], [280, 712]) }.fused(0));
    suite.add_both(new(&[0, 1, 0], [24, 40]).fused(2));
    suite.add_both(Recipe { spare: 9, ..new(&[0; 3], [24, 40]) }.fused(3));
    suite.add_both(Recipe { spare: 2, ..new(UNEVEN, [24, 0]) }.fused(3));
    suite.add(Recipe { spacings: ODD, ..new(UNEVEN, [1, 1]) }.fused(2));
    for variant in 0..12 {
        let (sizes, random) = (suite.sizes(), &mut suite.random);
        let recipe = Recipe {
            spare: random.pick(&[0, 0, 1, 20]),
            transposed: [variant % 6 == 5, variant % 3 != 1],
            spacings: if variant < 6 { ALIGNED } else { any_spacings(random) },
            is_gated: variant % 4 >= 2,
            index_stride: random.pick(&[1, 1, 2, -1]),
            precision: [Precision::Accurate, Precision::Strict, Precision::Fast][variant / 5],
            has_reals: random.one_in(2),
            ..new(&sizes, [1 + random.below(90), 1 + random.below(150)])
        };
        suite.add(recipe.fused(variant));
    }
    // The groups share one matrix, or run backwards through the stack into a column-major C.
    for step in [0, -24 * 40] {
        let case = &mut suite.add(new(UNEVEN, [24, 40])).grouped.case;
        case.b = OperandSpec::new(dtype, &[6, 40, 24], &[step, 1, 40], 0).holding(case.b.values);
        case.c = place(dtype, &[], [31, 24], step != 0, Spacing::Aligned).holding(case.c.values);
    }
    let case = &mut suite.add(Recipe { has_reals: true, ..new(UNEVEN, [40, 40]) }).grouped.case;
    (case.a.values, case.b.values) = (Values::NonFinite, Values::NonFinite);
    suite.add(Recipe { is_gated: true, ..new(&[70, 3, 40], [136, 72]) }.fused(2)).is_cut = true;
}

fn add_terms(suite: &mut Suite, dtype: DType) {
    let new = |sizes: &[usize], sides| Recipe {
        form: Form::Terms,
        transposed: [true, false],
        ..Recipe::new(dtype, sizes, sides)
    };
    for (sizes, sides) in AROUND_TILES.into_iter().zip([[136, 72], [24, 136], [40, 16], [16, 8]]) {
        suite.add(Recipe { spare: sizes.len() % 4, ..new(sizes, sides) });
    }
    suite.add(new(&[0, 5, 0, 3], [264, 264]));
    suite.add(new(&Vec::from_iter((0..1024).map(|group| usize::from(group % 40 == 3))), [8, 8]));
    suite.add(new(&[0, 0], [24, 16]));
    suite.add(new(&[77], [1, 1]));
    for (index, transposed) in
        [[true, false], [false, false], [true, true], [false, true]].into_iter().enumerate()
    {
        let (sizes, spacings) = (suite.sizes(), any_spacings(&mut suite.random));
        let formats =
            Formats { c: if index == 0 { dtype.accumulator() } else { dtype }, ..dtype.into() };
        let recipe = Recipe { transposed, has_reals: true, ..new(&sizes, [37, 21]) };
        suite.add(Recipe { formats, spacings, has_wide_indices: index % 2 == 1, ..recipe });
        // A kernel that multiplies a neighbouring group's terms by 0 makes NaN of them.
        let recipe = Recipe { transposed, spare: 4, has_reals: true, ..new(UNEVEN, [40, 48]) };
        let case = &mut suite.add(Recipe { spacings: ALIGNED, ..recipe }).grouped.case;
        (case.a.values, case.b.values) = (Values::NonFinite, Values::NonFinite);
    }
}

fn add_dense(suite: &mut Suite, dtype: DType) {
    let shapes = [
        [1, 264, 712],
        [5, 136, 328],
        [17, 72, 136],
        [70, 136, 72],
        [130, 40, 136],
        [260, 136, 64],
    ];
    for (index, [m, n, k]) in shapes.into_iter().enumerate() {
        let recipe =
            Recipe { form: Form::Dense, is_gated: true, ..Recipe::new(dtype, &[m], [n, k]) };
        suite.add(Recipe { has_reals: index % 2 == 0, ..recipe.clone() }.fused(0));
        let (sides, transposed) = ([n / 2 + index, k / 2 + index], [index == 4, index % 2 == 1]);
        let spacings = any_spacings(&mut suite.random);
        suite.add(Recipe { sides, transposed, spacings, ..recipe }.fused(index)).is_cut = m > 100;
    }
}

/// Adds products whose first row must have the bits that it has alone.
fn add_invariant(suite: &mut Suite, recipe: Recipe) {
    let variants = [
        (recipe.form, false, [5, 0, 3]),
        (recipe.form, true, [70, 9, 0]),
        (Form::Dense, true, [40, 0, 0]),
    ];
    for (form, is_gated, sizes) in variants.into_iter().filter(|it| it.1 || it.0 == Form::Rows) {
        let activation = is_gated.then_some(Activation::Silu);
        let recipe = Recipe { form, is_gated, activation, has_reals: true, ..recipe.clone() };
        let mut alone = Recipe { sizes: vec![1, 0, 0], ..recipe.clone() }.build(&mut suite.random);
        let entry = suite.add(Recipe { sizes: sizes.into(), ..recipe });
        entry.grouped.case.options.is_invariant = true;
        // The same number gives the same values.
        (alone.case.number, alone.case.options) =
            (entry.grouped.case.number, entry.grouped.case.options);
        entry.alone = Some(alone);
    }
}

/// Adds offsets and indices that decrease or leave their range.
fn add_faults(suite: &mut Suite, dtype: DType) {
    let faults = [
        (0, 2, 1),
        (0, 5, 32),
        (0, 0, -4),
        (0, 3, (1 << 32) + 22),
        (1, 4, 18),
        (1, 30, -1),
        (2, 0, 36),
        (2, 20, -1),
    ];
    for (index, (part, position, value)) in faults.into_iter().enumerate() {
        let recipe =
            Recipe { has_wide_indices: value > 1 << 31, ..Recipe::new(dtype, UNEVEN, [40, 72]) };
        let rows = Recipe {
            is_gated: index % 2 == 1,
            gathers: part > 0,
            scatters: part > 0,
            ..recipe.clone()
        };
        let terms = Recipe { form: Form::Terms, transposed: [true, false], ..recipe };
        for recipe in [rows].into_iter().chain((index < 3).then_some(terms)) {
            let grouped = &mut suite.add(recipe).grouped;
            grouped.indices[part].as_mut().expect("the recipe has them").values[position] = value;
            grouped.is_faulty = true;
        }
    }
}

/// Adds operands that differ in format, and gates that are stored unlike their `up`.
fn add_formats(suite: &mut Suite) {
    let floats = DType::real_floats();
    let pairs = floats.iter().flat_map(|&a| floats.iter().map(move |&b| (a, b)));
    for (index, (a, b)) in pairs.filter(|(a, b)| a != b || a.as_float().is_none()).enumerate() {
        let recipe = Recipe::new(Formats::any(a, b, &mut suite.random), UNEVEN, [44, 40]);
        let recipe = Recipe { transposed: [index % 5 == 4, index % 2 == 0], ..recipe };
        suite
            .add(match index % 3 {
                0 => Recipe { form: Form::Terms, ..recipe },
                1 => Recipe { gathers: true, scatters: true, bias: Some(true), ..recipe },
                _ => Recipe { is_gated: true, bias: Some(false), spare: 2, ..recipe },
            })
            .is_cut = index % 4 < 2;
    }
    for (form, stack) in [(Form::Rows, &[UNEVEN.len()][..]), (Form::Dense, &[])] {
        for (dtype, other) in [(DType::Bf16, DType::Bf16), (DType::F32, DType::F16)] {
            let recipe = Recipe { form, is_gated: true, ..Recipe::new(dtype, UNEVEN, [44, 40]) };
            let entry = suite.add(recipe.clone().fused(2));
            let up = place(other, stack, [40, 44], false, Spacing::Odd);
            (entry.grouped.up, entry.is_cut) = (Some(up.holding(Values::Integers(1))), true);
            suite.add(recipe.clone().fused(1)).grouped.up_bias = None;
            suite.add(recipe.fused(1)).grouped.case.bias = None;
        }
    }
}

fn add_weights(suite: &mut Suite, example: Example, index: usize) {
    let is_lossless = example.1.codes == Codes::Bf16In12;
    let narrow = if index.is_multiple_of(2) || is_lossless { DType::Bf16 } else { DType::F16 };
    // Permuted weights are never stacked.
    let form = if example.2 { Form::Dense } else { Form::Rows };
    let new = |dtype, sizes: &[usize], sides| {
        let activation = example.2.then_some(Activation::Silu);
        Recipe {
            form,
            is_gated: example.2,
            activation,
            ..Recipe::quantised(dtype, example, sizes, sides)
        }
    };
    suite.add(Recipe { spare: 3, ..new(narrow, &[1, 0, 17, 8, 2], [72, 512]) });
    suite.add(new(DType::F32, &[2, 0, 9], [21, 333]).fused(index));
    suite.add(Recipe { is_gated: true, ..new(narrow, &[9, 0, 1, 4], [40, 256]) }.fused(0));
    if !index.is_multiple_of(6) && example.0 != WeightFormat::Q4_K {
        return;
    }
    suite.add_both(new(narrow, &[33, 65, 130], [136, 128]).fused(2));
    suite.add(Recipe { spacings: ODD, ..new(narrow, UNEVEN, [19, 96]) });
    for sizes in [[1], [37]] {
        suite.add(
            Recipe { form: Form::Dense, is_gated: true, ..new(narrow, &sizes, [136, 256]) }
                .fused(0),
        );
    }
    add_invariant(suite, Recipe { is_gated: false, ..new(narrow, &[], [40, 512]) });
    // No kernel reads these as they are stored.
    suite.add(new(DType::F64, UNEVEN, [40, 64])).is_cut = true;
    suite.add(new(DType::F8E4M3, UNEVEN, [32, 64]));
    suite.add(Recipe { transposed: [false; 2], ..new(narrow, UNEVEN, [96, 32]) }).is_cut = true;
    let other = Encoding::examples()[0];
    for form in [form, Form::Dense] {
        let recipe = Recipe { form, is_gated: true, ..new(narrow, UNEVEN, [24, 64]) }.fused(4);
        let up = Recipe { weights: Some(other), ..recipe.clone() }.build(&mut suite.random).up;
        suite.add(recipe).grouped.up = up;
    }
}
