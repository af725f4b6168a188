// f32 on f16 matrix units, after Ootomo and Yokota (2022). It runs before the tile kernel's own loop.
//
// Each value is scaled by a power of two, and split into `high + low / 2^11`. The products high * high
// are added to f32 sums after every step, because matrix units may truncate. The cross products are
// summed apart, and low * low is dropped.
//
// The scales come from the first panels. The guard lets a step pass only if each of its values is 0
// or lies from 2^-16 to 2^15 when scaled, where the split is within 2^-20 of it. At the first step that
// fails, plain multiply-adds take over the rest of k. docs/precision.md has the analysis.

#define LOW_SCALE 2048.0f

// A row of a panel has the high parts, then the low parts, and then one vector of padding.
#define SPLIT_ROW(width, is_a) ((IS_COL_MAJOR(0, is_a) ? TILE_K : (width)) / 8)
#define SPLIT_PITCH(width, is_a) (2 * SPLIT_ROW(width, is_a) + 1)
#define SPLIT_LEN(width, is_a) ((IS_COL_MAJOR(0, is_a) ? (width) : TILE_K) * SPLIT_PITCH(width, is_a))
#define SPLIT_STAGE_LEN (SPLIT_LEN(TILE_M, true) + SPLIT_LEN(TILE_N, false))

INLINE float largest_of(const PRIVATE float4* vectors, const int len) {
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < len; i++) {
        const float4 sizes = fabs(vectors[i]);
        largest = fmax(fmax(fmax(fmax(largest, sizes.x), sizes.y), sizes.z), sizes.w);
    }
    return largest;
}

// The power that takes the largest value to 2^11. Its limits keep every sum within f32's range.
INLINE int power_for(uint bits_of_largest) {
    const int power = 127 + 11 - (int)(bits_of_largest >> 23u);
    return power < -40 ? -40 : power > 40 ? 40 : power;
}

INLINE uint bits_of_two_to(int power) { return (uint)(127 + power) << 23u; }
INLINE float two_to(int power) { return BIT_CAST(float, bits_of_two_to(power)); }

// Returns whether the guard lets the thread's values pass.
INLINE bool split_panel(Ids ids, const PRIVATE float4* vectors, int power, SHARED uint4* panel,
                        const int width, const bool is_a) {
    const uint index = index_in_group(ids), in_row = 2 * SPLIT_ROW(width, is_a);
    SHARED uint4* row = panel + index / in_row * SPLIT_PITCH(width, is_a);
    uint least = ~0u;
#pragma unroll
    for (int i = 0; i < LOADS(width); i++) {
        // Doubling drops the sign, and subtracting makes a zero the largest. Integers are never flushed.
        const uint4 sizes = BIT_CAST(uint4, vectors[i]) * 2u - 1u;
        least = umin(umin(umin(umin(least, sizes.x), sizes.y), sizes.z), sizes.w);
        const float4 value = vectors[i] * two_to(power);
        // NVIDIA's compiler would drop a conversion to f16 and back, and so the low part.
        const ushort4 high = BIT_CAST(ushort4, OPAQUE(BIT_CAST(uint2, to_f16(value))));
        const ushort4 low = to_f16((value - from_f16(high)) * LOW_SCALE);
        SHARED uint4* own = row + i * (THREADS / in_row) * SPLIT_PITCH(width, is_a);
        ((SHARED ushort4*)own)[index % in_row] = high;
        ((SHARED ushort4*)(own + SPLIT_ROW(width, is_a)))[index % in_row] = low;
    }
    const bool is_small_enough = largest_of(vectors, LOADS(width)) <= two_to(15 - power);
    return is_small_enough && least >= 2u * bits_of_two_to(-16 - power) - 1u;
}

// Fills a stage, and returns whether the guard lets all of it pass.
INLINE bool split_step(Ids ids, const PRIVATE float4* of_a, const PRIVATE float4* of_b, int2 powers,
                       SHARED uint4* stage, SHARED uint* has_failed) {
    const bool a_passes = split_panel(ids, of_a, powers.x, stage, TILE_M, true);
    const bool b_passes = split_panel(ids, of_b, powers.y, stage + SPLIT_LEN(TILE_M, true), TILE_N, false);
    if (!a_passes || !b_passes) ATOMIC_MAX(has_failed, 1u);
    BARRIER();
    return *has_failed == 0u;
}

INLINE void multiply_parts(PRIVATE Matrices* sums, PRIVATE Matrices* cross, Subgroup own,
                           const SHARED uint4* of_a) {
    const SHARED uint4* of_b = of_a + SPLIT_LEN(TILE_M, true);
    const int pitch_a = SPLIT_PITCH(TILE_M, true), pitch_b = SPLIT_PITCH(TILE_N, false);
#pragma unroll
    for (int p = 0; p < TILE_K / MATRIX_K; p++) {
        MatrixOfB high_b[MATRICES_N], low_b[MATRICES_N];
#pragma unroll
        for (int j = 0; j < MATRICES_N; j++) {
            high_b[j] = load_of_b(of_b, pitch_b, own.col, j, p);
            low_b[j] = load_of_b(of_b + SPLIT_ROW(TILE_N, false), pitch_b, own.col, j, p);
        }
#pragma unroll
        for (int i = 0; i < MATRICES_M; i++) {
            const MatrixOfA high_a = load_of_a(of_a, pitch_a, own.row, i, p);
            const MatrixOfA low_a = load_of_a(of_a + SPLIT_ROW(TILE_M, true), pitch_a, own.row, i, p);
#pragma unroll
            for (int j = 0; j < MATRICES_N; j++) {
                const MatrixOfSums step = MULTIPLY_ADD(MatrixOfSums, high_a, high_b[j], (MatrixOfSums)0);
                cross->of[i][j] = MULTIPLY_ADD(MatrixOfSums, low_a, high_b[j], cross->of[i][j]);
                cross->of[i][j] = MULTIPLY_ADD(MatrixOfSums, high_a, low_b[j], cross->of[i][j]);
                sums->of[i][j] = ADD_MATRICES(MatrixOfSums, sums->of[i][j], step);
            }
        }
    }
}

// Leaves the unscaled sums where fma.h has them.
INLINE void join_parts(PRIVATE Matrices* sums, const PRIVATE Matrices* cross, Ids ids, float scale,
                       SHARED uint4* stages, Position position, PRIVATE Accumulators* acc) {
#pragma unroll
    for (int i = 0; i < MATRICES_M * MATRICES_N; i++) {
        PRIVATE MatrixOfSums* sum = &sums->of[i / MATRICES_N][i % MATRICES_N];
        const MatrixOfSums small =
            SCALE_MATRIX(MatrixOfSums, cross->of[i / MATRICES_N][i % MATRICES_N], 1.0f / LOW_SCALE);
        *sum = ADD_MATRICES(MatrixOfSums, *sum, small);
    }
    const int count = MATRICES_M / (THREAD_M / 4);
#pragma unroll
    for (int i = 0; i < THREAD_M; i++) {
        if (i % 4 == 0) spill(sums, subgroup_of_thread(ids), i / 4 * count, count, stages);
        const SHARED float4* row = (SHARED float4*)stages + (first_row(position) + i % 4) * SUMS_PITCH;
#pragma unroll
        for (int j = 0; j < THREAD_VECTORS; j++) {
            acc->sums[j][i] = scale * row[position.col + col_of_sum(j) / 4];
        }
    }
    BARRIER();
}

// Looks at one row of A or column of B in the first panels. Unless it has a value that is neither 0 nor
// a power of two, it may be one-hot. Its products must then be exact, so the first step fails.
INLINE void survey(const SHARED uint* panel, int pitch, int line, int lines, SHARED uint* largest,
                   SHARED uint* has_failed) {
    if (line >= lines) return;
    uint size = 0u, fractions = 0u;
#pragma unroll
    for (int p = 0; p < TILE_K; p++) {
        const uint bits = panel[p * pitch + line] & 0x7fffffffu;
        size = bits > size ? bits : size;
        fractions |= bits & 0x7fffffu;
    }
    ATOMIC_MAX(largest, size);
    if (fractions == 0u) ATOMIC_MAX(has_failed, 1u);
}

// The loaders have prefetched a step, and they have again on return.
INLINE void emulate(UNIFORM Params* params, Ids ids, PRIVATE Loader* from_a, PRIVATE Loader* from_b,
                    PRIVATE float4* next_a, PRIVATE float4* next_b, PRIVATE Index* k_left,
                    SHARED uint4* stages, Position position, PRIVATE Accumulators* acc) {
    // These words are the largest values of A and B, and whether each stage has failed the guard.
    SHARED uint* notes = (SHARED uint*)(stages + 2 * SPLIT_STAGE_LEN);
    SHARED Acc4* first_b = (SHARED Acc4*)stages + PANEL_LEN(TILE_M, true);
    if (index_in_group(ids) < 4) notes[index_in_group(ids)] = 0u;
    store_panel(from_a, ids, &params->a, next_a, (SHARED Acc4*)stages, TILE_M, true);
    store_panel(from_b, ids, &params->b, next_b, first_b, TILE_N, false);
    BARRIER();
    survey((SHARED uint*)stages, PITCH(TILE_M), index_in_group(ids), from_a->cols, notes, notes + 2);
    survey((SHARED uint*)first_b, PITCH(TILE_N), THREADS - 1 - index_in_group(ids), from_b->cols,
           notes + 1, notes + 2);
    BARRIER();
    const int2 powers = {power_for(notes[0]), power_for(notes[1])};

    Matrices sums, cross;
    clear_matrices(&sums);
    clear_matrices(&cross);
    const bool is_aligned = has_whole_vectors(from_a, &params->a, TILE_M, true) &&
                            has_whole_vectors(from_b, &params->b, TILE_N, false);
    int stage = 0;
    bool passes = split_step(ids, next_a, next_b, powers, stages, notes + 2);
#pragma unroll
    for (int is_whole = 1; is_whole >= 0; is_whole--) {
#pragma unroll 1
        for (; passes && (is_whole ? is_aligned && *k_left >= 2 * TILE_K : *k_left > 0);) {
            *k_left -= TILE_K;
            const int rows = at_most(*k_left, TILE_K);
            prefetch_panel(from_a, &params->a, rows, next_a, TILE_M, true, is_whole);
            prefetch_panel(from_b, &params->b, rows, next_b, TILE_N, false, is_whole);
            multiply_parts(&sums, &cross, subgroup_of_thread(ids), stages + stage * SPLIT_STAGE_LEN);
            stage ^= 1;
            passes = split_step(ids, next_a, next_b, powers, stages + stage * SPLIT_STAGE_LEN,
                                notes + 2 + stage);
        }
    }
    join_parts(&sums, &cross, ids, two_to(-powers.x - powers.y), stages, position, acc);
}
