// Flash attention of a few queries that share a context, THREADS tokens at a time. A thread scores one token, a
// subgroup turns a query's scores into weights, and then a thread sums one or two elements of the values. Blocks:
// [..][split][..].

CONSTANT(1) DIM = 32;
CONSTANT(2) VALUE_DIM = 32;
CONSTANT(3) QUERIES = 4;
const uint OWN_ELEMENTS = (VALUE_DIM + THREADS - 1) / THREADS;

struct Query {
    // Its number among the launch's, and its head.
    uint number, head;
    // The tokens that it sees.
    uint first, end;
    // False if it only fills the block up.
    bool is_wanted;
};

struct Token {
    Address key;
    // Of its key, and of its value.
    vec2 scales;
};

// The kernel defines these three. `four_values` gives one element of each of four tokens, from `staged_places`.
Query query_of(uint index);
Token token_of(uint number, out Address value_place);
vec4 four_values(uint quad, uint element);

shared vec4 staged_queries[DIM / 4][QUERIES];
shared uvec2 ranges[QUERIES];
shared Address value_places[THREADS];
shared float weights[QUERIES][THREADS], value_scales[THREADS];
// Each query's softmax so far, and what the latest tokens make of its earlier sums.
shared float highests[QUERIES], totals[QUERIES], fades[QUERIES];

void stage_queries(Address queries, Address sinks, float scale) {
    for (uint at = THREAD; at < QUERIES * DIM / 4; at += THREADS) {
        const uint index = at / (DIM / 4), quad = at % (DIM / 4);
        staged_queries[quad][index] = scale * float_quads(queries)[query_of(index).number * (DIM / 4) + quad];
    }
    if (THREAD < QUERIES) {
        const Query query = query_of(THREAD);
        // Only the first split of a context has the sink.
        const bool has_sink = sinks != 0 && BLOCK.y == 0;
        ranges[THREAD] = uvec2(query.first, query.end);
        highests[THREAD] = has_sink ? floats(sinks)[query.head] : LOWEST;
        totals[THREAD] = float(has_sink);
    }
}

void score(uint number, uint end) {
    Address value_place;
    const Token token = token_of(number, value_place);
    value_places[THREAD] = value_place;
    value_scales[THREAD] = token.scales.y;
    float scores[QUERIES];
    UNROLL for (uint q = 0; q < QUERIES; q++) scores[q] = 0;
    // Sixteen elements are loaded together, so that a line of the cache is not fetched twice.
    for (uint start = 0; start < DIM / 4 && number < end; start += 4) {
        vec4 key[4];
        UNROLL for (uint i = 0; i < 4; i++) key[i] = stored_four(token.key, start + i);
        UNROLL for (uint i = 0; i < 4; i++) {
            UNROLL for (uint q = 0; q < QUERIES; q++) scores[q] += dot(key[i], staged_queries[start + i][q]);
        }
    }
    UNROLL for (uint q = 0; q < QUERIES; q++) {
        weights[q][THREAD] = ranges[q].x <= number && number < ranges[q].y ? scores[q] * token.scales.x : LOWEST;
    }
}

// For one subgroup.
void update_softmax(uint q) {
    const float before = highests[q];
    float highest = before, total = 0;
    for (uint t = LANE; t < THREADS; t += LANES) highest = max(highest, weights[q][t]);
    highest = subgroupMax(highest);
    for (uint t = LANE; t < THREADS; t += LANES) {
        const float weight = weights[q][t] == LOWEST ? 0 : exp(weights[q][t] - highest);
        total += weight;
        weights[q][t] = IS_SCALED ? weight * value_scales[t] : weight;
    }
    total = subgroupAdd(total);
    if (LANE == 0) {
        fades[q] = exp(before - highest);
        totals[q] = totals[q] * fades[q] + total;
        highests[q] = highest;
    }
}

// With several splits, `result` is [query][split][VALUE_DIM + 2], for `merge_splits`. `first` is a multiple of 4.
void attend(Address queries, Address sinks, float scale, uint first, uint end, Address result) {
    stage_queries(queries, sinks, scale);
    vec2 sums[QUERIES];
    UNROLL for (uint q = 0; q < QUERIES; q++) sums[q] = vec2(0);
    for (uint start = first + BLOCK.y * THREADS; start < end; start += BLOCKS.y * THREADS) {
        barrier();
        score(start + THREAD, end);
        barrier();
        for (uint q = gl_SubgroupID; q < QUERIES; q += SUBGROUPS) update_softmax(q);
        barrier();
        UNROLL for (uint q = 0; q < QUERIES; q++) sums[q] *= fades[q];
        for (uint t = 0; t < min(THREADS, end - start); t += 16) {
            vec4 values[4][2];
            UNROLL for (uint e = 0; e < OWN_ELEMENTS; e++) {
                const uint element = min(THREAD + e * THREADS, VALUE_DIM - 1);
                UNROLL for (uint i = 0; i < 4; i++) values[i][e] = four_values(t / 4 + i, element);
            }
            UNROLL for (uint i = 0; i < 4; i++) {
                UNROLL for (uint q = 0; q < QUERIES; q++) {
                    const uint at = t + 4 * i;
                    const vec4 four = vec4(weights[q][at], weights[q][at + 1], weights[q][at + 2], weights[q][at + 3]);
                    UNROLL for (uint e = 0; e < OWN_ELEMENTS; e++) sums[q][e] += dot(four, values[i][e]);
                }
            }
        }
    }
    barrier();

    const bool is_whole = BLOCKS.y == 1;
    UNROLL for (uint q = 0; q < QUERIES; q++) {
        const Query query = query_of(q);
        const Address to = result + 4 * (query.number * BLOCKS.y + BLOCK.y) * (is_whole ? VALUE_DIM : VALUE_DIM + 2);
        if (query.is_wanted) {
            const vec2 own = is_whole ? sums[q] / totals[q] : sums[q];
            if (THREAD < VALUE_DIM) floats(to)[THREAD] = own.x;
            if (THREAD + THREADS < VALUE_DIM) floats(to)[THREAD + THREADS] = own.y;
            if (!is_whole && THREAD < 2) floats(to)[VALUE_DIM + THREAD] = THREAD == 0 ? highests[q] : totals[q];
        }
    }
}
