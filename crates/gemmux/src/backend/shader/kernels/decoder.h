// The decoder of quantised weights. The crate gemmux-quantised describes their layout, and has the
// reference that this file equals. The lanes of every vector here are four neighbouring rows.
//
// weights.rs defines the encoding: CODES, CODE_BITS, CODE_ZERO, TABLE_START, GROUP_LEN, SCALAR,
// SUPER_GROUP_LEN, SUPER_SCALAR, OFFSET and IS_PERMUTED. In a product they are constants, and the
// branches on them vanish. The decoding pass reads them from `params`.

#define UNIT 32u

enum { INTEGER_CODES, TABLE_CODES, E4M3_CODES, E5M2_CODES, BF16_IN_12_CODES };
enum { NO_OFFSET, ZERO_POINT, OFFSET_LIKE_SCALE };
// The scalars are in the order of their sizes.
enum { NO_SCALAR, AS_U8, AS_I8, AS_E4M3, AS_E8M0, AS_F16, AS_BF16, AS_F32 };

CONSTANT uint TABLES[] = {TABLE_BITS};

// Four of a tile's 16 rows.
typedef struct {
    const GLOBAL uchar* tile;
    uint quarter;
} Rows;

// Four neighbouring codes are the bytes of `first`. Four of bf16 are two in each word.
typedef struct {
    uint4 first, second;
} Quad;

typedef struct {
    float4 scale, offset;
} Factors;

// `row` must be a multiple of 4.
INLINE Rows find_rows(UNIFORM Params* params, const GLOBAL uchar* weights, Index row) {
    Rows rows;
    rows.tile = weights + params->weights.header_bytes + (row >> 4) * params->weights.tile_bytes;
    rows.quarter = (uint)(row >> 2) & 3u;
    return rows;
}

// The row of the weights that is a tile's first column. Groups step through a stack by whole rows.
INLINE Index first_weights(UNIFORM Params* params, const PRIVATE Coord* coord) {
    return coord->col + (GROUPED ? coord->inner * params->b.inner_stride : 0);
}

INLINE uint4 load_words(Rows rows, size_t section, uint index) {
    return ((const GLOBAL uint4*)(rows.tile + section))[4u * index + rows.quarter];
}

// Beside 2^23, a byte is the low bits of a float. GPUs subtract faster than they convert.
INLINE float4 from_byte(uint4 bits, uint zero) {
    return BIT_CAST(float4, bits | 0x4b000000u) - (8388608.0f + (float)zero);
}

// With its bits in the places of an f16, the value is 256 times too small, even if it is subnormal.
INLINE float4 from_e4m3(uint4 bits) {
    const uint4 magnitude = bits & 0x7fu;
    const uint4 placed = select(magnitude << 7u, (uint4)(0x7e00u), magnitude == 0x7fu);
    return 256.0f * from_f16(CONVERT(ushort4, placed | ((bits & 0x80u) << 8u)));
}

INLINE float4 load_scalars(Rows rows, uint section, uint scalar, uint index) {
    if (scalar == AS_F32) return BIT_CAST(float4, load_words(rows, section, index));
    const GLOBAL uchar* start = rows.tile + section;
    if (scalar >= AS_F16) {
        const ushort4 bits = ((const GLOBAL ushort4*)start)[4u * index + rows.quarter];
        return scalar == AS_F16 ? from_f16(bits) : BIT_CAST(float4, CONVERT(uint4, bits) << 16u);
    }
    const uint4 bits = CONVERT(uint4, ((const GLOBAL uchar4*)start)[4u * index + rows.quarter]);
    if (scalar == AS_U8) return from_byte(bits, 0u);
    if (scalar == AS_I8) return from_byte(bits ^ 0x80u, 0x80u);
    if (scalar == AS_E4M3) return from_e4m3(bits);
    // The two smallest powers of E8M0 are subnormal.
    return BIT_CAST(float4, select((bits - 1u) << 23u, (bits + 1u) << 21u, bits < 2u));
}

INLINE float4 load_factor(UNIFORM Params* params, Rows rows, uint section, uint super_section,
                          uint position) {
    const float4 first = load_scalars(rows, section, SCALAR, position / GROUP_LEN);
    if (SUPER_SCALAR == NO_SCALAR) return first;
    return first * load_scalars(rows, super_section, SUPER_SCALAR, position / SUPER_GROUP_LEN);
}

INLINE Factors load_factors(UNIFORM Params* params, Rows rows, uint position) {
    UNIFORM Weights* at = &params->weights;
    Factors factors;
    factors.scale = load_factor(params, rows, at->scales, at->super_scales, position);
    if (OFFSET == ZERO_POINT) {
        const float4 zero_point = load_scalars(rows, at->offsets, AS_U8, position / GROUP_LEN);
        factors.offset = -factors.scale * zero_point;
    } else if (OFFSET == OFFSET_LIKE_SCALE) {
        factors.offset = load_factor(params, rows, at->offsets, at->super_offsets, position);
    } else {
        // Adding -0 changes no value, not even the sign of a zero.
        factors.offset = (float4)(-0.0f);
    }
    return factors;
}

// The bits from `first` on of a quad's codes. The plane's width is a power of two.
INLINE uint4 load_plane(Rows rows, uint unit_start, uint first, uint width, uint nth) {
    const uint4 words = load_words(rows, 0, unit_start + first + (nth & (width - 1u)));
    return ((words >> (nth & ~(width - 1u))) & (0x01010101u * ((1u << width) - 1u))) << first;
}

// Gives two values of 12 bits the rest of their exponents. No sum carries into the other half.
INLINE uint4 restore_pair(uint4 pair, uint4 escape, uint4 base) {
    const uint4 magnitude = (pair & 0x07ff07ffu) | ((escape & 0x000f000fu) << 11u);
    return (pair & 0x80008000u) | ((magnitude + base) & 0x7fff7fffu);
}

INLINE Quad load_bf16_quad(UNIFORM Params* params, Rows rows, uint unit, uint nth) {
    const uint start = 12u * unit + nth / 2u * 3u;
    uint4 first = load_words(rows, 0, start), second = load_words(rows, 0, start + 1u);
    // Without an escape this loads the tile's first codes, as a branch would delay other loads.
    const size_t lines = ((const GLOBAL uint*)(rows.tile + params->weights.escapes))[unit];
    uint4 escape = load_words(rows, 64 * lines, nth / 2u) & (lines == 0 ? 0u : ~0u);
    if (nth % 2u == 1u) {
        const uint4 third = load_words(rows, 0, start + 2u);
        second = ((first >> 11u) & 0x000f000fu) | ((second >> 7u) & 0x00f000f0u) |
                 ((third >> 3u) & 0x07000700u) | ((third << 1u) & 0x80008000u);
        first = third;
        escape >>= 8u;
    }
    const uint4 base = BIT_CAST(uint4, load_scalars(rows, params->weights.scales, AS_BF16, 0u));
    Quad pairs;
    pairs.first = restore_pair(first, escape, base | (base >> 16u));
    pairs.second = restore_pair(second, escape >> 4u, base | (base >> 16u));
    return pairs;
}

// Loads the `nth` of a unit's 8 quads. OpenCL reserves `quad` as the name of a type.
INLINE Quad load_quad(UNIFORM Params* params, Rows rows, uint unit, uint nth) {
    if (CODES == BF16_IN_12_CODES) return load_bf16_quad(params, rows, unit, nth);
    const uint bits = CODE_BITS, low = bits == 8u ? 8u : bits >= 4u ? 4u : 2u;
    Quad codes;
    codes.first = load_plane(rows, unit * bits, 0u, low, nth);
    if (bits > low) codes.first |= load_plane(rows, unit * bits, low, bits - low, nth);
    codes.second = (uint4)(0u);
    return codes;
}

// The exact values of code `index` of a quad.
INLINE float4 decode(UNIFORM Params* params, Quad codes, Factors factors, uint index) {
    if (CODES == BF16_IN_12_CODES) {
        const uint4 pair = index < 2u ? codes.first : codes.second;
        return BIT_CAST(float4, index % 2u == 0u ? pair << 16u : pair & 0xffff0000u);
    }
    const uint4 code = (codes.first >> (8u * index)) & 0xffu;
    float4 number;
    if (CODES == INTEGER_CODES) {
        // Beside 2^15, the second byte needs no shift. With the power in a register, a GPU masks and
        // places the byte in one instruction.
        const uint4 pair = codes.first >> (16u * (index / 2u));
        const uint4 bits = index % 2u == 0u ? (pair & 0xffu) | OPAQUE(0x4b000000u)
                                            : (pair & 0xff00u) | OPAQUE(0x47000000u);
        number = BIT_CAST(float4, bits) - ((index % 2u == 0u ? 8388608.0f : 32768.0f) + (float)CODE_ZERO);
    } else if (CODES == TABLE_CODES) {
        uint4 bits = code + TABLE_START;
        bits.x = TABLES[bits.x];
        bits.y = TABLES[bits.y];
        bits.z = TABLES[bits.z];
        bits.w = TABLES[bits.w];
        number = BIT_CAST(float4, bits);
    } else if (CODES == E4M3_CODES) {
        number = from_e4m3(code);
    } else {
        number = from_f16(CONVERT(ushort4, code << 8u));
    }
    return fma(number, factors.scale, factors.offset);
}
