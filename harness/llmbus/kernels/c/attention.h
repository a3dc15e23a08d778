/* Attention over the paged KV cache, fused with RoPE and with the write to the cache. It is causal, except that a row
 * of an image may see to the end of that image.
 *
 * In a page, the keys are one panel (a column for each token), and the values are head_dim / 16 panels, each one
 * block deep (a row for each token). So both Q @ K.T and P @ V are computed by `tile` from tile.h.
 */
#pragma once

#include "tile.h"

/* Returns the size of the keys, or of the values, of one KV head in one page. */
INLINE size_t half_bytes(const Attention *op) { return blocks(op->head_dim) * block_bytes(op->format); }

INLINE char *keys_of(const Attention *op, int page, int kv_head) {
    return op->cache + page * page_bytes(op) + kv_head * 2 * half_bytes(op);
}

/* Writes the first `count` lanes into a block: lane i goes `down` deeper and `across` columns further than lane i -
 * 1. Returns a mask of the lanes that F16 cannot hold. */
INLINE bits scatter(Format format, char *block, int deep, int column, int down, int across, vec value,
                    int count) {
    narrow_shorts halves = to_halves(value, format);
    for (int lane = 0; lane < min(count, LANES); lane++, deep += down, column += across) {
        if (format == F32) ((float *)block)[deep * BLOCK + column] = value[lane];
        else if (format == F16) ((uint16_t *)block)[deep * BLOCK + column] = halves[lane];
        else ((uint16_t *)block)[(deep / 2 * BLOCK + column) * 2 + deep % 2] = halves[lane];
    }
    return beyond_f16(value);
}

INLINE const BlockTables *block_tables_of(const Attention *op, const Call *call) {
    return &call->batch->block_tables[op->window > 0];
}

/* Returns the first position that the token at `position` attends to. */
INLINE int first_visible(const Attention *op, int position) { return op->window ? max(0, position + 1 - op->window) : 0; }

/* Rotates one head in place. A row of `rotation` is [cosines | sines | a gain for queries]. */
INLINE void apply_rope(Rows rotation, int row, float *head) {
    int half = rotation.width / 2;
    for (int d = 0; d < half; d += LANES) {
        int left = half - d;
        vec cos = load_some(row_of(rotation, row) + d, left), sin = load_some(row_of(rotation, row) + half + d, left);
        vec low = load_some(head + d, left), high = load_some(head + half + d, left);
        store_some(head + d, low * cos - high * sin, left);
        store_some(head + half + d, high * cos + low * sin, left);
    }
}

static void norm_and_rope(const Attention *op, Rows rotation, int row, const float *norm, float *head) {
    if (norm) {
        float scale = inverse_rms(head, op->head_dim, op->epsilon);
        for (int d = 0; d < op->head_dim; d++) head[d] = head[d] * scale * norm[d];
    }
    apply_rope(rotation, row, head);
}

/* Stores the key and the value of one row and one KV head in the cache. */
static void write_kv(const Attention *op, const Call *call, int row, int kv_head) {
    const BlockTables *block_tables = block_tables_of(op, call);
    float *key = row_of(call->x, row) + query_width(op) + kv_head * op->head_dim;
    const float *value = key + (op->kv_inputs - 1) * op->kv_heads * op->head_dim;
    int dim = op->head_dim, position = call->batch->positions[row], slot = position % BLOCK;
    char *keys = keys_of(op, block_tables->pages[block_tables->tables[row] + position / BLOCK], kv_head);
    char *values = keys + half_bytes(op);
    /* Unused slots get weight 0, but 0 times a NaN left by the page's last owner would be NaN. */
    if (slot == 0) memset(keys, 0, 2 * half_bytes(op));
    float scale = op->value_norm ? inverse_rms(value, dim, op->epsilon) : 1;
    bits beyond = {0};
    for (int d = 0; d < dim; d += LANES) {
        char *block = values + d / BLOCK * block_bytes(op->format);
        beyond |= scatter(op->format, block, slot, d % BLOCK, 0, 1, load_some(value + d, dim - d) * scale, dim - d);
    }
    /* The key is rotated in place only now, because in some models it is the value too. */
    norm_and_rope(op, call->other, row, op->key_norm, key);
    for (int d = 0; d < dim; d += LANES)
        beyond |= scatter(op->format, keys, d, slot, 1, 0, load_some(key + d, dim - d), dim - d);
    /* A NaN in the key reaches the logits of exactly the rows that see this token, and so fails their
     * requests. One in the value would also spoil earlier rows, which multiply it by 0. */
    if (op->format == F16 && sum_lanes(to_floats((ints)beyond))) ((uint16_t *)keys)[slot] = F16_NAN;
}

INLINE float *score_of(float *scores, int token) { return scores + (size_t)(token / BLOCK) * OPERAND_BLOCK + token % BLOCK; }

/* Turns one row of scores into unnormalised softmax weights, in place, and returns their sum. Only the tokens from
 * `first` to `end` get any weight. `sink`, unless it is NULL, is one more score, which only adds to the sum. */
static float softmax(float *scores, int first, int end, int tokens, const float *sink, Format format) {
    vec most = splat(-INFINITY), total = {0};
    for (int t = 0; t < end; t += LANES) {
        bits seen = lanes_below(end - t) & ~lanes_below(first - t);
        most = larger(most, choose(seen, load(score_of(scores, t)), splat(-INFINITY)));
    }
    float peak = max_lanes(most);
    for (int t = 0; t < tokens; t += LANES) {
        bits seen = lanes_below(end - t) & ~lanes_below(first - t);
        vec weight = choose(seen, exp_clamped(load(score_of(scores, t)) - peak), splat(0));
        total += weight;
        store_operand(scores, t, weight, format);
    }
    return sum_lanes(total) + (sink ? expf(*sink - peak) : 0);
}

/* Computes attention for `count` queries of one sequence that share a KV head. Queries are numbered across the
 * batch, from `first` on: query q is head q % group of row q / group. */
static void attend_tile(const Attention *op, const Call *call, int kv_head, int first, int count) {
    const BlockTables *block_tables = block_tables_of(op, call);
    const int32_t *positions = call->batch->positions;
    const int32_t *last_seen = op->bidirectional ? call->batch->last_seen : positions;
    int group = op->heads / op->kv_heads, dim = op->head_dim, dim_blocks = blocks(dim);
    int last_row = (first + count - 1) / group, first_page = first_visible(op, positions[first / group]) / BLOCK;
    int page_count = blocks(last_seen[last_row] + 1) - first_page;
    const int32_t *pages = block_tables->pages + block_tables->tables[last_row] + first_page;
    float *queries = call->own, *scores = queries + dim_blocks * OPERAND_BLOCK, totals[ROWS];

    for (int r = 0; r < count; r++) {
        int row = (first + r) / group, head = kv_head * group + (first + r) % group;
        float *query = row_of(call->x, row) + head * dim * (1 + op->gated);
        float scale = op->scale * (call->other.data ? row_of(call->other, row)[call->other.width - 1] : 1);
        norm_and_rope(op, call->other, row, op->query_norm, query);
        for (int d = 0; d < dim_blocks * BLOCK; d += LANES)
            store_operand(queries + r * BLOCK, d, load_some(query + d, dim - d) * scale, op->format);
    }

    /* After a page's keys lie its values, and after those the next head's keys. */
    size_t ahead = half_bytes(op);
    Panels keys = {.stride = block_bytes(op->format), .ahead = ahead, .depth = dim_blocks, .format = op->format};
    for (int page = 0; page < page_count; page += PANELS) {
        for (int p = 0; p < PANELS; p++)
            keys.start[p] = keys_of(op, pages[min(page + p, page_count - 1)], kv_head);
        tile(count, queries, &keys, scores + (size_t)page * OPERAND_BLOCK);
    }

    for (int r = 0; r < count; r++) {
        int row = (first + r) / group, skipped = first_page * BLOCK;
        const float *sink = op->sinks ? op->sinks + kv_head * group + (first + r) % group : NULL;
        totals[r] = softmax(scores + r * BLOCK, first_visible(op, positions[row]) - skipped,
                            last_seen[row] + 1 - skipped, page_count * BLOCK, sink, op->format);
    }

    Panels values = {.stride = page_bytes(op), .ahead = ahead, .order = pages, .depth = page_count,
                     .format = op->format};
    for (int panel = 0; panel < dim_blocks; panel += PANELS) {
        float sums[PANELS * OPERAND_BLOCK] __attribute__((aligned(64)));
        for (int p = 0; p < PANELS; p++)
            values.start[p] = keys_of(op, 0, kv_head) + half_bytes(op) +
                              min(panel + p, dim_blocks - 1) * block_bytes(op->format);
        tile(count, scores, &values, sums);
        int columns = min(PANELS * BLOCK, dim - panel * BLOCK);
        for (int r = 0; r < count; r++) {
            int row = (first + r) / group, head = kv_head * group + (first + r) % group;
            float *to = row_of(call->out, row) + head * dim + panel * BLOCK;
            const float *gates = row_of(call->x, row) + (2 * head + 1) * dim + panel * BLOCK;
            for (int c = 0; c < columns; c += LANES) {
                vec mixed = tile_result(sums, r, c) / totals[r];
                if (op->gated) mixed *= activate(SIGMOID, load_some(gates + c, columns - c));
                store_some(to + c, mixed, columns - c);
            }
        }
    }
}

/* Splits each chunk into stretches that end at multiples of `length` positions. Returns the number of rows in the
 * stretch that begins at `row`, or 0 if none begins there. A plain loop over rows can so hand out whole stretches. */
static int stretch(const Batch *batch, const int32_t *tables, int row, int length) {
    bool continues = row > 0 && tables[row - 1] == tables[row];
    if (continues && batch->positions[row] % length) return 0;
    int end = row + 1;
    while (end < batch->rows && tables[end] == tables[row] && batch->positions[end] % length) end++;
    return end - row;
}

static void attend(Team *team, const Attention *op, const Call *call) {
    const int32_t *tables = block_tables_of(op, call)->tables;
    int group = op->heads / op->kv_heads, rows = call->rows, tasks = op->kv_heads * rows;

    EACH_TASK(task, team, op->kv_inputs ? tasks : 0) { /* Each page has only one writer. */
        int row = task % rows, end = row + stretch(call->batch, tables, row, BLOCK);
        for (; row < end; row++) write_kv(op, call, row, task / rows);
    }

    /* Tasks go head by head, so that a prefix that several sequences share is still in the CPU's cache for the next. */
    EACH_TASK(task, team, tasks) {
        int row = task % rows, end = (row + stretch(call->batch, tables, row, max(1, ROWS / group))) * group;
        for (int first = row * group; first < end; first += ROWS)
            attend_tile(op, call, task / rows, first, min(ROWS, end - first));
    }
}
