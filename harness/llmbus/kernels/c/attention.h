/* Causal attention over paged keys and values, with the rotary embedding and the cache write.
 *
 * In a page, keys are one panel (a column a token) and values are head_dim / 16 panels, each one
 * block deep (a row a token). Both products are therefore tiles.
 */
#pragma once

#include "tile.h"

INLINE size_t half_bytes(const Attention *op) { return blocks(op->head_dim) * block_bytes(op->format); }

INLINE char *keys_of(const Attention *op, int page, int kv_head) {
    return op->cache + page * page_bytes(op) + kv_head * 2 * half_bytes(op);
}

/* Writes the first `count` lanes into a block: lane i goes `down` deeper and `across` further on
 * than lane i - 1. */
INLINE void scatter(Format format, char *block, int deep, int column, int down, int across, vec value,
                    int count) {
    narrow_shorts halves = to_halves(value, format);
    for (int lane = 0; lane < min(count, LANES); lane++, deep += down, column += across) {
        if (format == F32) ((float *)block)[deep * BLOCK + column] = value[lane];
        else if (format == F16) ((uint16_t *)block)[deep * BLOCK + column] = halves[lane];
        else ((uint16_t *)block)[(deep / 2 * BLOCK + column) * 2 + deep % 2] = halves[lane];
    }
}

static void rotate(const Attention *op, const Batch *batch, int row, const float *norm, float *head) {
    int half = op->head_dim / 2;
    if (norm) {
        float scale = inverse_rms(head, op->head_dim, op->epsilon);
        for (int d = 0; d < op->head_dim; d++) head[d] = head[d] * scale * norm[d];
    }
    for (int d = 0; d < half; d += LANES) {
        int left = half - d;
        vec cos = load_some(batch->cos + (size_t)row * half + d, left);
        vec sin = load_some(batch->sin + (size_t)row * half + d, left);
        vec low = load_some(head + d, left), high = load_some(head + half + d, left);
        store_some(head + d, low * cos - high * sin, left);
        store_some(head + half + d, high * cos + low * sin, left);
    }
}

static void cache_row(const Attention *op, const Batch *batch, int row, int kv_head, float *qkv) {
    float *key = qkv + row * qkv_width(op) + (op->heads + kv_head) * op->head_dim;
    const float *value = key + op->kv_heads * op->head_dim;
    int position = batch->positions[row], slot = position % BLOCK;
    char *keys = keys_of(op, batch->pages[batch->tables[row] + position / BLOCK], kv_head);
    char *values = keys + half_bytes(op);
    /* Unused slots get weight 0, but 0 times a NaN left by the page's last owner would be NaN. */
    if (slot == 0) memset(keys, 0, 2 * half_bytes(op));
    rotate(op, batch, row, op->key_norm, key);
    for (int d = 0; d < op->head_dim; d += LANES) {
        int left = op->head_dim - d;
        char *block = values + d / BLOCK * block_bytes(op->format);
        scatter(op->format, keys, d, slot, 1, 0, load_some(key + d, left), left);
        scatter(op->format, block, slot, d % BLOCK, 0, 1, load_some(value + d, left), left);
    }
}

/* Turns one row of scores into unnormalised weights, in place, and returns their sum. */
static float softmax(float *scores, int visible, int tokens, Format format) {
#define AT(token) (scores + (size_t)((token) / BLOCK) * OPERAND_BLOCK + (token) % BLOCK)
    for (int t = visible; t < tokens; t++) *AT(t) = -INFINITY;
    vec most = splat(-INFINITY), total = {0};
    for (int t = 0; t < visible; t += LANES) most = larger(most, load(AT(t)));
    float peak = max_lanes(most);
    for (int t = 0; t < tokens; t += LANES) {
        vec score = load(AT(t));
        vec weight = choose((bits)(score == -INFINITY), splat(0), exp_clamped(score - peak));
        total += weight;
        store_operand(scores, t, weight, format);
    }
#undef AT
    return sum_lanes(total);
}

/* Serves `count` queries of one sequence that share a KV head. Query q, counted from `first`, is
 * head q % group of row q / group. */
static void attend_tile(const Attention *op, const Batch *batch, int kv_head, int first, int count,
                        float *qkv, float *out, float *own) {
    int group = op->heads / op->kv_heads, dim = op->head_dim, dim_blocks = blocks(dim);
    int last_row = (first + count - 1) / group, page_count = blocks(batch->positions[last_row] + 1);
    const int32_t *pages = batch->pages + batch->tables[last_row];
    float *queries = own, *scores = own + dim_blocks * OPERAND_BLOCK, totals[ROWS];

    for (int r = 0; r < count; r++) {
        int row = (first + r) / group, head = kv_head * group + (first + r) % group;
        float *query = qkv + row * qkv_width(op) + head * dim;
        rotate(op, batch, row, op->query_norm, query);
        for (int d = 0; d < dim_blocks * BLOCK; d += LANES)
            store_operand(queries + r * BLOCK, d, load_some(query + d, dim - d) * op->scale, op->format);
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
        int visible = batch->positions[(first + r) / group] + 1;
        totals[r] = softmax(scores + r * BLOCK, visible, page_count * BLOCK, op->format);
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
            float *to = out + ((size_t)row * op->heads + head) * dim + panel * BLOCK;
            for (int c = 0; c < columns; c += LANES)
                store_some(to + c, tile_result(sums, r, c) / totals[r], columns - c);
        }
    }
}

/* How many rows from `row` on share its sequence and its stretch of `length` positions; 0 unless
 * `row` is the first of them. It lets a plain loop over rows hand out whole stretches. */
static int stretch(const Batch *batch, int row, int length) {
    bool continues = row > 0 && batch->tables[row - 1] == batch->tables[row];
    if (continues && batch->positions[row] % length) return 0;
    int end = row + 1;
    while (end < batch->rows && batch->tables[end] == batch->tables[row] && batch->positions[end] % length)
        end++;
    return end - row;
}

static void attend(Team *team, const Attention *op, const Batch *batch, float *qkv, float *out,
                   float *own) {
    int group = op->heads / op->kv_heads, tasks = op->kv_heads * batch->rows;

    EACH_TASK(task, team, tasks) { /* one writer a page */
        int row = task % batch->rows, end = row + stretch(batch, row, BLOCK);
        for (; row < end; row++) cache_row(op, batch, row, task / batch->rows, qkv);
    }

    /* Head by head, so that a prefix shared by several sequences is still cached for the next. */
    EACH_TASK(task, team, tasks) {
        int row = task % batch->rows, end = (row + stretch(batch, row, max(1, ROWS / group))) * group;
        for (int first = row * group; first < end; first += ROWS)
            attend_tile(op, batch, task / batch->rows, first, min(ROWS, end - first), qkv, out, own);
    }
}
