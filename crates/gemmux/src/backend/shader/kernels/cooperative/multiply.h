// The tile kernel's multiply step on cooperative matrices. It takes the place of fma.h.

// Within the shared memory that devices allow, one long step beats two short ones.
#define STAGES 1

typedef uint4 Staged4;

// Each row of a panel has one vector of padding, which spreads a matrix's rows over the banks.
#define RUNS_ALONG_K(is_a) ((is_a) ? A_IS_COL_MAJOR : B_IS_COL_MAJOR)
#define PITCH(width, is_a) ((RUNS_ALONG_K(is_a) ? TILE_K : (width)) / TERMS_IN_VECTOR + 1)
#define PANEL_LEN(width, is_a) ((RUNS_ALONG_K(is_a) ? (width) : TILE_K) * PITCH(width, is_a))

// In the epilogue, neighbouring threads have neighbouring vectors of a row.
#define THREADS_N (TILE_N / 4)
#define THREADS_M (THREADS / THREADS_N)

typedef struct {
    Matrices matrices;
    Acc4 sums[1][THREAD_M];
} Accumulators;

typedef struct {
    Subgroup subgroup;
    int row, col;
} Position;

INLINE Position position_of_thread(Ids ids) {
    const uint index = index_in_group(ids);
    const Position position = {subgroup_of_thread(ids), index / THREADS_N, index % THREADS_N};
    return position;
}

INLINE int first_row(Position position) { return position.row; }
INLINE int first_col(Position position) { return 4 * position.col; }
INLINE int row_of_sum(int i) { return i * THREADS_M; }
INLINE int col_of_sum(int j) { return 0; }

INLINE void clear_accumulators(PRIVATE Accumulators* acc) { clear_matrices(&acc->matrices); }

INLINE void multiply_step(PRIVATE Accumulators* acc, Position position, const SHARED uint4* panel_a,
                          const SHARED uint4* panel_b) {
    const Subgroup own = position.subgroup;
#pragma unroll
    for (int p = 0; p < TILE_K / MATRIX_K; p += SLICES) {
        MatrixOfB of_b[MATRICES_N];
#pragma unroll
        for (int j = 0; j < MATRICES_N; j++) {
            of_b[j] = load_of_b(panel_b, PITCH(TILE_N, false), own.col, j, own.slice + p);
        }
#pragma unroll
        for (int i = 0; i < MATRICES_M; i++) {
            const MatrixOfA of_a = load_of_a(panel_a, PITCH(TILE_M, true), own.row, i, own.slice + p);
#pragma unroll
            for (int j = 0; j < MATRICES_N; j++) {
                PRIVATE MatrixOfSums* sums = &acc->matrices.of[i][j];
                *sums = MULTIPLY_ADD(MatrixOfSums, of_a, of_b[j], *sums);
            }
        }
    }
}

INLINE SUM_VECTOR load_sums(const SHARED uint4* row, int col) {
#if QUANTISED && defined(HALVES)
    // weights.h has put the four columns of a vector a quarter of the tile apart.
    const SHARED Acc* first = (const SHARED Acc*)row + col;
    return MAKE_ACC4(first[0], first[THREADS_N], first[2 * THREADS_N], first[3 * THREADS_N]);
#else
    return BIT_CAST(SUM_VECTOR, row[col]);
#endif
}

// Moves the matrices into `sums` through the stages, and adds up the slices.
INLINE void collect_sums(PRIVATE Accumulators* acc, Position position, SHARED uint4* stages) {
    const int rows = SUBGROUPS_M * MATRIX_M;
#pragma unroll
    for (int i = 0; i < MATRICES_M; i++) {
        spill(&acc->matrices, position.subgroup, i, 1, stages);
#pragma unroll
        for (int row = 0; row < rows; row += THREADS_M) {
            const SHARED uint4* first = stages + position.row * SUMS_PITCH + row * SUMS_PITCH;
            SUM_VECTOR sum = load_sums(first, position.col);
#pragma unroll
            for (int slice = 1; slice < SLICES; slice++) {
                sum += load_sums(first + slice * rows * SUMS_PITCH, position.col);
            }
            acc->sums[0][(i * rows + row) / THREADS_M] = CONVERT(float4, sum);
        }
    }
    clear_accumulators(acc);
    // After a block of k, the loader fills a stage again.
    if (BLOCKED_SUM) BARRIER();
}
