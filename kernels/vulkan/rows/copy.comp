// Either side may be pinned host memory. Without `from`, this clears.
#include "common.glsl"

ARGUMENTS {
    Address to, from;
    uint count;
};

void main() {
    const uint at = thread_number();
    if (at < args.count) word_quads(args.to)[at] = args.from != 0 ? word_quads(args.from)[at] : uvec4(0);
}
