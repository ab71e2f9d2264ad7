// Quantized weights times activations that are not rounded. It is for checking, and not tuned.
// Blocks: [THREADS rows][output].
#include "common.glsl"
#include "product.glsl"

ARGUMENTS { Product p; };

uint grid(uint index) { return words(args.p.grid)[index]; }

void main() {
    const Product p = args.p;
    const uint row = BLOCK.y * THREADS + THREAD, matrix = matrix_of(p, BLOCK.x), cols = p.source.cols;
    const Address weights = weights_of(p, matrix), x = p.source.x + 4 * input_start(p, BLOCK.x);
    if (weights == 0 || row >= p.rows) return;
    float sum = bias(p, matrix, row);
    for (uint number = 0; number < cols / 32; number++) {
        const Group group = unpack(p.format, weights + row * row_bytes(p.format, cols), number);
        UNROLL for (uint j = 0; j < 4; j++) {
            sum += dot(group.scales.x * signed_bytes(group.first[j]) - group.scales.z, float_quads(x)[8 * number + j]);
            sum += dot(group.scales.y * signed_bytes(group.second[j]) - group.scales.w,
                       float_quads(x)[8 * number + 4 + j]);
        }
    }
    floats(p.y)[BLOCK.x * p.rows + row] = sum;
}
