// A block of 256 threads for each row. A tie goes to the earlier block of keys.
#include "common.glsl"
#include "index_keys.glsl"

ARGUMENTS {
    Address selection, scores, rows;
    uint first, stride, budget;
};

shared uint counts[256], found[2];

// Over the threads before this one. The whole block must call it.
uint sum_before(uint value) {
    const uint total = subgroupAdd(value);
    barrier();
    if (LANE == 0) counts[gl_SubgroupID] = total;
    barrier();
    uint sum = subgroupExclusiveAdd(value);
    for (uint other = 0; other < gl_SubgroupID; other++) sum += counts[other];
    return sum;
}

void main() {
    const uint complete = complete_blocks(rows_at(args.rows)[args.first + BLOCK.x]), budget = args.budget;
    const Address scores = args.scores + 4 * BLOCK.x * args.stride;
    const Address selection = args.selection + 4 * (args.first + BLOCK.x) * (budget + 1);

    // The lowest chosen score, a byte at a time, and how many blocks with just that score are chosen.
    uint lowest = 0, ties = budget;
    for (int shift = 24; shift >= 0 && complete > budget; shift -= 8) {
        counts[THREAD] = 0;
        barrier();
        for (uint block = THREAD; block < complete; block += THREADS) {
            const uint score = words(scores)[block];
            if ((score ^ lowest) >> shift < 256) atomicAdd(counts[score >> shift & 255], 1);
        }
        barrier();
        const uint digit = 255 - THREAD, own = counts[digit], above = sum_before(own);
        if (above < ties && above + own >= ties) {
            found[0] = digit;
            found[1] = ties - above;
        }
        barrier();
        lowest |= found[0] << shift;
        ties = found[1];
    }

    const uint share = complete / THREADS + 1, start = THREAD * share, end = min(start + share, complete);
    uint above = 0, tied = 0;
    for (uint block = start; block < end; block++) {
        above += uint(words(scores)[block] > lowest);
        tied += uint(words(scores)[block] == lowest);
    }
    uint earlier_ties = sum_before(tied);
    uint place = sum_before(above) + min(earlier_ties, ties);
    for (uint block = start; block < end; block++) {
        const uint score = words(scores)[block];
        if (score > lowest || (score == lowest && earlier_ties++ < ties)) words(selection)[place++] = block;
    }
    if (THREAD == 0) words(selection)[min(complete, budget)] = complete;
}
