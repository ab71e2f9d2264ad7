// With either form of GELU after it. The formulas are those of src/cpu/math.rs.
#include "common.glsl"

const uint TANH = 1, ERF = 2;

ARGUMENTS {
    Address x, bias;
    uint width, gelu;
};

void main() {
    EACH_COLUMN(args.width);
    float v = floats(args.x)[at] + floats(args.bias)[col];
    if (args.gelu == TANH) v *= sigmoid(gelu_logit(v));
    if (args.gelu == ERF) {
        const float t = 1 / (1 + 0.2316419 * abs(v));
        const float series = 0.2548296 + t * (-0.28449672 + t * (1.4214138 + t * (-1.4531521 + t * 1.0614054)));
        const float tail = 0.5 * t * series * exp(-0.5 * v * v);
        v *= v < 0 ? tail : 1 - tail;
    }
    floats(args.x)[at] = v;
}
