// How keys and values are stored, and what all kinds of attention do with them.
#pragma once

#include "common.cuh"

struct KvF32 {
    using Stored = float;
    static constexpr bool EXACT = true, SCALED = false;
    static DEVICE Stored encode(float value) { return saturate(value); }
    static DEVICE Eight eight(const Stored* from) { return split(load<float4>(from), load<float4>(from + 4)); }
    static DEVICE Eight eight(const Stored* first, const Stored* second) {
        return split(load<float4>(first), load<float4>(second));
    }
};

struct KvF16 {
    using Stored = u16;
    static constexpr bool EXACT = false, SCALED = false;
    static DEVICE Stored encode(float value) { return to_halves(saturate(value), 0); }
    static DEVICE Eight eight(const Stored* from) { return {load<uint4>(from), {}}; }
    static DEVICE Eight eight(const Stored* first, const Stored* second) {
        const uint2 a = load<uint2>(first), b = load<uint2>(second);
        return {{a.x, a.y, b.x, b.y}, {}};
    }
};

struct KvInt8 {
    using Stored = u8;
    static constexpr bool EXACT = false, SCALED = true;
    static DEVICE Stored encode(float value) { return __float2int_rn(value); }
    static DEVICE Eight eight(const Stored* from) {
        const uint2 bytes = load<uint2>(from);
        return {bytes_to_halves(bytes.x, bytes.y), {}};
    }
    static DEVICE Eight eight(const Stored* first, const Stored* second) {
        return {bytes_to_halves(load<u32>(first), load<u32>(second)), {}};
    }
};

// One of eight numbers.
template <class Kv> DEVICE float element_of(const Eight& eight, u32 index) {
    const auto of = [&](uint4 halves) {
        const u32 pairs[4] = {halves.x, halves.y, halves.z, halves.w};
        return from_half(pairs[index / 2] >> 16 * (index % 2));
    };
    return Kv::EXACT ? of(eight.high) + of(eight.low) : of(eight.high);
}

template <class Kv> DEVICE float dot_eight(Eight eight, const float* x) {
    float sum = 0;
#pragma unroll
    for (u32 j = 0; j < 8; j++) sum += element_of<Kv>(eight, j) * x[j];
    return sum;
}

// What a warp's values must be multiplied by once they are stored.
template <class Kv> DEVICE float stored_scale(const float* x, u32 dim) {
    if constexpr (!Kv::SCALED) return 1;
    float largest = 0;
    for (u32 i = threadIdx.x; i < dim; i += 32) largest = fmaxf(largest, fabsf(x[i]));
    return lanes_max(largest, 32) / 127;
}

DEVICE float invert_scale(float scale) { return scale > 1e-37f ? 1 / scale : 0; }

// A lane's fragments of its two queries, for each 32 elements. They are in shared memory only to spare registers.
template <class Kv> struct Fragments {
    static constexpr u32 PARTS = Kv::EXACT ? 2 : 1, SLAB_WORDS = 2 * PARTS * 32;
    uint4* kept;

    DEVICE Eight get(u32 slab, u32 h) const {
        const uint4* at = kept + slab * SLAB_WORDS + h * PARTS * 32;
        return {at[0], at[32 * (PARTS - 1)]};
    }

    // Keeps every `step`th slab. Returns what the products with them must be multiplied by.
    DEVICE float put(u32 h, const float* query, u32 slabs, u32 first, u32 step) const {
        const auto four = [&](u32 i) { return load<float4>(query + i / 2 * 32 + threadIdx.x % 4 * 8 + i % 2 * 4); };
        float largest = 0;
        for (u32 i = 0; i < 2 * slabs; i++) largest = fmaxf(largest, largest_size(four(i)));
        const float factor = half_range_factor(lanes_max(largest, 4));
        for (u32 slab = first; slab < slabs; slab += step) {
            const Eight eight = split(times(four(2 * slab), factor), times(four(2 * slab + 1), factor));
            uint4* at = kept + slab * SLAB_WORDS + h * PARTS * 32;
            at[0] = eight.high;
            if constexpr (Kv::EXACT) at[32] = eight.low;
        }
        return invert_power_of_two(factor);
    }
};

// A query's softmax so far. Several lanes share it, and each has its own part of the total.
struct RunningSoftmax {
    float highest = LOWEST, total = 0;

    // Only the first split of a context has the sink.
    DEVICE void start(const float* sinks, u32 head, bool is_first_lane) {
        if (sinks && blockIdx.y == 0) highest = sinks[head], total = is_first_lane;
    }

    // Turns the lane's scores into weights, or into 0 where they are LOWEST. Returns what earlier sums must be
    // multiplied by.
    template <u32 N> DEVICE float add(float (&scores)[N], u32 lanes) {
        float best = highest;
#pragma unroll
        for (u32 t = 0; t < N; t++) best = fmaxf(best, scores[t]);
        best = lanes_max(best, lanes);
        const float fade = __expf(highest - best);
        highest = best, total *= fade;
#pragma unroll
        for (u32 t = 0; t < N; t++) scores[t] = scores[t] == LOWEST ? 0 : __expf(scores[t] - best), total += scores[t];
        return fade;
    }
};

// Where a query's sums go: to [query][dim], or with several splits to [query][split][dim + 2] for `merge_splits`.
struct Output {
    float *sums, factor;

    // All of the softmax's lanes must call this.
    DEVICE Output(float* out, u32 query, u32 dim, const RunningSoftmax& softmax, u32 lanes, bool writes_ends) {
        const bool whole = gridDim.y == 1;
        const float total = lanes_sum(softmax.total, lanes);
        sums = out + (u64(query) * gridDim.y + blockIdx.y) * (whole ? dim : dim + 2), factor = whole ? 1 / total : 1;
        if (!whole && writes_ends) sums[dim] = softmax.highest, sums[dim + 1] = total;
    }
};
