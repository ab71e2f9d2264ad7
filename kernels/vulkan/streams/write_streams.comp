// Mixes the four streams, and gives each its share of `y`.
#include "common.glsl"

ARGUMENTS {
    Address x, y, weights;
    uint width;
};

void main() {
    EACH_COLUMN(args.width);
    const Address x = args.x + 4 * (4 * row * args.width + col);
    vec4 sums = float_quads(args.weights)[6 * row + 1] * floats(args.y)[at];
    UNROLL for (uint s = 0; s < 4; s++) sums += float_quads(args.weights)[6 * row + 2 + s] * floats(x)[s * args.width];
    UNROLL for (uint s = 0; s < 4; s++) floats(x)[s * args.width] = sums[s];
}
