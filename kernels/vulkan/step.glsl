// Small operations on each value of a buffer. The kernel that makes the buffer does one if it can, to save a launch.
// ../cuda/step.cuh says what each does.

const uint NO_STEP = 0, ADD = 1, INJECT = 2, SCALE = 3, SCALED_SILU = 4, SOFT_CAP = 5, RELU_SQUARED = 6, GATE = 7,
           ROW_GATE = 8, MIX = 9, CONVOLVE = 10;

struct Step {
    Address result, operand, rows;
    uint kind, streams;
    float factor;
    Activation activation;
    uint state_offset, taps, dilation;
};

// A channel's remembered inputs, followed by the new ones.
struct Channel {
    Address past, fresh;
    uint width, history;
};

float input_at(Channel channel, uint at) {
    if (at < channel.history) return floats(channel.past)[at * channel.width];
    return coherent_floats(channel.fresh)[(at - channel.history) * channel.width];
}

// What is remembered after so many new inputs. `to` may be `past`.
void save(Channel channel, Address to, uint count) {
    for (uint at = 0; at < channel.history; at++) floats(to)[at * channel.width] = input_at(channel, count + at);
}

// The thread of a sequence's first row also does the others that read the state, and so can replace it.
void convolve(Step s, Address x, uint width, uint number, uint col) {
    const Row row = rows_at(s.rows)[number];
    const uint history = (s.taps - 1) * s.dilation, own = number - row.first, count = row.end - row.first;
    if (own > 0 && own < history) return;
    const uint offset = 4 * (s.state_offset + col);
    const Channel channel = Channel(row.state + offset, x + 4 * (row.first * width + col), width, history);
    for (uint token = own; token < min(max(own + 1, history), count); token++) {
        float sum = 0;
        for (uint tap = 0; tap < s.taps; tap++) {
            sum += floats(s.operand)[tap * width + col] * input_at(channel, token + tap * s.dilation);
        }
        floats(s.result)[(row.first + token) * width + col] = s.activation.kind == SILU ? silu(sum) : sum;
        const Address saved = rows_at(s.rows)[row.first + token].saved_state;
        if (saved != 0) save(channel, saved + offset, token + 1);
    }
    if (own == 0 && row.is_tentative == 0) save(channel, channel.past, count);
}

// For one value of y. MIX reads the same column of every stream, and CONVOLVE the same column of every row.
void take_step(Step s, Address y, uint width, uint row, uint col) {
    const uint at = row * width + col;
    const float value = coherent_floats(y)[at];
    if (s.kind == ADD) {
        floats(s.result)[at] += s.factor * value;
    } else if (s.kind == CONVOLVE) {
        convolve(s, y, width, row, col);
    } else if (s.kind == INJECT) {
        for (uint stream = row * s.streams; stream < (row + 1) * s.streams; stream++) {
            floats(s.result)[stream * width + col] += 2 * sigmoid(floats(s.operand)[stream] / s.streams) * value;
        }
    } else if (s.kind == MIX) {
        const uint stream_width = width / s.streams;
        if (col >= stream_width) return;
        float sum = 0;
        for (uint other = at; other < at + width; other += stream_width) {
            sum += sigmoid(coherent_floats(y)[other]) * floats(s.operand)[other];
        }
        floats(s.result)[row * stream_width + col] = sum / s.streams;
    } else if (s.kind == GATE || s.kind == ROW_GATE) {
        const bool is_own = s.kind == GATE;
        const float gated = activate(s.activation, is_own ? value : 1, floats(s.operand)[is_own ? at : row]);
        coherent_floats(y)[at] = is_own ? gated : value * gated;
    } else if (s.kind != NO_STEP) {
        float changed = s.factor * value;
        if (s.kind == SCALED_SILU) changed = silu(changed);
        if (s.kind == SOFT_CAP) changed = s.factor * (2 * sigmoid(2 / s.factor * value) - 1);
        if (s.kind == RELU_SQUARED) changed = value * max(value, 0);
        coherent_floats(y)[at] = changed;
    }
}
