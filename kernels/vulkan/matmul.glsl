// A matrix times many tokens. A block of 256 threads takes up to 64 tokens and 128 rows at a time.
// Blocks: [expert or group][tokens][rows].
#include "product.glsl"

const uint TILE_ROWS = 128, TILE_TOKENS = 64;

ARGUMENTS { Product p; };

// A group is unpacked once for all of the tile's tokens, so the table can stay where it is.
uint grid(uint index) { return words(args.p.grid)[index]; }

struct Tile {
    Address weights;
    // Its matrix, its first row, and which of the matrix's outputs it has.
    uint matrix, top, first, count;
};

uint output_of(Tile tile, uint token) {
    const uint member = tile.first + min(token, tile.count - 1);
    if (args.p.table == 0) return member * args.p.groups + tile.matrix;
    return words(args.p.members)[tile.matrix * (1 + args.p.max_members) + 1 + member];
}

// Past the end, the last row or token stands in.
Address row_of(Tile tile, uint row) {
    return tile.weights + min(tile.top + row, args.p.rows - 1) * row_bytes(args.p.format, args.p.source.cols);
}

Address groups_of(Tile tile, uint token) {
    return args.p.prepared + 48ul * (input_start(args.p, output_of(tile, token)) / 32);
}

void store(Tile tile, uint token, uint row, float sum) {
    row += tile.top;
    if (token < tile.count && row < args.p.rows) {
        floats(args.p.y)[output_of(tile, token) * args.p.rows + row] = sum + bias(args.p, tile.matrix, row);
    }
}

void multiply_tile(Tile tile);

void main() {
    const uint matrix = args.p.first_expert + BLOCK.z;
    const Address weights = weights_of(args.p, matrix);
    if (weights == 0) return;
    const uint total = word_or(args.p.members, matrix * (1 + args.p.max_members), args.p.outputs / args.p.groups);
    for (uint first = BLOCK.y * TILE_TOKENS; first < total; first += BLOCKS.y * TILE_TOKENS) {
        multiply_tile(Tile(weights, matrix, BLOCK.x * TILE_ROWS, first, min(TILE_TOKENS, total - first)));
    }
}
