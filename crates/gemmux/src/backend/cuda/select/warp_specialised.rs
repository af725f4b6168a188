//! The cost model of the persistent, warp-specialised kernel.

use super::cost::{Estimate, Storing, stored_share};
use crate::backend::cuda::emulation;
use crate::backend::cuda::kernels::Major;
use crate::backend::cuda::kernels::wgmma::{self, Method, Store};
use crate::backend::gpu::waves;
use crate::format::Float;

impl Estimate<'_> {
    pub(super) fn wgmma(&self, spec: &wgmma::Spec) -> f64 {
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
        let k_tiles = (launch.parts.len / spec.k_step() as usize) as f64;
        let (slowdown, unscaling) = emulation::wgmma_overheads(spec, c);
        let (mainloop, storing) = (k_tile * slowdown * k_tiles, self.wgmma_storing(spec));
        let adding = c.wgmma_slices + rows * cols * c.wgmma_slices_per_element;
        let store = c.wgmma_tile
            + f64::from(shape.slices - 1) * adding
            + rows * cols * (storing.cycles + unscaling + self.activating(&spec.epilogue));
        let latency = c.wgmma_min_k_tile + c.wgmma_latency / f64::from(spec.stages() - 1);
        let lone_mainloop = self.overlapped([mainloop, latency * k_tiles]);

        let blocks = launch.raster.items as usize * shape.cluster_size() as usize;
        let tiles = waves(blocks, self.gpu.multiprocessors) as f64;
        let rounds = waves(blocks, launch.blocks as usize) as f64;
        let work = match shape.is_pingpong {
            true => {
                let period = lone_mainloop.max((mainloop + store * c.wgmma_pingpong_store) / 2.0);
                (tiles - 1.0) * period + lone_mainloop + store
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
        let fits_twice = 2.0 * f64::from(launch.blocks / shape.blocks_per_sm) <= multiprocessors;
        let late = if fits_twice { 0.0 } else { c.wgmma_late_start };
        let cluster = if shape.cluster_size() > 1 { c.wgmma_cluster_start } else { 0.0 };
        let cut = match spec.loads_rows() {
            // Every tile streams as much of B, so the blocks end within a part of one tile.
            true => 0.5 / rounds,
            false => 1.0 - self.fill(0, shape.tile()[0]) * self.fill(1, shape.tile()[1]),
        };
        let imbalance = 1.0 + c.wgmma_imbalance * cut.min(0.25);
        let clumping = if shape.slices > 1 && !fits_twice { c.wgmma_clumping } else { 0.0 };
        let memory = self.memory(planes, &spec.epilogue, storing)
            * imbalance
            * (multiprocessors / busy).powf(clumping);
        c.wgmma_start + late + cluster + self.overlapped([work, memory])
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
        let is_in_step = spec.shape.multicast_size() > 1;
        let miss = if is_in_step { c.wgmma_multicast_l2_miss } else { c.wgmma_l2_miss };
        let missing = miss * (readers - 1.0) / (readers * readers) * 4.0;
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
}
