// All inline PTX, and whatever else only a GPU has. Its twin for the host is in tests/cuda/driver.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
// `blocks` of `threads` should fit on one multiprocessor together, which limits the registers.
#define KERNEL(name, threads, blocks, ...) \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(__VA_ARGS__)

// The shared memory that the launch asked for.
DEVICE uint4* shared_memory() {
    extern __shared__ uint4 memory[];
    return memory;
}

// For memory that this kernel does not write.
template <class T> DEVICE T load(const void* from) { return __ldg(static_cast<const T*>(from)); }

template <class T> DEVICE T shuffle_xor(T value, u32 lanes) { return __shfl_xor_sync(~0u, value, lanes); }

// Adds the four products of signed bytes.
DEVICE int dot4(u32 a, u32 b, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

// Each of the four low nibbles of `picks`, which must be below 8, picks one of eight bytes.
DEVICE u32 permute(u32 low, u32 high, u32 picks) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(picks));
    return bytes;
}

// The f16 in the low half.
DEVICE float from_half(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
    return value;
}

DEVICE u32 to_halves(float low, float high) {
    u32 halves;
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(halves)
        : "f"(low), "f"(high));
    return halves;
}

// `a * b + c` on pairs of f16.
DEVICE u32 fma_halves(u32 a, u32 b, u32 c) {
    u32 halves;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(halves) : "r"(a), "r"(b), "r"(c));
    return halves;
}

// A warp's product of 16 by 8 and 8 by 8 f16. With g = lane / 4 and c = lane % 4, a lane gives elements 2c and 2c + 1
// of the left rows g (`top`) and g + 8 (`bottom`) and of the right column g. It gets columns 2c and 2c + 1 of row g,
// then of row g + 8.
DEVICE void mma_step(float (&sums)[4], u32 top, u32 bottom, u32 right) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(top), "r"(bottom), "r"(right));
}

// Four steps. The order of a sum's terms is free, so a lane can give elements 8c to 8c + 7 of 32, from one load.
DEVICE void mma(float (&sums)[4], uint4 top, uint4 bottom, uint4 right) {
    mma_step(sums, top.x, bottom.x, right.x);
    mma_step(sums, top.y, bottom.y, right.y);
    mma_step(sums, top.z, bottom.z, right.z);
    mma_step(sums, top.w, bottom.w, right.w);
}

// The same for 16 by 16 and 16 by 8 signed bytes, of which a lane gives elements 4c to 4c + 3.
DEVICE void mma_bytes(int (&sums)[4], u32 top, u32 bottom, u32 right) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
                 : "r"(top), "r"(bottom), "r"(right));
#else
    const auto eight_rows = [&](int& first, int& second, u32 left) {
        asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                     : "+r"(first), "+r"(second)
                     : "r"(left), "r"(right));
    };
    eight_rows(sums[0], sums[1], top);
    eight_rows(sums[2], sums[3], bottom);
#endif
}

// Twice as deep.
DEVICE void mma_bytes(int (&sums)[4], uint2 top, uint2 bottom, uint2 right) {
#if __CUDA_ARCH__ >= 800
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(top.x), "r"(bottom.x), "r"(top.y), "r"(bottom.y), "r"(right.x), "r"(right.y));
#else
    mma_bytes(sums, top.x, bottom.x, right.x);
    mma_bytes(sums, top.y, bottom.y, right.y);
#endif
}
