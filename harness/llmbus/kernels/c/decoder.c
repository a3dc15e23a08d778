/* Runs the operations on a team of threads. A whole decoder is one parallel region. */
#include <omp.h>
#include <stdlib.h>

#include "kernels.h"

static size_t whole_lines(size_t floats) { return (floats + 15) / 16 * 16; }
static float *allocate(size_t floats) { return aligned_alloc(64, whole_lines(floats) * sizeof(float)); }

static size_t scratch_per_thread(const Attention *op, const Batch *batch) {
    int longest = 0;
    for (int row = 0; row < batch->rows; row++) longest = max(longest, batch->positions[row] + 1);
    return attention_scratch(op->head_dim, longest);
}

bool run_linear(const Isa *isa, int threads, const Linear *op, const float *x, float *out, int rows) {
    float *shared = allocate(linear_scratch(op->inputs, rows));
    if (!shared) return false;
#pragma omp parallel num_threads(threads)
    isa->linear(op, x, out, rows, false, shared);
    free(shared);
    return true;
}

bool run_attention(const Isa *isa, int threads, const Attention *op, const Batch *batch, float *qkv,
                   float *out) {
    size_t each = scratch_per_thread(op, batch);
    float *scratch = allocate(threads * each);
    if (!scratch) return false;
#pragma omp parallel num_threads(threads)
    isa->attend(op, batch, qkv, out, scratch + omp_get_thread_num() * each);
    free(scratch);
    return true;
}

/* One thread's way through the layers. */
typedef struct {
    const Isa *isa;
    const Layer *layers;
    const Update *update, *updates_end;
    int layer, rows;
    float *reduced, *shared;
} Pass;

static void project(Pass *pass, int projection, const float *x, float *out, bool add) {
    const Linear *op = pass->layers[pass->layer].linear[projection];
    pass->isa->linear(op, x, out, pass->rows, add, pass->shared);
    for (; pass->update < pass->updates_end; pass->update++) {
        const Update *u = pass->update;
        if (u->layer != pass->layer || u->projection != projection) break;
        const float *own_x = x + u->first_row * input_width(op);
        float *own_out = out + (size_t)u->first_row * op->outputs;
        pass->isa->linear(u->reduce, own_x, pass->reduced, u->rows, false, pass->shared);
        pass->isa->linear(u->expand, pass->reduced, own_out, u->rows, true, pass->shared);
    }
}

bool run_decoder(const Isa *isa, int threads, const Layer *layers, int layer_count,
                 const Update *updates, int update_count, const Batch *batch, float *hidden) {
    int rows = batch->rows, rank = 0, deepest = 0, widest = 0;
    for (int u = 0; u < update_count; u++) rank = max(rank, updates[u].reduce->outputs);
    size_t each = 0;
    for (int l = 0; l < layer_count; l++) {
        size_t needed = scratch_per_thread(layers[l].attention, batch);
        each = needed > each ? needed : each;
        for (int p = 0; p < PROJECTIONS; p++) {
            deepest = max(deepest, layers[l].linear[p]->inputs);
            widest = max(widest, layers[l].linear[p]->outputs);
        }
    }

    size_t wide_floats = whole_lines((size_t)rows * widest);
    size_t mixed_floats = whole_lines((size_t)rows * deepest);
    size_t reduced_floats = whole_lines((size_t)rows * rank);
    size_t shared_floats = linear_scratch(max(deepest, rank), rows);
    float *wide = allocate(wide_floats + mixed_floats + reduced_floats + shared_floats + threads * each);
    if (!wide) return false;
    float *mixed = wide + wide_floats, *reduced = mixed + mixed_floats;
    float *shared = reduced + reduced_floats;

#pragma omp parallel num_threads(threads)
    {
        float *own = shared + shared_floats + omp_get_thread_num() * each;
        Pass pass = {isa, layers, updates, updates + update_count, 0, rows, reduced, shared};
        for (; pass.layer < layer_count; pass.layer++) {
            project(&pass, QKV, hidden, wide, false);
            isa->attend(layers[pass.layer].attention, batch, wide, mixed, own);
            project(&pass, OUT, mixed, hidden, true);
            project(&pass, GATE_UP, hidden, wide, false);
            project(&pass, DOWN, wide, hidden, true);
        }
    }
    free(wide);
    return true;
}
