/* The kernels that only encoders need: a layer norm, and bidirectional attention without a KV cache. */
#pragma once

#include "attention.h"

/* Returns x - mean for the vector at element `i`. The row has `left` elements from there, and later lanes are 0. */
INLINE vec centred(const float *x, int i, int left, float mean) {
    if (left >= LANES) return load(x + i) - mean;
    return choose(lanes_below(left), load_some(x + i, left) - mean, splat(0));
}

INLINE void write_normalised(const LayerNorm *op, vec scaled, int i, int left, float *out) {
    vec bias = op->bias ? load_some(op->bias + i, left) : splat(0);
    store_some(out + i, multiply_add(bias, scaled, load_some(op->weight + i, left)), left);
}

static void layer_norm(Team *team, const LayerNorm *given, const Call *call) {
    const LayerNorm op = *given; /* The compiler knows that no store can change a copy. */
    int whole = op.width / LANES * LANES, rest = op.width - whole;
    EACH_OF_ROWS(row, team, call->rows) {
        const float *x = row_of(call->x, row);
        float *out = row_of(call->out, row);
        vec total = load_some(x + whole, rest);
        for (int i = 0; i < whole; i += LANES) total += load(x + i);
        float mean = sum_lanes(total) / op.width;
        vec last = centred(x, whole, rest, mean), squares = last * last;
        for (int i = 0; i < whole; i += LANES)
            squares = multiply_add(squares, centred(x, i, LANES, mean), centred(x, i, LANES, mean));
        float scale = 1 / sqrtf(sum_lanes(squares) / op.width + op.epsilon);
        for (int i = 0; i < whole; i += LANES) write_normalised(&op, centred(x, i, LANES, mean) * scale, i, LANES, out);
        write_normalised(&op, last * scale, whole, rest, out);
    }
}

/* One head of one text. Its keys and values lie in a thread's own scratch memory, as fp32 pages. */
typedef struct {
    int head, first_row, tokens;
    size_t half_floats; /* of a page's keys, or of its values */
    float *pages, *spare;
} Head;

static void pack_kv(const EncoderAttention *op, const Call *call, const Head *h) {
    int dim = op->head_dim, width = op->heads * dim;
    for (int t = 0; t < h->tokens; t++) {
        float *key = row_of(call->x, h->first_row + t) + width + h->head * dim;
        float *keys = h->pages + t / BLOCK * 2 * h->half_floats, *values = keys + h->half_floats;
        if (t % BLOCK == 0 && (dim % BLOCK || t + BLOCK > h->tokens)) /* This page has unused slots. */
            memset(keys, 0, 2 * h->half_floats * sizeof *keys);
        apply_rope(call->other, h->first_row + t, key);
        for (int d = 0; d < dim; d++) keys[d * BLOCK + t % BLOCK] = key[d];
        for (int d = 0; d < dim; d += LANES)
            store(values + (d / BLOCK * BLOCK + t % BLOCK) * BLOCK + d % BLOCK, load_some(key + width + d, dim - d));
    }
}

/* Computes attention for `count` queries, from position `first` on. */
static void attend_rows(const EncoderAttention *op, const Call *call, const Head *h, int first, int count) {
    int dim = op->head_dim, reach = op->reach < 0 ? h->tokens : op->reach;
    Queries queries;
    begin_queries(&queries, h->spare, dim);
    for (int position = first; position < first + count; position++) {
        float *query = row_of(call->x, h->first_row + position) + h->head * dim;
        Sight sight = {.first = max(0, position - reach), .end = min(h->tokens, position + reach + 1)};
        if (op->bias) sight.bias = op->bias + (size_t)h->head * (2 * op->longest - 1) + op->longest - 1 - position;
        apply_rope(call->other, h->first_row + position, query);
        add_query(&queries, query, dim, op->scale, F32, sight, NULL);
    }
    mix_all(&(Context){(const char *)h->pages, 2 * h->half_floats * sizeof(float), NULL, blocks(dim), F32}, &queries);
    for (int q = 0; q < count; q++) {
        const Mix *mix = mix_at(queries.mixes, blocks(dim), q);
        float *to = row_of(call->out, h->first_row + first + q) + h->head * dim, share = 1 / mix->total;
        for (int d = 0; d < dim; d += LANES) store_some(to + d, load(mix->values + d) * share, dim - d);
    }
}

static void encoder_attention(Team *team, const EncoderAttention *op, const Call *call) {
    const Batch *batch = call->batch;
    EACH_TASK(task, team, op->heads * batch->chunks) {
        int chunk = task / op->heads, first_row = batch->starts[chunk];
        Head h = {.head = task % op->heads, .first_row = first_row, .tokens = batch->starts[chunk + 1] - first_row};
        h.half_floats = head_panels(op->head_dim, 1);
        h.pages = call->own, h.spare = h.pages + 2 * head_panels(op->head_dim, h.tokens);
        pack_kv(op, call, &h);
        for (int first = 0; first < h.tokens; first += MOST_QUERIES)
            attend_rows(op, call, &h, first, min(MOST_QUERIES, h.tokens - first));
    }
}
