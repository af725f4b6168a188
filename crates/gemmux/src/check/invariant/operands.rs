//! A case's operands on the device. Every A repeats the same few rows, in one of several layouts.

use std::sync::Arc;

use gemmux_quantised::Tiled;
use num_complex::Complex64;

use super::cases::{Case, Right};
use crate::api::{AnyOperand, AnyTensor, Device, Quantised};
use crate::backend::fixture::Random;
use crate::backend::{Backend, PackedMatrix};
use crate::check::trial::tensor_of;
use crate::error::Result;
use crate::format::DType;
use crate::problem::Matrix;
use crate::schedule::{Array, Call};
use crate::tensor::Layout;

/// The number of distinct rows is a prime, so that each comes to every place in a tile.
pub(super) const DISTINCT_ROWS: usize = 7;

/// Kernels fall back for tiny values and for an Inf, which must not change the rows beside them.
const TINY_ROW: usize = 5;
const INFINITE_ROW: usize = 6;

/// How A is laid out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Arrangement {
    Dense,
    /// The origin and the rows are aligned only to an element.
    Misaligned,
    ByColumns,
    /// The rows run backwards, and the elements of each lie apart.
    Scattered,
    /// Two matrices share B, and lie so that they can't be folded into one.
    Batch,
    /// Two matrices each have their own copy of B.
    BatchOfPairs,
}

impl Arrangement {
    pub const OTHERS: [Self; 5] =
        [Self::Misaligned, Self::ByColumns, Self::Scattered, Self::Batch, Self::BatchOfPairs];

    /// The shape and the strides of A, and the elements before its origin.
    fn layout(self, m: usize, k: usize) -> ([usize; 3], [isize; 3], usize) {
        let (rows, cols) = (m as isize, k as isize);
        match self {
            Self::Dense => ([1, m, k], [0, cols, 1], 0),
            Self::Misaligned => ([1, m, k], [0, cols | 1, 1], 1),
            Self::ByColumns => ([1, m, k], [0, 1, rows], 0),
            Self::Scattered => ([1, m, k], [0, -2 * cols, 2], 2 * k * (m - 1)),
            Self::Batch | Self::BatchOfPairs => ([2, m, k], [(rows + 1) * cols, cols, 1], 0),
        }
    }
}

/// One product's rows, which count through the distinct ones from `first` on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rows {
    pub m: usize,
    pub first: usize,
    pub arrangement: Arrangement,
}

impl Rows {
    /// Which distinct row each row of the batch is.
    pub fn sources(self) -> impl Iterator<Item = usize> {
        let ([batch, m, _], ..) = self.arrangement.layout(self.m, 1);
        (self.first..self.first + batch * m).map(|row| row % DISTINCT_ROWS)
    }
}

enum Uploaded {
    /// It holds two copies, for [`Arrangement::BatchOfPairs`].
    Plain(AnyTensor),
    Packed(Box<dyn PackedMatrix>),
    Quantised(Quantised),
}

pub(super) struct Operands<'a> {
    case: &'a Case,
    device: Device,
    /// The bytes of the distinct rows of A, and of C before the product.
    distinct: [Vec<u8>; 2],
    b: Uploaded,
    bias: Option<AnyTensor>,
}

/// Random elements, each scaled by a function of its index.
fn random(random: &mut Random, dtype: DType, len: usize, scale: impl Fn(usize) -> f64) -> Vec<u8> {
    let mut bytes = vec![0; len * dtype.size()];
    for (index, element) in bytes.chunks_exact_mut(dtype.size()).enumerate() {
        let [re, im] = [(); 2].map(|()| (2.0 * random.unit() - 1.0) * scale(index));
        match element {
            // The mask keeps an 8-bit float finite.
            [code] => *code = random.bits() as u8 & 0xbb,
            _ => dtype.encode_complex(Complex64::new(re, im), element),
        }
    }
    bytes
}

impl<'a> Operands<'a> {
    pub fn new(case: &'a Case, backend: &Arc<dyn Backend>) -> Result<Self> {
        let (Case { n, k, .. }, device) = (*case, Device::of(backend));
        let source = &mut Random::new(case.number as u64, 0);
        let scale = |index| match (index / k, index % k) {
            (TINY_ROW, _) => 1e-36,
            (INFINITE_ROW, 2) => f64::INFINITY,
            _ => 1.0,
        };
        let a = random(source, case.a, DISTINCT_ROWS * k, scale);
        let [c, bias] = [DISTINCT_ROWS * n, n].map(|len| random(source, case.c, len, |_| 1.0));
        let upload = |dtype, bytes: &[u8]| device.upload_any(tensor_of(dtype, bytes)?.view());
        let b = match case.weights() {
            Some(example) => {
                let tiled = Tiled::sample(example, &[n, k], &mut || source.bits() as u32)?;
                Uploaded::Quantised(Quantised::from_tiles(tiled)?.to(&device)?)
            }
            None => {
                let (dtype, bytes) = (case.b_type(), random(source, case.b_type(), n * k, |_| 1.0));
                let (plain, matrix) = (tensor_of(dtype, &bytes)?, Matrix::new((k, n as _), (n, 1)));
                let packed = match case.b {
                    // SAFETY: the tensor is in host memory, and holds the matrix.
                    Right::Packed(it) => unsafe {
                        backend.pack(plain.view().array.origin, matrix, it)?
                    },
                    _ => None,
                };
                match packed {
                    Some(packed) => Uploaded::Packed(packed),
                    None => Uploaded::Plain(upload(dtype, &bytes.repeat(2))?),
                }
            }
        };
        let bias = case.has_bias.then(|| upload(case.c, &bias)).transpose()?;
        Ok(Self { case, device, distinct: [a, c], b, bias })
    }

    /// Whether the operands can be laid out in this way.
    pub fn allow(&self, arrangement: Arrangement) -> bool {
        match arrangement {
            Arrangement::Dense | Arrangement::Batch => true,
            Arrangement::BatchOfPairs => matches!(self.b, Uploaded::Plain(_)),
            _ => self.case.a_format.is_none(),
        }
    }

    /// The bytes of these rows of A (0) or of the old C (1), one after the other.
    fn gathered(&self, operand: usize, rows: Rows) -> Vec<u8> {
        let (bytes, len) = (&self.distinct[operand], self.distinct[operand].len() / DISTINCT_ROWS);
        Vec::from_iter(rows.sources().map(|row| &bytes[row * len..][..len])).concat()
    }

    fn b(&self, arrangement: Arrangement) -> Result<Array<'_>> {
        let Case { n, k, b, .. } = *self.case;
        let [down, along] = if matches!(b, Right::ByColumns(_)) { [1, k] } else { [n, 1] };
        let copies = if arrangement == Arrangement::BatchOfPairs { 2 } else { 1 };
        Ok(match &self.b {
            Uploaded::Plain(tensor) => {
                tensor.strided([copies, k, n], [n * k, down, along].map(|it| it as isize), 0)?.array
            }
            Uploaded::Packed(matrix) => {
                let layout = Layout::contiguous(&[k, n])?;
                Array { is_packed: true, ..Array::at(matrix.origin(), self.case.b_type(), layout) }
            }
            Uploaded::Quantised(weights) => AnyOperand::from(weights.t()).0,
        })
    }

    /// Lends the call for these rows, and returns what `work` gives and the bytes of C afterwards.
    pub fn with_call<R>(
        &self,
        rows: Rows,
        work: impl FnOnce(&Call<'_>) -> Result<R>,
    ) -> Result<(R, Vec<u8>)> {
        let Case { a: dtype, a_format, c: output, n, k, options, .. } = *self.case;
        let (shape, strides, origin) = rows.arrangement.layout(rows.m, k);
        let (values, size, plain, quantised) =
            (self.gathered(0, rows), dtype.size(), &mut None, &mut None);
        let a = match a_format {
            Some(format) => {
                let of_row = rows.sources().map(|row| 0.3 + row as f64);
                let scales = AnyTensor::from_values(DType::F32, [shape[0], rows.m, 1], of_row)?;
                let codes = Quantised::scaled(format, &values, shape, scales.view(), None)?;
                AnyOperand::from(quantised.insert(codes.to(&self.device)?).view()).0
            }
            None => {
                let layout = Layout::strided(&shape, &strides)?;
                let mut bytes = vec![0; origin.wrapping_add_signed(layout.span().end) * size];
                // A contiguous row is copied as one piece.
                let (starts, piece) = match strides[2] {
                    1 => (Layout::strided(&shape[..2], &strides[..2])?, k * size),
                    _ => (layout, size),
                };
                for (offset, value) in starts.offsets().zip(values.chunks_exact(piece)) {
                    bytes[origin.wrapping_add_signed(offset) * size..][..piece]
                        .copy_from_slice(value);
                }
                let tensor = self.device.upload_any(tensor_of(dtype, &bytes)?.view())?;
                plain.insert(tensor).strided(shape, strides, origin)?.array
            }
        };
        let mut c = self.device.upload_any(tensor_of(output, &self.gathered(1, rows))?.view())?;
        let strides = [rows.m * n, n, 1].map(|it| it as isize);
        let c_array = c.strided_mut([shape[0], rows.m, n], strides, 0)?.array;
        let (b, bias) = (self.b(rows.arrangement)?, self.bias.as_ref().map(|it| it.view().array));
        let outcome = work(&Call { a: &a, b: &b, c: &c_array, bias: bias.as_ref(), options })?;
        Ok((outcome, c.view().to_host()?.as_bytes()?.to_vec()))
    }
}
