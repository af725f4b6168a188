//! The cost model: the cycles of a launch, from its limits in arithmetic, the caches and memory.
//!
//! The form follows the hardware. Rates come from the [`Gpu`], and the rest are [`Constants`].

use super::Constants;
use crate::backend::cuda::emulation;
use crate::backend::cuda::gpu::Gpu;
use crate::backend::cuda::kernels::pipelined::{self, Unit};
use crate::backend::cuda::kernels::{Access, EpilogueSpec, Major, Slot, Spec, direct};
use crate::backend::cuda::plan::{Array, Launch};
use crate::backend::gpu::waves;
use crate::format::Float;
use crate::problem::GroupedAxis;

/// The cost of storing one element of C.
#[derive(Clone, Copy, Default)]
pub(super) struct Storing {
    pub cycles: f64,
    /// The share of sectors that are written in parts.
    pub partial: f64,
}

pub(super) fn norm<const N: usize>(exponent: f64, values: [f64; N]) -> f64 {
    values.into_iter().map(|value| value.powf(exponent)).sum::<f64>().powf(exponent.recip())
}

/// The share of the sums that reach C. Two products of complex parts make one.
pub(super) fn stored_share(epilogue: &EpilogueSpec) -> f64 {
    if epilogue.outer.is_some() { 0.5 } else { 1.0 }
}

/// The cost model, applied to one launch. Its methods give cycles unless they say otherwise.
#[derive(Clone, Copy)]
pub(crate) struct Estimate<'a> {
    pub launch: &'a Launch,
    pub gpu: &'a Gpu,
    pub constants: &'a Constants,
}

impl Estimate<'_> {
    pub fn cycles(&self) -> f64 {
        let c = self.constants;
        match &self.launch.spec {
            Spec::Wgmma(spec) => self.wgmma(spec),
            Spec::Combine(_) => unreachable!("a combination is no part of a program"),
            Spec::Pipelined(spec) => self.pipelined(spec),
            Spec::Direct(spec) => self.direct(spec),
            Spec::Split(_) => emulation::split_cycles(self),
            Spec::Quantised(spec) => self.quantised(spec),
            Spec::Untile(_) => {
                c.quantised_untile_start + self.moving(Slot::C, c.quantised_untile_traffic)
            }
            Spec::Repack(_) | Spec::Convert(_) | Spec::Gather(_) | Spec::Dequantise(_) => {
                let moving =
                    self.jobs().map(|job| job.moving(Slot::A, 1.0) + job.moving(Slot::C, 1.0));
                c.repack_start + moving.sum::<f64>() / c.repack_efficiency
            }
        }
    }

    pub fn jobs(&self) -> impl Iterator<Item = Self> {
        self.launch.jobs().map(|launch| Self { launch, ..*self })
    }

    /// Joins limits that overlap, but not perfectly.
    pub fn overlapped<const N: usize>(&self, limits: [f64; N]) -> f64 {
        norm(self.constants.overlap, limits)
    }

    fn bytes(&self, slot: Slot) -> f64 {
        self.launch.array(slot).map_or(0.0, |array| array.bytes(self.launch.batch))
    }

    /// The time that memory takes to move an array `copies` times.
    pub fn moving(&self, slot: Slot, copies: f64) -> f64 {
        self.moving_bytes(self.bytes(slot) * copies)
    }

    pub(super) fn moving_bytes(&self, bytes: f64) -> f64 {
        let bytes_per_cycle = self.constants.memory_efficiency * self.gpu.bytes_per_second
            / self.gpu.cycles_per_second;
        bytes / bytes_per_cycle
    }

    /// The time that memory takes for the launch's operands and for C.
    pub(super) fn memory(
        &self,
        operand_copies: [f64; 2],
        epilogue: &EpilogueSpec,
        storing: Storing,
    ) -> f64 {
        let written = self.launch.parts.count as f64
            * (1.0 + storing.partial * self.constants.partial_sector_traffic);
        let c_copies = stored_share(epilogue) * (written + f64::from(epilogue.reads_c));
        self.moving(Slot::A, operand_copies[0])
            + self.moving(Slot::B, operand_copies[1])
            + self.moving(Slot::C, c_copies)
    }

    /// The share of the tiles' rows (side 0) or columns (side 1) that are inside the matrix.
    pub(super) fn fill(&self, side: usize, tile_len: u32) -> f64 {
        let len = self.launch.sizes[side];
        len as f64 / len.next_multiple_of(tile_len as usize) as f64
    }

    /// The mean rows that a tile multiplies. With grouped rows, it skips the empty blocks of `block` rows.
    pub(super) fn multiplied_rows(&self, rows: f64, cols: f64, block: f64) -> f64 {
        let Launch { groups, sizes: [m, n, _], batch, raster, .. } = self.launch;
        if groups.is_none_or(|it| it.axis != GroupedAxis::Rows) {
            return rows;
        }
        let tiles = f64::from(raster.items) / (*n as f64 / cols).ceil();
        ((*m as f64 + block / 2.0) * batch[0] as f64 / tiles).clamp(block, rows)
    }

    /// The cost of storing straight from registers. A thread holds `run` consecutive elements of a
    /// row, and `lanes` gives the threads of a warp along a column and along a row.
    pub(super) fn storing(&self, epilogue: &EpilogueSpec, run: u32, lanes: [u32; 2]) -> Storing {
        const SECTOR_BYTES: f64 = 32.0;
        let (size, c) = (epilogue.dtype.size() as f64, self.constants);
        let (width, spacing, lanes) =
            if epilogue.contiguous { (epilogue.width, run, lanes[1]) } else { (1, 1, lanes[0]) };
        let sectors =
            (f64::from(spacing * lanes) * size / SECTOR_BYTES).clamp(1.0, f64::from(lanes));
        let elements = f64::from(width * lanes);
        let partial = if elements * size < sectors * SECTOR_BYTES {
            sectors
        } else {
            2.0 * self.misaligned_rows()
        };
        Storing {
            cycles: (sectors * c.sector + partial * c.partial_sector) / elements,
            partial: partial * SECTOR_BYTES / (elements * size),
        }
    }

    /// The share of C's rows that start within a sector.
    pub(super) fn misaligned_rows(&self) -> f64 {
        let row_bytes = |c: &Array| c.along(c.major()).row_stride.unsigned_abs() * c.dtype.size();
        let alignment =
            1 << (self.launch.array(Slot::C).map_or(0, row_bytes) | 32).trailing_zeros();
        1.0 - f64::from(alignment) / 32.0
    }

    pub(super) fn activating(&self, epilogue: &EpilogueSpec) -> f64 {
        let steps =
            f64::from(epilogue.activation.is_some()) + f64::from(epilogue.grouping.is_gated) / 2.0;
        steps * self.constants.activation
    }

    fn pipelined(&self, spec: &pipelined::Spec) -> f64 {
        let (shape, launch, c) = (&spec.shape, self.launch, self.constants);
        let [rows, cols] = shape.tile.map(f64::from);
        let planes = f64::from(spec.planes());
        let (tile_k, size) = (f64::from(shape.tile_k), planes * spec.input.size() as f64);
        // The warps read this many elements from shared memory for each index of k.
        let read = rows * f64::from(shape.warps[1]) + cols * f64::from(shape.warps[0]);
        let mma_rate = |dtype| self.gpu.mma_rate(dtype).unwrap_or(1.0);
        let (elements, products) = (rows * cols, 2.0 * planes - 1.0);
        let in_f64 = elements / (mma_rate(Float::F64) * c.mma_f64_efficiency);
        let each_k = match spec.unit {
            Unit::Fma => {
                elements / (self.gpu.fma_rate(spec.input) * c.fma_efficiency)
                    + read * c.fma_load / 32.0
            }
            Unit::WideMma => in_f64 + read * c.mma_widening / 4.0,
            Unit::TuringMma => {
                elements / (self.gpu.turing_mma_rate().unwrap_or(1.0) * c.mma_efficiency)
            }
            _ if spec.input == Float::F64 => in_f64,
            _ => products * elements / (mma_rate(spec.input) * c.mma_efficiency),
        };
        let warp_copies = |side: usize| {
            f64::from(shape.tile[side] * shape.tile_k / spec.accesses[side].width) / 32.0
        };
        let copy = if spec.uses_cp_async { c.pipelined_copy } else { c.pipelined_register_copy };
        let fill = [0, 1].map(|side| self.fill(side, shape.tile[side]));
        let k_tile = self.overlapped([
            c.pipelined_k_tile
                + tile_k * each_k
                + planes * (warp_copies(0) + warp_copies(1)) * copy,
            (read + rows + cols) * tile_k * size / c.pipelined_shared_bytes_per_cycle / 2.0,
            (rows * fill[0] + cols * fill[1]) * tile_k * size
                / c.pipelined_l2_bytes_per_cycle
                / 2.0,
        ]);
        let storing = match spec.unit {
            Unit::Fma => {
                self.storing(&spec.epilogue, 16 / spec.input.accumulator().size() as u32, [1, 8])
            }
            _ => self.storing(&spec.epilogue, spec.epilogue.width.max(2), [8, 4]),
        };
        let finishing = storing.cycles * fill[0] * fill[1] + self.activating(&spec.epilogue);
        let k_tiles = (launch.parts.len / shape.tile_k as usize) as f64;
        let store = c.pipelined_tile + elements * finishing;

        // Blocks that share a multiprocessor hide each other's waits.
        let in_flight = if spec.uses_cp_async { f64::from(shape.stages - 1) } else { 1.0 };
        let schedulers = f64::from(shape.threads() / 32).min(4.0) / 4.0;
        let lone_k_tile =
            k_tile / schedulers / if shape.threads() > 128 { 1.0 } else { c.pipelined_lone_warp };
        let lone_k_tile =
            (lone_k_tile + c.pipelined_k_tile_latency).max(c.pipelined_memory_latency / in_flight);
        let alone = c.pipelined_tile_latency + lone_k_tile * k_tiles + store;
        let wave = |blocks: usize| match blocks {
            0 => 0.0,
            1 => alone,
            _ => norm(
                c.pipelined_overlap,
                [alone, blocks as f64 * self.overlapped([k_tile * k_tiles, store])],
            ),
        };
        // A GeForce card's shared memory holds fewer blocks than its registers do.
        let fitting = self.gpu.block_shared_bytes / spec.block().shared_bytes;
        let blocks_per_sm = shape.blocks_per_sm.min(fitting) as usize;
        let blocks = waves(launch.blocks as usize, self.gpu.multiprocessors);
        let work =
            (blocks / blocks_per_sm) as f64 * wave(blocks_per_sm) + wave(blocks % blocks_per_sm);
        c.pipelined_start
            + self.overlapped([work, self.memory([planes; 2], &spec.epilogue, storing)])
    }

    fn direct(&self, spec: &direct::Spec) -> f64 {
        let (shape, launch, c) = (&spec.shape, self.launch, self.constants);
        let size = spec.input.size() as f64;
        let (operands, copies) = match spec.operation {
            direct::Operation::Multiply(accesses) => (accesses.map(Some), 1.0),
            direct::Operation::AddParts(width) => {
                ([None, Some(Access { major: Major::Mn, width })], launch.sizes[2] as f64)
            }
        };
        // A warp's lanes spread over k as `members`, and over the tiles of a row as `across`.
        let members = shape.team.min(32 / shape.interleaved);
        let across = (32 / members).min(launch.sizes[1].div_ceil(shape.cols as usize) as u32);
        let (mut loads, mut cache_lines) = (0.0, 0.0);
        for (side, access) in operands.into_iter().enumerate() {
            let Some(access) = access else { continue };
            let (rows, tiles) = [(shape.rows, 32 / members / across), (shape.cols, across)][side];
            let (along, apart) = access.major.orient((tiles, rows), (members, access.width));
            let count = f64::from(rows * shape.thread_k / access.width);
            loads += count;
            cache_lines +=
                count * f64::from(apart.0) * (f64::from(along.0 * along.1) * size / 128.0).max(1.0);
        }
        let elements = f64::from(shape.rows * shape.cols);
        let fmas = elements * f64::from(shape.thread_k) * 128.0 / self.gpu.fma_rate(spec.input);
        let widens = spec.input != spec.input.accumulator();
        let widening =
            if widens { f64::from((shape.rows + shape.cols) * shape.thread_k) } else { 0.0 };
        let k_tile = self.overlapped([
            (fmas + widening) * c.direct_instruction + loads * c.direct_load,
            cache_lines * c.direct_cache_line,
        ]);
        let k_tiles =
            launch.parts.len.min(launch.sizes[2]).div_ceil(shape.tile_k() as usize) as f64;
        let shuffles = elements * f64::from(members.ilog2() + shape.team / members - 1);
        let storing = self.storing(&spec.epilogue, shape.cols, [1, across]);
        let store = storing.cycles * elements * 32.0 / f64::from(shape.team);
        let warp = c.direct_warp + k_tiles * k_tile + store + elements * f64::from(members.ilog2());

        let warps = waves(launch.blocks as usize, self.gpu.multiprocessors)
            * (shape.threads() / 32) as usize;
        let latency = c.direct_wave_latency
            + k_tiles * (c.direct_k_tile_latency + loads * c.direct_load_latency)
            + shuffles * c.direct_shuffle;
        let resident_warps = if elements >= 32.0 { 16 } else { 32 };
        let passes = launch.sizes[0].div_ceil(shape.rows as usize) as f64;
        let l2 = passes * self.bytes(Slot::B)
            / c.direct_l2_bytes_per_cycle
            / self.gpu.multiprocessors as f64;
        let limits = [
            warps as f64 * warp,
            waves(warps, resident_warps) as f64 * latency,
            l2,
            self.memory([copies; 2], &spec.epilogue, storing),
        ];
        c.direct_start + self.overlapped(limits)
    }
}
