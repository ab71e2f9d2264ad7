// A block for each `size` values.
#include "common.glsl"

ARGUMENTS {
    Address y, x, weights;
    uint size, groups;
    float epsilon;
};

void main() {
    const uint size = args.size, start = BLOCK.x * size, first_weight = BLOCK.x % args.groups * size;
    float squares = 0;
    for (uint i = THREAD; i < size; i += THREADS) squares += floats(args.x)[start + i] * floats(args.x)[start + i];
    const float factor = inversesqrt(block_sum(squares) / size + args.epsilon);
    for (uint i = THREAD; i < size; i += THREADS) {
        floats(args.y)[start + i] = floats(args.x)[start + i] * factor * floats(args.weights)[first_weight + i];
    }
}
