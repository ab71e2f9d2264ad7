// The keys by which sparse attention chooses blocks. A page keeps them as [dim / 4][block][4].

Address index_key(Row row, uint block, uint offset) {
    return addresses(row.pages)[block / PAGE_BLOCKS] + offset + 16 * (block % PAGE_BLOCKS);
}

uint complete_blocks(Row row) { return (row.position + 1) / INDEX_BLOCK; }
