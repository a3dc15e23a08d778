/* The prologue and the epilogue of a matmul in any format: the norm and activation, and the bias and residual. */
#pragma once

#include "vector.h"

INLINE float norm_scale(const Linear *op, const float *x) {
    return op->norm ? inverse_rms(x, op->inputs, op->epsilon) : 1;
}

/* Returns the vector at element `k` of a row, after its norm and activation. The row has `left` elements from there
 * on, and later lanes are 0. Callers give a constant `left` for all but the last vectors. */
INLINE vec activated(const Linear *op, const float *x, float norm_scale, int k, int left) {
    vec value = load_some(x + k, left);
    if (op->norm) value = value * norm_scale * load_some(op->norm + k, left);
    if (op->gate) value = gated_unit(op->gate, value, load_some(x + op->inputs + k, left));
    if (op->activation) value = activate(op->activation, value);
    return left >= LANES ? value : choose(lanes_below(left), value, splat(0));
}

INLINE size_t place_of(const Matmul *matmul, int row) { return matmul->places ? matmul->places[row] : row; }

/* A row's results lie far from the next row's, so each would wait for memory at the end of a sum. */
INLINE void prefetch_results(const Matmul *matmul, int first, int rows, int column, int columns) {
    const float *out = matmul->out + matmul->part->first_output + column;
    size_t width = matmul->op->outputs;
    for (int c = 0; c < columns; c += BLOCK)
        for (int r = 0; r < rows; r++) __builtin_prefetch(out + place_of(matmul, first + r) * width + c, 1);
}

/* Writes the vector that begins at `column` of the part, for each row. A panel's padding is dropped. */
INLINE void write_results(const Matmul *matmul, int first, int rows, int column, const float *sums, int stride) {
    int left = matmul->part->outputs - column, output = matmul->part->first_output + column;
    size_t width = matmul->op->outputs;
    vec bias = matmul->op->bias ? load_some(matmul->op->bias + output, left) : splat(0);
    if (left >= LANES && !matmul->places) { /* nearly always, and this loop has no branch */
        float *to = matmul->out + first * width + output;
        if (matmul->add) for (int r = 0; r < rows; r++, to += width) store(to, load(sums + r * stride) + bias + load(to));
        else for (int r = 0; r < rows; r++, to += width) store(to, load(sums + r * stride) + bias);
        return;
    }
    for (int r = 0; r < rows; r++) {
        float *to = matmul->out + place_of(matmul, first + r) * width + output;
        vec value = load(sums + r * stride) + bias;
        if (matmul->add) value += load_some(to, left);
        store_some(to, value, left);
    }
}
