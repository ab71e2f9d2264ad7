// A block for each row.
#include "common.glsl"
#include "latents.glsl"

ARGUMENTS {
    Address x, rows;
    Latents cache;
    uint dim;
};

void main() {
    const Row row = rows_at(args.rows)[BLOCK.x];
    if ((row.position + 1) % args.cache.ratio != 0) return;
    const Address latent = latent_at(args.cache, row, row.position);
    encode(args.x + 4 * BLOCK.x * args.dim, args.dim, latent, 1, latent + args.dim);
}
