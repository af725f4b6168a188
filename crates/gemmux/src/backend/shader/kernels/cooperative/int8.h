// The kernel for two int8 operands with one scale for each row. It sums the codes' products exactly in
// 32 bits, and applies the scales once. It takes the place of tile.h.
//
// Each thread copies 16 codes of four rows of each operand, which are four words of the stored layout.

#define CHUNKS (TILE_K / 16)

// Codes are stored with 128 added.
#define OFFSET_OF_CODES 0x80808080u

typedef struct {
    Rows rows;
    uint4 words[4];
} CodesLoader;

// Rows beyond the edge repeat the last ones, whose sums the epilogue drops.
INLINE void start_codes(PRIVATE CodesLoader* loader, UNIFORM Params* params, Ids ids,
                        const GLOBAL uchar* codes, Index first, Index len) {
    const Index row = MIN_LONG(first + 4 * (index_in_group(ids) / CHUNKS), (len - 1) / 4 * 4);
    loader->rows = find_rows(params, codes, row);
}

// Beyond k it loads the first codes again, because a branch would delay the loads.
INLINE void prefetch_codes(PRIVATE CodesLoader* loader, int position, int k) {
    const int word = position < k ? position / 4 : 0;
#pragma unroll
    for (int i = 0; i < 4; i++) loader->words[i] = load_words(loader->rows, 0, word + i);
}

INLINE void store_row(SHARED uint4* to, uint4 codes) {
    to[0] = codes;
    // Matrices with 8 terms have a vector each, because a load can't start within one.
    if (TERMS_IN_VECTOR == 8) to[1] = MAKE_UINT4(codes.z, codes.w, 0u, 0u);
}

// `terms` of the thread's 16 lie within k.
INLINE void store_codes(const PRIVATE CodesLoader* loader, Ids ids, int terms, SHARED uint4* panel) {
    uint4 words[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int kept = terms - 4 * i;
        const uint mask = kept >= 4 ? ~0u : kept <= 0 ? 0u : (1u << 8 * kept) - 1u;
        words[i] = (loader->words[i] ^ OFFSET_OF_CODES) & mask;
    }
    const uint index = index_in_group(ids), pitch = PITCH(TILE_M, true);
    SHARED uint4* first = panel + index / CHUNKS * 4 * pitch + index % CHUNKS * (16 / TERMS_IN_VECTOR);
    store_row(first, MAKE_UINT4(words[0].x, words[1].x, words[2].x, words[3].x));
    store_row(first + pitch, MAKE_UINT4(words[0].y, words[1].y, words[2].y, words[3].y));
    store_row(first + 2 * pitch, MAKE_UINT4(words[0].z, words[1].z, words[2].z, words[3].z));
    store_row(first + 3 * pitch, MAKE_UINT4(words[0].w, words[1].w, words[2].w, words[3].w));
}

// The order keeps the middle product within range if the last one is.
INLINE float4 scaled(float4 sum, float4 one, float4 other) {
    const float4 sides = (fabs(one) - 1.0f) * (fabs(other) - 1.0f);
    return select(sum * one * other, sum * (one * other), sides < 0.0f);
}

KERNEL(uchar, Input) {
    SHARED_ARRAY(uint4, panel_a, 2 * PANEL_LEN(TILE_M, true));
    SHARED uint4* panel_b = panel_a + PANEL_LEN(TILE_M, true);
    const Ids ids = THIS_THREAD;
    const Coord coord = coord_of_tile(&params, ids);
    const Position position = position_of_thread(ids);
    const GLOBAL uchar* of_a = a + params.a.origin;
    const GLOBAL uchar* of_b = (const GLOBAL uchar*)b + params.b.origin;
    Accumulators acc;
    clear_accumulators(&acc);
    CodesLoader from_a, from_b;
    start_codes(&from_a, &params, ids, of_a, coord.row, params.m);
    start_codes(&from_b, &params, ids, of_b, coord.col, params.n);
    const int k = (int)params.k, own = index_in_group(ids) % CHUNKS * 16;
    prefetch_codes(&from_a, own, k);
    prefetch_codes(&from_b, own, k);

#pragma unroll 1
    for (int start = 0; start < k; start += TILE_K) {
        // Zeros in one operand are enough to cancel the padding of both.
        store_codes(&from_a, ids, k - start - own, panel_a);
        store_codes(&from_b, ids, 16, panel_b);
        prefetch_codes(&from_a, start + TILE_K + own, k);
        prefetch_codes(&from_b, start + TILE_K + own, k);
        BARRIER();
        multiply_step(&acc, position, panel_a, panel_b);
        BARRIER();
    }
    collect_sums(&acc, position, panel_a);

    const Index row = coord.row + first_row(position), col = coord.col + first_col(position);
    if (col >= params.n) return;
    const float4 scales = load_scalars(find_rows(&params, of_b, col), params.weights.scales, AS_F32, 0);
#pragma unroll
    for (int i = 0; i < THREAD_M; i++) {
        const Index own_row = MIN_LONG(row + row_of_sum(i), params.m - 1);
        const GLOBAL uchar* section = find_rows(&params, of_a, own_row).tile + params.weights.scales;
        acc.sums[0][i] = scaled(acc.sums[0][i], ((const GLOBAL float*)section)[own_row & 15], scales);
    }
    const Output output = {alpha, beta, c, bias};
    store_tile(&params, &output, &coord, row, col, &acc);
}
