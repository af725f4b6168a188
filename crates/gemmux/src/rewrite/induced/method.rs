//! The ways to see a complex product as one real product, and the choice among them.
//!
//! An array's real and imaginary parts lie side by side, so along its contiguous axis it is a real
//! array of twice the length. Every method multiplies each pair of parts once, and so keeps the
//! bound for each part of the result.

use crate::backend::Abilities;
use crate::problem::{Domain, K_AXIS, M_AXIS, N_AXIS, Problem, Rest, Role};

/// A B that is expanded as it is packed needs this many columns to fill the microkernel's tiles,
/// unless the product has so few multiply-adds that planning is most of its time.
const MIN_INTERLEAVED_COLS: usize = 4;
const MAX_TINY_TERMS: usize = 1 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// BLIS's 1m. A has its parts along k, and C along n. A copy of B has each row twice, the second
    /// time multiplied by i.
    Expanded,
    /// The same, with B expanded by the device as it packs.
    Interleaved,
    /// A has its parts along m, and B along n. The sums hold the four products of parts, which are
    /// then combined. It copies no large B for a few rows of A.
    Outer,
    /// A is real, and B and C have their parts along n.
    ByReal,
    /// Everything is real, and only a triangle of the sums reaches C.
    Real,
}

impl Method {
    /// Whether the real product is twice as long along this axis.
    pub fn doubles(self, axis: usize) -> bool {
        match self {
            Self::Expanded | Self::Interleaved => axis == K_AXIS || axis == N_AXIS,
            Self::Outer => axis == M_AXIS || axis == N_AXIS,
            Self::ByReal => axis == N_AXIS,
            Self::Real => false,
        }
    }
}

/// A method, and the arrays that it needs in the workspace.
#[derive(Clone, Copy, Debug)]
pub(super) struct Choice {
    pub method: Method,
    /// Whether it is for the problem's transpose.
    pub is_transposed: bool,
    /// Whether A and B are copied, and whether the sums wait in the workspace for a last pass.
    pub copies: [bool; 3],
}

/// Whether A, B and the bias are conjugated.
pub(super) fn conjugated(problem: &Problem) -> [bool; 3] {
    match problem.domain {
        Domain::Complex { conjugated, .. } => conjugated,
        _ => [false; 3],
    }
}

impl Choice {
    /// The choice whose passes move the fewest elements.
    pub fn new(problem: &Problem, abilities: Abilities) -> Self {
        let Domain::Complex { has_complex_scalars, conjugated, .. } = problem.domain else {
            return Self {
                method: Method::Real,
                is_transposed: false,
                copies: [false, false, true],
            };
        };
        let keeps_rest = problem.triangle.is_some_and(|it| it.rest == Rest::Kept);
        let needs_sums = has_complex_scalars || keeps_rest;
        let (mut best, mut least) = (None, u128::MAX);
        for is_transposed in [false, true] {
            let ([a, b, c], [a_format, b_format]) = match is_transposed {
                false => ([problem.a, problem.b, problem.c], [problem.a_format, problem.b_format]),
                true => (
                    [problem.b, problem.a, problem.c].map(|matrix| matrix.transposed()),
                    [problem.b_format, problem.a_format],
                ),
            };
            let [a_len, b_len, c_len] = [Role::A, Role::B, Role::C].map(|role| {
                let (matrix, is_b) = ([a, b, c][role as usize], (role == Role::B) != is_transposed);
                let axes = problem.batch.axes().iter();
                let own =
                    axes.filter(|axis| role == Role::C || [axis.a, axis.b][usize::from(is_b)] != 0);
                own.fold((matrix.rows * matrix.cols) as u128, |len, axis| len * axis.len as u128)
            });
            let [strides_a, strides_b, strides_c] = [a, b, c].map(|it| !it.has_contiguous_rows());
            let strides_b = strides_b && problem.k() > 0;
            let mut offer = |method, copies: [bool; 3], costs: [u128; 3], fixed: u128| {
                let passes = (0..3).filter(|&it| copies[it]).map(|it| costs[it] + PASS_COST);
                let cost = fixed + passes.sum::<u128>();
                if cost < least {
                    (best, least) = (Some(Self { method, is_transposed, copies }), cost);
                }
            };
            let [copy_a, copy_b, finish] = [a_len, b_len, c_len].map(|len| 4 * len);
            if !a_format.is_complex() {
                let conjugates = conjugated[usize::from(!is_transposed)] && problem.k() > 0;
                let copies =
                    [false, strides_b, needs_sums || strides_c || (conjugates && !strides_b)];
                offer(Method::ByReal, copies, [0, copy_b, finish], 0);
            } else if b_format.is_complex() {
                let is_one_type = a_format == b_format;
                let is_tiny = c.rows.saturating_mul(c.cols * a.cols.min(1 << 12)) <= MAX_TINY_TERMS;
                if abilities.expands_complex
                    && is_one_type
                    && (c.cols >= MIN_INTERLEAVED_COLS || is_tiny)
                {
                    let needs_sums =
                        has_complex_scalars || (keeps_rest && !abilities.keeps_triangles);
                    let packing = b_len + if strides_a { a_len / 2 } else { 0 };
                    offer(
                        Method::Interleaved,
                        [false, false, needs_sums || strides_c],
                        [0, 0, finish],
                        packing,
                    );
                }
                offer(
                    Method::Expanded,
                    [strides_a, true, needs_sums || strides_c],
                    [copy_a, 2 * copy_b, finish],
                    0,
                );
                let copies = [!a.transposed().has_contiguous_rows(), strides_b, true];
                offer(Method::Outer, copies, [copy_a, copy_b, 2 * finish], 0);
            }
        }
        best.expect("each operand is real or complex")
    }
}

/// Starting a pass costs as much as moving a few hundred elements.
const PASS_COST: u128 = 2000;
