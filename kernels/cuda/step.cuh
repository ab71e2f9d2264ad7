// Small operations on each value of a buffer. The kernel that makes the buffer does one if it can, to save a launch.
#pragma once

#include "common.cuh"

// Each names what `out` and `operand` are.
enum StepKind : u32 {
    NO_STEP,
    // `out += factor * y`
    ADD,
    // Each of the streams of `out` gets y, by its gate in `operand`.
    INJECT,
    // Functions of y and `factor`, as in src/ops.rs.
    SCALE,
    SILU,
    SOFT_CAP,
    RELU_SQUARED,
    // `y = activation(y, operand)`, with a gate for each value or one for the row.
    GATE,
    ROW_GATE,
    // `out` is the mean over the streams of `sigmoid(y) * operand`.
    MIX,
    // `out` is the causal convolution of y with the weights in `operand`.
    CONVOLVE,
};

struct Step {
    float* out;
    const float* operand;
    const Row* rows;
    StepKind kind;
    u32 streams;
    float factor;
    Activation activation;
    u32 state_offset, taps, dilation;
};

// A channel's remembered inputs, followed by the new ones.
struct ChannelInputs {
    const float *past, *fresh;
    u32 width, history;

    DEVICE float operator[](u32 at) const { return at < history ? past[at * width] : fresh[u64(at - history) * width]; }

    // What is remembered after so many new ones. `to` may be `past`.
    DEVICE void save(float* to, u32 count) const {
        for (u32 at = 0; at < history; at++) to[at * width] = (*this)[count + at];
    }
};

// The thread of a sequence's first row also does the others that read the state, and so can replace it.
DEVICE void convolve(const Step& step, const float* x, u32 width, u32 number, u32 channel) {
    const Row row = step.rows[number];
    const u32 history = (step.taps - 1) * step.dilation, own = number - row.first, count = row.end - row.first;
    if (own > 0 && own < history) return;
    const u32 offset = step.state_offset + channel;
    const ChannelInputs inputs = {row.state + offset, x + u64(row.first) * width + channel, width, history};
#pragma unroll 1
    for (u32 token = own; token < min(max(own + 1, history), count); token++) {
        float sum = 0;
#pragma unroll 4
        for (u32 tap = 0; tap < step.taps; tap++) {
            sum += step.operand[tap * width + channel] * inputs[token + tap * step.dilation];
        }
        step.out[u64(row.first + token) * width + channel] = step.activation.kind == Activation::SILU ? silu(sum) : sum;
        if (float* saved = step.rows[row.first + token].saved_state) inputs.save(saved + offset, token + 1);
    }
    if (own == 0 && !row.is_tentative) inputs.save(row.state + offset, count);
}

// For one value of y. MIX reads the same column of every stream, and CONVOLVE the same column of every row.
DEVICE void take_step(const Step& step, float* y, u32 width, u32 row, u32 col) {
    const u64 at = u64(row) * width + col;
    if (step.kind == ADD) step.out[at] += step.factor * y[at];
    if (step.kind == SCALE) y[at] *= step.factor;
    if (step.kind == SILU) y[at] = silu(step.factor * y[at]);
    if (step.kind == SOFT_CAP) y[at] = step.factor * (2 * sigmoid(2 / step.factor * y[at]) - 1);
    if (step.kind == RELU_SQUARED) y[at] *= fmaxf(y[at], 0);
    if (step.kind == GATE) y[at] = step.activation(y[at], step.operand[at]);
    if (step.kind == ROW_GATE) y[at] *= step.activation(1, step.operand[row]);
    if (step.kind == CONVOLVE) convolve(step, y, width, row, col);
    if (step.kind == INJECT) {
        const float value = y[at];
#pragma unroll 4
        for (u32 stream = row * step.streams; stream < (row + 1) * step.streams; stream++) {
            step.out[u64(stream) * width + col] += 2 * sigmoid(step.operand[stream] / step.streams) * value;
        }
    }
    if (step.kind == MIX && col < width / step.streams) {
        const u32 stream_width = width / step.streams;
        float sum = 0;
#pragma unroll 4
        for (u32 stream = 0; stream < step.streams; stream++) {
            sum += sigmoid(y[at + stream * stream_width]) * step.operand[at + stream * stream_width];
        }
        step.out[u64(row) * stream_width + col] = sum / step.streams;
    }
}
