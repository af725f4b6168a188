// The conversion pass. It decodes the strided array `a` into the dense array `c`, and each thread
// takes four neighbours along the finest axis.
//
// `Source` and `Target` are the elements' bits. Only integer arithmetic touches them, because a
// device may flush subnormal values in any floating-point instruction.

typedef SOURCE_TYPE Source;
typedef TARGET_TYPE Target;

#if defined(DECODED_BYTES)

CONSTANT Target TABLE[256] = {DECODED_BYTES};

INLINE Target decode(Source bits) { return TABLE[bits]; }

#elif SOURCE_EXPONENT_BITS == TARGET_EXPONENT_BITS

INLINE Target decode(Source bits) {
    return (Target)bits << (TARGET_FRACTION_BITS - SOURCE_FRACTION_BITS);
}

#else

#define ONES(count) ((1 << (count)) - 1)

// The target's wider exponent makes every subnormal source a normal value.
INLINE Target decode(Source bits) {
    const Target sign = bits >> (SOURCE_EXPONENT_BITS + SOURCE_FRACTION_BITS);
    int exponent = (bits >> SOURCE_FRACTION_BITS) & ONES(SOURCE_EXPONENT_BITS);
    uint fraction = bits & ONES(SOURCE_FRACTION_BITS);
    if (exponent == ONES(SOURCE_EXPONENT_BITS)) {
        exponent = ONES(TARGET_EXPONENT_BITS);
    } else if (exponent != 0 || fraction != 0) {
        if (exponent == 0) {
            const int shift = (int)clz(fraction) - (31 - SOURCE_FRACTION_BITS);
            fraction = (fraction << shift) & ONES(SOURCE_FRACTION_BITS);
            exponent = 1 - shift;
        }
        exponent += ONES(TARGET_EXPONENT_BITS - 1) - ONES(SOURCE_EXPONENT_BITS - 1);
    }
    return ((sign << TARGET_EXPONENT_BITS) | (Target)exponent) << TARGET_FRACTION_BITS |
           (Target)fraction << (TARGET_FRACTION_BITS - SOURCE_FRACTION_BITS);
}

#endif

KERNEL(Source, Target) {
    const Ids ids = THIS_THREAD;
    const Index number = params.first_group * THREADS + (Index)index_in_grid(ids);
    const Coord coord = coord_of_micro_tile(&params, number, 1);
    if (coord.part != 0) return;
    const GLOBAL Source* from = a + offset_of(&params.a, &coord, coord.row, coord.col);
    GLOBAL Target* to = c + offset_of(&params.c, &coord, coord.row, coord.col);
    const int count = at_most(params.n - coord.col, 4);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (i < count) to[i] = decode(from[i * params.a.col_stride]);
    }
}
