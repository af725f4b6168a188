// The tile kernel's loader. It copies a panel of TILE_K by `width` from global memory into
// registers, from where `store_panel` later takes it to shared memory.

// A thread loads VECTOR_LEN neighbours at once, which is four unless an earlier file has said otherwise.
#if VECTOR_LEN == 4
typedef Input4 Vector;
#define LOAD_WHOLE_VECTOR(from) LOAD_ALIGNED(Input, from)
#define LOAD_MASKED_VECTOR load_inputs_masked
#endif

// The kernels for cooperative matrices are compiled for their operands' layouts.
#if defined(A_IS_COL_MAJOR)
#define IS_COL_MAJOR(operand, is_a) ((is_a) ? A_IS_COL_MAJOR : B_IS_COL_MAJOR)
#else
#define IS_COL_MAJOR(operand, is_a) ((operand)->is_col_major)
#endif

// The vectors in a panel, and those of them that a thread copies.
#define VECTORS(width) (TILE_K * (width) / VECTOR_LEN)
#define LOADS(width) ((VECTORS(width) + THREADS - 1) / THREADS)

// The distance between a thread's vectors: in columns of a column-major operand, or else in rows.
#define COLS_APART (THREADS / (TILE_K / VECTOR_LEN))
#define ROWS_APART(width) (THREADS / ((width) / VECTOR_LEN))

// One thread's state in copying the panels of one operand.
typedef struct {
    const GLOBAL Input* next;
    // The position of the thread's first vector within a panel.
    int row, col;
    // The panel's columns that lie within the operand.
    int cols;
#if GROUPED
    // In A, the offset of each vector from `next`.
    Index skips[LOADS(TILE_M)];
#endif
} Loader;

#if GROUPED
#define VECTOR_AT(i) (loader->next + (is_a ? loader->skips[(i) % LOADS(TILE_M)] : (i) * apart))
#else
#define VECTOR_AT(i) (loader->next + (i) * apart)
#endif

INLINE Loader start_loader(UNIFORM Params* params, Ids ids, const PRIVATE Coord* coord,
                           UNIFORM Operand* operand, const GLOBAL Input* buffer, Index left,
                           Index len, const int width, const bool is_a) {
    const int index = index_in_group(ids), down = TILE_K / VECTOR_LEN, along = width / VECTOR_LEN;
    Loader loader;
    loader.row = IS_COL_MAJOR(operand, is_a) ? index % down * VECTOR_LEN : index / along;
    loader.col = IS_COL_MAJOR(operand, is_a) ? index / down : index % along * VECTOR_LEN;
    loader.cols = at_most(len - left, width);
    const Index row = k_start(params, coord) + loader.row;
    loader.next = buffer + offset_of(operand, coord, row, left + loader.col);
    return loader;
}

#if GROUPED
// Has the loader of A follow the table of rows. With grouped rows, each vector lies in one of them.
INLINE void gather_rows(PRIVATE Loader* loader, UNIFORM Params* params, const PRIVATE Coord* coord,
                        const GLOBAL Input* a) {
    UNIFORM Operand* operand = &params->a;
    loader->next = a + offset_of(operand, coord, coord->first_term + loader->row, 0);
#pragma unroll
    for (int i = 0; i < LOADS(TILE_M); i++) {
        const int col = loader->col + (IS_COL_MAJOR(operand, true) ? i * COLS_APART : 0);
        const Index source = col < loader->cols ? source_row(params, coord, coord->row + col) : 0;
        const Index down = IS_COL_MAJOR(operand, true) ? 0 : i * ROWS_APART(TILE_M);
        loader->skips[i] = source * operand->col_stride + down * operand->row_stride;
    }
}
#endif

// In a narrow panel, which often lies across an edge, the columns beyond it may repeat the last ones.
// The epilogue drops their sums. A wide panel has no registers for the addresses of that.
#define REPEATS_EDGE(width) ((width) < 128)

// Whether each of a panel's vectors can be one aligned load.
INLINE bool has_whole_vectors(const PRIVATE Loader* loader, UNIFORM Operand* operand, const int width,
                              const bool is_a) {
    const bool can_repeat = IS_COL_MAJOR(operand, is_a) || loader->cols % VECTOR_LEN == 0;
    return VECTORS(width) % THREADS == 0 && operand->is_aligned &&
           (REPEATS_EDGE(width) ? can_repeat : loader->cols == width);
}

// Loads from the next panel, of which `rows` lie within k. With `is_whole`, all of them do and it has
// whole vectors.
INLINE void prefetch_panel(PRIVATE Loader* loader, UNIFORM Operand* operand, int rows,
                           PRIVATE Vector* vectors, const int width, const bool is_a,
                           const bool is_whole) {
    const bool down = IS_COL_MAJOR(operand, is_a);
    const Index apart =
        down ? COLS_APART * operand->col_stride : ROWS_APART(width) * operand->row_stride;
    const bool all_threads_copy = VECTORS(width) % THREADS == 0;
    if (is_whole) {
        const int last = loader->cols - (down ? 1 : VECTOR_LEN);
#pragma unroll
        for (int i = 0; i < LOADS(width); i++) {
            const int excess = loader->col + (down ? i * COLS_APART : 0) - last;
            const int back = (GROUPED && is_a) || !REPEATS_EDGE(width) || excess < 0 ? 0 : excess;
            vectors[i] = LOAD_WHOLE_VECTOR(VECTOR_AT(i) - (down ? back * operand->col_stride : back));
        }
    } else if (all_threads_copy && operand->is_aligned && rows == TILE_K && loader->cols == width) {
#pragma unroll
        for (int i = 0; i < LOADS(width); i++) {
            vectors[i] = LOAD_WHOLE_VECTOR(VECTOR_AT(i));
        }
    } else {
        const int rows_left = rows - loader->row, cols_left = loader->cols - loader->col;
        const Index stride = down ? operand->row_stride : operand->col_stride;
#pragma unroll
        for (int i = 0; i < LOADS(width); i++) {
            const bool is_inside =
                down ? i * COLS_APART < cols_left : i * ROWS_APART(width) < rows_left;
            const int count = !is_inside ? 0 : down ? rows_left : cols_left;
            vectors[i] = LOAD_MASKED_VECTOR(VECTOR_AT(i), stride, count, operand->is_aligned);
        }
    }
    loader->next += TILE_K * operand->row_stride;
}
