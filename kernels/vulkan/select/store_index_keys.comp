// A block for each row.
#include "common.glsl"
#include "index_keys.glsl"

ARGUMENTS {
    Address keys, rows;
    uint offset, quads;
};

void main() {
    const Row row = rows_at(args.rows)[BLOCK.x];
    if ((row.position + 1) % INDEX_BLOCK != 0) return;
    const Address key = index_key(row, row.position / INDEX_BLOCK, args.offset);
    for (uint i = THREAD; i < args.quads; i += THREADS) {
        float_quads(key)[i * PAGE_BLOCKS] = float_quads(args.keys)[BLOCK.x * args.quads + i];
    }
}
