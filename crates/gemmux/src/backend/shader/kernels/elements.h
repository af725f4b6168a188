// The element types, and accesses to four elements at a time. The host defines INPUT_F32,
// INPUT_F64, INPUT_F16 or INPUT_BF16.
//
// 16-bit inputs are carried as their bits, so no device needs arithmetic in them.

#if defined(INPUT_F32)
#define IS_16_BIT 0
typedef float Input;
typedef float4 Input4;
#elif defined(INPUT_F64)
#define IS_16_BIT 0
typedef double Input;
typedef double4 Input4;
#elif defined(INPUT_F16) || defined(INPUT_BF16)
#define IS_16_BIT 1
typedef ushort Input;
typedef ushort4 Input4;
#endif

// `Acc` is the accumulator's type.
#if defined(INPUT_F64)
typedef double Acc;
typedef double4 Acc4;
#define LITERAL(digits) digits
#else
typedef float Acc;
typedef float4 Acc4;
#define LITERAL(digits) digits##f
#define LOAD_ALIGNED(T, from) (*(const GLOBAL T##4*)(from))
#define STORE_ALIGNED(T, to, value) (*(GLOBAL T##4*)(to) = (value))
#endif

INLINE Acc4 widen(Input4 bits) {
#if defined(INPUT_F16)
    return from_f16(bits);
#elif defined(INPUT_BF16)
    return BIT_CAST(float4, CONVERT(uint4, bits) << 16u);
#else
    return bits;
#endif
}

// Rounds to nearest, with ties to even.
INLINE Input4 narrow(Acc4 value) {
#if defined(INPUT_F16)
    return to_f16(value);
#elif defined(INPUT_BF16)
    const uint4 bits = BIT_CAST(uint4, value);
    const uint4 rounded = bits + 0x7fffu + ((bits >> 16u) & 1u);
    // Rounding could carry a NaN's payload into Inf.
    return CONVERT(ushort4, select(rounded, bits | 0x400000u, isnan(value)) >> 16u);
#else
    return value;
#endif
}

// A masked access reaches only the first `count` elements, and loads the others as 0.
// `is_aligned` promises that `stride` is 1.
#define DEFINE_MASKED_ACCESS(T, load, store)                                                \
    INLINE T##4 load(const GLOBAL T* from, Index stride, int count, bool is_aligned) {      \
        if (is_aligned && count >= 4) return LOAD_ALIGNED(T, from);                         \
        T##4 value = (T##4)(0);                                                             \
        if (count > 0) value.x = from[0];                                                   \
        if (count > 1) value.y = from[stride];                                              \
        if (count > 2) value.z = from[2 * stride];                                          \
        if (count > 3) value.w = from[3 * stride];                                          \
        return value;                                                                       \
    }                                                                                       \
    INLINE void store(GLOBAL T* to, Index stride, int count, bool is_aligned, T##4 value) { \
        if (is_aligned && count >= 4) {                                                     \
            STORE_ALIGNED(T, to, value);                                                    \
            return;                                                                         \
        }                                                                                   \
        if (count > 0) to[0] = value.x;                                                     \
        if (count > 1) to[stride] = value.y;                                                \
        if (count > 2) to[2 * stride] = value.z;                                            \
        if (count > 3) to[3 * stride] = value.w;                                            \
    }

DEFINE_MASKED_ACCESS(Input, load_inputs_masked, store_inputs_masked)
DEFINE_MASKED_ACCESS(Acc, load_sums_masked, store_sums_masked)

// Adds a column of four values of A times a row of four values of B to four rows of sums.
INLINE void add_outer_product(PRIVATE Acc4* rows, Acc4 a, Acc4 b) {
    rows[0] += a.x * b;
    rows[1] += a.y * b;
    rows[2] += a.z * b;
    rows[3] += a.w * b;
}
