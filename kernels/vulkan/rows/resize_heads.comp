// Cuts each head, or pads it with zeros.
#include "common.glsl"

ARGUMENTS {
    Address y, x;
    uint width, from, to;
};

void main() {
    EACH_COLUMN(args.width);
    floats(args.y)[at] = col % args.to < args.from ? floats(args.x)[at / args.to * args.from + col % args.to] : 0;
}
