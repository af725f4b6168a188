// A workgroup's tile of C: where it lies, and how its sums are stored.

// Tiles are numbered down bands of this many rows, so that those that run together share panels in
// the cache.
#define BAND 8

INLINE Coord coord_of_tile(UNIFORM Params* params, Ids ids) {
    Index matrix = group_number(params, ids);
    Index band = div_mod(&matrix, params->tiles_m * params->tiles_n);
    Index col = div_mod(&band, BAND * params->tiles_n);
    const Index row = band * BAND + div_mod(&col, at_most(params->tiles_m - band * BAND, BAND));
    return coord_in_batch(params, row * TILE_M, col * TILE_N, matrix);
}

// Whether the whole tile lies outside the triangle that is needed.
INLINE bool is_unneeded(UNIFORM Params* params, const PRIVATE Coord* coord) {
    const int down = params->block_rows_log, along = params->block_cols_log;
    if (params->triangle > 0) return coord->col >> along > (coord->row + TILE_M - 1) >> down;
    return params->triangle < 0 && coord->row >> down > (coord->col + TILE_N - 1) >> along;
}

// `row` and `col` are those of the thread's first sum in C.
INLINE void store_tile(UNIFORM Params* params, const PRIVATE Output* output,
                       const PRIVATE Coord* coord, Index row, Index col,
                       PRIVATE Accumulators* acc) {
    if (only_scales(params)) {
        const int rows = at_most(params->m - row, TILE_M), cols = at_most(params->n - col, TILE_N);
        const Index first = offset_in_c(params, coord, row, col);
#pragma unroll
        for (int i = 0; i < THREAD_M; i++) {
            if (row_of_sum(i) >= rows) continue;
#pragma unroll
            for (int j = 0; j < THREAD_VECTORS; j++) {
                const Index offset = first + row_of_sum(i) * params->c.row_stride +
                                    col_of_sum(j) * params->c.col_stride;
                store_masked(&params->c, output->c, offset, cols - col_of_sum(j),
                             output->alpha * acc->sums[j][i]);
            }
        }
        return;
    }
#pragma unroll 1
    for (int i = 0; i < THREAD_M; i++) {
#pragma unroll
        for (int j = 0; j < THREAD_VECTORS; j++) {
            apply_epilogue(params, output, coord, row + row_of_sum(i), col + col_of_sum(j),
                           shift_out(acc->sums[j], THREAD_M));
        }
    }
}
