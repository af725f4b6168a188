// The tile kernel's panels in shared memory. Whatever the operand's layout, a panel has one row for
// each k, and zeros beyond the operand's edges. weights_loader.h makes the same panels.

// A panel has the accumulator's type, unless matrix units take the input as it is. Each row has 16
// bytes of padding or more, which spreads the writes of a transposing copy over the banks.
#if STAGES_INPUT
typedef Input Staged;
typedef Input4 Staged4;
#define TO_STAGED(vector) (vector)
#define PITCH(width) ((width) + 8)
#else
typedef Acc Staged;
typedef Acc4 Staged4;
#define TO_STAGED widen
#define PITCH(width) ((width) + 4)
#endif

// The size of a panel, in `Staged4`.
#define PANEL_LEN(width, is_a) (TILE_K * PITCH(width) / 4)

INLINE void store_panel(const PRIVATE Loader* loader, Ids ids, UNIFORM Operand* operand,
                        const PRIVATE Input4* vectors, SHARED Staged4* panel, const int width,
                        const bool is_a) {
    if (TILE_K * width / 4 < THREADS && index_in_group(ids) >= (size_t)(TILE_K * width / 4)) return;
    SHARED Staged* first = (SHARED Staged*)panel + loader->row * PITCH(width) + loader->col;
    if (IS_COL_MAJOR(operand, is_a)) {
#pragma unroll
        for (int i = 0; i < LOADS(width); i++) {
            const Staged4 value = TO_STAGED(vectors[i]);
            SHARED Staged* to = first + i * COLS_APART;
            to[0] = value.x;
            to[PITCH(width)] = value.y;
            to[2 * PITCH(width)] = value.z;
            to[3 * PITCH(width)] = value.w;
        }
    } else {
#pragma unroll
        for (int i = 0; i < LOADS(width); i++) {
            *(SHARED Staged4*)(first + i * ROWS_APART(width) * PITCH(width)) =
                TO_STAGED(vectors[i]);
        }
    }
}
