// It leaves the state as it is, for `remember`.
#include "common.glsl"
#include "history.glsl"

ARGUMENTS {
    History inputs;
    Address y, bias, rows;
    uint ratio, dim;
};

void main() {
    EACH_COLUMN(args.dim);
    const History h = args.inputs;
    const Row token = rows_at(args.rows)[row];
    const uint own = row - token.first, channels = h.width / 2, ratio = args.ratio;
    const bool ends_block = (token.position + 1) % ratio == 0;
    float sum = 0, total = 0, highest = LOWEST;
    for (uint back = 0; ends_block && back <= min(h.history, token.position); back++) {
        const uint channel = col + (back < ratio ? channels - args.dim : 0), time = h.history + own - back;
        const float gate = input_at(channel_of(h, token.state, token.first, channels + channel), time);
        const float score = gate + floats(args.bias)[(token.position - back) % ratio * channels + channel];
        const float best = max(highest, score), fade = exp(highest - best), weight = exp(score - best);
        sum = sum * fade + weight * input_at(channel_of(h, token.state, token.first, channel), time);
        total = total * fade + weight;
        highest = best;
    }
    floats(args.y)[at] = ends_block ? sum / total : 0;
    for (uint channel = col; token.saved_state != 0 && channel < h.width; channel += args.dim) {
        save(channel_of(h, token.state, token.first, channel), place_in(h, token.saved_state, channel), own + 1);
    }
}
