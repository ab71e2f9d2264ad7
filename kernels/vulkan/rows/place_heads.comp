// Each head of `x` goes to the start of a wider one of `y`.
#include "common.glsl"

ARGUMENTS {
    Address y, x;
    uint width, x_dim, y_dim;
};

void main() {
    EACH_COLUMN(args.width);
    floats(args.y)[at / args.x_dim * args.y_dim + col % args.x_dim] = floats(args.x)[at];
}
