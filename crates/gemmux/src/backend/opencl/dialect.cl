// The dialect of OpenCL C 1.2. docs/shaders.md says what each definition must do.

#define INLINE static inline __attribute__((always_inline))

typedef long Index;
#define WIDE(name) name
#define FITS_32_BITS(number) ((number) >> 32 == 0)

#define GLOBAL global
#define SHARED local
#define PRIVATE private
#define CONSTANT constant
#define UNIFORM const

#if FIXED_GROUP_SIZE
#define GROUP_SIZE __attribute__((reqd_work_group_size(THREADS, 1, 1)))
#else
#define GROUP_SIZE
#endif

#define KERNEL(A, C)                                                                         \
    kernel GROUP_SIZE void entry(const Params params, const Acc alpha, const Acc beta,       \
                                 const global A* restrict a, const global Input* restrict b, \
                                 global C* c, const global Input* bias, global Acc* carry)

#define SHARED_ARRAY(T, name, len) local T name[len]
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)

// Any function may ask OpenCL for the indices, so `Ids` carries nothing.
typedef int Ids;
#define THIS_THREAD 0
INLINE size_t group_index(Ids ids) { return get_group_id(0); }
INLINE size_t index_in_group(Ids ids) { return get_local_id(0); }
INLINE size_t index_in_grid(Ids ids) { return get_global_id(0); }
INLINE size_t grid_threads(Ids ids) { return get_global_size(0); }

#define MAKE_ACC4(x, y, z, w) (Acc4)(x, y, z, w)
#define BIT_CAST(T, value) as_##T(value)
#define CONVERT(T, value) convert_##T(value)
#define LOAD_VECTOR(index, from) vload4(index, from)
#define STORE_VECTOR(value, index, to) vstore4(value, index, to)
#define OPAQUE(bits) (bits)
#define ALWAYS_PREFETCHES 0
#define MIN_LONG min
#define EXP exp
// Adding 1 to erf would cancel the whole negative tail.
#define NORMAL_CDF(x) (LITERAL(0.5) * erfc(x * LITERAL(-0.70710678118654752)))

// On an H100, the largest tiles are faster in f32 and f64 if each block of k has a loop of its own.
#if BLOCKED_SUM && (defined(INPUT_F32) || defined(INPUT_F64)) && THREAD_M * THREAD_N >= 64 && !GROUPED
#define NESTS_BLOCKS
#endif

// These two work without cl_khr_fp16.
INLINE float4 from_f16(ushort4 bits) {
    return vload_half4(0, (const private half*)&bits);
}

INLINE ushort4 to_f16(float4 value) {
    ushort4 bits;
    vstore_half4_rte(value, 0, (private half*)&bits);
    return bits;
}

// No operand is known to be aligned to more than 16 bytes, so four doubles move as two pairs.
#if defined(INPUT_F64)
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define LOAD_ALIGNED(T, from) \
    (double4)(((const global double2*)(from))[0], ((const global double2*)(from))[1])
#define STORE_ALIGNED(T, to, value) \
    (((global double2*)(to))[0] = (value).lo, ((global double2*)(to))[1] = (value).hi)
#endif
