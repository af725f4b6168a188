//! The sizes and layouts of the products to measure.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

pub const CPU_LIST: &[u8] = include_bytes!("../../shapes/cpu.csv");
pub const GPU_LIST: &[u8] = include_bytes!("../../shapes/gpu.csv");

/// A batch of row-major products. A `t` in `layout` means that this operand is stored transposed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub suite: String,
    pub what: String,
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub layout: String,
    /// Whether B is A's transpose, and only the lower triangle of C is computed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_syrk: bool,
}

/// One matrix of a dense batch.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub rows: usize,
    pub cols: usize,
    pub transposed: bool,
}

impl Matrix {
    pub fn len(self) -> usize {
        self.rows * self.cols
    }

    /// The leading dimension, which is the length of a row in memory.
    pub fn leading(self) -> usize {
        if self.transposed { self.rows } else { self.cols }
    }

    /// The strides between rows and between columns, in elements.
    pub fn strides(self) -> [usize; 2] {
        if self.transposed { [1, self.rows] } else { [self.cols, 1] }
    }
}

/// A product with one row or column, as `y = op(W) * x` for a row-major W.
#[derive(Clone, Copy)]
pub struct MatrixVector {
    /// Whether W is A and x is B, rather than the other way round.
    pub matrix_is_a: bool,
    pub stored_rows: usize,
    pub stored_cols: usize,
    pub transposed: bool,
}

impl Shape {
    pub fn a(&self) -> Matrix {
        Matrix { rows: self.m, cols: self.k, transposed: self.layout.starts_with('t') }
    }

    pub fn b(&self) -> Matrix {
        Matrix { rows: self.k, cols: self.n, transposed: self.layout.ends_with('t') }
    }

    pub fn c(&self) -> Matrix {
        Matrix { rows: self.m, cols: self.n, transposed: false }
    }

    /// The additions and multiplications of a real product. A complex one has four times as many.
    pub fn operations(&self) -> f64 {
        let twice_the_columns = if self.is_syrk { self.n + 1 } else { 2 * self.n };
        (self.batch * self.m * twice_the_columns) as f64 * self.k as f64
    }

    /// The product of the smaller operand with its own transpose, unless that is a vector.
    pub fn as_syrk(&self) -> Option<Self> {
        let side = self.m.min(self.n);
        let is_along_k = if self.m <= self.n { !self.a().transposed } else { self.b().transposed };
        let layout = if is_along_k { "nt" } else { "tn" }.into();
        (side > 1).then(|| Self { m: side, n: side, layout, is_syrk: true, ..self.clone() })
    }

    /// The number of elements in A, B and C together.
    pub fn elements(&self) -> usize {
        self.batch * (self.a().len() + self.b().len() + self.c().len())
    }

    pub fn as_matrix_vector(&self) -> Option<MatrixVector> {
        let matrix_is_a = self.n == 1;
        let matrix = if matrix_is_a { self.a() } else { self.b() };
        (self.m == 1 || self.n == 1).then(|| MatrixVector {
            matrix_is_a,
            stored_rows: matrix.len() / matrix.leading(),
            stored_cols: matrix.leading(),
            transposed: matrix.transposed == matrix_is_a,
        })
    }

    fn checked(self) -> Result<Self> {
        let layout = self.layout.as_str();
        ensure!(matches!(layout, "nn" | "nt" | "tn" | "tt"), "the layout must be nn, nt, tn or tt");
        let (batch, m, n, k) = (self.batch, self.m, self.n, self.k);
        let fits = |size| (1..=i32::MAX as usize).contains(&size);
        ensure!([batch, m, n, k].into_iter().all(fits), "sizes must be from 1 to 2^31 - 1");
        let largest = [m * k, k * n, m * n].into_iter().fold(0, usize::max);
        ensure!(largest.saturating_mul(batch) <= 1 << 40, "an operand has over 2^40 elements");
        Ok(self)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let batch = if self.batch > 1 { format!("{}x", self.batch) } else { String::new() };
        f.pad(&format!("{batch}{}x{}x{}:{}", self.m, self.n, self.k, self.layout))
    }
}

impl FromStr for Shape {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (sizes, layout) = text.split_once(':').unwrap_or((text, "nn"));
        let sizes: Result<Vec<usize>, _> = sizes.split('x').map(str::parse).collect();
        let [batch, m, n, k] = match sizes.as_deref() {
            Ok(&[m, n, k]) => [1, m, n, k],
            Ok(&[batch, m, n, k]) => [batch, m, n, k],
            _ => bail!("write a shape like 64x32x16, or 8x64x32x16:nt for a batch of 8"),
        };
        let (suite, what, layout) = ("given".into(), String::new(), layout.into());
        Self { suite, what, batch, m, n, k, layout, is_syrk: false }.checked()
    }
}

pub fn parse_csv(text: &[u8]) -> Result<Vec<Shape>> {
    let mut reader = csv::ReaderBuilder::new().trim(csv::Trim::All).from_reader(text);
    let check = |(index, shape): (usize, csv::Result<Shape>)| {
        shape?.checked().with_context(|| format!("shape {}", index + 1))
    };
    reader.deserialize().enumerate().map(check).collect()
}

/// Log-uniform sizes up to `largest`, rounded up to a `multiple` in every other shape.
pub fn random(count: usize, seed: u64, largest: usize, multiple: usize) -> Vec<Shape> {
    let mut random = fastrand::Rng::with_seed(seed);
    let shape = |index: usize| {
        let multiple = if index.is_multiple_of(2) { multiple } else { 1 };
        // Drawing from `multiple` up keeps half of all sizes from rounding to that one value.
        let range = (largest / multiple) as f64;
        let [m, n, k] = [(); 3].map(|()| range.powf(random.f64()).round() as usize * multiple);
        let layout = ["nn", "nt", "tn", "tt"][random.usize(..4)].into();
        Shape {
            suite: "random".into(),
            what: String::new(),
            batch: 1,
            m,
            n,
            k,
            layout,
            is_syrk: false,
        }
    };
    (0..count).map(shape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_as_spreadsheets_save_them() {
        assert_eq!([CPU_LIST, GPU_LIST].map(|list| parse_csv(list).unwrap().len()), [25, 36]);
        let saved = "\u{feff}suite,what,batch,m,n,k,layout\r\nmine,\"a, b\",2, 3,4,5,tn\r\n\r\n";
        assert_eq!(parse_csv(saved.as_bytes()).unwrap()[0].to_string(), "2x3x4x5:tn");
        let refusal = parse_csv(saved.replace("tn", "xx").as_bytes()).unwrap_err();
        assert_eq!(format!("{refusal:#}"), "shape 1: the layout must be nn, nt, tn or tt");
    }

    #[test]
    fn random_shapes_repeat_and_stay_in_range() {
        let shapes = random(40, 1, 16384, 64);
        assert_eq!(shapes, random(40, 1, 16384, 64));
        for (index, shape) in shapes.iter().enumerate() {
            for size in [shape.m, shape.n, shape.k] {
                assert!((1..=16384).contains(&size) && (index % 2 == 1 || size % 64 == 0));
            }
        }
    }
}
