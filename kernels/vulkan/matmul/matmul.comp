// With dot products: of int8 as on the CPU, or of f32 for float weights.
#include "common.glsl"
#include "matmul.glsl"

// A thread sums every 32nd row for every eighth token, so that a few tokens keep all threads at work.
const uint OWN_ROWS = 4, OWN_TOKENS = 8, ROW_STRIDE = TILE_ROWS / OWN_ROWS, TOKEN_STRIDE = TILE_TOKENS / OWN_TOKENS;
// A part of a row or token is a group, or eight floats. Two of each are staged at a time.
const uint PARTS = 2, PART_COLS = HAS_FLOATS ? 8 : 32;

// The rows, and then the tokens.
shared Group staged[PARTS][TILE_ROWS + TILE_TOKENS];

Group of_floats(vec4 first, vec4 second) { return Group(floatBitsToUint(first), floatBitsToUint(second), vec4(0)); }

float multiply_parts(Group weights, Group x) {
    if (!HAS_FLOATS) return multiply(weights, x);
    return dot(uintBitsToFloat(weights.first), uintBitsToFloat(x.first)) +
           dot(uintBitsToFloat(weights.second), uintBitsToFloat(x.second));
}

void multiply_tile(Tile tile) {
    const uint format = args.p.format, cols = args.p.source.cols, parts = (cols + PART_COLS - 1) / PART_COLS;
    const uint first_row = THREAD % ROW_STRIDE, first_token = THREAD / ROW_STRIDE;
    // What the thread brings.
    const uint slot = THREAD % PARTS, own = THREAD / PARTS;
    const Address row = row_of(tile, own);
    const Address token =
        HAS_FLOATS ? args.p.source.x + 4 * input_start(args.p, output_of(tile, own)) : groups_of(tile, own);

    vec4 sums[OWN_TOKENS];
    UNROLL for (uint t = 0; t < OWN_TOKENS; t++) sums[t] = vec4(0);
    for (uint start = 0; start < parts; start += PARTS) {
        const uint part = min(start + slot, parts - 1), col = part * PART_COLS;
        barrier();
        if (HAS_FLOATS) {
            staged[slot][own] =
                of_floats(four_weights(format, row, col, cols), four_weights(format, row, col + 4, cols));
        } else {
            staged[slot][own] = unpack(format, row, part);
        }
        if (own < tile.count) {
            if (HAS_FLOATS) {
                staged[slot][TILE_ROWS + own] =
                    of_floats(four_floats(token, col, cols), four_floats(token, col + 4, cols));
            } else {
                staged[slot][TILE_ROWS + own] = groups_at(token)[part];
            }
        }
        barrier();
        for (uint i = 0; i < min(PARTS, parts - start); i++) {
            Group weights[OWN_ROWS];
            UNROLL for (uint r = 0; r < OWN_ROWS; r++) weights[r] = staged[i][first_row + r * ROW_STRIDE];
            UNROLL for (uint t = 0; t < OWN_TOKENS; t++) {
                const uint number = first_token + t * TOKEN_STRIDE;
                if (number < tile.count) {
                    const Group x = staged[i][TILE_ROWS + number];
                    UNROLL for (uint r = 0; r < OWN_ROWS; r++) sums[t][r] += multiply_parts(weights[r], x);
                }
            }
        }
    }
    UNROLL for (uint t = 0; t < OWN_TOKENS; t++) {
        for (uint r = 0; r < OWN_ROWS; r++) {
            store(tile, first_token + t * TOKEN_STRIDE, first_row + r * ROW_STRIDE, sums[t][r]);
        }
    }
}
