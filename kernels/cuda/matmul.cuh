// A matrix times many tokens, on tensor cores. A block takes up to 128 tokens and 128 rows, and a warp 32 of the rows
// and every other 16 tokens. Blocks: [expert or group][tokens][rows].
#pragma once

#include "product.cuh"

constexpr u32 MATMUL_THREADS = 256, TILE = 128;

struct MatmulBlock {
    const u8* weights;
    const u32* members;
    // Its matrix, how many outputs that has, and its first row.
    u32 matrix, total, top;
    // The warp's first row and token, and the lane's place in `mma`.
    u32 warp_row, warp_token, g, c;

    DEVICE explicit MatmulBlock(const Product& p) {
        const u32 thread = threadIdx.x;
        matrix = p.first_expert + blockIdx.z, weights = p.matrix(matrix);
        members = p.members + u64(matrix) * (1 + p.max_members);
        total = !weights ? 0 : p.table ? members[0] : p.outputs / p.groups, top = blockIdx.x * TILE;
        warp_row = thread / 32 % 4 * 32, warp_token = thread / 128 * 16, g = thread % 32 / 4, c = thread % 4;
    }

    DEVICE u32 output(const Product& p, u32 member) const {
        return p.table ? members[1 + member] : member * p.groups + matrix;
    }

    // Past the end, the last stands in.
    template <class F> DEVICE const u8* row(const Product& p, u32 number) const {
        return weights + u64(min(top + number, p.rows - 1)) * row_bytes<F>(p.input.cols);
    }

    // `factor` is asked for each of the tile's `count` tokens.
    template <class Factor> DEVICE void store(const Product& p, const float (&sums)[4][4][4], const u32* outputs,
                                              u32 count, Factor factor) const {
        const u32 first = top + warp_row + 2 * c;
        float biases[8];
#pragma unroll
        for (u32 n = 0; n < 8; n++) biases[n] = p.bias(matrix, min(first + n / 2 * 8 + n % 2, p.rows - 1));
#pragma unroll
        for (u32 m = 0; m < 8; m++) {
            const u32 token = m / 2 * 32 + warp_token + m % 2 * 8 + g;
            if (token >= count) break;
            float* y = p.y + u64(outputs[token]) * p.rows + first;
#pragma unroll
            for (u32 n = 0; n < 8; n++) {
                const u32 at = n / 2 * 8 + n % 2;
                if (first + at < p.rows) y[at] = factor(token) * sums[m / 2][n / 2][m % 2 * 2 + n % 2] + biases[n];
            }
        }
    }
};
