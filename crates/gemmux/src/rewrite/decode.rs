//! A product with operands that the device's kernels don't read, as conversions and plain products.
//!
//! Each such operand is converted one panel at a time into a bounded workspace, so no whole copy of
//! a large operand is ever made. A conversion is exact, so the result keeps the usual bound. Only
//! quantised weights may be rounded, to the type of 16-bit activations.

use std::sync::Arc;
use std::{array, iter};

use super::panels::MIN_SIDE;
use super::workspace::{part_ends, with_workspace_or_retry, workspace_budget};
use super::{Copies, Passes, Tiles};
use crate::backend::{Address, Backend, Candidate, Kernel, Operands};
use crate::error::{Result, bail};
use crate::format::{Conversion, Dequantisation, Float, Quantisation};
use crate::host::float::in_default_mode;
use crate::problem::{K_AXIS, M_AXIS, N_AXIS, Problem, Role};
use crate::tensor::{AXES, Region, Sizes, compact_strides, finest_first};

/// How a product is cut and converted for one device.
pub(super) struct ConversionPlan {
    /// The caller's problem.
    stored: Problem,
    /// The caller's problem, with the types that the kernels will see.
    decoded: Problem,
    copies: Copies,
    tiles: Tiles,
}

impl ConversionPlan {
    pub fn new(device: &dyn Backend, problem: &Problem) -> Result<Self> {
        Self::within(workspace_budget(device), device, problem)
    }

    pub fn within(budget: usize, device: &dyn Backend, problem: &Problem) -> Result<Self> {
        let mut decoded = problem.clone();
        let copied = Role::ALL.map(|role| !problem.is_native(role) && !device.reads(problem, role));
        let [a, b, _, bias] = copied;
        if b && problem.b_is_packed {
            let Problem { b_format, input, .. } = problem;
            bail!(
                Unsupported,
                "a packed {b_format} B can't be read as {input}: pack it as {input}"
            );
        }
        if a {
            (decoded.a_format, decoded.quantised[0]) = (problem.input.dtype(), None);
        }
        if b {
            (decoded.b_format, decoded.quantised[1]) = (problem.input.dtype(), None);
        }
        if let Some(decoded) = decoded.epilogue.bias.as_mut().filter(|_| bias) {
            decoded.dtype = problem.input.accumulator();
        }
        let copies = Copies::new(&decoded, copied).with_b_cut_to(budget / 8 * 5);
        Ok(Self::of(problem.clone(), decoded, copies, budget))
    }

    fn of(stored: Problem, decoded: Problem, copies: Copies, budget: usize) -> Self {
        let tiles = Tiles { whole: copies.space.region(), lens: largest_tile(&copies, budget) };
        Self { stored, decoded, copies, tiles }
    }

    /// The offsets in the workspace of the panels of A, B, C and the bias, and of the sums. The
    /// last entry is the workspace's size.
    fn workspace_offsets(&self) -> [usize; 6] {
        let [a, b, c, bias] = self.copies.panel_bytes(self.tiles.lens);
        part_ends([0, a, b, c, bias, self.copies.sums_bytes(self.tiles.lens)])
    }

    pub fn candidates(&self, device: &dyn Backend) -> Vec<Candidate> {
        let panel_bytes: usize = self.copies.panel_bytes(self.tiles.lens).iter().sum();
        let converting = pass_seconds(device, &self.decoded, panel_bytes);

        let tile = Passes::first_problem(&self.decoded, self.copies, self.tiles);
        let mut candidates = device.candidates(&tile);
        for candidate in &mut candidates {
            candidate.seconds = (converting + candidate.seconds) * self.tiles.len() as f64;
            candidate.workspace_bytes += self.workspace_offsets()[5];
            if tile.k() < self.decoded.k() {
                candidate.sum_order.part_len.get_or_insert(tile.k());
            }
        }
        candidates
    }

    pub fn prepare(
        self,
        device: &Arc<dyn Backend>,
        kernel: Option<&str>,
    ) -> Result<ConvertingKernel> {
        let passes = Passes::new(&self.decoded, self.copies, self.tiles, |pass, multiplies| {
            device.prepare(pass, kernel.filter(|_| multiplies))
        })?;
        let (device, named_kernel) = (Arc::clone(device), kernel.map(String::from));
        Ok(ConvertingKernel { plan: self, device, passes, named_kernel })
    }

    /// The tiles in the order in which they run. k is innermost, and m and n are nested so that the
    /// larger panel is converted as seldom as possible.
    fn tiles_in_order(&self) -> impl Iterator<Item = Region> {
        let [a, b, ..] = self.copies.panel_bytes(self.tiles.lens);
        let reordered = move |mut sizes: Sizes| {
            if b > a {
                sizes.swap(N_AXIS, M_AXIS);
            }
            sizes
        };
        let indices = Region::whole(reordered(self.tiles.counts())).pieces([1; AXES]);
        indices.map(move |index| self.tiles.get(&reordered(index.starts)))
    }
}

/// The time of a pass that writes this many bytes for `problem`. It is priced as a product that only
/// scales a C of that size, because the two move about as many bytes.
pub(super) fn pass_seconds(device: &dyn Backend, problem: &Problem, bytes: usize) -> f64 {
    let side = (bytes / size_of::<f32>()).isqrt().max(1);
    let mut scaling = Problem::plain(problem.input, [side, side, 0]);
    (scaling.output, scaling.epilogue.reads_c) = (scaling.input.accumulator(), true);
    scaling.precision = problem.precision;
    device.candidates(&scaling).first().map_or(0.0, |pass| pass.seconds)
}

/// The largest tile whose panels and sums fit the budget.
fn largest_tile(copies: &Copies, budget: usize) -> Sizes {
    let fits = |tile: &Sizes| {
        copies.panel_bytes(*tile).iter().sum::<usize>() + copies.sums_bytes(*tile) <= budget
    };
    let shrinks = |axis: usize, tile: Sizes| {
        let varies = |role| copies.space.varies(role, axis);
        let has_sums = copies.sums_bytes(tile) > 0;
        let is_in_workspace = |role| copies.is_copied(role) || (role == Role::C && has_sums);
        Role::ALL.into_iter().any(|role| varies(role) && is_in_workspace(role))
    };
    let smaller = |&tile: &Sizes| {
        let halved = |cuts_k: bool, min_side| {
            let weight = |axis| f64::from((cuts_k || axis != K_AXIS) && shrinks(axis, tile));
            copies.halved(tile, weight, min_side)
        };
        let half = || halved(false, MIN_SIDE).or_else(|| halved(true, 1));
        (!fits(&tile)).then(half)?
    };
    iter::successors(Some(copies.largest_tile), smaller).last().unwrap_or(copies.largest_tile)
}

/// A [`ConversionPlan`] whose products are compiled.
pub(super) struct ConvertingKernel {
    plan: ConversionPlan,
    device: Arc<dyn Backend>,
    passes: Passes,
    named_kernel: Option<String>,
}

impl ConvertingKernel {
    /// Converts one operand's panel, whose origin is `source`, into a compact array at `target`.
    ///
    /// # Safety
    /// As for [`Backend::convert`].
    unsafe fn convert(
        &self,
        (role, lens): (Role, &Sizes),
        source: Address<'_>,
        target: Address<'_>,
    ) -> Result<()> {
        let ConversionPlan { stored, decoded, copies, .. } = &self.plan;
        let source_format = stored.dtype(role).expect("only operands that are read get copied");
        let target_type: Float = match decoded.epilogue.bias {
            Some(bias) if role == Role::Bias => bias.dtype,
            _ => decoded.input,
        };
        let strides = &copies.space.strides[role as usize];
        // One conversion covers the three axes with the smallest strides. A loop covers the others.
        let (mut axes, mut piece) = (finest_first(lens, strides), [1; AXES]);
        let inner: [_; 3] = array::from_fn(|_| axes.next());
        inner.iter().flatten().for_each(|&axis| piece[axis] = lens[axis]);
        let conversion = Conversion {
            source: source_format,
            target: target_type,
            lens: inner.map(|axis| axis.map_or(1, |axis| lens[axis])),
            strides: inner.map(|axis| axis.map_or(0, |axis| strides[axis])),
        };
        let distinct = array::from_fn(|axis| if strides[axis] == 0 { 1 } else { lens[axis] });
        let compact = compact_strides(lens, strides);
        for part in Region::whole(distinct).pieces(piece) {
            let source = source.moved_by(part.offset(strides) * source_format.size() as isize);
            let target = target.moved_by(part.offset(&compact) * target_type.size() as isize);
            // SAFETY: the caller's contract, and the part lies within the panel and its copy.
            unsafe { self.device.convert(&conversion, source, target)? };
        }
        Ok(())
    }

    /// Decodes a quantised operand's part of `panel` into a compact array at `target`.
    ///
    /// # Safety
    /// As for [`Backend::dequantise`].
    unsafe fn dequantise(
        &self,
        (role, weights, panel): (Role, Quantisation, &Region),
        source: Address<'_>,
        target: Address<'_>,
    ) -> Result<()> {
        let (strides, input) =
            (&self.plan.copies.space.strides[role as usize], self.plan.stored.input);
        // One pass covers neighbouring columns of neighbouring rows. A loop covers any other axes.
        let (row_stride, mut piece) = (weights.row_stride(), [1; AXES]);
        let [cols, rows] = [1, row_stride].map(|stride| {
            let axis =
                finest_first(&panel.lens, strides).find(|&it| strides[it] == stride as isize);
            axis.map_or(1, |axis| {
                piece[axis] = panel.lens[axis];
                piece[axis]
            })
        });
        let distinct = array::from_fn(|axis| if strides[axis] == 0 { 1 } else { panel.lens[axis] });
        let compact = compact_strides(&panel.lens, strides);
        for part in Region::whole(distinct).pieces(piece) {
            let first = (panel.offset(strides) + part.offset(strides)) as usize;
            let (row, col) = (first / row_stride, first % row_stride);
            let (rows, cols) = (row..row + rows, col..col + cols);
            assert!(cols.end <= weights.layout.cols(), "a panel runs past the end of its rows");
            let job = Dequantisation { source: weights, target: input, rows, cols };
            let target = target.moved_by(part.offset(&compact) * input.size() as isize);
            // SAFETY: the caller's contract, and the part lies within the panel and its copy.
            unsafe { self.device.dequantise(&job, source, target)? };
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Kernel::run`], and `origin` must be the start of a workspace of the plan's size.
    unsafe fn run_tiles(&self, operands: &Operands<'_>, origin: Address<'_>) -> Result<()> {
        let ConversionPlan { stored, copies, tiles, .. } = &self.plan;
        let offsets = self.plan.workspace_offsets();
        let [panels @ .., sums, _] = offsets.map(|offset| origin.moved_by(offset as isize));
        // `held` identifies each operand's panel in the workspace, so that consecutive tiles
        // convert a shared panel only once.
        let mut held: [Option<Sizes>; 4] = [None; 4];
        for tile in self.plan.tiles_in_order() {
            let computed = tiles.computed(&tile);
            let in_place = operands.at(copies.space.offsets(&computed), stored);
            for role in Role::ALL.into_iter().filter(|&role| copies.is_copied(role)) {
                let start = copies.space.panel_start(role, &computed);
                if held[role as usize].replace(start) != Some(start) {
                    let (source, target) = (in_place.of(role), panels[role as usize]);
                    // SAFETY: the caller's contract, and the workspace has room for the panel.
                    unsafe {
                        match stored.quantisation(role) {
                            Some(it) => self.dequantise((role, it, &computed), source, target)?,
                            None => self.convert((role, &computed.lens), source, target)?,
                        }
                    };
                }
            }
            let [a, b, c, bias] = Role::ALL.map(|role| match copies.is_copied(role) {
                true => panels[role as usize],
                false => in_place.of(role),
            });
            // SAFETY: the caller's contract, and each converted panel is in place and compact.
            unsafe { self.passes.launch(&tile, &Operands { a, b, c, bias, ..in_place }, sums)? };
        }
        Ok(())
    }
}

impl Kernel for ConvertingKernel {
    fn name(&self) -> String {
        self.passes.first_kernel().name()
    }

    fn remark(&self) -> Option<String> {
        let ConversionPlan { stored, copies, tiles, .. } = &self.plan;
        let names = [(Role::A, "A"), (Role::B, "B"), (Role::Bias, "the bias")];
        let converted = names.iter().filter(|(role, _)| copies.is_copied(*role));
        let converted: Vec<_> = converted.map(|(_, name)| *name).collect();
        let (converted, input, count) = (converted.join(" and "), stored.input, tiles.len());
        let noun = if count == 1 { "tile" } else { "tiles" };
        Some(format!("{converted} converted for the {input} kernel, in {count} {noun}"))
    }

    unsafe fn run(&self, operands: &Operands<'_>) -> Result<()> {
        let bytes = self.plan.workspace_offsets()[5];
        // SAFETY: the caller's contract, and the workspace has that size.
        let run = |workspace: Address<'_>| unsafe { self.run_tiles(operands, workspace) };
        with_workspace_or_retry(&*self.device, bytes, &run, &|budget, refusal| {
            let smaller = in_default_mode(|| {
                let ConversionPlan { stored, decoded, copies, .. } = &self.plan;
                let plan = ConversionPlan::of(stored.clone(), decoded.clone(), *copies, budget);
                plan.prepare(&self.device, self.named_kernel.as_deref())
            })?;
            match smaller.plan.workspace_offsets()[5] < bytes {
                // SAFETY: the caller's contract.
                true => unsafe { smaller.run(operands) },
                false => Err(refusal),
            }
        })
    }
}
