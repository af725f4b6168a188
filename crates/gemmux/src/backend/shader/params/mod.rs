//! The kernels' argument block. Its structs mirror those of kernels/params.h, which explains them.

mod grouped;

use self::grouped::Grouping;
use super::weights::Weights;
use super::{Method, Plan};
use crate::backend::gpu::{CombineArguments, GridBatch};
use crate::format::{Combination, Conversion, Dequantisation, Float};
use crate::problem::{Activation, Alignment, BatchAxis, Bias, Matrix, Problem};

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Operand {
    pub origin: i64,
    row_stride: i64,
    col_stride: i64,
    inner_stride: i64,
    outer_stride: i64,
    is_col_major: i32,
    is_aligned: i32,
    has_acc_type: i32,
    is_read: i32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Params {
    /// A transposed, B, C and the bias.
    pub operands: [Operand; 4],
    sizes: [i64; 3],
    /// The tiles along n and m, the lengths of the two batch axes, and the parts of k.
    counts: [i64; 5],
    pub part_len: i64,
    part_stride: i64,
    pub first_group: i64,
    pub chunk_start: i64,
    pub chunk_len: i64,
    lanes: i32,
    activation: i32,
    weights: Weights,
    combining: CombineArguments,
    /// 1 if only the lower triangle is needed, or -1 for the upper. Then its blocks' rows and
    /// columns as powers of two, and padding.
    triangle: [i32; 4],
    grouping: Grouping,
}

/// Whether a matrix is best read down its columns.
pub(crate) fn is_col_major(matrix: Matrix) -> bool {
    let (down, along) = (matrix.row_stride, matrix.col_stride);
    matrix.cols == 1 || (matrix.rows > 1 && along != 1 && (down == 1 || down.abs() < along.abs()))
}

/// The sums in one part of split-K, whose rows are padded to whole vectors of four.
pub(super) fn sums_per_part(problem: &Problem) -> usize {
    (problem.batch.len() * problem.m()).saturating_mul(problem.n().next_multiple_of(4))
}

/// How an operand is stored, and which way the kernel's vectors go through it.
pub(super) struct Access {
    pub matrix: Matrix,
    dtype: Float,
    batch_stride: fn(&BatchAxis) -> isize,
    alignment: usize,
    is_col_major: bool,
    vector_len: usize,
}

impl Access {
    /// Describes A transposed, B and C.
    pub fn of_operands(problem: &Problem, method: Method) -> [Self; 3] {
        let Problem { a, b, c, input, output, alignment, .. } = *problem;
        let decodes_in_registers =
            matches!(method, Method::Gemv { .. }) && problem.quantised[1].is_some();
        let (a, goes_along_k) = (a.transposed(), method.tile()[0] == 1 || decodes_in_registers);
        let (layout, vector_len) = match method.cooperative() {
            Some(it) => (it.col_major, it.vector_len()),
            None => ([goes_along_k || is_col_major(a), is_col_major(b)], 4),
        };
        let access = |matrix, batch_stride, alignment, is_col_major| Self {
            matrix,
            dtype: input,
            batch_stride,
            alignment,
            is_col_major,
            vector_len,
        };
        [
            access(a, |axis| axis.a, alignment.a, layout[0]),
            access(b, |axis| axis.b, alignment.b, layout[1]),
            Self { dtype: output, vector_len: 4, ..access(c, |axis| axis.c, alignment.c, false) },
        ]
    }

    /// A problem doesn't know the alignment of its bias, so none is assumed.
    fn of_bias(Bias { dtype, matrix }: Bias) -> Self {
        Self {
            matrix,
            dtype,
            batch_stride: |axis| axis.bias,
            alignment: 1,
            is_col_major: false,
            vector_len: 4,
        }
    }

    /// Whether each vector is contiguous, and aligned for one access.
    pub fn is_aligned(&self, problem: &Problem) -> bool {
        let stored = if self.is_col_major { self.matrix.transposed() } else { self.matrix };
        let access_bytes = Alignment::MAX.min(self.vector_len * self.dtype.size());
        let batch_strides = problem.batch.axes().iter().map(self.batch_stride);
        let keeps_alignment =
            |stride: isize| stride.unsigned_abs().is_multiple_of(access_bytes / self.dtype.size());
        stored.col_stride == 1
            && self.alignment >= access_bytes
            && batch_strides.chain([stored.row_stride]).all(keeps_alignment)
    }
}

impl Operand {
    fn new(access: Access, is_read: bool, problem: &Problem, grid: &GridBatch) -> Self {
        let Access { matrix, dtype, batch_stride, is_col_major, .. } = access;
        Self {
            origin: 0,
            row_stride: matrix.row_stride as i64,
            col_stride: matrix.col_stride as i64,
            inner_stride: batch_stride(&grid.inner) as i64,
            outer_stride: batch_stride(&grid.outer) as i64,
            is_col_major: is_col_major.into(),
            is_aligned: access.is_aligned(problem).into(),
            has_acc_type: (dtype == dtype.accumulator()).into(),
            is_read: is_read.into(),
        }
    }

    /// A dense row-major array of sums, with these rows and matrices along the inner batch axis.
    fn dense([row_len, rows, matrices]: [usize; 3]) -> Self {
        let [row_stride, inner_stride, outer_stride] =
            [row_len, row_len * rows, row_len * rows * matrices].map(|stride| stride as i64);
        let is_aligned = row_len.is_multiple_of(4).into();
        let dense = Self { col_stride: 1, is_aligned, has_acc_type: 1, ..Self::default() };
        Self { row_stride, inner_stride, outer_stride, ..dense }
    }
}

impl Params {
    /// The whole product in one pass.
    fn unsplit(problem: &Problem, grid: &GridBatch, method: Method, lanes: usize) -> Self {
        let ([m, n], [tile_m, tile_n, _]) = ([problem.m(), problem.n()], method.tile());
        let ([a, b, c], epilogue) = (Access::of_operands(problem, method), problem.epilogue);
        let operand = |access, is_read| Operand::new(access, is_read, problem, grid);
        let bias = epilogue.bias.map(|bias| operand(Access::of_bias(bias), true));
        let (c, bias) = (operand(c, epilogue.reads_c), bias.unwrap_or_default());
        let counts = [n.div_ceil(tile_n), m.div_ceil(tile_m), grid.inner.len, grid.outer.len, 1];
        Self {
            operands: [operand(a, true), operand(b, true), c, bias],
            sizes: [m, n, problem.k()].map(|size| size as i64),
            counts: counts.map(|count| count as i64),
            part_len: problem.k() as i64,
            lanes: lanes as i32,
            activation: match epilogue.activation {
                None => 0,
                Some(Activation::Relu) => 1,
                Some(Activation::Gelu) => 2,
                Some(Activation::GeluTanh) => 3,
                Some(Activation::Silu) => 4,
            },
            ..Self::default()
        }
    }

    /// The pass that multiplies. Under split-K it writes plain sums in place of C.
    pub(super) fn multiply(plan: &Plan, grid: &GridBatch) -> Self {
        let problem = &*plan.problem;
        let mut params = Self::unsplit(problem, grid, plan.program.method, plan.lanes);
        if let Some(triangle) = problem.triangle {
            let [rows, cols] = triangle.block.map(|len| len.ilog2() as i32);
            params.triangle =
                [if triangle.side == crate::Triangle::Lower { 1 } else { -1 }, rows, cols, 0];
        }
        if let Some(weights) = problem.quantised[1] {
            params.operands[1] = Operand::default();
            params.weights = Weights::new(weights.layout, [0, 0]);
        }
        if let Some(split) = plan.split {
            let row_len = problem.n().next_multiple_of(4);
            params.operands[2] = Operand::dense([row_len, problem.m(), grid.inner.len]);
            (params.operands[3], params.activation) = (Operand::default(), 0);
            params.counts[4] = split.k.parts as i64;
            params.part_len = plan.part_len() as i64;
            params.part_stride = sums_per_part(problem) as i64;
        }
        params
    }

    /// The pass of [`Method::Reduce`] or [`Method::Epilogue`], which finds the sums in A.
    pub(super) fn reduce(
        problem: &Problem,
        grid: &GridBatch,
        method: Method,
        [parts, lanes]: [usize; 2],
    ) -> Self {
        let mut params = Self::unsplit(problem, grid, method, lanes);
        let row_len = problem.n().next_multiple_of(if method == Method::Reduce { 4 } else { 1 });
        params.operands[0] = Operand::dense([row_len, problem.m(), grid.inner.len]);
        params.sizes[2] = parts as i64;
        Self { part_stride: sums_per_part(problem) as i64, ..params }
    }

    /// A conversion's three axes are the columns, the rows and the inner batch axis.
    pub(super) fn convert(&Conversion { lens, strides, .. }: &Conversion) -> Self {
        let [col_stride, row_stride, inner_stride] = strides.map(|stride| stride as i64);
        let (unused, [n, m, matrices]) = (Operand::default(), lens);
        let source = Operand { col_stride, row_stride, inner_stride, ..unused };
        Self {
            operands: [source, unused, Operand::dense(lens), unused],
            sizes: [m, n, 0].map(|size| size as i64),
            counts: [n.div_ceil(4), m, matrices, 1, 1].map(|count| count as i64),
            lanes: 1,
            ..Self::default()
        }
    }

    /// A combination's strides count the parts of complex numbers, and B's are the twins' offsets.
    pub(super) fn combine(job: &Combination) -> Self {
        let (unused, [n, m, matrices]) = (Operand::default(), job.lens);
        let in_parts =
            |side: usize, stride: isize| (stride as i64) << u8::from(job.types[side].is_complex());
        let [source, target] = [0, 1].map(|side| {
            let [col_stride, row_stride, inner_stride] =
                job.strides[side].map(|it| in_parts(side, it));
            Operand { col_stride, row_stride, inner_stride, ..unused }
        });
        let [row_stride, col_stride] =
            [0, 1].map(|side| job.twins[side].map_or(0, |(offset, _)| in_parts(side, offset)));
        Self {
            operands: [source, Operand { row_stride, col_stride, ..unused }, target, unused],
            sizes: [m, n, 0].map(|size| size as i64),
            counts: [n.div_ceil(4), m.div_ceil(4), matrices, 1, 1].map(|count| count as i64),
            lanes: 1,
            combining: CombineArguments::new(job),
            ..Self::default()
        }
    }

    /// A decoding pass, whose target starts at a multiple of `alignment` bytes.
    pub(super) fn dequantise(job: &Dequantisation, alignment: usize) -> Self {
        let (m, n, unused) = (job.rows.len(), job.cols.len(), Operand::default());
        let mut target = Operand::dense([n, m, 1]);
        target.is_aligned &= i32::from(alignment == Alignment::MAX);
        let tiles_m = (job.rows.start % 4 + m).div_ceil(4);
        Self {
            operands: [unused, unused, target, unused],
            sizes: [m, n, 0].map(|size| size as i64),
            counts: [n.div_ceil(4), tiles_m, 1, 1, 1].map(|count| count as i64),
            lanes: 1,
            weights: Weights::new(job.source.layout, [job.rows.start, job.cols.start]),
            ..Self::default()
        }
    }

    /// The workgroups of `threads` that cover the pass.
    pub(super) fn groups(&self, threads: usize) -> usize {
        (self.counts.iter().product::<i64>() as usize).div_ceil(threads / self.lanes as usize)
    }
}
