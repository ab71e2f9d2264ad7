// What all kernels share. The structures mirror those in src/gpu, and the constants those in
// src/gpu/vulkan/pipelines.rs.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_scalar_block_layout : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require

#define Address uint64_t
#define UNROLL [[unroll]]

// A block has 64, 128 or 256 threads, in whole subgroups of 4 to 64 lanes.
layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint THREADS = 64;
layout(constant_id = 2) const uint LANES = 32;
const uint SUBGROUPS = THREADS / LANES;
// What the host has given this launch's kernel to be compiled with.
#define CONSTANT(number) layout(constant_id = 6 + number) const uint

#define LANE gl_SubgroupInvocationID
#define THREAD (gl_SubgroupID * LANES + LANE)

// A large launch goes in several dispatches.
layout(push_constant, scalar) uniform Dispatch {
    Address arguments;
    uvec3 blocks;
    uint first_block;
}
dispatch;

#define BLOCKS dispatch.blocks
#define BLOCK block_index()

uvec3 block_index() {
    const uint number = dispatch.first_block + gl_WorkGroupID.x;
    return uvec3(number % BLOCKS.x, number / BLOCKS.x % BLOCKS.y, number / BLOCKS.x / BLOCKS.y);
}

uint thread_number() { return BLOCK.x * THREADS + THREAD; }

#define MEMORY(alignment) layout(buffer_reference, scalar, buffer_reference_align = alignment)
#define ARGUMENTS MEMORY(8) restrict readonly buffer Arguments
#define args Arguments(dispatch.arguments)

// Memory as an array, such as `floats(address)[index]`. No allocation reaches 4 GiB, so an index takes 32 bits.
#define ARRAY(name, type, alignment) \
    MEMORY(alignment) buffer name { type at[]; }
ARRAY(Floats, float, 4);
ARRAY(FloatQuads, vec4, 16);
ARRAY(Halves, float16_t, 2);
ARRAY(Bytes, uint8_t, 1);
ARRAY(Shorts, uint16_t, 2);
ARRAY(Words, uint, 4);
ARRAY(WordPairs, uvec2, 8);
ARRAY(WordQuads, uvec4, 16);
ARRAY(Addresses, Address, 8);
#define floats(address) Floats(address).at
#define float_quads(address) FloatQuads(address).at
#define halves(address) Halves(address).at
#define bytes(address) Bytes(address).at
#define shorts(address) Shorts(address).at
#define words(address) Words(address).at
#define word_pairs(address) WordPairs(address).at
#define word_quads(address) WordQuads(address).at
#define addresses(address) Addresses(address).at

// Lavapipe carries out a load that is the same for all lanes even where no lane is active: in a short branch, and in
// the rest of a loop that has ended. So loops that follow what they load test at their end, and an array that may be
// null is read without a branch.
uint word_or(Address array, uint index, uint otherwise) {
    return mix(otherwise, words(mix(dispatch.arguments, array + 4ul * index, array != 0))[0], array != 0);
}

// For values that other threads of the block read after a barrier.
MEMORY(4) coherent buffer CoherentFloats { float at[]; };
#define coherent_floats(address) CoherentFloats(address).at

const uint PAGE_TOKENS = 32, INDEX_BLOCK = 4, PAGE_BLOCKS = PAGE_TOKENS / INDEX_BLOCK;
const uint ONES = 0x01010101, NIBBLES = 0x0f0f0f0f;
const float LOWEST = -3e38, LARGEST_HALF = 65504;

// One token of the batch. Its sequence's tokens are the rows from `first` to `end`.
struct Row {
    Address pages, state;
    // Null, or where the state after this token is saved.
    Address saved_state;
    uint position, first, end;
    // The pass leaves `state` as it is.
    uint is_tentative;
};
ARRAY(Rows, Row, 8);
#define rows_at(address) Rows(address).at

struct RoutedExpert {
    uint expert;
    float weight;
};
ARRAY(RoutedExperts, RoutedExpert, 4);
#define routed_experts(address) RoutedExperts(address).at

float sigmoid(float x) { return 1 / (1 + exp(-x)); }
float silu(float x) { return sigmoid(x) * x; }
// What GELU, in its tanh form, takes the sigmoid of.
float gelu_logit(float x) { return 1.5957692 * (x + 0.044715 * x * x * x); }
float largest_size(vec4 x) { return max(max(abs(x.x), abs(x.y)), max(abs(x.z), abs(x.w))); }
float invert_scale(float scale) { return scale > 1e-37 ? 1 / scale : 0; }
// A NaN stays one.
float limit_size(float x, float limit) { return abs(x) > limit ? sign(x) * limit : x; }
vec4 signed_bytes(uint word) { return vec4(ivec4(uvec4(word) << uvec4(24, 16, 8, 0)) >> 24); }

float softplus(float x) {
    // `log` is inexact near 1.
    const float e = exp(min(x, 20));
    return x > 20 ? x : e < 0.05 ? e * (1 - e * (1.0 / 2 - e * (1.0 / 3 - e / 4))) : log(1 + e);
}

// Bits that sort as the numbers do.
uint sortable(float x) {
    const uint bits = floatBitsToUint(x);
    return bits >> 31 == 1 ? ~bits : bits | 1u << 31;
}

// The formulas are those of src/ops.rs.
const uint SIGMOID = 0, SILU = 1, GELU = 2, RELU = 3, CLAMPED_SILU = 4, OFFSET_SILU = 5;
struct Activation {
    uint kind;
    float limit;
};

float activate(Activation activation, float x, float gate) {
    const uint kind = activation.kind;
    if (kind >= CLAMPED_SILU) {
        x = limit_size(x, activation.limit);
        gate = min(gate, activation.limit);
    }
    const float logit = kind == GELU ? gelu_logit(gate) : kind == OFFSET_SILU ? 1.702 * gate : gate;
    const float factor = kind == RELU ? max(gate, 0) : sigmoid(logit) * (kind == SIGMOID ? 1 : gate);
    return (kind == OFFSET_SILU ? x + 1 : x) * factor;
}

shared float subgroup_results[SUBGROUPS];

// Once the whole block has called it, each thread can read every subgroup's.
void publish(float result) {
    barrier();
    if (LANE == 0) subgroup_results[gl_SubgroupID] = result;
    barrier();
}

// Over each run of `threads` threads, a power of two. The whole block must call it.
float threads_sum(float value, uint threads) {
    if (threads < LANES) {
        for (uint gap = 1; gap < threads; gap *= 2) value += subgroupShuffleXor(value, gap);
        return value;
    }
    value = subgroupAdd(value);
    if (threads > LANES) {
        publish(value);
        const uint count = threads / LANES;
        value = 0;
        for (uint i = 0; i < count; i++) value += subgroup_results[(gl_SubgroupID & -count) + i];
    }
    return value;
}

float block_sum(float value) { return threads_sum(value, THREADS); }

float block_max(float value) {
    publish(subgroupMax(value));
    for (uint i = 0; i < SUBGROUPS; i++) value = max(value, subgroup_results[i]);
    return value;
}

// For kernels whose blocks are [row][THREADS columns].
#define EACH_COLUMN(width) \
    const uint row = BLOCK.y, col = thread_number(), at = row * (width) + col; \
    if (col >= (width)) return
