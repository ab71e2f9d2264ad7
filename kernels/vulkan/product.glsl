// What the matrix kernels are given, and the int8 form in which activations meet quantized weights.
// ../cuda/product.cuh describes the fields.
#extension GL_EXT_integer_dot_product : require

#include "formats.glsl"
#include "step.glsl"

struct Input {
    Address x, norm_weights, gates, normed;
    uint cols, norm_size, norm_period;
    float epsilon;
    Activation activation;
};

struct Product {
    Address weights, table, biases, routed, members, grid, prepared, y;
    Input source;
    Step then;
    uint format, rows, outputs, outputs_per_input, first_expert, end_expert, max_members, grid_points;
    uint tile, block_rows, row_threads, end_block, groups, group_bytes;
};

ARRAY(Groups, Group, 16);
#define groups_at(address) Groups(address).at

// An output's expert or group.
uint matrix_of(Product p, uint number) { return word_or(p.routed, 2 * number, number % p.groups); }

// Null if the launch is not for it.
Address weights_of(Product p, uint matrix) {
    const Address cached = packUint2x32(uvec2(word_or(p.table, 2 * matrix, 0), word_or(p.table, 2 * matrix + 1, 0)));
    if (p.table == 0) return p.weights + matrix * p.group_bytes;
    return p.first_expert <= matrix && matrix < p.end_expert ? cached : 0ul;
}

float bias(Product p, uint matrix, uint row) { return p.biases != 0 ? floats(p.biases)[matrix * p.rows + row] : 0; }
// In values.
uint input_start(Product p, uint number) { return number / p.outputs_per_input * p.source.cols; }

vec4 gated(Input source, vec4 values, uint quad) {
    if (source.gates != 0) {
        const vec4 gates = float_quads(source.gates)[quad];
        UNROLL for (uint i = 0; i < 4; i++) values[i] = activate(source.activation, values[i], gates[i]);
    }
    return values;
}

int dot_bytes(uint a, uint b) { return dotPacked4x8EXT(int(a), int(b)); }
int dot_bytes(uvec4 a, uvec4 b) {
    return dot_bytes(a.x, b.x) + dot_bytes(a.y, b.y) + dot_bytes(a.z, b.z) + dot_bytes(a.w, b.w);
}

uint to_bytes(vec4 values) {
    const uvec4 codes = (uvec4(ivec4(roundEven(values))) & 255) << uvec4(0, 8, 16, 24);
    return codes.x | codes.y | codes.z | codes.w;
}

// Four lanes in a row have eight values each, and the first of them gets the group.
Group to_int8(vec4 early, vec4 late) {
    float largest = max(largest_size(early), largest_size(late));
    // `max` drops a NaN, which must show in the result.
    if (any(isnan(early + late))) largest = uintBitsToFloat(0x7f800000);
    largest = max(largest, subgroupShuffleXor(largest, 1));
    const float scale = max(largest, subgroupShuffleXor(largest, 2)) / 127, inverse = invert_scale(scale);
    const uvec2 own = uvec2(to_bytes(early * inverse), to_bytes(late * inverse));
    const uvec4 first = uvec4(own, subgroupShuffleXor(own, 1)), second = subgroupShuffleXor(first, 2);
    const vec2 sums = vec2(dot_bytes(first, uvec4(ONES)), dot_bytes(second, uvec4(ONES)));
    return Group(first, second, scale * vec4(1, sums.x + sums.y, sums));
}

float multiply(Group weights, Group x) {
    const int first = dot_bytes(weights.first, x.first), second = dot_bytes(weights.second, x.second);
    if (HAS_HALVES) {
        const float sum = x.scales.x * dot(weights.scales.xy, vec2(first, second));
        return HAS_MINS ? sum - dot(weights.scales.zw, x.scales.zw) : sum;
    }
    const float sum = x.scales.x * weights.scales.x * (first + second);
    return HAS_MINS ? sum - weights.scales.z * x.scales.y : sum;
}
