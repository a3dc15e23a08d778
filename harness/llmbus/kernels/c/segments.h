/* The core of all attention: softmax(Q @ K.T) @ V for some queries that share their keys and values.
 *
 * The keys of a page are one panel (a column for each token), and its values are head_dim / 16 panels, each one block
 * deep (a row for each token). So `tile` computes both products.
 *
 * The context is taken in segments, whose scores stay in the L1 cache. Each segment gives each query a partial result
 * of its own, and those are merged in order. Segments begin at fixed positions, so a query gets the same bits whether
 * one thread takes all its segments beside other queries, or several threads share them.
 *
 * In I16 both products are of integers, which are scaled so that no sum leaves 32 bits. A query and a key are scaled to
 * the length LONGEST_I16. A token's values are divided by a power of two, and a weight is multiplied by it. After a
 * page's values lies an fp32 for each token: the scale of its key, with the exponent of that power in the low byte.
 */
#pragma once

#include "tile.h"

enum { LONGEST_I16 = 32760, VALUE_BITS = 11, WEIGHT_BITS = 12 };
_Static_assert((int64_t)SEGMENT * ((1 << VALUE_BITS) - 1) << WEIGHT_BITS < 1u << 31, "a sum of values must fit in 32 bits");

/* Returns what to divide a query or a key by, for I16. It is NaN for one that is not finite. */
INLINE float scale_of_length(const float *x, int dim) {
    float length = sqrtf(dot_product(x, x, dim));
    return length / LONGEST_I16 + 1e-18f + length * 0;
}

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
    float scale;       /* of the query, in I16 */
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

/* Gives `otherwise` to the lanes of the vector at token `t` that lie outside `first` to `end`. */
INLINE vec if_seen(vec value, float otherwise, int t, int first, int end) {
    if (first <= 0 && end >= SEGMENT) return value;
    return choose(lanes_below(end - t) & ~lanes_below(first - t), value, splat(otherwise));
}

/* Turns one row of scores into weights, in place. Only the tokens from `first` to `end` get any weight. */
INLINE void softmax(float *scores, int first, int end, int tokens, Format format, Mix *mix) {
    vec most = splat(-INFINITY), total = {0};
    UNROLL for (int t = 0; t < tokens; t += LANES) most = larger(most, if_seen(load(score_of(scores, t)), -INFINITY, t, first, end));
    mix->peak = max_lanes(most);
    vec peak = splat(mix->peak);
    for (int t = 0; t < tokens; t += LANES) {
        vec weight = if_seen(exp_of_negative(load(score_of(scores, t)) - peak), 0, t, first, end);
        total += weight;
        store_operand(scores, t, weight, format);
    }
    mix->total = sum_lanes(total);
}

/* The scales of a segment's tokens in I16. The values of a token were divided by 2^exponent, which is 1 / inverse. */
typedef struct {
    float keys[SEGMENT], exponents[SEGMENT], inverses[SEGMENT];
} __attribute__((aligned(64))) TokenScales;

INLINE const char *scales_in(const Context *context, int page) {
    return page_of(context, page) + 2 * context->dim_blocks * block_bytes(I16);
}

INLINE void load_token_scales(const Context *context, int first_page, int pages, TokenScales *scales) {
    for (int t = 0; t < pages * BLOCK; t += LANES) {
        bits words = (bits)load(scales_in(context, first_page + t / BLOCK) + t % BLOCK * sizeof(float));
        store(scales->keys + t, (vec)(words & ~0xffu) * (float)M_LOG2E);
        store(scales->exponents + t, to_floats((ints)(words & 0xff) - 127));
        store(scales->inverses + t, (vec)((254 - WEIGHT_BITS - (words & 0xff)) << 23));
    }
}

/* Returns 2^x for x under 128, to the 14 bits that I16's weights need. */
INLINE vec rough_exp2(vec x) {
    x = larger(splat(-80), x);
    vec shifted = x + ROUNDER, r = x - (shifted - ROUNDER);
    vec series = ((r * 0.0550089f + 0.2422110f) * r + 0.6932829f) * r + 1;
    return series * (vec)(((bits)shifted + 127) << 23);
}

/* Does what `softmax` does, for I16. It works in powers of two, where a value's exponent simply adds to its score. */
INLINE void integer_softmax(float *scores, int first, int end, int tokens, float scale, const TokenScales *scales, Mix *mix) {
    vec most = splat(-INFINITY), total = {0}, powers[SEGMENT / LANES];
    UNROLL for (int t = 0; t < tokens; t += LANES) {
        vec score = value_of(load(score_of(scores, t)), I16) * scale;
        powers[t / LANES] = multiply_add(load(scales->exponents + t), score, load(scales->keys + t));
        most = larger(most, if_seen(powers[t / LANES], -INFINITY, t, first, end));
    }
    float peak = max_lanes(most);
    UNROLL for (int t = 0; t < tokens; t += LANES) {
        vec weight = if_seen(rough_exp2(powers[t / LANES] - peak) * (1 << WEIGHT_BITS), 0, t, first, end);
        total = multiply_add(total, weight, load(scales->inverses + t));
        store_operand(scores, t, weight, I16);
    }
    mix->peak = peak * (float)M_LN2;
    mix->total = sum_lanes(total);
}

INLINE void weigh(float *scores, int first, int end, int tokens, Format format, float scale, const TokenScales *scales, Mix *mix) {
    if (format == I16) integer_softmax(scores, first, end, tokens, scale, scales, mix);
    else softmax(scores, first, end, tokens, format, mix);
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

    TokenScales scales;
    for (int page = 0; format == I16 && page < pages; page++) __builtin_prefetch(scales_in(context, first_page + page));

    Panels keys = {.stride = block_bytes(format), .ahead = half, .depth = dim_blocks, .format = format};
    for (int page = 0; page < pages; page += PANELS) {
        for (int p = 0; p < PANELS; p++) keys.start[p] = page_of(context, first_page + min(page + p, pages - 1));
        tile(count, queries, &keys, scores + page * OPERAND_BLOCK);
    }

    if (format == I16) load_token_scales(context, first_page, pages, &scales);
    for (int r = 0; r < count; r++) {
        float *own = scores + r * BLOCK;
        int first = sights[r].first - skipped, end = min(sights[r].end - skipped, pages * BLOCK);
        for (int t = 0; sights[r].bias && t < end; t += LANES)
            store(score_of(own, t), load(score_of(own, t)) + load_some(sights[r].bias + skipped + t, end - t));
        Mix *mix = mix_at(mixes, dim_blocks, r);
        /* Most segments are seen whole, and get a copy of the loops that has no masks. */
        if (first <= 0 && end == SEGMENT) weigh(own, 0, SEGMENT, SEGMENT, format, sights[r].scale, &scales, mix);
        else weigh(own, first, end, pages * BLOCK, format, sights[r].scale, &scales, mix);
    }

    Panels values = {.stride = context->page_bytes, .ahead = next_keys - page_of(context, first_page) - half,
                     .order = context->pages ? context->pages + first_page : NULL, .depth = pages, .format = format};
    const char *start = (context->pages ? context->keys : page_of(context, first_page)) + half;
    float unit = format == I16 ? 1.f / (1 << WEIGHT_BITS) : 1;
    for (int panel = 0; panel < dim_blocks; panel += PANELS) {
        float sums[PANELS * OPERAND_BLOCK] __attribute__((aligned(64)));
        for (int p = 0; p < PANELS; p++) values.start[p] = start + min(panel + p, dim_blocks - 1) * block_bytes(format);
        tile(count, scores, &values, sums);
        for (int r = 0; r < count; r++)
            for (int c = 0; c < min(PANELS, dim_blocks - panel) * BLOCK; c += LANES)
                store(mix_at(mixes, dim_blocks, r)->values + panel * BLOCK + c, value_of(tile_result(sums, r, c), format) * unit);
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
    if (format == I16) {
        float length = scale_of_length(query, dim);
        sight.scale = scale * length, scale = 1 / length;
    }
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
                                    : page_of(context, max(segment * SEGMENT, sights[0].first) / BLOCK) + head_bytes(dim_blocks, context->format);
        for (int first = 0; first < queries->count; first += ROWS) {
            int count = min(ROWS, queries->count - first);
            if (!sees((Sight){.first = sights[first].first, .end = sights[first + count - 1].end}, segment)) continue;
            mix_segment(context, operands_of(queries, first), sights + first, count, segment, next_keys, queries->partial);
            for (int r = 0; r < count; r++)
                if (sees(sights[first + r], segment))
                    merge(mix_at(queries->mixes, dim_blocks, first + r), mix_at(queries->partial, dim_blocks, r), dim_blocks);
        }
    }
}
