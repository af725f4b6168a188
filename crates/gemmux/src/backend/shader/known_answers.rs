//! The known-answer tests of the programs. Layouts and the epilogue are run-time values, so one
//! program must get several products right, which take its aligned and its masked paths.

use std::sync::Arc;

use gemmux_quantised::SUPER_GROUP;

use super::grouped::{FaultFlag, GroupedProduct};
use super::launch::Product;
use super::plan::Split;
use super::program::BLOCK_TERMS;
use super::{Driver, LaunchLimit, Method, Pass, Plan, Shaders, unary};
use crate::backend::Address;
use crate::backend::gpu::SplitK;
use crate::backend::known_answer::{self, Verdict};
use crate::error::Result;
use crate::format::{Conversion, Dequantisation};
use crate::problem::{
    Activation, Alignment, BatchAxis, Bias, Epilogue, Grouped, GroupedAxis, Groups, Indices,
    Matrix, Problem,
};

/// Each gives the transposition of A and B, whether rows are aligned, and the activation.
const VARIANTS: [([bool; 2], bool, Option<Activation>); 3] = [
    ([false, false], true, None),
    ([true, true], true, Some(Activation::Silu)),
    ([false, true], false, Some(Activation::Gelu)),
];

/// The real plan's programs on one variant, with a whole tile and a partial one along each axis.
fn small_plan(real: &Plan, variant: usize) -> (Plan, LaunchLimit) {
    let program = real.program;
    let ([rows, cols, _], step) = (program.method.tile(), program.step());
    let is_last = variant == VARIANTS.len() - 1;
    let mut plan = Plan { is_transposed: false, ..real.clone() };
    if let Method::Gemv { .. } = program.method {
        plan.lanes = program.threads.min(if variant == 1 { 32 } else { 2 });
    }
    // In one round, each lane takes one step along k.
    let round = step * plan.k_lanes();
    let (mut sizes, mut part_len) = ([rows + 3, cols.max(32) + 5], 3 * round);
    if program.decoding.is_some() {
        // The weights must have several groups and super-groups.
        part_len = part_len.max(SUPER_GROUP + 2 * round);
    }
    let mut limit = LaunchLimit::NONE;
    if program.sums_in_blocks && is_last {
        // A launch ends after a block, and the next carries on. A tile also has to carry on within a
        // launch, because it may reuse its stage or enter a loop again at the end of a block.
        let blocks = if matches!(program.method, Method::Tile(_)) { 2 } else { 1 };
        let chunk_len = blocks * BLOCK_TERMS * plan.k_lanes();
        (sizes, part_len) = ([3, 5], chunk_len + 3 * round);
        limit = LaunchLimit::in_chunks(program, 2, chunk_len);
    }
    plan.split = real.split.map(|Split { reduce, .. }| Split {
        k: SplitK { parts: 2, steps_per_part: part_len / step },
        reduce,
        reduce_lanes: reduce.threads.min(1 << variant),
    });
    let ([m, n], k) = (sizes, part_len + if plan.split.is_some() { round + 1 } else { 1 } - 2);

    let template = template(real, variant);
    let len = if is_last && template.quantised[0].is_none() { 2 } else { 1 };
    let axis = BatchAxis { len, a: 1, b: template.quantised[1].is_none().into(), c: 1, bias: 1 };
    let (problem, _) = known_answer::shrink(&template, [axis, BatchAxis::SINGLE], [m, n, k]);
    (Plan { problem: Arc::new(problem), ..plan }, limit)
}

/// A variant's problem. Only its strides' order and alignment count, as it is laid out anew.
fn template(real: &Plan, variant: usize) -> Problem {
    let (layout, is_aligned, activation) = VARIANTS[variant];
    // A program for one layout meets no other.
    let own_layout =
        real.program.method.cooperative().map(|it| [!it.col_major[0], it.col_major[1]]);
    let [a_is_transposed, b_is_transposed] = own_layout.unwrap_or(layout);
    let (input, pitch) = (real.program.input, if is_aligned { 8 } else { 9 });
    let matrix = |is_transposed| {
        let matrix = Matrix::new((2, pitch), (2, 1));
        if is_transposed { matrix.transposed() } else { matrix }
    };
    let output = if variant == 1 { input.accumulator() } else { input };
    let bias = activation.map(|_| Bias { dtype: output, matrix: Matrix::new((2, 0), (2, 1)) });
    let each = if is_aligned { Alignment::MAX } else { input.size() };
    let quantised = real.problem.quantised;
    let [of_a, of_b] = quantised.map(|it| it.map_or(each, |_| Alignment::MAX));
    Problem {
        a: matrix(a_is_transposed),
        b: matrix(b_is_transposed),
        c: matrix(false),
        output,
        epilogue: Epilogue { reads_c: variant == VARIANTS.len() - 1, bias, activation },
        alignment: Alignment { a: of_a, b: of_b, c: each },
        quantised,
        ..Problem::plain(input, [2; 3])
    }
}

/// The first variant has plain groups, the second has grouped terms unless B is quantised, and the
/// last has everything else.
pub(super) fn test_grouped<D: Driver>(
    shaders: &Shaders<D>,
    driver: &Arc<D>,
    real: &Plan,
) -> Result<Verdict> {
    let (program, flag) = (real.program, FaultFlag::new(driver)?);
    let is_gemv = matches!(program.method, Method::Gemv { .. });
    let plan =
        Plan { lanes: if is_gemv { program.threads.min(4) } else { real.lanes }, ..real.clone() };
    let ([rows, cols, _], is_plain) = (program.method.tile(), program.decoding.is_none());
    let k = 3 * program.step() * plan.k_lanes() + if is_plain { 0 } else { SUPER_GROUP } - 1;
    for variant in 0..VARIANTS.len() {
        let (mut problem, is_last) = (template(real, variant), variant == VARIANTS.len() - 1);
        // Only grouped terms have a program whose panels of A run across k.
        let has_only_terms = program.method.cooperative().is_some_and(|it| !it.col_major[0]);
        let cuts_terms = has_only_terms || (variant == 1 && is_plain);
        let axis = if cuts_terms { GroupedAxis::Terms } else { GroupedAxis::Rows };
        let is_last = is_last && !cuts_terms;
        problem.epilogue = Epilogue {
            reads_c: false,
            ..if is_last { problem.epilogue } else { Epilogue::default() }
        };
        let offsets = Indices { is_wide: is_last, stride: 1, limit: 2 };
        let (indices, bias_stride) = (is_last.then_some(offsets), 8 * isize::from(is_last));
        let groups = Groups {
            count: 4,
            axis,
            stride: 8,
            bias_stride,
            offsets,
            gather: indices,
            scatter: indices,
        };
        let template = Grouped { problem, groups: Some(groups), is_gated: is_last };
        let m = if axis == GroupedAxis::Rows { 2 * rows + 11 } else { rows + 3 };
        let small = known_answer::shrink_grouped(&template, [m, cols.max(32) + 5, k]);
        let kernel = GroupedProduct::new((shaders, driver), (&small, &plan), Arc::clone(&flag))?;
        let allocate = |bytes| Ok(Box::new(driver.allocate(bytes)?) as _);
        let verdict = known_answer::run_grouped(&small, &kernel, &allocate)?;
        if verdict != Verdict::Right {
            return Ok(verdict);
        }
    }
    Ok(Verdict::Right)
}

pub(super) fn test_product<D: Driver>(
    shaders: &Shaders<D>,
    driver: &Arc<D>,
    real: &Plan,
) -> Result<Verdict> {
    for variant in 0..VARIANTS.len() {
        let (plan, limit) = small_plan(real, variant);
        let kernel = Product::new(shaders, driver, &plan, limit)?;
        let allocate = |bytes| Ok(Box::new(driver.allocate(bytes)?) as _);
        let verdict = known_answer::run(&plan.problem, &kernel, &allocate)?;
        if verdict != Verdict::Right {
            return Ok(verdict);
        }
    }
    Ok(Verdict::Right)
}

pub(super) fn test_conversion<D: Driver>(
    shaders: &Shaders<D>,
    driver: &Arc<D>,
    real: &Conversion,
) -> Result<Verdict> {
    let allocate = |bytes| Ok(Box::new(driver.allocate(bytes)?) as _);
    known_answer::run_conversion(real, 7, &allocate, &|conversion, source, target| {
        let pass = Pass::convert(shaders, driver, conversion)?;
        // SAFETY: the buffers are the test's own, and hold every element of the conversion.
        unsafe { pass.launch(driver, &unary(source, target), Address::NULL) }
    })
}

pub(super) fn test_dequantisation<D: Driver>(
    shaders: &Shaders<D>,
    driver: &Arc<D>,
    real: &Dequantisation,
) -> Result<Verdict> {
    let allocate = |bytes| Ok(Box::new(driver.allocate(bytes)?) as _);
    known_answer::run_dequantisation(real, &allocate, &|job, source, target| {
        let pass = Pass::dequantise(shaders, driver, job, target.alignment())?;
        // SAFETY: the buffers are the test's own, and hold the weights and the whole rectangle.
        unsafe { pass.launch(driver, &unary(source, target), Address::NULL) }
    })
}
