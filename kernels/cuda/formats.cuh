// How each weight format unpacks. src/quant describes the layouts.
#pragma once

#include "common.cuh"

// 32 weights: `scale * code - min`, with signed bytes as codes and a scale and a min for each 16.
struct Group {
    u32 codes[8];
    float scales[2], mins[2];

    DEVICE Group& scaled(float first, float second, float zero_code = 0) {
        scales[0] = first, scales[1] = second, mins[0] = zero_code * first, mins[1] = zero_code * second;
        return *this;
    }

    DEVICE Group& offset(float scale, float min) {
        scales[0] = scales[1] = scale, mins[0] = mins[1] = min;
        return *this;
    }
};

enum Traits { PLAIN = 0, HAS_MINS = 1, TWO_SCALES = 2 };

template <u32 GGUF_ID, u32 WEIGHTS, u32 BLOCK_BYTES, u32 TRAITS> struct Blocks {
    static constexpr bool FLOAT = false, MINS = TRAITS & HAS_MINS, HALVES = TRAITS & TWO_SCALES;
    static constexpr u32 ID = GGUF_ID, GROUPS = WEIGHTS / 32, BYTES = BLOCK_BYTES;
};

#define UNPACK static DEVICE Group unpack(const u8* block, u32 g, const u32* grid)

template <u32 N> struct Words {
    u32 words[N];
    DEVICE u32 operator[](u32 index) const { return words[index]; }
    DEVICE u32 byte(u32 index) const { return words[index / 4] >> 8 * (index % 4) & 0xff; }
};

// Below an alignment of 4, this reads up to four bytes more, so matrices are padded.
template <u32 N, u32 ALIGNMENT = 1> DEVICE Words<N> words(const u8* from) {
    Words<N> out;
    u32* to = out.words;
    if constexpr (ALIGNMENT == 16) {
#pragma unroll
        for (u32 i = 0; i < N; i += 4) {
            const uint4 four = load<uint4>(from + 4 * i);
            to[i] = four.x, to[i + 1] = four.y, to[i + 2] = four.z, to[i + 3] = four.w;
        }
    } else if constexpr (ALIGNMENT == 8) {
#pragma unroll
        for (u32 i = 0; i < N; i += 2) {
            const uint2 two = load<uint2>(from + 4 * i);
            to[i] = two.x, to[i + 1] = two.y;
        }
    } else if constexpr (ALIGNMENT == 4) {
#pragma unroll
        for (u32 i = 0; i < N; i++) to[i] = load<u32>(from + 4 * i);
    } else {
        const u32 skipped = u64(from) % 4;
        const auto aligned = words<N + 1, 4>(from - skipped);
#pragma unroll
        for (u32 i = 0; i < N; i++) to[i] = __funnelshift_r(aligned[i], aligned[i + 1], 8 * skipped);
    }
    return out;
}

DEVICE float half_at(const u8* from) { return from_half(load<u16>(from)); }
DEVICE float odd(u32 n) { return 2 * n + 1; }
// The four low bits, one in each byte.
DEVICE u32 spread(u32 bits) { return (bits & 15) * 0x00204081 & ONES; }

#define CODES(value) \
    [&] { \
        Group group; \
        _Pragma("unroll") for (u32 j = 0; j < 8; j++) group.codes[j] = (value); \
        return group; \
    }()

DEVICE Group nibbles(Words<4> bytes, u32 fifth_bits = 0) {
    return CODES((bytes[j % 4] >> j / 4 * 4 & NIBBLES) | spread(fifth_bits >> 4 * j) << 4);
}

// Nibbles that index 16 signed levels.
DEVICE Group levels(Words<4> bytes, uint4 table) {
    const auto four = [&](u32 picks) {
        const u32 low = permute(table.x, table.y, picks & 0x7777), high = permute(table.z, table.w, picks & 0x7777);
        return permute(low, high, (picks >> 1 & 0x4444) | 0x3210);
    };
    return CODES(permute(four(bytes[j % 4]), four(bytes[j % 4] >> 16), j < 4 ? 0x6420 : 0x7531));
}

DEVICE Group iq4_levels(Words<4> bytes) { return levels(bytes, {0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535}); }

struct Q8_0 : Blocks<8, 32, 34, PLAIN> {
    UNPACK {
        const auto bytes = words<8>(block + 2);
        return CODES(bytes[j]).offset(half_at(block), 0);
    }
};

struct Q4_0 : Blocks<2, 32, 18, HAS_MINS> {
    UNPACK { return nibbles(words<4>(block + 2)).offset(half_at(block), 8 * half_at(block)); }
};

struct Q4_1 : Blocks<3, 32, 20, HAS_MINS> {
    UNPACK {
        const u32 head = load<u32>(block);
        return nibbles(words<4, 4>(block + 4)).offset(from_half(head), -from_half(head >> 16));
    }
};

struct Q5_0 : Blocks<6, 32, 22, HAS_MINS> {
    UNPACK { return nibbles(words<4>(block + 6), words<1>(block + 2)[0]).offset(half_at(block), 16 * half_at(block)); }
};

struct Q5_1 : Blocks<7, 32, 24, HAS_MINS> {
    UNPACK {
        const auto head = words<2, 8>(block);
        return nibbles(words<4, 8>(block + 8), head[1]).offset(from_half(head[0]), -from_half(head[0] >> 16));
    }
};

struct Q2_0 : Blocks<42, 64, 18, HAS_MINS> {
    UNPACK {
        const auto bytes = words<2>(block + 2 + 8 * g);
        const auto pairs = [](u32 doubled) { return (doubled | doubled << 6) & 3 * ONES; };
        return CODES(pairs(bytes.byte(j) * 0x1001)).offset(half_at(block), half_at(block));
    }
};

struct IQ4_NL : Blocks<20, 32, 18, PLAIN> {
    UNPACK { return iq4_levels(words<4>(block + 2)).offset(half_at(block), 0); }
};

struct MXFP4 : Blocks<39, 32, 17, PLAIN> {
    UNPACK {
        const u32 exponent = load<u8>(block);
        const float scale = __uint_as_float(exponent < 2 ? 0x200000 << exponent : (exponent - 1) << 23);
        return levels(words<4>(block + 1), {0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc}).offset(scale, 0);
    }
};

struct IQ4_XS : Blocks<23, 256, 136, PLAIN> {
    UNPACK {
        const auto head = words<2, 8>(block);
        const int scale = (head[1] >> 4 * g & 15) | (head[0] >> (16 + 2 * g) & 3) << 4;
        return iq4_levels(words<4, 8>(block + 8 + 16 * g)).offset(from_half(head[0]) * (scale - 32), 0);
    }
};

DEVICE Group with_six_bit_scales(Group group, const u8* block, u32 g) {
    const auto head = words<4, 16>(block);
    const auto pick = [&](u32 early, u32 late) {
        return (g < 4 ? early : (late & NIBBLES) | (early >> 2 & 48 * ONES)) >> 8 * (g % 4) & 63;
    };
    return group.offset(from_half(head[0]) * pick(head[1], head[3]),
                        from_half(head[0] >> 16) * pick(head[2], head[3] >> 4));
}

struct Q4_K : Blocks<12, 256, 144, HAS_MINS> {
    UNPACK {
        const auto bytes = words<8, 16>(block + 16 + g / 2 * 32);
        return with_six_bit_scales(CODES(bytes[j] >> g % 2 * 4 & NIBBLES), block, g);
    }
};

struct Q5_K : Blocks<13, 256, 176, HAS_MINS> {
    UNPACK {
        const auto high = words<8, 16>(block + 16), low = words<8, 16>(block + 48 + g / 2 * 32);
        return with_six_bit_scales(CODES((low[j] >> g % 2 * 4 & NIBBLES) | (high[j] >> g & ONES) << 4), block, g);
    }
};

struct Q6_K : Blocks<14, 256, 210, HAS_MINS | TWO_SCALES> {
    UNPACK {
        const auto low = words<8>(block + g / 4 * 64 + g % 2 * 32), high = words<8>(block + 128 + g / 4 * 32);
        const u32 both = load<u16>(block + 192 + 2 * g);
        const float scale = half_at(block + 208);
        return CODES((low[j] >> (g & 2) * 2 & NIBBLES) | (high[j] >> g % 4 * 2 & 3 * ONES) << 4)
            .scaled(scale * (signed char)both, scale * (signed char)(both >> 8), 32);
    }
};

struct Q3_K : Blocks<11, 256, 110, HAS_MINS | TWO_SCALES> {
    UNPACK {
        const auto high = words<8>(block), low = words<8>(block + 32 + g / 4 * 32);
        const int both = (load<u16>(block + 96 + g % 4 * 2) >> g / 4 * 4 & 0x0f0f) |
                         (load<u16>(block + 104 + g % 2 * 2) >> g / 2 * 2 & 0x0303) << 4;
        const float scale = half_at(block + 108);
        return CODES((low[j] >> g % 4 * 2 & 3 * ONES) | (high[j] >> g & ONES) << 2)
            .scaled(scale * ((both & 63) - 32), scale * ((both >> 8) - 32), 4);
    }
};

struct Q2_K : Blocks<10, 256, 84, HAS_MINS | TWO_SCALES> {
    UNPACK {
        const auto bytes = words<8, 4>(block + 16 + g / 4 * 32);
        const u32 both = load<u16>(block + 2 * g), halves = load<u32>(block + 80);
        Group group = CODES(bytes[j] >> g % 4 * 2 & 3 * ONES);
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            group.scales[half] = from_half(halves) * (both >> 8 * half & 15);
            group.mins[half] = from_half(halves >> 16) * (both >> (8 * half + 4) & 15);
        }
        return group;
    }
};

// Negates those of four bytes that have a sign bit. None is 0, so nothing carries.
DEVICE u32 with_signs(u32 sizes, u32 signs) { return (sizes ^ spread(signs) * 255) + spread(signs); }
// The eighth sign makes the count of minus signs even.
DEVICE u32 with_parity(u32 signs) { return (signs & 127) | (__popc(signs & 127) & 1) << 7; }
// A point of eight weights is a digit in each nibble. This is its first or second four.
DEVICE u32 digits(u32 point, u32 half, u32 levels) { return permute(levels, 0, point >> 16 * half); }
DEVICE u32 iq2(u32 point, u32 half, u32 signs) { return with_signs(digits(point, half, 0x2b1908), signs >> 4 * half); }
DEVICE u32 iq1(u32 point, u32 half, bool down) { return digits(point, half, down ? 0x07fff7 : 0x0901f9); }

struct IQ3_S : Blocks<21, 256, 110, PLAIN> {
    UNPACK {
        const auto low = words<2>(block + 2 + 8 * g);
        const u32 ninths = load<u8>(block + 66 + g), signs = words<1>(block + 74 + 4 * g)[0];
        return CODES(with_signs(grid[low.byte(j) | (ninths << (8 - j) & 256)], signs >> 4 * j))
            .offset(half_at(block) * odd(load<u8>(block + 106 + g / 2) >> g % 2 * 4 & 15), 0);
    }
};

struct IQ3_XXS : Blocks<18, 256, 98, PLAIN> {
    UNPACK {
        const auto indices = words<2>(block + 2 + 8 * g);
        const u32 tail = words<1>(block + 66 + 4 * g)[0];
        return CODES(with_signs(grid[indices.byte(j)], with_parity(tail >> j / 2 * 7) >> j % 2 * 4))
            .offset(half_at(block) / 4 * odd(tail >> 28), 0);
    }
};

struct IQ2_XXS : Blocks<16, 256, 66, PLAIN> {
    UNPACK {
        const auto both = words<2>(block + 2 + 8 * g);
        return CODES(iq2(grid[both.byte(j / 2)], j % 2, with_parity(both[1] >> j / 2 * 7)))
            .offset(half_at(block) / 8 * odd(both[1] >> 28), 0);
    }
};

struct IQ2_XS : Blocks<17, 256, 74, TWO_SCALES> {
    UNPACK {
        const auto both = words<2>(block + 2 + 8 * g);
        const auto code = [&](u32 entry, u32 half) { return iq2(grid[entry & 511], half, with_parity(entry >> 9)); };
        const u32 scales = load<u8>(block + 66 + g);
        return CODES(code(both[j / 4] >> (j & 2) * 8, j % 2))
            .scaled(half_at(block) / 8 * odd(scales & 15), half_at(block) / 8 * odd(scales >> 4));
    }
};

struct IQ2_S : Blocks<22, 256, 82, TWO_SCALES> {
    UNPACK {
        const auto low = words<1>(block + 2 + 4 * g), signs = words<1>(block + 34 + 4 * g);
        const u32 high = load<u8>(block + 66 + g), scales = load<u8>(block + 74 + g);
        return CODES(iq2(grid[low.byte(j / 2) | (high >> j / 2 * 2 & 3) << 8], j % 2, signs.byte(j / 2)))
            .scaled(half_at(block) / 8 * odd(scales & 15), half_at(block) / 8 * odd(scales >> 4));
    }
};

struct IQ1_S : Blocks<19, 256, 50, PLAIN> {
    UNPACK {
        const auto low = words<1>(block + 2 + 4 * g);
        const u32 tail = load<u16>(block + 34 + 2 * g);
        return CODES(iq1(grid[low.byte(j / 2) | (tail >> j / 2 * 3 & 7) << 8], j % 2, tail >> 15))
            .offset(half_at(block) / 8 * odd(tail >> 12 & 7), 0);
    }
};

struct IQ1_M : Blocks<29, 256, 56, TWO_SCALES> {
    UNPACK {
        const auto low = words<1, 4>(block + 4 * g);
        const auto tail = words<2, 8>(block + 48);
        const u32 high = load<u16>(block + 32 + 2 * g), a = tail[0], b = tail[1];
        const float scale = from_half((a >> 12 & 15) | (a >> 24 & 0xf0) | (b >> 4 & 0xf00) | (b >> 16 & 0xf000)) / 8;
        const u32 scales = (g < 4 ? a : b) >> ((g & 2) * 8 + g % 2 * 6);
        return CODES(iq1(grid[low.byte(j / 2) | (high >> j / 2 * 4 & 7) << 8], j % 2, high >> j / 2 * 4 & 8))
            .scaled(scale * odd(scales & 7), scale * odd(scales >> 3 & 7));
    }
};

template <class F, u32 GGUF_ID, class Stored> struct Floats {
    static constexpr bool FLOAT = true;
    static constexpr u32 ID = GGUF_ID, BYTES = sizeof(Stored);

    // Four of a row's values from `col` on, a multiple of 4. Past the end they are 0.
    static DEVICE float4 four(const void* row, u32 col, u32 cols) {
        const Stored* from = static_cast<const Stored*>(row) + col;
        if (cols % 4 == 0 && col < cols) return F::aligned(from);
        const auto one = [&](u32 i) { return col + i < cols ? F::value(load<Stored>(from + i)) : 0.0f; };
        return {one(0), one(1), one(2), one(3)};
    }

    static DEVICE float4 aligned(const Stored* from) {
        if constexpr (BYTES == 4) return load<float4>(from);
        const uint2 bits = load<uint2>(from);
        return {F::value(bits.x), F::value(bits.x >> 16), F::value(bits.y), F::value(bits.y >> 16)};
    }
};

struct F32 : Floats<F32, 0, u32> {
    static DEVICE float value(u32 bits) { return __uint_as_float(bits); }
};

struct F16 : Floats<F16, 1, u16> {
    static DEVICE float value(u32 bits) { return from_half(bits); }
};

struct BF16 : Floats<BF16, 30, u16> {
    static DEVICE float value(u32 bits) { return __uint_as_float(bits << 16); }
};

template <class F> DEVICE u32 row_bytes(u32 cols) {
    if constexpr (F::FLOAT)
        return cols * F::BYTES;
    else
        return cols / 32 / F::GROUPS * F::BYTES;
}

template <class F> DEVICE Group unpack(const u8* row, u32 group, const u32* grid) {
    return F::unpack(row + group / F::GROUPS * F::BYTES, group % F::GROUPS, grid);
}

template <class... Formats, class Work> DEVICE void with_one_of(u32 id, Work work) {
    (void)((id == Formats::ID && (work(Formats{}), true)) || ...);
}

template <class Work> DEVICE void with_format(u32 id, Work work) {
    with_one_of<F32, F16, BF16, Q8_0, Q5_0, Q5_1, Q4_0, Q4_1, Q2_0, MXFP4, IQ4_NL, IQ4_XS, Q6_K, Q5_K, Q4_K, Q3_K, Q2_K,
                IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_M, IQ1_S>(id, work);
}
