/* The operations of a program. `kernels/operations.py` says what each computes. */
#pragma once

#include <stdint.h>

#include "formats.h"

enum {
    MAX_PARTS = 6,
    MAX_EXPERTS = 1024,
    MAX_TAPS = 8,
    SCRATCH = 5,  /* registers that a program has for itself; its caller gives the later ones */
    MAX_GIVEN = 8,
    STRIP = 32 /* columns of a head's recurrent state that lie together */
};

typedef enum { NO_ACTIVATION, SILU, GELU, SIGMOID, EXACT_GELU, SQUARED_RELU, CLAMPED_SILU, ACTIVATIONS } Activation;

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
    const float *norm; /* [inputs], or NULL */
    float epsilon;
    int inputs, outputs;
    Activation gate, activation;
} Linear;

typedef struct {
    const Linear **linears; /* all of one shape */
    int count, top_k;
} Experts;

typedef struct {
    const float *bias, *scales; /* [experts], or NULL */
    int experts, top_k, groups, top_groups;
    bool sigmoid, normalises;
    float epsilon, scale;
} Router;

typedef struct {
    int top_k;
} Combine;

typedef struct {
    char *cache;                        /* [page][KV head][keys, values][block] */
    const float *query_norm, *key_norm; /* [head_dim], or NULL */
    const float *sinks;                 /* [head], or NULL */
    float epsilon, scale;
    int heads, kv_heads, head_dim, pages;
    int window;    /* 0 for none */
    int kv_inputs; /* 2: keys and values; 1: keys that are the values too; 0: it only reads */
    bool value_norm, gated, bidirectional;
    Format format;
} Attention;

typedef struct {
    float *states;        /* [slot][taps - 1][channel], oldest first */
    const float *weights; /* [tap][channel] */
    const float *bias;    /* [channel], or NULL */
    int first, channels, taps, slots;
    bool gated;
} Convolution;

typedef struct {
    float *states;                   /* [slot][head][strip][key_dim][STRIP] */
    const float *rates, *time_bias;  /* [head] */
    const float *norm;               /* [value_dim] */
    float epsilon;
    int heads, key_heads, key_dim, value_dim, slots;
    bool tiled;
} DeltaRule;

typedef struct {
    float *states;                         /* [slot][head][strip][state_dim][STRIP] */
    const float *rates, *time_bias, *skip; /* [head] */
    const float *norm;                     /* [head][head_dim] */
    float epsilon;
    int heads, groups, state_dim, head_dim, slots;
} SelectiveScan;

typedef struct {
    const float *norm; /* [norm_width], or NULL */
    int norm_width;
    float epsilon, scale, after;
} ScaledNorm;

typedef struct {
    Activation activation;
    int first, width;
} Gate;

typedef struct {
    const float *weight, *bias; /* [width]; the bias may be NULL */
    int width;
    float epsilon;
} LayerNorm;

typedef struct {
    const float *bias; /* [head][2 * longest - 1], or NULL */
    float scale;
    int heads, head_dim, longest;
    int reach; /* -1 for no limit */
} EncoderAttention;

typedef struct Operation Operation;

typedef struct {
    const Operation *op;
    int x, other, out; /* registers; `other` may be -1 */
    int x_width, other_width, out_width;
    bool add;
} Instruction;

typedef struct {
    const Instruction *instructions;
    int instruction_count, given_count;
    int widths[SCRATCH + MAX_GIVEN]; /* of each register; for a scratch register, the most that it ever holds */
    int pages[2], slots;             /* the smallest cache of any operation; 0 if none has one */
    int longest;                     /* the most rows that a chunk may have; 0 without encoder attention */
} Program;

typedef enum {
    LINEAR, EXPERTS, ROUTER, COMBINE, ATTENTION, CONVOLUTION, DELTA_RULE, SELECTIVE_SCAN, SCALED_NORM, GATE, LAYER_NORM,
    ENCODER_ATTENTION, PROGRAM
} Kind;

struct Operation {
    Kind kind;
    union {
        Linear linear;
        Experts experts;
        Router router;
        Combine combine;
        Attention attention;
        Convolution convolution;
        DeltaRule delta_rule;
        SelectiveScan selective_scan;
        ScaledNorm scaled_norm;
        Gate gate;
        LayerNorm layer_norm;
        EncoderAttention encoder_attention;
        Program program;
    };
};

INLINE size_t input_width(const Linear *op) { return (size_t)op->inputs * (op->gate ? 2 : 1); }

INLINE size_t query_width(const Attention *op) { return (size_t)op->heads * op->head_dim * (1 + op->gated); }

INLINE size_t page_bytes(const Attention *op) {
    return (size_t)op->kv_heads * 2 * blocks(op->head_dim) * block_bytes(op->format);
}

INLINE size_t history_floats(const Convolution *op) { return (size_t)(op->taps - 1) * op->channels; }

/* Returns the size of one head's recurrent state. */
INLINE size_t head_floats(int depth, int width) { return (size_t)ceil_div(width, STRIP) * depth * STRIP; }

INLINE size_t scan_outputs(const SelectiveScan *op) { return (size_t)op->heads * op->head_dim; }

INLINE size_t scan_inputs(const SelectiveScan *op) { return scan_outputs(op) + (size_t)2 * op->groups * op->state_dim; }

/* Returns the width of a delta rule's queries, keys and values together. */
INLINE size_t delta_width(const DeltaRule *op) {
    return (size_t)2 * op->key_heads * op->key_dim + (size_t)op->heads * op->value_dim;
}

/* Returns the width of a row of the result of a linear operation, or of its top-k experts side by side. */
INLINE size_t matmul_width(const Operation *op) {
    if (op->kind == LINEAR) return op->linear.outputs;
    return (size_t)op->experts.top_k * op->experts.linears[0]->outputs;
}
