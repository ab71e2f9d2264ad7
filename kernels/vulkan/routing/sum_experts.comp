// The weighted sum of the experts that the table has, of the host's, and of the shared one.
#include "common.glsl"
#include "step.glsl"

// `ExpertSum` in ../../cuda/routing.cuh.
ARGUMENTS {
    Address y, outputs, from_host, from_shared, routed, table;
    Step then;
    uint width, top_k;
};

void main() {
    EACH_COLUMN(args.width);
    float sum = args.from_host != 0 ? floats(args.from_host)[at] : 0;
    uint choice = row * args.top_k;
    do {
        const RoutedExpert routed = routed_experts(args.routed)[choice];
        if (addresses(args.table)[routed.expert] != 0)
            sum += routed.weight * floats(args.outputs)[choice * args.width + col];
    } while (++choice < (row + 1) * args.top_k);
    coherent_floats(args.y)[at] = sum + (args.from_shared != 0 ? floats(args.from_shared)[at] : 0);
    take_step(args.then, args.y, args.width, row, col);
}
