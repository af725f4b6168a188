//! Models of MPS and MPSGraph, from their documents. They panic where the real ones end the
//! process, and go wrong where those are known to.

use half::{bf16, f16};

use super::Emulator;
use super::buffer::EmulatedBuffer;
use crate::backend::metal::description::Family;
use crate::backend::metal::driver::Position;
use crate::backend::metal::graph::{Feed, GraphShape};
use crate::backend::metal::mps::MpsProduct;
use crate::backend::pitched::Pitched;
use crate::format::Float;

/// One matrix of a batch, in a buffer that has been checked to hold it.
#[derive(Clone, Copy)]
struct Stored {
    start: *mut u8,
    dtype: Float,
    form: Pitched,
}

impl Stored {
    fn new(
        buffer: &EmulatedBuffer,
        byte: usize,
        dtype: Float,
        form: Pitched,
        index: usize,
    ) -> Self {
        let Pitched { rows, cols, pitch, .. } = form;
        assert!(
            rows > 0 && cols > 0 && pitch >= cols && byte.is_multiple_of(4),
            "{form:?} at {byte}"
        );
        let first = byte + index * rows * pitch * dtype.size();
        Self { start: buffer.range(first, ((rows - 1) * pitch + cols) * dtype.size()), dtype, form }
    }

    /// The rows and columns after any transposition.
    fn shape(self) -> (usize, usize) {
        let Pitched { rows, cols, is_transposed, .. } = self.form;
        if is_transposed { (cols, rows) } else { (rows, cols) }
    }

    fn address(self, row: usize, col: usize) -> *mut u8 {
        let (row, col) = if self.form.is_transposed { (col, row) } else { (row, col) };
        self.start.wrapping_add((row * self.form.pitch + col) * self.dtype.size())
    }

    fn get(self, row: usize, col: usize) -> f32 {
        let at = self.address(row, col);
        // SAFETY: `new` checked the range.
        unsafe {
            match self.dtype {
                Float::F16 => at.cast::<f16>().read().to_f32(),
                Float::Bf16 => at.cast::<bf16>().read().to_f32(),
                _ => at.cast::<f32>().read(),
            }
        }
    }

    fn set(self, row: usize, col: usize, value: f32) {
        let at = self.address(row, col);
        // SAFETY: `new` checked the range.
        unsafe {
            match self.dtype {
                Float::F16 => at.cast::<f16>().write(f16::from_f32(value)),
                Float::Bf16 => at.cast::<bf16>().write(bf16::from_f32(value)),
                _ => at.cast::<f32>().write(value),
            }
        }
    }
}

fn multiply([left, right, result]: [Stored; 3], alpha: f32, beta: f32, sums_in_f16: bool) {
    let ((m, k), (depth, n)) = (left.shape(), right.shape());
    assert!(k == depth && result.shape() == (m, n) && !result.form.is_transposed);
    let dense: Vec<_> = (0..k).flat_map(|l| (0..n).map(move |j| right.get(l, j))).collect();
    let mut sums = vec![0.0; n];
    for i in 0..m {
        sums.fill(0.0);
        for (l, row) in dense.chunks_exact(n).enumerate() {
            let factor = left.get(i, l);
            sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += factor * value);
            if sums_in_f16 {
                sums.iter_mut().for_each(|sum| *sum = f16::from_f32(*sum).to_f32());
            }
        }
        for (j, sum) in sums.iter().enumerate() {
            let old = if beta == 0.0 { 0.0 } else { beta * result.get(i, j) };
            result.set(i, j, alpha * sum + old);
        }
    }
}

pub(super) fn run_mps(product: &MpsProduct, operands: &[Position<Emulator>; 3], sums_in_f16: bool) {
    let &MpsProduct { dtype, matrices, batch, is_vector, alpha, beta } = product;
    assert!(matches!(dtype, Float::F32 | Float::F16), "MPS aborts on {dtype}");
    let is_column = |form: Pitched| (form.cols, form.pitch, form.is_transposed) == (1, 1, false);
    assert!(!is_vector || (batch == 1 && is_column(matrices[1]) && is_column(matrices[2])));
    assert_eq!(product.k(), Stored::new(&operands[0].buffer, 0, dtype, matrices[0], 0).shape().1);
    let is_f16 = dtype == Float::F16;
    let rounded = |scalar| if is_f16 { f16::from_f64(scalar).to_f32() } else { scalar as f32 };
    for index in 0..batch {
        let stored = [0, 1, 2].map(|operand| {
            let Position { buffer, byte } = &operands[operand];
            Stored::new(buffer, *byte, dtype, matrices[operand], index)
        });
        multiply(stored, rounded(alpha), rounded(beta), is_f16 && sums_in_f16);
    }
}

pub(super) fn run_graph(graph: &GraphShape, buffers: [&EmulatedBuffer; 3], family: Family) {
    let &GraphShape { feeds: [a, b], result, input, output } = graph;
    let batches = [a.shape[0], b.shape[0]];
    assert!(batches.contains(&result[0]) && batches.iter().all(|len| [1, result[0]].contains(len)));
    let arrays = [(a, input), (b, input), (Feed { shape: result, is_transposed: false }, output)];
    for index in 0..result[0] {
        let stored = [0, 1, 2].map(|operand| {
            let (Feed { shape: [batch, rows, cols], is_transposed }, dtype) = arrays[operand];
            let form = Pitched { is_transposed, rows, cols, pitch: cols };
            Stored::new(buffers[operand], 0, dtype, form, index % batch)
        });
        let has_16_bit_batch = graph.axes(&result).len() > 2 && output != Float::F32;
        let goes_wrong =
            stored[0].shape().1 >= 32767 || (has_16_bit_batch && family >= Family::Apple(10));
        multiply(stored, if goes_wrong { 0.5 } else { 1.0 }, 0.0, false);
    }
}
