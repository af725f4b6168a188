// Cooperative matrices, which the threads of a subgroup hold and multiply together.
//
// The subgroups stand in a grid of SUBGROUPS_M by SUBGROUPS_N by SLICES, and take the tile's matrices
// in turn along each axis. Which thread holds which element is the device's secret, so the sums reach
// the epilogue through shared memory.

typedef MATRIX_OF_A(ELEMENT, MATRIX_M, MATRIX_K) MatrixOfA;
typedef MATRIX_OF_B(ELEMENT, MATRIX_K, MATRIX_N) MatrixOfB;
typedef MATRIX_OF_SUMS(SUM, MATRIX_M, MATRIX_N) MatrixOfSums;

// The matrices of sums that one subgroup holds.
#define MATRICES_M (TILE_M / MATRIX_M / SUBGROUPS_M)
#define MATRICES_N (TILE_N / MATRIX_N / SUBGROUPS_N)

// A row of sums in shared memory has this many vectors of 16 bytes, of which one is padding.
#define SUMS_PITCH (TILE_N / 4 + 1)

typedef struct {
    MatrixOfSums of[MATRICES_M][MATRICES_N];
} Matrices;

// A subgroup's place in the grid.
typedef struct {
    int row, col, slice;
} Subgroup;

INLINE Subgroup subgroup_of_thread(Ids ids) {
    const uint index = subgroup_index(ids);
    const Subgroup subgroup = {index / SUBGROUPS_N % SUBGROUPS_M, index % SUBGROUPS_N,
                               SLICES == 1 ? 0 : index / (SUBGROUPS_M * SUBGROUPS_N)};
    return subgroup;
}

INLINE void clear_matrices(PRIVATE Matrices* matrices) {
#pragma unroll
    for (int i = 0; i < MATRICES_M * MATRICES_N; i++) {
        matrices->of[i / MATRICES_N][i % MATRICES_N] = (MatrixOfSums)0;
    }
}

// A panel keeps its operand's layout, as rows of `pitch` vectors of 16 bytes. The matrix starts at the
// subgroup's `nth` row of A or column of B, and at matrix `step` along k.
#define DEFINE_LOAD(T, name, is_col_major, is_a, len, subgroups)                                    \
    INLINE T name(const SHARED uint4* panel, int pitch, int subgroup, int nth, int step) {          \
        const int down = is_col_major ? len * pitch : len / TERMS_IN_VECTOR;                        \
        const int along = is_col_major ? MATRIX_K / TERMS_IN_VECTOR : MATRIX_K * pitch;             \
        const SHARED uint4* first = panel + subgroup * down + step * along + nth * subgroups * down; \
        return LOAD_MATRIX(T, first, is_col_major != is_a, pitch);                                  \
    }

DEFINE_LOAD(MatrixOfA, load_of_a, A_IS_COL_MAJOR, true, MATRIX_M, SUBGROUPS_M)
DEFINE_LOAD(MatrixOfB, load_of_b, B_IS_COL_MAJOR, false, MATRIX_N, SUBGROUPS_N)

// Writes `count` of each subgroup's rows of matrices, from its `first`, which together are neighbouring
// rows of the tile. Each slice has rows of its own.
INLINE void spill(const PRIVATE Matrices* matrices, Subgroup subgroup, const int first,
                  const int count, SHARED uint4* sums) {
    const int row = (subgroup.slice * count * SUBGROUPS_M + subgroup.row) * MATRIX_M;
    SHARED uint4* corner = sums + row * SUMS_PITCH + subgroup.col * (MATRIX_N / 4);
    BARRIER();
#pragma unroll
    for (int i = 0; i < count; i++) {
#pragma unroll
        for (int j = 0; j < MATRICES_N; j++) {
            const int offset = i * SUBGROUPS_M * MATRIX_M * SUMS_PITCH + j * SUBGROUPS_N * MATRIX_N / 4;
            STORE_MATRIX(corner + offset, matrices->of[first + i][j], SUMS_PITCH);
        }
    }
    BARRIER();
}
