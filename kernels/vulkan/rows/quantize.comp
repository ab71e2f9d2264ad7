// A thread for each eight of all the input's values, which is not normed.
#include "common.glsl"
#include "product.glsl"

ARGUMENTS {
    Address result;
    Input source;
    uint groups;
};

uint grid(uint index) { return 0; }

void main() {
    const uint at = thread_number();
    if (at / 4 >= args.groups) return;
    const Input source = args.source;
    const Group group = to_int8(gated(source, float_quads(source.x)[2 * at], 2 * at),
                                gated(source, float_quads(source.x)[2 * at + 1], 2 * at + 1));
    if (at % 4 == 0) groups_at(args.result + 48ul * (at / 4))[0] = group;
}
