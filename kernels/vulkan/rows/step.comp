// A step that no other launch could take.
#include "common.glsl"
#include "step.glsl"

ARGUMENTS {
    Step wanted;
    Address y;
    uint width;
};

void main() {
    EACH_COLUMN(args.width);
    take_step(args.wanted, args.y, args.width, row, col);
}
