// The weights of four residual streams, as in src/cpu/hyper_connection.rs. A block for each row, of which one thread
// works.
#include "common.glsl"

ARGUMENTS {
    Address logits, scales, bases;
    uint width, rounds;
    float epsilon;
};

vec4 logits_of(uint quad) {
    const vec4 logits = float_quads(args.logits)[BLOCK.x * args.width / 4 + quad];
    return logits * floats(args.scales)[min(quad, 2)] + float_quads(args.bases)[quad];
}

void main() {
    if (THREAD != 0) return;
    const Address weights = args.logits + 4 * BLOCK.x * args.width;
    const float epsilon = args.epsilon;
    float_quads(weights)[0] = 1 / (1 + exp(-logits_of(0))) + epsilon;
    if (args.width == 4) return;
    float_quads(weights)[1] = 2 / (1 + exp(-logits_of(1)));

    vec4 rows[4];
    UNROLL for (uint r = 0; r < 4; r++) {
        const vec4 logits = logits_of(2 + r);
        rows[r] = exp(logits - max(max(logits.x, logits.y), max(logits.z, logits.w)));
    }
    for (uint done = 0; done < args.rounds; done++) {
        UNROLL for (uint r = 0; r < 4; r++) {
            const float total = dot(rows[r], vec4(1));
            rows[r] = done == 0 ? rows[r] / total + epsilon : rows[r] / (total + epsilon);
        }
        const vec4 totals = rows[0] + rows[1] + rows[2] + rows[3] + epsilon;
        UNROLL for (uint r = 0; r < 4; r++) rows[r] /= totals;
    }
    UNROLL for (uint r = 0; r < 4; r++) float_quads(weights)[2 + r] = rows[r];
}
