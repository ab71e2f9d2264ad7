// Attention of all query heads to the same latents. Each token has a context of its own: its window, then what it sees
// or selects of the pages. Blocks: [split][row and heads].
#include "common.glsl"
#include "latents.glsl"
// It reads what the above describes.
#include "flash.glsl"

// `LatentAttention` in ../../cuda/latent.cu.
ARGUMENTS {
    Address rows, queries, sinks, selection, result;
    Latents recent, paged;
    uint heads, dim, value_dim, budget;
    float scale;
};

Row row;
uint row_number, first_head, recent, context;

Query query_of(uint index) {
    const uint head = min(first_head + index, args.heads - 1);
    return Query(row_number * args.heads + head, head, 0, context, first_head + index < args.heads);
}

// Past the end of the context, its last latent stands in.
Token token_of(uint number, out Address latent) {
    number = min(number, context - 1);
    if (number < recent) {
        latent = latent_at(args.recent, row, row.position + 1 - recent + number);
    } else {
        uint token = (number - recent) * args.paged.ratio;
        if (args.selection != 0) {
            const uint block = words(args.selection)[row_number * (args.budget + 1) + token / INDEX_BLOCK];
            token = block * INDEX_BLOCK + token % INDEX_BLOCK;
        }
        latent = latent_at(args.paged, row, token);
    }
    return Token(latent, vec2(IS_SCALED ? floats(latent)[DIM / 4] : 1));
}

vec4 four_values(uint quad, uint element) {
    vec4 four;
    UNROLL for (uint i = 0; i < 4; i++) four[i] = stored_one(value_places[4 * quad + i], element);
    return four;
}

void main() {
    // The latest tokens have the most to do, so they go first.
    const uint tiles = (args.heads + QUERIES - 1) / QUERIES;
    row_number = (BLOCKS.x - 1 - BLOCK.x) / tiles;
    first_head = BLOCK.x % tiles * QUERIES;
    row = rows_at(args.rows)[row_number];
    const uint seen = row.position + 1;
    const uint selected = args.selection != 0 ? min(seen, args.budget * INDEX_BLOCK + seen % INDEX_BLOCK) : seen;
    recent = min(seen, args.recent.window);
    context = recent + (args.paged.ratio != 0 ? selected / args.paged.ratio : 0);
    attend(args.queries, args.sinks, args.scale, 0, context, args.result);
}
