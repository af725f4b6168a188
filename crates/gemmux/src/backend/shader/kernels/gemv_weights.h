// The GEMV kernel's step for a quantised B, which is decoded in registers. The four columns of a
// micro-tile are four rows of the weights, so each load of codes has 16 bytes.
//
// `a` is the start of the micro-tile's first row of A. Rows beyond the last repeat it, and the
// epilogue drops their sums.

// `weights` starts with the column that each position holds, if they are permuted.
INLINE Index offset_of_term(UNIFORM Params* params, const GLOBAL uchar* weights, uint position) {
    const uint col = IS_PERMUTED ? ((const GLOBAL uint*)weights)[position] : position;
    return (Index)col * params->a.row_stride;
}

INLINE Index offset_of_row(UNIFORM Params* params, int rows, int row) {
    return (row < rows ? row : rows - 1) * params->a.col_stride;
}

// Loads the four activations of each row that a quad of weights multiplies.
INLINE void load_terms(UNIFORM Params* params, const GLOBAL Input* a, int rows,
                       const GLOBAL uchar* weights, uint position, const bool is_aligned,
                       PRIVATE Input4* terms) {
    if (is_aligned) {
#pragma unroll
        for (int i = 0; i < TILE_M; i++) {
            terms[i] = LOAD_ALIGNED(Input, a + offset_of_row(params, rows, i) + position);
        }
        return;
    }
#pragma unroll
    for (int i = 0; i < TILE_M; i++) {
        const GLOBAL Input* row = a + offset_of_row(params, rows, i);
        terms[i].x = row[offset_of_term(params, weights, position)];
        terms[i].y = row[offset_of_term(params, weights, position + 1u)];
        terms[i].z = row[offset_of_term(params, weights, position + 2u)];
        terms[i].w = row[offset_of_term(params, weights, position + 3u)];
    }
}

// All loads of weights come before the first use, so that their latencies overlap.
INLINE void multiply_unit(UNIFORM Params* params, const GLOBAL Input* a, int rows,
                          const GLOBAL uchar* weights, Rows of_b, uint unit, const bool is_aligned,
                          PRIVATE Acc4* sums) {
    Quad quads[8];
#pragma unroll
    for (uint nth = 0; nth < 8u; nth++) quads[nth] = load_quad(params, of_b, unit, nth);
    // Each half of a unit may be a group.
    Factors factors[2];
    factors[0] = load_factors(params, of_b, unit * UNIT);
    factors[1] = factors[0];
    if (GROUP_LEN < UNIT) factors[1] = load_factors(params, of_b, unit * UNIT + UNIT / 2u);

#pragma unroll
    for (uint nth = 0; nth < 8u; nth++) {
        Input4 terms[TILE_M];
        load_terms(params, a, rows, weights, unit * UNIT + 4u * nth, is_aligned, terms);
        Acc4 values[4];
#pragma unroll
        for (int p = 0; p < 4; p++) values[p] = decode(params, quads[nth], factors[nth / 4], p);
#pragma unroll
        for (int i = 0; i < TILE_M; i++) {
            const Acc4 row = widen(terms[i]);
            sums[i] += row.x * values[0];
            sums[i] += row.y * values[1];
            sums[i] += row.z * values[2];
            sums[i] += row.w * values[3];
        }
    }
}

// Adds the terms of one unit. A last unit with padding goes term by term, to stay within A.
INLINE void multiply_weights(UNIFORM Params* params, const GLOBAL Input* a, int rows,
                             const GLOBAL uchar* weights, Rows of_b, uint unit, uint terms,
                             PRIVATE Acc4* sums) {
    if (terms == UNIT) {
        // A branch within the unit would make each load of activations wait for the last.
        if (!IS_PERMUTED && params->a.is_aligned) {
            multiply_unit(params, a, rows, weights, of_b, unit, true, sums);
        } else {
            multiply_unit(params, a, rows, weights, of_b, unit, false, sums);
        }
        return;
    }
#pragma unroll 1
    for (uint term = 0; term < terms; term++) {
        const uint position = unit * UNIT + term;
        const Acc4 values = decode(params, load_quad(params, of_b, unit, term / 4u),
                                   load_factors(params, of_b, position), term % 4u);
        const Index offset = offset_of_term(params, weights, position);
#pragma unroll
        for (int i = 0; i < TILE_M; i++) {
            sums[i] += widen((Input4)(a[offset_of_row(params, rows, i) + offset])) * values;
        }
    }
}
