/* Runs a program on a team of threads. A whole forward pass is one OpenMP parallel region. */
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

static size_t larger(size_t a, size_t b) { return a > b ? a : b; }

/* The scratch memory of a run, in floats: for all threads, for each thread, and for a LoRA's shrunk rows. */
typedef struct {
    size_t shared, own, shrunk;
} Scratch;

static void allow_for(Scratch *scratch, const Operation *op, int rows, int longest) {
    size_t shared = 0, own = 0;
    if (op->kind == LINEAR) shared = operand_floats(op->linear.inputs, rows);
    if (op->kind == EXPERTS) shared = experts_scratch(&op->experts, rows);
    if (op->kind == ATTENTION) own = attention_scratch(op->attention.head_dim, longest);
    if (op->kind == ENCODER_ATTENTION) own = encoder_attention_scratch(op->encoder_attention.head_dim, longest);
    if (op->kind == DELTA_RULE) own = recurrent_scratch(op->delta_rule.key_dim, rows);
    if (op->kind == SELECTIVE_SCAN) own = recurrent_scratch(op->selective_scan.state_dim, rows);
    scratch->shared = larger(scratch->shared, whole_lines(shared));
    scratch->own = larger(scratch->own, whole_lines(own));
}

static Scratch scratch_for(const Run *run) {
    Scratch scratch = {0};
    int rows = run->batch.rows, longest = 0;
    for (int row = 0; run->batch.positions && row < rows; row++)
        longest = max(longest, run->batch.positions[row] + 1);
    for (int s = 0; s < run->program->instruction_count; s++)
        allow_for(&scratch, run->program->instructions[s].op, rows, longest);
    for (const LoraUpdate *u = run->updates; u < run->updates + run->update_count; u++) {
        allow_for(&scratch, u->shrink, u->rows, longest);
        allow_for(&scratch, u->expand, u->rows, longest);
        scratch.shrunk = larger(scratch.shrunk, whole_lines(u->rows * matmul_width(u->shrink)));
    }
    return scratch;
}

static void perform(Team *team, const Isa *isa, const Operation *op, const Call *call) {
    switch (op->kind) {
    case LINEAR: run_linear(team, isa, &op->linear, call); break;
    case EXPERTS: run_experts(team, isa, &op->experts, call); break;
    case ROUTER: route(team, &op->router, call); break;
    case COMBINE: combine(team, &op->combine, call); break;
    case ATTENTION: isa->floats->attend(team, &op->attention, call); break;
    case CONVOLUTION: isa->floats->convolve(team, &op->convolution, call); break;
    case DELTA_RULE: isa->floats->delta_rule(team, &op->delta_rule, call); break;
    case SELECTIVE_SCAN: isa->floats->selective_scan(team, &op->selective_scan, call); break;
    case SCALED_NORM: scaled_norm(team, &op->scaled_norm, call); break;
    case GATE: gate(team, &op->gate, call); break;
    case LAYER_NORM: isa->floats->layer_norm(team, &op->layer_norm, call); break;
    case ENCODER_ATTENTION: isa->floats->encoder_attention(team, &op->encoder_attention, call); break;
    case PROGRAM: break; /* No instruction holds a program. */
    }
}

static Rows from_row(Rows rows, int row) { return (Rows){rows.data ? row_of(rows, row) : NULL, rows.width}; }

static void apply_lora(Team *team, const Isa *isa, const LoraUpdate *u, Call call, float *shrunk) {
    Rows narrow = {shrunk, matmul_width(u->shrink)}, out = from_row(call.out, u->first_row);
    call.rows = u->rows;
    call.other = from_row(call.other, u->first_row);
    call.x = from_row(call.x, u->first_row), call.out = narrow, call.add = false;
    perform(team, isa, u->shrink, &call);
    call.x = narrow, call.out = out, call.add = true;
    perform(team, isa, u->expand, &call);
}

/* Every thread of the team runs this loop over the instructions. */
static void run_instructions(Team *team, const Run *run, float *const *registers, Call call, float *shrunk) {
    const LoraUpdate *update = run->updates, *end = update + run->update_count;
    for (int s = 0; s < run->program->instruction_count; s++) {
        const Instruction *instruction = &run->program->instructions[s];
        call.x = (Rows){registers[instruction->x], instruction->x_width};
        call.other = (Rows){instruction->other < 0 ? NULL : registers[instruction->other], instruction->other_width};
        call.out = (Rows){registers[instruction->out], instruction->out_width};
        call.add = instruction->add;
        perform(team, run->isa, instruction->op, &call);
        for (; update < end && update->instruction == s; update++) apply_lora(team, run->isa, update, call, shrunk);
    }
}

bool run_program(const Run *run) {
    const Program *program = run->program;
    int threads = run->threads;
    size_t rows = run->batch.rows;
    Scratch scratch = scratch_for(run);
    size_t floats = scratch.shared + scratch.shrunk + threads * scratch.own;
    for (int r = 0; r < SCRATCH; r++) floats += whole_lines(rows * program->widths[r]);
    float *memory = aligned_alloc(64, whole_lines(floats + 1) * sizeof(float)), *next = memory;
    if (!memory) return false;

    float *registers[SCRATCH + MAX_GIVEN];
    for (int r = 0; r < SCRATCH; r++) {
        registers[r] = next;
        next += whole_lines(rows * program->widths[r]);
    }
    memcpy(registers + SCRATCH, run->given, sizeof run->given);
    float *shared = next, *shrunk = shared + scratch.shared, *own = shrunk + scratch.shrunk;

    Counter done = {0}, taken[threads];
    memset(taken, 0, sizeof taken);
#pragma omp parallel num_threads(threads)
    {
        Team team = {&done, taken, threads, .self = omp_get_thread_num()};
        Call call = {.rows = rows, .batch = &run->batch, .shared = shared, .own = own + team.self * scratch.own};
        run_instructions(&team, run, registers, call, shrunk);
    }
    free(memory);
    return true;
}
