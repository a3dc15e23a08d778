/* What the Python boundary, the decoder and each instruction set share.
 *
 * Everything is built on one product: a few rows of activations times panels of 16 columns, in
 * blocks 16 deep. Weights, a page of keys and a page of values are all stored as such blocks:
 *
 *     fp32 block   [16 deep][16 columns]
 *     bf16 block   [8 deep][16 columns][2 deep]     pairs, as vdpbf16ps wants them
 *
 * A row's sums are taken in the same order whatever its neighbours, so batching changes no bit.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    BLOCK = 16,   /* columns of a panel, depth of a block, tokens of a page */
    MAX_ROWS = 12 /* of a tile, on any instruction set */
};

typedef struct {
    const char *weight; /* [panel][block] */
    const float *bias;  /* [outputs], or NULL */
    const float *norm;  /* [inputs]: RMS-normalise the input first; or NULL */
    float epsilon;
    int inputs, outputs;
    bool gated; /* the input is [gate | up], twice as wide, and stands for silu(gate) * up */
    bool bf16;
} Linear;

typedef struct {
    char *cache;                        /* [page][KV head][keys, values][block] */
    const float *query_norm, *key_norm; /* [head_dim], or NULL */
    float epsilon, scale;
    int heads, kv_heads, head_dim, pages;
    bool bf16;
} Attention;

/* The rows of one step. A sequence's rows are adjacent and in order. */
typedef struct {
    int rows;
    const int32_t *positions; /* [row] */
    const int32_t *tables;    /* [row]: where the row's sequence starts in `pages` */
    const int32_t *pages;
    const float *cos, *sin; /* [row][head_dim / 2] */
} Batch;

/* Every thread of a parallel region calls these together; they end with a barrier. */
typedef struct {
    const char *name;
    /* `shared` holds linear_scratch() floats, the same ones for all threads. */
    void (*linear)(const Linear *, const float *x, float *out, int rows, bool add, float *shared);
    /* `own` holds attention_scratch() floats for this thread alone. Rotates `qkv` in place. */
    void (*attend)(const Attention *, const Batch *, float *qkv, float *out, float *own);
} Isa;

extern const Isa isa_portable, isa_avx2, isa_avx512, isa_avx512bf16;

enum { QKV, OUT, GATE_UP, DOWN, PROJECTIONS };

typedef struct {
    const Linear *linear[PROJECTIONS];
    const Attention *attention;
} Layer;

/* A low-rank update to one projection of some rows: out += expand(reduce(x)). */
typedef struct {
    int layer, projection, first_row, rows;
    const Linear *reduce, *expand;
} Update;

/* Each of these returns false when it cannot allocate its scratch memory. */
bool run_linear(const Isa *, int threads, const Linear *, const float *x, float *out, int rows);
bool run_attention(const Isa *, int threads, const Attention *, const Batch *, float *qkv,
                   float *out);
/* `updates` are ordered by layer, then projection. `hidden` is advanced in place. */
bool run_decoder(const Isa *, int threads, const Layer *layers, int layer_count,
                 const Update *updates, int update_count, const Batch *, float *hidden);

static inline int min(int a, int b) { return a < b ? a : b; }
static inline int max(int a, int b) { return a > b ? a : b; }
static inline int ceil_div(int a, int b) { return (a + b - 1) / b; }
static inline int blocks(int count) { return ceil_div(count, BLOCK); }
static inline size_t block_bytes(bool bf16) { return BLOCK * BLOCK * (bf16 ? 2 : 4); }
static inline size_t input_width(const Linear *op) { return (size_t)op->inputs * (op->gated + 1); }

static inline size_t qkv_width(const Attention *op) {
    return (size_t)(op->heads + 2 * op->kv_heads) * op->head_dim;
}

static inline size_t page_bytes(const Attention *op) {
    return (size_t)op->kv_heads * 2 * blocks(op->head_dim) * block_bytes(op->bf16);
}

static inline size_t linear_scratch(int inputs, int rows) {
    return (size_t)(rows + MAX_ROWS) * blocks(inputs) * BLOCK;
}

static inline size_t attention_scratch(int head_dim, int tokens) {
    return (size_t)(blocks(head_dim) + blocks(tokens) + 1) * MAX_ROWS * BLOCK;
}
