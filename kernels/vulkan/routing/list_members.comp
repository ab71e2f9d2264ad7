// A block for each expert. The order of its members varies, but no sum depends on it.
#include "common.glsl"

ARGUMENTS {
    Address members, routed;
    uint count, max_members;
};

shared uint found;

void main() {
    const uint expert = BLOCK.x, start = expert * (1 + args.max_members);
    if (THREAD == 0) found = 0;
    barrier();
    for (uint at = THREAD; at < args.count; at += THREADS) {
        if (routed_experts(args.routed)[at].expert == expert) words(args.members)[start + 1 + atomicAdd(found, 1)] = at;
    }
    barrier();
    if (THREAD == 0) words(args.members)[start] = found;
}
