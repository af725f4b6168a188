//! A problem as calls of one model: gathering A and B for it, and finishing its results into C.

use std::sync::{Arc, Mutex, OnceLock};

use gemmux_microkernels::{Epilogue, InstructionSet, RawMatrix};
use half::f16;

use super::program::Shapes;
use super::runtime::{Input, Placement, Runtime, Sums, Units};
use crate::backend::pitched::Pitched;
use crate::backend::{Address, Kernel, Operands};
use crate::error::{Result, bail};
use crate::format::Float;
use crate::host::float::without_flags;
use crate::problem::{Batch, BatchAxis, Matrix, Offsets, Problem};
use crate::sync::lock;
use crate::tensor::{Layout, copy_strided, zeroed_vec};

/// The epilogue takes this many sums at a time, which stay in L1.
const RUN_LEN: usize = 1024;

/// A problem's batch as the axis that a model covers, and a loop over the others.
#[derive(Clone)]
pub(super) struct Calls {
    axis: BatchAxis,
    others: Batch,
    /// A and B as the model takes them, which is transposed if they are column-major.
    stored: [Matrix; 2],
    pub shapes: Shapes,
}

impl Calls {
    pub fn of(problem: &Problem) -> Self {
        let mut axes = problem.batch.axes().to_vec();
        // The model's result can't be longer than both its inputs.
        let varies = |&index: &usize| axes[index].a != 0 || axes[index].b != 0;
        let longest = (0..axes.len()).filter(varies).max_by_key(|&index| axes[index].len);
        let axis = longest.map_or(BatchAxis::SINGLE, |index| axes.remove(index));
        let matrices = [problem.a, problem.b];
        let transposed = matrices.map(|each| Pitched::of(each).is_some_and(|it| it.is_transposed));
        let stored =
            [0, 1].map(|i| if transposed[i] { matrices[i].transposed() } else { matrices[i] });
        let lens = [axis.a, axis.b].map(|stride| if stride == 0 { 1 } else { axis.len });
        let inputs = [0, 1].map(|i| [lens[i], stored[i].rows, stored[i].cols]);
        let shapes = Shapes { inputs, transposed, output: [axis.len, problem.m(), problem.n()] };
        Self { axis, others: Batch::new(axes), stored, shapes }
    }
}

/// A model, with where Core ML has put it.
pub(super) struct Loaded<R: Runtime> {
    /// Core ML allows one thread at a time on a model.
    pub model: Mutex<R::Model>,
    /// Only a plan's description asks for it, because that takes as long as loading.
    pub placement: OnceLock<Placement>,
}

pub(super) struct Product<R: Runtime> {
    pub runtime: Arc<R>,
    pub units: Units,
    pub problem: Problem,
    pub calls: Calls,
    /// A product whose k is 0 needs no model.
    pub loaded: Option<Arc<Loaded<R>>>,
}

fn host(address: Address<'_>) -> Result<*mut u8> {
    match address {
        Address::Host(pointer) => Ok(pointer),
        Address::Device { .. } => {
            bail!(DeviceMismatch, "coreml works on host memory: download first")
        }
    }
}

fn raw_matrix(origin: Address<'_>, matrix: Matrix, dtype: Float) -> Result<RawMatrix> {
    let [row_stride, col_stride] =
        [matrix.row_stride, matrix.col_stride].map(|stride| stride * dtype.size() as isize);
    Ok(RawMatrix { origin: host(origin)?, row_stride, col_stride, dtype: dtype.into() })
}

impl<R: Runtime> Product<R> {
    /// A or B without gaps: the caller's own memory if it has none, or else a copy in `workspace`.
    ///
    /// # Safety
    /// `origin` must be that of the operand in one of the calls, and be valid for `'a`.
    unsafe fn gather<'a>(
        &self,
        operand: usize,
        origin: *const u8,
        workspace: &'a mut Vec<f16>,
    ) -> Result<Input<'a>> {
        let Calls { axis, stored, shapes, .. } = &self.calls;
        let (shape, matrix) = (shapes.inputs[operand], stored[operand]);
        let strides = [[axis.a, axis.b][operand], matrix.row_stride, matrix.col_stride];
        let (from, to) = (Layout::strided(&shape, &strides)?, Layout::contiguous(&shape)?);
        let is_dense = (0..3).all(|axis| shape[axis] == 1 || strides[axis] == to.strides()[axis]);
        if is_dense {
            // SAFETY: the operand has no gaps, so these are all its own elements.
            let values = unsafe { std::slice::from_raw_parts(origin.cast(), to.len()) };
            return Ok(Input { values, shape });
        }
        if workspace.is_empty() {
            *workspace = zeroed_vec(to.len())?;
        }
        // SAFETY: `from` is the operand's layout, and `workspace` has room for `to`.
        unsafe {
            copy_strided(Float::F16.dtype(), (origin, &from), (workspace.as_mut_ptr().cast(), &to))
        };
        Ok(Input { values: workspace, shape })
    }

    /// Applies the epilogue to the sums of one call.
    ///
    /// # Safety
    /// As for [`Kernel::run`], with the operands of that call.
    unsafe fn finish(&self, operands: &Operands<'_>, sums: Sums<'_>) -> Result<()> {
        let (problem, axis) = (&self.problem, self.calls.axis);
        let kernels = InstructionSet::available(0)[0].kernels(Float::F32.into());
        let epilogue = kernels.of(problem.output.into()).epilogue;
        let (alpha, beta) = (operands.alpha, operands.beta);
        let activation = problem.epilogue.activation.map(Into::into);
        let mut run = [0.0_f32; RUN_LEN];
        for index in 0..axis.len {
            let steps = index as isize;
            let offsets = Offsets { a: 0, b: 0, c: steps * axis.c, bias: steps * axis.bias };
            let operands = operands.at(offsets, problem);
            let c = raw_matrix(operands.c, problem.c, problem.output)?;
            let bias =
                problem.epilogue.bias.map(|it| raw_matrix(operands.bias, it.matrix, it.dtype));
            let bias = bias.transpose()?;
            for row in 0..problem.m() {
                for col in (0..problem.n()).step_by(RUN_LEN) {
                    let len = RUN_LEN.min(problem.n() - col);
                    sums.widen([index, row, col], &mut run[..len]);
                    let sums =
                        RawMatrix::row_major(run.as_mut_ptr().cast(), len, kernels.accumulator);
                    let (c, bias) = (c.at(row, col), bias.map(|bias| bias.at(row, col)));
                    let args = Epilogue { size: (1, len), sums, c, bias, alpha, beta, activation };
                    // SAFETY: the run is within the problem, whose operands the caller vouches for.
                    without_flags(|| unsafe { epilogue(&args) });
                }
            }
        }
        Ok(())
    }
}

impl<R: Runtime> Kernel for Product<R> {
    fn name(&self) -> String {
        self.units.to_string()
    }

    fn remark(&self) -> Option<String> {
        let ask = || self.runtime.placement(&self.calls.shapes.specification(), self.units);
        Some(self.loaded.as_ref()?.placement.get_or_init(ask).to_string())
    }

    unsafe fn run(&self, operands: &Operands<'_>) -> Result<()> {
        let Calls { others, shapes, .. } = &self.calls;
        let (mut workspace_a, mut workspace_b) = (Vec::new(), Vec::new());
        for index in 0..others.len() {
            let operands = &operands.at(others.offsets(index), &self.problem);
            // SAFETY: the caller's contract, and these are the operands of one call.
            unsafe {
                let Some(loaded) = &self.loaded else {
                    self.finish(operands, Sums::ZEROS)?;
                    continue;
                };
                let inputs = [
                    self.gather(0, host(operands.a)?, &mut workspace_a)?,
                    self.gather(1, host(operands.b)?, &mut workspace_b)?,
                ];
                self.runtime.predict(&mut lock(&loaded.model), inputs, &|sums| {
                    sums.check(shapes.output)?;
                    self.finish(operands, sums)
                })?;
            }
        }
        Ok(())
    }
}
