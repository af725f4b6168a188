//! The cost model: the cycles of a launch, from its limits in arithmetic, the caches and memory.
//!
//! The form follows the hardware. Rates come from the [`Gpu`], and the rest are [`Constants`].

use super::Constants;
use crate::backend::cuda::emulation;
use crate::backend::cuda::gpu::Gpu;
use crate::backend::cuda::kernels::pipelined::{self, Unit};
use crate::backend::cuda::kernels::wgmma::{self, Method, Store};
use crate::backend::cuda::kernels::{Access, EpilogueSpec, Major, Slot, Spec, direct};
use crate::backend::cuda::plan::{Array, Launch};
use crate::backend::gpu::waves;
use crate::format::Float;
use crate::problem::GroupedAxis;

/// The cost of storing one element of C.
#[derive(Clone, Copy, Default)]
struct Storing {
    cycles: f64,
    /// The share of sectors that are written in parts.
    partial: f64,
}

pub(super) fn norm<const N: usize>(exponent: f64, values: [f64; N]) -> f64 {
    values.into_iter().map(|value| value.powf(exponent)).sum::<f64>().powf(exponent.recip())
}

/// The share of the sums that reach C. Two products of complex parts make one.
fn stored_share(epilogue: &EpilogueSpec) -> f64 {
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
    fn memory(&self, operand_copies: [f64; 2], epilogue: &EpilogueSpec, storing: Storing) -> f64 {
        let written = self.launch.parts.count as f64
            * (1.0 + storing.partial * self.constants.partial_sector_traffic);
        let c_copies = stored_share(epilogue) * (written + f64::from(epilogue.reads_c));
        self.moving(Slot::A, operand_copies[0])
            + self.moving(Slot::B, operand_copies[1])
            + self.moving(Slot::C, c_copies)
    }

    /// The share of the tiles' rows (side 0) or columns (side 1) that are inside the matrix.
    fn fill(&self, side: usize, tile_len: u32) -> f64 {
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
    fn storing(&self, epilogue: &EpilogueSpec, run: u32, lanes: [u32; 2]) -> Storing {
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
    fn misaligned_rows(&self) -> f64 {
        let row_bytes = |c: &Array| c.along(c.major()).row_stride.unsigned_abs() * c.dtype.size();
        let alignment =
            1 << (self.launch.array(Slot::C).map_or(0, row_bytes) | 32).trailing_zeros();
        1.0 - f64::from(alignment) / 32.0
    }

    fn activating(&self, epilogue: &EpilogueSpec) -> f64 {
        let steps =
            f64::from(epilogue.activation.is_some()) + f64::from(epilogue.grouping.is_gated) / 2.0;
        steps * self.constants.activation
    }

    fn wgmma(&self, spec: &wgmma::Spec) -> f64 {
        let (shape, launch, c) = (&spec.shape, self.launch, self.constants);
        let [rows, cols] = shape.tile().map(f64::from);
        let planes = [0, 1].map(|side| f64::from(spec.method.planes(side)));
        let products = 2.0 * planes[1] - 1.0;
        let multiprocessors = self.gpu.multiprocessors as f64;
        let busy = f64::from(launch.blocks).min(multiprocessors);

        let loaded = if spec.loads_rows() { self.fill(0, shape.tile()[0]) } else { 1.0 };
        let staged = planes[0] * loaded * f64::from(spec.plane_bytes(0))
            + planes[1] * f64::from(spec.plane_bytes(1));
        let [a, b] = [0, 1].map(|side| planes[side] * self.wgmma_traffic(spec, side));
        let copying = |side: usize| {
            planes[side]
                * f64::from(spec.panels(side).0)
                * (c.wgmma_copy + if shape.cluster[1 - side] > 1 { c.wgmma_multicast } else { 0.0 })
        };
        // The TMA is slower on rows that straddle cache lines, and on rows that it fills with zeros.
        let awkward = |side: usize| {
            let straddling = if self.straddles(spec, side) { c.wgmma_straddling_load } else { 0.0 };
            let has_moved_back = (1..i32::MAX as u32).contains(&launch.last_corner[side]);
            let is_cut = !has_moved_back && (side == 1 || !spec.loads_rows());
            let zeros = if is_cut { 1.0 - self.fill(side, shape.tile()[side]) } else { 0.0 };
            planes[side]
                * f64::from(spec.plane_bytes(side) / shape.sharers(side))
                * (straddling + c.wgmma_zero_fill * zeros)
        };
        let multiplied =
            if shape.is_pingpong { self.multiplied_rows(rows, cols, 64.0) } else { rows };
        let multiplying = products * multiplied * cols / c.wgmma_elements_per_cycle;
        let multiplying = match spec.method {
            Method::Plain(_) | Method::Emulated => multiplying,
            Method::Fused => {
                self.overlapped([multiplying * c.fused_multiplying, c.fused_splitting])
            }
            Method::F64Mma(input) => {
                let rate = self.gpu.mma_rate(Float::F64).unwrap_or(1.0) * c.tma_f64_efficiency;
                let loads = (rows + 8.0 * cols)
                    * if input == Float::F64 { c.tma_f64_load } else { c.tma_f64_widening };
                (rows * cols / rate + loads) * f64::from(spec.method.tile_k())
            }
        };
        let k_tile = self.overlapped([
            multiplying,
            (products * multiplied / 64.0 * (64.0 + cols) * 128.0 + staged)
                / c.wgmma_shared_bytes_per_cycle
                / 2.0,
            (staged + awkward(0) + awkward(1)) / c.wgmma_loaded_bytes_per_cycle / 2.0
                + copying(0)
                + copying(1),
            (a + b) * busy / multiprocessors / c.wgmma_l2_bytes_per_cycle,
        ]);
        let k_tiles = (launch.parts.len / spec.method.tile_k() as usize) as f64;
        let (slowdown, unscaling) = emulation::wgmma_overheads(spec, c);
        let (mainloop, storing) = (k_tile * slowdown * k_tiles, self.wgmma_storing(spec));
        let store = c.wgmma_tile
            + rows * cols * (storing.cycles + unscaling + self.activating(&spec.epilogue));
        let latency = c.wgmma_min_k_tile + c.wgmma_latency / f64::from(spec.stages() - 1);
        let lone_mainloop = self.overlapped([mainloop, latency * k_tiles]);

        let blocks = launch.raster.items as usize * shape.cluster_size() as usize;
        let tiles = waves(blocks, self.gpu.multiprocessors) as f64;
        let rounds = waves(blocks, launch.blocks as usize) as f64;
        let work = match shape.is_pingpong {
            true => {
                let store = store * c.wgmma_pingpong_store;
                (tiles - 1.0) * lone_mainloop.max((mainloop + store) / 2.0) + lone_mainloop + store
            }
            false if shape.blocks_per_sm > 1 && tiles > 1.0 => {
                c.wgmma_contention
                    * self.overlapped([
                        rounds * (lone_mainloop + store),
                        tiles * mainloop,
                        tiles * store,
                    ])
            }
            // Small blocks start beside those of the kernel before, so some come to share a multiprocessor.
            false if shape.blocks_per_sm > 1 => {
                (1.0 + c.wgmma_crowding * busy / multiprocessors) * (lone_mainloop + store)
            }
            false => tiles * (lone_mainloop + store),
        };
        // With grouped rows, the widest ping-pong tile was measured to lead the others by this much more.
        let is_widest = shape.is_pingpong && shape.cols > 128;
        let work =
            work * if spec.epilogue.grouping.has_grouped_rows() && !is_widest { 1.04 } else { 1.0 };
        let late = if shape.blocks_per_sm == 1 { c.wgmma_late_start } else { 0.0 };
        let cluster = if shape.cluster_size() > 1 { c.wgmma_cluster_start } else { 0.0 };
        let cut = match spec.loads_rows() {
            // Every tile streams as much of B, so the blocks end within a part of one tile.
            true => 0.5 / rounds,
            false => 1.0 - self.fill(0, shape.tile()[0]) * self.fill(1, shape.tile()[1]),
        };
        let imbalance = 1.0 + c.wgmma_imbalance * cut.min(0.25);
        c.wgmma_start
            + late
            + cluster
            + self.overlapped([work, imbalance * self.memory(planes, &spec.epilogue, storing)])
    }

    /// Whether the rows of an operand's boxes start within cache lines, as its own rows or its tiles do.
    fn straddles(&self, spec: &wgmma::Spec, side: usize) -> bool {
        let (map, tile) =
            (&self.launch.maps[side * spec.method.planes(0) as usize], spec.shape.tile()[side]);
        let is_cut = self.launch.sizes[side] > tile as usize
            && !tile.is_multiple_of(spec.method.row_len(side));
        map.array.straddles_cache_lines(map.major) || (map.major == Major::Mn && is_cut)
    }

    /// The bytes of one plane of an operand that a block takes from L2 for each k tile, weighted by
    /// how slow they are to get.
    fn wgmma_traffic(&self, spec: &wgmma::Spec, side: usize) -> f64 {
        let (tile, sharers, c) = (spec.shape.tile(), spec.shape.sharers(side), self.constants);
        let straddling = if self.straddles(spec, side) { c.wgmma_straddling } else { 0.0 };
        let readers =
            self.launch.sizes[1 - side].div_ceil((tile[1 - side] * sharers) as usize) as f64;
        let missing = c.wgmma_l2_miss * (readers - 1.0) / (readers * readers) * 4.0;
        f64::from(spec.plane_bytes(side) / sharers)
            * self.fill(side, tile[side])
            * (1.0 + straddling + missing)
    }

    fn wgmma_storing(&self, spec: &wgmma::Spec) -> Storing {
        let ([rows, cols], epilogue, c) = (spec.shape.tile(), &spec.epilogue, self.constants);
        let (size, fill) = (epilogue.dtype.size() as f64, self.fill(0, rows) * self.fill(1, cols));
        let narrowness = (128.0 / (f64::from(spec.chunk_cols()) * size)).sqrt();
        let (staging, from_registers) = match spec.store {
            Store::Tma(Major::ROW) => {
                (c.wgmma_tma_store_per_byte * size * narrowness, Storing::default())
            }
            Store::Tma(Major::COLUMN) => {
                (c.wgmma_transposed_store_per_byte * size, Storing::default())
            }
            Store::Staged => {
                // Only the first and the last sector of a tile's row can be partial.
                let cut = 2.0 * self.misaligned_rows() / f64::from(cols);
                let edges = Storing {
                    cycles: cut * (c.sector + c.partial_sector),
                    partial: c.wgmma_shared_sector * cut * 32.0 / size,
                };
                (c.wgmma_staged_store_per_byte * size * narrowness, edges)
            }
            Store::Direct => {
                let all = self.storing(epilogue, 2, [8, 4]);
                (0.0, Storing { cycles: stored_share(epilogue) * all.cycles, ..all })
            }
        };
        Storing { cycles: staging + from_registers.cycles * fill, ..from_registers }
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
        let (blocks, blocks_per_sm) =
            (waves(launch.blocks as usize, self.gpu.multiprocessors), shape.blocks_per_sm as usize);
        let work =
            (blocks / blocks_per_sm) as f64 * wave(blocks_per_sm) + wave(blocks % blocks_per_sm);
        c.pipelined_start
            + self.overlapped([work, self.memory([planes; 2], &spec.epilogue, storing)])
    }

    fn direct(&self, spec: &direct::Spec) -> f64 {
        let (shape, launch, c) = (&spec.shape, self.launch, self.constants);
        let size = spec.input.size() as f64;
        let (operands, copies) = match spec.work {
            direct::Work::Multiply(accesses) => (accesses.map(Some), 1.0),
            direct::Work::AddParts(width) => {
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
