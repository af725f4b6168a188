// The loader's vectors of eight 16-bit elements, which go to the matrix units as they are.

typedef uint4 Vector;
#define LOAD_WHOLE_VECTOR(from) (*(const GLOBAL uint4*)(from))
#define LOAD_MASKED_VECTOR load_masked_vector

INLINE uint4 load_masked_vector(const GLOBAL Input* from, Index stride, int count, bool is_aligned) {
    if (count <= 0) return (uint4)(0u);
    if (is_aligned && count >= 8) return LOAD_WHOLE_VECTOR(from);
    const uint2 low = BIT_CAST(uint2, load_inputs_masked(from, stride, count, false));
    const uint2 high = BIT_CAST(uint2, load_inputs_masked(from + 4 * stride, stride, count - 4, false));
    return MAKE_UINT4(low.x, low.y, high.x, high.y);
}
