// Blocks: [row][stream].
#include "common.glsl"

ARGUMENTS {
    Address y, keys, queries, values;
    uint width;
};

void main() {
    const uint width = args.width, start = (BLOCK.y * BLOCKS.x + BLOCK.x) * width;
    float score = 0;
    for (uint i = THREAD; i < width; i += THREADS)
        score += floats(args.keys)[start + i] * floats(args.queries)[start + i];
    score = block_sum(score) * inversesqrt(float(width));
    const float factor = sigmoid(sign(score) * sqrt(abs(score)));
    for (uint i = THREAD; i < width; i += THREADS) {
        floats(args.y)[start + i] = factor * floats(args.values)[BLOCK.y * width + i];
    }
}
