// What the kernels share. The structures mirror those in src/gpu.
#pragma once

#include <intrinsics.cuh>

constexpr u32 PAGE_TOKENS = 32, INDEX_BLOCK = 4, PAGE_BLOCKS = PAGE_TOKENS / INDEX_BLOCK;
constexpr u32 ONES = 0x01010101, NIBBLES = 0x0f0f0f0f;
constexpr float LOWEST = -3e38f;

// One token of the batch. Its sequence's tokens are the rows from `first` to `end`.
struct Row {
    u8* const* pages;
    float* state;
    // Null, or where the state after this token is saved.
    float* saved_state;
    u32 position, first, end;
    // The pass leaves `state` as it is.
    u32 is_tentative;
};

struct RoutedExpert {
    u32 expert;
    float weight;
};

DEVICE u32 thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }
DEVICE float sigmoid(float x) { return 1.0f / (1.0f + __expf(-x)); }
DEVICE float silu(float x) { return sigmoid(x) * x; }
DEVICE float softplus(float x) { return x > 20 ? x : log1pf(__expf(x)); }
// What GELU, in its tanh form, takes the sigmoid of.
DEVICE float gelu_logit(float x) { return 1.5957692f * (x + 0.044715f * x * x * x); }
// Bits that sort as the numbers do.
DEVICE u32 sortable(float x) { return __float_as_uint(x) >> 31 ? ~__float_as_uint(x) : __float_as_uint(x) | 1u << 31; }
DEVICE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

DEVICE float4 times(float4 x, float factor) { return {x.x * factor, x.y * factor, x.z * factor, x.w * factor}; }
DEVICE float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float largest_size(float4 x) { return fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))); }

// The formulas are those of src/ops.rs.
struct Activation {
    enum Kind : u32 { SIGMOID, SILU, GELU, RELU, CLAMPED_SILU, OFFSET_SILU } kind;
    float limit;

    DEVICE float operator()(float x, float gate) const {
        if (kind == RELU) return x * fmaxf(gate, 0);
        if (kind >= CLAMPED_SILU) x = fabsf(x) > limit ? copysignf(limit, x) : x, gate = fminf(gate, limit);
        const float logit = kind == GELU ? gelu_logit(gate) : kind == OFFSET_SILU ? 1.702f * gate : gate;
        return (kind == OFFSET_SILU ? x + 1 : x) * (sigmoid(logit) * (kind == SIGMOID ? 1 : gate));
    }
};

// Limits a value to what f16 holds. A NaN stays one.
DEVICE float saturate(float x) { return fabsf(x) > 65504 ? copysignf(65504, x) : x; }

// The power of two that brings `largest` to between 2^14 and 2^15, so that as f16 it is finite and smaller values
// keep their precision.
DEVICE float half_range_factor(float largest) {
    return __uint_as_float((268 - max(__float_as_uint(largest) >> 23, 15u)) << 23);
}

DEVICE float invert_power_of_two(float factor) { return __uint_as_float((254 << 23) - __float_as_uint(factor)); }

// Over each run of `lanes` lanes, a power of two.
template <class T> DEVICE T lanes_sum(T value, u32 lanes) {
#pragma unroll
    for (u32 distance = 16; distance > 0; distance /= 2) {
        if (distance < lanes) value += shuffle_xor(value, distance);
    }
    return value;
}

DEVICE float lanes_max(float value, u32 lanes) {
#pragma unroll
    for (u32 distance = lanes / 2; distance > 0; distance /= 2) {
        value = fmaxf(value, shuffle_xor(value, distance));
    }
    return value;
}

// Over each run of `threads` threads, a power of two. The whole block must call it.
DEVICE float threads_sum(float value, u32 threads) {
    __shared__ float warps[32];
    value = lanes_sum(value, threads);
    if (threads <= 32) return value;
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    const u32 count = threads / 32;
    return lanes_sum(warps[(threadIdx.x / 32 & -count) + (threadIdx.x & (count - 1))], count);
}

// Eight numbers for `mma`. Where f16 is not exact enough, `low` holds what rounding to `high` lost.
struct Eight {
    uint4 high, low;
};

DEVICE u32 rounding_error(float a, float b, u32 halves) {
    return to_halves(a - from_half(halves), b - from_half(halves >> 16));
}

DEVICE Eight split(float4 a, float4 b) {
    const uint4 high = {to_halves(a.x, a.y), to_halves(a.z, a.w), to_halves(b.x, b.y), to_halves(b.z, b.w)};
    return {high,
            {rounding_error(a.x, a.y, high.x), rounding_error(a.z, a.w, high.y), rounding_error(b.x, b.y, high.z),
             rounding_error(b.z, b.w, high.w)}};
}

template <bool EXACT> DEVICE void multiply(float (&sums)[4], Eight top, Eight bottom, Eight right) {
    if constexpr (EXACT) {
        mma(sums, top.low, bottom.low, right.high);
        mma(sums, top.high, bottom.high, right.low);
    }
    mma(sums, top.high, bottom.high, right.high);
}

// Eight signed bytes as f16. Under the high byte 0x64, a low byte n makes the f16 1024 + n.
DEVICE uint4 bytes_to_halves(u32 first, u32 second) {
    const auto pair = [](u32 bytes, u32 picks) {
        constexpr u32 ONE = 0x3c003c00, MINUS_1152 = 0xe480e480;
        return fma_halves(permute(bytes ^ 0x80 * ONES, 0x64, picks), ONE, MINUS_1152);
    };
    return {pair(first, 0x4140), pair(first, 0x4342), pair(second, 0x4140), pair(second, 0x4342)};
}
