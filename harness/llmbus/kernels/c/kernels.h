/* The types that the boundary, the program runner and the kernels of each instruction set share.
 *
 * Most kernels are built on one matmul: a few rows of activations times panels of weights (see formats.h). A row is
 * one token. Its sums are taken in the same order whatever its neighbours are, so batching changes no bit.
 */
#pragma once

#include "operations.h"
#include "team.h"

enum { MAX_ROWS = 12 /* of a tile of floats, on any instruction set */ };

/* The block tables of all the sequences in a batch, concatenated in `pages`. */
typedef struct {
    const int32_t *tables; /* [row]: where the block table of the row's sequence starts in `pages` */
    const int32_t *pages;
} BlockTables;

/* The rows of one forward pass. A chunk is the rows of one sequence, which are adjacent and in order. */
typedef struct {
    int rows, chunks;
    const int32_t *starts;    /* [chunk + 1]: the first row of each chunk, and then the row count */
    const int32_t *positions; /* [row] */
    const int32_t *last_seen; /* [row]: the last position that it sees, in a bidirectional attention */
    BlockTables block_tables[2];         /* for attention without a sliding window, and with one */
    const int32_t *state_reads;     /* [chunk]: the slot of the recurrent state that it starts from, or -1 */
    const int32_t *state_writes;    /* [row]: the slot that saves the state after the row, or -1 */
} Batch;

typedef struct {
    float *data;
    size_t width;
} Rows;

INLINE float *row_of(Rows rows, int row) { return rows.data + row * rows.width; }

/* The arguments of one operation, as one thread sees them. */
typedef struct {
    Rows x, other, out;
    int rows;
    bool add;
    const Batch *batch;
    float *shared, *own; /* scratch memory: `shared` for all threads, and `own` for this one alone */
} Call;

/* One matmul: out = (or +=) activate(x) @ weight.T + bias, for one part of the weight. */
typedef struct {
    const Linear *op;
    const Part *part;
    float *out;
    const int32_t *places; /* [row]: its row of `out`; NULL for 0, 1, 2, ... */
    int rows;
    bool add;
    void *operands; /* scratch memory of operand_floats() floats, for the prepared rows */
} Matmul;

/* A matmul has two phases. `prepare` activates and lays out each row, and then `multiply` computes each task. */
typedef struct {
    void (*prepare)(const Matmul *, int row, const float *x);
    int (*tasks)(const Matmul *);
    void (*multiply)(const Matmul *, int task);
} MatmulKernel;

/* Every thread of a team calls these, and they return when all of the work is done. */
typedef struct {
    MatmulKernel matmul;
    void (*attend)(Team *, const Attention *, const Call *);
    void (*convolve)(Team *, const Convolution *, const Call *);
    void (*delta_rule)(Team *, const DeltaRule *, const Call *);
    void (*selective_scan)(Team *, const SelectiveScan *, const Call *);
    void (*layer_norm)(Team *, const LayerNorm *, const Call *);
    void (*encoder_attention)(Team *, const EncoderAttention *, const Call *);
} FloatKernels;

typedef struct {
    const char *name;
    const FloatKernels *floats;
    const MatmulKernel *integers;
} Isa;

enum { MAX_ISAS = 6 };

/* Fills `usable` with the instruction sets that this CPU has, fastest first, and returns their number. */
int find_instruction_sets(Isa usable[MAX_ISAS]);

void run_linear(Team *, const Isa *, const Linear *, const Call *);
void run_experts(Team *, const Isa *, const Experts *, const Call *);
void route(Team *, const Router *, const Call *);
void combine(Team *, const Combine *, const Call *);
void scaled_norm(Team *, const ScaledNorm *, const Call *);
void gate(Team *, const Gate *, const Call *);

/* A LoRA update to some rows of one instruction's result: out += expand(shrink(x)). */
typedef struct {
    int instruction, first_row, rows;
    const Operation *shrink, *expand;
} LoraUpdate;

typedef struct {
    const Isa *isa;
    int threads;
    const Program *program;
    float *given[MAX_GIVEN];
    Batch batch;
    const LoraUpdate *updates; /* in the order of their instructions */
    int update_count;
} Run;

/* Runs the program on the batch. Returns false if it cannot allocate its scratch memory. */
bool run_program(const Run *);

/* Writes the weights of one output as floats, which is an embedding look-up. */
void read_weights(const Linear *, int output, float *weights);

/* The functions below give the sizes of scratch memory, in floats. */

INLINE size_t whole_lines(size_t floats) { return (floats + 15) / 16 * 16; }

/* This is the size of float operands. Quantized ones take less. */
INLINE size_t operand_floats(int inputs, size_t rows) { return (rows + MAX_ROWS) * blocks(inputs) * BLOCK; }

size_t experts_scratch(const Experts *, int rows);

INLINE size_t attention_scratch(int head_dim, int tokens) {
    return (size_t)(blocks(head_dim) + blocks(tokens) + 1) * MAX_ROWS * BLOCK;
}

/* Returns the size of the keys, or of the values, of one head of one text. */
INLINE size_t head_panels(int head_dim, int tokens) { return (size_t)blocks(head_dim) * blocks(tokens) * BLOCK * BLOCK; }

INLINE size_t encoder_attention_scratch(int head_dim, int tokens) {
    return 2 * head_panels(head_dim, tokens) + attention_scratch(head_dim, tokens);
}

enum { ROW_FACTORS = 5 /* floats that a recurrent head may keep for each row */ };

INLINE size_t recurrent_scratch(int depth, int rows) { return (size_t)depth * STRIP + (size_t)rows * ROW_FACTORS; }
