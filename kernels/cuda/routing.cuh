// What the kernels of routing.cu are given.
#pragma once

#include "step.cuh"

enum Scoring : u32 { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };

struct Route {
    const float *logits, *x;
    // Either may be null. A row's biases are `bias_stride` after those of the one before.
    const float *biases, *scales;
    RoutedExpert* routed;
    // In the host's memory. The rows from `first_logged` on are also written to `log`. If the host is to compute some
    // experts, it gets each row of x too, and then a 1 in the row's signal.
    RoutedExpert* log;
    float* shared_x;
    volatile u32* signals;
    u32 width, experts, top_k, normalize, first_logged, bias_stride, groups, used_groups;
    Scoring scoring;
    float scale;
};

struct ExpertSum {
    float* y;
    // [row][top_k][width], of the experts that `table` has.
    const float* outputs;
    // The sum of the other experts, and the shared expert's output. Either may be null.
    const float *from_host, *shared;
    const RoutedExpert* routed;
    const u64* table;
    Step step;
    u32 width, top_k;
};
