// How each weight format unpacks. src/quant describes the layouts.

// A bit for each GGUF type that the launch has. The others are left out when the driver compiles it.
CONSTANT(0) LOW_FORMATS = 0;
CONSTANT(1) HIGH_FORMATS = 0;

const uint F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12,
           Q5_K = 13, Q6_K = 14, IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19, IQ4_NL = 20, IQ3_S = 21,
           IQ2_S = 22, IQ4_XS = 23, IQ1_M = 29, BF16 = 30, MXFP4 = 39, Q2_0 = 42;

const uint FLOAT_FORMATS = 1u << F32 | 1u << F16 | 1u << BF16;
const bool HAS_FLOATS = (LOW_FORMATS & FLOAT_FORMATS) != 0;
const bool HAS_GROUPS = (LOW_FORMATS & ~FLOAT_FORMATS | HIGH_FORMATS) != 0;
// Whether the halves of a group may have different scales.
const bool HAS_HALVES =
    (LOW_FORMATS & (1u << Q2_K | 1u << Q3_K | 1u << Q6_K | 1u << IQ2_XS | 1u << IQ2_S | 1u << IQ1_M)) != 0;
const bool HAS_MINS = (LOW_FORMATS & (1u << IQ2_XXS) - 1 & ~FLOAT_FORMATS & ~(1u << Q8_0) | HIGH_FORMATS >> 10) != 0;
const bool HAS_ONE_FORMAT = (LOW_FORMATS & LOW_FORMATS - 1 | HIGH_FORMATS & HIGH_FORMATS - 1 |
                             uint(LOW_FORMATS != 0) & uint(HIGH_FORMATS != 0)) == 0;

#define HAS(id) (((id < 32 ? LOW_FORMATS : HIGH_FORMATS) >> id % 32 & 1) == 1)
#define IS(id) (HAS(id) && (HAS_ONE_FORMAT || format == id))

bool is_float(uint format) { return HAS_FLOATS && (!HAS_GROUPS || format <= F16 || format == BF16); }

// A word of the format's table, as `grid` in src/gpu/product.rs makes it. The kernel says where that is kept.
uint grid(uint index);

// 32 numbers as signed bytes. For weights, each is `scale * code - min`, and `scales` has the two halves' scales and
// then their mins. For activations it has the scale, and that times the sum of all codes, of `first` and of `second`.
struct Group {
    uvec4 first, second;
    vec4 scales;
};

uint byte_at(Address from) { return uint(bytes(from)[0]); }
uint short_at(Address from) { return uint(shorts(from)[0]); }
float half_at(Address from) { return float(halves(from)[0]); }
vec2 two_halves_at(Address from) { return unpackHalf2x16(words(from)[0]); }

// From any address. These read up to four bytes more, so matrices are padded.
#define SHIFTED(low, high) ((low) >> shift | (high) << 1 << 31 - shift)
#define ALIGN(from) \
    const uint shift = 8 * (uint(from) & 3); \
    const Address start = from - shift / 8

uint word_at(Address from) {
    ALIGN(from);
    return SHIFTED(words(start)[0], words(start)[1]);
}

uvec2 pair_at(Address from) {
    ALIGN(from);
    const uvec3 w = uvec3(words(start)[0], words(start)[1], words(start)[2]);
    return SHIFTED(w.xy, w.yz);
}

uvec4 quad_at(Address from) {
    ALIGN(from);
    const uvec4 w = uvec4(words(start)[0], words(start)[1], words(start)[2], words(start)[3]);
    return SHIFTED(w, uvec4(w.yzw, words(start)[4]));
}

float odd(uint n) { return float(2 * n + 1); }
vec4 alike(float scale, float minimum) { return vec4(scale, scale, minimum, minimum); }
vec4 apart(vec2 scales, float zero_code) { return vec4(scales, zero_code * scales); }
uvec4 split_bytes(uint word) { return uvec4(word) >> uvec4(0, 8, 16, 24) & 255; }
// The 16 low bits, one in each byte.
uvec4 spread(uint bits) { return (uvec4(bits) >> uvec4(0, 4, 8, 12) & 15) * 0x00204081 & ONES; }

Group nibbles(uvec4 both, uint fifth_bits, vec4 scales) {
    return Group(both & NIBBLES | spread(fifth_bits) << 4, both >> 4 & NIBBLES | spread(fifth_bits >> 16) << 4, scales);
}

// Nibbles that index 16 levels. The table has a byte's two in a word's first and third byte.
Group levels(uvec4 both, float scale) {
    Group group;
    UNROLL for (uint j = 0; j < 4; j++) {
        const uvec4 picks = split_bytes(both[j]);
        const uint early = grid(picks.x) | grid(picks.y) << 8, late = grid(picks.z) | grid(picks.w) << 8;
        group.first[j] = early & 0xffff | late << 16;
        group.second[j] = early >> 16 | late & 0xffff0000;
    }
    group.scales = alike(scale, 0);
    return group;
}

vec4 six_bit_scales(Address block, uint g) {
    const uvec4 head = word_quads(block)[0];
    const uvec2 late = uvec2(head.w, head.w >> 4) & NIBBLES | head.yz >> 2 & 48 * ONES;
    return (unpackHalf2x16(head.x) * vec2((g < 4 ? head.yz : late) >> 8 * (g % 4) & 63)).xxyy;
}

uvec4 look_up(uvec4 points) { return uvec4(grid(points.x), grid(points.y), grid(points.z), grid(points.w)); }

// Negates the bytes that have a bit in `signs`. None is 0, so nothing carries.
Group with_signs(uvec4 first, uvec4 second, uint signs, vec4 scales) {
    const uvec4 early = spread(signs), late = spread(signs >> 16);
    return Group((first ^ early * 255) + early, (second ^ late * 255) + late, scales);
}

// Of each eight signs seven are stored, and the last makes the count of minus signs even.
uint with_parity(uvec4 sevens) {
    sevens &= 127;
    const uvec4 eights = (sevens | (bitCount(sevens) & 1) << 7) << uvec4(0, 8, 16, 24);
    return eights.x | eights.y | eights.z | eights.w;
}

// A point of eight weights has a digit in each nibble. This gives those of two points a byte each.
uvec4 digits(uvec2 points) {
    uvec4 four = points.xxyy >> uvec4(0, 16, 0, 16) & 0xffff;
    four = (four | four << 8) & 0x00ff00ff;
    return (four | four << 4) & NIBBLES;
}

// The levels are 8, 25 and 43.
uvec4 iq2_levels(uvec4 digit) { return 8 * ONES + 17 * digit + (digit >> 1 & ONES); }

Group iq2(uvec4 indices, uint signs, vec2 scales) {
    const uvec4 points = look_up(indices);
    return with_signs(iq2_levels(digits(points.xy)), iq2_levels(digits(points.zw)), signs, apart(scales / 8, 0));
}

// The levels are -7, 1 and 9, or 2 less where `down` is 1.
Group iq1(uvec4 indices, uvec4 down, vec2 scales) {
    const uvec4 points = look_up(indices), lowest = (121 - 2 * down) * ONES;
    return Group(8 * digits(points.xy) + lowest.xxyy ^ 128 * ONES, 8 * digits(points.zw) + lowest.zzww ^ 128 * ONES,
                 apart(scales / 8, 0));
}

// The bytes of a block, and its groups as a power of two.
uvec2 block_size(uint format) {
    uvec2 size = uvec2(0);
#define SIZE(id, block_bytes, power) \
    if (IS(id)) size = uvec2(block_bytes, power);
    SIZE(Q8_0, 34, 0) SIZE(Q4_0, 18, 0) SIZE(Q4_1, 20, 0) SIZE(Q5_0, 22, 0) SIZE(Q5_1, 24, 0) SIZE(Q2_0, 18, 1);
    SIZE(IQ4_NL, 18, 0) SIZE(MXFP4, 17, 0) SIZE(IQ4_XS, 136, 3) SIZE(IQ3_S, 110, 3) SIZE(IQ3_XXS, 98, 3);
    SIZE(Q2_K, 84, 3) SIZE(Q3_K, 110, 3) SIZE(Q4_K, 144, 3) SIZE(Q5_K, 176, 3) SIZE(Q6_K, 210, 3);
    SIZE(IQ2_XXS, 66, 3) SIZE(IQ2_XS, 74, 3) SIZE(IQ2_S, 82, 3) SIZE(IQ1_S, 50, 3) SIZE(IQ1_M, 56, 3);
    return size;
}

uint row_bytes(uint format, uint cols) {
    const uvec2 size = block_size(format);
    return is_float(format) ? cols * (IS(F32) ? 4 : 2) : (cols / 32 >> size.y) * size.x;
}

Group unpack(uint format, Address row, uint number) {
    const uvec2 size = block_size(format);
    const Address block = row + (number >> size.y) * size.x;
    const uint g = number & (1u << size.y) - 1;
    Group group = Group(uvec4(0), uvec4(0), vec4(0));
    if (IS(Q8_0)) group = Group(quad_at(block + 2), quad_at(block + 18), alike(half_at(block), 0));
    if (IS(Q4_0)) group = nibbles(quad_at(block + 2), 0, apart(vec2(half_at(block)), 8));
    if (IS(Q5_0)) group = nibbles(quad_at(block + 6), word_at(block + 2), apart(vec2(half_at(block)), 16));
    if (IS(Q4_1)) group = nibbles(quad_at(block + 4), 0, (two_halves_at(block) * vec2(1, -1)).xxyy);
    if (IS(Q5_1)) group = nibbles(quad_at(block + 8), words(block)[1], (two_halves_at(block) * vec2(1, -1)).xxyy);
    if (IS(IQ4_NL)) group = levels(quad_at(block + 2), half_at(block));
    if (IS(Q2_0)) {
        const uvec2 both = pair_at(block + 2 + 8 * g);
        const uvec4 first = split_bytes(both.x) * 0x1001, second = split_bytes(both.y) * 0x1001;
        group = Group((first | first << 6) & 3 * ONES, (second | second << 6) & 3 * ONES, vec4(half_at(block)));
    }
    if (IS(MXFP4)) {
        const uint exponent = byte_at(block);
        group = levels(quad_at(block + 1), uintBitsToFloat(exponent < 2 ? 0x200000u << exponent : exponent - 1 << 23));
    }
    if (IS(IQ4_XS)) {
        const uvec2 head = word_pairs(block)[0];
        const uint scale = head.y >> 4 * g & 15 | (head.x >> 16 + 2 * g & 3) << 4;
        const uvec4 both = uvec4(word_pairs(block)[1 + 2 * g], word_pairs(block)[2 + 2 * g]);
        group = levels(both, unpackHalf2x16(head.x).x * (float(scale) - 32));
    }
    if (IS(Q4_K) || IS(Q5_K)) {
        const Address low = block + (IS(Q5_K) ? 48 : 16) + g / 2 * 32;
        group.first = word_quads(low)[0] >> g % 2 * 4 & NIBBLES;
        group.second = word_quads(low)[1] >> g % 2 * 4 & NIBBLES;
        group.scales = six_bit_scales(block, g);
        if (IS(Q5_K)) {
            group.first |= (word_quads(block)[1] >> g & ONES) << 4;
            group.second |= (word_quads(block)[2] >> g & ONES) << 4;
        }
    }
    if (IS(Q6_K)) {
        const Address low = block + g / 4 * 64 + g % 2 * 32, high = block + 128 + g / 4 * 32;
        group.first = quad_at(low) >> (g & 2) * 2 & NIBBLES | (quad_at(high) >> g % 4 * 2 & 3 * ONES) << 4;
        group.second = quad_at(low + 16) >> (g & 2) * 2 & NIBBLES | (quad_at(high + 16) >> g % 4 * 2 & 3 * ONES) << 4;
        group.scales = apart(half_at(block + 208) * signed_bytes(short_at(block + 192 + 2 * g)).xy, 32);
    }
    if (IS(Q3_K)) {
        const Address low = block + 32 + g / 4 * 32;
        const uint both = short_at(block + 96 + g % 4 * 2) >> g / 4 * 4 & 0x0f0f |
                          (short_at(block + 104 + g % 2 * 2) >> g / 2 * 2 & 0x0303) << 4;
        group.first = quad_at(low) >> g % 4 * 2 & 3 * ONES | (quad_at(block) >> g & ONES) << 2;
        group.second = quad_at(low + 16) >> g % 4 * 2 & 3 * ONES | (quad_at(block + 16) >> g & ONES) << 2;
        group.scales = apart(half_at(block + 108) * (vec2(split_bytes(both).xy) - 32), 4);
    }
    if (IS(Q2_K)) {
        const Address codes = block + 16 + g / 4 * 32;
        group.first = quad_at(codes) >> g % 4 * 2 & 3 * ONES;
        group.second = quad_at(codes + 16) >> g % 4 * 2 & 3 * ONES;
        group.scales = two_halves_at(block + 80).xxyy * vec4(uvec4(short_at(block + 2 * g)) >> uvec4(0, 8, 4, 12) & 15);
    }
    if (IS(IQ3_S)) {
        const uvec2 low = pair_at(block + 2 + 8 * g);
        const uint ninths = byte_at(block + 66 + g);
        const float scale = half_at(block) * odd(byte_at(block + 106 + g / 2) >> g % 2 * 4 & 15);
        group = with_signs(look_up(split_bytes(low.x) | uvec4(ninths) << uvec4(8, 7, 6, 5) & 256),
                           look_up(split_bytes(low.y) | uvec4(ninths) << uvec4(4, 3, 2, 1) & 256),
                           word_at(block + 74 + 4 * g), alike(scale, 0));
    }
    if (IS(IQ3_XXS)) {
        const uvec2 indices = pair_at(block + 2 + 8 * g);
        const uint tail = word_at(block + 66 + 4 * g);
        group =
            with_signs(look_up(split_bytes(indices.x)), look_up(split_bytes(indices.y)),
                       with_parity(uvec4(tail) >> uvec4(0, 7, 14, 21)), alike(half_at(block) / 4 * odd(tail >> 28), 0));
    }
    if (IS(IQ2_XXS)) {
        const uvec2 both = pair_at(block + 2 + 8 * g);
        const float scale = half_at(block) * odd(both.y >> 28);
        group = iq2(split_bytes(both.x), with_parity(uvec4(both.y) >> uvec4(0, 7, 14, 21)), vec2(scale));
    }
    if (IS(IQ2_XS)) {
        const uvec4 entries = pair_at(block + 2 + 8 * g).xxyy >> uvec4(0, 16, 0, 16);
        const uint both = byte_at(block + 66 + g);
        group = iq2(entries & 511, with_parity(entries >> 9), half_at(block) * vec2(odd(both & 15), odd(both >> 4)));
    }
    if (IS(IQ2_S)) {
        const uvec4 high = uvec4(byte_at(block + 66 + g)) >> uvec4(0, 2, 4, 6) & 3;
        const uint both = byte_at(block + 74 + g);
        group = iq2(split_bytes(word_at(block + 2 + 4 * g)) | high << 8, word_at(block + 34 + 4 * g),
                    half_at(block) * vec2(odd(both & 15), odd(both >> 4)));
    }
    if (IS(IQ1_S)) {
        const uint tail = short_at(block + 34 + 2 * g);
        group = iq1(split_bytes(word_at(block + 2 + 4 * g)) | (uvec4(tail) >> uvec4(0, 3, 6, 9) & 7) << 8,
                    uvec4(tail >> 15), vec2(half_at(block) * odd(tail >> 12 & 7)));
    }
    if (IS(IQ1_M)) {
        const uvec4 high = uvec4(short_at(block + 32 + 2 * g)) >> uvec4(0, 4, 8, 12);
        const uvec2 tail = word_pairs(block)[6];
        const uint scale = tail.x >> 12 & 15 | tail.x >> 24 & 0xf0 | tail.y >> 4 & 0xf00 | tail.y >> 16 & 0xf000;
        const uint both = (g < 4 ? tail.x : tail.y) >> (g & 2) * 8 + g % 2 * 6;
        group = iq1(split_bytes(words(block)[g]) | (high & 7) << 8, high >> 3 & 1,
                    unpackHalf2x16(scale).x * vec2(odd(both & 7), odd(both >> 3 & 7)));
    }
    return group;
}

// `element_bytes` is 4 for f32. Of the two others, `is_half` tells f16 from bf16.
vec4 load_four(Address row, uint col, uint cols, uint element_bytes, bool is_half) {
    uvec4 bits = uvec4(0);
    if (cols % 4 != 0 || col >= cols) {
        for (uint i = 0; col + i < min(col + 4, cols); i++) {
            bits[i] = element_bytes == 4 ? words(row)[col + i] : uint(shorts(row)[col + i]);
        }
    } else if (element_bytes == 4) {
        bits = word_quads(row)[col / 4];
    } else {
        bits = word_pairs(row)[col / 4].xxyy >> uvec4(0, 16, 0, 16) & 0xffff;
    }
    if (is_half) return vec4(unpackHalf2x16(bits.x | bits.y << 16), unpackHalf2x16(bits.z | bits.w << 16));
    return uintBitsToFloat(element_bytes == 4 ? bits : bits << 16);
}

// Four of a row's values from `col` on, a multiple of 4. Past the end they are 0.
vec4 four_floats(Address row, uint col, uint cols) { return load_four(row, col, cols, 4, false); }
vec4 four_weights(uint format, Address row, uint col, uint cols) {
    return load_four(row, col, cols, IS(F32) ? 4 : 2, IS(F16));
}
