// The tile kernel. A workgroup computes TILE_M by TILE_N of C, and each thread THREAD_M by THREAD_N
// of that in registers, as THREAD_VECTORS columns of vectors.
//
// Each step of the main loop multiplies two panels of TILE_K terms out of shared memory, while the
// next two are prefetched into registers. The loader and a multiply step come before this file.

#define STAGE_LEN (PANEL_LEN(TILE_M, true) + PANEL_LEN(TILE_N, false))

#if QUANTISED
#define PREFETCH_B(rows) prefetch_weights(&from_b, &params, rows)
#define STORE_B(panel) store_weights(&from_b, &params, panel)
#else
#define PREFETCH_B(rows) prefetch_panel(&from_b, &params.b, rows, next_b, TILE_N, false)
#define STORE_B(panel) store_panel(&from_b, ids, &params.b, next_b, panel, TILE_N, false)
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
    prefetch_panel(&from_a, &params.a, at_most(k_left, TILE_K), next_a, TILE_M, true);
    PREFETCH_B(at_most(k_left, TILE_K));
#if defined(EMULATED_F32)
    // The loop below takes whatever terms this leaves. With none, it adds one step of zeros.
    emulate(&params, ids, &from_a, &from_b, next_a, next_b, &k_left, (SHARED uint4*)stages, position,
            &acc);
#endif

#if BLOCKED_SUM
    Total totals[THREAD_VECTORS * THREAD_M];
    load_totals(&params, ids, carry, totals, THREAD_VECTORS * THREAD_M);
    uint steps = 0;
#endif

    int stage = 0;
    do {
        SHARED Staged4* panel_a = stages + stage;
        SHARED Staged4* panel_b = panel_a + PANEL_LEN(TILE_M, true);
        store_panel(&from_a, ids, &params.a, next_a, panel_a, TILE_M, true);
        STORE_B(panel_b);
        BARRIER();
        k_left -= TILE_K;
        if (k_left > 0) {
            prefetch_panel(&from_a, &params.a, at_most(k_left, TILE_K), next_a, TILE_M, true);
            PREFETCH_B(at_most(k_left, TILE_K));
        }
        multiply_step(&acc, position, panel_a, panel_b);
#if STAGES == 2
        // No thread refills this stage before all have passed the barrier of the next step.
        stage ^= STAGE_LEN;
#else
        BARRIER();
#endif
#if BLOCKED_SUM
        if (++steps % (BLOCK_TERMS / TILE_K) == 0) {
            collect_sums(&acc, position, stages);
#pragma unroll
            for (int j = 0; j < THREAD_VECTORS; j++) {
                end_block(totals + j * THREAD_M, acc.sums[j], THREAD_M);
            }
        }
#endif
    } while (k_left > 0);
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
