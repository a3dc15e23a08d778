/* Attention over the paged KV cache, fused with RoPE and with the write to the cache. It is causal, except that a row
 * of an image may see to the end of that image. `segments.h` has the layout of a page, and the arithmetic. */
#pragma once

#include "segments.h"

/* Returns the size of the keys, or of the values, of one KV head in one page. */
INLINE size_t half_bytes(const Attention *op) { return blocks(op->head_dim) * block_bytes(op->format); }

INLINE char *keys_of(const Attention *op, int page, int kv_head) {
    return op->cache + page * page_bytes(op) + kv_head * head_bytes(blocks(op->head_dim), op->format);
}

/* Writes the first `count` lanes into a block: lane i goes `down` deeper and `across` columns further than lane i - 1. */
INLINE void scatter(Format format, char *block, int deep, int column, int down, int across, vec value, int count) {
    narrow_shorts halves = format == I16 ? to_shorts(value) : to_bf16(value);
    for (int lane = 0; lane < min(count, LANES); lane++, deep += down, column += across) {
        if (format == F32) ((float *)block)[deep * BLOCK + column] = value[lane];
        else ((uint16_t *)block)[(deep / 2 * BLOCK + column) * 2 + deep % 2] = halves[lane];
    }
}

/* Returns the exponent, with fp32's bias, of the power of two that brings `scale` times these values into I16's range. */
INLINE uint32_t value_exponent(const float *value, int dim, float scale) {
    vec most = splat(1e-8f);
    for (int d = 0; d < dim; d += LANES) most = larger(most, magnitude(load_some(value + d, dim - d) * scale));
    /* The factor keeps a value from being rounded up to the next power. */
    return min(((bits)splat(max_lanes(most) * 1.001f))[0] >> 23, 200) + 1 - VALUE_BITS;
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
    if (slot == 0) memset(keys, 0, head_bytes(blocks(dim), op->format));
    float scale = op->value_norm ? inverse_rms(value, dim, op->epsilon) : 1, poison = 0;
    uint32_t exponent = 0;
    if (op->format == I16) {
        exponent = value_exponent(value, dim, scale);
        scale *= ((vec)((bits){254 - exponent} << 23))[0];
        poison = dot_product(value, value, dim) * 0;
    }
    for (int d = 0; d < dim; d += LANES) {
        char *block = values + d / BLOCK * block_bytes(op->format);
        scatter(op->format, block, slot, d % BLOCK, 0, 1, load_some(value + d, dim - d) * scale, dim - d);
    }

    /* The key is rotated in place only now, because in some models it is the value too. */
    norm_and_rope(op, call->other, row, op->key_norm, key);
    scale = 1;
    if (op->format == I16) {
        /* A NaN has no integer, so it travels in the key's scale, to exactly the rows that see this token. */
        bits word = (bits)splat(scale_of_length(key, dim) + poison) & ~0xffu;
        ((uint32_t *)(values + half_bytes(op)))[slot] = word[0] | exponent;
        scale = 1 / ((vec)word)[0];
    }
    for (int d = 0; d < dim; d += LANES) scatter(op->format, keys, d, slot, 1, 0, load_some(key + d, dim - d) * scale, dim - d);
}

/* Queries that share a KV head are numbered across the batch: query q is head q % group of row q / group. */
INLINE int group_of(const Attention *op) { return op->heads / op->kv_heads; }
INLINE int head_of(const Attention *op, int kv_head, int query) { return kv_head * group_of(op) + query % group_of(op); }

INLINE float *query_of(const Attention *op, const Call *call, int row, int head) {
    return row_of(call->x, row) + head * op->head_dim * (1 + op->gated);
}

INLINE Sight sight_of(const Attention *op, const Batch *batch, int row) {
    int last = (op->bidirectional ? batch->last_seen : batch->positions)[row];
    return (Sight){.first = first_visible(op, batch->positions[row]), .end = last + 1};
}

INLINE Context context_of(const Attention *op, const Call *call, int row, int kv_head) {
    const BlockTables *block_tables = block_tables_of(op, call);
    return (Context){keys_of(op, 0, kv_head), page_bytes(op), block_tables->pages + block_tables->tables[row],
                     blocks(op->head_dim), op->format};
}

static void load_queries(const Attention *op, const Call *call, int kv_head, int first, int count, Queries *queries) {
    begin_queries(queries, call->own, op->head_dim);
    for (int query = first; query < first + count; query++) {
        int row = query / group_of(op), head = head_of(op, kv_head, query);
        float scale = op->scale * (call->other.data ? row_of(call->other, row)[call->other.width - 1] : 1);
        add_query(queries, query_of(op, call, row, head), op->head_dim, scale, op->format, sight_of(op, call->batch, row),
                  op->sinks ? op->sinks + head : NULL);
    }
}

static void write_result(const Attention *op, const Call *call, int row, int head, const Mix *mix) {
    int dim = op->head_dim;
    const float *gates = query_of(op, call, row, head) + dim;
    for (int d = 0; d < dim; d += LANES) {
        vec mixed = load(mix->values + d) / mix->total;
        if (op->gated) mixed *= activate(SIGMOID, load_some(gates + d, dim - d));
        store_some(row_of(call->out, row) + head * dim + d, mixed, dim - d);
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

/* A task is one KV head of a stretch of rows, with all of its context. */
static void attend_by_rows(Team *team, const Attention *op, const Call *call) {
    const int32_t *tables = block_tables_of(op, call)->tables;
    int group = group_of(op), rows = call->rows;
    /* Tasks go head by head, so that a prefix that several sequences share is still in the CPU's cache for the next. */
    EACH_TASK(task, team, op->kv_heads * rows) {
        int row = task % rows, kv_head = task / rows;
        int end = (row + stretch(call->batch, tables, row, max(1, MOST_QUERIES / group))) * group;
        Context context = context_of(op, call, row, kv_head);
        for (int first = row * group; first < end; first += MOST_QUERIES) {
            Queries queries;
            load_queries(op, call, kv_head, first, min(MOST_QUERIES, end - first), &queries);
            mix_all(&context, &queries);
            for (int q = 0; q < queries.count; q++)
                write_result(op, call, (first + q) / group, head_of(op, kv_head, first + q), mix_at(queries.mixes, queries.dim_blocks, q));
        }
    }
}

/* A few rows would leave threads idle, so here a task is one KV head of one segment. The mixes lie in the shared
 * scratch memory, as [segment][KV head][query], until a second phase merges them. */
static void attend_by_segments(Team *team, const Attention *op, const Call *call, int segments) {
    const int32_t *tables = block_tables_of(op, call)->tables;
    int group = group_of(op), rows = call->rows, dim_blocks = blocks(op->head_dim), all = rows * group;

    EACH_TASK(task, team, segments * op->kv_heads) {
        int segment = task / op->kv_heads, kv_head = task % op->kv_heads;
        for (int first = 0, count; first < all; first += count) {
            int row = first / group;
            for (count = 1; count < min(ROWS, all - first) && tables[(first + count) / group] == tables[row];) count++;
            Sight sight = sight_of(op, call->batch, row);
            sight.end = sight_of(op, call->batch, (first + count - 1) / group).end;
            if (!sees(sight, segment)) continue;
            Queries queries;
            load_queries(op, call, kv_head, first, count, &queries);
            /* The next task is the next head, or else the first head of the next segment. */
            bool wraps = kv_head + 1 == op->kv_heads && sees(sight, segment + 1);
            Context context = context_of(op, call, row, kv_head), next = context_of(op, call, row, wraps ? 0 : kv_head + 1);
            const char *next_keys = page_of(&next, max((segment + wraps) * SEGMENT, sight.first) / BLOCK);
            mix_segment(&context, queries.operands, queries.sights, count, segment, next_keys,
                        (float *)mix_at(call->shared, dim_blocks, (size_t)task * all + first));
        }
    }

    EACH_TASK(task, team, op->kv_heads * all) {
        int row = task % all / group, head = head_of(op, task / all, task % all);
        Sight sight = sight_of(op, call->batch, row);
        Mix *mix = (Mix *)call->own;
        begin_mix(mix, dim_blocks, op->sinks ? op->sinks + head : NULL);
        for (int segment = sight.first / SEGMENT; sees(sight, segment); segment++)
            merge(mix, mix_at(call->shared, dim_blocks, (size_t)segment * op->kv_heads * all + task), dim_blocks);
        write_result(op, call, row, head, mix);
    }
}

static void attend(Team *team, const Attention *op, const Call *call) {
    const int32_t *tables = block_tables_of(op, call)->tables;
    int group = group_of(op), rows = call->rows, longest = 0;

    EACH_TASK(task, team, op->kv_heads * rows) { /* Each page has only one writer. */
        int row = task % rows, kv_head = task / rows;
        for (int end = row + stretch(call->batch, tables, row, BLOCK); row < end; row++) {
            if (op->kv_inputs) write_kv(op, call, row, kv_head);
            for (int head = kv_head * group; head < (kv_head + 1) * group; head++)
                norm_and_rope(op, call->other, row, op->query_norm, query_of(op, call, row, head));
        }
    }

    for (int row = 0; row < rows; row++) longest = max(longest, call->batch->positions[row] + 1);
    if (is_split(op, rows, longest)) attend_by_segments(team, op, call, ceil_div(longest, SEGMENT));
    else attend_by_rows(team, op, call);
}
