//! Running a kernel on data whose product is exact in any order of summation, or else on quantised
//! weights, whose product must keep the usual bound.

use super::Verdict;
use crate::backend::Kernel;
use crate::backend::fixture::{Allocator, Case, Fixture, OperandSpec, Values};
use crate::error::Result;
use crate::format::{Float, Quantisation};
use crate::problem::{Alignment, BatchAxis, ByWeights, Matrix, Options, Precision, Problem, Role};

/// The test looks for wrong code, so it lets a driver's `exp` and `erfc` be a little inaccurate.
pub(super) const ACTIVATION_ERROR: f64 = 1.0 / 4096.0;

/// The values of A and of B at the first two and the last two indices of k. Their products nearly
/// cancel, but only if the sum has all of f32's range, and inputs and products keep all their bits.
/// With `has_subnormals`, those of `f16` meet large values instead, as matrix units might flush them.
fn ends_of_k(problem: &Problem, has_subnormals: bool) -> [&'static [f64]; 2] {
    // Where elements overlap along k, large ones would spread until the sums were not exact.
    let is_distinct = |it: Matrix| it.col_stride != 0 && it.col_stride.abs() != it.row_stride.abs();
    if problem.k() < 4 || !is_distinct(problem.a) || !is_distinct(problem.b.transposed()) {
        [&[], &[]]
    } else if problem.input == Float::F16 && has_subnormals {
        [&[1.0 / 32768.0, 1.0, 1.0, 32768.0], &[32768.0, 1.0, 1.0, 1.0 / 32768.0]]
    } else if problem.input == problem.input.accumulator() && problem.precision != Precision::Fast {
        [&[4097.0, 1.0, 1.0, -4096.0], &[1.0, 4097.0, -4096.0, 1.0]]
    } else {
        [&[256.0, 47.0, 48.0, 256.0], &[256.0, 47.0, -46.0, -256.0]]
    }
}

/// A case with the problem's layouts, whose origins are as aligned as the problem says and no more.
fn case_of(problem: &Problem, alpha: f64) -> Case {
    let Problem { alignment, epilogue, precision, .. } = *problem;
    let operand = |dtype, matrix: Matrix, alignment: usize, stride: fn(&BatchAxis) -> isize| {
        let batch = problem.batch.axes().iter().map(|axis| (axis.len, stride(axis)));
        let axes =
            batch.chain([(matrix.rows, matrix.row_stride), (matrix.cols, matrix.col_stride)]);
        let (shape, strides): (Vec<_>, Vec<_>) = axes.unzip();
        OperandSpec::new(dtype, &shape, &strides, alignment % Alignment::MAX / dtype.size())
    };
    let (c, outer) = (problem.c, problem.outer());
    let c = outer.map_or(c, |_| Matrix { rows: c.rows / 2, row_stride: 2 * c.row_stride, ..c });
    let mut case = Case::new(
        operand(problem.a_format, problem.a, alignment.a, |axis| axis.a),
        operand(problem.b_format, problem.b, alignment.b, |axis| axis.b),
        operand(problem.output.dtype(), c, alignment.c, |axis| axis.c),
    );
    // Kernels that split f32 into parts fall back to other code where they meet an Inf.
    let has_inf = alpha != 1.0 && problem.m() > 1 && problem.input == Float::F32;
    let inf_at = case.a.layout.len().checked_sub(1).filter(|_| has_inf);
    let [a_ends, b_ends] = ends_of_k(
        problem,
        alpha != 1.0 && problem.is_native(Role::A) && problem.is_native(Role::B),
    );
    case.a.values = Values::KnownAnswer { ends: a_ends, inf_at };
    case.b.values = Values::KnownAnswer { ends: b_ends, inf_at: None };
    if epilogue.reads_c {
        case.c.values = Values::Integers(2);
    }
    case.bias = epilogue.bias.map(|bias| {
        let bias = operand(bias.dtype.dtype(), bias.matrix, bias.dtype.size(), |axis| axis.bias);
        bias.holding(Values::Integers(2))
    });
    let beta = if epilogue.reads_c { 0.5 } else { 0.0 };
    case.options =
        Options { alpha, beta, activation: epilogue.activation, precision, ..Options::PLAIN };
    let made_up = |stored: Quantisation, rows| {
        let example = (stored.format, stored.layout.encoding, stored.layout.is_permuted);
        OperandSpec::quantised(example, &[rows, problem.k()])
    };
    if let Some(stored) = problem.quantised[0] {
        case.a = made_up(stored, problem.m());
    }
    if let Some(stored) = problem.quantised[1] {
        case.b = made_up(stored, problem.n());
        case.b.layout = case.b.layout.transposed();
    }
    Case {
        is_exact: !problem.is_quantised(),
        activation_error: Some(ACTIVATION_ERROR),
        outer,
        ..case
    }
}

/// A case with activations that `fast` may round without changing them.
fn case_of_weights(product: &ByWeights, alpha: f64) -> Case {
    let ByWeights { problem, is_transposed, .. } = product;
    let mut case = case_of(problem, alpha);
    // The bound of a long sum would hide one wrong weight, so the first run has few terms.
    case.a.values = match (alpha == 1.0, problem.precision) {
        (true, Precision::Fast) => Values::OneHot,
        (true, Precision::Accurate | Precision::Strict) => Values::Sparse,
        (false, _) => Values::Integers(1),
    };
    Case { is_transposed: *is_transposed, ..case }
}

/// Tests a kernel that was prepared for `problem`, on buffers from the kernel's own queue. A
/// quantised operand must be one matrix, whose rows are along k.
pub(in crate::backend) fn run(
    problem: &Problem,
    kernel: &dyn Kernel,
    allocate: Allocator<'_>,
) -> Result<Verdict> {
    // Several kernels have a fast path for an alpha of 1.
    for alpha in [1.0, 0.25] {
        let case = match problem.by_weights() {
            Some(product) => case_of_weights(&product, alpha),
            None => case_of(problem, alpha),
        };
        let mut fixture = Fixture::new(&case, Some(allocate))?;
        // SAFETY: the fixture's operands have the problem's types, layouts and alignments.
        let output = fixture.run(|operands| unsafe { kernel.run(operands) })?;
        if let Some(mismatch) = fixture.mismatch(&output) {
            let (count, dtype) = (mismatch.count, problem.input);
            let fault = format!("it got {count} elements of a known {dtype} product wrong");
            return Ok(Verdict::Wrong(fault));
        }
    }
    Ok(Verdict::Right)
}
