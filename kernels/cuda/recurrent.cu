// Linear attention, pooling, and the replay of a tentative pass's first tokens. The convolution is a `Step`.
#include "step.cuh"

constexpr u32 COLUMN_LANES = 8, MAX_KEY_DIM = 128, LANE_KEYS = MAX_KEY_DIM / COLUMN_LANES;

// As in src/ops.rs.
struct Recurrence {
    const float *qkv, *alpha, *beta, *rate, *bias, *skip;
    enum Rule : u32 { DELTA, CHANNEL_DELTA, MAMBA } rule;
    float lower_bound;
    u32 key_heads, value_heads, key_dim, value_dim, state_offset, group;
};

// The state is [column][key_dim]. Eight lanes keep a column in registers while they go through the tokens, so a prompt
// has the same sums as its tokens one by one. A block has eight columns.
struct Column {
    const Recurrence& rule;
    u32 number, lane;
    float values[LANE_KEYS];

    DEVICE Column(const Recurrence& rule, const float* state)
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
        const float* query = token + head / rule.group % rule.key_heads * rule.key_dim + lane;
        const float value = load<float>(token + 2 * keys_width + number);
        float q[LANE_KEYS], k[LANE_KEYS], qq = 0, kk = 0, known = 0, recalled = 0;
#pragma unroll
        for (u32 i = 0; i < LANE_KEYS; i++) {
            q[i] = has(i) ? load<float>(query + i * COLUMN_LANES) : 0;
            k[i] = has(i) ? load<float>(query + keys_width + i * COLUMN_LANES) : 0;
        }
        const float step = decay(row, head);
        const bool is_mamba = rule.rule == Recurrence::MAMBA;
        float change = step * value, query_scale = 1;
        if (!is_mamba) {
#pragma unroll
            for (u32 i = 0; i < LANE_KEYS; i++) qq += q[i] * q[i], kk += k[i] * k[i], known += k[i] * values[i];
            const float strength = sigmoid(load<float>(rule.beta + row * rule.value_heads + head));
            const float key_scale = rsqrtf(lanes_sum(kk, COLUMN_LANES) + 1e-6f);
            change = strength * key_scale * (value - key_scale * lanes_sum(known, COLUMN_LANES));
            query_scale = rsqrtf((lanes_sum(qq, COLUMN_LANES) + 1e-6f) * rule.key_dim);
        }
#pragma unroll
        for (u32 i = 0; i < LANE_KEYS; i++) values[i] += k[i] * change, recalled += q[i] * values[i];
        return lanes_sum(recalled, COLUMN_LANES) * query_scale + (is_mamba ? load<float>(rule.skip + head) * value : 0);
    }

    // Returns the head's step in time, if it has only one.
    DEVICE float decay(u32 row, u32 head) {
        const float rate = load<float>(rule.rate + head);
        if (rule.rule == Recurrence::CHANNEL_DELTA) {
            const float* alpha = rule.alpha + u64(row) * rule.value_heads * rule.key_dim;
#pragma unroll
            for (u32 i = 0; i < LANE_KEYS; i++) {
                const u32 channel = head * rule.key_dim + lane + (has(i) ? i * COLUMN_LANES : 0);
                const float time = load<float>(alpha + channel) + load<float>(rule.bias + channel);
                values[i] *= __expf(rule.lower_bound * sigmoid(-rate * time));
            }
            return 0;
        }
        const float step =
            softplus(load<float>(rule.alpha + row * rule.value_heads + head) + load<float>(rule.bias + head));
        const float factor = __expf(rate * step);
#pragma unroll
        for (u32 i = 0; i < LANE_KEYS; i++) values[i] *= factor;
        return step;
    }
};

// Blocks: [sequence][8 columns].
KERNEL(recur, 64, 1, Recurrence rule, float* y, const Row* rows, const u32* runs) {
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
KERNEL(replay_recurrences, 64, 1, const Recurrence* rules, float* state, u32 tokens) {
    const Recurrence rule = rules[blockIdx.y];
    if (8 * blockIdx.x >= rule.value_heads * rule.value_dim) return;
    Column column(rule, state);
    for (u32 row = 0; row < tokens; row++) column.advance(row);
    column.save(state);
}

// Of an operation whose state is its latest inputs.
struct History {
    const float* x;
    u32 width, history, state_offset, unused;

    DEVICE ChannelInputs channel(const float* state, u32 first_row, u32 number) const {
        return {state + state_offset + number, x + u64(first_row) * width + number, width, history};
    }
};

// Blocks: [row][256 of `dim`]. It leaves the state as it is, for `remember`.
KERNEL(pool_blocks, 256, 1, History inputs, float* y, const float* bias, const Row* rows, u32 ratio, u32 dim) {
    const Row row = rows[blockIdx.y];
    const u32 i = thread_number(), own = blockIdx.y - row.first, channels = inputs.width / 2;
    if (i >= dim) return;
    const bool ends_block = (row.position + 1) % ratio == 0;
    float sum = 0, total = 0, highest = LOWEST;
    for (u32 back = 0; ends_block && back <= min(inputs.history, row.position); back++) {
        const u32 channel = i + (back < ratio ? channels - dim : 0), at = inputs.history + own - back;
        const float gate = inputs.channel(row.state, row.first, channels + channel)[at];
        const float score = gate + bias[(row.position - back) % ratio * channels + channel];
        const float best = fmaxf(highest, score), fade = __expf(highest - best), weight = __expf(score - best);
        sum = sum * fade + weight * inputs.channel(row.state, row.first, channel)[at];
        total = total * fade + weight, highest = best;
    }
    y[u64(blockIdx.y) * dim + i] = ends_block ? sum / total : 0;
    for (u32 channel = i; row.saved_state && channel < inputs.width; channel += dim) {
        inputs.channel(row.state, row.first, channel).save(row.saved_state + inputs.state_offset + channel, own + 1);
    }
}

// Blocks: [sequence][256 channels].
KERNEL(remember, 256, 1, History inputs, const Row* rows, const u32* runs) {
    const Row run = rows[runs[blockIdx.y]];
    const u32 channel = thread_number();
    if (channel >= inputs.width || run.is_tentative) return;
    inputs.channel(run.state, run.first, channel).save(run.state + inputs.state_offset + channel, run.end - run.first);
}

// Blocks: [layer][256 channels].
KERNEL(replay_histories, 256, 1, const History* layers, float* state, u32 tokens) {
    const History layer = layers[blockIdx.y];
    const u32 channel = thread_number();
    if (channel < layer.width) layer.channel(state, 0, channel).save(state + layer.state_offset + channel, tokens);
}
