// Quantized weights on cooperative matrices. Their layout in a subgroup is hidden, so a group's scales cannot be
// applied to its sums: both sides are scaled first, and rounded to f16.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

#include "common.glsl"
#include "matmul.glsl"

// The card's shape: M tokens, N rows and K columns.
layout(constant_id = 3) const uint M = 16;
layout(constant_id = 4) const uint N = 16;
layout(constant_id = 5) const uint K = 16;
#define Tokens coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define Weights coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>

// A subgroup sums half of the tokens, for as many rows as it has lanes.
const uint OWN_TOKENS = TILE_TOKENS / 2, TOKEN_STEPS = OWN_TOKENS / M, ROW_STEPS = LANES / N;
// A group of each row, and then of each token. The padding keeps neighbours out of each other's banks.
const uint STRIDE = 32 + 8;
shared float16_t staged[(TILE_ROWS + TILE_TOKENS) * STRIDE];
shared float results[SUBGROUPS * M * N];
shared float token_scales[TILE_TOKENS];

void stage(uint line, Group group) {
    const vec4 scales = group.scales;
    UNROLL for (uint j = 0; j < 8; j++) {
        const uint codes = j < 4 ? group.first[j % 4] : group.second[j % 4];
        const vec4 four = clamp(scales[j / 4] * signed_bytes(codes) - scales[2 + j / 4], -LARGEST_HALF, LARGEST_HALF);
        UNROLL for (uint i = 0; i < 4; i++) staged[line * STRIDE + 4 * j + i] = float16_t(four[i]);
    }
}

// A token is divided by its largest scale, so that its size does not matter. Four threads look for each.
void find_token_scales(Tile tile, uint groups) {
    const Address token = groups_of(tile, THREAD / 4);
    float largest = 0;
    for (uint group = THREAD % 4; group < groups; group += 4) largest = max(largest, groups_at(token)[group].scales.x);
    largest = max(largest, subgroupShuffleXor(largest, 1));
    largest = max(largest, subgroupShuffleXor(largest, 2));
    barrier();
    if (THREAD % 4 == 0) token_scales[THREAD / 4] = largest;
    barrier();
}

void multiply_tile(Tile tile) {
    const uint groups = args.p.source.cols / 32;
    const uint first_token = gl_SubgroupID % 2 * OWN_TOKENS, first_row = gl_SubgroupID / 2 * LANES;
    find_token_scales(tile, groups);
    // The first threads bring a row each, and the next a token.
    const uint token = (THREAD - TILE_ROWS) % TILE_TOKENS;
    const Address source = THREAD < TILE_ROWS ? row_of(tile, THREAD) : groups_of(tile, token);
    const float inverse = invert_scale(token_scales[token]);

    Sums sums[TOKEN_STEPS * ROW_STEPS];
    UNROLL for (uint i = 0; i < TOKEN_STEPS * ROW_STEPS; i++) sums[i] = Sums(0);
    for (uint number = 0; number < groups; number++) {
        barrier();
        if (THREAD < TILE_ROWS + TILE_TOKENS) {
            Group group;
            if (THREAD < TILE_ROWS) {
                group = unpack(args.p.format, source, number);
            } else {
                group = groups_at(source)[number];
                group.scales = alike(group.scales.x * inverse, 0);
            }
            stage(THREAD, group);
        }
        barrier();
        for (uint col = 0; col < 32 && first_token < tile.count; col += K) {
            Weights weights[ROW_STEPS];
            UNROLL for (uint r = 0; r < ROW_STEPS; r++) {
                const uint start = (first_row + r * N) * STRIDE + col;
                coopMatLoad(weights[r], staged, start, STRIDE, gl_CooperativeMatrixLayoutColumnMajor);
            }
            UNROLL for (uint t = 0; t < TOKEN_STEPS; t++) {
                Tokens tokens;
                const uint start = (TILE_ROWS + first_token + t * M) * STRIDE + col;
                coopMatLoad(tokens, staged, start, STRIDE, gl_CooperativeMatrixLayoutRowMajor);
                UNROLL for (uint r = 0; r < ROW_STEPS; r++) {
                    sums[t * ROW_STEPS + r] = coopMatMulAdd(tokens, weights[r], sums[t * ROW_STEPS + r]);
                }
            }
        }
    }

    // An expert's outputs lie apart, so they go through shared memory.
    const uint own = gl_SubgroupID * M * N;
    UNROLL for (uint i = 0; i < TOKEN_STEPS * ROW_STEPS; i++) {
        barrier();
        coopMatStore(sums[i], results, own, N, gl_CooperativeMatrixLayoutRowMajor);
        barrier();
        for (uint at = LANE; at < M * N; at += LANES) {
            const uint number = first_token + i / ROW_STEPS * M + at / N;
            store(tile, number, first_row + i % ROW_STEPS * N + at % N, token_scales[number] * results[own + at]);
        }
    }
}
