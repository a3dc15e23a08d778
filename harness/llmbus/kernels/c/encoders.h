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

/* One head of one text. Its keys and values lie in a thread's own scratch memory, laid out like fp32 pages. */
typedef struct {
    int head, first_row, tokens;
    size_t page_floats;
    float *keys, *values, *queries, *scores;
} Head;

static void pack_kv(const EncoderAttention *op, const Call *call, const Head *h) {
    int dim = op->head_dim, width = op->heads * dim;
    for (int t = 0; t < h->tokens; t++) {
        float *key = row_of(call->x, h->first_row + t) + width + h->head * dim;
        float *keys = h->keys + t / BLOCK * h->page_floats, *values = h->values + t / BLOCK * h->page_floats;
        if (t % BLOCK == 0 && (dim % BLOCK || t + BLOCK > h->tokens)) { /* This page has unused slots. */
            memset(keys, 0, h->page_floats * sizeof *keys);
            memset(values, 0, h->page_floats * sizeof *values);
        }
        apply_rope(call->other, h->first_row + t, key);
        for (int d = 0; d < dim; d++) keys[d * BLOCK + t % BLOCK] = key[d];
        for (int d = 0; d < dim; d += LANES)
            store(values + (d / BLOCK * BLOCK + t % BLOCK) * BLOCK + d % BLOCK, load_some(key + width + d, dim - d));
    }
}

/* Computes attention for `count` queries, from position `first` on. */
static void attend_rows(const EncoderAttention *op, const Call *call, const Head *h, int first, int count) {
    int dim = op->head_dim, dim_blocks = blocks(dim), reach = op->reach < 0 ? h->tokens : op->reach;
    int first_page = max(0, first - reach) / BLOCK, skipped = first_page * BLOCK;
    int pages = blocks(min(h->tokens, first + count + reach)) - first_page;
    float totals[ROWS];

    for (int r = 0; r < count; r++) {
        float *query = row_of(call->x, h->first_row + first + r) + h->head * dim;
        apply_rope(call->other, h->first_row + first + r, query);
        for (int d = 0; d < dim_blocks * BLOCK; d += LANES)
            store_operand(h->queries + r * BLOCK, d, load_some(query + d, dim - d) * op->scale, F32);
    }

    Panels keys = {.stride = block_bytes(F32), .depth = dim_blocks, .format = F32};
    for (int page = 0; page < pages; page += PANELS) {
        for (int p = 0; p < PANELS; p++)
            keys.start[p] = (const char *)(h->keys + (first_page + min(page + p, pages - 1)) * h->page_floats);
        tile(count, h->queries, &keys, h->scores + (size_t)page * OPERAND_BLOCK);
    }

    for (int r = 0; r < count; r++) {
        int position = first + r, end = min(h->tokens, position + reach + 1) - skipped;
        float *scores = h->scores + r * BLOCK;
        if (op->bias) {
            const float *bias = op->bias + (size_t)h->head * (2 * op->longest - 1) + op->longest - 1 + skipped - position;
            for (int t = 0; t < end; t += LANES)
                store(score_of(scores, t), load(score_of(scores, t)) + load_some(bias + t, end - t));
        }
        totals[r] = softmax(scores, position - reach - skipped, end, pages * BLOCK, NULL, F32);
    }

    Panels values = {.stride = h->page_floats * sizeof(float), .depth = pages, .format = F32};
    for (int panel = 0; panel < dim_blocks; panel += PANELS) {
        float sums[PANELS * OPERAND_BLOCK] __attribute__((aligned(64)));
        for (int p = 0; p < PANELS; p++)
            values.start[p] = (const char *)(h->values + first_page * h->page_floats) +
                              min(panel + p, dim_blocks - 1) * block_bytes(F32);
        tile(count, h->scores, &values, sums);
        int columns = min(PANELS * BLOCK, dim - panel * BLOCK);
        for (int r = 0; r < count; r++) {
            float *to = row_of(call->out, h->first_row + first + r) + h->head * dim + panel * BLOCK;
            float share = 1 / totals[r];
            for (int c = 0; c < columns; c += LANES) store_some(to + c, tile_result(sums, r, c) * share, columns - c);
        }
    }
}

static void encoder_attention(Team *team, const EncoderAttention *op, const Call *call) {
    const Batch *batch = call->batch;
    EACH_TASK(task, team, op->heads * batch->chunks) {
        int chunk = task / op->heads, first_row = batch->starts[chunk];
        Head h = {.head = task % op->heads, .first_row = first_row, .tokens = batch->starts[chunk + 1] - first_row};
        h.page_floats = head_panels(op->head_dim, 1);
        h.keys = call->own;
        h.values = h.keys + head_panels(op->head_dim, h.tokens);
        h.queries = h.values + head_panels(op->head_dim, h.tokens);
        h.scores = h.queries + blocks(op->head_dim) * OPERAND_BLOCK;
        pack_kv(op, call, &h);
        for (int first = 0; first < h.tokens; first += ROWS) attend_rows(op, call, &h, first, min(ROWS, h.tokens - first));
    }
}
