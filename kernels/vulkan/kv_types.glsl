// How keys, values and latents are stored.

CONSTANT(0) KV_TYPE = 0;
const bool IS_F32 = KV_TYPE == 0, IS_F16 = KV_TYPE == 1, IS_SCALED = KV_TYPE == 2;
const uint STORED_BYTES = IS_F32 ? 4 : IS_F16 ? 2 : 1;

vec4 from_halves(uvec2 four) { return vec4(unpackHalf2x16(four.x), unpackHalf2x16(four.y)); }

float stored_one(Address from, uint at) {
    if (IS_F32) return floats(from)[at];
    return IS_F16 ? float(halves(from)[at]) : signed_bytes(uint(bytes(from)[at])).x;
}

vec4 stored_four(Address from, uint quad) {
    if (IS_F32) return float_quads(from)[quad];
    return IS_F16 ? from_halves(word_pairs(from)[quad]) : signed_bytes(words(from)[quad]);
}

// Stores `dim` values, `stride` elements apart. The whole block must call it.
void encode(Address x, uint dim, Address to, uint stride, Address scale_place) {
    float inverse = 1;
    if (IS_SCALED) {
        float largest = 0;
        for (uint i = THREAD; i < dim; i += THREADS) largest = max(largest, abs(floats(x)[i]));
        const float scale = block_max(largest) / 127;
        if (THREAD == 0) floats(scale_place)[0] = scale;
        inverse = invert_scale(scale);
    }
    for (uint i = THREAD; i < dim; i += THREADS) {
        const float value = floats(x)[i] * inverse;
        if (IS_F32) floats(to)[i * stride] = value;
        if (IS_F16) halves(to)[i * stride] = float16_t(limit_size(value, LARGEST_HALF));
        if (IS_SCALED) bytes(to)[i * stride] = uint8_t(uint(int(roundEven(value))));
    }
}
