//! The choices that a grouped or gated case is built from.

use crate::backend::fixture::{Case, GroupedCase, IndexSpec, OperandSpec, Random, Values};
use crate::check::cases::Example;
use crate::check::cases::builder::{DENSE, Formats, Spacings, place};
use crate::format::DType;
use crate::problem::{Activation, Precision};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Rows,
    Terms,
    /// There are no offsets, and the groups' sizes add up to the rows.
    Dense,
}

#[derive(Clone)]
pub(super) struct Recipe {
    pub form: Form,
    pub formats: Formats,
    /// Each group's rows or terms, and those after the last offset.
    pub sizes: Vec<usize>,
    pub spare: usize,
    /// These are n, and the k or the m that is not grouped.
    pub sides: [usize; 2],
    /// Whether A and B are column-major.
    pub transposed: [bool; 2],
    pub spacings: Spacings,
    pub weights: Option<Example>,
    /// Whether each group has a bias of its own, if there is one.
    pub bias: Option<bool>,
    pub activation: Option<Activation>,
    pub is_gated: bool,
    pub gathers: bool,
    pub scatters: bool,
    pub has_wide_indices: bool,
    pub index_stride: isize,
    pub precision: Precision,
    /// Whether the values use every bit of their types, instead of being small integers.
    pub has_reals: bool,
}

impl Recipe {
    /// Contiguous rows times transposed weights, as most models have them.
    pub fn new(formats: impl Into<Formats>, sizes: &[usize], sides: [usize; 2]) -> Self {
        Self {
            form: Form::Rows,
            formats: formats.into(),
            sizes: sizes.into(),
            spare: 0,
            sides,
            transposed: [false, true],
            spacings: DENSE,
            weights: None,
            bias: None,
            activation: None,
            is_gated: false,
            gathers: false,
            scatters: false,
            has_wide_indices: false,
            index_stride: 1,
            precision: Precision::Accurate,
            has_reals: false,
        }
    }

    /// Adds one of six epilogues and routings. Each may cost a GPU a compilation for each kernel.
    pub fn fused(mut self, variant: usize) -> Self {
        use Activation::{Gelu, GeluTanh, Relu, Silu};
        let wide;
        (self.bias, self.activation, [self.gathers, self.scatters], wide) = [
            (None, Some(Silu), [true, false], [false, false]),
            (Some(true), None, [false, true], [false, false]),
            (Some(true), Some(GeluTanh), [true, true], [false, true]),
            (Some(false), Some(Relu), [false, false], [true, true]),
            (None, Some(Gelu), [true, true], [true, false]),
            (None, None, [false, false], [false, false]),
        ][variant % 6];
        let Formats { c, bias, .. } = &mut self.formats;
        for (format, _) in [c, bias].into_iter().zip(wide).filter(|(_, is_wide)| *is_wide) {
            *format = format.accumulator();
        }
        Self { has_wide_indices: variant.is_multiple_of(2), ..self }
    }

    pub fn build(&self, random: &mut Random) -> GroupedCase {
        let Self { form, formats, sides: [n, side], transposed, spacings, .. } = *self;
        let (count, len) = (self.sizes.len(), self.sizes.iter().sum::<usize>() + self.spare);
        let (m, k) = if form == Form::Terms { (side, len) } else { (len, side) };
        let [gathers, scatters] = [self.gathers, self.scatters].map(|it| it && form == Form::Rows);
        let a_rows = if gathers { m / 2 + 3 } else { m };
        let c_rows = if scatters { m + 5 } else { m };
        let stack = |of: Form| if form == of { vec![count] } else { vec![] };
        let mut b = place(formats.b, &stack(Form::Rows), [k, n], transposed[1], spacings[1]);
        if let Some(example) = self.weights {
            let sides = if transposed[1] { [n, k] } else { [k, n] };
            b = OperandSpec::quantised(example, &[&stack(Form::Rows)[..], &sides].concat());
            b.layout = if transposed[1] { b.layout.transposed() } else { b.layout };
        }
        let mut case = Case::new(
            place(formats.a, &[], [a_rows, k], transposed[0], spacings[0]),
            b,
            place(formats.c, &stack(Form::Terms), [c_rows, n], false, spacings[2]),
        );
        case.bias = self.bias.map(|is_each| {
            let rows = if is_each && form == Form::Rows { count } else { 1 };
            place(formats.bias, &[], [rows, n], false, spacings[2])
        });
        (case.options.activation, case.options.precision) = (self.activation, self.precision);
        // The reals are scaled so that typical sums lie where the activations bend.
        let case = match self.has_reals || self.weights.is_some() {
            true => {
                let rows = Values::Uniform(4.0 / k.max(1).isqrt() as f64);
                case.with_inputs(rows, Values::Uniform(1.0)).with_addends(Values::Uniform(1.0))
            }
            false => {
                let values = Values::Integers(if self.is_gated { 1 } else { 3 });
                case.with_inputs(values, values).with_addends(Values::Integers(3)).exact()
            }
        };

        let mut grouped = GroupedCase::new(case);
        if self.is_gated {
            (grouped.up, grouped.up_bias) =
                (Some(grouped.case.b.clone()), grouped.case.bias.clone());
        }
        let mut targets = Vec::from_iter(0..c_rows);
        (1..c_rows).for_each(|row| targets.swap(row, random.below(row + 1)));
        let sources = Vec::from_iter((0..m).map(|_| random.below(a_rows)));
        // The indices of the rows after the last offset must never be followed.
        let rows = |rows: &[usize]| {
            let used = rows[..m - self.spare].iter().map(|&row| row as i64);
            used.chain(std::iter::repeat_n(-1, self.spare)).collect()
        };
        let ends = self.sizes.iter().scan(0, |end, &size| {
            *end += size as i64;
            Some(*end)
        });
        let indices = [
            (form != Form::Dense).then(|| ends.collect()),
            gathers.then(|| rows(&sources)),
            scatters.then(|| rows(&targets)),
        ];
        let spec = |values| IndexSpec::new(values, self.has_wide_indices, self.index_stride);
        GroupedCase { indices: indices.map(|values| values.map(spec)), ..grouped }
    }

    /// Makes the formats those of these activations times quantised weights.
    pub fn quantised(
        activations: DType,
        example: Example,
        sizes: &[usize],
        sides: [usize; 2],
    ) -> Self {
        let output = if activations.as_float().is_some() { activations } else { DType::F32 };
        let formats = Formats { a: activations, ..output.into() };
        Self { weights: Some(example), ..Self::new(formats, sizes, sides) }
    }
}
