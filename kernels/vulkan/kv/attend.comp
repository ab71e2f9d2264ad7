// Blocks: [sequence and KV head][split][queries]. In a sparse layer, a block's queries are one token's, and its context
// is that token's selection.
#include "common.glsl"
#include "pages.glsl"
// It reads what the above describes.
#include "flash.glsl"

Row run;
// A token's queries are padded to `token_queries`. The block's start at `first_query` of the sequence's `queries`.
uint kv_head, first_row, token_queries, queries, first_query, context;

// The tokens in the context of a row.
uint seen(uint number) {
    const Row row = rows_at(args.rows)[number];
    if (args.selection != 0) return min(row.position + 1, args.budget * INDEX_BLOCK + (row.position + 1) % INDEX_BLOCK);
    return row.position + (args.bidirectional == 1 ? row.end - number : 1);
}

Query query_of(uint index) {
    const uint query = min(first_query + index, queries - 1), row = first_row + query / token_queries;
    const uint head = kv_head * args.group + min(query % token_queries, args.group - 1), end = seen(row);
    const bool is_wanted = first_query + index < queries && query % token_queries < args.group;
    const uint forgotten = args.window != 0 ? end - min(end, args.window) : 0;
    return Query((row - args.first_row) * args.kv_heads * args.group + head, head, forgotten, end, is_wanted);
}

// Past the end of the context, its last block stands in.
Token token_of(uint number, out Address value_place) {
    uint block = min(number, context - 1) / INDEX_BLOCK;
    if (args.selection != 0) {
        block = words(args.selection)[(first_row + first_query / token_queries) * (args.budget + 1) + block];
    }
    const Place place = place_of(run, kv_head, block * INDEX_BLOCK + number % INDEX_BLOCK);
    value_place = place.value;
    return Token(place.key, IS_SCALED ? vec2(floats(place.scales)[0], floats(place.scales)[PAGE_TOKENS]) : vec2(1));
}

vec4 four_values(uint quad, uint element) { return stored_four(value_places[4 * quad], element * PAGE_TOKENS / 4); }

void main() {
    run = rows_at(args.rows)[words(args.runs)[BLOCK.z / args.kv_heads]];
    kv_head = BLOCK.z % args.kv_heads;
    first_row = max(run.first, args.first_row);
    token_queries = args.selection != 0 ? (args.group + QUERIES - 1) / QUERIES * QUERIES : args.group;
    queries = (min(run.end, args.end_row) - first_row) * token_queries;
    // The latest tokens have the most to do, so they go first.
    first_query = (BLOCKS.x - 1 - BLOCK.x) * QUERIES;
    if (first_query >= queries) return;
    context = query_of(QUERIES - 1).end;
    attend(args.queries, args.sinks, args.scale, query_of(0).first / PAGE_TOKENS * PAGE_TOKENS, context, args.result);
}
