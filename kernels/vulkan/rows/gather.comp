// Row `picks[row]` of `x`, or without picks the same row, repeated to the width of `y`.
#include "common.glsl"

ARGUMENTS {
    Address y, x, picks;
    uint width, x_width;
};

void main() {
    EACH_COLUMN(args.width);
    const uint picked = word_or(args.picks, row, row);
    floats(args.y)[at] = floats(args.x)[picked * args.x_width + col % args.x_width];
}
