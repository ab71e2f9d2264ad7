// A block for each row.
#include "common.glsl"

ARGUMENTS {
    Address y, x, weights, bias;
    uint width;
    float epsilon;
};

void main() {
    const uint width = args.width;
    const Address x = args.x + 4 * BLOCK.x * width, y = args.y + 4 * BLOCK.x * width;
    float sum = 0, squares = 0;
    for (uint i = THREAD; i < width; i += THREADS) sum += floats(x)[i];
    const float mean = block_sum(sum) / width;
    for (uint i = THREAD; i < width; i += THREADS) squares += (floats(x)[i] - mean) * (floats(x)[i] - mean);
    const float factor = inversesqrt(block_sum(squares) / width + args.epsilon);
    for (uint i = THREAD; i < width; i += THREADS) {
        floats(y)[i] = (floats(x)[i] - mean) * factor * floats(args.weights)[i] + floats(args.bias)[i];
    }
}
