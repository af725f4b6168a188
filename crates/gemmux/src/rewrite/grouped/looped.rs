//! A grouped or gated product as plain products of its pieces.
//!
//! The host must know the offsets. A piece's gathered rows, and the sums that await the gate or the
//! scatter, stay in a workspace of the piece's own size.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::pieces::{self, Limits, MIN_COST, Piece};
use crate::backend::{Address, Backend, DeviceKind, GroupedKernel, GroupedOperands, Operands};
use crate::error::Result;
use crate::format::{Combination, Conversion, DType, Factor, Float};
use crate::host::interrupt::Watch;
use crate::host::limits::{available_threads, with_num_threads};
use crate::problem::{
    Alignment, Epilogue, Grouped, GroupedAxis, GroupedProduct, Groups, Indices, Matrix, Problem,
    Routing,
};
use crate::rewrite::multiply;
use crate::rewrite::workspace::{PART_ALIGNMENT, with_workspace};
use crate::tensor::zeroed_vec;

pub(super) const NAME: &str = "loop";

/// The CPU keeps the sums of this many columns at once, so that its pieces can be tall.
const MAX_BUFFERED_COLS: usize = 1024;

/// The budget yields to this, because shorter pieces would read B over and over.
const MIN_ROWS: usize = 16;

/// Rows in the workspace are padded to multiples of this many elements, which aligns them.
const ROW_UNIT: usize = 8;

pub(super) struct Looped {
    device: Arc<dyn Backend>,
    product: GroupedProduct,
    limits: Limits,
    /// The type in which A's rows are gathered, if they are.
    gathered: Option<Float>,
    /// The type in which results wait in the workspace, if they do.
    buffered: Option<Float>,
}

/// Moves an address by whole elements.
fn moved(origin: Address<'_>, dtype: DType, elements: isize) -> Address<'_> {
    origin.moved_by(elements * dtype.size() as isize)
}

impl Looped {
    pub fn new(budget: usize, device: &Arc<dyn Backend>, product: &GroupedProduct) -> Self {
        let Grouped { problem, groups, .. } = &product.first;
        let gathers = groups.is_some_and(|it| it.gather.is_some()) && problem.k() > 0;
        let gathered = gathers.then(|| problem.a_format.as_float().unwrap_or(problem.input));
        let buffered = match product.up {
            Some(_) => Some(problem.input.accumulator()),
            None => groups.and_then(|it| it.scatter).map(|_| problem.output),
        };
        // Some columns of such a B have no address of their own.
        let is_whole = |Grouped { problem, .. }: &Grouped| {
            let is_in_tiles = problem.by_weights().is_some_and(|it| !it.weights.layout.is_permuted);
            problem.b_is_packed || (problem.is_quantised() && !is_in_tiles)
        };
        let is_cpu = device.memory().is_none() && device.info().kind == DeviceKind::Cpu;
        // The invariant order may depend on n.
        let cuts_cols = is_cpu && !problem.is_invariant && !product.halves().any(is_whole);
        let cores = if is_cpu { device.info().compute_units } else { 1 };
        let cols = if cuts_cols && buffered.is_some() { MAX_BUFFERED_COLS } else { usize::MAX };
        let limits = Limits { cores, max: [usize::MAX, cols], cuts_cols };
        let (device, product) = (Arc::clone(device), product.clone());
        let mut looped = Self { device, product, limits, gathered, buffered };
        let row_bytes: usize = looped.row_bytes(cols.min(looped.problem().n())).iter().sum();
        if let Some(rows) = budget.checked_div(row_bytes) {
            looped.limits.max[0] = rows.max(MIN_ROWS);
        }
        looped
    }

    fn problem(&self) -> &Problem {
        &self.product.first.problem
    }

    /// The bytes of a gathered row, and of a row of each half's sums.
    fn row_bytes(&self, cols: usize) -> [usize; 3] {
        let bytes = |len: usize, it: Option<Float>| {
            it.map_or(0, |float| len.next_multiple_of(ROW_UNIT) * float.size())
        };
        let up = self.buffered.filter(|_| self.product.up.is_some());
        [bytes(self.problem().k(), self.gathered), bytes(cols, self.buffered), bytes(cols, up)]
    }

    fn workspace_parts(&self, piece: &Piece) -> [usize; 3] {
        let bytes = |row: usize| (row * piece.rows.len()).next_multiple_of(PART_ALIGNMENT);
        self.row_bytes(piece.cols.len()).map(bytes)
    }

    /// A device with memory of its own is waited for. None that has grouped kernels comes here.
    ///
    /// # Safety
    /// As for [`GroupedKernel::run`].
    unsafe fn routing(&self, groups: &Groups, operands: &GroupedOperands<'_>) -> Result<Routing> {
        let (m, mut copies) = (self.problem().m(), Vec::new());
        let mut on_host = |indices: Option<Indices>, len: usize, origin| -> Result<_> {
            let Some(indices) = indices else { return Ok(None) };
            let (buffer, byte) = match origin {
                Address::Host(origin) => return Ok(Some(origin.cast_const())),
                Address::Device { buffer, byte } => (buffer, byte),
            };
            let reach = (len - 1) * indices.stride.unsigned_abs() * indices.element_bytes();
            let before = if indices.stride < 0 { reach } else { 0 };
            let mut copy: Vec<u8> = zeroed_vec(reach + indices.element_bytes())?;
            buffer.read(byte - before, &mut copy)?;
            let origin = copy.as_ptr().wrapping_add(before);
            copies.push(copy);
            Ok(Some(origin))
        };
        let origins = [
            on_host(Some(groups.offsets), groups.count, operands.offsets)?,
            on_host(groups.gather, m, operands.gather)?,
            on_host(groups.scatter, m, operands.scatter)?,
        ];
        // SAFETY: each origin is the caller's, or is within a copy of all that the caller's reaches.
        unsafe { Routing::read(groups, origins) }
    }

    fn whole_groups(&self, routing: &Routing) -> Vec<Piece> {
        let problem = self.problem();
        let (rows, cols, terms) = (0..problem.m(), 0..problem.n(), 0..problem.k());
        let whole = Piece { group: Some(0), rows, cols, terms };
        let Some(groups) = self.product.first.groups else { return vec![whole] };
        let piece = |(group, range)| match groups.axis {
            GroupedAxis::Rows => Piece { group: Some(group), rows: range, ..whole.clone() },
            GroupedAxis::Terms => Piece { group: Some(group), terms: range, ..whole.clone() },
        };
        let mut all = Vec::from_iter(routing.ranges().enumerate().map(piece));
        if groups.axis == GroupedAxis::Rows && groups.scatter.is_none() {
            let rows = routing.ends[groups.count - 1]..problem.m();
            all.push(Piece { group: None, rows, terms: 0..0, ..whole });
        }
        all.retain(|group| !group.rows.is_empty());
        all
    }

    /// Copies the piece's rows of A to `target`, and returns their layout there.
    unsafe fn gather(
        &self,
        (float, rows): (Float, &[usize]),
        [source, target]: [Address<'_>; 2],
    ) -> Result<Matrix> {
        let Problem { a, a_format, .. } = *self.problem();
        let (lens, strides) = ([a.cols, 1, 1], [a.col_stride, 0, 0]);
        let pitch = a.cols.next_multiple_of(ROW_UNIT) as isize;
        let copy = Combination::copy(a_format, float.dtype());
        let copy = Combination { lens, strides: [strides, [1, 0, 0]], ..copy };
        let conversion = Conversion { source: a_format, target: float, lens, strides };
        for (nth, &row) in rows.iter().enumerate() {
            let from = moved(source, a_format, row as isize * a.row_stride);
            let to = moved(target, float.dtype(), nth as isize * pitch);
            // SAFETY: the row was checked to be one of A's, and the workspace holds its copy.
            unsafe {
                match a_format == float.dtype() {
                    true => self.device.combine(&copy, from, to)?,
                    false => self.device.convert(&conversion, from, to)?,
                }
            }
        }
        Ok(Matrix::new((rows.len(), pitch), (a.cols, 1)))
    }

    /// # Safety
    /// As for [`GroupedKernel::run`]. The routing must be the operands', the piece one of its
    /// pieces, and the workspace this thread's alone and large enough for the piece.
    unsafe fn run_piece(
        &self,
        (piece, routing): (&Piece, &Routing),
        operands: &GroupedOperands<'_>,
        workspace: Address<'_>,
    ) -> Result<()> {
        let (whole, given) = (self.problem(), &operands.product);
        let Piece { rows, cols, terms, .. } = piece;
        let [row, col, term] = [rows, cols, terms].map(|range| range.start as isize);
        let (output, is_in_group) = (whole.output.dtype(), piece.group.is_some());
        let [gathered_bytes, sums_bytes, _] = self.workspace_parts(piece).map(|it| it as isize);
        let sums = workspace.moved_by(gathered_bytes);

        let (a_matrix, a_format, a) = match self.gathered.filter(|_| is_in_group) {
            Some(float) => {
                let rows = &routing.gather[rows.clone()];
                // SAFETY: the caller's contract.
                let matrix = unsafe { self.gather((float, rows), [given.a, workspace]) }?;
                (matrix, float.dtype(), workspace)
            }
            None => {
                let Matrix { row_stride, col_stride, .. } = whole.a;
                let a = moved(given.a, whole.a_format, row * row_stride + term * col_stride);
                let matrix = Matrix::new((rows.len(), row_stride), (terms.len(), col_stride));
                (matrix, whole.a_format, a)
            }
        };
        let Matrix { row_stride, col_stride, .. } = whole.c;
        let stack = self.product.first.groups.filter(|it| it.axis == GroupedAxis::Terms);
        let in_stack = stack.zip(piece.group).map_or(0, |(it, group)| it.stride * group as isize);
        let c_row = |row| moved(given.c, output, in_stack + row * row_stride + col * col_stride);
        let pitch = cols.len().next_multiple_of(ROW_UNIT) as isize;
        let buffered = self.buffered.filter(|_| is_in_group);

        let sources = [(given.b, given.bias, 0), (operands.up, operands.up_bias, sums_bytes)];
        let halves = self.product.halves().zip(sources).take(if is_in_group { 2 } else { 1 });
        for (half, (b, bias, skipped)) in halves {
            let (mut problem, [b, bias]) = part_of_b(half, piece, [b, bias]);
            let (strides, c) = match buffered {
                Some(_) => ([pitch, 1], sums.moved_by(skipped)),
                None => ([row_stride, col_stride], c_row(row)),
            };
            problem.c = Matrix::new((rows.len(), strides[0]), (cols.len(), strides[1]));
            (problem.a, problem.output) = (a_matrix, buffered.unwrap_or(whole.output));
            problem.a_format = if terms.is_empty() { whole.input.dtype() } else { a_format };
            problem.alignment = Alignment { a: a.alignment(), b: b.alignment(), c: c.alignment() };
            let alpha = if terms.is_empty() { 0.0 } else { given.alpha };
            let operands = Operands { bias, alpha, ..Operands::plain(a, b, c) };
            // SAFETY: the caller's contract, and the problem is a part of the arrays.
            unsafe { multiply(&self.device, &problem, &operands)? };
        }

        let Some(float) = buffered else { return Ok(()) };
        let up =
            self.product.up.as_ref().map(|_| (sums_bytes / float.size() as isize, Factor::One));
        let finish = |len: usize, from, to| {
            let (lens, strides) =
                ([cols.len(), len, 1], [[1, pitch, 0], [col_stride, row_stride, 0]]);
            let copy = Combination::copy(float.dtype(), output);
            let job = Combination { lens, strides, twins: [up, None], ..copy };
            // SAFETY: the rows are C's and this piece's alone, and the sums were just computed.
            unsafe { self.device.combine(&job, from, to) }
        };
        if routing.scatter.is_empty() {
            return finish(rows.len(), sums, c_row(row));
        }
        (0..).zip(&routing.scatter[rows.clone()]).try_for_each(|(nth, &target)| {
            finish(1, moved(sums, float.dtype(), nth * pitch), c_row(target as isize))
        })
    }
}

/// The half's problem with only the piece's part of B and the bias, and where those parts start.
fn part_of_b<'a>(
    Grouped { problem: whole, groups, .. }: &Grouped,
    piece: &Piece,
    [b, bias]: [Address<'a>; 2],
) -> (Problem, [Address<'a>; 2]) {
    let Piece { rows, cols, terms, .. } = piece;
    let (mut problem, [col, term]) = (whole.clone(), [cols, terms].map(|it| it.start as isize));
    let (stack, group) = (groups.filter(|it| it.axis == GroupedAxis::Rows), piece.group);
    let [in_b, in_bias] = stack
        .zip(group)
        .map_or([0; 2], |(it, group)| [it.stride, it.bias_stride].map(|it| it * group as isize));
    let Matrix { row_stride, col_stride, .. } = whole.b;
    let skipped = in_b + term * row_stride + col * col_stride;
    let b = match whole.quantised[1] {
        Some(weights) => b.moved_by(weights.bytes_before(skipped as usize) as isize),
        None => moved(b, whole.b_format, skipped),
    };
    problem.b = Matrix::new((terms.len(), row_stride), (cols.len(), col_stride));
    if terms.is_empty() {
        (problem.b_format, problem.quantised) = (whole.input.dtype(), [None; 2]);
        problem.b_is_packed = false;
    }
    if group.is_none() {
        problem.epilogue = Epilogue::default();
    }
    let Some(row) = &mut problem.epilogue.bias else { return (problem, [b, bias]) };
    let stride = row.matrix.col_stride;
    row.matrix = Matrix::new((rows.len(), 0), (cols.len(), stride));
    let bias = moved(bias, row.dtype.dtype(), in_bias + col * stride);
    (problem, [b, bias])
}

impl GroupedKernel for Looped {
    fn name(&self) -> String {
        NAME.into()
    }

    unsafe fn run(&self, operands: &GroupedOperands<'_>) -> Result<()> {
        // SAFETY: the caller's contract.
        let routing = self.product.first.groups.map(|it| unsafe { self.routing(&it, operands) });
        let routing = &routing.transpose()?.unwrap_or_default();
        let (groups, mut limits) = (self.whole_groups(routing), self.limits);
        if !limits.cuts_cols && groups.len() < 2 * limits.cores {
            // Too few pieces would leave cores idle, so each plain product shares out its own work.
            limits.cores = 1;
        }
        let pieces = pieces::cut(groups, limits);
        let cost = pieces.iter().map(Piece::cost).fold(0, usize::saturating_add);
        let threads = match (cost / MIN_COST).min(pieces.len()) {
            wanted @ 2.. if limits.cores > 1 => wanted.min(available_threads()),
            _ => 1,
        };
        let bytes = pieces.iter().map(|it| self.workspace_parts(it).iter().sum()).max();
        let bytes: usize = bytes.unwrap_or(0);
        let run = |workspace: Address<'_>, watch: Watch<'_>| {
            let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
            let take_pieces = |thread: usize| {
                let workspace = workspace.moved_by((thread * bytes) as isize);
                while let Some(piece) = pieces.get(next.fetch_add(1, Relaxed))
                    && failure.get().is_none()
                    && !watch.poll()
                {
                    // SAFETY: the caller's contract, and no two pieces share an element of C.
                    let outcome = unsafe { self.run_piece((piece, routing), operands, workspace) };
                    _ = outcome.map_err(|cause| failure.set(cause));
                }
            };
            match threads {
                1 => take_pieces(0),
                _ => self.device.on_threads(threads, watch, &|thread| {
                    watch.cover(|| with_num_threads(1, || take_pieces(thread)));
                }),
            }
            failure.into_inner().map_or_else(|| watch.outcome(), Err)
        };
        Watch::with_current(|watch| {
            with_workspace(&*self.device, threads * bytes, &|workspace| run(workspace, watch))
        })
    }
}
