// Residual streams that are mixed by a doubly stochastic matrix. The formulas are those of src/cpu/hyper_connection.rs.
#include "common.cuh"

constexpr u32 STREAMS = 4, STREAM_WEIGHTS = (2 + STREAMS) * STREAMS;

// A warp for each row. Lane 4r + c, and its twin 16 further on, holds the matrix's row r and column c.
KERNEL(weigh_streams, 32, 1, float* logits, const float* scales, const float* bases, u32 width, u32 rounds,
       float epsilon) {
    const u32 lane = threadIdx.x;
    logits += u64(blockIdx.x) * width;
    if (lane < min(width, 2 * STREAMS)) {
        const float gate = sigmoid(logits[lane] * scales[lane / STREAMS] + bases[lane]);
        logits[lane] = lane < STREAMS ? gate + epsilon : 2 * gate;
    }
    if (width < STREAM_WEIGHTS) return;
    const u32 at = 2 * STREAMS + lane % 16;
    const float logit = logits[at] * scales[2] + bases[at];
    float weight = __expf(logit - lanes_max(logit, STREAMS));
    for (u32 round = 0; round < rounds; round++) {
        const float row_total = lanes_sum(weight, STREAMS);
        weight = round == 0 ? weight / row_total + epsilon : weight / (row_total + epsilon);
        const float pair = weight + shuffle_xor(weight, STREAMS);
        weight /= pair + shuffle_xor(pair, 2 * STREAMS) + epsilon;
    }
    if (lane < 16) logits[at] = weight;
}

// Blocks: [row][256 columns of one stream].
KERNEL(read_streams, 256, 1, float* y, const float* x, const float* weights, u32 width, u32 weights_width) {
    const u32 row = blockIdx.y, col = thread_number();
    if (col >= width) return;
    float sum = 0;
#pragma unroll
    for (u32 s = 0; s < STREAMS; s++) sum += weights[row * weights_width + s] * x[u64(row * STREAMS + s) * width + col];
    y[u64(row) * width + col] = sum;
}

KERNEL(write_streams, 256, 1, float* x, const float* y, const float* weights, u32 width) {
    const u32 row = blockIdx.y, col = thread_number();
    if (col >= width) return;
    const float *shares = weights + row * STREAM_WEIGHTS + STREAMS, *mixing = shares + STREAMS;
    x += u64(row) * STREAMS * width + col;
    float before[STREAMS];
#pragma unroll
    for (u32 s = 0; s < STREAMS; s++) before[s] = x[s * width];
#pragma unroll
    for (u32 to = 0; to < STREAMS; to++) {
        float sum = shares[to] * y[u64(row) * width + col];
#pragma unroll
        for (u32 from = 0; from < STREAMS; from++) sum += mixing[from * STREAMS + to] * before[from];
        x[to * width] = sum;
    }
}
