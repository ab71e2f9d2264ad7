// What the matrix kernels are given, and the int8 form in which activations meet quantized weights.
#pragma once

#include "formats.cuh"
#include "step.cuh"

// The rows that a matrix multiplies. On their way to int8 they can be normed, and then gated.
struct Input {
    const float* x;
    // Either may be null. The weights repeat after `norm_period` values.
    const float *norm_weights, *gates;
    // Null, or where the normed rows are also wanted.
    float* normed;
    u32 cols, norm_size, norm_period;
    float epsilon;
    Activation activation;

    DEVICE float4 gated(float4 values, u64 at) const {
        if (!gates) return values;
        const float4 g = load<float4>(gates + at);
        return {activation(values.x, g.x), activation(values.y, g.y), activation(values.z, g.z),
                activation(values.w, g.w)};
    }
};

// One matrix times every row of the input, or experts' matrices times the tokens that chose them. Then there is an
// output for each choice.
struct Product {
    const u8* weights;
    // For each expert its matrix, or null if that is not in VRAM.
    const u8* const* table;
    // Null, or [expert][row].
    const float* biases;
    const RoutedExpert* routed;
    // For `matmul`, as [expert][1 + max_members]: how many entries of `routed` name the expert, and which.
    const u32* members;
    const u32* grid;
    // For `matmul`. With quantized weights the input as `Int8Group`s, and else what brings each row into f16's range.
    const void* prepared;
    // [output][row]
    float* y;
    Input input;
    // For `matvec`.
    Step step;
    // Output n reads the input's row n / outputs_per_input.
    u32 format, rows, outputs, outputs_per_input;
    // The launch is for the experts from `first_expert` up to `end_expert`.
    u32 first_expert, end_expert, max_members, grid_points;
    // The outputs that share a block. For `matvec` also the rows that do, the threads that share a row, and the number
    // of the first block that is for the next product.
    u32 tile, block_rows, row_threads, end_block;
    // `weights` is so many matrices, and output n is for matrix n % groups.
    u32 groups, group_bytes;

    // Its expert or its group.
    DEVICE u32 matrix_of(u32 output) const { return table ? routed[output].expert : output % groups; }

    // Null if the launch is not for it.
    DEVICE const u8* matrix(u32 number) const {
        if (!table) return weights + u64(number) * group_bytes;
        return first_expert <= number && number < end_expert ? table[number] : nullptr;
    }

    DEVICE float bias(u32 matrix, u32 row) const { return biases ? load<float>(biases + matrix * rows + row) : 0; }
    DEVICE u64 input_start(u32 output) const { return u64(output / outputs_per_input) * input.cols; }
};

// The format's codebook at the start of the launch's shared memory, once the block has passed a barrier.
DEVICE const u32* stage_grid(const Product& p) {
    u32* grid = reinterpret_cast<u32*>(shared_memory());
    for (u32 at = threadIdx.x; at < p.grid_points; at += blockDim.x) grid[at] = load<u32>(p.grid + at);
    return grid;
}

// 32 values. Codes 4c to 4c + 3 lie beside those that are 16 further on, as `mma_bytes` takes them.
struct Int8Group {
    uint2 codes[4];
    // The scale, and that times the sum of all codes, of the first 16 and of the last 16.
    float4 scales;
};

struct Int8Four {
    u32 codes;
    // In the first of the group's lanes.
    float4 scales;
};

// Eight lanes in a row hold a group.
DEVICE Int8Four to_int8(float4 v) {
    // The second term lets a NaN through.
    const float scale = lanes_max(largest_size(v), 8) / 127 + 0 * (v.x + v.y + v.z + v.w);
    const float inverse = scale > 1e-37f ? 1 / scale : 0;
    const auto code = [&](float value) { return u32(__float2int_rn(value * inverse)) & 0xff; };
    const u32 codes = code(v.x) | code(v.y) << 8 | code(v.z) << 16 | code(v.w) << 24;
    const int half = lanes_sum(dot4(codes, ONES, 0), 4), other = shuffle_xor(half, 4);
    return {codes, {scale, scale * (half + other), scale * half, scale * other}};
}

DEVICE float4 scales_and_mins(const Group& group) {
    return {group.scales[0], group.scales[1], group.mins[0], group.mins[1]};
}

// A group's product, from the sums of its codes' products: of each half if the format scales them apart, and else of
// all in `first`.
template <class F> DEVICE float scaled_product(float4 weights, float4 x, float first, float second) {
    if constexpr (F::HALVES) {
        const float sum = x.x * (weights.x * first + weights.y * second);
        return F::MINS ? sum - weights.z * x.z - weights.w * x.w : sum;
    }
    const float sum = x.x * weights.x * first;
    return F::MINS ? sum - weights.z * x.y : sum;
}
