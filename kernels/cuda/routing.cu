// From the router's logits to each token's experts, and back to one sum.
#include "routing.cuh"

// A softmax keeps the order of its logits, so they serve for the choice.
DEVICE float score(float logit, Scoring scoring) {
    return scoring == SOFTMAX ? logit : scoring == SIGMOID ? sigmoid(logit) : sqrtf(softplus(logit));
}

// Sorts by score, and then the lower number first.
DEVICE u64 rank_of(float score, u32 number) { return u64(sortable(score)) << 32 | ~number; }

// For one warp, with a lane for each group. Gives a bit for each that is used.
template <class Score> DEVICE u32 choose_groups(const Route& r, Score biased) {
    const u32 lane = threadIdx.x, size = r.experts / r.groups;
    float first = LOWEST, second = LOWEST;
    for (u32 i = 0; i < size; i++) {
        const float member = biased(min(lane, r.groups - 1) * size + i);
        second = fmaxf(second, fminf(first, member)), first = fmaxf(first, member);
    }
    const u64 own = lane < r.groups ? rank_of(first + second, lane) : 0;
    u32 better = 0;
    for (u32 distance = 1; distance < 32; distance++) better += shuffle_xor(own, distance) > own;
    return lanes_sum(u32(better < r.used_groups) << lane, 32);
}

// For one warp.
DEVICE void choose_experts(const Route& r, u32 row) {
    const u32 lane = threadIdx.x, experts = r.experts, top_k = r.top_k;
    const float* logits = r.logits + u64(row) * experts;
    const auto biased = [&](u32 expert) {
        const float own = score(load<float>(logits + expert), r.scoring);
        return r.biases ? own + load<float>(r.biases + u64(row) * r.bias_stride + expert) : own;
    };
    const bool has_groups = r.used_groups < r.groups;
    const u32 used = has_groups ? choose_groups(r, biased) : 0;
    const auto rank = [&](u32 expert) {
        const bool is_dropped = has_groups && !(used >> expert / (experts / r.groups) & 1);
        return rank_of(is_dropped ? LOWEST : biased(expert), expert);
    };
    u64 previous = ~0ull;
    u32 own = 0;
    for (u32 place = 0; place < top_k; place++) {
        u64 best = 0;
#pragma unroll 8
        for (u32 expert = lane; expert < experts; expert += 32) {
            if (const u64 found = rank(expert); place == 0 || found < previous) best = max(best, found);
        }
#pragma unroll
        for (u32 distance = 16; distance > 0; distance /= 2) best = max(best, shuffle_xor(best, distance));
        previous = best;
        if (lane == place) own = ~u32(best);
    }
    const float logit = lane < top_k ? logits[own] : LOWEST, highest = lanes_max(logit, 32);
    const float odds = r.scoring == SOFTMAX ? __expf(logit - highest) : score(logit, r.scoring);
    float total = r.normalize ? odds : r.scoring != SOFTMAX && lane == 0;
    if (!r.normalize && r.scoring == SOFTMAX) {
        for (u32 expert = lane; expert < experts; expert += 32) total += __expf(logits[expert] - highest);
    }
    const float weight = odds / (lanes_sum(total, 32) + 1e-20f) * r.scale;
    if (lane >= top_k) return;
    const RoutedExpert choice = {own, r.scales ? weight * r.scales[own] : weight};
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
