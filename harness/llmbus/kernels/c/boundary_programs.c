/* Reads a program and checks that its instructions fit together. Reads a run of a program (the batch, its block
 * tables and its LoRA updates) and checks that every index is in range. See boundary.h. */
#include "boundary.h"

enum { MAX_INSTRUCTIONS = 1 << 17, MAX_BATCH = 1 << 16, MAX_THREADS = 1024, MAX_UPDATES = 1 << 22 };

/* Says whether rows of this width can be a rotation for such heads. A width of 0 means that there is no RoPE. */
static bool rotates(size_t width, size_t head_dim) { return width == 0 || (width % 2 && width <= head_dim + 1); }

/* Returns the width of the rows that `op` makes of inputs of these widths, or 0 if it cannot take them. */
static size_t result_width(const Operation *op, size_t x, size_t other, bool add) {
    switch (op->kind) {
    case LINEAR: return x == input_width(&op->linear) ? matmul_width(op) : 0;
    case EXPERTS: {
        size_t inputs = input_width(op->experts.linears[0]), top_k = op->experts.top_k;
        return (x == inputs || x == top_k * inputs) && other == 2 * top_k ? matmul_width(op) : 0;
    }
    case ROUTER: return !add && x == (size_t)op->router.experts ? 2 * op->router.top_k : 0;
    case COMBINE: {
        size_t top_k = op->combine.top_k;
        return x % top_k == 0 && other == 2 * top_k ? x / top_k : 0;
    }
    case ATTENTION: {
        const Attention *a = &op->attention;
        bool fits = x == query_width(a) + (size_t)a->kv_inputs * a->kv_heads * a->head_dim;
        return !add && rotates(other, a->head_dim) && fits ? a->heads * a->head_dim : 0;
    }
    case CONVOLUTION: {
        size_t channels = op->convolution.channels;
        return !add && x >= op->convolution.first + channels * (op->convolution.gated ? 3 : 1) ? channels : 0;
    }
    case DELTA_RULE: {
        const DeltaRule *d = &op->delta_rule;
        bool fits = x == delta_width(d) && other == x + (size_t)d->heads * (d->value_dim + 2);
        return !add && fits ? d->heads * d->value_dim : 0;
    }
    case SELECTIVE_SCAN: {
        const SelectiveScan *s = &op->selective_scan;
        return !add && x == scan_inputs(s) && other == scan_outputs(s) + x + s->heads ? scan_outputs(s) : 0;
    }
    case SCALED_NORM: return x % op->scaled_norm.norm_width ? 0 : x;
    case GATE: {
        size_t width = op->gate.width;
        return (x == 1 || x == width) && other >= op->gate.first + width ? width : 0;
    }
    case LAYER_NORM: return !add && x == (size_t)op->layer_norm.width ? x : 0;
    case ENCODER_ATTENTION: {
        const EncoderAttention *a = &op->encoder_attention;
        return !add && rotates(other, a->head_dim) && x == (size_t)3 * a->heads * a->head_dim ? x / 3 : 0;
    }
    case PROGRAM: break;
    }
    return 0;
}

/* Lowers `*limit` to `count`. A limit of 0 has not been set yet. */
static void at_most(int *limit, int count) { *limit = *limit ? min(*limit, count) : count; }

static Program read_program(Fields *fields) {
    Program program = {.given_count = next_between(fields, 1, MAX_GIVEN, "register count out of range")};
    int registers = SCRATCH + program.given_count, held[SCRATCH + MAX_GIVEN] = {0};
    for (int r = SCRATCH; r < registers; r++)
        held[r] = program.widths[r] = next_between(fields, 1, MAX_SIZE, "width out of range");
    program.instruction_count = next_between(fields, 1, MAX_INSTRUCTIONS, "instruction count out of range");
    Instruction *instructions = allocate(fields, program.instruction_count * sizeof *instructions);
    program.instructions = instructions;

    for (Instruction *s = instructions; instructions && s < instructions + program.instruction_count; s++) {
        const Operation *op = s->op = next_operation(fields);
        s->x = next_between(fields, 0, registers - 1, "register out of range");
        s->out = next_between(fields, 0, registers - 1, "register out of range");
        s->other = next_between(fields, -1, registers - 1, "register out of range");
        s->add = next_integer(fields);
        if (!require(fields, s->out != s->x && s->out != s->other, "an instruction overwrites its input")) break;
        s->x_width = held[s->x], s->other_width = s->other < 0 ? 0 : held[s->other];
        size_t width = result_width(op, s->x_width, s->other_width, s->add);
        bool resizes = s->out < SCRATCH && !s->add, lacks_other = s->other >= 0 && !s->other_width;
        if (!require(fields, width && width <= MAX_SIZE && !lacks_other && (resizes || width == (size_t)held[s->out]),
                     "the shapes of the instructions do not fit together"))
            break;
        held[s->out] = s->out_width = width;
        program.widths[s->out] = max(program.widths[s->out], width);
        if (op->kind == ATTENTION) at_most(&program.pages[op->attention.window > 0], op->attention.pages);
        if (op->kind == CONVOLUTION) at_most(&program.slots, op->convolution.slots);
        if (op->kind == DELTA_RULE) at_most(&program.slots, op->delta_rule.slots);
        if (op->kind == SELECTIVE_SCAN) at_most(&program.slots, op->selective_scan.slots);
        if (op->kind == ENCODER_ATTENTION)
            at_most(&program.longest, op->encoder_attention.bias ? op->encoder_attention.longest : MAX_SIZE);
    }
    return program;
}

Operation read_operation(Fields *fields) {
    Kind kind = next_between(fields, 0, PROGRAM, "kind out of range");
    if (kind != PROGRAM) return read_single_operation(fields, kind);
    return (Operation){.kind = PROGRAM, .program = read_program(fields)};
}

static const int32_t *read_indices(Fields *fields, int count, int least, int end, const char *message) {
    const int32_t *indices = next_memory(fields, count * sizeof *indices, READ, "indices");
    bool in_range = true;
    for (int i = 0; indices && i < count; i++) in_range &= indices[i] >= least && indices[i] < end;
    return require(fields, in_range, message) ? indices : NULL;
}

static void read_chunks(Fields *fields, Batch *batch) {
    batch->chunks = next_between(fields, 1, batch->rows, "chunk count out of range");
    const int32_t *starts = batch->starts = read_indices(fields, batch->chunks + 1, 0, batch->rows + 1, "row out of range");
    batch->positions = read_indices(fields, batch->rows, 0, MAX_SIZE, "position out of range");
    batch->last_seen = read_indices(fields, batch->rows, 0, MAX_SIZE, "position out of range");
    const int32_t *last_seen = batch->last_seen;
    if (!last_seen) return;
    bool ordered = starts[0] == 0 && starts[batch->chunks] == batch->rows;
    for (int chunk = 0; chunk < batch->chunks; chunk++) {
        ordered &= starts[chunk] < starts[chunk + 1];
        for (int row = starts[chunk] + 1; row < starts[chunk + 1]; row++)
            ordered &= batch->positions[row] == batch->positions[row - 1] + 1;
    }
    if (!require(fields, ordered, "rows out of order")) return;
    /* A row sees itself, no less than the row before it, and nothing past its chunk. */
    bool within = true;
    for (int chunk = 0; chunk < batch->chunks; chunk++)
        for (int row = starts[chunk], last = starts[chunk + 1] - 1; row <= last; row++) {
            int most = row < last ? last_seen[row + 1] : batch->positions[row];
            within &= last_seen[row] >= batch->positions[row] && last_seen[row] <= most;
        }
    require(fields, within, "a row sees beyond its chunk, or less than it must");
}

static void require_whole_texts(Fields *fields, const Batch *batch, int longest) {
    for (int chunk = 0; require(fields, true, NULL) && chunk < batch->chunks; chunk++) {
        int first = batch->starts[chunk], rows = batch->starts[chunk + 1] - first;
        require(fields, batch->positions[first] == 0 && rows <= longest, "a chunk is not whole, or too long");
    }
}

static BlockTables read_block_tables(Fields *fields, const Batch *batch, int pages) {
    int entries = next_between(fields, 1, INT32_MAX, "page table out of range");
    BlockTables block_tables = {.pages = read_indices(fields, entries, 0, pages, "page out of range")};
    const int32_t *tables = block_tables.tables = read_indices(fields, batch->rows, 0, entries, "table out of range");
    for (int row = 0; tables && row < batch->rows; row++) {
        bool continues = row > 0 && tables[row - 1] == tables[row];
        require(fields, batch->last_seen[row] / BLOCK < entries - tables[row], "position beyond its page table");
        require(fields, !continues || batch->positions[row] == batch->positions[row - 1] + 1, "rows out of order");
    }
    return block_tables;
}

static void read_updates(Fields *fields, Run *run) {
    int count = run->update_count = next_between(fields, 0, MAX_UPDATES, "update count out of range");
    LoraUpdate *updates = allocate(fields, (count + 1) * sizeof *updates);
    run->updates = updates;
    for (LoraUpdate *u = updates; updates && u < updates + count; u++) {
        int earliest = u > updates ? u[-1].instruction : 0;
        u->instruction = next_between(fields, earliest, run->program->instruction_count - 1, "update out of order");
        u->first_row = next_between(fields, 0, run->batch.rows - 1, "update out of range");
        u->rows = next_between(fields, 1, run->batch.rows - u->first_row, "update out of range");
        u->shrink = next_operation(fields), u->expand = next_operation(fields);
        if (!require(fields, u->expand && u->shrink->kind <= EXPERTS && u->expand->kind <= EXPERTS,
                     "an update is two matmuls"))
            break;
        const Instruction *instruction = &run->program->instructions[u->instruction];
        size_t narrow = result_width(u->shrink, instruction->x_width, instruction->other_width, false);
        require(fields,
                narrow && result_width(u->expand, narrow, instruction->other_width, true) == (size_t)instruction->out_width,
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
    if (program->pages[0] || program->pages[1] || program->slots || program->longest) read_chunks(fields, batch);
    if (program->longest) require_whole_texts(fields, batch, program->longest);
    for (int windowed = 0; windowed < 2; windowed++)
        if (program->pages[windowed])
            batch->block_tables[windowed] = read_block_tables(fields, batch, program->pages[windowed]);
    if (program->slots) {
        batch->state_reads = read_indices(fields, batch->chunks, -1, program->slots, "slot out of range");
        batch->state_writes = read_indices(fields, batch->rows, -1, program->slots, "slot out of range");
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
