// A matrix times many tokens, on tensor cores. A block takes up to 128 tokens and 128 rows, unpacked to f16.
#pragma once

#include "product.cuh"

constexpr u32 MATMUL_THREADS = 256, TILE = 128;

// Two slabs of 32 columns. For float weights they are the high and low parts of the same 32, which gives f32's
// precision at a third of the speed.
struct Tile {
    // [2][height][4]
    uint4* eights;
    u32 height;

    // Shuffled so that neither a row for each lane nor a row for each four meets in a bank.
    DEVICE uint4& at(u32 slab, u32 row, u32 part) const {
        return eights[(slab * height + row) * 4 + (part ^ row / 2 % 4)];
    }

    template <bool EXACT> DEVICE Eight get(u32 slab, u32 row, u32 part) const {
        return {at(slab, row, part), EXACT ? at(1, row, part) : uint4{}};
    }

    template <class F, bool EXACT>
    DEVICE void put(u32 row, u32 part, const void* from, u32 col, u32 cols, float factor) const {
        const Eight eight = split(times(F::four(from, col + 8 * part, cols), factor),
                                  times(F::four(from, col + 8 * part + 4, cols), factor));
        at(part / 4, row, part % 4) = eight.high;
        if constexpr (EXACT) at(1, row, part) = eight.low;
    }

    DEVICE void put(u32 slab, u32 row, const Group& group) const {
#pragma unroll
        for (u32 part = 0; part < 4; part++) {
            const u32 scale = to_halves(group.scales[part / 2], group.scales[part / 2]);
            const u32 offset = to_halves(-group.mins[part / 2], -group.mins[part / 2]);
            const uint4 codes = bytes_to_halves(group.codes[2 * part], group.codes[2 * part + 1]);
            at(slab, row, part) = {fma_halves(codes.x, scale, offset), fma_halves(codes.y, scale, offset),
                                   fma_halves(codes.z, scale, offset), fma_halves(codes.w, scale, offset)};
        }
    }
};

// Blocks: [expert and plane][tokens][rows]. A warp has 32 rows, and every other 16 tokens.
template <class F> DEVICE void matmul(const Product& p) {
    constexpr u32 SLABS = F::FLOAT ? 1 : 2, PARTS = 4 * SLABS, PUT_ROWS = MATMUL_THREADS / PARTS;
    __shared__ uint4 row_eights[2 * TILE * 4];
    __shared__ u32 outputs[TILE];
    __shared__ const float* inputs[TILE];
    __shared__ float factors[TILE];
    // The host chooses the tokens' share of the shared memory, so that two blocks fit on a multiprocessor.
    const Tile tokens = {shared_memory(), p.tile}, rows = {row_eights, TILE};

    const u32 plane = blockIdx.z % p.planes, expert = p.first_expert + blockIdx.z / p.planes;
    const u8* weights = p.table ? p.table[plane * p.experts + expert] : p.weights;
    const u32* members = p.members + u64(expert) * (1 + p.max_members);
    const u32 total = p.table ? members[0] : p.outputs, top = blockIdx.x * TILE, stride = row_bytes<F>(p.cols);
    if (!weights || blockIdx.y * p.tile >= total) return;
    const u32* grid = stage_grid<F>(p.grid);
    const u32 thread = threadIdx.x, g = thread % 32 / 4, c = thread % 4;
    const u32 warp_row = thread / 32 % 4 * 32, warp_token = thread / 128 * 16;
    const auto row_at = [&](u32 row) { return weights + u64(min(top + row, p.rows - 1)) * stride; };

    for (u32 first = blockIdx.y * p.tile; first < total; first += gridDim.y * p.tile) {
        const u32 count = min(p.tile, total - first);
        __syncthreads();
        if (thread < TILE) {
            const u32 member = first + min(thread, count - 1);
            outputs[thread] = p.table ? members[1 + member] : member;
            inputs[thread] = p.input(outputs[thread]);
            factors[thread] = p.factors[outputs[thread] / p.outputs_per_input];
        }
        float sums[4][4][4] = {};
        for (u32 col = 0; col < p.cols; col += 32 * SLABS) {
            __syncthreads();
            // Quantized rows have whole groups, and saying so leaves only aligned loads.
            const u32 cols = F::FLOAT ? p.cols : p.cols / 32 * 32;
#pragma unroll
            for (u32 row = thread / PARTS, i = 0; i < TILE / PUT_ROWS; i++, row += PUT_ROWS) {
                if (row / 16 * 16 < count) {
                    tokens.put<F32, F::FLOAT>(row, thread % PARTS, inputs[row], col, cols, factors[row]);
                }
                if constexpr (F::FLOAT) rows.put<F, true>(row, thread % PARTS, row_at(row), col, cols, 1);
            }
            if constexpr (!F::FLOAT) {
                // Past the last group the tokens are 0, so any weights will do.
                const u32 group = min(col / 32 + thread % 2, cols / 32 - 1);
                rows.put(thread % 2, thread / 2, unpack<F>(row_at(thread / 2), group, grid));
            }
            __syncthreads();
            if (top + warp_row >= p.rows) continue;
#pragma unroll 1
            for (u32 slab = 0; slab < SLABS; slab++) {
                Eight right[4];
#pragma unroll
                for (u32 n = 0; n < 4; n++) right[n] = rows.get<F::FLOAT>(slab, warp_row + 8 * n + g, c);
#pragma unroll
                for (u32 m = 0; m < 4; m++) {
                    const u32 token = 32 * m + warp_token;
                    if (token >= count) break;
                    const Eight upper = tokens.get<F::FLOAT>(slab, token + g, c);
                    const Eight lower = tokens.get<F::FLOAT>(slab, token + g + 8, c);
#pragma unroll
                    for (u32 n = 0; n < 4; n++) multiply<F::FLOAT>(sums[m][n], upper, lower, right[n]);
                }
            }
        }
#pragma unroll
        for (u32 m = 0; m < 8; m++) {
            const u32 token = m / 2 * 32 + warp_token + m % 2 * 8 + g, row = top + warp_row + 2 * c;
            if (token >= count) break;
            float* y = p.result(plane, outputs[token]) + row;
            const float inverse = invert_power_of_two(factors[token]);
#pragma unroll
            for (u32 n = 0; n < 8; n++) {
                const u32 at = n / 2 * 8 + n % 2;
                if (row + at < p.rows) y[at] = inverse * sums[m / 2][n / 2][m % 2 * 2 + n % 2];
            }
        }
    }
}
