// Blocks: [8 rows][THREADS key blocks].
#include "common.glsl"
#include "index_keys.glsl"

const uint SCORE_ROWS = 8;

// `scores` has a row of `stride` for each row from `first` to `end`. `weights` may be null.
ARGUMENTS {
    Address scores, queries, weights, rows;
    uint first, end, stride, offset, heads, quads;
};

#define EACH_ROW UNROLL for (uint r = 0; r < SCORE_ROWS; r++) if (r < count)

// For rows of one sequence.
void score(uint block, uint top, uint count) {
    const Address key = index_key(rows_at(args.rows)[top], block, args.offset);
    float totals[SCORE_ROWS], sums[SCORE_ROWS];
    EACH_ROW totals[r] = 0;
    for (uint head = 0; head < args.heads; head++) {
        EACH_ROW sums[r] = 0;
        for (uint i = 0; i < args.quads; i++) {
            const vec4 four = float_quads(key)[i * PAGE_BLOCKS];
            EACH_ROW sums[r] += dot(four, float_quads(args.queries)[((top + r) * args.heads + head) * args.quads + i]);
        }
        EACH_ROW {
            const uint weight = word_or(args.weights, (top + r) * args.heads + head, floatBitsToUint(1.0));
            totals[r] += uintBitsToFloat(weight) * max(sums[r], 0);
        }
    }
    // A driver may drop the sum that would make -0 a 0, and the two must tie.
    EACH_ROW words(args.scores)[(top + r - args.first) * args.stride + block] =
        totals[r] == 0 ? 1u << 31 : sortable(totals[r]);
}

void main() {
    const uint end = min(args.end, args.first + (BLOCK.y + 1) * SCORE_ROWS);
    uint top = args.first + BLOCK.y * SCORE_ROWS;
    do {
        const uint count = min(end, rows_at(args.rows)[top].end) - top;
        if (thread_number() < complete_blocks(rows_at(args.rows)[top + count - 1])) score(thread_number(), top, count);
        top += count;
    } while (top < end);
}
