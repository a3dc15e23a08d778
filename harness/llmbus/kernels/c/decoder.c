/* Runs the operations on a team of threads. A whole decoder is one parallel region. */
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

static size_t whole_lines(size_t floats) { return (floats + 15) / 16 * 16; }
static float *allocate(size_t floats) { return aligned_alloc(64, whole_lines(floats) * sizeof(float)); }

static size_t scratch_per_thread(const Attention *op, const Batch *batch) {
    int longest = 0;
    for (int row = 0; row < batch->rows; row++) longest = max(longest, batch->positions[row] + 1);
    return attention_scratch(op->head_dim, longest);
}

/* Runs `work` on every thread of a new team, which it knows as `team`. */
#define ON_A_TEAM(threads, work)                                                    \
    do {                                                                            \
        Counter done = {0}, taken[threads];                                         \
        memset(taken, 0, sizeof taken);                                             \
        _Pragma("omp parallel num_threads(threads)") {                              \
            Team team = {&done, taken, threads, .self = omp_get_thread_num()};      \
            work;                                                                   \
        }                                                                           \
    } while (0)

static void linear(const Isa *isa, Team *team, Product product) {
    for (int p = 0; p < product.op->part_count; p++) {
        const Part *part = &product.op->parts[p];
        (is_float(part->format) ? isa->floats->multiply : isa->integers)(team, &product, part);
    }
}

bool run_linear(const Isa *isa, int threads, const Linear *op, const float *x, float *out, int rows) {
    float *shared = allocate(linear_scratch(op->inputs, rows));
    if (!shared) return false;
    Product product = {op, x, out, rows, false, shared};
    ON_A_TEAM(threads, linear(isa, &team, product));
    free(shared);
    return true;
}

bool run_attention(const Isa *isa, int threads, const Attention *op, const Batch *batch, float *qkv,
                   float *out) {
    size_t each = scratch_per_thread(op, batch);
    float *scratch = allocate(threads * each);
    if (!scratch) return false;
    ON_A_TEAM(threads, isa->floats->attend(&team, op, batch, qkv, out, scratch + team.self * each));
    free(scratch);
    return true;
}

/* One thread's way through the layers. */
typedef struct {
    const Isa *isa;
    const Layer *layer, *layers, *layers_end;
    const Update *update, *updates_end;
    const Batch *batch;
    float *hidden, *wide, *mixed, *reduced, *shared;
} Pass;

static void project(Team *team, Pass *pass, int projection, const float *x, float *out, bool add) {
    const Linear *op = pass->layer->linear[projection];
    linear(pass->isa, team, (Product){op, x, out, pass->batch->rows, add, pass->shared});
    for (; pass->update < pass->updates_end; pass->update++) {
        const Update *u = pass->update;
        if (&pass->layers[u->layer] != pass->layer || u->projection != projection) break;
        const float *own_x = x + u->first_row * input_width(op);
        float *own_out = out + (size_t)u->first_row * op->outputs;
        linear(pass->isa, team, (Product){u->reduce, own_x, pass->reduced, u->rows, false, pass->shared});
        linear(pass->isa, team, (Product){u->expand, pass->reduced, own_out, u->rows, true, pass->shared});
    }
}

static void run_layers(Team *team, Pass pass, float *own) {
    for (; pass.layer < pass.layers_end; pass.layer++) {
        project(team, &pass, QKV, pass.hidden, pass.wide, false);
        pass.isa->floats->attend(team, pass.layer->attention, pass.batch, pass.wide, pass.mixed, own);
        project(team, &pass, OUT, pass.mixed, pass.hidden, true);
        project(team, &pass, GATE_UP, pass.hidden, pass.wide, false);
        project(team, &pass, DOWN, pass.wide, pass.hidden, true);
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

    Pass pass = {isa, layers, layers, layers + layer_count, updates, updates + update_count,
                 batch, hidden, wide, mixed, reduced, shared};
    ON_A_TEAM(threads, run_layers(&team, pass, shared + shared_floats + team.self * each));
    free(wide);
    return true;
}
