// A matrix times a few tokens, bound by memory. Quantized weights meet int8 activations, as on the CPU.
#pragma once

#include "product.cuh"

constexpr u32 MATVEC_THREADS = 256, MATVEC_TOKENS = 4;

// One token in shared memory: for each group its first 16 codes, its last 16, and its scale and sums.
struct Int8Row {
    uint4* codes;
    u32 groups;

    DEVICE Int8Row(u32 token, u32 groups) : codes(shared_memory() + 3 * token * groups), groups(groups) {}
    DEVICE float4* scales() const { return reinterpret_cast<float4*>(codes + 2 * groups); }

    // Every block does this for itself, which is quicker than a launch of its own.
    DEVICE void quantize(const float* x) const {
#pragma unroll 2
        for (u32 first = 0; first < 8 * groups; first += MATVEC_THREADS) {
            const u32 at = first + threadIdx.x, group = at / 8;
            const float4 v = load<float4>(x + 4 * min(at, 8 * groups - 1));
            // The second term lets a NaN through.
            const float scale = lanes_max(largest_size(v), 8) / 127 + 0 * (v.x + v.y + v.z + v.w);
            const float inverse = scale > 1e-37f ? 1 / scale : 0;
            const auto code = [&](float value) { return u32(__float2int_rn(value * inverse)) & 0xff; };
            const u32 word = code(v.x) | code(v.y) << 8 | code(v.z) << 16 | code(v.w) << 24;
            const int half = lanes_sum(dot4(word, ONES, 0), 4), other = shuffle_xor(half, 4);
            if (group >= groups) continue;
            reinterpret_cast<u32*>(codes + at / 4 % 2 * groups + group)[at % 4] = word;
            if (at % 8 == 0) scales()[group] = {scale, scale * (half + other), scale * half, scale * other};
        }
    }

    template <class F> DEVICE float times(const Group& weights, u32 group) const {
        const auto half = [&](u32 which, int sum) {
            const uint4 x = codes[which * groups + group];
            const u32* w = weights.codes + 4 * which;
            return dot4(w[3], x.w, dot4(w[2], x.z, dot4(w[1], x.y, dot4(w[0], x.x, sum))));
        };
        const float4 x = scales()[group];
        if constexpr (F::HALVES) {
            const float sum = x.x * (weights.scales[0] * half(0, 0) + weights.scales[1] * half(1, 0));
            return F::MINS ? sum - weights.mins[0] * x.z - weights.mins[1] * x.w : sum;
        }
        const float sum = x.x * weights.scales[0] * half(1, half(0, 0));
        return F::MINS ? sum - weights.mins[0] * x.y : sum;
    }
};

template <class F, u32 T> DEVICE void matvec_rows(const Product& p, const u8* weights, const u32* grid, u32 tokens) {
    const u32 first = blockIdx.x * p.tile, lane = threadIdx.x & (p.row_threads - 1);
    const u32 block_rows = MATVEC_THREADS / p.row_threads, own_row = threadIdx.x / p.row_threads;
    const float* x = p.input(first);
    for (u32 top = blockIdx.y * block_rows; top < p.rows; top += gridDim.y * block_rows) {
        const u8* row = weights + u64(min(top + own_row, p.rows - 1)) * row_bytes<F>(p.cols);
        float sums[T] = {};
        if constexpr (F::FLOAT) {
#pragma unroll 2
            for (u32 col = 4 * lane; col < p.cols; col += 4 * p.row_threads) {
                const float4 four = F::four(row, col, p.cols);
#pragma unroll
                for (u32 t = 0; t < T; t++) {
                    sums[t] += dot(four, F32::four(x + min(t, tokens - 1) * p.cols, col, p.cols));
                }
            }
        } else {
            const u32 groups = p.cols / 32;
            constexpr u32 AHEAD = T == 1 ? 2 : 1;
#pragma unroll 1
            for (u32 start = lane; start < groups; start += AHEAD * p.row_threads) {
                // No branch stands between the loads, so they are in flight together.
#pragma unroll
                for (u32 i = 0; i < AHEAD; i++) {
                    const u32 wanted = start + i * p.row_threads, group = wanted < groups ? wanted : start;
                    const Group unpacked = unpack<F>(row, group, grid);
#pragma unroll
                    for (u32 t = 0; t < T; t++) {
                        const float product = Int8Row(min(t, tokens - 1), groups).times<F>(unpacked, group);
                        sums[t] += wanted < groups ? product : 0;
                    }
                }
            }
        }
#pragma unroll
        for (u32 t = 0; t < T; t++) {
            const float sum = threads_sum(sums[t], p.row_threads);
            if (lane == 0 && t < tokens && top + own_row < p.rows) p.result(blockIdx.z, first + t)[top + own_row] = sum;
        }
    }
}

// Blocks: [plane][rows][tile of outputs].
template <class F> DEVICE void matvec(const Product& p) {
    const u32 first = blockIdx.x * p.tile, tokens = min(p.tile, p.outputs - first);
    const u8* weights = p.weights;
    if (p.table) {
        const u32 expert = p.routed[first].expert;
        if (expert < p.first_expert || expert >= p.end_expert) return;
        weights = p.table[blockIdx.z * p.experts + expert];
    }
    if (!weights) return;
    const u32* grid = stage_grid<F>(p.grid);
    if constexpr (!F::FLOAT) {
#pragma unroll 1
        for (u32 t = 0; t < tokens; t++) Int8Row(t, p.cols / 32).quantize(p.input(first + t));
        __syncthreads();
    }
    if (tokens == 1)
        matvec_rows<F, 1>(p, weights, grid, 1);
    else
        matvec_rows<F, MATVEC_TOKENS>(p, weights, grid, tokens);
}
