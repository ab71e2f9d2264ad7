// Operations on rows of activations. Unless a kernel says otherwise, its blocks are [row][256 columns].
#include "common.cuh"

// Either side may be pinned host memory. Without `from`, this clears.
KERNEL(copy, 256, 1, uint4* to, const uint4* from, u32 count) {
    if (thread_number() < count) to[thread_number()] = from ? from[thread_number()] : uint4{};
}

#define EACH_COLUMN(width) \
    const u32 row = blockIdx.y, col = thread_number(); \
    const u64 at = u64(row) * (width) + col; \
    if (col >= (width)) return

// Row `picks[row]` of `x`, or without picks the same row, repeated to the width of `y`.
KERNEL(gather, 256, 1, float* y, const float* x, const u32* picks, u32 width, u32 x_width) {
    EACH_COLUMN(width);
    y[at] = x[u64(picks ? picks[row] : row) * x_width + col % x_width];
}

// A block for each `size` values.
KERNEL(rms_norm, 1024, 1, float* y, const float* x, const float* weights, u32 size, u32 groups, float epsilon) {
    x += u64(blockIdx.x) * size, y += u64(blockIdx.x) * size, weights += blockIdx.x % groups * size;
    float squares = 0;
    for (u32 i = threadIdx.x; i < size; i += blockDim.x) squares += x[i] * x[i];
    const float factor = rsqrtf(threads_sum(squares, blockDim.x) / size + epsilon);
    for (u32 i = threadIdx.x; i < size; i += blockDim.x) y[i] = load<float>(x + i) * factor * load<float>(weights + i);
}

// A warp for each row. `matmul` multiplies the row by this on its way to f16.
KERNEL(half_range_factors, 32, 1, float* factors, const float* x, u32 width) {
    float largest = 0;
#pragma unroll 8
    for (u32 i = threadIdx.x; i < width; i += 32) {
        largest = fmaxf(largest, fabsf(load<float>(x + u64(blockIdx.x) * width + i)));
    }
    largest = lanes_max(largest, 32);
    if (threadIdx.x == 0) factors[blockIdx.x] = half_range_factor(largest);
}

// A block for each row.
KERNEL(layer_norm, 128, 1, float* y, const float* x, const float* weights, const float* bias, u32 width,
       float epsilon) {
    x += u64(blockIdx.x) * width, y += u64(blockIdx.x) * width;
    float sum = 0, squares = 0;
    for (u32 i = threadIdx.x; i < width; i += 128) sum += x[i];
    const float mean = threads_sum(sum, 128) / width;
    for (u32 i = threadIdx.x; i < width; i += 128) squares += (x[i] - mean) * (x[i] - mean);
    const float factor = rsqrtf(threads_sum(squares, 128) / width + epsilon);
    for (u32 i = threadIdx.x; i < width; i += 128) y[i] = (x[i] - mean) * factor * weights[i] + bias[i];
}

// The formulas are those of src/cpu/math.rs.
KERNEL(add_bias, 256, 1, float* x, const float* bias, u32 width, u32 gelu) {
    constexpr u32 TANH = 1, ERF = 2;
    EACH_COLUMN(width);
    float v = x[at] + bias[col];
    if (gelu == TANH) v *= sigmoid(1.5957692f * (v + 0.044715f * v * v * v));
    if (gelu == ERF) {
        const float t = 1 / (1 + 0.2316419f * fabsf(v));
        const float series = 0.2548296f + t * (-0.28449672f + t * (1.4214138f + t * (-1.4531521f + t * 1.0614054f)));
        const float tail = 0.5f * t * series * __expf(-0.5f * v * v);
        v *= v < 0 ? tail : 1 - tail;
    }
    x[at] = v;
}

KERNEL(resize_heads, 256, 1, float* y, const float* x, u32 width, u32 from, u32 to) {
    EACH_COLUMN(width);
    y[at] = col % to < from ? x[at / to * from + col % to] : 0;
}

KERNEL(add, 256, 1, float* x, const float* y, u32 width, float factor) {
    EACH_COLUMN(width);
    x[at] += factor * y[at];
}

KERNEL(gate, 256, 1, float* x, const float* gates, u32 width, u32 gates_width, u32 is_silu) {
    EACH_COLUMN(width);
    const float gate = gates[gates_width == 1 ? row : at];
    x[at] *= sigmoid(gate) * (is_silu ? gate : 1);
}

KERNEL(silu, 256, 1, float* x, u32 width, float factor) {
    EACH_COLUMN(width);
    x[at] = factor * x[at] * sigmoid(factor * x[at]);
}

// A column is one pair of one head.
KERNEL(rope, 256, 1, float* x, const float* angles, u32 heads, u32 dim, u32 pairs, u32 interleaved) {
    EACH_COLUMN(heads * pairs);
    const u32 pair = col % pairs;
    float *a = x + at / pairs * dim + (interleaved ? 2 * pair : pair), *b = a + (interleaved ? 1 : pairs);
    const float cosine = angles[2 * row * pairs + pair], sine = angles[(2 * row + 1) * pairs + pair], first = *a;
    *a = first * cosine - *b * sine;
    *b = *b * cosine + first * sine;
}

KERNEL(mix_streams, 256, 1, float* y, const float* x, const float* gates, u32 width, u32 streams) {
    EACH_COLUMN(width);
    float sum = 0;
#pragma unroll 4
    for (u32 stream = 0; stream < streams; stream++) {
        const u64 from = (u64(row) * streams + stream) * width + col;
        sum += sigmoid(gates[from]) * x[from];
    }
    y[at] = sum / streams;
}

KERNEL(inject, 256, 1, float* x, const float* y, const float* gates, u32 width, u32 streams) {
    EACH_COLUMN(streams * width);
    x[at] += 2 * sigmoid(gates[row * streams + col / width] / streams) * y[u64(row) * width + col % width];
}

// Blocks: [row][stream].
KERNEL(match_streams, 256, 1, float* y, const float* keys, const float* queries, const float* values, u32 width) {
    const u64 start = (u64(blockIdx.y) * gridDim.x + blockIdx.x) * width;
    float score = 0;
    for (u32 i = threadIdx.x; i < width; i += 256) score += keys[start + i] * queries[start + i];
    score = threads_sum(score, 256) * rsqrtf(width);
    const float factor = sigmoid(copysignf(sqrtf(fabsf(score)), score));
    for (u32 i = threadIdx.x; i < width; i += 256) y[start + i] = factor * values[u64(blockIdx.y) * width + i];
}
