//! A product with groups whose operands the device's grouped kernels don't read, as conversions and
//! products that they do read. The offsets stay on the device.
//!
//! B is converted in panels of columns, each of which spans all groups. Rows can't be cut without
//! knowing the offsets, so A and the bias are converted whole.

use std::array;
use std::ops::Range;
use std::sync::Arc;

use num_complex::Complex64;

use crate::backend::{Address, Backend, Candidate, GroupedKernel, GroupedOperands};
use crate::error::{Result, error};
use crate::format::{Combination, Conversion, Dequantisation};
use crate::problem::{Alignment, Bias, Grouped, GroupedAxis, GroupedProduct, Groups, Matrix, Role};
use crate::rewrite::workspace::{part_ends, with_workspace};

/// Panels start at multiples of this many columns, which keeps the alignment of C.
const COLUMN_UNIT: usize = 8;

pub(super) struct Converted {
    product: GroupedProduct,
    groups: Groups,
    /// Whether A, B and the bias are converted.
    converts: [bool; 3],
    /// Whether k is the finest axis of B's panels.
    is_along_k: bool,
    panel_cols: usize,
}

/// A [`Converted`] product with the kernels for its first panel and its last.
pub(super) struct ConvertingKernel {
    plan: Converted,
    device: Arc<dyn Backend>,
    kernels: [Arc<dyn GroupedKernel>; 2],
}

/// Whether a matrix's columns are finer in memory than its rows.
fn is_col_major(matrix: Matrix) -> bool {
    matrix.cols == 1 || (1..matrix.col_stride.abs()).contains(&matrix.row_stride.abs())
}

/// The lengths or the strides of a matrix's two axes, the finer first.
fn finer_first<T>(is_col_major: bool, [down, along]: [T; 2]) -> [T; 2] {
    if is_col_major { [down, along] } else { [along, down] }
}

impl Converted {
    /// The plan that converts least, if the device has a kernel for any.
    pub fn plan(budget: usize, device: &dyn Backend, product: &GroupedProduct) -> Option<Self> {
        let (problem, groups) = (&product.first.problem, product.first.groups?);
        let bias_of = |it: &Grouped| (it.problem.epilogue.bias, it.groups.map(|it| it.bias_stride));
        let keeps_bias = problem.is_native(Role::Bias)
            && product.halves().all(|half| bias_of(half) == bias_of(&product.first));
        // Decoding leaves the quantised rows contiguous.
        let quantised = product.halves().map(|it| &it.problem).find(|it| it.is_quantised());
        let is_along_k = quantised.map_or(is_col_major(problem.b), |it| it.by_weights().is_some());
        [false, problem.k() > 0].into_iter().find_map(|converts_b| {
            let converts = [!problem.is_native(Role::A), converts_b, !keeps_bias];
            let (product, panel_cols) = (product.clone(), problem.n());
            let mut plan = Self { product, groups, converts, is_along_k, panel_cols };
            let column_bytes =
                plan.panel_bytes(COLUMN_UNIT) / COLUMN_UNIT * plan.product.halves().count();
            if let Some(cols) = budget.checked_div(column_bytes).filter(|&it| it < panel_cols) {
                let even = panel_cols.div_ceil(panel_cols.div_ceil(cols.max(1)));
                let most = (cols / COLUMN_UNIT).max(1) * COLUMN_UNIT;
                plan.panel_cols = even.next_multiple_of(16 * COLUMN_UNIT).min(most).min(panel_cols);
            }
            (!plan.candidates(device).is_empty()).then_some(plan)
        })
    }

    /// The matrices in B.
    fn stack(&self) -> usize {
        if self.groups.axis == GroupedAxis::Rows { self.groups.count } else { 1 }
    }

    /// The rows that A has in memory.
    fn a_rows(&self) -> usize {
        self.groups.gather.map_or(self.product.first.problem.m(), |it| it.limit)
    }

    /// The strides in a panel of its coarser axis and of its matrices. Plain copies have aligned
    /// rows, and the passes that decode can't leave gaps.
    fn panel_strides(&self, cols: usize) -> [usize; 2] {
        let [inner, outer] = finer_first(self.is_along_k, [self.product.first.problem.k(), cols]);
        let is_copy = self.product.halves().all(|it| it.problem.is_native(Role::B));
        let pitch = inner.next_multiple_of(if is_copy { COLUMN_UNIT } else { 1 });
        [pitch, pitch.saturating_mul(outer)]
    }

    fn panel_bytes(&self, cols: usize) -> usize {
        let size = usize::from(self.converts[1]) * self.product.first.problem.input.size();
        self.panel_strides(cols)[1].saturating_mul(self.stack() * size)
    }

    /// The offsets in the workspace of A, of each half's panel and of each half's bias. The last
    /// entry is the workspace's size.
    fn workspace_offsets(&self) -> [usize; 6] {
        let (problem, [a, _, bias]) = (&self.product.first.problem, self.converts.map(usize::from));
        let a = (a * problem.input.size() * self.a_rows()).saturating_mul(problem.k());
        let bias = bias * self.groups.count * problem.n() * problem.input.accumulator().size();
        let (panel, ups) = (self.panel_bytes(self.panel_cols), self.product.up.iter().len());
        part_ends([0, a, panel, ups * panel, bias, ups * bias])
    }

    /// The product of a panel with this many columns, as the kernel sees it.
    fn panel(&self, cols: usize) -> Option<Grouped> {
        let converted = |half: &Grouped| {
            let (mut problem, mut groups) = (half.problem.clone(), half.groups?);
            let (m, n, k, input) = (problem.m(), problem.n(), problem.k(), problem.input);
            if self.converts[0] {
                let (rows, is_down) = (self.a_rows(), is_col_major(problem.a));
                let [down, along] = if is_down { [1, rows] } else { [k, 1] }.map(|it| it as isize);
                problem.a = Matrix { rows: m, ..Matrix::new((rows, down), (k, along)) };
                (problem.a_format, problem.alignment.a) = (input.dtype(), Alignment::MAX);
            }
            if self.converts[1] {
                let [pitch, stride] = self.panel_strides(cols).map(|it| it as isize);
                let [down, along] = finer_first(self.is_along_k, [1, pitch]);
                problem.b = Matrix::new((k, down), (cols, along));
                (problem.b_format, problem.quantised) = (input.dtype(), [None; 2]);
                problem.alignment.b = Alignment::MAX;
                if self.stack() > 1 {
                    groups.stride = stride;
                }
            }
            if self.converts[2] {
                let matrix = Matrix::new((m, 0), (n, 1));
                problem.epilogue.bias = Some(Bias { dtype: input.accumulator(), matrix });
                groups.bias_stride = if groups.count > 1 { n as isize } else { 0 };
            }
            let bias = problem.epilogue.bias.as_mut().map(|bias| &mut bias.matrix);
            for matrix in [&mut problem.c].into_iter().chain(bias) {
                (matrix.cols, matrix.col_stride) =
                    (cols, matrix.col_stride * isize::from(cols > 1));
            }
            Some(Grouped { problem, groups: Some(groups), is_gated: false })
        };
        let up = self.product.up.as_ref().and_then(converted);
        GroupedProduct { first: converted(&self.product.first)?, up }.fused()
    }

    pub fn candidates(&self, device: &dyn Backend) -> Vec<Candidate> {
        self.panel(self.panel_cols).map_or_else(Vec::new, |it| device.grouped_candidates(&it))
    }

    pub fn prepare(
        self,
        device: &Arc<dyn Backend>,
        name: Option<&str>,
    ) -> Result<ConvertingKernel> {
        let prepare = |cols| {
            let panel = self.panel(cols).expect("all panels are stored alike");
            let is_offered =
                |name: &&str| device.grouped_candidates(&panel).iter().any(|it| it.name == *name);
            device.prepare_grouped(&panel, name.filter(is_offered))?.ok_or_else(|| {
                error!(Unsupported, "{} has no kernel for this product", device.info().name)
            })
        };
        let last_cols = (self.product.first.problem.n() - 1) % self.panel_cols + 1;
        let kernels = [prepare(self.panel_cols)?, prepare(last_cols)?];
        Ok(ConvertingKernel { plan: self, device: Arc::clone(device), kernels })
    }
}

impl ConvertingKernel {
    /// Converts these columns of each of a half's matrices.
    unsafe fn convert_panel(
        &self,
        (Grouped { problem, groups, .. }, cols): (&Grouped, Range<usize>),
        [source, target]: [Address<'_>; 2],
    ) -> Result<()> {
        let (plan, Matrix { rows: k, row_stride, col_stride, .. }) = (&self.plan, problem.b);
        let stride = groups.filter(|_| plan.stack() > 1).map_or(0, |it| it.stride);
        let Some(weights) = problem.quantised[1] else {
            let [inner, outer] = finer_first(plan.is_along_k, [k, cols.len()]);
            let [fine, coarse] = finer_first(plan.is_along_k, [row_stride, col_stride]);
            let (lens, strides) = ([inner, outer, plan.stack()], [fine, coarse, stride]);
            let job = Conversion { source: problem.b_format, target: problem.input, lens, strides };
            let source =
                source.moved_by(cols.start as isize * col_stride * job.source.size() as isize);
            let [pitch, apart] = plan.panel_strides(cols.len()).map(|it| it as isize);
            let copy = Combination::copy(job.source, job.source);
            let copy = Combination { lens, strides: [strides, [1, pitch, apart]], ..copy };
            // SAFETY: the columns are B's, and the workspace has room for the panel.
            return unsafe {
                match pitch == inner as isize {
                    true => self.device.convert(&job, source, target),
                    false => self.device.combine(&copy, source, target),
                }
            };
        };
        let [along, rows] = finer_first(plan.is_along_k, [0..k, cols]);
        // Matrices whose rows follow each other without a gap are decoded in one pass.
        let rows_apart = stride as usize / weights.row_stride();
        let together = if rows.len() == rows_apart { plan.stack() } else { 1 };
        (0..plan.stack()).step_by(together).try_for_each(|group| {
            let (first, len) = (group * rows_apart + rows.start, together * rows.len());
            let skipped = group * rows.len() * along.len() * problem.input.size();
            let (rows, cols) = (first..first + len, along.clone());
            let job = Dequantisation { source: weights, target: problem.input, rows, cols };
            // SAFETY: the rectangle is within the weights, and the workspace has room for it.
            unsafe { self.device.dequantise(&job, source, target.moved_by(skipped as isize)) }
        })
    }

    /// Writes a half's bias for each group in the accumulator's type, or zeros if it has none.
    unsafe fn convert_bias(
        &self,
        half: &Grouped,
        [source, target]: [Address<'_>; 2],
    ) -> Result<()> {
        let (n, float) = (half.problem.n(), half.problem.input.accumulator());
        let (lens, sums) = ([n, self.plan.groups.count, 1], float.dtype());
        // SAFETY: the bias has a row for each group, and the workspace has room for them.
        unsafe {
            let Some((bias, groups)) = half.problem.epilogue.bias.zip(half.groups) else {
                let (strides, alpha) = ([[1, n as isize, 0]; 2], Complex64::ZERO);
                let zeros = Combination { lens, strides, alpha, ..Combination::copy(sums, sums) };
                return self.device.combine(&zeros, target, target);
            };
            let strides = [bias.matrix.col_stride, groups.bias_stride, 0];
            let job = Conversion { source: bias.dtype.dtype(), target: float, lens, strides };
            self.device.convert(&job, source, target)
        }
    }

    /// # Safety
    /// As for [`GroupedKernel::run`], and `origin` must start a workspace of the plan's size.
    unsafe fn run_panels(&self, given: &GroupedOperands<'_>, origin: Address<'_>) -> Result<()> {
        let Converted { product, converts, panel_cols, .. } = &self.plan;
        let (problem, offsets) = (&product.first.problem, self.plan.workspace_offsets());
        let [a, copies @ ..]: [_; 5] = array::from_fn(|it| origin.moved_by(offsets[it] as isize));
        let mut operands = *given;
        if converts[0] {
            let (Matrix { cols, row_stride, col_stride, .. }, source) =
                (problem.a, problem.a_format);
            let [inner, outer] = finer_first(is_col_major(problem.a), [self.plan.a_rows(), cols]);
            let [fine, coarse] = finer_first(is_col_major(problem.a), [row_stride, col_stride]);
            let (lens, strides) = ([inner, outer, 1], [fine, coarse, 0]);
            let job = Conversion { source, target: problem.input, lens, strides };
            // SAFETY: the caller's contract, and the workspace has room for all of A.
            unsafe { self.device.convert(&job, given.product.a, a)? };
            operands.product.a = a;
        }
        let mut biases = [given.product.bias, given.up_bias];
        for (nth, half) in product.halves().enumerate().filter(|_| converts[2]) {
            // SAFETY: the caller's contract.
            unsafe { self.convert_bias(half, [biases[nth], copies[2 + nth]])? };
            biases[nth] = copies[2 + nth];
        }
        let bias_step = match problem.epilogue.bias {
            _ if converts[2] => problem.input.accumulator().size() as isize,
            bias => bias.map_or(0, |it| it.matrix.col_stride * it.dtype.size() as isize),
        };
        for start in (0..problem.n()).step_by(*panel_cols) {
            let cols = start..problem.n().min(start + panel_cols);
            let mut weights = [given.product.b, given.up];
            for (nth, half) in product.halves().enumerate().filter(|_| converts[1]) {
                // SAFETY: the caller's contract.
                unsafe { self.convert_panel((half, cols.clone()), [weights[nth], copies[nth]])? };
                weights[nth] = copies[nth];
            }
            [operands.product.b, operands.up] = weights;
            [operands.product.bias, operands.up_bias] =
                biases.map(|bias| bias.moved_by(start as isize * bias_step));
            let c_step = problem.c.col_stride * problem.output.size() as isize;
            operands.product.c = given.product.c.moved_by(start as isize * c_step);
            // SAFETY: the caller's contract, and each converted operand is in place and compact.
            unsafe { self.kernels[usize::from(cols.end == problem.n())].run(&operands)? };
        }
        Ok(())
    }
}

impl GroupedKernel for ConvertingKernel {
    fn name(&self) -> String {
        self.kernels[0].name()
    }

    unsafe fn run(&self, operands: &GroupedOperands<'_>) -> Result<()> {
        let bytes = self.plan.workspace_offsets()[5];
        // SAFETY: the caller's contract, and the workspace has that size.
        with_workspace(&*self.device, bytes, &|origin| unsafe { self.run_panels(operands, origin) })
    }
}
