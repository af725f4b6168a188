// The loader of a quantised B for cooperative matrices. It takes the place of ../weights_loader.h.
//
// A thread loads one unit of four rows of the weights, and later decodes it into the panel, where each
// value is rounded to the activations' type. Its four rows lie a quarter of the panel apart, so that
// neighbouring threads write neighbouring rows, whose banks differ.

typedef struct {
    Rows rows;
    // The thread's next unit in the weights, and its place in a panel.
    uint unit, place, quarter;
    // The terms of the loaded unit that lie within k.
    int terms;
    Quad quads[8];
    Factors factors[2];
} WeightsLoader;

INLINE void start_weights(PRIVATE WeightsLoader* loader, UNIFORM Params* params, Ids ids,
                          const PRIVATE Coord* coord, const GLOBAL Input* b) {
    loader->quarter = index_in_group(ids) % THREADS_N;
    loader->place = index_in_group(ids) / THREADS_N;
    // Columns beyond the edge repeat the last ones, whose sums the epilogue drops.
    const int last = (at_most(params->n - coord->col, TILE_N) - 1) / 4;
    const int col = 4 * at_most(loader->quarter, last);
    const GLOBAL uchar* weights = (const GLOBAL uchar*)b + params->b.origin;
    loader->rows = find_rows(params, weights, first_weights(params, coord) + col);
    loader->unit = (uint)k_start(params, coord) / UNIT + loader->place;
}

// Loads from the next panel, of which `rows` lie within k.
INLINE void prefetch_weights(PRIVATE WeightsLoader* loader, UNIFORM Params* params, int rows,
                             const bool is_whole) {
    const uint unit = loader->unit;
    loader->unit += TILE_K / UNIT;
    loader->terms = rows - (int)(loader->place * UNIT);
    if (!is_whole && loader->terms <= 0) return;
#pragma unroll
    for (uint nth = 0; nth < 8u; nth++) loader->quads[nth] = load_quad(params, loader->rows, unit, nth);
    // Each half of a unit may be a group.
#pragma unroll
    for (uint nth = 0; nth < (GROUP_LEN < UNIT ? 2u : 1u); nth++) {
        loader->factors[nth] = load_factors(params, loader->rows, unit * UNIT + nth * UNIT / 2u);
    }
}

#define ROW_OF_QUAD(lane) BIT_CAST(uint2, narrow(MAKE_ACC4(p.lane, q.lane, r.lane, s.lane)))

INLINE void decode_quad(const PRIVATE WeightsLoader* loader, UNIFORM Params* params, const uint nth,
                        PRIVATE uint2* rows) {
    const Quad codes = loader->quads[nth];
    const Factors factors = loader->factors[GROUP_LEN < UNIT ? nth / 4u : 0u];
    const float4 p = decode(params, codes, factors, 0), q = decode(params, codes, factors, 1);
    const float4 r = decode(params, codes, factors, 2), s = decode(params, codes, factors, 3);
    rows[0] = ROW_OF_QUAD(x);
    rows[1] = ROW_OF_QUAD(y);
    rows[2] = ROW_OF_QUAD(z);
    rows[3] = ROW_OF_QUAD(w);
}

INLINE void store_weights(const PRIVATE WeightsLoader* loader, UNIFORM Params* params,
                          SHARED uint4* panel, const bool is_whole) {
    const int apart = THREADS_N * PITCH(TILE_N, false);
    SHARED uint4* first = panel + loader->quarter * PITCH(TILE_N, false) + loader->place * (UNIT / 8);
    if (is_whole || loader->terms > 0) {
#pragma unroll
        for (uint pair = 0; pair < 4u; pair++) {
            uint2 low[4], high[4];
            decode_quad(loader, params, 2u * pair, low);
            decode_quad(loader, params, 2u * pair + 1u, high);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                first[i * apart + pair] = MAKE_UINT4(low[i].x, low[i].y, high[i].x, high[i].y);
            }
        }
    }
    if (is_whole) return;
    // Padding may round to Inf, which would make NaN of the zeros beyond A.
#pragma unroll 1
    for (int word = loader->terms < 0 ? 0 : loader->terms / 2; word < (int)UNIT / 2; word++) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            ((SHARED uint*)(first + i * apart))[word] &= 2 * word < loader->terms ? 0xffffu : 0u;
        }
    }
}
