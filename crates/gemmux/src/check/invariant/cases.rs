//! The cases: one B and one set of options each, for every type, precision and encoding of weights.

use std::fmt;

use gemmux_quantised::{Codes, Encoding, WeightFormat};

use crate::check::cases::Example;
use crate::format::{DType, Float};
use crate::problem::{Activation, Options, Precision};

pub(crate) const INVARIANT: &str = "invariant";
/// Layers of a language model's size, which are read from memory and fill a GPU.
pub(crate) const LARGE_INVARIANT: &str = "large-invariant";

/// Each n and k reaches other kernels: tiny and small ones, tiles with several blocks of k, wide
/// tiles, split-K, and a matrix times a vector.
const SHAPES: [[usize; 2]; 6] = [[3, 4], [24, 40], [37, 1100], [136, 192], [16, 4224], [1, 1301]];
const LARGE_SHAPES: [[usize; 2]; 3] = [[2100, 1100], [4096, 4096], [576, 14336]];

/// How B is stored.
#[derive(Clone, Copy, Debug)]
pub(super) enum Right {
    ByRows(DType),
    ByColumns(DType),
    Packed(Float),
    Quantised(Example),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Case {
    pub group: &'static str,
    pub number: usize,
    /// The type of A's values, or of its codes if it has a format.
    pub(super) a: DType,
    /// A's format if it is quantised, with a scale for each row.
    pub(super) a_format: Option<WeightFormat>,
    pub(super) b: Right,
    pub(super) c: DType,
    pub(super) n: usize,
    pub(super) k: usize,
    pub(super) options: Options,
    pub(super) has_bias: bool,
    /// Whether it gets so little workspace that it runs in several tiles.
    pub(super) is_cut: bool,
}

impl Case {
    /// The result has the accumulator's type, which shows every difference in the sums.
    fn new(a: DType, b: Right, [n, k]: [usize; 2]) -> Self {
        let options = Options { is_invariant: true, ..Options::PLAIN };
        let (group, number, a_format, has_bias, is_cut) = (INVARIANT, 0, None, false, false);
        let case = Self { group, number, a, a_format, b, c: a, n, k, options, has_bias, is_cut };
        Self { c: a.promoted(case.b_type()).accumulator(), ..case }
    }

    fn with_precision(mut self, precision: Precision) -> Self {
        self.options.precision = precision;
        self
    }

    /// Adds every step of the epilogue, and rounds to the inputs' type.
    fn with_epilogue(mut self) -> Self {
        (self.options.alpha, self.options.beta, self.has_bias) = (0.3_f32.into(), -1.25, true);
        self.options.activation = self.c.is_real_float().then_some(Activation::Silu);
        Self { c: self.a.promoted(self.b_type()), ..self }
    }

    pub(super) fn b_type(&self) -> DType {
        match self.b {
            Right::ByRows(dtype) | Right::ByColumns(dtype) => dtype,
            Right::Packed(float) => float.dtype(),
            Right::Quantised(_) if self.a_format.is_none() => self.a,
            Right::Quantised(_) => DType::F32,
        }
    }

    pub fn name(&self) -> String {
        format!("{}/{}", self.group, self.number)
    }

    /// The types that a device must list.
    pub fn types(&self) -> [DType; 3] {
        [if self.a_format.is_some() { DType::F32 } else { self.a }, self.b_type(), self.c]
    }

    pub fn weights(&self) -> Option<Example> {
        if let Right::Quantised(example) = self.b { Some(example) } else { None }
    }

    /// The multiply-adds of one row, as a tile with few columns spends them.
    pub fn terms(&self) -> usize {
        self.n.max(24) * self.k.max(64)
    }
}

/// Every case. Each has the same name and data on every device.
pub(crate) fn all() -> Vec<Case> {
    let numbered = |group, cases: Vec<Case>| {
        cases.into_iter().enumerate().map(move |(number, case)| Case { group, number, ..case })
    };
    let small = [of_floats(), of_other_types(), of_weights()].concat();
    numbered(INVARIANT, small).chain(numbered(LARGE_INVARIANT, large())).collect()
}

fn of_floats() -> Vec<Case> {
    let mut cases = Vec::new();
    for &float in Float::ALL {
        let dtype = float.dtype();
        let [by_rows, by_columns] = [Right::ByRows(dtype), Right::ByColumns(dtype)];
        for shape in SHAPES {
            cases.extend([by_rows, by_columns].map(|b| Case::new(dtype, b, shape)));
        }
        for (b, shape) in [(by_rows, SHAPES[3]), (by_columns, SHAPES[2])] {
            let case = Case::new(dtype, b, shape);
            cases.extend([Precision::Strict, Precision::Fast].map(|it| case.with_precision(it)));
            cases.push(case.with_epilogue());
        }
        cases.push(Case::new(dtype, Right::Packed(float), [70, 600]));
    }
    cases
}

/// Operands that are converted, and complex ones.
fn of_other_types() -> Vec<Case> {
    use DType::{Bf16, C64, C128, F8E4M3, F8E5M2, F16, F32, F64};
    let real = [[F32, Bf16], [F16, Bf16], [F8E4M3, F8E4M3], [Bf16, F8E5M2], [F32, F64]];
    let complex = [[C64, C64], [C128, C128], [F32, C64], [C64, F32], [C64, C128]];
    let of_pair = |[a, b]: [DType; 2]| {
        let [wide, long] = [(Right::ByRows(b), [70, 48]), (Right::ByColumns(b), [9, 700])]
            .map(|(b, shape)| Case::new(a, b, shape));
        let cut = Case { is_cut: true, ..Case::new(a, Right::ByColumns(b), [40, 300]) };
        [wide.with_epilogue(), long, cut.with_epilogue()]
    };
    real.into_iter().chain(complex).flat_map(of_pair).collect()
}

fn of_weights() -> Vec<Case> {
    let mut cases = Vec::new();
    for (index, example) in Encoding::examples().into_iter().enumerate() {
        let (format, encoding, _) = example;
        let case = |a| Case::new(a, Right::Quantised(example), [24, 1280]);
        let is_lossless = encoding.codes == Codes::Bf16In12;
        let narrow = case(if index % 2 == 0 || is_lossless { DType::Bf16 } else { DType::F16 });
        cases.push(if index % 3 == 0 { narrow.with_epilogue() } else { narrow });
        let precisions = [Precision::Accurate, Precision::Fast];
        cases.extend(precisions.map(|precision| case(DType::F32).with_precision(precision)));
        if matches!(format, WeightFormat::Int8 | WeightFormat::Fp8E5M2) {
            let of_a = if format == WeightFormat::Int8 { format } else { WeightFormat::Fp8 };
            let both = Case { a_format: Some(of_a), c: DType::F32, ..case(DType::U8) };
            cases.extend(precisions.map(|precision| both.with_precision(precision)));
        }
    }
    cases
}

fn large() -> Vec<Case> {
    let q4_k = Encoding::examples().into_iter().find(|it| it.0 == WeightFormat::Q4_K);
    let of_type = |dtype| {
        let layouts = [Right::ByRows(dtype), Right::ByColumns(dtype), Right::ByColumns(dtype)];
        let weights = q4_k.map(|it| (Right::Quantised(it), LARGE_SHAPES[1]));
        let operands = layouts.into_iter().zip(LARGE_SHAPES).chain(weights);
        operands.map(move |(b, shape)| Case::new(dtype, b, shape))
    };
    [DType::Bf16, DType::F32].into_iter().flat_map(of_type).collect()
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { a, a_format, b, c, n, k, options, has_bias, is_cut, .. } = self;
        writeln!(f, "n {n}, k {k}, A: {}, C: {c}", a_format.map_or(a.name(), |it| it.name()))?;
        write!(f, "B: {b:?}\n{options:?}\nwith a bias: {has_bias}, cut into tiles: {is_cut}")
    }
}
