/* Mamba-2's selective scan, and the gated norm after it.
 *
 * Each element of a state goes through the rows in order, with the same three operations a row. A prompt's rows are
 * taken a few at a time while the element stays in a register, which changes no bit.
 */
#pragma once

#include "recurrent.h"

/* A pass takes this many rows of a prompt over this many vectors of columns, which fills the registers. */
enum { SCAN_ROWS = LANES == 16 ? 4 : 2, SCAN_VECTORS = 2, SCAN_AHEAD = 8 << 10 /* bytes */ };

/* One strip of one head, at some row. `x`, `writes` and `reads` are in the same row, and the next is `stride` on. */
typedef struct {
    const float *x, *writes, *reads;
    const TimeStep *steps;
    float *out;
    size_t stride, out_stride;
    int depth, columns;
    float skip;
} Strip;

/* Advances `vectors` vectors of a strip's columns, from `column` on, by `rows` rows. `from` and `to` may be the same. */
INLINE void scan_pass(Strip s, int rows, int column, int vectors, const float *from, float *to) {
    vec inputs[SCAN_ROWS][STRIP_VECTORS], sums[SCAN_ROWS][STRIP_VECTORS], decays[SCAN_ROWS];
    UNROLL for (int r = 0; r < rows; r++) {
        decays[r] = splat(s.steps[r].decay);
        UNROLL for (int v = 0; v < vectors; v++) {
            int at = column + v * LANES;
            vec x = load_some(s.x + r * s.stride + at, s.columns - at);
            inputs[r][v] = x * s.steps[r].size, sums[r][v] = x * s.skip;
        }
    }
    for (int k = 0; k < s.depth; k++) {
        /* A lone row is a stream in decode, whose state comes from memory. */
        if (rows == 1) prefetch_lines((const char *)(from + k * STRIP) + SCAN_AHEAD, STRIP * sizeof(float));
        UNROLL for (int v = 0; v < vectors; v++) {
            int at = k * STRIP + column + v * LANES;
            vec state = load(from + at);
            UNROLL for (int r = 0; r < rows; r++) {
                state = multiply_add(inputs[r][v] * s.writes[r * s.stride + k], state, decays[r]);
                sums[r][v] = multiply_add(sums[r][v], state, splat(s.reads[r * s.stride + k]));
            }
            store(to + at, state);
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) {
            int at = column + v * LANES;
            store_some(s.out + r * s.out_stride + at, sums[r][v], min(LANES, s.columns - at));
        }
}

/* Returns how many rows the next pass takes. Only the state after the last of them can be saved. */
INLINE int rows_of_pass(const Batch *batch, int row, int end) {
    bool whole = row + SCAN_ROWS <= end;
    for (int r = 0; whole && r < SCAN_ROWS - 1; r++) whole = batch->state_writes[row + r] < 0;
    return whole ? SCAN_ROWS : 1;
}

static void scan_head(const SelectiveScan *op, const Call *call, int chunk, int head) {
    const Batch *batch = call->batch;
    int first = batch->starts[chunk], end = batch->starts[chunk + 1], depth = op->state_dim, width = op->head_dim;
    size_t writes = scan_outputs(op) + (size_t)(head / (op->heads / op->groups)) * depth;
    size_t reads = writes + (size_t)op->groups * depth, time = scan_outputs(op) + scan_inputs(op) + head;
    float *passing = call->own; /* It holds the strip after a row whose state is not saved. */
    TimeStep *steps = (TimeStep *)(passing + depth * STRIP);
    for (int row = first; row < end; row++)
        steps[row] = time_step(row_of(call->other, row)[time] + op->time_bias[head], op->rates[head]);

    for (int column = 0; column < width; column += STRIP) {
#define SLOT(slot) (op->states + ((size_t)(slot) * op->heads + head) * head_floats(depth, width) + column * depth)
        const float *from = batch->state_reads[chunk] < 0 ? memset(passing, 0, depth * STRIP * sizeof(float))
                                                          : SLOT(batch->state_reads[chunk]);
        for (int row = first, rows; row < end; row += rows) {
            rows = rows_of_pass(batch, row, end);
            int saved = batch->state_writes[row + rows - 1], at = head * width + column;
            const float *x = row_of(call->x, row);
            float *to = saved < 0 ? passing : SLOT(saved);
            Strip strip = {x + at, x + writes, x + reads, steps + row, row_of(call->out, row) + at,
                           call->x.width, call->out.width, depth, width - column, op->skip[head]};
            if (rows == 1) scan_pass(strip, 1, 0, STRIP_VECTORS, from, to);
            else
                for (int c = 0; c < STRIP; c += SCAN_VECTORS * LANES) scan_pass(strip, SCAN_ROWS, c, SCAN_VECTORS, from, to);
            from = to;
        }
#undef SLOT
    }
}

static void gate_and_normalise(const SelectiveScan *op, const float *gates, float *out) {
    int width = scan_outputs(op) / op->groups;
    const float *norm = op->norm;
    for (int group = 0; group < op->groups; group++, gates += width, out += width, norm += width) {
        for (int i = 0, left = width; left > 0; i += LANES, left -= LANES)
            store_some(out + i, load_some(out + i, left) * activate(SILU, load_some(gates + i, left)), left);
        float scale = inverse_rms(out, width, op->epsilon);
        for (int i = 0, left = width; left > 0; i += LANES, left -= LANES)
            store_some(out + i, load_some(out + i, left) * scale * load_some(norm + i, left), left);
    }
}

static void selective_scan(Team *team, const SelectiveScan *op, const Call *call) {
    /* Tasks go chunk by chunk, so that a thread reads a slot from its start to its end. */
    EACH_TASK(task, team, call->batch->chunks * op->heads) scan_head(op, call, task / op->heads, task % op->heads);
    EACH_OF_ROWS(row, team, call->rows) gate_and_normalise(op, row_of(call->other, row), row_of(call->out, row));
}
