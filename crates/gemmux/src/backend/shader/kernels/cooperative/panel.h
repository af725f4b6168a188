// The panels of 16-bit operands, which keep their layout. They take the place of ../panel.h.

INLINE void store_panel(const PRIVATE Loader* loader, Ids ids, UNIFORM Operand* operand,
                        const PRIVATE Vector* vectors, SHARED uint4* panel, const int width,
                        const bool is_a) {
    const uint index = index_in_group(ids), pitch = PITCH(width, is_a), in_row = pitch - 1;
    if (VECTORS(width) < THREADS && index >= VECTORS(width)) return;
    SHARED uint4* first = panel + index / in_row * pitch + index % in_row;
#pragma unroll
    for (int i = 0; i < LOADS(width); i++) first[i * (THREADS / in_row) * pitch] = vectors[i];
}
