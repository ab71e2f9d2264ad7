// Attention of all query heads to the same latents, for one KV type. Each token has a context of its own: its window,
// then what it sees or selects of the pages.
#include "kv_types.cuh"

using Kv = VARIANT;
using Stored = Kv::Stored;

constexpr u32 WARPS = 4, MAX_VALUE_DIM = 512, GROUP_COLUMNS = 64, WARP_GROUPS = MAX_VALUE_DIM / GROUP_COLUMNS / WARPS;

// As `LatentCache` in src/cache.rs. All zeros for a cache that the layer does not have.
struct Latents {
    u32 offset, entry_bytes, ratio, slots, window, unused;

    DEVICE Stored* at(const Row& row, u32 position) const {
        u8* block = window ? reinterpret_cast<u8*>(row.state) : row.pages[(position | (ratio - 1)) / PAGE_TOKENS];
        return reinterpret_cast<Stored*>(block + offset + position / ratio % slots * entry_bytes);
    }
};

// All that is by row starts at the launch's first.
struct LatentAttention {
    const Row* rows;
    const float *queries, *sinks;
    const u32* selection;
    float* out;
    Latents recent, paged;
    u32 heads, dim, value_dim, budget;
    float scale;
    u32 unused;

    DEVICE float scale_of(const Stored* latent) const { return Kv::SCALED ? load<float>(latent + dim) : 1; }
};

struct Context {
    const LatentAttention& a;
    Row row;
    const u32* blocks;
    u32 recent, len;

    DEVICE Context(const LatentAttention& a, u32 number) : a(a), row(a.rows[number]) {
        const u32 seen = row.position + 1;
        const u32 selected = a.selection ? min(seen, a.budget * INDEX_BLOCK + seen % INDEX_BLOCK) : seen;
        blocks = a.selection ? a.selection + u64(number) * (a.budget + 1) : nullptr;
        recent = min(seen, a.recent.window), len = recent + (a.paged.ratio ? selected / a.paged.ratio : 0);
    }

    // Past the end, the last stands in.
    DEVICE const Stored* operator[](u32 number) const {
        number = min(number, len - 1);
        if (number < recent) return a.recent.at(row, row.position + 1 - recent + number);
        const u32 token = (number - recent) * a.paged.ratio;
        return a.paged.at(row, blocks ? blocks[token / INDEX_BLOCK] * INDEX_BLOCK + token % INDEX_BLOCK : token);
    }
};

// A warp for each row.
KERNEL(store, 32, 1, const float* x, const Row* rows, Latents cache, u32 dim) {
    const Row row = rows[blockIdx.x];
    if ((row.position + 1) % cache.ratio != 0) return;
    x += u64(blockIdx.x) * dim;
    Stored* latent = cache.at(row, row.position);
    const float scale = stored_scale<Kv>(x, dim), inverse = invert_scale(scale);
    if (Kv::SCALED && threadIdx.x == 0) *reinterpret_cast<float*>(latent + dim) = scale;
    for (u32 i = threadIdx.x; i < dim; i += 32) latent[i] = Kv::encode(x[i] * inverse);
}

// Element n of each of eight latents.
DEVICE Eight across(const Eight (&latents)[8], u32 n) {
    const auto word = [&](uint4 four) { return n < 2 ? four.x : n < 4 ? four.y : n < 6 ? four.z : four.w; };
    const auto pair = [&](uint4 first, uint4 second) {
        return permute(word(first), word(second), n % 2 ? 0x7632 : 0x5410);
    };
    const auto high = [&](u32 t) { return pair(latents[t].high, latents[t + 1].high); };
    const auto low = [&](u32 t) { return pair(latents[t].low, latents[t + 1].low); };
    return {{high(0), high(2), high(4), high(6)}, {low(0), low(2), low(4), low(6)}};
}

// Blocks: [split][row and 16 heads]. The warps share 32 latents at a time. Each scores a quarter of their elements, and
// then sums its own groups of the values' columns. Lanes have their queries and tokens as in attention.cuh.
KERNEL(attend, 32 * WARPS, 1, const __grid_constant__ LatentAttention a) {
    __shared__ const Stored* latents[32];
    __shared__ float4 partial_scores[WARPS][4][32];
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, c = lane % 4, slabs = a.dim / 32;
    // The latest tokens have the most to do, so they go first.
    const u32 tiles = (a.heads + 15) / 16, number = (gridDim.x - 1 - blockIdx.x) / tiles;
    const u32 first_head = blockIdx.x % tiles * 16 + g;
    const Context context(a, number);

    const Fragments<Kv> fragments = {shared_memory() + lane};
    float score_factors[2];
    RunningSoftmax softmaxes[2];
#pragma unroll
    for (u32 h = 0; h < 2; h++) {
        const u32 head = min(first_head + 8 * h, a.heads - 1);
        score_factors[h] =
            a.scale * fragments.put(h, a.queries + u64(number * a.heads + head) * a.dim, slabs, warp, WARPS);
        softmaxes[h].start(a.sinks, head, c == 0);
    }

    // out[i][n][2 * h + e] is for query h and element 8 * (2c + e) + n of the warp's group i.
    float out[WARP_GROUPS][8][4] = {};
    for (u32 start = 32 * blockIdx.y; start < context.len; start += 32 * gridDim.y) {
        __syncthreads();
        if (warp == 0) latents[lane] = context[start + lane];
        __syncthreads();
        float scores[4][4] = {};
        for (u32 slab = warp; slab < slabs; slab += WARPS) {
            const Eight upper = fragments.get(slab, 0), lower = fragments.get(slab, 1);
#pragma unroll
            for (u32 j = 0; j < 4; j++) {
                const Stored* key = latents[g / 2 * 8 + 2 * j + g % 2] + 32 * slab + 8 * c;
                multiply<Kv::EXACT>(scores[j], upper, lower, Kv::eight(key));
            }
        }
#pragma unroll
        for (u32 j = 0; j < 4; j++)
            partial_scores[warp][j][lane] = {scores[j][0], scores[j][1], scores[j][2], scores[j][3]};
        __syncthreads();

        float w[2][8] = {}, fade[2];
#pragma unroll
        for (u32 i = 0; i < 4 * WARPS; i++) {
            const float4 part = partial_scores[i / 4][i % 4][lane];
            const u32 t = i % 4 * 2;
            w[0][t] += part.x, w[0][t + 1] += part.y, w[1][t] += part.z, w[1][t + 1] += part.w;
        }
        Eight weights[2];
#pragma unroll
        for (u32 h = 0; h < 2; h++) {
#pragma unroll
            for (u32 t = 0; t < 8; t++) {
                const float factor = score_factors[h] * a.scale_of(latents[8 * c + t]);
                w[h][t] = start + 8 * c + t < context.len ? factor * w[h][t] : LOWEST;
            }
            fade[h] = softmaxes[h].add(w[h], 4);
#pragma unroll
            for (u32 t = 0; t < 8; t++) {
                if constexpr (Kv::SCALED) w[h][t] = saturate(w[h][t] * a.scale_of(latents[8 * c + t]));
            }
            weights[h] = split({w[h][0], w[h][1], w[h][2], w[h][3]}, {w[h][4], w[h][5], w[h][6], w[h][7]});
        }

#pragma unroll
        for (u32 i = 0; i < WARP_GROUPS; i++) {
            const u32 first_column = (i * WARPS + warp) * GROUP_COLUMNS;
            if (first_column >= a.value_dim) break;
            Eight values[8];
#pragma unroll
            for (u32 t = 0; t < 8; t++)
                values[t] = Kv::eight(latents[8 * c + t] + min(first_column + 8 * g, a.value_dim - 8));
#pragma unroll
            for (u32 n = 0; n < 8; n++) {
#pragma unroll
                for (u32 e = 0; e < 4; e++) out[i][n][e] *= fade[e / 2];
                multiply<Kv::EXACT>(out[i][n], weights[0], weights[1], across(values, n));
            }
        }
    }

#pragma unroll
    for (u32 h = 0; h < 2; h++) {
        const u32 head = first_head + 8 * h;
        const Output to(a.out, number * a.heads + head, a.value_dim, softmaxes[h], 4, head < a.heads && warp + c == 0);
#pragma unroll
        for (u32 i = 0; i < 16 * WARP_GROUPS; i++) {
            const u32 column = (i / 16 * WARPS + warp) * GROUP_COLUMNS + 16 * c + i % 16;
            if (head < a.heads && column < a.value_dim)
                to.sums[column] = out[i / 16][i % 8][2 * h + i / 8 % 2] * to.factor;
        }
    }
}

// `attend` without tensor cores. Blocks of one warp: [split][head of a row]. A lane scores one of each 32 latents, and
// sums eight of each 256 elements of the values.
KERNEL(attend_plain, 32, 1, const __grid_constant__ LatentAttention a) {
    __shared__ const Stored* latents[32];
    __shared__ float weights[32];
    const u32 lane = threadIdx.x;
    const Context context(a, blockIdx.x / a.heads);
    const float* query = a.queries + u64(blockIdx.x) * a.dim;
    float out[MAX_VALUE_DIM / 256][8] = {};
    RunningSoftmax softmax;
    softmax.start(a.sinks, blockIdx.x % a.heads, lane == 0);
    for (u32 start = 32 * blockIdx.y; start < context.len; start += 32 * gridDim.y) {
        const Stored* latent = context[start + lane];
        float product = 0;
        for (u32 i = 0; i < a.dim; i += 8) product += dot_eight<Kv>(Kv::eight(latent + i), query + i);
        float weight[1] = {start + lane < context.len ? a.scale * a.scale_of(latent) * product : LOWEST};
        const float fade = softmax.add(weight, 32);
        __syncthreads();
        latents[lane] = latent, weights[lane] = weight[0] * a.scale_of(latent);
        __syncthreads();
#pragma unroll
        for (u32 n = 0; n < MAX_VALUE_DIM / 256; n++) {
            if (256 * n + 8 * lane >= a.value_dim) break;
#pragma unroll 1
            for (u32 t = 0; t < 32; t++) {
                const Eight values = Kv::eight(latents[t] + 256 * n + 8 * lane);
#pragma unroll
                for (u32 j = 0; j < 8; j++)
                    out[n][j] = out[n][j] * (t == 0 ? fade : 1) + weights[t] * element_of<Kv>(values, j);
            }
        }
    }
    const Output to(a.out, blockIdx.x, a.value_dim, softmax, 32, lane == 0);
#pragma unroll
    for (u32 i = 0; i < MAX_VALUE_DIM / 32; i++) {
        const u32 column = i / 8 * 256 + 8 * lane + i % 8;
        if (column < a.value_dim) to.sums[column] = out[i / 8][i % 8] * to.factor;
    }
}
