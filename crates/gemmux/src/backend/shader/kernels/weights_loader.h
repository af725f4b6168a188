// The tile kernel's loader for a quantised B whose columns are not permuted. It leaves the same
// panels in shared memory as panel.h does.
//
// A thread decodes one quad of four rows of the weights, which is 4 by 4 of a panel. Neighbouring
// threads take neighbouring rows.

#if TILE_K * TILE_N > 16 * THREADS
#error "the panel has more quads than there are threads"
#endif

typedef struct {
    Rows rows;
    // The position along k of the thread's next quad.
    uint position;
    // The thread's corner within a panel, and whether that column lies within B.
    int row, col, is_inside;
    Acc4 values[4];
} WeightsLoader;

INLINE void start_weights(PRIVATE WeightsLoader* loader, UNIFORM Params* params, Ids ids,
                          const PRIVATE Coord* coord, const GLOBAL Input* b) {
    const int index = index_in_group(ids);
    loader->row = index / (TILE_N / 4) * 4;
    loader->col = index % (TILE_N / 4) * 4;
    loader->is_inside = coord->col + loader->col < params->n;
    const GLOBAL uchar* weights = (const GLOBAL uchar*)b + params->b.origin;
    loader->rows = find_rows(params, weights, first_weights(params, coord) + loader->col);
    loader->position = (uint)k_start(params, coord) + loader->row;
}

// Decodes from the next panel, of which `rows` lie within k.
INLINE void prefetch_weights(PRIVATE WeightsLoader* loader, UNIFORM Params* params, int rows,
                             const bool is_whole) {
    const uint position = loader->position;
    loader->position += TILE_K;
#pragma unroll
    for (int i = 0; i < 4; i++) loader->values[i] = (Acc4)(0);
    if (!loader->is_inside || loader->row >= rows) return;
    const Quad codes = load_quad(params, loader->rows, position / UNIT, position / 4u % 8u);
    const Factors factors = load_factors(params, loader->rows, position);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (loader->row + i < rows) loader->values[i] = decode(params, codes, factors, i);
    }
}

INLINE void store_weights(const PRIVATE WeightsLoader* loader, UNIFORM Params* params,
                          SHARED Acc4* panel, const bool is_whole) {
    if (loader->row >= TILE_K) return;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        panel[((loader->row + i) * PITCH(TILE_N) + loader->col) / 4] = loader->values[i];
    }
}
