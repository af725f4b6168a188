//! The parts that cases are assembled from.

use crate::backend::fixture::{Case, OperandSpec, Random, Values};
use crate::format::{DType, Types};
use crate::problem::{Activation, Alignment, Precision};

/// The batch axes of A and of B, then m, n and k.
#[derive(Clone, Copy)]
pub(super) struct Shape<'a> {
    pub a_batch: &'a [usize],
    pub b_batch: &'a [usize],
    pub sizes: [usize; 3],
}

pub(super) const fn single(m: usize, n: usize, k: usize) -> Shape<'static> {
    batch(&[], m, n, k)
}

pub(super) const fn batch(axes: &[usize], m: usize, n: usize, k: usize) -> Shape<'_> {
    Shape { a_batch: axes, b_batch: axes, sizes: [m, n, k] }
}

impl Shape<'_> {
    pub fn c_batch(&self) -> Vec<usize> {
        let len = |axes: &[usize], from_end| *axes.iter().nth_back(from_end).unwrap_or(&1);
        let rank = self.a_batch.len().max(self.b_batch.len());
        (0..rank).rev().map(|axis| len(self.a_batch, axis).max(len(self.b_batch, axis))).collect()
    }
}

/// How the rows of an operand, or its columns if it is transposed, lie in memory.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Spacing {
    /// There are no gaps.
    Dense,
    /// Each row starts on a 16-byte boundary, with gaps between rows and between matrices.
    Aligned,
    /// Rows are an odd number of elements apart, from an odd origin.
    Odd,
    /// The strides are those of `Aligned`, but the origin is misaligned.
    Shifted,
}

/// The spacings of A, B and C. Kernels decide on each operand's alignment by itself.
pub(super) type Spacings = [Spacing; 3];

pub(super) const DENSE: Spacings = [Spacing::Dense; 3];
pub(super) const ALIGNED: Spacings = [Spacing::Aligned; 3];
pub(super) const ODD: Spacings = [Spacing::Odd; 3];

pub(super) fn regular(random: &mut Random) -> Spacings {
    random.pick(&[DENSE, ALIGNED])
}

pub(super) fn ragged(random: &mut Random) -> Spacings {
    let mut spacings = ALIGNED;
    spacings[random.below(3)] = random.pick(&[Spacing::Odd, Spacing::Shifted]);
    random.pick(&[ODD, spacings])
}

pub(super) fn any_spacings(random: &mut Random) -> Spacings {
    if random.one_in(3) { ragged(random) } else { regular(random) }
}

pub(super) fn place(
    dtype: DType,
    batch: &[usize],
    [rows, cols]: [usize; 2],
    is_transposed: bool,
    spacing: Spacing,
) -> OperandSpec {
    let unit = Alignment::MAX / dtype.size();
    let (stored_rows, row_len) = if is_transposed { (cols, rows) } else { (rows, cols) };
    let (pitch, gap, misalignment) = match spacing {
        Spacing::Dense => (row_len, 0, 0),
        Spacing::Aligned => ((row_len + 1).next_multiple_of(unit), unit, 0),
        Spacing::Odd => ((row_len + 1) | 1, 3, 1),
        Spacing::Shifted => ((row_len + 1).next_multiple_of(unit), unit, unit / 2),
    };
    let mut strides = if is_transposed { vec![1, pitch] } else { vec![pitch, 1] };
    let mut extent = stored_rows * pitch;
    for len in batch.iter().rev() {
        strides.insert(0, extent + gap);
        extent = len * (extent + gap);
    }
    let strides: Vec<_> = strides.into_iter().map(|stride| stride as isize).collect();
    OperandSpec::new(dtype, &[batch, &[rows, cols]].concat(), &strides, misalignment)
}

/// The formats of a case. A [`Variant`] may widen those of C and the bias to the accumulator.
#[derive(Clone, Copy)]
pub(super) struct Formats {
    pub a: DType,
    pub b: DType,
    pub c: DType,
    pub bias: DType,
}

impl From<DType> for Formats {
    fn from(dtype: DType) -> Self {
        Self { a: dtype, b: dtype, c: dtype, bias: dtype }
    }
}

impl Formats {
    /// Draws the types of C and the bias from all that are legal with these inputs.
    pub fn any(a: DType, b: DType, random: &mut Random) -> Self {
        loop {
            let [c, bias] = [(); 2].map(|()| random.pick(&DType::real_floats()));
            if Types::new(a, b, Some(bias), c).is_some() {
                return Self { a, b, c, bias };
            }
        }
    }
}

/// A bias has one value for each column of C, for each row, or for each element.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum BiasKind {
    Columns,
    Rows,
    Elements,
}

/// What a GPU compiles a kernel for, apart from the input type.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Variant {
    /// Whether A and B are column-major.
    pub transposed: [bool; 2],
    pub is_scaled: bool,
    pub reads_c: bool,
    pub bias: Option<BiasKind>,
    pub activation: Option<Activation>,
    /// Whether C has the accumulator's type.
    pub has_wide_c: bool,
    pub has_wide_bias: bool,
}

const LAYOUTS: [[bool; 2]; 4] = [[false, false], [false, true], [true, false], [true, true]];

impl Variant {
    /// The plain product in each layout.
    pub fn plain() -> [Self; 4] {
        LAYOUTS.map(|transposed| Self { transposed, ..Self::default() })
    }

    /// Five epilogues, each in one layout, which differs among types. Every further variant costs a
    /// compilation for each kernel of a GPU.
    pub fn fused(dtype: DType) -> [Self; 5] {
        use Activation::{Gelu, GeluTanh, Relu, Silu};
        use BiasKind::{Columns, Elements, Rows};
        let mut layouts = LAYOUTS.into_iter().cycle().skip(dtype as usize);
        [
            (true, None, None, [false, false]),
            (false, Some(Columns), Some(GeluTanh), [false, false]),
            (true, Some(Rows), Some(Relu), [true, true]),
            (false, Some(Elements), Some(Silu), [false, true]),
            (false, None, Some(Gelu), [true, false]),
        ]
        .map(|(reads_c, bias, activation, [has_wide_c, has_wide_bias])| {
            let transposed = layouts.next().unwrap_or_default();
            let is_scaled = true;
            Self { transposed, is_scaled, reads_c, bias, activation, has_wide_c, has_wide_bias }
        })
    }

    pub fn any(dtype: DType, random: &mut Random) -> Self {
        let choices = [random.pick(&Self::plain()), random.pick(&Self::fused(dtype))];
        random.pick(&choices)
    }

    /// Builds a case whose operands hold NaNs until they are given values.
    pub fn case(self, formats: impl Into<Formats>, shape: Shape<'_>, [a, b, c]: Spacings) -> Case {
        let ([m, n, k], batch) = (shape.sizes, shape.c_batch());
        let formats: Formats = formats.into();
        let output = if self.has_wide_c { formats.c.accumulator() } else { formats.c };
        let bias_type = if self.has_wide_bias { formats.c.accumulator() } else { formats.bias };
        let mut case = Case::new(
            place(formats.a, shape.a_batch, [m, k], self.transposed[0], a),
            place(formats.b, shape.b_batch, [k, n], self.transposed[1], b),
            place(output, &batch, [m, n], false, c),
        );
        case.bias = self.bias.map(|kind| match kind {
            BiasKind::Columns => place(bias_type, &[], [1, n], false, c),
            BiasKind::Rows => place(bias_type, &batch, [m, 1], true, c),
            BiasKind::Elements => place(bias_type, &batch, [m, n], false, c),
        });
        case.options.alpha = if self.is_scaled { -1.5 } else { 1.0 };
        case.options.beta = if self.reads_c { 0.5 } else { 0.0 };
        case.options.activation = self.activation;
        case
    }
}

impl Case {
    pub(super) fn with_inputs(self, a: Values, b: Values) -> Self {
        Self { a: self.a.holding(a), b: self.b.holding(b), ..self }
    }

    /// Fills the bias, and C if it is read.
    pub(super) fn with_addends(mut self, values: Values) -> Self {
        if self.options.beta != 0.0 {
            self.c.values = values;
        }
        Self { bias: self.bias.map(|bias| bias.holding(values)), ..self }
    }

    pub(super) fn exact(self) -> Self {
        Self { is_exact: true, ..self }
    }

    pub(super) fn within(self, relative_error: f64) -> Self {
        Self { max_relative_error: Some(relative_error), ..self }
    }

    /// Fills the operands with small integers, so that one missing or repeated term shows at any k.
    pub(super) fn with_integers(mut self) -> Self {
        let k = self.a.cols().max(1);
        let limit = ((1 << 21) / k).isqrt().clamp(1, 8);
        if self.options.activation.is_some() {
            // This scale brings typical sums to where the activations bend.
            self.options.alpha /=
                (k.isqrt() * limit * limit).div_ceil(4).next_power_of_two() as f64;
        }
        let values = Values::Integers(limit as u32);
        self.with_inputs(values, values).with_addends(Values::Integers(3)).exact()
    }

    /// Chooses values and scalars that use every bit of their type.
    pub(super) fn with_reals(mut self) -> Self {
        if self.options.alpha != 1.0 {
            self.options.alpha *= 0.3;
            self.options.beta *= 1.7;
        }
        let values = Values::Uniform(1.0);
        self.with_inputs(values, values).with_addends(values)
    }

    /// Draws a precision, a row-major or column-major C, and the data: integers, reals, or reals
    /// that a one-hot matrix must pick out unchanged.
    pub(super) fn varied(mut self, random: &mut Random) -> Self {
        use Precision::{Accurate, Fast, Strict};
        self.is_transposed = random.one_in(3);
        self.options.precision = random.pick(&[Accurate, Accurate, Accurate, Fast, Fast, Strict]);
        let can_pick_out = self.options.alpha == 1.0 && self.options.precision != Fast;
        match random.below(8) {
            0 | 1 => self.with_reals(),
            2 if can_pick_out => self.with_inputs(Values::Uniform(1.0), Values::OneHot).exact(),
            3 if can_pick_out => self.with_inputs(Values::OneHot, Values::Uniform(1.0)).exact(),
            _ => self.with_integers(),
        }
    }
}
