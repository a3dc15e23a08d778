/* The two ends of a product, in any format: the activation before it, bias and residual after. */
#pragma once

#include "vector.h"

INLINE float norm_scale(const Linear *op, const float *x) {
    return op->norm ? inverse_rms(x, op->inputs, op->epsilon) : 1;
}

/* The vector that begins at element `k` of an activated row. Past the row's end it is 0. */
INLINE vec activated(const Linear *op, const float *x, float norm_scale, int k) {
    int left = op->inputs - k;
    vec value = load_some(x + k, left);
    if (op->norm) value = value * norm_scale * load_some(op->norm + k, left);
    if (op->gated) value = value / (1 + exp_clamped(-value)) * load_some(x + op->inputs + k, left);
    return value;
}

/* A row's results lie far from the next row's, so each would wait for memory at the end of a sum. */
INLINE void prefetch_result(const Product *product, const Part *part, int row, int column) {
    __builtin_prefetch(product->out + (size_t)row * product->op->outputs + part->first_output + column, 1);
}

/* Writes the vector that begins at `column` of the part. A panel's padding is dropped. */
INLINE void write_result(const Product *product, const Part *part, int row, int column, vec value) {
    const Linear *op = product->op;
    int left = part->outputs - column, output = part->first_output + column;
    float *to = product->out + (size_t)row * op->outputs + output;
    if (op->bias) value += load_some(op->bias + output, left);
    if (product->add) value += load_some(to, left);
    store_some(to, value, left);
}
