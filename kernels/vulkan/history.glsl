// For operations whose state is their latest inputs.
#include "step.glsl"

struct History {
    Address x;
    uint width, history, state_offset, unused;
};

Address place_in(History h, Address state, uint col) { return state + 4 * (h.state_offset + col); }

Channel channel_of(History h, Address state, uint first_row, uint col) {
    return Channel(place_in(h, state, col), h.x + 4 * (first_row * h.width + col), h.width, h.history);
}
