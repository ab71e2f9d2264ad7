// Flash attention over pages. A head of a page is keys as [token][dim], then values as [dim][token], so that both load
// straight into tensor-core fragments, then for int8 the keys' scales and the values'.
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

struct Attention {
    const Row* rows;
    // The first row of each sequence.
    const u32* runs;
    const float *queries, *keys, *values;
    // [row][budget + 1]: the row's chosen blocks in order, then its incomplete one. Null selects all.
    const u32* selection;
    // [row][head][dim], or with several splits [row][head][split][dim + 2], for `merge_splits`.
    float* out;
    u32 layer_offset, head_bytes, kv_heads, group, dim, budget;
    float scale;
    // A token also sees those after it.
    u32 bidirectional;

    template <class Kv> DEVICE typename Kv::Stored* head(const Row& row, u32 page, u32 head) const {
        return reinterpret_cast<typename Kv::Stored*>(row.pages[page] + layer_offset + head * head_bytes);
    }

    // The tokens in the context of a row, which for a sparse layer are those of its selection.
    DEVICE u32 seen(u32 number) const {
        const Row row = rows[number];
        if (selection) return min(row.position + 1, budget * INDEX_BLOCK + (row.position + 1) % INDEX_BLOCK);
        return row.position + (bidirectional ? row.end - number : 1);
    }

    // Where a block of that context starts in the sequence. Past its end, the last block stands in.
    DEVICE u32 block_start(u32 number, u32 block, u32 seen) const {
        block = min(block, (seen - 1) / INDEX_BLOCK);
        return INDEX_BLOCK * (selection ? load<u32>(selection + u64(number) * (budget + 1) + block) : block);
    }
};

// One token of a head, and the rest of its block after it.
template <class Kv> struct Place {
    const typename Kv::Stored* head;
    u32 token;

    DEVICE const typename Kv::Stored* key(u32 dim) const { return head + token * dim; }
    DEVICE const typename Kv::Stored* value(u32 dim, u32 element) const {
        return head + (dim + element) * PAGE_TOKENS + token;
    }
    // The key's, and PAGE_TOKENS further on the value's.
    DEVICE const float* scale(u32 dim) const {
        return reinterpret_cast<const float*>(head + 2 * PAGE_TOKENS * dim) + token;
    }
};

template <class Kv> DEVICE Place<Kv> place_of(const Attention& a, const Row& row, u32 kv_head, u32 position) {
    return {a.head<Kv>(row, position / PAGE_TOKENS, kv_head), position % PAGE_TOKENS};
}

// Blocks of one warp: [key or value][head][row].
template <class Kv> DEVICE void store(const Attention& a) {
    const Row row = a.rows[blockIdx.x];
    const u32 token = row.position % PAGE_TOKENS, is_value = blockIdx.z;
    const float* x = (is_value ? a.values : a.keys) + (u64(blockIdx.x) * a.kv_heads + blockIdx.y) * a.dim;
    auto* head = a.head<Kv>(row, row.position / PAGE_TOKENS, blockIdx.y);
    float inverse = 1;
    if constexpr (Kv::SCALED) {
        float largest = 0;
        for (u32 i = threadIdx.x; i < a.dim; i += 32) largest = fmaxf(largest, fabsf(x[i]));
        const float scale = lanes_max(largest, 32) / 127;
        inverse = scale > 1e-37f ? 1 / scale : 0;
        float* scales = reinterpret_cast<float*>(head + 2 * PAGE_TOKENS * a.dim);
        if (threadIdx.x == 0) scales[is_value * PAGE_TOKENS + token] = scale;
    }
    for (u32 i = threadIdx.x; i < a.dim; i += 32) {
        head[is_value ? (a.dim + i) * PAGE_TOKENS + token : token * a.dim + i] = Kv::encode(x[i] * inverse);
    }
}

// Blocks: [sequence and KV head][split][queries]. A warp works alone on 16 of the queries that read one KV head, and
// on every page of its split. A lane has two queries, and of each page the tokens 8c to 8c + 7. If SPARSE, a warp's
// queries are one token's, and its pages are eight selected blocks each.
template <class Kv, u32 MAX_DIM, bool SPARSE> DEVICE void attend(const Attention& a) {
    constexpr u32 PARTS = Kv::EXACT ? 2 : 1;
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, c = lane % 4;
    const u32 kv_head = blockIdx.z % a.kv_heads, slabs = a.dim / 32;
    const Row run = a.rows[a.runs[blockIdx.z / a.kv_heads]];
    // The latest tokens have the most to do, so they go first.
    const u32 token_queries = SPARSE ? (a.group + 15) / 16 * 16 : a.group;
    const u32 queries = (run.end - run.first) * token_queries;
    const u32 first = 16 * ((gridDim.x - 1 - blockIdx.x) * (blockDim.x / 32) + warp);
    if (first >= queries) return;

    // The lane's own fragments, in shared memory only to spare registers.
    uint4* kept = shared_memory() + warp * slabs * 2 * PARTS * 32 + lane;
    const auto query_at = [&](u32 slab, u32 h) { return kept + (2 * slab + h) * PARTS * 32; };
    u32 seen[2], heads[2];
    float score_factors[2];
#pragma unroll
    for (u32 h = 0; h < 2; h++) {
        const u32 query = min(first + g + 8 * h, queries - 1);
        const u32 number = run.first + query / token_queries;
        seen[h] = a.seen(number);
        heads[h] = (number * a.kv_heads + kv_head) * a.group + min(query % token_queries, a.group - 1);
        const auto four = [&](u32 slab, u32 which) {
            return load<float4>(a.queries + u64(heads[h]) * a.dim + 32 * slab + 8 * c + 4 * which);
        };
        float largest = 0;
        for (u32 i = 0; i < 2 * slabs; i++) largest = fmaxf(largest, largest_size(four(i / 2, i % 2)));
        const float factor = half_range_factor(lanes_max(largest, 4));
        score_factors[h] = a.scale * invert_power_of_two(factor);
        for (u32 slab = 0; slab < slabs; slab++) {
            const Eight eight = split(times(four(slab, 0), factor), times(four(slab, 1), factor));
            query_at(slab, h)[0] = eight.high;
            if constexpr (Kv::EXACT) query_at(slab, h)[32] = eight.low;
        }
    }

    float out[MAX_DIM / 8][4] = {}, highest[2] = {LOWEST, LOWEST}, totals[2] = {};
    const u32 last_row = run.first + min(first + 15, queries - 1) / token_queries, context = a.seen(last_row);
    for (u32 page = blockIdx.y; page * PAGE_TOKENS < context; page += gridDim.y) {
        u32 visible[2];
#pragma unroll
        for (u32 h = 0; h < 2; h++) {
            const int earlier = seen[h] - (page * PAGE_TOKENS + 8 * c);
            visible[h] = (1 << max(0, min(earlier, 8))) - 1;
        }
        // The two blocks whose keys the lane loads, and the two whose values it does.
        Place<Kv> keys[2], values[2];
#pragma unroll
        for (u32 b = 0; b < 2; b++) {
            const auto place = [&](u32 pair) -> Place<Kv> {
                if constexpr (!SPARSE) return {a.head<Kv>(run, page, kv_head), 8 * pair + INDEX_BLOCK * b};
                const u32 start = a.block_start(last_row, page * PAGE_BLOCKS + 2 * pair + b, context);
                return place_of<Kv>(a, run, kv_head, start);
            };
            keys[b] = place(g / 2), values[b] = place(c);
        }
        const auto scale_of = [&](u32 t, u32 offset) {
            return load<float>(values[t / 4].scale(a.dim) + offset + t % 4);
        };

        // scores[j][2 * h + e] is for query h and the token 8c + 2j + e.
        float scores[4][4] = {};
#pragma unroll 2
        for (u32 slab = 0; slab < slabs; slab++) {
            const Eight upper = {query_at(slab, 0)[0], query_at(slab, 0)[32 * (PARTS - 1)]};
            const Eight lower = {query_at(slab, 1)[0], query_at(slab, 1)[32 * (PARTS - 1)]};
#pragma unroll
            for (u32 j = 0; j < 4; j++) {
                const auto* key = keys[j / 2].key(a.dim) + (2 * (j % 2) + g % 2) * a.dim + 32 * slab + 8 * c;
                multiply<Kv::EXACT>(scores[j], upper, lower, Kv::eight(key));
            }
        }

        Eight weights[2];
        float fade[2];
#pragma unroll
        for (u32 h = 0; h < 2; h++) {
            float w[8], best = highest[h];
#pragma unroll
            for (u32 t = 0; t < 8; t++) {
                const float factor = score_factors[h] * (Kv::SCALED ? scale_of(t, 0) : 1);
                w[t] = visible[h] >> t & 1 ? factor * scores[t / 2][2 * h + t % 2] : LOWEST;
                best = fmaxf(best, w[t]);
            }
            best = lanes_max(best, 4);
            fade[h] = __expf(highest[h] - best), highest[h] = best, totals[h] *= fade[h];
#pragma unroll
            for (u32 t = 0; t < 8; t++) {
                w[t] = visible[h] >> t & 1 ? __expf(w[t] - best) : 0;
                totals[h] += w[t];
                if constexpr (Kv::SCALED) w[t] = saturate(w[t] * scale_of(t, PAGE_TOKENS));
            }
            weights[h] = split({w[0], w[1], w[2], w[3]}, {w[4], w[5], w[6], w[7]});
        }
#pragma unroll
        for (u32 n = 0; n < MAX_DIM / 8; n++) {
#pragma unroll
            for (u32 i = 0; i < 4; i++) out[n][i] *= fade[i / 2];
            // Past the head's end the last values are used again and dropped, so that no branch parts the loads.
            const u32 element = min(8 * n, a.dim - 8) + g;
            const auto* value = values[0].value(a.dim, element);
            const Eight eight = SPARSE ? Kv::eight(value, values[1].value(a.dim, element)) : Kv::eight(value);
            multiply<Kv::EXACT>(out[n], weights[0], weights[1], eight);
        }
    }

#pragma unroll
    for (u32 h = 0; h < 2; h++) {
        const bool whole = gridDim.y == 1;
        const float total = lanes_sum(totals[h], 4), factor = whole ? 1 / total : 1;
        const u32 query = first + g + 8 * h;
        if (query >= queries || query % token_queries >= a.group) continue;
        const u64 start = whole ? u64(heads[h]) * a.dim : (u64(heads[h]) * gridDim.y + blockIdx.y) * (a.dim + 2);
        float2* pairs = reinterpret_cast<float2*>(a.out + start);
#pragma unroll
        for (u32 n = 0; n < MAX_DIM / 8; n++) {
            if (8 * n < a.dim) pairs[4 * n + c] = {out[n][2 * h] * factor, out[n][2 * h + 1] * factor};
        }
        if (!whole && c == 0) pairs[a.dim / 2] = {highest[h], total};
    }
}

template <class Kv> DEVICE float dot_eight(Eight eight, const float* x) {
    float sum = 0;
    const auto add = [&](uint4 halves) {
        const u32 pairs[4] = {halves.x, halves.y, halves.z, halves.w};
#pragma unroll
        for (u32 j = 0; j < 8; j++) sum += from_half(pairs[j / 2] >> 16 * (j % 2)) * x[j];
    };
    add(eight.high);
    if constexpr (Kv::EXACT) add(eight.low);
    return sum;
}

// `attend` without tensor cores. Blocks of one warp: [split][head of a row]. A lane scores one token of each page, and
// sums every 32nd element of the values.
template <class Kv, u32 MAX_DIM> DEVICE void attend_plain(const Attention& a) {
    __shared__ float weights[PAGE_TOKENS];
    __shared__ Place<Kv> places[PAGE_TOKENS];
    const u32 lane = threadIdx.x, number = blockIdx.x / (a.kv_heads * a.group);
    const Row row = a.rows[number];
    const u32 seen = a.seen(number);
    const float* query = a.queries + u64(blockIdx.x) * a.dim;
    float out[MAX_DIM / 32] = {}, highest = LOWEST, total = 0;
    for (u32 page = blockIdx.y; page * PAGE_TOKENS < seen; page += gridDim.y) {
        const u32 token = page * PAGE_TOKENS + lane;
        const bool visible = token < seen;
        const u32 position = a.block_start(number, token / INDEX_BLOCK, seen) + token % INDEX_BLOCK;
        const Place<Kv> place = place_of<Kv>(a, row, blockIdx.x / a.group % a.kv_heads, position);
        const float* scales = place.scale(a.dim);
        float product = 0;
        for (u32 i = 0; i < a.dim; i += 8) product += dot_eight<Kv>(Kv::eight(place.key(a.dim) + i), query + i);
        const float score = visible ? a.scale * (Kv::SCALED ? scales[0] : 1) * product : LOWEST;
        const float best = fmaxf(highest, lanes_max(score, 32)), fade = __expf(highest - best);
        const float weight = visible ? __expf(score - best) : 0;
        highest = best, total = total * fade + weight;
        __syncthreads();
        weights[lane] = weight * (Kv::SCALED ? scales[PAGE_TOKENS] : 1);
        places[lane] = place;
        __syncthreads();
#pragma unroll
        for (u32 n = 0; n < MAX_DIM / 32; n++) {
            if (32 * n >= a.dim) break;
            out[n] *= fade;
            for (u32 t = 0; t < PAGE_TOKENS; t += 8) {
                const u32 element = 32 * n + lane;
                const Eight eight = Kv::eight(places[t].value(a.dim, element), places[t + 4].value(a.dim, element));
                out[n] += dot_eight<Kv>(eight, weights + t);
            }
        }
    }
    total = lanes_sum(total, 32);
    const bool whole = gridDim.y == 1;
    float* to = a.out + (u64(blockIdx.x) * gridDim.y + blockIdx.y) * (whole ? a.dim : a.dim + 2);
#pragma unroll
    for (u32 n = 0; n < MAX_DIM / 32; n++) {
        if (32 * n < a.dim) to[32 * n + lane] = whole ? out[n] / total : out[n];
    }
    if (!whole && lane == 0) to[a.dim] = highest, to[a.dim + 1] = total;
}
