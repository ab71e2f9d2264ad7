// `rms_norm` and then `rope`, on queries and keys together. Blocks: [row][head].
#include "common.glsl"

struct Heads {
    Address y, x, weights, angles;
    uint count, pairs;
    float epsilon;
    uint unused;
};

ARGUMENTS {
    Heads queries_keys[2];
    uint dim, offset, interleaved;
};

void main() {
    const uint query_heads = args.queries_keys[0].count, is_key = uint(BLOCK.x >= query_heads), dim = args.dim;
    const Heads own = args.queries_keys[is_key];
    const uint start = (BLOCK.y * own.count + BLOCK.x - is_key * query_heads) * dim;
    const Address x = own.x + 4 * start, angles = own.angles + 8 * BLOCK.y * own.pairs;
    float squares = 0;
    for (uint i = THREAD; i < dim; i += THREADS) squares += floats(x)[i] * floats(x)[i];
    const float factor = inversesqrt(block_sum(squares) / dim + own.epsilon);
    for (uint i = THREAD; i < dim; i += THREADS) {
        float value = floats(x)[i] * factor * floats(own.weights)[i];
        const uint turned = i - args.offset;
        if (turned < 2 * own.pairs) {
            const uint gap = args.interleaved == 1 ? 1 : own.pairs;
            const uint pair = args.interleaved == 1 ? turned / 2 : turned % own.pairs;
            const bool is_second = turned / gap % 2 == 1;
            const uint other = is_second ? i - gap : i + gap;
            const float partner = floats(x)[other] * factor * floats(own.weights)[other];
            value = value * floats(angles)[pair] + (is_second ? partner : -partner) * floats(angles)[own.pairs + pair];
        }
        floats(own.y)[start + i] = value;
    }
}
