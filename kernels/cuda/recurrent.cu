// Layers that carry a state from token to token.
#include "common.cuh"

// Blocks: [row][256 channels]. The thread of a sequence's first row also does the others that read the state, and so
// can replace it.
KERNEL(causal_conv1d, 256, 1, float* y, const float* x, const float* weights, const Row* rows, u32 width,
       u32 state_offset, u32 taps, u32 dilation, u32 with_silu) {
    const Row row = rows[blockIdx.y];
    const u32 channel = thread_number(), history = (taps - 1) * dilation;
    const u32 own = blockIdx.y - row.first, count = row.end - row.first;
    if (channel >= width || (own > 0 && own < history)) return;
    float* past = row.state + state_offset + channel;
    x += u64(row.first) * width + channel, y += u64(row.first) * width + channel;
    // The remembered inputs, followed by the new ones.
    const auto input = [&](u32 at) { return at < history ? past[at * width] : x[u64(at - history) * width]; };
    for (u32 token = own; token < min(max(own + 1, history), count); token++) {
        float sum = 0;
#pragma unroll 4
        for (u32 tap = 0; tap < taps; tap++) {
            sum += weights[tap * width + channel] * input(token + tap * dilation);
        }
        y[u64(token) * width] = with_silu ? sum * sigmoid(sum) : sum;
    }
    for (u32 at = 0; own == 0 && at < history; at++) past[at * width] = input(count + at);
}

constexpr u32 COLUMN_LANES = 8, MAX_KEY_DIM = 128, LANE_KEYS = MAX_KEY_DIM / COLUMN_LANES;

// Blocks: [sequence][8 columns]. The state is [column][key_dim]. Eight lanes keep a column in registers while they go
// through the tokens, so a prompt has the same sums as its tokens one by one.
KERNEL(delta_rule, 64, 1, float* y, const float* qkv, const float* alpha, const float* beta, const float* rate,
       const float* bias, const Row* rows, const u32* runs, u32 key_heads, u32 value_heads, u32 key_dim, u32 value_dim,
       u32 state_offset) {
    const Row run = rows[runs[blockIdx.y]];
    const u32 column = thread_number() / COLUMN_LANES, lane = threadIdx.x % COLUMN_LANES, head = column / value_dim;
    const u32 keys_width = key_heads * key_dim, width = value_heads * value_dim;
    float* stored = run.state + state_offset + column * key_dim + lane;
    float state[LANE_KEYS];
#pragma unroll
    for (u32 i = 0; i < LANE_KEYS; i++) state[i] = i * COLUMN_LANES < key_dim ? stored[i * COLUMN_LANES] : 0;

    for (u32 row = run.first; row < run.end; row++) {
        const float* token = qkv + u64(row) * (2 * keys_width + width);
        const float* query = token + head % key_heads * key_dim + lane;
        const float value = load<float>(token + 2 * keys_width + column);
        const float time = load<float>(alpha + row * value_heads + head) + load<float>(bias + head);
        const float strength = sigmoid(load<float>(beta + row * value_heads + head));
        float q[LANE_KEYS], k[LANE_KEYS], qq = 0, kk = 0, known = 0, recalled = 0;
#pragma unroll
        for (u32 i = 0; i < LANE_KEYS; i++) {
            q[i] = i * COLUMN_LANES < key_dim ? load<float>(query + i * COLUMN_LANES) : 0;
            k[i] = i * COLUMN_LANES < key_dim ? load<float>(query + keys_width + i * COLUMN_LANES) : 0;
        }
#pragma unroll
        for (u32 i = 0; i < LANE_KEYS; i++) qq += q[i] * q[i], kk += k[i] * k[i], known += k[i] * state[i];
        const float decay = __expf(load<float>(rate + head) * (time > 20 ? time : log1pf(__expf(time))));
        const float key_scale = rsqrtf(lanes_sum(kk, COLUMN_LANES) + 1e-6f);
        const float change = strength * key_scale * (value - decay * key_scale * lanes_sum(known, COLUMN_LANES));
#pragma unroll
        for (u32 i = 0; i < LANE_KEYS; i++) {
            state[i] = decay * state[i] + k[i] * change;
            recalled += q[i] * state[i];
        }
        recalled = lanes_sum(recalled, COLUMN_LANES) * rsqrtf((lanes_sum(qq, COLUMN_LANES) + 1e-6f) * key_dim);
        if (lane == 0) y[u64(row) * width + column] = recalled;
    }
#pragma unroll
    for (u32 i = 0; i < LANE_KEYS; i++) {
        if (i * COLUMN_LANES < key_dim) stored[i * COLUMN_LANES] = state[i];
    }
}
