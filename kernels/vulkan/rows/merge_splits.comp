// Merges attention's partial softmaxes. A block for each head of each row.
#include "common.glsl"

CONSTANT(0) DIM = 32;

ARGUMENTS {
    Address result, partials;
    uint splits;
};

void main() {
    const uint end = args.splits * (DIM + 2);
    const Address partials = args.partials + 4 * BLOCK.x * end;
    float highest = LOWEST;
    for (uint start = THREAD * (DIM + 2); start < end; start += THREADS * (DIM + 2)) {
        highest = max(highest, floats(partials)[start + DIM]);
    }
    highest = block_max(highest);
    for (uint i = THREAD; i < DIM; i += THREADS) {
        float total = 0, sum = 0;
        for (uint start = 0; start < end; start += DIM + 2) {
            const float weight = exp(floats(partials)[start + DIM] - highest);
            total += weight * floats(partials)[start + DIM + 1];
            sum += weight * floats(partials)[start + i];
        }
        floats(args.result)[BLOCK.x * DIM + i] = sum / total;
    }
}
