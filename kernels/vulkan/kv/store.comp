// Blocks: [key or value][head][row].
#include "common.glsl"
#include "pages.glsl"

void main() {
    const Row row = rows_at(args.rows)[args.first_row + BLOCK.x];
    const Place place = place_of(row, BLOCK.y, row.position);
    const uint start = 4 * (BLOCK.x * args.kv_heads + BLOCK.y) * args.dim;
    if (BLOCK.z == 0) {
        encode(args.keys + start, args.dim, place.key, 1, place.scales);
    } else {
        encode(args.values + start, args.dim, place.value, PAGE_TOKENS, place.scales + 4 * PAGE_TOKENS);
    }
}
