// `matmul` for one format of floats. Each number is the sum of two f16, which gives f32's precision at a third of the
// speed.
#include "matmul.cuh"

// 32 columns, as [high or low][height][4].
struct Tile {
    uint4* eights;
    u32 height;

    // Shuffled so that neither a row for each lane nor a row for each four meets in a bank.
    DEVICE uint4& at(u32 half, u32 row, u32 part) const {
        return eights[(half * height + row) * 4 + (part ^ row / 2 % 4)];
    }

    DEVICE Eight get(u32 row, u32 part) const { return {at(0, row, part), at(1, row, part)}; }

    template <class F> DEVICE void put(u32 row, u32 part, const void* from, u32 col, u32 cols, float factor) const {
        const Eight eight = split(times(F::four(from, col + 8 * part, cols), factor),
                                  times(F::four(from, col + 8 * part + 4, cols), factor));
        at(0, row, part) = eight.high, at(1, row, part) = eight.low;
    }
};

KERNEL(matmul, MATMUL_THREADS, 2, Product p) {
    constexpr u32 PUT_ROWS = MATMUL_THREADS / 4;
    __shared__ uint4 row_eights[2 * TILE * 4];
    __shared__ u32 outputs[TILE];
    __shared__ const float* inputs[TILE];
    __shared__ float factors[TILE];
    // The host chooses the tokens' share of the shared memory, so that two blocks fit on a multiprocessor.
    const Tile tokens = {shared_memory(), p.tile}, rows = {row_eights, TILE};
    const MatmulBlock block(p);
    const u32 thread = threadIdx.x, cols = p.input.cols, g = block.g, c = block.c;

    for (u32 first = blockIdx.y * p.tile; first < block.total; first += gridDim.y * p.tile) {
        const u32 count = min(p.tile, block.total - first);
        __syncthreads();
        if (thread < TILE) {
            const u32 output = outputs[thread] = block.output(p, first + min(thread, count - 1));
            inputs[thread] = p.input.x + p.input_start(output);
            factors[thread] = static_cast<const float*>(p.prepared)[output / p.outputs_per_input];
        }
        float sums[4][4][4] = {};
        for (u32 col = 0; col < cols; col += 32) {
            __syncthreads();
#pragma unroll
            for (u32 row = thread / 4, i = 0; i < TILE / PUT_ROWS; i++, row += PUT_ROWS) {
                if (row / 16 * 16 < count) tokens.put<F32>(row, c, inputs[row], col, cols, factors[row]);
                rows.put<VARIANT>(row, c, block.row<VARIANT>(p, row), col, cols, 1);
            }
            __syncthreads();
            if (block.top + block.warp_row >= p.rows) continue;
            Eight right[4];
#pragma unroll
            for (u32 n = 0; n < 4; n++) right[n] = rows.get(block.warp_row + 8 * n + g, c);
#pragma unroll
            for (u32 m = 0; m < 4; m++) {
                const u32 token = 32 * m + block.warp_token;
                if (token >= count) break;
                const Eight upper = tokens.get(token + g, c), lower = tokens.get(token + g + 8, c);
#pragma unroll
                for (u32 n = 0; n < 4; n++) multiply<true>(sums[m][n], upper, lower, right[n]);
            }
        }
        block.store(p, sums, outputs, count, [&](u32 token) { return invert_power_of_two(factors[token]); });
    }
}
