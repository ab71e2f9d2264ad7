// The delta rule, and the replay of a tentative pass's first tokens. The convolution is a `Step`.
#include "step.cuh"

constexpr u32 COLUMN_LANES = 8, MAX_KEY_DIM = 128, LANE_KEYS = MAX_KEY_DIM / COLUMN_LANES;

struct DeltaRule {
    const float *qkv, *alpha, *beta, *rate, *bias;
    u32 key_heads, value_heads, key_dim, value_dim, state_offset, unused;
};

// The state is [column][key_dim]. Eight lanes keep a column in registers while they go through the tokens, so a prompt
// has the same sums as its tokens one by one. A block has eight columns.
struct Column {
    const DeltaRule& rule;
    u32 number, lane;
    float values[LANE_KEYS];

    DEVICE Column(const DeltaRule& rule, const float* state)
        : rule(rule), number(thread_number() / COLUMN_LANES), lane(threadIdx.x % COLUMN_LANES) {
#pragma unroll
        for (u32 i = 0; i < LANE_KEYS; i++) values[i] = has(i) ? state[place(i)] : 0;
    }

    DEVICE bool has(u32 i) const { return i * COLUMN_LANES < rule.key_dim; }
    DEVICE u32 place(u32 i) const { return rule.state_offset + number * rule.key_dim + lane + i * COLUMN_LANES; }

    DEVICE void save(float* state) const {
#pragma unroll
        for (u32 i = 0; i < LANE_KEYS; i++) {
            if (has(i)) state[place(i)] = values[i];
        }
    }

    // Returns what the row's query recalls.
    DEVICE float advance(u32 row) {
        const u32 head = number / rule.value_dim, keys_width = rule.key_heads * rule.key_dim;
        const float* token = rule.qkv + u64(row) * (2 * keys_width + rule.value_heads * rule.value_dim);
        const float* query = token + head % rule.key_heads * rule.key_dim + lane;
        const float value = load<float>(token + 2 * keys_width + number);
        const float time = load<float>(rule.alpha + row * rule.value_heads + head) + load<float>(rule.bias + head);
        const float strength = sigmoid(load<float>(rule.beta + row * rule.value_heads + head));
        float q[LANE_KEYS], k[LANE_KEYS], qq = 0, kk = 0, known = 0, recalled = 0;
#pragma unroll
        for (u32 i = 0; i < LANE_KEYS; i++) {
            q[i] = has(i) ? load<float>(query + i * COLUMN_LANES) : 0;
            k[i] = has(i) ? load<float>(query + keys_width + i * COLUMN_LANES) : 0;
        }
#pragma unroll
        for (u32 i = 0; i < LANE_KEYS; i++) qq += q[i] * q[i], kk += k[i] * k[i], known += k[i] * values[i];
        const float decay = __expf(load<float>(rule.rate + head) * (time > 20 ? time : log1pf(__expf(time))));
        const float key_scale = rsqrtf(lanes_sum(kk, COLUMN_LANES) + 1e-6f);
        const float change = strength * key_scale * (value - decay * key_scale * lanes_sum(known, COLUMN_LANES));
#pragma unroll
        for (u32 i = 0; i < LANE_KEYS; i++) {
            values[i] = decay * values[i] + k[i] * change;
            recalled += q[i] * values[i];
        }
        return lanes_sum(recalled, COLUMN_LANES) * rsqrtf((lanes_sum(qq, COLUMN_LANES) + 1e-6f) * rule.key_dim);
    }
};

// Blocks: [sequence][8 columns].
KERNEL(delta_rule, 64, 1, DeltaRule rule, float* y, const Row* rows, const u32* runs) {
    const Row run = rows[runs[blockIdx.y]];
    Column column(rule, run.state);
    for (u32 row = run.first; row < run.end; row++) {
        float* saved = rows[row].saved_state;
        const float recalled = column.advance(row);
        if (column.lane == 0) y[u64(row) * rule.value_heads * rule.value_dim + column.number] = recalled;
        if (saved) column.save(saved);
    }
    if (!run.is_tentative) column.save(run.state);
}

// Blocks: [layer][8 columns].
KERNEL(replay_delta_rules, 64, 1, const DeltaRule* rules, float* state, u32 tokens) {
    const DeltaRule rule = rules[blockIdx.y];
    if (8 * blockIdx.x >= rule.value_heads * rule.value_dim) return;
    Column column(rule, state);
    for (u32 row = 0; row < tokens; row++) column.advance(row);
    column.save(state);
}

struct ConvolutionInputs {
    const float* x;
    u32 width, history, state_offset, unused;
};

// Blocks: [layer][256 channels].
KERNEL(replay_convolutions, 256, 1, const ConvolutionInputs* layers, float* state, u32 tokens) {
    const ConvolutionInputs layer = layers[blockIdx.y];
    const u32 channel = thread_number();
    if (channel >= layer.width) return;
    float* past = state + layer.state_offset + channel;
    ChannelInputs{past, layer.x + channel, layer.width, layer.history}.save(past, tokens);
}
