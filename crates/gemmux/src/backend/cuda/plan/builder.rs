//! The launches around a main kernel: repacking before it, and the split-K reduction after it.

use super::{Array, Family, Launch, Panel, Parts, Place, Product, Program};
use crate::backend::cuda::emulation;
use crate::backend::cuda::gpu::Gpu;
use crate::backend::cuda::kernels::pipelined::Unit;
use crate::backend::cuda::kernels::wgmma::Method;
use crate::backend::cuda::kernels::{Major, Raster, Slot, Spec, direct, repack};
use crate::format::Float;
use crate::problem::{Alignment, Matrix};

/// Each array in the workspace starts at a multiple of this.
const ARRAY_ALIGNMENT: usize = 256;

/// The specialisations that depend on a product's sizes. Each is decided when it is first needed.
/// A known-answer test supplies them instead, so that its small product runs the same kernels.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SizeChoices {
    pub emulation: emulation::Choices,
    /// The threads that reduce the parts of one element.
    pub reduction_team: Option<u32>,
}

/// Collects the launches of one panel, and lays out its workspace.
pub(crate) struct Builder<'a> {
    pub gpu: &'a Gpu,
    pub family: Family,
    pub parts: Parts,
    pub choices: SizeChoices,
    program: Program,
}

impl<'a> Builder<'a> {
    /// Plans the product as one panel, with at most `max_parts` parts of k.
    pub fn program(
        gpu: &'a Gpu,
        product: &Product,
        family: Family,
        max_parts: usize,
        choices: SizeChoices,
    ) -> Option<Program> {
        let parts = Parts::new(product.k(), family.tile().1, max_parts);
        let mut builder = Self { gpu, family, parts, choices, program: Program::default() };
        match parts.count {
            1 => builder.main_kernel(product)?,
            _ => builder.split_k(product)?,
        }
        let Self { choices, program, .. } = builder;
        let (parts, launches) = (parts.count, program.launches.len());
        let panels = vec![Panel { product: *product, family, parts, choices, launches }];
        Some(Program { panels, ..program })
    }

    fn split_k(&mut self, product: &Product) -> Option<()> {
        // The main kernel combines complex parts, which leaves half of the rows to reduce.
        let m = product.mn()[0];
        let plain = Product { bias: None, reads_c: false, activation: None, ..*product };
        let c = product.c.with_rows(if product.outer.is_some() { m / 2 } else { m });
        let product = &Product { c, outer: None, ..*product };
        // The partial sums have C's layout, so that the reduction reads and writes along rows.
        let (major, accumulator) = (product.c.major(), product.input().accumulator());
        let sums =
            self.allocate(accumulator, product.mn(), major, product.batch, self.parts.count)?;
        self.main_kernel(&Product { c: sums.padded().with_rows(m), is_scaled: false, ..plain })?;
        match major {
            Major::ROW => self.reduce(product, sums),
            Major::COLUMN => self.reduce(&product.transposed(), sums.transposed()),
        }
    }

    fn main_kernel(&mut self, product: &Product) -> Option<()> {
        let launch = match self.family {
            family if family.is_emulated() => return emulation::add_launches(self, product),
            Family::Wgmma(method, shape) => {
                let repacked = self.repack_operands(product, |it, major| {
                    // `wgmma` takes TF32 only K-major, and gathers only whole vectors.
                    let major = if method == Method::Plain(Float::F32) { Major::K } else { major };
                    let is_gathered = it.place == Place::A && product.grouping().gathers;
                    (!it.suits_tma(major) || (is_gathered && !it.has_vectors(major)))
                        .then_some(major)
                })?;
                self.wgmma_launch(&repacked, method, shape)?
            }
            Family::Pipelined(unit, shape) => {
                let repacked = self.repack_operands(product, |it, major| match unit {
                    // `cp.async` can't copy single 16-bit elements, and a large tile has no registers for them.
                    Unit::Mma | Unit::TuringMma if matches!(it.dtype, Float::F16 | Float::Bf16) => {
                        let needs_vectors = unit == Unit::Mma || shape.tile[1] > 64;
                        (needs_vectors && !it.has_vectors(major)).then_some(major)
                    }
                    Unit::RepackedFma => (!it.has_vectors(Major::Mn)).then_some(Major::Mn),
                    _ => None,
                })?;
                let unit = if unit == Unit::RepackedFma { Unit::Fma } else { unit };
                self.pipelined_launch(&repacked, unit, shape)?
            }
            Family::Direct(mut shape) => {
                let [a, b] = product.operands;
                // Each load takes a register, however few bytes it brings, so a thread with scalar
                // loads takes fewer terms at once.
                if shape.interleaved > 1 && b.access(shape.cols, 1).width == 1 {
                    shape.thread_k = shape.thread_k.min(4);
                }
                let accesses =
                    [a.access(shape.rows, shape.thread_k), b.access(shape.cols, shape.thread_k)];
                let (operation, epilogue) =
                    (direct::Operation::Multiply(accesses), product.epilogue(shape.cols));
                let spec = direct::Spec { shape, input: product.input(), operation, epilogue };
                self.direct_launch(product, spec, self.parts)?
            }
            Family::Quantised(shape) => self.quantised_launch(product, shape)?,
        };
        self.push(launch)
    }

    /// Adds a launch, or fails if it needs more shared memory than the GPU has.
    pub fn push(&mut self, launch: Launch) -> Option<()> {
        let fits = launch.source().block().shared_bytes <= self.gpu.block_shared_bytes;
        fits.then(|| self.program.launches.push(launch))
    }

    /// Adds the jobs that prepare A and B, as one launch.
    pub fn push_together(&mut self, jobs: [Option<Launch>; 2]) -> Option<()> {
        match jobs {
            [Some(a), Some(b)] if a.blocks as usize + b.blocks as usize > Raster::MAX_ITEMS => None,
            [Some(a), Some(b)] => self.push(a.with_second_job(b)),
            [Some(job), None] | [None, Some(job)] => self.push(job),
            [None, None] => Some(()),
        }
    }

    /// Reserves workspace for `copies` of a batch of matrices with this major axis.
    pub fn allocate(
        &mut self,
        dtype: Float,
        [rows, cols]: [usize; 2],
        major: Major,
        batch: [usize; 2],
        copies: usize,
    ) -> Option<Array> {
        let (along, across) = major.orient(rows, cols);
        // Long rows start on cache lines, so that no row of a TMA box straddles two.
        let row_alignment = if along * dtype.size() > 512 { 128 } else { Alignment::MAX };
        let pitch = along.next_multiple_of(row_alignment / dtype.size());
        let mut strides = [across, batch[0], batch[1], copies, dtype.size()];
        let mut total = pitch;
        for stride in &mut strides {
            total = total.checked_mul(*stride).filter(|&total| total < 1 << 48)?;
            *stride = total;
        }
        let offset = self.program.workspace_bytes;
        self.program.workspace_bytes += total.next_multiple_of(ARRAY_ALIGNMENT);
        let (row_stride, col_stride) = major.orient(1, pitch as isize);
        Some(Array {
            place: Place::Workspace,
            offset: offset as isize,
            dtype,
            // An axis of length 1 keeps its stride, because kernels store whole vectors there.
            matrix: Matrix { rows, cols, row_stride, col_stride },
            batch_strides: [0, 1].map(|it| if batch[it] > 1 { strides[it] as isize } else { 0 }),
            part_stride: strides[2] as isize,
            alignment: Alignment::MAX,
            is_padded: false,
        })
    }

    /// The product with a copy in place of each operand for which `wanted` names a major axis. It
    /// is given the one that the operand should have.
    fn repack_operands(
        &mut self,
        product: &Product,
        wanted: impl Fn(&Array, Major) -> Option<Major>,
    ) -> Option<Product> {
        let (mut operands, mut jobs) = (product.operands, [None, None]);
        for (side, (operand, job)) in operands.iter_mut().zip(&mut jobs).enumerate() {
            if let Some(major) = wanted(operand, product.major_of(side)) {
                // `up` would need a copy too.
                if !product.may_copy(operand) || (side == 1 && product.is_gated) {
                    return None;
                }
                let (copy, launch) = self.repack(*operand, major, product.batch)?;
                (*operand, *job) = (copy, Some(launch));
            }
        }
        self.push_together(jobs).map(|()| Product { operands, ..*product })
    }

    /// An aligned copy of an operand with this major axis, and the launch that fills it.
    fn repack(
        &mut self,
        source: Array,
        major: Major,
        batch: [usize; 2],
    ) -> Option<(Array, Launch)> {
        let (batch, Matrix { rows, cols, .. }) = (source.own_batch(batch), source.matrix);
        let copy = self.allocate(source.dtype, [rows, cols], major, batch, 1)?.padded();
        let [from, to] = [source, copy].map(|array| Array { matrix: array.along(major), ..array });
        let spec = repack::Spec { element_bytes: source.dtype.size() as u32 };
        // To transpose, a warp's threads are arranged 8 by 4, so both sides access whole sectors.
        let band_rows = if source.major() == major { 1 } else { 8 };
        let Matrix { rows, cols, .. } = from.matrix;
        let (tiles, whole) = (spec.tiles(rows, cols), Parts { count: 1, len: 0 });
        let mut launch =
            Launch::new(Spec::Repack(spec), [rows, cols, 0], tiles, band_rows, whole, batch)?;
        launch.blocks = launch.blocks.div_ceil(repack::BLOCK.threads);
        Some((copy, launch.with(Slot::A, from).with(Slot::C, to)))
    }

    /// Adds the launch that sums split-K's parts and runs the epilogue.
    fn reduce(&mut self, product: &Product, sums: Array) -> Option<()> {
        const COLS: u32 = 4;
        let ([m, n], parts) = (product.mn(), self.parts.count);
        // A small C has too few tiles to fill the GPU, so a team of threads shares each one.
        let tiles = m * n.div_ceil(COLS as usize) * product.batch_len();
        let max_team = (self.gpu.multiprocessors * 1024 / tiles).min(parts / 2);
        let team = [32, 8].into_iter().find(|&team| team as usize <= max_team).unwrap_or(1);
        let team = *self.choices.reduction_team.get_or_insert(team);
        let interleaved = (256 / team).min(32);
        let shape = direct::Shape { rows: 1, cols: COLS, thread_k: 4, team, interleaved };
        let operation = direct::Operation::AddParts(sums.width(Major::ROW, COLS));
        let spec =
            direct::Spec { shape, input: sums.dtype, operation, epilogue: product.epilogue(COLS) };
        let mut launch = self.direct_launch(product, spec, Parts { count: 1, len: parts })?;
        launch.arrays[Slot::B as usize] = None;
        launch.sizes[2] = parts;
        self.push(launch.with(Slot::A, sums))
    }
}
