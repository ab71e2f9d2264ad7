// Matrices times a few tokens, bound by memory. One launch takes several matrices, of any formats.
#include "product.cuh"

constexpr u32 MATVEC_THREADS = 256, MATVEC_TOKENS = 4, MAX_PRODUCTS = 6, MAX_NORMS = 64;

struct Products {
    Product products[MAX_PRODUCTS];
};

// One token in shared memory: for each group its first 16 codes, its last 16, and its scales.
struct Int8Row {
    uint4* codes;
    u32 groups;

    DEVICE Int8Row(const Product& p, u32 token) : groups(p.input.cols / 32) {
        codes = shared_memory() + p.grid_points / 4 + 3 * token * groups;
    }

    DEVICE float4* scales() const { return reinterpret_cast<float4*>(codes + 2 * groups); }

    template <class F> DEVICE float times(const Group& weights, u32 group) const {
        const auto half = [&](u32 which, int sum) {
            const uint4 x = codes[which * groups + group];
            const u32* w = weights.codes + 4 * which;
            return dot4(w[3], x.w, dot4(w[2], x.z, dot4(w[1], x.y, dot4(w[0], x.x, sum))));
        };
        const int first = half(0, F::HALVES ? 0 : half(1, 0));
        return scaled_product<F>(scales_and_mins(weights), scales()[group], first, F::HALVES ? half(1, 0) : 0);
    }
};

// What a block computes.
struct Share {
    const u8* weights;
    u32 matrix, first_output, tokens, first_row, end_row;
    // To mix streams, a block needs the same rows of each. So it counts the rows with the streams interleaved.
    u32 streams, stream_rows;

    DEVICE u32 stored_row(u32 row) const { return row % streams * stream_rows + row / streams; }
};

// A warp for each `norm_size` values.
DEVICE void find_norm_factors(const Input& input, u64 start, u32 count, float* factors) {
    for (u32 norm = threadIdx.x / 32; norm < count; norm += MATVEC_THREADS / 32) {
        float squares = 0;
#pragma unroll 4
        for (u32 col = threadIdx.x % 32 * 4; col < input.norm_size; col += 128) {
            const float4 four = load<float4>(input.x + start + norm * input.norm_size + col);
            squares += dot(four, four);
        }
        squares = lanes_sum(squares, 32);
        if (threadIdx.x % 32 == 0) factors[norm] = rsqrtf(squares / input.norm_size + input.epsilon);
    }
    __syncthreads();
}

// Every block does this for itself, which is quicker than a launch of its own.
DEVICE void quantize_inputs(const Product& p, const Share& share) {
    __shared__ float factors[MATVEC_TOKENS * MAX_NORMS];
    const Input& input = p.input;
    const u64 start = p.input_start(share.first_output);
    if (input.norm_weights) find_norm_factors(input, start, share.tokens * input.cols / input.norm_size, factors);
#pragma unroll 1
    for (u32 token = 0; token < share.tokens; token++) {
        const Int8Row row(p, token);
#pragma unroll 2
        for (u32 first = 0; first < 8 * row.groups; first += MATVEC_THREADS) {
            const u32 at = first + threadIdx.x, group = at / 8, col = 4 * min(at, 8 * row.groups - 1);
            const u32 offset = token * input.cols + col;
            float4 values = load<float4>(input.x + start + offset);
            if (input.norm_weights) {
                values = times(values, factors[offset / input.norm_size]);
                values = times(values, load<float4>(input.norm_weights + col % input.norm_period));
                if (input.normed && share.first_row == 0) {
                    *reinterpret_cast<float4*>(input.normed + start + offset) = values;
                }
            }
            const Int8Four four = to_int8(input.gated(values, start + offset));
            if (group >= row.groups) continue;
            reinterpret_cast<u32*>(row.codes + at / 4 % 2 * row.groups + group)[at % 4] = four.codes;
            if (at % 8 == 0) row.scales()[group] = four.scales;
        }
    }
    __syncthreads();
}

template <class F, u32 T> DEVICE void multiply_rows(const Product& p, const Share& share) {
    const u32 cols = p.input.cols, tokens = share.tokens, lane = threadIdx.x & (p.row_threads - 1);
    const u32 own_row = threadIdx.x / p.row_threads;
#pragma unroll 1
    for (u32 top = share.first_row; top < share.end_row; top += MATVEC_THREADS / p.row_threads) {
        const u32 number = share.stored_row(min(top + own_row, share.end_row - 1));
        const u8* row = share.weights + u64(number) * row_bytes<F>(cols);
        float sums[T] = {};
        if constexpr (F::FLOAT) {
            const float* x = p.input.x + p.input_start(share.first_output);
#pragma unroll 2
            for (u32 col = 4 * lane; col < cols; col += 4 * p.row_threads) {
                const float4 four = F::four(row, col, cols);
#pragma unroll
                for (u32 t = 0; t < T; t++) sums[t] += dot(four, F32::four(x + min(t, tokens - 1) * cols, col, cols));
            }
        } else {
            const u32* grid = reinterpret_cast<const u32*>(shared_memory());
            const u32 groups = cols / 32;
            constexpr u32 AHEAD = T == 1 ? 2 : 1;
#pragma unroll 1
            for (u32 start = lane; start < groups; start += AHEAD * p.row_threads) {
                // No branch stands between the loads, so they are in flight together.
#pragma unroll
                for (u32 i = 0; i < AHEAD; i++) {
                    const u32 wanted = start + i * p.row_threads, group = wanted < groups ? wanted : start;
                    const Group unpacked = unpack<F>(row, group, grid);
#pragma unroll
                    for (u32 t = 0; t < T; t++) {
                        const float product = Int8Row(p, min(t, tokens - 1)).times<F>(unpacked, group);
                        sums[t] += wanted < groups ? product : 0;
                    }
                }
            }
        }
#pragma unroll
        for (u32 t = 0; t < T; t++) {
            const float sum = threads_sum(sums[t], p.row_threads);
            if (lane == 0 && t < tokens && top + own_row < share.end_row) {
                p.y[u64(share.first_output + t) * p.rows + number] = sum + p.bias(share.matrix, number);
            }
        }
    }
}

// Blocks: [product][rows][tile of outputs].
KERNEL(matvec, MATVEC_THREADS, 3, const __grid_constant__ Products all) {
    u32 which = 0, block = blockIdx.x;
    while (blockIdx.x >= all.products[which].end_block) block = blockIdx.x - all.products[which++].end_block;
    const Product& p = all.products[which];
    const u32 tiles = (p.outputs + p.tile - 1) / p.tile, first = block % tiles * p.tile;
    const u32 top = block / tiles * p.block_rows, streams = p.step.kind == MIX ? p.step.streams : 1;
    const u32 matrix = p.matrix_of(first), tokens = min(p.tile, p.outputs - first),
              end = min(top + p.block_rows, p.rows);
    const Share share = {p.matrix(matrix), matrix, first, tokens, top, end, streams, p.rows / streams};
    if (!share.weights) return;

    stage_grid(p);
    if (p.format != F32::ID && p.format != F16::ID && p.format != BF16::ID) quantize_inputs(p, share);
    with_format(p.format, [&](auto format) {
        if (share.tokens == 1)
            multiply_rows<decltype(format), 1>(p, share);
        else
            multiply_rows<decltype(format), MATVEC_TOKENS>(p, share);
    });

    if (p.step.kind == NO_STEP) return;
    __syncthreads();
    const u32 count = share.end_row - top;
#pragma unroll 1
    for (u32 at = threadIdx.x; at < share.tokens * count; at += MATVEC_THREADS) {
        take_step(p.step, p.y, p.rows, first + at / count, share.stored_row(top + at % count));
    }
}
