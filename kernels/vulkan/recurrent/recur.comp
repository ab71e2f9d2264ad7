// Blocks: [sequence][8 columns].
#include "common.glsl"
#include "recurrence.glsl"

ARGUMENTS {
    Recurrence recurrence;
    Address y, rows, runs;
};

void main() {
    const Recurrence r = args.recurrence;
    const Row run = rows_at(args.rows)[words(args.runs)[BLOCK.y]];
    load_column(r, run.state);
    for (uint row = run.first; row < run.end; row++) {
        const Address saved = rows_at(args.rows)[row].saved_state;
        const float recalled = advance(r, row);
        if (THREAD % COLUMN_THREADS == 0) floats(args.y)[row * r.value_heads * r.value_dim + COLUMN] = recalled;
        if (saved != 0) save_column(r, saved);
    }
    if (run.is_tentative == 0) save_column(r, run.state);
}
