// The epilogue of every kernel: C = act(alpha * sum + beta * C + bias), rounded once.

enum { NO_ACTIVATION, RELU, GELU, GELU_TANH, SILU };

typedef struct {
    Acc alpha, beta;
    GLOBAL Input* c;
    const GLOBAL Input* bias;
} Output;

// This serves a dialect without erfc. It is the CPU back end's polynomial, whose error is small even
// relative to the tail.
#if !defined(NORMAL_CDF)
#define NORMAL_CDF normal_cdf
INLINE float4 normal_cdf(float4 x) {
    const float4 t = 1.0f / (0.25f * fabs(x) + 1.0f);
    const float4 u = 2.0f * t - 1.0f;
    float4 series = 2.8960909e-5f * u + 5.2894823e-5f;
    series = series * u - 3.9442732e-4f;
    series = series * u - 8.8244004e-4f;
    series = series * u + 1.8831302e-3f;
    series = series * u + 0.015101713f;
    series = series * u + 0.046630551f;
    series = series * u + 0.096784176f;
    series = series * u + 0.15197416f;
    series = series * u + 0.18882128f;
    const float4 tail = series * t * EXP(-0.5f * x * x);
    return select(1.0f - tail, tail, x < 0.0f);
}
#endif

INLINE Acc4 activate(int activation, Acc4 x) {
    const Acc4 zero = (Acc4)(0);
    if (activation == RELU) return select(x, zero, x < zero);
    Acc4 y;
    if (activation == GELU) {
        y = x * NORMAL_CDF(x);
    } else {
        // (1 + tanh(u)) / 2 is the logistic function of 2 * u.
        const Acc4 doubled = LITERAL(1.5957691216057307) * (x + LITERAL(0.044715) * x * x * x);
        y = x / (LITERAL(1.0) + EXP(activation == SILU ? -x : -doubled));
    }
    return select(y, zero, x == (Acc4)(-INFINITY));
}

// Loads from C or the bias, each of which has the input's type or the accumulator's.
INLINE Acc4 load_addend(UNIFORM Operand* operand, const GLOBAL Input* buffer, Index offset,
                        int count) {
    const Index stride = operand->col_stride;
    if (IS_16_BIT && operand->has_acc_type) {
        const GLOBAL Acc* from = (const GLOBAL Acc*)buffer + offset;
        return load_sums_masked(from, stride, count, operand->is_aligned);
    }
    return widen(load_inputs_masked(buffer + offset, stride, count, operand->is_aligned));
}

INLINE Index offset_in_c(UNIFORM Params* params, const PRIVATE Coord* coord, Index row, Index col) {
    return offset_of(&params->c, coord, row, col) + coord->part * params->part_stride;
}

INLINE void store_masked(UNIFORM Operand* c, GLOBAL Input* buffer, Index offset, int count,
                         Acc4 value) {
    if (IS_16_BIT && c->has_acc_type) {
        GLOBAL Acc* to = (GLOBAL Acc*)buffer + offset;
        store_sums_masked(to, c->col_stride, count, c->is_aligned, value);
    } else {
        store_inputs_masked(buffer + offset, c->col_stride, count, c->is_aligned, narrow(value));
    }
}

INLINE bool only_scales(UNIFORM Params* params) {
    if (GROUPED) return false;
    return !params->c.is_read && !params->bias.is_read && params->activation == NO_ACTIVATION;
}

// Applies the epilogue to four neighbours in a row, and stores those that lie within C.
INLINE void apply_epilogue(UNIFORM Params* params, const PRIVATE Output* output,
                           const PRIVATE Coord* coord, Index row, Index col, Acc4 sums) {
    if (row >= ROW_END(params, coord) || col >= params->n) return;
    const Index target = target_row(params, coord, row);
    if (GROUPED && target < 0) return;
    const int count = at_most(params->n - col, 4);
    const Index offset = offset_in_c(params, coord, target, col);
    Acc4 value = output->alpha * sums;
    if (params->c.is_read) {
        value += output->beta * load_addend(&params->c, output->c, offset, count);
    }
    if (params->bias.is_read) {
        const Index bias_offset = offset_of(&params->bias, coord, row, col);
        value += load_addend(&params->bias, output->bias, bias_offset, count);
    }
    if (params->activation != NO_ACTIVATION) value = activate(params->activation, value);
    store_masked(&params->c, output->c, offset, count,
                 finish_grouped(params, coord, row, col, count, value));
}

// Removes the first of `len` sums. Registers can't be indexed, so this is how a loop that is not
// unrolled, and so holds only one copy of the epilogue, walks through them.
INLINE Acc4 shift_out(PRIVATE Acc4* sums, const int len) {
    const Acc4 first = sums[0];
#pragma unroll
    for (int i = 1; i < len; i++) sums[i - 1] = sums[i];
    return first;
}
