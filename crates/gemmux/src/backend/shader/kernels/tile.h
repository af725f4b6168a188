// The tile kernel. A workgroup computes TILE_M by TILE_N of C, and each thread THREAD_M by THREAD_N
// of that in registers, as THREAD_VECTORS columns of vectors.
//
// Each step of the main loop multiplies two panels of TILE_K terms out of shared memory, while the
// next two are prefetched into registers. The loader and a multiply step come before this file.

#define STAGE_LEN (PANEL_LEN(TILE_M, true) + PANEL_LEN(TILE_N, false))

#define PREFETCH_A(is_whole) \
    prefetch_panel(&from_a, &params.a, at_most(k_left, TILE_K), next_a, TILE_M, true, is_whole)
#define STORE_A(stage) store_panel(&from_a, ids, &params.a, next_a, stage, TILE_M, true)
#define PANEL_B(stage) ((stage) + PANEL_LEN(TILE_M, true))
#if QUANTISED
#define PREFETCH_B(is_whole) prefetch_weights(&from_b, &params, at_most(k_left, TILE_K), is_whole)
#define STORE_B(stage, is_whole) store_weights(&from_b, &params, PANEL_B(stage), is_whole)
#define B_HAS_WHOLE_VECTORS true
#else
#define PREFETCH_B(is_whole) \
    prefetch_panel(&from_b, &params.b, at_most(k_left, TILE_K), next_b, TILE_N, false, is_whole)
#define STORE_B(stage, is_whole) \
    store_panel(&from_b, ids, &params.b, next_b, PANEL_B(stage), TILE_N, false)
#define B_HAS_WHOLE_VECTORS has_whole_vectors(&from_b, &params.b, TILE_N, false)
#endif

KERNEL(Input, Input) {
    SHARED_ARRAY(Staged4, stages, STAGES * STAGE_LEN);
    const Ids ids = THIS_THREAD;
    Coord coord = coord_of_tile(&params, ids);
    find_group(&params, &coord, carry);
    const Position position = position_of_thread(ids);
    Accumulators acc;
    clear_accumulators(&acc);

    const Index row_end = ROW_END(&params, &coord);
    Loader from_a =
        start_loader(&params, ids, &coord, &params.a, a, coord.row, row_end, TILE_M, true);
#if GROUPED
    gather_rows(&from_a, &params, &coord, a);
#endif
    Vector next_a[LOADS(TILE_M)];
#if QUANTISED
    WeightsLoader from_b;
    start_weights(&from_b, &params, ids, &coord, b);
#else
    Loader from_b =
        start_loader(&params, ids, &coord, &params.b, b, coord.col, params.n, TILE_N, false);
    Vector next_b[LOADS(TILE_N)];
#endif
    // An unneeded tile sums no terms. PoCL miscompiles a return before a barrier.
    Index k_left = is_unneeded(&params, &coord) ? 0 : k_len(&params, &coord);
    PREFETCH_A(false);
    PREFETCH_B(false);
#if defined(EMULATED_F32)
    // The loops below take whatever terms this leaves.
    emulate(&params, ids, &from_a, &from_b, next_a, next_b, &k_left, (SHARED uint4*)stages, position,
            &acc);
#endif

#if BLOCKED_SUM
    Total totals[THREAD_VECTORS * THREAD_M];
    load_totals(&params, ids, carry, totals, THREAD_VECTORS * THREAD_M);
    uint steps = 0;
#endif

    // With WHOLE_STEPS, the steps that need no masks have a copy of the loop without any branch.
    const bool is_aligned = has_whole_vectors(&from_a, &params.a, TILE_M, true) && B_HAS_WHOLE_VECTORS;
    int stage = 0;
#pragma unroll
    for (int is_whole = WHOLE_STEPS; is_whole >= 0; is_whole--) {
#pragma unroll 1
        for (; is_whole ? is_aligned && k_left >= 2 * TILE_K : k_left > 0;) {
#if defined(NESTS_BLOCKS)
            int steps_left = BLOCK_TERMS / TILE_K - steps % (BLOCK_TERMS / TILE_K);
            steps += steps_left;
#pragma unroll 1
            for (; steps_left > 0 && (is_whole ? k_left >= 2 * TILE_K : k_left > 0); steps_left--)
#endif
            {
                STORE_A(stages + stage);
                STORE_B(stages + stage, is_whole);
                k_left -= TILE_K;
                // A compiler may delay loads to save registers, but not past a barrier.
                if (!is_whole) BARRIER();
                if (is_whole || ALWAYS_PREFETCHES || k_left > 0) {
                    PREFETCH_A(is_whole);
                    PREFETCH_B(is_whole);
                }
                if (is_whole) BARRIER();
                multiply_step(&acc, position, stages + stage, PANEL_B(stages + stage));
#if STAGES == 2
                // No thread refills this stage before all have passed the barrier of the next step.
                stage ^= STAGE_LEN;
#else
                BARRIER();
#endif
            }
#if defined(NESTS_BLOCKS)
            steps -= steps_left;
            if (steps_left == 0) {
                collect_sums(&acc, position, stages);
                // Unrolled, this loop would load many totals at once, each into a register.
#pragma unroll 1
                for (int i = 0; i < THREAD_M; i++) {
#pragma unroll
                    for (int j = 0; j < THREAD_VECTORS; j++) {
                        totals[j * THREAD_M + i] += shift_out(acc.sums[j], THREAD_M);
                    }
                }
#pragma unroll
                for (int i = 0; i < THREAD_VECTORS * THREAD_M; i++) {
                    acc.sums[i / THREAD_M][i % THREAD_M] = (Acc4)(0);
                }
            }
#elif BLOCKED_SUM
            if (++steps % (BLOCK_TERMS / TILE_K) == 0) {
                collect_sums(&acc, position, stages);
#pragma unroll
                for (int j = 0; j < THREAD_VECTORS; j++) {
                    end_block(totals + j * THREAD_M, acc.sums[j], THREAD_M);
                }
            }
#endif
        }
    }
    collect_sums(&acc, position, stages);

#if BLOCKED_SUM
#pragma unroll
    for (int j = 0; j < THREAD_VECTORS; j++) {
        end_chunk(totals + j * THREAD_M, acc.sums[j], THREAD_M);
    }
    if (is_continued(&params)) {
        store_totals(ids, carry, totals, THREAD_VECTORS * THREAD_M);
        return;
    }
#endif

    const Output output = {alpha, beta, c, bias};
    store_tile(&params, &output, &coord, coord.row + first_row(position),
               coord.col + first_col(position), &acc);
}
