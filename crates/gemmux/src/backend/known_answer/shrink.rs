//! A small problem with all the properties of a large one that kernels are specialised for.

use gemmux_quantised::TileLayout;

use crate::format::Quantisation;
use crate::problem::{Batch, BatchAxis, Bias, Epilogue, Matrix, Problem};

/// The widest vector access, in elements. A shrunk stride keeps its remainder modulo this, and so
/// its alignment.
const VECTOR: usize = 8;

/// Which axes of a problem are absent or broadcast. [`shrink`] keeps those, and they weaken a test,
/// so a verdict holds only for its form: a test on single elements says nothing about matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::backend) struct Form {
    lengths: [usize; 4],
    broadcasts: [bool; 4],
}

impl Form {
    #[allow(dead_code, reason = "OpenCL alone needs no `Form`")]
    pub fn of(problem: &Problem) -> Self {
        let Problem { a, b, ref batch, .. } = *problem;
        Self {
            lengths: [batch.axes().len(), problem.m(), problem.n(), problem.k()]
                .map(|len| len.min(2)),
            broadcasts: [a.row_stride, a.col_stride, b.row_stride, b.col_stride].map(|it| it == 0),
        }
    }
}

/// A short stride with the same sign and alignment. Unless it is 0, it spans at least `min`.
fn stride_like(stride: isize, min: usize) -> isize {
    let len = stride.unsigned_abs();
    let short = if len < 2 * VECTOR { len } else { VECTOR + len % VECTOR };
    let gap = min.saturating_sub(short).next_multiple_of(VECTOR);
    stride.signum() * (short + gap) as isize
}

/// A matrix of another size, which is row-major or column-major as the original is.
fn matrix_like(matrix: Matrix, rows: usize, cols: usize) -> Matrix {
    let (down, across) = (matrix.row_stride.unsigned_abs(), matrix.col_stride.unsigned_abs());
    if down < across {
        return matrix_like(matrix.transposed(), cols, rows).transposed();
    }
    let col_stride = stride_like(matrix.col_stride, 0);
    let row_len = if down == across { 0 } else { col_stride.unsigned_abs() * cols };
    Matrix::new((rows, stride_like(matrix.row_stride, row_len)), (cols, col_stride))
}

/// Weights that are stored in the same way, in short rows of another length.
pub(super) fn with_cols(weights: Quantisation, cols: usize) -> Quantisation {
    let mut layout = TileLayout::new(weights.layout.encoding, cols).expect("the encoding is valid");
    layout.is_permuted = weights.layout.is_permuted;
    Quantisation { layout, ..weights }
}

/// Gives `problem` other `sizes`, except on axes shorter than 2, and at most two matrices along each
/// of two batch `axes`. The shrunk axes are returned too, because a problem may reorder its own.
///
/// A quantised operand must be one matrix, whose rows are along k.
pub(in crate::backend) fn shrink(
    problem: &Problem,
    axes: [BatchAxis; 2],
    sizes: [usize; 3],
) -> (Problem, [BatchAxis; 2]) {
    let real = [problem.m(), problem.n(), problem.k()];
    let [m, n, k] = [0, 1, 2].map(|axis| if real[axis] < 2 { real[axis] } else { sizes[axis] });
    let [a, b, c] = [(problem.a, m, k), (problem.b, k, n), (problem.c, m, n)]
        .map(|(matrix, rows, cols)| matrix_like(matrix, rows, cols));
    let quantised = problem.quantised.map(|weights| Some(with_cols(weights?, k)));
    let stored =
        |weights: Quantisation, rows| Matrix::new((rows, weights.row_stride() as isize), (k, 1));
    let a = quantised[0].map_or(a, |weights| stored(weights, m));
    let b = quantised[1].map_or(b, |weights| stored(weights, n).transposed());
    let bias = problem.epilogue.bias.map(|it| Bias { matrix: matrix_like(it.matrix, m, n), ..it });

    let small_axes = [(axes[0], 1), (axes[1], 3)].map(|(axis, matrices_apart)| {
        let stride = |real: isize, Matrix { rows, cols, row_stride, col_stride }| {
            let extent = rows * row_stride.unsigned_abs() + cols * col_stride.unsigned_abs() + 1;
            real.signum() * (matrices_apart * extent.next_multiple_of(VECTOR)) as isize
        };
        BatchAxis {
            len: axis.len.min(2),
            a: stride(axis.a, a),
            b: stride(axis.b, b),
            c: stride(axis.c, c),
            bias: bias.map_or(0, |bias| stride(axis.bias, bias.matrix)),
        }
    });
    let (batch, epilogue) = (Batch::new(small_axes), Epilogue { bias, ..problem.epilogue });
    (Problem { a, b, c, batch, epilogue, quantised, ..*problem }, small_axes)
}
