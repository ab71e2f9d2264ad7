// Blocks: [sequence][THREADS channels].
#include "common.glsl"
#include "history.glsl"

ARGUMENTS {
    History inputs;
    Address rows, runs;
};

void main() {
    const Row run = rows_at(args.rows)[words(args.runs)[BLOCK.y]];
    if (thread_number() >= args.inputs.width || run.is_tentative == 1) return;
    const Channel channel = channel_of(args.inputs, run.state, run.first, thread_number());
    save(channel, channel.past, run.end - run.first);
}
