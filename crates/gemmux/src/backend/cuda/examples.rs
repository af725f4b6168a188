//! Problems and described GPUs for the tests that need no GPU.

use gemmux_quantised::{Encoding, TILE_ROWS, WeightFormat};

use super::gpu::Gpu;
use super::kernels::Grouping;
use super::plan::Program;
use super::select::CudaCatalogue;
use crate::backend::fixture::OperandSpec;
use crate::backend::ranking::{Ranked, Ranking, rank};
use crate::format::{DType, Float};
use crate::problem::{
    Alignment, Batch, BatchAxis, Epilogue, Grouped, GroupedAxis, Groups, Indices, Matrix,
    Precision, Problem,
};

pub(super) const LAYOUTS: [&str; 4] = ["nn", "nt", "tn", "tt"];

/// Contiguous row-major matrices. In `layout`, a `t` stores that operand transposed.
pub(super) fn problem(input: Float, [batch, m, n, k]: [usize; 4], layout: &str) -> Problem {
    let matrix = |rows, cols, letter| match letter {
        b't' => Matrix::new((rows, 1), (cols, rows as isize)),
        _ => Matrix::new((rows, cols as isize), (cols, 1)),
    };
    let [a, b, c] = [m * k, k * n, m * n].map(|elements| elements as isize);
    Problem {
        a: matrix(m, k, layout.as_bytes()[0]),
        b: matrix(k, n, layout.as_bytes()[1]),
        c: matrix(m, n, b'n'),
        batch: Batch::new([BatchAxis { len: batch, a, b, c, bias: 0 }]),
        a_format: input.dtype(),
        b_format: input.dtype(),
        input,
        output: input,
        epilogue: Epilogue::default(),
        precision: Precision::Accurate,
        alignment: Alignment::FULL,
        is_invariant: false,
        b_is_packed: false,
        quantised: [None; 2],
        domain: crate::problem::Domain::Real,
        triangle: None,
    }
}

/// The problem with one matrix of quantised weights in the place of B.
pub(super) fn by_weights(problem: &Problem, example: (WeightFormat, Encoding, bool)) -> Problem {
    let (n, k) = (problem.n(), problem.k());
    let weights = OperandSpec::quantised(example, &[n, k]).quantisation.unwrap();
    Problem {
        b: Matrix::new((k, 1), (n, weights.row_stride() as isize)),
        batch: Batch::new(problem.batch.axes().iter().map(|&axis| BatchAxis { b: 0, ..axis })),
        alignment: Alignment { b: Alignment::MAX, ..problem.alignment },
        quantised: [problem.quantised[0], Some(weights)],
        ..problem.clone()
    }
}

/// Products of two 8-bit operands, in each way that the tensor cores take them.
pub(super) fn codes_by_codes() -> impl Iterator<Item = Problem> {
    use WeightFormat::{Fp8, Int8};
    let ways = [(Some(Int8), Int8), (Some(Fp8), Fp8), (None, Fp8)];
    let modes =
        [(Precision::Accurate, 2000, 0), (Precision::Fast, 2000, 128), (Precision::Fast, 40, 0)];
    ways.into_iter().flat_map(move |(a, b)| {
        modes.map(|(precision, m, group)| {
            let example = |format| (format, Encoding { group, ..Encoding::usual(format) }, false);
            let plain = problem(Float::F32, [1, m, 4096, 1024], "nt");
            let by_b = Problem { precision, ..by_weights(&plain, example(b)) };
            match a {
                Some(a) => by_weights(&by_b.transposed(), example(a)).transposed(),
                None => Problem { a_format: DType::F8E4M3, ..by_b },
            }
        })
    })
}

/// The problem with `count` groups, and with what else `grouping` says.
pub(super) fn grouped(problem: &Problem, count: usize, grouping: Grouping) -> Grouped {
    let (m, n, k) = (problem.m(), problem.n(), problem.k());
    let indices = |limit| Indices { is_wide: false, stride: 1, limit };
    let groups = grouping.axis.map(|axis| {
        let (len, stride) = match (axis, problem.quantised[1]) {
            (GroupedAxis::Terms, _) => (k, m * n),
            (_, None) => (m, k * n),
            (_, Some(weights)) => (m, n.next_multiple_of(TILE_ROWS) * weights.row_stride()),
        };
        Groups {
            count,
            axis,
            stride: stride as isize,
            bias_stride: n as isize,
            offsets: indices(len),
            gather: grouping.gathers.then(|| indices(m)),
            scatter: grouping.scatters.then(|| indices(m)),
        }
    });
    Grouped { problem: problem.clone(), groups, is_gated: grouping.is_gated }
}

/// Grouped rows alone, with a gather and a gate, and with a scatter; a dense gate; and grouped terms.
pub(super) const GROUPINGS: [Grouping; 5] = {
    let rows = Grouping {
        axis: Some(GroupedAxis::Rows),
        gathers: false,
        scatters: false,
        is_gated: false,
    };
    [
        rows,
        Grouping { gathers: true, is_gated: true, ..rows },
        Grouping { scatters: true, ..rows },
        Grouping { axis: None, is_gated: true, ..rows },
        Grouping { axis: Some(GroupedAxis::Terms), ..rows },
    ]
};

/// A ranked kernel.
pub(super) struct Choice {
    pub name: String,
    pub program: Program,
    pub seconds: f64,
}

pub(super) fn choices_on(gpu: &Gpu, problem: &Problem) -> Vec<Choice> {
    choices_within(gpu.max_workspace_bytes(), gpu, problem)
}

pub(super) fn choices_within(workspace_bytes: usize, gpu: &Gpu, problem: &Problem) -> Vec<Choice> {
    choices_in(&CudaCatalogue::new(*gpu).within(workspace_bytes), problem)
}

pub(super) fn grouped_choices(gpu: &Gpu, grouped: &Grouped) -> Vec<Choice> {
    choices_in(&CudaCatalogue::new(*gpu).for_grouped(grouped), &grouped.problem)
}

fn choices_in(kernels: &CudaCatalogue, problem: &Problem) -> Vec<Choice> {
    let choice = |it: Ranked<CudaCatalogue>| Choice {
        name: it.kernel.to_string(),
        program: it.config,
        seconds: it.seconds,
    };
    rank(kernels, problem).into_iter().map(choice).collect()
}

/// The names of the GPU's kernels, sorted.
pub(super) fn names(gpu: &Gpu) -> Vec<String> {
    let mut names = CudaCatalogue::new(*gpu).kernel_names();
    names.sort_unstable();
    names
}

impl Gpu {
    pub const H100: Self = Self::of(90, 132, 228, 50, 80, 1.98e9, 3.35e12);
    pub const A100: Self = Self::of(80, 108, 164, 40, 40, 1.41e9, 1.55e12);
    pub const RTX_4090: Self = Self::of(89, 128, 100, 72, 24, 2.52e9, 1.01e12);
    pub const T4: Self = Self::of(75, 40, 64, 4, 16, 1.59e9, 0.32e12);
    pub const THOR: Self = Self::of(110, 20, 228, 32, 128, 1.575e9, 0.273e12);
    pub const P100: Self =
        Self { block_shared_bytes: 48 << 10, ..Self::of(60, 56, 64, 4, 16, 1.33e9, 0.73e12) };

    const fn of(
        capability: u32,
        multiprocessors: usize,
        shared_kib: u32,
        l2_mib: usize,
        memory_gib: usize,
        cycles_per_second: f64,
        bytes_per_second: f64,
    ) -> Self {
        let reserved_kib = if capability >= 80 { 1 } else { 0 };
        Self {
            capability,
            multiprocessors,
            block_shared_bytes: (shared_kib - reserved_kib) << 10,
            l2_bytes: l2_mib << 20,
            memory_bytes: memory_gib << 30,
            cycles_per_second,
            bytes_per_second,
            has_tensor_cores: capability >= 70,
        }
    }
}
