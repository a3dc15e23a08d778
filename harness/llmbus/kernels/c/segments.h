/* The core of all attention: softmax(Q @ K.T) @ V for some queries that share their keys and values.
 *
 * The keys of a page are one panel (a column for each token), and its values are head_dim / 16 panels, each one block
 * deep (a row for each token). So `tile` computes both products.
 *
 * The context is taken in segments, whose scores stay in the L1 cache. Each segment gives each query a partial result
 * of its own, and those are merged in order. Segments begin at fixed positions, so a query gets the same bits whether
 * one thread takes all its segments beside other queries, or several threads share them.
 */
#pragma once

#include "tile.h"

/* The keys and values of one head of one sequence. */
typedef struct {
    const char *keys;     /* of page 0; a page's values follow its keys */
    size_t page_bytes;    /* from one page to the next */
    const int32_t *pages; /* the block table, or NULL for 0, 1, 2, ... */
    int dim_blocks;
    Format format;
} Context;

/* The positions that one query attends to. */
typedef struct {
    int first, end;
    const float *bias; /* [position], added to the scores; or NULL */
} Sight;

/* A weighted sum of values. A weight is exp(score - peak), and `total` is the sum of the weights. */
typedef struct {
    float peak, total, unused[BLOCK - 2];
    float values[]; /* [dim_blocks * BLOCK] */
} Mix;

INLINE Mix *mix_at(float *mixes, int dim_blocks, size_t index) { return (Mix *)(mixes + index * mix_floats(dim_blocks)); }

INLINE const char *page_of(const Context *context, int page) {
    return context->keys + (context->pages ? context->pages[page] : page) * context->page_bytes;
}

INLINE bool sees(Sight sight, int segment) { return sight.first < (segment + 1) * SEGMENT && sight.end > segment * SEGMENT; }

INLINE float *score_of(float *scores, int token) { return scores + token / BLOCK * OPERAND_BLOCK + token % BLOCK; }

/* Turns one row of scores into weights, in place. Only the tokens from `first` to `end` get any weight. */
INLINE void softmax(float *scores, int first, int end, int tokens, Format format, Mix *mix) {
    vec most = splat(-INFINITY), total = {0};
    bool all = first <= 0 && end >= tokens;
#define IF_SEEN(value, otherwise) (all ? value : choose(lanes_below(end - t) & ~lanes_below(first - t), value, splat(otherwise)))
    UNROLL for (int t = 0; t < tokens; t += LANES) most = larger(most, IF_SEEN(load(score_of(scores, t)), -INFINITY));
    mix->peak = max_lanes(most);
    vec peak = splat(mix->peak);
    for (int t = 0; t < tokens; t += LANES) {
        vec weight = IF_SEEN(exp_of_negative(load(score_of(scores, t)) - peak), 0);
        total += weight;
        store_operand(scores, t, weight, format);
    }
#undef IF_SEEN
    mix->total = sum_lanes(total);
}

/* Gives each of a tile of `count` queries the mix of one segment. Sights must not go backwards within the tile.
 * `next_keys` is where the keys lie that are needed after these. */
static void mix_segment(const Context *context, const float *queries, const Sight *sights, int count, int segment,
                        const char *next_keys, float *mixes) {
    float scores[(SEGMENT / BLOCK + PANELS) * OPERAND_BLOCK] __attribute__((aligned(64)));
    Format format = context->format;
    int dim_blocks = context->dim_blocks, first_page = max(segment * SEGMENT, sights[0].first) / BLOCK;
    int pages = blocks(min((segment + 1) * SEGMENT, sights[count - 1].end)) - first_page, skipped = first_page * BLOCK;
    size_t half = dim_blocks * block_bytes(format);

    Panels keys = {.stride = block_bytes(format), .ahead = half, .depth = dim_blocks, .format = format};
    for (int page = 0; page < pages; page += PANELS) {
        for (int p = 0; p < PANELS; p++) keys.start[p] = page_of(context, first_page + min(page + p, pages - 1));
        tile(count, queries, &keys, scores + page * OPERAND_BLOCK);
    }

    for (int r = 0; r < count; r++) {
        float *own = scores + r * BLOCK;
        int first = sights[r].first - skipped, end = min(sights[r].end - skipped, pages * BLOCK);
        for (int t = 0; sights[r].bias && t < end; t += LANES)
            store(score_of(own, t), load(score_of(own, t)) + load_some(sights[r].bias + skipped + t, end - t));
        if (first <= 0 && end == SEGMENT) softmax(own, 0, SEGMENT, SEGMENT, format, mix_at(mixes, dim_blocks, r));
        else softmax(own, first, end, pages * BLOCK, format, mix_at(mixes, dim_blocks, r));
    }

    Panels values = {.stride = context->page_bytes, .ahead = next_keys - page_of(context, first_page) - half,
                     .order = context->pages ? context->pages + first_page : NULL, .depth = pages, .format = format};
    const char *start = (context->pages ? context->keys : page_of(context, first_page)) + half;
    for (int panel = 0; panel < dim_blocks; panel += PANELS) {
        float sums[PANELS * OPERAND_BLOCK] __attribute__((aligned(64)));
        for (int p = 0; p < PANELS; p++) values.start[p] = start + min(panel + p, dim_blocks - 1) * block_bytes(format);
        tile(count, scores, &values, sums);
        for (int r = 0; r < count; r++)
            for (int c = 0; c < min(PANELS, dim_blocks - panel) * BLOCK; c += LANES)
                store(mix_at(mixes, dim_blocks, r)->values + panel * BLOCK + c, tile_result(sums, r, c));
    }
}

/* Starts a query's mix. `sink`, unless it is NULL, is one more score, which has no value. */
INLINE void begin_mix(Mix *mix, int dim_blocks, const float *sink) {
    mix->peak = sink ? *sink : -INFINITY;
    mix->total = sink != NULL;
    for (int d = 0; d < dim_blocks * BLOCK; d += LANES) store(mix->values + d, splat(0));
}

INLINE void merge(Mix *mix, const Mix *more, int dim_blocks) {
    bool rises = more->peak > mix->peak;
    vec fading = exp_of_negative(-magnitude(splat(more->peak - mix->peak)));
    vec old_share = rises ? fading : splat(1), new_share = rises ? splat(1) : fading;
    mix->peak = rises ? more->peak : mix->peak;
    mix->total = multiply_add(mix->total * old_share, splat(more->total), new_share)[0];
    for (int d = 0; d < dim_blocks * BLOCK; d += LANES)
        store(mix->values + d, multiply_add(load(mix->values + d) * old_share, load(more->values + d), new_share));
}

/* Up to MOST_QUERIES queries, in a thread's own scratch memory. */
typedef struct {
    int count, dim_blocks;
    float *operands, *mixes, *partial;
    Sight sights[MOST_QUERIES];
} Queries;

_Static_assert(MOST_QUERIES + ROWS <= 5 * MAX_ROWS, "attention_scratch has room for so many operands and mixes");

INLINE void begin_queries(Queries *queries, float *scratch, int head_dim) {
    queries->count = 0, queries->dim_blocks = blocks(head_dim);
    queries->operands = scratch;
    queries->mixes = scratch + (MOST_QUERIES + ROWS) * mix_floats(blocks(head_dim));
    queries->partial = queries->mixes + MOST_QUERIES * mix_floats(blocks(head_dim));
}

INLINE float *operands_of(const Queries *queries, int index) {
    return queries->operands + index / ROWS * queries->dim_blocks * OPERAND_BLOCK + index % ROWS * BLOCK;
}

INLINE void add_query(Queries *queries, const float *query, int dim, float scale, Format format, Sight sight, const float *sink) {
    for (int d = 0; d < queries->dim_blocks * BLOCK; d += LANES)
        store_operand(operands_of(queries, queries->count), d, load_some(query + d, dim - d) * scale, format);
    begin_mix(mix_at(queries->mixes, queries->dim_blocks, queries->count), queries->dim_blocks, sink);
    queries->sights[queries->count++] = sight;
}

/* Mixes all that the queries see. A segment is read from memory once, and stays in the cache for all their tiles. */
static void mix_all(const Context *context, Queries *queries) {
    const Sight *sights = queries->sights;
    int dim_blocks = context->dim_blocks, end = sights[queries->count - 1].end;
    for (int segment = sights[0].first / SEGMENT; segment * SEGMENT < end; segment++) {
        /* After the last segment comes the next head, whose keys follow this one's values. */
        const char *next_keys = (segment + 1) * SEGMENT < end
                                    ? page_of(context, (segment + 1) * SEGMENT / BLOCK)
                                    : page_of(context, max(segment * SEGMENT, sights[0].first) / BLOCK) + 2 * dim_blocks * block_bytes(context->format);
        for (int first = 0; first < queries->count; first += ROWS) {
            int count = min(ROWS, queries->count - first);
            if (!sees((Sight){sights[first].first, sights[first + count - 1].end, NULL}, segment)) continue;
            mix_segment(context, operands_of(queries, first), sights + first, count, segment, next_keys, queries->partial);
            for (int r = 0; r < count; r++)
                if (sees(sights[first + r], segment))
                    merge(mix_at(queries->mixes, dim_blocks, first + r), mix_at(queries->partial, dim_blocks, r), dim_blocks);
        }
    }
}
