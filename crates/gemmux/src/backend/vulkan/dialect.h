// The dialect of the C that gemmux-spirv translates. docs/shaders.md says what each definition must do.
// The numbers are those of the specifications of SPIR-V and GLSL.std.450.

#define INLINE

typedef long Index;
#define WIDE(name) name
#define FITS_32_BITS(number) ((number) >> 32 == 0)

// The translator knows where each pointer leads.
#define GLOBAL
#define SHARED
#define PRIVATE
#define CONSTANT
#define UNIFORM

#define KERNEL(A, C) \
    void entry(Params params, Acc alpha, Acc beta, A* a, Input* b, C* c, Input* bias, Acc* carry)

enum { CROSS_DEVICE, DEVICE, WORKGROUP };
// These semantics acquire and release shared memory, and make its writes available and visible.
#define ORDERS_SHARED_MEMORY 0x6108
#define OP_CONTROL_BARRIER 224
#define OP_ATOMIC_UMAX 239
#define SHARED_ARRAY(T, name, len) T* name = (T*)shared_memory
#define BARRIER() __op(void, OP_CONTROL_BARRIER, WORKGROUP, WORKGROUP, ORDERS_SHARED_MEMORY)
#define ATOMIC_MAX(to, value) __op(uint, OP_ATOMIC_UMAX, to, WORKGROUP, 0, value)

typedef int Ids;
#define THIS_THREAD 0
#define NUM_WORKGROUPS 24
#define WORKGROUP_ID 26
#define LOCAL_INVOCATION_INDEX 29
#define SUBGROUP_ID 40
uint group_index(Ids ids) { return __input(uint3, WORKGROUP_ID).x; }
uint index_in_group(Ids ids) { return __input(uint, LOCAL_INVOCATION_INDEX); }
uint index_in_grid(Ids ids) { return group_index(ids) * THREADS + index_in_group(ids); }
uint grid_threads(Ids ids) { return __input(uint3, NUM_WORKGROUPS).x * THREADS; }
uint subgroup_index(Ids ids) { return __input(uint, SUBGROUP_ID); }

// No compiler knows that the grid has one row.
#define OPAQUE(bits) ((bits) + (__input(uint3, NUM_WORKGROUPS).y - 1u))
// After a branch, NVIDIA's compiler copies the prefetched registers, and so waits for them.
#define ALWAYS_PREFETCHES 1

#define OP_BITCAST 124
#define MAKE_ACC4(x, y, z, w) ((Acc4){x, y, z, w})
#define MAKE_UINT4(x, y, z, w) ((uint4){x, y, z, w})
#define BIT_CAST(T, value) __op(T, OP_BITCAST, value)
#define CONVERT(T, value) ((T)(value))
#define LOAD_VECTOR(index, from) ((Acc4*)(from))[index]
#define STORE_VECTOR(value, index, to) ((Acc4*)(to))[index] = (value)

#define OP_IS_NAN 156
#define GLSL_FABS 4
#define GLSL_EXP 27
#define GLSL_UMIN 38
#define GLSL_FIND_UMSB 75
#define GLSL_NMAX 80
#define INFINITY BIT_CAST(float, 0x7f800000u)
#define select(otherwise, then, condition) ((condition) ? (then) : (otherwise))
#define fma(x, y, z) ((x) * (y) + (z))
#define isnan(x) __op(bool4, OP_IS_NAN, x)
#define fabs(x) __glsl(float4, GLSL_FABS, x)
#define fmax(x, y) __glsl(float, GLSL_NMAX, x, y)
#define umin(x, y) __glsl(uint, GLSL_UMIN, x, y)
#define clz(x) (31 - __glsl(int, GLSL_FIND_UMSB, x))
Index MIN_LONG(Index x, Index y) { return x < y ? x : y; }

#if HAS_EXACT_F16
float4 from_f16(ushort4 bits) { return (float4)BIT_CAST(half4, bits); }
ushort4 to_f16(float4 value) { return BIT_CAST(ushort4, (half4)value); }
#else
// The device may flush subnormal halves or round towards zero, so these use only normal floats.
float4 from_f16(ushort4 bits) {
    const uint4 size = ((uint4)bits & 0x7fffu) << 13u, sign = ((uint4)bits & 0x8000u) << 16u;
    const float4 subnormal = BIT_CAST(float4, size + (113u << 23u)) - 0.00006103515625f;
    const uint4 normal = size + (size >= 31u << 23u ? (uint4)(224u << 23u) : 112u << 23u);
    return BIT_CAST(float4, sign | (size < 1u << 23u ? BIT_CAST(uint4, subnormal) : normal));
}

ushort4 to_f16(float4 value) {
    const uint4 bits = BIT_CAST(uint4, value), size = bits & 0x7fffffffu;
    // Beside a half, the last bit of a float is the smallest subnormal f16.
    const uint4 subnormal = BIT_CAST(uint4, fabs(value) + 0.5f) - (126u << 23u);
    const uint4 normal = (size - (112u << 23u) + 0xfffu + ((size >> 13u) & 1u)) >> 13u;
    const uint4 beyond = size > 0x7f800000u ? (uint4)(0x7e00u) : 0x7c00u;
    const uint4 rounded = size >= 143u << 23u ? beyond : size < 113u << 23u ? subnormal : normal;
    return (ushort4)(rounded | ((bits >> 16u) & 0x8000u));
}
#endif

#if defined(INPUT_F64)
#define LOAD_ALIGNED(T, from) (*(double4*)(from))
#define STORE_ALIGNED(T, to, value) (*(double4*)(to) = (value))
#define EXP exp_f64
#define NORMAL_CDF normal_cdf_f64

// Vulkan has no exponential in f64. This is Taylor's series after taking out a power of two.
double4 exp_f64(double4 x) {
    // Adding this leaves the nearest integer in the lowest bits.
    const double4 rounder = 6755399441055744.0, shifted = x * 1.4426950408889634 + rounder;
    const double4 whole = shifted - rounder;
    const double4 rest = whole * -1.9082149292705877e-10 + (whole * -0.6931471803691238 + x);
    double4 series = 1.0;
#pragma unroll
    for (int degree = 13; degree > 0; degree--) series = series * (rest * (1.0 / degree)) + 1.0;
    const double4 power = BIT_CAST(double4, (BIT_CAST(ulong4, shifted) + 1023) << 52);
    return x > 709.0 ? (double4)INFINITY : x < -708.0 ? (double4)0 : series * power;
}

// This is the CUDA back end's polynomial.
double4 normal_cdf_f64(double4 x) {
    const double fit[] = {
        -3.719587561374507e-8, -9.948613128779443e-8, 1.8663301995839814e-6, -4.797583112897758e-6,
        -4.932961947076447e-6, 2.916340886841923e-5, 4.534496302592046e-5, -0.00018723417848297432,
        -0.0006387383582484952, 0.0005075398965106763, 0.008492093274260183, 0.030864806990240825,
        0.07170740665249889, 0.12437925539733265, 0.1703977215491269, 0.09441064130173413};
    const double4 u = 2.0 / (0.25 * __glsl(double4, GLSL_FABS, x) + 1.0) - 1.0;
    double4 series = 0.0;
#pragma unroll
    for (int i = 0; i < 16; i++) series = series * u + fit[i];
    const double4 tail = series * exp_f64(-0.5 * x * x);
    return x < 0.0 ? tail : 1.0 - tail;
}
#else
#define EXP(x) __glsl(float4, GLSL_EXP, x)
#endif

#define OP_FADD 129
#define OP_MATRIX_TIMES_SCALAR 143
#define OP_MATRIX_LOAD 4457
#define OP_MATRIX_STORE 4458
#define OP_MATRIX_MUL_ADD 4459
#define NON_PRIVATE __literal(0x20)
#if defined(INT8)
#define SIGNS __literal(0xf)
#else
#define SIGNS __literal(0)
#endif
#define MATRIX_OF_A(T, rows, cols) __matrix(T, rows, cols, 0)
#define MATRIX_OF_B(T, rows, cols) __matrix(T, rows, cols, 1)
#define MATRIX_OF_SUMS(T, rows, cols) __matrix(T, rows, cols, 2)
#define LOAD_MATRIX(T, from, is_col_major, pitch) \
    __op(T, OP_MATRIX_LOAD, from, (int)(is_col_major), pitch, NON_PRIVATE)
#define STORE_MATRIX(to, matrix, pitch) __op(void, OP_MATRIX_STORE, to, matrix, 0, pitch, NON_PRIVATE)
#define MULTIPLY_ADD(T, a, b, sums) __op(T, OP_MATRIX_MUL_ADD, a, b, sums, SIGNS)
#define ADD_MATRICES(T, x, y) __op(T, OP_FADD, x, y)
#define SCALE_MATRIX(T, matrix, factor) __op(T, OP_MATRIX_TIMES_SCALAR, matrix, factor)
