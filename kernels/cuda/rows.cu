// Operations on rows of activations. Unless a kernel says otherwise, its blocks are [row][256 columns].
#include "product.cuh"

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

KERNEL(step, 256, 1, Step step, float* y, u32 width) {
    if (thread_number() < width) take_step(step, y, width, blockIdx.y, thread_number());
}

// A thread for each four of all the input's values, which is not normed.
KERNEL(quantize, 256, 1, Int8Group* out, Input input, u32 groups) {
    const u32 at = thread_number();
    const u64 start = 4 * u64(min(at, 8 * groups - 1));
    const Int8Four four = to_int8(input.gated(load<float4>(input.x + start), start));
    if (at / 8 >= groups) return;
    reinterpret_cast<u32*>(out[at / 8].codes + at % 4)[at / 4 % 2] = four.codes;
    if (at % 8 == 0) out[at / 8].scales = four.scales;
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
    if (gelu == TANH) v *= sigmoid(gelu_logit(v));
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

// Each head of `x` goes to the start of a wider one of `y`.
KERNEL(place_heads, 256, 1, float* y, const float* x, u32 width, u32 x_dim, u32 y_dim) {
    EACH_COLUMN(width);
    y[at / x_dim * y_dim + col % x_dim] = x[at];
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

struct Heads {
    float* y;
    const float *x, *weights, *angles;
    u32 heads, pairs;
    float epsilon;
    u32 unused;
};

// `rms_norm` and then `rope`, on queries and keys together. Blocks of one warp: [row][head].
KERNEL(norm_rope, 32, 1, Heads queries, Heads keys, u32 dim, u32 offset, u32 interleaved) {
    const bool is_key = blockIdx.x >= queries.heads;
    const Heads own = is_key ? keys : queries;
    const u64 start = (u64(blockIdx.y) * own.heads + blockIdx.x - is_key * queries.heads) * dim;
    const float *x = own.x + start, *angles = own.angles + 2 * blockIdx.y * own.pairs;
    float squares = 0;
    for (u32 i = threadIdx.x; i < dim; i += 32) squares += x[i] * x[i];
    const float factor = rsqrtf(lanes_sum(squares, 32) / dim + own.epsilon);
    const auto normed = [&](u32 i) { return x[i] * factor * own.weights[i]; };
    for (u32 i = threadIdx.x; i < dim; i += 32) {
        float value = normed(i);
        if (const u32 turned = i - offset; turned < 2 * own.pairs) {
            const u32 pair = interleaved ? turned / 2 : turned % own.pairs, distance = interleaved ? 1 : own.pairs;
            const bool is_second = interleaved ? turned % 2 : turned >= own.pairs;
            const float other = is_second ? normed(i - distance) : -normed(i + distance);
            value = value * angles[pair] + other * angles[own.pairs + pair];
        }
        own.y[start + i] = value;
    }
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

// Merges attention's partial softmaxes. A block for each head of each row, with a thread for each element.
KERNEL(merge_splits, 512, 1, float* out, const float* partials, u32 splits) {
    __shared__ float2 ends[256];
    const u32 dim = blockDim.x;
    partials += u64(blockIdx.x) * splits * (dim + 2);
    for (u32 i = threadIdx.x; i < splits; i += dim) ends[i] = load<float2>(partials + i * (dim + 2) + dim);
    __syncthreads();
    float highest = LOWEST, total = 0, sum = 0;
    for (u32 i = 0; i < splits; i++) highest = fmaxf(highest, ends[i].x);
#pragma unroll 8
    for (u32 i = 0; i < splits; i++) {
        const float weight = __expf(ends[i].x - highest);
        total += weight * ends[i].y;
        sum += weight * load<float>(partials + i * (dim + 2) + threadIdx.x);
    }
    out[u64(blockIdx.x) * dim + threadIdx.x] = sum / total;
}
