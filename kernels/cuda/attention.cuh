// Flash attention over pages. A head of a page is keys as [token][dim], then values as [dim][token], so that both load
// straight into tensor-core fragments, then for int8 the keys' scales and the values'.
#pragma once

#include "kv_types.cuh"

struct Attention {
    const Row* rows;
    // The first row of each sequence that the launch has rows of.
    const u32* runs;
    // These and `out` start at `first_row`.
    const float *queries, *keys, *values;
    // Null, or a score for each query head.
    const float* sinks;
    // [row][budget + 1]: the row's chosen blocks in order, then its incomplete one. Null selects all.
    const u32* selection;
    float* out;
    u32 layer_offset, head_bytes, kv_heads, group, dim, budget;
    float scale;
    // A token also sees those after it.
    u32 bidirectional;
    // Unless these are 0, a token sees only so many, which lie in a ring of pages in the state.
    u32 window, ring_pages;
    u32 first_row, end_row;

    template <class Kv> DEVICE typename Kv::Stored* head(const Row& row, u32 page, u32 head) const {
        u8* block = window ? reinterpret_cast<u8*>(row.state) : row.pages[page];
        if (window) head += page % ring_pages * kv_heads;
        return reinterpret_cast<typename Kv::Stored*>(block + layer_offset + head * head_bytes);
    }

    // Of the tokens that a row has seen, those that have left its window.
    DEVICE u32 forgotten(u32 seen) const { return window ? seen - min(seen, window) : 0; }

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
    const Row row = a.rows[a.first_row + blockIdx.x];
    const u32 token = row.position % PAGE_TOKENS, is_value = blockIdx.z;
    const float* x = (is_value ? a.values : a.keys) + (u64(blockIdx.x) * a.kv_heads + blockIdx.y) * a.dim;
    auto* head = a.head<Kv>(row, row.position / PAGE_TOKENS, blockIdx.y);
    const float scale = stored_scale<Kv>(x, a.dim), inverse = invert_scale(scale);
    if (Kv::SCALED && threadIdx.x == 0) {
        reinterpret_cast<float*>(head + 2 * PAGE_TOKENS * a.dim)[is_value * PAGE_TOKENS + token] = scale;
    }
    for (u32 i = threadIdx.x; i < a.dim; i += 32) {
        head[is_value ? (a.dim + i) * PAGE_TOKENS + token : token * a.dim + i] = Kv::encode(x[i] * inverse);
    }
}

// Blocks: [sequence, KV head and MAX_DIM elements of the values][split][queries]. A warp works alone on 16 of the
// queries that read one KV head, and on every page of its split. A lane has two queries, and of each page the tokens 8c
// to 8c + 7. If SPARSE, a warp's queries are one token's, and its pages are eight selected blocks each.
template <class Kv, u32 MAX_DIM, bool SPARSE> DEVICE void attend(const Attention& a) {
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, c = lane % 4;
    const u32 parts = (a.dim + MAX_DIM - 1) / MAX_DIM, first_element = blockIdx.z % parts * MAX_DIM;
    const u32 kv_head = blockIdx.z / parts % a.kv_heads, slabs = a.dim / 32;
    const Row run = a.rows[a.runs[blockIdx.z / parts / a.kv_heads]];
    const u32 first_row = max(run.first, a.first_row);
    // The latest tokens have the most to do, so they go first.
    const u32 token_queries = SPARSE ? (a.group + 15) / 16 * 16 : a.group;
    const u32 queries = (min(run.end, a.end_row) - first_row) * token_queries;
    const u32 first = 16 * ((gridDim.x - 1 - blockIdx.x) * (blockDim.x / 32) + warp);
    if (first >= queries) return;

    const Fragments<Kv> fragments = {shared_memory() + warp * slabs * Fragments<Kv>::SLAB_WORDS + lane};
    u32 seen[2], heads[2];
    float score_factors[2];
    RunningSoftmax softmaxes[2];
#pragma unroll
    for (u32 h = 0; h < 2; h++) {
        const u32 query = min(first + g + 8 * h, queries - 1), number = first_row + query / token_queries;
        const u32 head = kv_head * a.group + min(query % token_queries, a.group - 1);
        seen[h] = a.seen(number);
        heads[h] = (number - a.first_row) * a.kv_heads * a.group + head;
        score_factors[h] = a.scale * fragments.put(h, a.queries + u64(heads[h]) * a.dim, slabs, 0, 1);
        softmaxes[h].start(a.sinks, head, c == 0);
    }

    float out[MAX_DIM / 8][4] = {};
    const u32 last_row = first_row + min(first + 15, queries - 1) / token_queries, context = a.seen(last_row);
    const u32 first_page = a.forgotten(a.seen(first_row + first / token_queries)) / PAGE_TOKENS;
    for (u32 page = first_page + blockIdx.y; page * PAGE_TOKENS < context; page += gridDim.y) {
        const auto before = [&](u32 end) { return (1 << max(0, min(int(end - page * PAGE_TOKENS - 8 * c), 8))) - 1; };
        u32 visible[2];
#pragma unroll
        for (u32 h = 0; h < 2; h++) visible[h] = before(seen[h]) & ~before(a.forgotten(seen[h]));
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
            const Eight upper = fragments.get(slab, 0), lower = fragments.get(slab, 1);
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
            float w[8];
#pragma unroll
            for (u32 t = 0; t < 8; t++) {
                const float factor = score_factors[h] * (Kv::SCALED ? scale_of(t, 0) : 1);
                w[t] = visible[h] >> t & 1 ? factor * scores[t / 2][2 * h + t % 2] : LOWEST;
            }
            fade[h] = softmaxes[h].add(w, 4);
#pragma unroll
            for (u32 t = 0; t < 8; t++) {
                if constexpr (Kv::SCALED) w[t] = saturate(w[t] * scale_of(t, PAGE_TOKENS));
            }
            weights[h] = split({w[0], w[1], w[2], w[3]}, {w[4], w[5], w[6], w[7]});
        }
#pragma unroll
        for (u32 n = 0; n < MAX_DIM / 8; n++) {
#pragma unroll
            for (u32 i = 0; i < 4; i++) out[n][i] *= fade[i / 2];
            // Past the head's end the last values are used again and dropped, so that no branch parts the loads.
            const u32 element = min(first_element + 8 * n, a.dim - 8) + g;
            const auto* value = values[0].value(a.dim, element);
            const Eight eight = SPARSE ? Kv::eight(value, values[1].value(a.dim, element)) : Kv::eight(value);
            multiply<Kv::EXACT>(out[n], weights[0], weights[1], eight);
        }
    }

#pragma unroll
    for (u32 h = 0; h < 2; h++) {
        const u32 query = first + g + 8 * h;
        const bool is_own = query < queries && query % token_queries < a.group;
        const Output to(a.out, heads[h], a.dim, softmaxes[h], 4, is_own && c == 0 && first_element == 0);
        float2* pairs = reinterpret_cast<float2*>(to.sums + first_element);
#pragma unroll
        for (u32 n = 0; n < MAX_DIM / 8; n++) {
            if (!is_own || first_element + 8 * n >= a.dim) break;
            pairs[4 * n + c] = {out[n][2 * h] * to.factor, out[n][2 * h + 1] * to.factor};
        }
    }
}

// `attend` without tensor cores. Blocks of one warp: [split][head of a row]. A lane scores one token of each page, and
// sums every 32nd element of the values.
template <class Kv, u32 MAX_DIM> DEVICE void attend_plain(const Attention& a) {
    __shared__ float weights[PAGE_TOKENS];
    __shared__ Place<Kv> places[PAGE_TOKENS];
    const u32 lane = threadIdx.x, heads = a.kv_heads * a.group, number = a.first_row + blockIdx.x / heads;
    const Row row = a.rows[number];
    const u32 seen = a.seen(number);
    const float* query = a.queries + u64(blockIdx.x) * a.dim;
    float out[MAX_DIM / 32] = {};
    RunningSoftmax softmax;
    softmax.start(a.sinks, blockIdx.x % heads, lane == 0);
    for (u32 page = a.forgotten(seen) / PAGE_TOKENS + blockIdx.y; page * PAGE_TOKENS < seen; page += gridDim.y) {
        const u32 token = page * PAGE_TOKENS + lane;
        const bool visible = a.forgotten(seen) <= token && token < seen;
        const u32 position = a.block_start(number, token / INDEX_BLOCK, seen) + token % INDEX_BLOCK;
        const Place<Kv> place = place_of<Kv>(a, row, blockIdx.x / a.group % a.kv_heads, position);
        const float* scales = place.scale(a.dim);
        float product = 0;
        for (u32 i = 0; i < a.dim; i += 8) product += dot_eight<Kv>(Kv::eight(place.key(a.dim) + i), query + i);
        float weight[1] = {visible ? a.scale * (Kv::SCALED ? scales[0] : 1) * product : LOWEST};
        const float fade = softmax.add(weight, 32);
        __syncthreads();
        weights[lane] = weight[0] * (Kv::SCALED ? scales[PAGE_TOKENS] : 1);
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
    const Output to(a.out, blockIdx.x, a.dim, softmax, 32, lane == 0);
#pragma unroll
    for (u32 n = 0; n < MAX_DIM / 32; n++) {
        if (32 * n < a.dim) to.sums[32 * n + lane] = out[n] * to.factor;
    }
}
