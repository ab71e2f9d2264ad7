// From the router's logits to each token's experts, and back to one sum.
#include "common.cuh"

// A block for each row, whose first warp chooses. Rows from `first_logged` on are also written to the host's `log`,
// and with `shared_x` the host gets the row of `x`, to compute the experts that are not in VRAM.
KERNEL(route, 256, 1, RoutedExpert* routed, RoutedExpert* log, float* shared_x, const float* x, const float* logits,
       u32 width, u32 experts, u32 top_k, u32 normalize, u32 first_logged) {
    const u32 row = blockIdx.x, lane = threadIdx.x;
    if (lane >= 32) {
#pragma unroll 4
        for (u32 i = lane - 32; shared_x && i < width; i += 256 - 32) {
            shared_x[u64(row) * width + i] = load<float>(x + u64(row) * width + i);
        }
        return;
    }
    logits += u64(row) * experts;
    // Sorts by logit, and then the lower number first.
    const auto rank = [&](u32 expert) {
        const u32 bits = load<u32>(logits + expert);
        return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~expert;
    };
    u64 previous = ~0ull;
    u32 own = 0;
    for (u32 place = 0; place < top_k; place++) {
        u64 best = 0;
#pragma unroll 8
        for (u32 expert = lane; expert < experts; expert += 32) {
            if (place == 0 || rank(expert) < previous) best = max(best, rank(expert));
        }
#pragma unroll
        for (u32 distance = 16; distance > 0; distance /= 2) best = max(best, shuffle_xor(best, distance));
        previous = best;
        if (lane == place) own = ~u32(best);
    }
    const float logit = lane < top_k ? logits[own] : LOWEST, highest = lanes_max(logit, 32);
    float total = normalize ? __expf(logit - highest) : 0;
    for (u32 expert = lane; !normalize && expert < experts; expert += 32) total += __expf(logits[expert] - highest);
    const RoutedExpert choice = {own, __expf(logit - highest) / lanes_sum(total, 32)};
    if (lane >= top_k) return;
    routed[row * top_k + lane] = choice;
    if (row >= first_logged) log[(row - first_logged) * top_k + lane] = choice;
}

// A block for each expert. The order of its members varies, but no sum depends on it.
KERNEL(list_members, 256, 1, u32* members, const RoutedExpert* routed, u32 count, u32 max_members) {
    __shared__ u32 found;
    members += u64(blockIdx.x) * (1 + max_members);
    if (threadIdx.x == 0) found = 0;
    __syncthreads();
    for (u32 at = threadIdx.x; at < count; at += 256) {
        if (load<u32>(&routed[at].expert) == blockIdx.x) members[1 + atomicAdd(&found, 1)] = at;
    }
    __syncthreads();
    if (threadIdx.x == 0) members[0] = found;
}

// Blocks: [row][256 columns]. `from_host` is the sum of the experts that `table` lacks, or null.
KERNEL(sum_experts, 256, 1, float* y, const float* outputs, const float* from_host, const RoutedExpert* routed,
       const u64* table, u32 width, u32 top_k) {
    const u32 row = blockIdx.y, col = thread_number();
    if (col >= width) return;
    float sum = from_host ? from_host[u64(row) * width + col] : 0;
#pragma unroll 5
    for (u32 at = row * top_k; at < (row + 1) * top_k; at++) {
        const float term = routed[at].weight * outputs[u64(at) * width + col];
        sum += table[routed[at].expert] ? term : 0;
    }
    y[u64(row) * width + col] = sum;
}
