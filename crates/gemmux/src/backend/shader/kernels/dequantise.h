// The decoding pass. It writes `m` by `n` of the quantised weights `a` to the dense array `c`.
//
// Each thread takes four columns of four rows. Neighbouring threads write neighbouring columns,
// because the target has most of the bytes.

KERNEL(uchar, Input) {
    const Ids ids = THIS_THREAD;
    const Index number = params.first_group * THREADS + (Index)index_in_grid(ids);
    const Coord coord = coord_of_micro_tile(&params, number, 4);
    if (coord.part != 0) return;
    const GLOBAL uchar* weights = a + params.a.origin;
    const GLOBAL uint* positions = (const GLOBAL uint*)(weights + params.weights.header_bytes / 2);
    // The rectangle may start at any row, but the decoder only at every fourth.
    const Index top = coord.row - params.weights.first_row % 4;
    const Rows rows = find_rows(&params, weights, params.weights.first_row + top);
    const int count = at_most(params.n - coord.col, 4);

    float4 p = (float4)(0.0f), q = p, r = p, s = p;
    Quad codes;
    Factors factors;
    uint held = ~0u;
#pragma unroll 1
    for (int i = 0; i < 4; i++) {
        const uint col = (uint)(params.weights.first_col + coord.col) + (i < count ? i : 0);
        const uint position = params.weights.header_bytes == 0 ? col : positions[col];
        if (position / 4u != held) {
            held = position / 4u;
            codes = load_quad(&params, rows, position / UNIT, held % 8u);
            factors = load_factors(&params, rows, position);
        }
        p = q;
        q = r;
        r = s;
        s = decode(&params, codes, factors, position % 4u);
    }

    const Acc4 values[4] = {MAKE_ACC4(p.x, q.x, r.x, s.x), MAKE_ACC4(p.y, q.y, r.y, s.y),
                            MAKE_ACC4(p.z, q.z, r.z, s.z), MAKE_ACC4(p.w, q.w, r.w, s.w)};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (top + i < 0 || top + i >= params.m) continue;
        GLOBAL Input* to = c + offset_of(&params.c, &coord, top + i, coord.col);
        store_inputs_masked(to, 1, count, params.c.is_aligned, narrow(values[i]));
    }
}
