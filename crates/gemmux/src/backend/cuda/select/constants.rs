//! The fitted constants of the cost model.

use crate::backend::ranking::cost_constants;

cost_constants! {
    /// The values were fitted to the times of candidates on an H100 and an H200, for products of random
    /// sizes and of the benchmark's. They are in cycles, unless a name or a comment says otherwise.
    pub(crate) struct Constants {
        /// The share of its peak bandwidth that memory delivers.
        memory_efficiency: 0.926,
        /// The exponent of the norm that joins limits which overlap, but not perfectly.
        overlap: 2.73,
        /// A store pays for each 32-byte sector that it touches, and again if it fills only part.
        sector: 0.675,
        partial_sector: 0.302,
        /// The extra traffic for a partly written sector, which the cache must first read.
        partial_sector_traffic: 0.506,
        /// The cost of an activation for each element.
        activation: 0.236,

        repack_start: 3960.0,
        repack_efficiency: 1.05,

        split_start: 3030.0,
        split_efficiency: 1.08,
        split_k_tile_latency: 870.0,
        /// Each further promotion within a k tile lengthens the mainloop by this share.
        cooperative_promotion: 0.0107,
        pingpong_promotion: 0.041,
        /// The cost of the emulation's guard for each element.
        guard: 0.135,
        /// The factor on a fused kernel's time on the tensor cores, and its time to split a stage.
        fused_multiplying: 1.4,
        fused_splitting: 1310.0,

        wgmma_start: 2870.0,
        /// A grid starts later if it doesn't fit beside a previous one of its size.
        wgmma_late_start: 749.0,
        wgmma_cluster_start: 49.8,
        wgmma_elements_per_cycle: 25.9,
        wgmma_min_k_tile: 162.0,
        /// The time to refill the whole pipeline.
        wgmma_latency: 131.0,
        wgmma_shared_bytes_per_cycle: 177.0,
        /// The rate from L2 to one multiprocessor, and to each when all of them load at once.
        wgmma_loaded_bytes_per_cycle: 74.1,
        wgmma_l2_bytes_per_cycle: 103.0,
        /// The extra traffic for rows that straddle cache lines.
        wgmma_straddling: 1.35,
        /// The TMA's extra time for such rows, and for rows beyond the edge.
        wgmma_straddling_load: 1.34,
        wgmma_zero_fill: 2.84,
        /// The extra traffic for an operand that comes from memory and is read by only a few tiles.
        wgmma_l2_miss: 0.442,
        /// The same where a miss holds up both blocks of a cluster.
        wgmma_multicast_l2_miss: 1.38,
        /// The cost of each TMA load, and the extra cost of a multicast.
        wgmma_copy: 9.68,
        wgmma_multicast: 13.4,
        /// How much partial tiles unbalance the blocks, when memory is the limit.
        wgmma_imbalance: 0.138,
        /// The factor on the time of two blocks that share a multiprocessor.
        wgmma_contention: 1.2,
        /// The extra time for blocks that could share a multiprocessor, where each has one of its own.
        wgmma_crowding: 0.184,
        wgmma_tile: 180.0,
        /// The exponent on how far sliced tiles are from filling the GPU, by which memory is slower for them.
        wgmma_clumping: 0.727,
        /// The cost of adding the sums of two blocks that shared out k.
        wgmma_slices: 676.0,
        wgmma_slices_per_element: 0.112,
        wgmma_tma_store_per_byte: 0.0152,
        wgmma_transposed_store_per_byte: 0.0333,
        wgmma_staged_store_per_byte: 0.0271,
        /// How much worse a partial sector is when two tiles write it at different times.
        wgmma_shared_sector: 12.5,
        /// How much longer one warpgroup's epilogue takes beside the other's mainloop.
        wgmma_pingpong_store: 3.22,

        /// The f64 tensor cores behind the TMA, and the cost of a warp's loading an element for them.
        tma_f64_efficiency: 0.902,
        tma_f64_load: 0.00389,
        tma_f64_widening: 0.00298,

        pipelined_start: 2990.0,
        pipelined_k_tile: 9.77,
        /// The exponent that joins one block's own time with the work of all on its multiprocessor.
        pipelined_overlap: 2.59,
        pipelined_tile: 628.0,
        pipelined_tile_latency: 529.0,
        pipelined_k_tile_latency: 208.0,
        pipelined_memory_latency: 913.0,
        pipelined_shared_bytes_per_cycle: 372.0,
        pipelined_l2_bytes_per_cycle: 46.1,
        /// The cost of one warp's copy with `cp.async`, and through registers.
        pipelined_copy: 3.1,
        pipelined_register_copy: 7.42,
        /// The share of a scheduler's issue slots that one warp alone can fill.
        pipelined_lone_warp: 1.13,
        fma_efficiency: 1.06,
        fma_load: 1.35,
        mma_efficiency: 0.88,
        mma_f64_efficiency: 0.998,
        mma_widening: 0.00978,

        direct_start: 2110.0,
        direct_warp: 1.69,
        direct_instruction: 0.568,
        direct_load: 4.83,
        direct_cache_line: 0.1,
        direct_k_tile_latency: 647.0,
        direct_load_latency: 21.8,
        direct_wave_latency: 377.0,
        direct_shuffle: 19.5,
        direct_l2_bytes_per_cycle: 76.2,

        /// The kernels for quantised weights have constants of their own.
        quantised_start: 2960.0,
        quantised_overlap: 3.58,
        /// The extra blocks on the fullest multiprocessor, where all of them have a free slot.
        quantised_crowding: 0.135,
        /// How much of a last wave's idle time is lost, where blocks start as soon as others end.
        quantised_last_wave: 0.888,
        /// What split-K costs beyond its reduction.
        quantised_split_k: 1700.0,
        /// The time between two waves of lone blocks, in which a multiprocessor loads nothing.
        quantised_wave_gap: 219.0,
        /// The instructions for each weight: to extract a plane of its code, to decode lossless bf16, and
        /// for each step of the ways to scale it.
        quantised_plane: 0.416,
        quantised_lossless: 4.69,
        quantised_to_pairs: 0.81,
        quantised_pair_product: 0.433,
        quantised_to_f32: 1.64,
        quantised_rounding: 0.535,
        /// The instructions that load and decode the scales of a lane's two rows in one group.
        quantised_group: 6.45,

        /// The instructions of the kernels whose warps share out k: to multiply and to load one unit, for
        /// each FMA, and for each step.
        quantised_mma: 7.16,
        quantised_load: 7.08,
        quantised_fma: 0.756,
        quantised_step: 9.32,
        /// The time of an instruction among many warps, and in one warp alone.
        quantised_instruction: 0.502,
        quantised_instruction_latency: 3.99,
        quantised_cache_line: 0.288,
        quantised_l2_bytes_per_cycle: 43.3,
        /// The cost of adding one warp's sums for 8 rows and one tile.
        quantised_piece: 2.71,
        /// The time that a step waits for its loads, with prefetching and without.
        quantised_l2_latency: 135.0,
        quantised_prefetch_per_byte: 0.0112,
        quantised_memory_latency: 442.0,

        quantised_wgmma_start: 1790.0,
        quantised_cluster_start: 4300.0,
        quantised_wgmma_overlap: 2.69,
        quantised_wgmma_elements_per_cycle: 31.8,
        quantised_wgmma_l2_bytes_per_cycle: 53.4,
        quantised_wgmma_instruction: 0.747,
        quantised_wgmma_instruction_latency: 4.67,
        /// The time to refill the whole pipeline.
        quantised_wgmma_latency: 84.0,
        /// The instructions for each stage, and to promote a tile's sums for each row of activations.
        quantised_wgmma_stage: 22.4,
        quantised_promotion: 0.184,
        /// The cost of storing a tile, and of adding up each of its elements in a cluster.
        quantised_wgmma_store_per_byte: 0.0537,
        quantised_cluster_element: 0.337,
        quantised_untile_start: 6300.0,
        /// The traffic of copying quantised activations out of their tiles, over the size of the copy.
        quantised_untile_traffic: 2.14,
    }
}
