// The choice of key blocks for sparse attention. A page keeps its index keys as [dim / 4][block][4].
#include "common.cuh"

constexpr u32 SCORE_ROWS = 8, CHOOSE_THREADS = 512;

DEVICE float4* index_key(const Row& row, u32 block, u32 offset) {
    return reinterpret_cast<float4*>(row.pages[block / PAGE_BLOCKS] + offset) + block % PAGE_BLOCKS;
}

DEVICE u32 complete_blocks(const Row& row) { return (row.position + 1) / INDEX_BLOCK; }

// A warp for each row.
KERNEL(store_index_keys, 32, 1, const float4* keys, const Row* rows, u32 offset, u32 quads) {
    const Row row = rows[blockIdx.x];
    if ((row.position + 1) % INDEX_BLOCK != 0) return;
    float4* key = index_key(row, row.position / INDEX_BLOCK, offset);
    for (u32 i = threadIdx.x; i < quads; i += 32) key[i * PAGE_BLOCKS] = keys[blockIdx.x * quads + i];
}

// Blocks: [8 rows][128 key blocks]. `scores` has a row of `stride` for each row from `first` to `end`. `weights` may be
// null.
KERNEL(score_blocks, 128, 4, u32* scores, const float4* queries, const float* weights, const Row* rows, u32 first,
       u32 end, u32 stride, u32 offset, u32 heads, u32 quads) {
    const u32 block = thread_number(), tile_end = min(end, first + (blockIdx.y + 1) * SCORE_ROWS);
    for (u32 top = first + blockIdx.y * SCORE_ROWS; top < tile_end; top = rows[top].end) {
        const u32 count = min(tile_end, rows[top].end) - top;
        if (block >= complete_blocks(rows[top + count - 1])) continue;
        const float4* key = index_key(rows[top], block, offset);
        float totals[SCORE_ROWS] = {};
        for (u32 head = 0; head < heads; head++) {
            float sums[SCORE_ROWS] = {};
#pragma unroll 4
            for (u32 i = 0; i < quads; i++) {
                const float4 four = load<float4>(key + i * PAGE_BLOCKS);
#pragma unroll
                for (u32 r = 0; r < SCORE_ROWS; r++) {
                    if (r < count) sums[r] += dot(four, load<float4>(queries + ((top + r) * heads + head) * quads + i));
                }
            }
#pragma unroll
            for (u32 r = 0; r < SCORE_ROWS; r++) {
                if (r < count)
                    totals[r] += (weights ? load<float>(weights + (top + r) * heads + head) : 1) * fmaxf(sums[r], 0);
            }
        }
#pragma unroll
        for (u32 r = 0; r < SCORE_ROWS; r++) {
            if (r < count) scores[u64(top + r - first) * stride + block] = sortable(totals[r]);
        }
    }
}

// Over the threads before this one. The whole block must call it.
DEVICE u32 sum_before(u32 value, u32* values) {
    __shared__ u32 warps[CHOOSE_THREADS / 32];
    const u32 warp = threadIdx.x / 32, warp_total = lanes_sum(value, 32);
    __syncthreads();
    values[threadIdx.x] = value;
    if (threadIdx.x % 32 == 0) warps[warp] = warp_total;
    __syncthreads();
    u32 sum = 0;
    for (u32 other = 0; other < warp; other++) sum += warps[other];
    for (u32 other = 32 * warp; other < threadIdx.x; other++) sum += values[other];
    return sum;
}

// A block for each row. A tie goes to the earlier block.
KERNEL(choose_blocks, CHOOSE_THREADS, 1, u32* selection, const u32* scores, const Row* rows, u32 first, u32 stride,
       u32 budget) {
    __shared__ u32 counts[CHOOSE_THREADS], found[2];
    const u32 complete = complete_blocks(rows[first + blockIdx.x]), thread = threadIdx.x;
    scores += u64(blockIdx.x) * stride, selection += u64(first + blockIdx.x) * (budget + 1);

    // The lowest chosen score, a byte at a time, and how many blocks with just that score are chosen.
    u32 lowest = 0, ties = budget;
    for (int shift = 24; shift >= 0 && complete > budget; shift -= 8) {
        counts[thread] = 0;
        __syncthreads();
        for (u32 block = thread; block < complete; block += CHOOSE_THREADS) {
            if ((scores[block] ^ lowest) >> shift < 256) atomicAdd(&counts[scores[block] >> shift & 255], 1);
        }
        __syncthreads();
        if (thread < 256) {
            u32 above = 0;
            for (u32 digit = thread + 1; digit < 256; digit++) above += counts[digit];
            if (above < ties && above + counts[thread] >= ties) found[0] = thread, found[1] = ties - above;
        }
        __syncthreads();
        lowest |= found[0] << shift, ties = found[1];
    }

    const u32 share = complete / CHOOSE_THREADS + 1, start = thread * share, end = min(start + share, complete);
    u32 above = 0, tied = 0;
    for (u32 block = start; block < end; block++) above += scores[block] > lowest, tied += scores[block] == lowest;
    u32 earlier_ties = sum_before(tied, counts);
    u32 place = sum_before(above, counts) + min(earlier_ties, ties);
    for (u32 block = start; block < end; block++) {
        if (scores[block] > lowest || (scores[block] == lowest && earlier_ties++ < ties)) selection[place++] = block;
    }
    if (thread == 0) selection[min(complete, budget)] = complete;
}
