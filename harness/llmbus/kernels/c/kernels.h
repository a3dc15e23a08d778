/* What the Python boundary, the decoder and each instruction set share.
 *
 * Everything is built on one product: a few rows of activations times panels (see formats.h).
 * A row's sums are taken in the same order whatever its neighbours, so batching changes no bit.
 */
#pragma once

#include <stdint.h>

#include "formats.h"
#include "team.h"

enum {
    MAX_ROWS = 12, /* of a tile of floats, on any instruction set */
    MAX_PARTS = 3
};

/* Some adjacent outputs of a linear operation. A file may keep Q, K and V in different formats. */
typedef struct {
    const char *panels;
    Format format;
    int first_output, outputs;
} Part;

typedef struct {
    Part parts[MAX_PARTS];
    int part_count;
    const float *bias; /* [outputs], or NULL */
    const float *norm; /* [inputs]: RMS-normalise the input first; or NULL */
    float epsilon;
    int inputs, outputs;
    bool gated; /* the input is [gate | up], twice as wide, and stands for silu(gate) * up */
} Linear;

/* out = (or +=) activate(x) @ weight.T + bias, where activate is RMS norm, SiLU gating or nothing. */
typedef struct {
    const Linear *op;
    const float *x;
    float *out;
    int rows;
    bool add;
    void *shared; /* linear_scratch() floats, the same ones for all threads */
} Product;

typedef struct {
    char *cache;                        /* [page][KV head][keys, values][block] */
    const float *query_norm, *key_norm; /* [head_dim], or NULL */
    float epsilon, scale;
    int heads, kv_heads, head_dim, pages;
    Format format;
} Attention;

/* The rows of one step. A sequence's rows are adjacent and in order. */
typedef struct {
    int rows;
    const int32_t *positions; /* [row] */
    const int32_t *tables;    /* [row]: where the row's sequence starts in `pages` */
    const int32_t *pages;
    const float *cos, *sin; /* [row][head_dim / 2] */
} Batch;

/* Every thread of a team calls these, and they return when all of the work is done. */
typedef void Multiply(Team *, const Product *, const Part *);
/* `own` holds attention_scratch() floats for this thread alone. Rotates `qkv` in place. */
typedef void Attend(Team *, const Attention *, const Batch *, float *qkv, float *out, float *own);

typedef struct {
    Multiply *multiply;
    Attend *attend;
} Floats;

typedef struct {
    const char *name;
    const Floats *floats;
    Multiply *integers;
} Isa;

enum { MAX_ISAS = 6 };

/* Those that this CPU has, fastest first. Returns how many. */
int find_instruction_sets(Isa usable[MAX_ISAS]);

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

/* The weights of one output, as floats: an embedding look-up. */
void read_weights(const Linear *, int output, float *weights);

INLINE size_t input_width(const Linear *op) { return (size_t)op->inputs * (op->gated + 1); }

INLINE size_t qkv_width(const Attention *op) {
    return (size_t)(op->heads + 2 * op->kv_heads) * op->head_dim;
}

INLINE size_t page_bytes(const Attention *op) {
    return (size_t)op->kv_heads * 2 * blocks(op->head_dim) * block_bytes(op->format);
}

/* For operands in floats. Those in integers take less. */
INLINE size_t linear_scratch(int inputs, int rows) {
    return (size_t)(rows + MAX_ROWS) * blocks(inputs) * BLOCK;
}

INLINE size_t attention_scratch(int head_dim, int tokens) {
    return (size_t)(blocks(head_dim) + blocks(tokens) + 1) * MAX_ROWS * BLOCK;
}
