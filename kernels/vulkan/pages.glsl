// A head of a page is keys as [token][dim], then values as [dim][token], then for int8 the keys' scales and the
// values'.
#include "kv_types.glsl"

// `Attention` in ../cuda/attention.cuh.
ARGUMENTS {
    Address rows, runs, queries, keys, values, sinks, selection, result;
    uint layer_offset, head_bytes, kv_heads, group, dim, budget;
    float scale;
    uint bidirectional, window, ring_pages, first_row, end_row;
};

struct Place {
    // The value's first element.
    Address key, value;
    // The key's, and PAGE_TOKENS further on the value's.
    Address scales;
};

Place place_of(Row row, uint kv_head, uint position) {
    const uint page = position / PAGE_TOKENS, token = position % PAGE_TOKENS;
    const uint half_bytes = PAGE_TOKENS * args.dim * STORED_BYTES;
    Address head = args.layer_offset + kv_head * args.head_bytes;
    if (args.window != 0) {
        head += row.state + page % args.ring_pages * args.kv_heads * args.head_bytes;
    } else {
        head += addresses(row.pages)[page];
    }
    return Place(head + token * args.dim * STORED_BYTES, head + half_bytes + token * STORED_BYTES,
                 head + 2 * half_bytes + 4 * token);
}
