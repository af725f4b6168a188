//! Predicts the kernels that a neural network is about to need, so that idle cores can compile them.
//!
//! A training step meets its products one after another, so it would wait for each of about ten
//! kernels in turn. But the products are related: a layer's two gradients follow from its shape,
//! and the other layers have the same rows and similar widths. Precompiling never changes a call's
//! choice of kernel.

use super::kernels::Source;
use super::select::CudaCatalogue;
use crate::backend::ranking::rank;
use crate::format::Float;
use crate::problem::{Batch, BatchAxis, Epilogue, Matrix, Problem};

/// The widest layers of most networks are about this many times as wide as the narrowest.
const WIDENING: usize = 4;

/// The kernels of related products, the most urgent first.
pub(super) fn related_sources(problem: &Problem, catalogue: &CudaCatalogue) -> Vec<Source> {
    let best =
        related(problem).into_iter().filter_map(|it| rank(catalogue, &it).into_iter().next());
    best.flat_map(|best| Vec::from_iter(best.config.sources())).collect()
}

/// The products that are likely to follow, in their order.
fn related(problem: &Problem) -> Vec<Problem> {
    // Quantised weights and complex numbers are seldom trained, and a k of 0 has no gradients.
    if problem.is_quantised() || problem.outer().is_some() || problem.k() == 0 {
        return Vec::new();
    }
    let problem =
        if problem.c.has_contiguous_rows() { problem.clone() } else { problem.transposed() };
    let (m, narrow) = (problem.m(), problem.n().min(problem.k()));
    let [a, b] = [problem.a, problem.b].map(|matrix| !matrix.has_contiguous_rows());
    let mut widths = vec![[problem.n(), problem.k()]];
    // Only f32's kernels compile slowly enough to repay these guesses.
    if problem.input == Float::F32 && problem.batch.len() == 1 {
        let wide = narrow.saturating_mul(WIDENING);
        widths.extend([[narrow, narrow], [wide, narrow], [narrow, wide]]);
    }
    let layers = widths[1..].iter().map(|&[n, k]| {
        let mut layer = Problem { epilogue: problem.epilogue, ..like(&problem, [m, n, k], [a, b]) };
        if let Some(bias) = &mut layer.epilogue.bias {
            bias.matrix.cols = n;
        }
        layer
    });
    // Each gradient is stored as its operand is.
    let gradients = widths.iter().flat_map(|&[n, k]| {
        let of_b = if b { ([n, k, m], [true, a]) } else { ([k, n, m], [!a, false]) };
        [([m, k, n], [false, !b]), of_b].map(|(sizes, layout)| like(&problem, sizes, layout))
    });
    layers.chain(gradients).collect()
}

/// A plain product of dense matrices, with the problem's types and number of products.
fn like(problem: &Problem, [m, n, k]: [usize; 3], transposed: [bool; 2]) -> Problem {
    let matrix = |rows: usize, cols: usize, is_transposed| match is_transposed {
        true => Matrix::new((rows, 1), (cols, rows as isize)),
        false => Matrix::new((rows, cols as isize), (cols, 1)),
    };
    let [a, b, c] = [(m, k), (k, n), (m, n)].map(|(rows, cols)| (rows * cols) as isize);
    Problem {
        a: matrix(m, k, transposed[0]),
        b: matrix(k, n, transposed[1]),
        c: matrix(m, n, false),
        batch: Batch::new([BatchAxis { len: problem.batch.len(), a, b, c, bias: 0 }]),
        epilogue: Epilogue::default(),
        ..problem.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cuda::examples::problem;

    #[test]
    fn a_layer_predicts_its_gradients_and_its_neighbours() {
        let product = |[m, n, k]: [usize; 3], layout| problem(Float::F32, [1, m, n, k], layout);
        let layer = product([5000, 1920, 640], "nt");
        let predicted = related(&layer);
        assert_eq!(predicted, related(&layer.transposed()));
        for (sizes, layout) in [
            ([5000, 640, 1920], "nn"),
            ([1920, 640, 5000], "tn"),
            ([5000, 640, 2560], "nt"),
            ([640, 2560, 5000], "tn"),
        ] {
            assert!(predicted.contains(&product(sizes, layout)), "{sizes:?} {layout}");
        }
        assert_eq!(related(&product([5, 7, 0], "nn")), []);
    }
}
