// The first tokens of a tentative pass, again. Blocks: [layer][8 columns].
#include "common.glsl"
#include "recurrence.glsl"

ARRAY(Recurrences, Recurrence, 8);

ARGUMENTS {
    Address layers, state;
    uint tokens;
};

void main() {
    const Recurrence r = Recurrences(args.layers).at[BLOCK.y];
    if (8 * BLOCK.x >= r.value_heads * r.value_dim) return;
    load_column(r, args.state);
    for (uint row = 0; row < args.tokens; row++) advance(r, row);
    save_column(r, args.state);
}
