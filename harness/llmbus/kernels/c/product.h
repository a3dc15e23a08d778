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
    if (op->gate) value = activate(op->gate, value) * load_some(x + op->inputs + k, left);
    if (op->activation) value = choose(lanes_below(left), activate(op->activation, value), splat(0));
    return value;
}

INLINE float *result_of(const Product *product, int row, int column) {
    size_t place = product->places ? product->places[row] : row;
    return product->out + place * product->op->outputs + product->part->first_output + column;
}

/* A row's results lie far from the next row's, so each would wait for memory at the end of a sum. */
INLINE void prefetch_result(const Product *product, int row, int column) {
    __builtin_prefetch(result_of(product, row, column), 1);
}

/* Writes the vector that begins at `column` of the part. A panel's padding is dropped. */
INLINE void write_result(const Product *product, int row, int column, vec value) {
    const float *bias = product->op->bias;
    int left = product->part->outputs - column;
    float *to = result_of(product, row, column);
    if (bias) value += load_some(bias + product->part->first_output + column, left);
    if (product->add) value += load_some(to, left);
    store_some(to, value, left);
}
