// A weighted sum of the four streams.
#include "common.glsl"

ARGUMENTS {
    Address y, x, weights;
    uint width, weights_width;
};

void main() {
    EACH_COLUMN(args.width);
    vec4 streams;
    UNROLL for (uint s = 0; s < 4; s++) streams[s] = floats(args.x)[(4 * row + s) * args.width + col];
    floats(args.y)[at] = dot(float_quads(args.weights)[row * args.weights_width / 4], streams);
}
