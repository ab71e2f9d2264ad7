// Quantized weights times activations that are not rounded. It is for checking, and not tuned.
#include "product.cuh"

template <class F> DEVICE float row_product(const u8* weights, u32 row, const float* x, u32 cols, const u32* grid) {
    float sum = 0;
    if constexpr (!F::FLOAT) {
#pragma unroll 1
        for (u32 number = 0; number < cols / 32; number++) {
            const Group group = unpack<F>(weights + u64(row) * row_bytes<F>(cols), number, grid);
#pragma unroll 1
            for (u32 i = 0; i < 32; i++) {
                const int code = static_cast<signed char>(group.codes[i / 4] >> 8 * (i % 4));
                sum += (group.scales[i / 16] * code - (F::MINS ? group.mins[i / 16] : 0)) * x[32 * number + i];
            }
        }
    }
    return sum;
}

// Blocks: [64 rows][output].
KERNEL(matmul, 64, 1, Product p) {
    const u32 output = blockIdx.x, row = blockIdx.y * blockDim.x + threadIdx.x, matrix = p.matrix_of(output);
    const u8* weights = p.matrix(matrix);
    if (!weights || row >= p.rows) return;
    float sum = p.bias(matrix, row);
    with_format(p.format, [&](auto format) {
        sum += row_product<decltype(format)>(weights, row, p.input.x + p.input_start(output), p.input.cols, p.grid);
    });
    p.y[u64(output) * p.rows + row] = sum;
}
