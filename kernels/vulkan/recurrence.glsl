// Linear attention, as in src/ops.rs. The state is [column][key_dim]. Eight threads keep a column in registers while
// they go through the tokens, so a prompt has the same sums as its tokens one by one. A block has eight columns.

const uint DELTA = 0, CHANNEL_DELTA = 1, MAMBA = 2;
const uint COLUMN_THREADS = 8, OWN_KEYS = 128 / COLUMN_THREADS;

struct Recurrence {
    Address qkv, alpha, beta, rate, bias, skip;
    uint rule;
    float lower_bound;
    uint key_heads, value_heads, key_dim, value_dim, state_offset, group;
};

float values[OWN_KEYS];

#define COLUMN (thread_number() / COLUMN_THREADS)
// Each of the thread's keys, and its place in the head.
#define EACH_KEY UNROLL for (uint i = 0, key = THREAD % COLUMN_THREADS; i < OWN_KEYS; i++, key += COLUMN_THREADS)

void load_column(Recurrence r, Address state) {
    EACH_KEY values[i] = key < r.key_dim ? floats(state)[r.state_offset + COLUMN * r.key_dim + key] : 0;
}

void save_column(Recurrence r, Address state) {
    const uint start = r.state_offset + COLUMN * r.key_dim;
    EACH_KEY {
        if (key < r.key_dim) floats(state)[start + key] = values[i];
    }
}

// Returns the head's step in time, if it has only one.
float decay(Recurrence r, uint row, uint head) {
    const float rate = floats(r.rate)[head];
    float time = 0;
    if (r.rule == CHANNEL_DELTA) {
        EACH_KEY {
            const uint channel = head * r.key_dim + min(key, r.key_dim - 1);
            const float own = floats(r.alpha)[row * r.value_heads * r.key_dim + channel] + floats(r.bias)[channel];
            values[i] *= exp(r.lower_bound * sigmoid(-rate * own));
        }
    } else {
        time = softplus(floats(r.alpha)[row * r.value_heads + head] + floats(r.bias)[head]);
        const float factor = exp(rate * time);
        EACH_KEY values[i] *= factor;
    }
    return time;
}

// Returns what the row's query recalls. The whole block must call it.
float advance(Recurrence r, uint row) {
    const uint head = COLUMN / r.value_dim, keys_width = r.key_heads * r.key_dim;
    const Address token = r.qkv + 4 * row * (2 * keys_width + r.value_heads * r.value_dim);
    const Address query = token + 4 * (head / r.group % r.key_heads * r.key_dim);
    const float value = floats(token)[2 * keys_width + COLUMN];
    float q[OWN_KEYS], k[OWN_KEYS];
    EACH_KEY {
        const uint at = min(key, r.key_dim - 1);
        const float own_query = floats(query)[at], own_key = floats(query)[keys_width + at];
        q[i] = key < r.key_dim ? own_query : 0;
        k[i] = key < r.key_dim ? own_key : 0;
    }
    float change = decay(r, row, head) * value, query_scale = 1, skipped = 0;
    if (r.rule == MAMBA) {
        skipped = floats(r.skip)[head] * value;
    } else {
        vec3 sums = vec3(0);
        EACH_KEY sums += vec3(q[i] * q[i], k[i] * k[i], k[i] * values[i]);
        const float strength = sigmoid(floats(r.beta)[row * r.value_heads + head]);
        const float key_scale = inversesqrt(threads_sum(sums.y, COLUMN_THREADS) + 1e-6);
        change = strength * key_scale * (value - key_scale * threads_sum(sums.z, COLUMN_THREADS));
        query_scale = inversesqrt((threads_sum(sums.x, COLUMN_THREADS) + 1e-6) * r.key_dim);
    }
    float recalled = 0;
    EACH_KEY {
        values[i] += k[i] * change;
        recalled += q[i] * values[i];
    }
    return threads_sum(recalled, COLUMN_THREADS) * query_scale + skipped;
}
