// Matrices times a few tokens, bound by memory. One launch takes several matrices, of any formats.
// Blocks: [product][rows][tile of outputs].
#include "common.glsl"
#include "product.glsl"

// The most that any of the products has.
CONSTANT(2) TOKENS = 1;
CONSTANT(3) GRID_POINTS = 1;
CONSTANT(4) INPUT_GROUPS = 1;
const uint MAX_PRODUCTS = 6, MAX_NORMS = 64;

ARGUMENTS { Product products[MAX_PRODUCTS]; };

shared uint staged_grid[GRID_POINTS];
// Of the block's tokens, one after the other.
shared uvec4 firsts[INPUT_GROUPS], seconds[INPUT_GROUPS];
shared vec4 scales[INPUT_GROUPS];
shared float norm_factors[TOKENS * MAX_NORMS];

uint grid(uint index) { return staged_grid[index]; }

// What a block computes.
struct Share {
    Address weights;
    uint matrix, first_output, tokens, first_row, end_row;
    // To mix streams, a block needs the same rows of each. So it counts the rows with the streams interleaved.
    uint streams, stream_rows;
};

uint stored_row(Share share, uint row) { return row % share.streams * share.stream_rows + row / share.streams; }

// A subgroup for each `norm_size` values.
void find_norm_factors(Input source, uint first_quad, uint count) {
    const uint quads = source.norm_size / 4;
    for (uint norm = gl_SubgroupID; norm < count; norm += SUBGROUPS) {
        float squares = 0;
        for (uint quad = LANE; quad < quads; quad += LANES) {
            const vec4 four = float_quads(source.x)[first_quad + norm * quads + quad];
            squares += dot(four, four);
        }
        squares = subgroupAdd(squares);
        if (LANE == 0) norm_factors[norm] = inversesqrt(squares / source.norm_size + source.epsilon);
    }
    barrier();
}

// Every block does this for itself, which is quicker than a launch of its own.
void quantize_inputs(Product p, Share share) {
    const Input source = p.source;
    const uint first_quad = input_start(p, share.first_output) / 4, values = share.tokens * source.cols;
    if (source.norm_weights != 0) find_norm_factors(source, first_quad, values / source.norm_size);
    for (uint start = 8 * THREAD; start < values; start += 8 * THREADS) {
        vec4 eight[2];
        UNROLL for (uint i = 0; i < 2; i++) {
            const uint at = start + 4 * i, quad = first_quad + at / 4;
            vec4 four = float_quads(source.x)[quad];
            if (source.norm_weights != 0) {
                four *= norm_factors[at / source.norm_size];
                four *= float_quads(source.norm_weights)[at % source.cols % source.norm_period / 4];
                if (source.normed != 0 && share.first_row == 0) float_quads(source.normed)[quad] = four;
            }
            eight[i] = gated(source, four, quad);
        }
        const Group group = to_int8(eight[0], eight[1]);
        if (start % 32 == 0) {
            firsts[start / 32] = group.first;
            seconds[start / 32] = group.second;
            scales[start / 32] = group.scales;
        }
    }
}

void multiply_rows(Product p, Share share) {
    const uint cols = p.source.cols, groups = cols / 32, lane = THREAD & p.row_threads - 1;
    for (uint top = share.first_row; top < share.end_row; top += THREADS / p.row_threads) {
        const uint own_row = top + THREAD / p.row_threads, number = stored_row(share, min(own_row, share.end_row - 1));
        const Address row = share.weights + number * row_bytes(p.format, cols);
        vec4 sums = vec4(0);
        if (is_float(p.format)) {
            const Address x = p.source.x + 4 * input_start(p, share.first_output);
            for (uint col = 4 * lane; col < cols; col += 4 * p.row_threads) {
                const vec4 four = four_weights(p.format, row, col, cols);
                UNROLL for (uint t = 0; t < TOKENS; t++) {
                    sums[t] += dot(four, four_floats(x + 4 * min(t, share.tokens - 1) * cols, col, cols));
                }
            }
        } else {
            for (uint group = lane; group < groups; group += p.row_threads) {
                const Group weights = unpack(p.format, row, group);
                UNROLL for (uint t = 0; t < TOKENS; t++) {
                    const uint at = min(t, share.tokens - 1) * groups + group;
                    sums[t] += multiply(weights, Group(firsts[at], seconds[at], scales[at]));
                }
            }
        }
        for (uint t = 0; t < min(TOKENS, share.tokens); t++) {
            const float sum = threads_sum(sums[t], p.row_threads);
            if (lane == 0 && own_row < share.end_row) {
                coherent_floats(p.y)[(share.first_output + t) * p.rows + number] = sum + bias(p, share.matrix, number);
            }
        }
    }
}

void main() {
    uint which = 0, block = BLOCK.x;
    while (BLOCK.x >= args.products[which].end_block) block = BLOCK.x - args.products[which++].end_block;
    const Product p = args.products[which];
    const uint tiles = (p.outputs + p.tile - 1) / p.tile, first = block % tiles * p.tile;
    const uint top = block / tiles * p.block_rows, count = min(p.block_rows, p.rows - top);
    const uint matrix = matrix_of(p, first), streams = p.then.kind == MIX ? p.then.streams : 1;
    const Share share = Share(weights_of(p, matrix), matrix, first, min(p.tile, p.outputs - first), top, top + count,
                              streams, p.rows / streams);
    if (share.weights == 0) return;

    if (!is_float(p.format)) {
        for (uint at = THREAD; at < p.grid_points; at += THREADS) staged_grid[at] = words(p.grid)[at];
        quantize_inputs(p, share);
        barrier();
    }
    multiply_rows(p, share);

    if (p.then.kind == NO_STEP) return;
    groupMemoryBarrier();
    barrier();
    for (uint at = THREAD; at < share.tokens * count; at += THREADS) {
        take_step(p.then, p.y, p.rows, first + at / count, stored_row(share, top + at % count));
    }
}
