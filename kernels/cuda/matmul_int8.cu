// `matmul` for one quantized format. Weights meet int8 activations, as on the CPU.
#include "matmul.cuh"

// Two groups of each row or token. A lane's part of a group is one load, and no two lanes meet in a bank.
struct Tile {
    uint4 codes[2][TILE][2];
    float4 scales[2][TILE];

    DEVICE uint2 part(u32 slab, u32 index, u32 c) const {
        return reinterpret_cast<const uint2*>(codes[slab][index])[c];
    }
};

// Sums start at the bits of 1.5 * 2^23, so that a subtraction turns them into floats, which is quicker than `cvt`.
struct ByteSums {
    static constexpr int START = 0x4b400000;
    int sums[4] = {START, START, START, START};

    DEVICE float operator[](u32 index) const { return __uint_as_float(sums[index]) - __uint_as_float(START); }
};

DEVICE void multiply_group(float (&sums)[4][4][4], const MatmulBlock& block, const Tile& rows, const Tile& tokens,
                           u32 slab, u32 count) {
    uint2 right[4];
#pragma unroll
    for (u32 n = 0; n < 4; n++) right[n] = rows.part(slab, block.warp_row + 8 * n + block.g, block.c);
#pragma unroll
    for (u32 m = 0; m < 4; m++) {
        if (32 * m + block.warp_token >= count) break;
        const u32 token = 32 * m + block.warp_token + block.g;
        const uint2 upper = tokens.part(slab, token, block.c), lower = tokens.part(slab, token + 8, block.c);
        const float4 x[2] = {tokens.scales[slab][token], tokens.scales[slab][token + 8]};
#pragma unroll
        for (u32 n = 0; n < 4; n++) {
            ByteSums first, second;
            if constexpr (VARIANT::HALVES) {
                mma_bytes(first.sums, upper.x, lower.x, right[n].x);
                mma_bytes(second.sums, upper.y, lower.y, right[n].y);
            } else {
                mma_bytes(first.sums, upper, lower, right[n]);
            }
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                const float4 weights = rows.scales[slab][block.warp_row + 8 * n + 2 * block.c + i % 2];
                sums[m][n][i] += scaled_product<VARIANT>(weights, x[i / 2], first[i], second[i]);
            }
        }
    }
}

KERNEL(matmul, MATMUL_THREADS, 2, Product p) {
    __shared__ Tile rows, tokens;
    __shared__ u32 outputs[TILE];
    const MatmulBlock block(p);
    if (blockIdx.y * TILE >= block.total) return;
    const u32* grid = stage_grid(p);
    // A thread brings one group of a row, and one of a token.
    const u32 slab = threadIdx.x % 2, own = threadIdx.x / 2, groups = p.input.cols / 32;
    const u8* row = block.row<VARIANT>(p, own);

    for (u32 first = blockIdx.y * TILE; first < block.total; first += gridDim.y * TILE) {
        const u32 count = min(TILE, block.total - first), output = block.output(p, first + min(own, count - 1));
        const Int8Group* input = static_cast<const Int8Group*>(p.prepared) + p.input_start(output) / 32;
        __syncthreads();
        if (slab == 0) outputs[own] = output;
        float sums[4][4][4] = {};
#pragma unroll 1
        for (u32 start = 0; start < groups; start += 2) {
            const u32 group = min(start + slab, groups - 1);
            const Group unpacked = unpack<VARIANT>(row, group, grid);
            const u32* w = unpacked.codes;
            __syncthreads();
            rows.codes[slab][own][0] = {w[0], w[4], w[1], w[5]};
            rows.codes[slab][own][1] = {w[2], w[6], w[3], w[7]};
            rows.scales[slab][own] = scales_and_mins(unpacked);
            if (own / 16 * 16 < count) {
                tokens.codes[slab][own][0] = load<uint4>(input[group].codes);
                tokens.codes[slab][own][1] = load<uint4>(input[group].codes + 2);
                tokens.scales[slab][own] = load<float4>(&input[group].scales);
            }
            __syncthreads();
            if (block.top + block.warp_row >= p.rows) continue;
#pragma unroll 1
            for (u32 i = 0; i < min(2u, groups - start); i++) multiply_group(sums, block, rows, tokens, i, count);
        }
        block.store(p, sums, outputs, count, [](u32) { return 1.0f; });
    }
}
