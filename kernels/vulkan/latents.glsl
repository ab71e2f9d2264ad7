#include "kv_types.glsl"

// As `LatentCache` in src/cache.rs. All zeros for a cache that the layer does not have.
struct Latents {
    uint offset, entry_bytes, ratio, slots, window, unused;
};

// For int8, the latent's scale follows it.
Address latent_at(Latents cache, Row row, uint position) {
    const Address block =
        cache.window != 0 ? row.state : addresses(row.pages)[(position | cache.ratio - 1) / PAGE_TOKENS];
    return block + cache.offset + position / cache.ratio % cache.slots * cache.entry_bytes;
}
