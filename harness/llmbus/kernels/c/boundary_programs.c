/* Reads a program, whose steps must fit together, and a run of it, whose indices must be in range. */
#include "boundary.h"

enum { MAX_STEPS = 1 << 17, MAX_BATCH = 1 << 16, MAX_THREADS = 1024, MAX_UPDATES = 1 << 22 };

static bool rotates(size_t width, size_t head_dim) { return width == 0 || (width % 2 && width <= head_dim + 1); }

/* The width of what `op` makes of rows of these widths, or 0 if it cannot take them. */
static size_t result_width(const Operation *op, size_t x, size_t other, bool add) {
    switch (op->kind) {
    case LINEAR: return x == input_width(&op->linear) ? product_width(op) : 0;
    case EXPERTS: {
        size_t inputs = input_width(op->experts.linears[0]), chosen = op->experts.chosen;
        return (x == inputs || x == chosen * inputs) && other == 2 * chosen ? product_width(op) : 0;
    }
    case ROUTER: return !add && x == (size_t)op->router.experts ? 2 * op->router.chosen : 0;
    case COMBINE: {
        size_t chosen = op->combine.chosen;
        return x % chosen == 0 && other == 2 * chosen ? x / chosen : 0;
    }
    case ATTENTION: {
        const Attention *a = &op->attention;
        bool fits = x == query_width(a) + (size_t)a->kv_inputs * a->kv_heads * a->head_dim;
        return !add && rotates(other, a->head_dim) && fits ? a->heads * a->head_dim : 0;
    }
    case CONVOLUTION: {
        size_t channels = op->convolution.channels;
        return !add && x >= channels * (op->convolution.gated ? 3 : 1) ? channels : 0;
    }
    case DELTA_RULE: {
        const DeltaRule *d = &op->delta_rule;
        bool fits = x == delta_width(d) && other == x + (size_t)d->heads * (d->value_dim + 2);
        return !add && fits ? d->heads * d->value_dim : 0;
    }
    case BLEND: return x % op->blend.norm_width ? 0 : x;
    case GATE: {
        size_t width = op->gate.width;
        return (x == 1 || x == width) && other >= op->gate.first + width ? width : 0;
    }
    case LAYER_NORM: return !add && x == (size_t)op->layer_norm.width ? x : 0;
    case FULL_ATTENTION: {
        const FullAttention *a = &op->full_attention;
        return !add && rotates(other, a->head_dim) && x == (size_t)3 * a->heads * a->head_dim ? x / 3 : 0;
    }
    case PROGRAM: break;
    }
    return 0;
}

static void at_most(int *limit, int count) { *limit = *limit ? min(*limit, count) : count; }

Program read_program(Fields *fields) {
    Program program = {.given_count = next_between(fields, 1, MAX_GIVEN, "register count out of range")};
    int registers = SCRATCH + program.given_count, held[SCRATCH + MAX_GIVEN] = {0};
    for (int r = SCRATCH; r < registers; r++)
        held[r] = program.widths[r] = next_between(fields, 1, MAX_SIZE, "width out of range");
    program.step_count = next_between(fields, 1, MAX_STEPS, "step count out of range");
    Step *steps = allocate(fields, program.step_count * sizeof *steps);
    program.steps = steps;

    for (Step *s = steps; steps && s < steps + program.step_count; s++) {
        const Operation *op = s->op = next_operation(fields);
        s->x = next_between(fields, 0, registers - 1, "register out of range");
        s->out = next_between(fields, 0, registers - 1, "register out of range");
        s->other = next_between(fields, -1, registers - 1, "register out of range");
        s->add = next_integer(fields);
        if (!require(fields, s->out != s->x && s->out != s->other, "a step overwrites its input")) break;
        s->x_width = held[s->x], s->other_width = s->other < 0 ? 0 : held[s->other];
        size_t width = result_width(op, s->x_width, s->other_width, s->add);
        bool resizes = s->out < SCRATCH && !s->add, lacks_other = s->other >= 0 && !s->other_width;
        if (!require(fields, width && width <= MAX_SIZE && !lacks_other && (resizes || width == (size_t)held[s->out]),
                     "the shapes of the steps do not fit together"))
            break;
        held[s->out] = s->out_width = width;
        program.widths[s->out] = max(program.widths[s->out], width);
        if (op->kind == ATTENTION) at_most(&program.pages[op->attention.window > 0], op->attention.pages);
        if (op->kind == CONVOLUTION) at_most(&program.slots, op->convolution.slots);
        if (op->kind == DELTA_RULE) at_most(&program.slots, op->delta_rule.slots);
        if (op->kind == FULL_ATTENTION)
            at_most(&program.longest, op->full_attention.bias ? op->full_attention.longest : MAX_SIZE);
    }
    return program;
}

static const int32_t *read_indices(Fields *fields, int count, int least, int end, const char *message) {
    const int32_t *indices = next_memory(fields, count * sizeof *indices, READ, "indices");
    bool in_range = true;
    for (int i = 0; indices && i < count; i++) in_range &= indices[i] >= least && indices[i] < end;
    return require(fields, in_range, message) ? indices : NULL;
}

static void read_pieces(Fields *fields, Batch *batch) {
    batch->pieces = next_between(fields, 1, batch->rows, "piece count out of range");
    const int32_t *starts = batch->starts = read_indices(fields, batch->pieces + 1, 0, batch->rows + 1, "row out of range");
    batch->positions = read_indices(fields, batch->rows, 0, MAX_SIZE, "position out of range");
    if (!batch->positions) return;
    bool ordered = starts[0] == 0 && starts[batch->pieces] == batch->rows;
    for (int piece = 0; piece < batch->pieces; piece++) {
        ordered &= starts[piece] < starts[piece + 1];
        for (int row = starts[piece] + 1; row < starts[piece + 1]; row++)
            ordered &= batch->positions[row] == batch->positions[row - 1] + 1;
    }
    require(fields, ordered, "rows out of order");
}

static void require_whole_pieces(Fields *fields, const Batch *batch, int longest) {
    for (int piece = 0; require(fields, true, NULL) && piece < batch->pieces; piece++) {
        int first = batch->starts[piece], rows = batch->starts[piece + 1] - first;
        require(fields, batch->positions[first] == 0 && rows <= longest, "a piece is not whole, or too long");
    }
}

static Paging read_paging(Fields *fields, const Batch *batch, int pages) {
    int entries = next_between(fields, 1, INT32_MAX, "page table out of range");
    Paging paging = {.pages = read_indices(fields, entries, 0, pages, "page out of range")};
    const int32_t *tables = paging.tables = read_indices(fields, batch->rows, 0, entries, "table out of range");
    for (int row = 0; tables && row < batch->rows; row++) {
        bool continues = row > 0 && tables[row - 1] == tables[row];
        require(fields, batch->positions[row] / BLOCK < entries - tables[row], "position beyond its page table");
        require(fields, !continues || batch->positions[row] == batch->positions[row - 1] + 1, "rows out of order");
    }
    return paging;
}

static void read_updates(Fields *fields, Run *run) {
    int count = run->update_count = next_between(fields, 0, MAX_UPDATES, "update count out of range");
    Update *updates = allocate(fields, (count + 1) * sizeof *updates);
    run->updates = updates;
    for (Update *u = updates; updates && u < updates + count; u++) {
        u->step = next_between(fields, u > updates ? u[-1].step : 0, run->program->step_count - 1, "update out of order");
        u->first_row = next_between(fields, 0, run->batch.rows - 1, "update out of range");
        u->rows = next_between(fields, 1, run->batch.rows - u->first_row, "update out of range");
        u->reduce = next_operation(fields), u->expand = next_operation(fields);
        if (!require(fields, u->expand && u->reduce->kind <= EXPERTS && u->expand->kind <= EXPERTS,
                     "an update is two products"))
            break;
        const Step *step = &run->program->steps[u->step];
        size_t narrow = result_width(u->reduce, step->x_width, step->other_width, false);
        require(fields, narrow && result_width(u->expand, narrow, step->other_width, true) == (size_t)step->out_width,
                "the shapes of an update do not fit its step");
    }
}

Run read_run(Fields *fields) {
    static Isa usable[MAX_ISAS];
    static int usable_count;
    if (!usable_count) usable_count = find_instruction_sets(usable);
    Run run = {.isa = &usable[next_between(fields, 0, usable_count - 1, "this CPU lacks that instruction set")]};
    run.threads = next_between(fields, 1, MAX_THREADS, "thread count out of range");
    const Operation *op = next_operation(fields);
    if (!require(fields, op && op->kind == PROGRAM, "only a program runs")) return run;
    const Program *program = run.program = &op->program;

    Batch *batch = &run.batch;
    batch->rows = next_between(fields, 1, MAX_BATCH, "row count out of range");
    for (int r = 0; r < program->given_count; r++)
        run.given[r] = next_memory(fields, sizeof(float) * batch->rows * program->widths[SCRATCH + r], WRITE, "rows");
    if (program->pages[0] || program->pages[1] || program->slots || program->longest) read_pieces(fields, batch);
    if (program->longest) require_whole_pieces(fields, batch, program->longest);
    for (int windowed = 0; windowed < 2; windowed++)
        if (program->pages[windowed]) batch->paging[windowed] = read_paging(fields, batch, program->pages[windowed]);
    if (program->slots) {
        batch->reads = read_indices(fields, batch->pieces, -1, program->slots, "slot out of range");
        batch->writes = read_indices(fields, batch->rows, -1, program->slots, "slot out of range");
    }
    read_updates(fields, &run);
    return run;
}

void look_up(Fields *fields) {
    const Operation *op = next_operation(fields);
    if (!require(fields, op && op->kind == LINEAR, "only a linear operation has weights")) return;
    int rows = next_between(fields, 1, MAX_BATCH, "row count out of range");
    const int32_t *ids = read_indices(fields, rows, 0, op->linear.outputs, "id out of range");
    float *out = next_memory(fields, sizeof(float) * rows * op->linear.inputs, WRITE, "out");
    for (int row = 0; out && row < rows; row++) read_weights(&op->linear, ids[row], out + (size_t)row * op->linear.inputs);
}
