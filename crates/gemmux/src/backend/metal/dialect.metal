// The dialect of the Metal Shading Language 2.3. docs/shaders.md says what each definition must do.

#include <metal_stdlib>
using namespace metal;

#define INLINE inline __attribute__((always_inline))

// Without 64-bit integers, the host keeps every size and offset below 2^31.
#if HAS_64_BIT_INTEGERS
typedef long Index;
#define WIDE(name) name
#define FITS_32_BITS(number) ((number) >> 32 == 0)
#else
typedef int Index;
#define WIDE(name) name, name##_upper_half
#define FITS_32_BITS(number) true
#endif

#define GLOBAL device
#define SHARED threadgroup
#define PRIVATE thread
#define CONSTANT constant
#define UNIFORM constant

// Only the matrix kernel asks for SIMD groups, which the oldest GPUs lack.
#if USES_MATRIX_UNITS
#define SIMD_PARAMETERS \
    , uint simd_id [[simdgroup_index_in_threadgroup]], uint lane_id [[thread_index_in_simdgroup]]
#define SIMD_IDS simd_id, lane_id
#else
#define SIMD_PARAMETERS
#define SIMD_IDS 0, 0
#endif

#define KERNEL(A, C)                                                                       \
    [[kernel, max_total_threads_per_threadgroup(THREADS)]] void entry(                     \
        constant Params& params [[buffer(0)]], constant float& alpha [[buffer(1)]],        \
        constant float& beta [[buffer(2)]], const device A* a [[buffer(3)]],               \
        const device Input* b [[buffer(4)]], device C* c [[buffer(5)]],                    \
        const device Input* bias [[buffer(6)]], device float* carry [[buffer(7)]],         \
        threadgroup float4* shared_memory [[threadgroup(0)]],                              \
        uint group_id [[threadgroup_position_in_grid]],                                    \
        uint id_in_group [[thread_index_in_threadgroup]],                                  \
        uint id_in_grid [[thread_position_in_grid]], uint grid_size [[threads_per_grid]]   \
        SIMD_PARAMETERS)

#define SHARED_ARRAY(T, name, len) threadgroup T* name = (threadgroup T*)shared_memory
#define BARRIER() threadgroup_barrier(mem_flags::mem_threadgroup)

// Metal gives the indices only to the kernel function, which passes them on.
struct Ids {
    uint group, in_group, in_grid, grid_size, simd, lane;
};
#define THIS_THREAD {group_id, id_in_group, id_in_grid, grid_size, SIMD_IDS}
INLINE uint group_index(Ids ids) { return ids.group; }
INLINE uint index_in_group(Ids ids) { return ids.in_group; }
INLINE uint index_in_grid(Ids ids) { return ids.in_grid; }
INLINE uint grid_threads(Ids ids) { return ids.grid_size; }

#define MAKE_ACC4(x, y, z, w) float4(x, y, z, w)
#define BIT_CAST(T, value) as_type<T>(value)
#define CONVERT(T, value) T(value)
#define LOAD_VECTOR(index, from) ((const device float4*)(from))[index]
#define STORE_VECTOR(value, index, to) ((device float4*)(to))[index] = (value)
#define OPAQUE(bits) (bits)
#define ALWAYS_PREFETCHES 0
#define MIN_LONG(x, y) ((x) < (y) ? (x) : (y))
#define EXP precise::exp

INLINE float4 from_f16(ushort4 bits) { return float4(as_type<half4>(bits)); }
INLINE ushort4 to_f16(float4 value) { return as_type<ushort4>(half4(value)); }
