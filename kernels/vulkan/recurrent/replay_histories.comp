// The first tokens of a tentative pass, again. Blocks: [layer][THREADS channels].
#include "common.glsl"
#include "history.glsl"

ARRAY(Histories, History, 8);

ARGUMENTS {
    Address layers, state;
    uint tokens;
};

void main() {
    const History layer = Histories(args.layers).at[BLOCK.y];
    if (thread_number() >= layer.width) return;
    const Channel channel = channel_of(layer, args.state, 0, thread_number());
    save(channel, channel.past, args.tokens);
}
