// What both matrix kernels are given.
#pragma once

#include "formats.cuh"

// One matrix times every row of `x`, or experts' matrices times the tokens that chose them. Then there is an output
// for each choice, and gate and up can be two planes of one launch.
struct Product {
    const u8* weights;
    // [plane][expert], null for an expert that is not in VRAM.
    const u8* const* table;
    const RoutedExpert* routed;
    // [expert][1 + max_members]: how many entries of `routed` name the expert, and which.
    const u32* members;
    const u32* grid;
    const float* x;
    // For `matmul`: what brings each row of `x` into the range of f16.
    const float* factors;
    // [plane][output][row]
    float* y;
    // Output n reads the row n / outputs_per_input.
    u32 rows, cols, outputs, outputs_per_input;
    // The launch is for the experts from `first_expert` up to `end_expert`.
    u32 experts, first_expert, end_expert, planes, max_members;
    // The outputs that share a block, and for `matvec` the threads that share a row.
    u32 tile, row_threads, unused;

    DEVICE const float* input(u32 output) const { return x + u64(output / outputs_per_input) * cols; }
    DEVICE float* result(u32 plane, u32 output) const { return y + (u64(plane) * outputs + output) * rows; }
};
