// The running half of metal_stdlib. Each thread of a threadgroup is a fiber, which threads.rs
// resumes, and which goes back there at each barrier.

namespace emulator {

// Mirrors `Thread` in threads.rs.
struct Thread {
    void* const* buffers;
    void* memory;
    uint group;
    uint groups;
    uint group_threads;
    uint index;
    uint simd_index;
    uint lane;
    // A sum over the arguments of SIMD-group operations, on which all lanes must agree.
    ulong trace;
    const void* yielder;
    void (*stop)(const void* yielder, bool is_whole_group, uint line);
};

static Thread* running;

inline void stop(bool is_whole_group, uint line) {
    Thread* const self = running;
    self->stop(self->yielder, is_whole_group, line);
    running = self;
}

// Lane 0 does a SIMD group's matrix operations for all its lanes.
inline bool acts_for_its_group(const void* address, ulong elements_per_row) {
    running->trace += ulong(address) + elements_per_row;
    return running->lane == 0;
}

// Becomes whichever pointer the kernel declares.
struct Binding {
    void* address;
    template <typename T> operator T*() const { return static_cast<T*>(address); }
};

}

namespace metal {

inline void threadgroup_barrier(mem_flags, uint line) { emulator::stop(true, line); }
inline void simdgroup_barrier(mem_flags, uint line) { emulator::stop(false, line); }

template <typename T, int Cols, int Rows> simdgroup_float8x8 make_filled_simdgroup_matrix(T value) {
    static_assert(__is_same(T, float) && Cols == 8 && Rows == 8, "only float8x8 is emulated");
    simdgroup_float8x8 matrix;
    if (emulator::running->lane == 0) {
        for (matrix_row& row : matrix.hidden_rows) row = value;
    }
    return matrix;
}

__attribute__((noinline)) inline void load_rows(matrix_row* rows, const float* source, ulong pitch,
                                                bool transpose) {
    for (int i = 0; i < 8; i++) {
        if (transpose) {
            for (int j = 0; j < 8; j++) rows[i][j] = source[j * pitch + i];
        } else {
            rows[i] = *reinterpret_cast<const matrix_row*>(source + i * pitch);
        }
    }
}

inline void simdgroup_load(simdgroup_float8x8& matrix, const float* source, ulong elements_per_row,
                           ulong2 origin, bool transpose) {
    source += origin.y * elements_per_row + origin.x;
    if (emulator::acts_for_its_group(source, elements_per_row)) {
        load_rows(matrix.hidden_rows, source, elements_per_row, transpose);
    }
}

__attribute__((noinline)) inline void load_rows(matrix_row* rows, const half* source, ulong pitch,
                                                bool transpose) {
    float widened[64];
    for (int i = 0; i < 64; i++) widened[i] = source[i / 8 * pitch + i % 8];
    load_rows(rows, widened, 8, transpose);
}

inline void simdgroup_load(simdgroup_half8x8& matrix, const half* source, ulong elements_per_row,
                           ulong2 origin, bool transpose) {
    source += origin.y * elements_per_row + origin.x;
    if (emulator::acts_for_its_group(source, elements_per_row)) {
        load_rows(matrix.hidden_rows, source, elements_per_row, transpose);
    }
}

inline void simdgroup_store(const simdgroup_float8x8& matrix, float* target, ulong elements_per_row) {
    if (emulator::acts_for_its_group(target, elements_per_row)) {
        for (int i = 0; i < 8; i++) {
            *reinterpret_cast<matrix_row*>(target + i * elements_per_row) = matrix.hidden_rows[i];
        }
    }
}

template <typename Factor>
__attribute__((noinline)) simdgroup_float8x8 multiplied(const Factor& a, const Factor& b,
                                                        const simdgroup_float8x8& c) {
    simdgroup_float8x8 sum;
    for (int i = 0; i < 8; i++) {
        matrix_row row = c.hidden_rows[i];
        for (int k = 0; k < 8; k++) {
            const matrix_row factor = reinterpret_cast<const float*>(&a)[8 * i + k];
            row = __builtin_elementwise_fma(factor, b.hidden_rows[k], row);
        }
        sum.hidden_rows[i] = row;
    }
    return sum;
}

inline void simdgroup_multiply_accumulate(simdgroup_float8x8& d, simdgroup_float8x8& a,
                                          simdgroup_float8x8& b, simdgroup_float8x8& c) {
    if (emulator::running->lane == 0) d = multiplied(a, b, c);
}

inline void simdgroup_multiply_accumulate(simdgroup_float8x8& d, simdgroup_half8x8& a,
                                          simdgroup_half8x8& b, simdgroup_float8x8& c) {
    if (emulator::running->lane == 0) d = multiplied(a, b, c);
}

}

// Each fiber starts at its own depth in its stack, or they would all share a few lines of cache.
#define EXPORT_KERNEL(...)                                                       \
    extern "C" ulong block_bytes() { return sizeof(Params); }                    \
    __attribute__((noinline)) static void call_entry(emulator::Thread* self) {   \
        entry(__VA_ARGS__);                                                      \
    }                                                                            \
    extern "C" void run_entry(emulator::Thread* self) {                          \
        void* volatile gap = __builtin_alloca(self->index % 64 * 320);           \
        emulator::running = self;                                                \
        call_entry(self);                                                        \
        (void)gap;                                                               \
    }

#ifdef __x86_64__
// Metal may flush subnormal operands and results, as these two bits of MXCSR do.
extern "C" void set_flushing(bool flushes) {
    const uint bits = 0x8040;
    __builtin_ia32_ldmxcsr((__builtin_ia32_stmxcsr() & ~bits) | (flushes ? bits : 0));
}
#else
extern "C" void set_flushing(bool) {}
#endif
