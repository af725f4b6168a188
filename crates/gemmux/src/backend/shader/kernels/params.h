// The argument block, and the numbering of tiles. The structs mirror those of params/.
//
// Sizes, strides and the epilogue are all run-time values, so one program serves every product.

// `Index` is the dialect's type for sizes and offsets. The host gives each in 64 bits, of which
// `WIDE` may declare the upper half as padding.

// The layout of an operand, in elements. A is given transposed, so both A and B have k rows.
typedef struct {
    Index WIDE(origin), WIDE(row_stride), WIDE(col_stride), WIDE(inner_stride), WIDE(outer_stride);
    // Whether vectors go down the columns, instead of along the rows.
    int is_col_major;
    // Whether each vector is contiguous, and aligned for one access.
    int is_aligned;
    // Whether the elements have the accumulator's type.
    int has_acc_type;
    int is_read;
} Operand;

// Where the parts of quantised weights are. The operand's origin is in bytes.
typedef struct {
    // The corner of the rectangle that the decoding pass writes.
    Index WIDE(first_row), WIDE(first_col);
    Index WIDE(header_bytes), WIDE(tile_bytes);
    // The offsets in bytes of a tile's sections.
    uint scales, super_scales, offsets, super_offsets, escapes;
    // The values of decoder.h's macros, for the program that serves every encoding.
    uint decoding[10];
    uint unused;
} Weights;

// The arguments of combine.h. gpu/combine.rs explains them.
typedef struct {
    uint imaginary[4];
    int band[2];
    uint steps, unused;
} Combining;

// The arguments of groups.h.
typedef struct {
    int count;
    // Whether the offsets cut k instead of the rows, and whether the rows of C have indices.
    int cuts_terms, scatters;
    // Where the gate's sums start in the workspace, or 0 if this launch applies none.
    int gate_start;
} Grouping;

typedef struct {
    Operand a, b, c, bias;
    Index WIDE(m), WIDE(n), WIDE(k);
    // A tile's number is made of these five indices, of which the first counts fastest.
    Index WIDE(tiles_n), WIDE(tiles_m), WIDE(inner_len), WIDE(outer_len), WIDE(parts);
    // Each part of split-K sums `part_len` terms, into a C of its own.
    Index WIDE(part_len), WIDE(part_stride);
    Index WIDE(first_group);
    // With BLOCKED_SUM, a launch sums only this chunk of each part.
    Index WIDE(chunk_start), WIDE(chunk_len);
    // The threads that share a tile. It is a power of two.
    int lanes;
    int activation;
    Weights weights;
    Combining combining;
    // It is 1 if only the lower triangle of C is needed, and -1 for the upper. The triangle is made
    // of blocks whose rows and columns are 2 to these powers.
    int triangle, block_rows_log, block_cols_log, unused;
    Grouping grouping;
} Params;

// The coordinates of a tile: its corner in C, its indices in the batch, and its part of k.
typedef struct {
    Index row, col, inner, outer, part;
#if GROUPED
    // Its group's last row and terms, and whether that is the rows after the last offset.
    Index row_end, first_term, terms;
    bool is_spare;
    const GLOBAL Acc* workspace;
#endif
} Coord;

INLINE Index group_number(UNIFORM Params* params, Ids ids) {
    return params->first_group + (Index)group_index(ids);
}

// Divides `number` by `len` in place, and returns the remainder.
INLINE Index div_mod(PRIVATE Index* number, Index len) {
    if (len == 1) return 0;
    // GPUs divide in software, and 64 bits take several times as long as 32.
    const bool is_short = FITS_32_BITS(*number | len);
    const Index quotient = is_short ? (Index)((uint)*number / (uint)len) : *number / len;
    const Index rest = *number - quotient * len;
    *number = quotient;
    return rest;
}

// A number beyond the last tile gives a part beyond the last.
INLINE Coord coord_in_batch(UNIFORM Params* params, Index row, Index col, Index matrix) {
    Coord coord;
    coord.row = row;
    coord.col = col;
    coord.inner = div_mod(&matrix, params->inner_len);
    coord.outer = div_mod(&matrix, params->outer_len);
    coord.part = matrix;
    return coord;
}

// Micro-tiles have `rows` by 4 elements, and are numbered along the rows of C.
INLINE Coord coord_of_micro_tile(UNIFORM Params* params, Index number, int rows) {
    const Index col = div_mod(&number, params->tiles_n) * 4;
    const Index row = div_mod(&number, params->tiles_m) * rows;
    return coord_in_batch(params, row, col, number);
}

INLINE Index offset_of(UNIFORM Operand* operand, const PRIVATE Coord* coord, Index row, Index col) {
    return operand->origin + coord->inner * operand->inner_stride +
           coord->outer * operand->outer_stride + row * operand->row_stride +
           col * operand->col_stride;
}

// The first term that the tile sums in this launch.
INLINE Index k_start(UNIFORM Params* params, const PRIVATE Coord* coord) {
#if GROUPED
    return coord->first_term;
#else
    return coord->part * params->part_len + (BLOCKED_SUM ? params->chunk_start : 0);
#endif
}

// The number of terms that it sums, which is negative in a chunk beyond the end of the last part.
INLINE Index k_len(UNIFORM Params* params, const PRIVATE Coord* coord) {
#if GROUPED
    return coord->terms;
#else
    const Index whole = MIN_LONG(params->part_len, params->k - coord->part * params->part_len);
    return BLOCKED_SUM ? MIN_LONG(whole - params->chunk_start, params->chunk_len) : whole;
#endif
}

INLINE int at_most(Index count, int limit) {
    return (int)MIN_LONG(count, (Index)limit);
}
