// The kernels of one KV type.
#include "attention.cuh"

KERNEL(store, 32, 1, Attention a) { store<VARIANT>(a); }
KERNEL(attend_64, 128, 1, Attention a) { attend<VARIANT, 64, false>(a); }
KERNEL(attend_128, 128, 1, Attention a) { attend<VARIANT, 128, false>(a); }
KERNEL(attend_256, 128, 1, Attention a) { attend<VARIANT, 256, false>(a); }
KERNEL(attend_sparse_64, 128, 1, Attention a) { attend<VARIANT, 64, true>(a); }
KERNEL(attend_sparse_128, 128, 1, Attention a) { attend<VARIANT, 128, true>(a); }
KERNEL(attend_sparse_256, 128, 1, Attention a) { attend<VARIANT, 256, true>(a); }
KERNEL(attend_plain, 32, 1, Attention a) { attend_plain<VARIANT, 256>(a); }

// A block for each head of each row, with a thread for each element.
KERNEL(merge_splits, 256, 1, float* out, const float* partials, u32 splits) {
    __shared__ float2 ends[256];
    const u32 dim = blockDim.x;
    partials += u64(blockIdx.x) * splits * (dim + 2);
    for (u32 i = threadIdx.x; i < splits; i += dim) ends[i] = load<float2>(partials + i * (dim + 2) + dim);
    __syncthreads();
    float highest = LOWEST, total = 0, sum = 0;
    for (u32 i = 0; i < splits; i++) highest = fmaxf(highest, ends[i].x);
#pragma unroll 8
    for (u32 i = 0; i < splits; i++) {
        const float weight = __expf(ends[i].x - highest);
        total += weight * ends[i].y;
        sum += weight * load<float>(partials + i * (dim + 2) + threadIdx.x);
    }
    out[u64(blockIdx.x) * dim + threadIdx.x] = sum / total;
}
