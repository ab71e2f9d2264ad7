// From the router's logits to each token's experts. A block for each row.
#include "common.glsl"

CONSTANT(0) EXPERTS = 1;
const uint MAX_TOP_K = 32, MAX_GROUPS = 32, SOFTMAX = 0, SIGMOID_SCORING = 1;

// `Route` in ../../cuda/routing.cuh.
ARGUMENTS {
    Address logits, x, biases, scales, routed, logged, host_x, signals;
    uint width, experts, top_k, normalizes, first_logged, bias_stride, groups, used_groups, scoring;
    float scale;
};

shared float biased[EXPERTS], group_scores[MAX_GROUPS];
// They sort as the scores do. Those that have been chosen are 0.
shared uint ranks[EXPERTS], chosen[MAX_TOP_K];

float logit_of(uint expert) { return floats(args.logits)[BLOCK.x * EXPERTS + expert]; }

// A softmax keeps the order of its logits, so they serve for the choice.
float score(float logit) {
    return args.scoring == SOFTMAX ? logit : args.scoring == SIGMOID_SCORING ? sigmoid(logit) : sqrt(softplus(logit));
}

// A group counts by its two best, and a tie goes to the earlier.
void drop_groups() {
    const uint size = EXPERTS / args.groups;
    barrier();
    if (THREAD < args.groups) {
        float first = LOWEST, second = LOWEST;
        for (uint expert = THREAD * size; expert < (THREAD + 1) * size; expert++) {
            second = max(second, min(first, biased[expert]));
            first = max(first, biased[expert]);
        }
        group_scores[THREAD] = first + second;
    }
    barrier();
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) {
        const uint own = expert / size;
        uint better = 0;
        for (uint other = 0; other < args.groups; other++) {
            better +=
                uint(other < own ? group_scores[other] >= group_scores[own] : group_scores[other] > group_scores[own]);
        }
        if (better >= args.used_groups) biased[expert] = LOWEST;
    }
}

// For one subgroup. A tie goes to the lower number.
void choose() {
    for (uint place = 0; place < args.top_k; place++) {
        uint best = 0, own = 0;
        for (uint expert = LANE; expert < EXPERTS; expert += LANES) {
            if (ranks[expert] > best) {
                best = ranks[expert];
                own = expert;
            }
        }
        const uint highest = subgroupMax(best), expert = subgroupMin(best == highest ? own : EXPERTS);
        if (expert % LANES == LANE) {
            ranks[expert] = 0;
            chosen[place] = expert;
        }
    }
}

void weigh() {
    const uint row = BLOCK.x, top_k = args.top_k, own = chosen[min(THREAD, top_k - 1)];
    const bool is_softmax = args.scoring == SOFTMAX;
    const float highest = block_max(logit_of(own));
    const float odds = is_softmax ? exp(logit_of(own) - highest) : score(logit_of(own));
    float total = float(THREAD == 0);
    if (args.normalizes == 1) {
        total = THREAD < top_k ? odds : 0;
    } else if (is_softmax) {
        total = 0;
        for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) total += exp(logit_of(expert) - highest);
    }
    const float weight = odds / (block_sum(total) + 1e-20) * args.scale;
    if (THREAD >= top_k) return;
    const RoutedExpert choice = RoutedExpert(own, args.scales != 0 ? weight * floats(args.scales)[own] : weight);
    routed_experts(args.routed)[row * top_k + THREAD] = choice;
    if (row >= args.first_logged) routed_experts(args.logged)[(row - args.first_logged) * top_k + THREAD] = choice;
}

void main() {
    const uint row = BLOCK.x;
    // The host looks only once the submission has ended.
    if (args.signals != 0) {
        for (uint at = row * args.width + THREAD; at < (row + 1) * args.width; at += THREADS) {
            floats(args.host_x)[at] = floats(args.x)[at];
        }
        if (THREAD == 0) words(args.signals)[row] = 1;
    }
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) {
        const float bias = args.biases != 0 ? floats(args.biases)[row * args.bias_stride + expert] : 0;
        biased[expert] = score(logit_of(expert)) + bias;
    }
    if (args.used_groups < args.groups) drop_groups();
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) ranks[expert] = max(sortable(biased[expert]), 1);
    barrier();
    if (gl_SubgroupID == 0) choose();
    barrier();
    weigh();
}
