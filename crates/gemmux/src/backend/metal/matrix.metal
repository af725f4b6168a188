// The tile kernel's multiply step on `simdgroup_matrix`, which Apple7 and later GPUs have. It takes
// the place of shader/kernels/fma.h.
//
// Each SIMD group of 32 threads computes SIMD_M by SIMD_N of the tile, as 8x8 matrices. Metal
// doesn't say which lane holds which element, so the sums reach the epilogue through shared memory.

// A second stage would halve the threadgroups that fit in a core's shared memory.
#define STAGES 1

#define SIMD_M (8 * THREAD_M)
#define SIMD_N (4 * THREAD_N)

// Products of halves are summed in floats too.
#if STAGES_INPUT
typedef half Element;
typedef simdgroup_half8x8 Fragment;
#else
typedef float Element;
typedef simdgroup_float8x8 Fragment;
#endif

typedef struct {
    simdgroup_float8x8 mma[SIMD_M / 8][SIMD_N / 8];
    Acc4 sums[THREAD_VECTORS][THREAD_M];
} Accumulators;

// The SIMD group's corner in the tile, and the thread's indices.
typedef struct {
    int row, col, simd, lane;
} Position;

INLINE Position position_of_thread(Ids ids) {
    const int simd = ids.simd, lane = ids.lane, across = TILE_N / SIMD_N;
    const Position position = {simd / across * SIMD_M, simd % across * SIMD_N, simd, lane};
    return position;
}

// Four lanes share each row of an 8x16 piece of the sums.
INLINE int first_row(Position position) { return position.row + position.lane / 4; }
INLINE int first_col(Position position) { return position.col + position.lane % 4 * 4; }
INLINE int row_of_sum(int i) { return 8 * i; }
INLINE int col_of_sum(int j) { return 16 * j; }

INLINE void clear_accumulators(thread Accumulators* acc) {
#pragma unroll
    for (int i = 0; i < SIMD_M / 8; i++) {
#pragma unroll
        for (int j = 0; j < SIMD_N / 8; j++) {
            acc->mma[i][j] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
        }
    }
}

INLINE void multiply_step(thread Accumulators* acc, Position position,
                          const threadgroup Staged4* panel_a, const threadgroup Staged4* panel_b) {
    const threadgroup Element* a = (const threadgroup Element*)panel_a + position.row;
    const threadgroup Element* b = (const threadgroup Element*)panel_b + position.col;
    const ulong2 origin = ulong2(0, 0);
#pragma unroll
    for (int p = 0; p < TILE_K; p += 8) {
        Fragment of_a, of_b[SIMD_N / 8];
#pragma unroll
        for (int j = 0; j < SIMD_N / 8; j++) {
            simdgroup_load(of_b[j], b + p * PITCH(TILE_N) + 8 * j, PITCH(TILE_N), origin, false);
        }
#pragma unroll
        for (int i = 0; i < SIMD_M / 8; i++) {
            simdgroup_load(of_a, a + p * PITCH(TILE_M) + 8 * i, PITCH(TILE_M), origin, true);
#pragma unroll
            for (int j = 0; j < SIMD_N / 8; j++) {
                simdgroup_multiply_accumulate(acc->mma[i][j], of_a, of_b[j], acc->mma[i][j]);
            }
        }
    }
}

// Moves the matrices into `sums`, 8 rows at a time, through the stage that was just multiplied.
INLINE void collect_sums(thread Accumulators* acc, Position position, threadgroup Staged4* stage) {
    static_assert(THREADS / 32 * 8 * SIMD_N * sizeof(float) <=
                      TILE_K * (PITCH(TILE_M) + PITCH(TILE_N)) * sizeof(Staged),
                  "the stage is too small for the sums");
    threadgroup Acc4* strip = (threadgroup Acc4*)stage + position.simd * (8 * SIMD_N / 4);
#pragma unroll
    for (int i = 0; i < THREAD_M; i++) {
#pragma unroll
        for (int j = 0; j < SIMD_N / 8; j++) {
            simdgroup_store(acc->mma[i][j], (threadgroup float*)strip + 8 * j, SIMD_N);
        }
        simdgroup_barrier(mem_flags::mem_threadgroup);
#pragma unroll
        for (int j = 0; j < THREAD_VECTORS; j++) {
            acc->sums[j][i] = strip[position.lane / 4 * (SIMD_N / 4) + 4 * j + position.lane % 4];
        }
        simdgroup_barrier(mem_flags::mem_threadgroup);
    }
    clear_accumulators(acc);
    // After a block of k, the loader fills the stage again.
    if (BLOCKED_SUM) BARRIER();
}
