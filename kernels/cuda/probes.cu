// Each of intrinsics.cuh's instructions by itself. One warp; a lane gets four words and gives four.
#include "common.cuh"

#define PROBE(name, ...) \
    KERNEL(name, 32, 1, uint4* results, const uint4* operands) { \
        const uint4 x = operands[threadIdx.x]; \
        results[threadIdx.x] = __VA_ARGS__; \
    }

DEVICE uint4 one_mma_step(uint4 x) {
    float sums[4] = {};
    mma(sums, {x.x, 0, 0, 0}, {x.y, 0, 0, 0}, {x.z, 0, 0, 0});
    return {__float_as_uint(sums[0]), __float_as_uint(sums[1]), __float_as_uint(sums[2]), __float_as_uint(sums[3])};
}

template <class T> DEVICE uint4 byte_products(T top, T bottom, T right) {
    int sums[4] = {};
    mma_bytes(sums, top, bottom, right);
    return {u32(sums[0]), u32(sums[1]), u32(sums[2]), u32(sums[3])};
}

PROBE(probe_shuffle_xor, {shuffle_xor(x.x, 5), 0, 0, 0})
PROBE(probe_dot4, {u32(dot4(x.x, x.y, x.z)), 0, 0, 0})
PROBE(probe_permute, {permute(x.x, x.y, x.z), 0, 0, 0})
PROBE(probe_from_half, {__float_as_uint(from_half(x.x)), 0, 0, 0})
PROBE(probe_to_halves, {to_halves(__uint_as_float(x.x), __uint_as_float(x.y)), 0, 0, 0})
PROBE(probe_fma_halves, {fma_halves(x.x, x.y, x.z), 0, 0, 0})
PROBE(probe_mma, one_mma_step(x))
PROBE(probe_mma_16_bytes, byte_products(x.x, x.y, x.z))
PROBE(probe_mma_32_bytes, byte_products<uint2>({x.x, x.w}, {x.y, x.x}, {x.z, x.y}))
