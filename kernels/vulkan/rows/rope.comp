// A column is one pair of one head.
#include "common.glsl"

ARGUMENTS {
    Address x, angles;
    uint heads, dim, pairs, interleaved;
};

void main() {
    const uint pairs = args.pairs;
    EACH_COLUMN(args.heads * pairs);
    const uint pair = col % pairs, first = at / pairs * args.dim + (args.interleaved == 1 ? 2 * pair : pair);
    const uint second = first + (args.interleaved == 1 ? 1 : pairs);
    const float cosine = floats(args.angles)[2 * row * pairs + pair];
    const float sine = floats(args.angles)[(2 * row + 1) * pairs + pair];
    const float a = floats(args.x)[first], b = floats(args.x)[second];
    floats(args.x)[first] = a * cosine - b * sine;
    floats(args.x)[second] = b * cosine + a * sine;
}
