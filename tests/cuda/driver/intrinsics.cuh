// The host's twin of kernels/cuda/intrinsics.cuh, and of what CUDA has built in. It follows NVIDIA's PTX manual.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "threads.h"

#define DEVICE inline
#define KERNEL(name, threads, blocks, ...) \
    void kernel_##name(__VA_ARGS__); \
    const Registration registration_##name(MODULE, #name, threads, kernel_##name); \
    void kernel_##name(__VA_ARGS__)
// Blocks run one after the other.
#define __shared__ static
#define __grid_constant__

// The build traps on a load or store that breaks these alignments.
struct alignas(8) uint2 {
    u32 x, y;
};
struct alignas(16) uint4 {
    u32 x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

template <class T> T min(T a, T b) { return std::min(a, b); }
template <class T> T max(T a, T b) { return std::max(a, b); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __expf expf
inline int __float2int_rn(float x) { return lrintf(x); }
inline float __uint_as_float(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 __float_as_uint(float value) { return std::bit_cast<u32>(value); }
inline u32 __popc(u32 bits) { return std::popcount(bits); }
inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return (u64(high) << 32 | low) >> shift % 32; }
inline u32 atomicAdd(u32* to, u32 value) { return (*to += value) - value; }
inline void __syncthreads() { pass_barrier(); }
inline void __threadfence_system() {}

inline uint4* shared_memory() { return static_cast<uint4*>(block_memory); }

template <class T> T load(const void* from) { return *static_cast<const T*>(from); }

template <class T> T shuffle_xor(T value, u32 lanes) { return exchange(value)[threadIdx.x % 32 ^ lanes]; }

inline int dot4(u32 a, u32 b, int sum) {
    for (u32 i = 0; i < 32; i += 8) sum += int8_t(a >> i) * int8_t(b >> i);
    return sum;
}

inline u32 permute(u32 low, u32 high, u32 picks) {
    // A nibble's top bit would ask for the byte's sign instead.
    if (picks & 0x8888) die("permute was given a nibble above 7");
    u32 bytes = 0;
    for (u32 i = 0; i < 4; i++) bytes |= u32(u8((u64(high) << 32 | low) >> 8 * (picks >> 4 * i & 7))) << 8 * i;
    return bytes;
}

inline float from_half(u32 bits) { return std::bit_cast<_Float16>(u16(bits)); }

inline u32 to_halves(float low, float high) {
    return std::bit_cast<u16>(_Float16(low)) | u32(std::bit_cast<u16>(_Float16(high))) << 16;
}

inline u32 fma_halves(u32 a, u32 b, u32 c) {
    const auto half = [&](u32 shift) {
        return fmaf(from_half(a >> shift), from_half(b >> shift), from_half(c >> shift));
    };
    return to_halves(half(0), half(16));
}

// Four steps of mma.m16n8k8 at once. Row r and column n of a step have their elements 2c and 2c + 1 in the lanes
// 4 * (r % 8) + c and 4n + c.
inline void mma(float (&sums)[4], uint4 top, uint4 bottom, uint4 right) {
    struct Fragments {
        float parts[3][8];
    } own;
    const uint4 given[3] = {top, bottom, right};
    _Float16 halves[3][8];
    memcpy(halves, given, sizeof halves);
    for (u32 i = 0; i < 24; i++) own.parts[i / 8][i % 8] = halves[i / 8][i % 8];
    const Fragments* lanes = exchange(own);
    for (u32 i = 0, g = threadIdx.x % 32 / 4; i < 4; i++) {
        const u32 column = threadIdx.x % 4 * 2 + i % 2;
        float terms[8] = {};
        for (u32 c = 0; c < 4; c++) {
            for (u32 k = 0; k < 8; k++)
                terms[k] += lanes[4 * g + c].parts[i / 2][k] * lanes[4 * column + c].parts[2][k];
        }
        for (const float term : terms) sums[i] += term;
    }
}

// mma.m16n8k16 on bytes, once for each word of T. Row r and column n have their elements 4c to 4c + 3 in the lanes
// 4 * (r % 8) + c and 4n + c.
template <class T> void mma_bytes(int (&sums)[4], T top, T bottom, T right) {
    struct Fragments {
        int8_t parts[3][sizeof(T)];
    };
    const T given[3] = {top, bottom, right};
    const Fragments* lanes = exchange(std::bit_cast<Fragments>(given));
    for (u32 i = 0, g = threadIdx.x % 32 / 4; i < 4; i++) {
        const u32 column = threadIdx.x % 4 * 2 + i % 2;
        int sum = sums[i];
        for (u32 c = 0; c < 4; c++) {
            for (u32 k = 0; k < sizeof(T); k++)
                sum += lanes[4 * g + c].parts[i / 2][k] * lanes[4 * column + c].parts[2][k];
        }
        sums[i] = sum;
    }
}
