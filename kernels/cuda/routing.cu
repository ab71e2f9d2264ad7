// From the router's logits to each token's experts, and back to one sum.
#include "routing.cuh"

// For one warp.
DEVICE void choose_experts(const Route& r, u32 row) {
    const u32 lane = threadIdx.x, experts = r.experts, top_k = r.top_k;
    const float* logits = r.logits + u64(row) * experts;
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
    float total = r.normalize ? __expf(logit - highest) : 0;
    for (u32 expert = lane; !r.normalize && expert < experts; expert += 32) total += __expf(logits[expert] - highest);
    const RoutedExpert choice = {own, __expf(logit - highest) / lanes_sum(total, 32)};
    if (lane >= top_k) return;
    r.routed[row * top_k + lane] = choice;
    if (row >= r.first_logged) r.log[(row - r.first_logged) * top_k + lane] = choice;
}

// A block for each row. The signal lets the host start while the rest of the graph still runs.
KERNEL(route, 256, 1, Route r) {
    const u64 start = u64(blockIdx.x) * r.width;
    if (threadIdx.x < 32) choose_experts(r, blockIdx.x);
    if (!r.signals) return;
    if (threadIdx.x >= 32) {
#pragma unroll 4
        for (u32 i = threadIdx.x - 32; i < r.width; i += 256 - 32) r.shared_x[start + i] = load<float>(r.x + start + i);
    }
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x == 0) r.signals[blockIdx.x] = 1;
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

// Blocks: [row][256 columns].
KERNEL(sum_experts, 256, 1, ExpertSum s) {
    const u32 row = blockIdx.y, col = thread_number();
    if (col >= s.width) return;
    const u64 own = u64(row) * s.width + col;
    float sum = s.from_host ? s.from_host[own] : 0;
#pragma unroll 5
    for (u32 at = row * s.top_k; at < (row + 1) * s.top_k; at++) {
        const float term = s.routed[at].weight * s.outputs[u64(at) * s.width + col];
        sum += s.table[s.routed[at].expert] ? term : 0;
    }
    s.y[own] = sum + (s.shared ? s.shared[own] : 0);
    take_step(s.step, s.y, s.width, row, col);
}
