/* Divides matmuls among the threads: those of all rows with one matrix, and those of each row with its experts. */
#include <string.h>

#include "kernels.h"

static const MatmulKernel *kernel_for(const Isa *isa, const Part *part) {
    return is_float(part->format) || part->format == FP8 ? &isa->floats->matmul : isa->integers;
}

void run_linear(Team *team, const Isa *isa, const Linear *op, const Call *call) {
    for (const Part *part = op->parts; part < op->parts + op->part_count; part++) {
        const MatmulKernel *kernel = kernel_for(isa, part);
        Matmul matmul = {op, part, call->out.data, NULL, call->rows, call->add, call->shared};
        EACH_OF_ROWS(row, team, call->rows) kernel->prepare(&matmul, row, row_of(call->x, row));
        int tasks = kernel->tasks(&matmul);
        EACH_TASK(task, team, tasks) kernel->multiply(&matmul, task);
    }
}

/* A pick is one row's choice of one expert. An expert's picks form a group, so that its weights are read once. */
typedef struct {
    int32_t count;
    int32_t experts[MAX_EXPERTS], starts[MAX_EXPERTS + 1]; /* of each group */
    int32_t picks[];                                       /* group by group */
} Groups;

static size_t groups_floats(int picks) { return whole_lines(sizeof(Groups) / sizeof(float) + picks); }

size_t experts_scratch(const Experts *op, int rows) {
    int picks = rows * op->top_k;
    return groups_floats(picks) + operand_floats(op->linears[0]->inputs, picks + min(picks, op->count) * MAX_ROWS);
}

static int expert_of(const Experts *op, Rows routing, int pick) {
    float expert = row_of(routing, pick / op->top_k)[pick % op->top_k];
    /* The routing is computed data, so the boundary has not checked it. */
    return expert >= 0 && expert < op->count ? expert : 0;
}

static void sort_picks(const Experts *op, Rows routing, int picks, Groups *groups) {
    int32_t next[MAX_EXPERTS];
    memset(next, 0, op->count * sizeof *next);
    for (int pick = 0; pick < picks; pick++) next[expert_of(op, routing, pick)]++;
    groups->count = groups->starts[0] = 0;
    for (int expert = 0; expert < op->count; expert++) {
        if (!next[expert]) continue;
        int group = groups->count++;
        groups->experts[group] = expert;
        groups->starts[group + 1] = groups->starts[group] + next[expert];
        next[expert] = groups->starts[group];
    }
    for (int pick = 0; pick < picks; pick++) groups->picks[next[expert_of(op, routing, pick)]++] = pick;
}

static Matmul matmul_of(const Experts *op, const Call *call, int part, int group) {
    const Groups *groups = (const Groups *)call->shared;
    const Linear *linear = op->linears[groups->experts[group]];
    int first = groups->starts[group];
    float *operands = call->shared + groups_floats(call->rows * op->top_k);
    operands += (size_t)(first + group * MAX_ROWS) * blocks(linear->inputs) * BLOCK;
    return (Matmul){linear,    &linear->parts[part], call->out.data, groups->picks + first,
                     groups->starts[group + 1] - first, call->add, operands};
}

/* Deals `count` items to `tasks` tasks, and loops over the items of one task. A phase's number of tasks must not
 * depend on computed data, which a thread that is late would find overwritten. */
#define EACH_OF_SHARE(item, count, task, tasks) \
    for (int item = (int64_t)(count) * (task) / (tasks); item < (int64_t)(count) * ((task) + 1) / (tasks); item++)

void run_experts(Team *team, const Isa *isa, const Experts *op, const Call *call) {
    Groups *sorted = (Groups *)call->shared;
    const Linear *shape = op->linears[0];
    int picks = call->rows * op->top_k, most_groups = min(picks, op->count);
    int picks_an_input = call->x.width == input_width(shape) ? op->top_k : 1;
    EACH_TASK(task, team, 1) sort_picks(op, call->other, picks, sorted);

    for (int part = 0; part < shape->part_count; part++) {
        EACH_TASK(task, team, most_groups) EACH_OF_SHARE(group, sorted->count, task, most_groups) {
            Matmul matmul = matmul_of(op, call, part, group);
            for (int row = 0; row < matmul.rows; row++) {
                const float *x = call->x.data + matmul.places[row] / picks_an_input * input_width(shape);
                kernel_for(isa, matmul.part)->prepare(&matmul, row, x);
            }
        }
        int strips = groups(shape->parts[part].outputs), tasks = most_groups * strips;
        EACH_TASK(task, team, tasks) EACH_OF_SHARE(strip, sorted->count * strips, task, tasks) {
            Matmul matmul = matmul_of(op, call, part, strip / strips);
            const MatmulKernel *kernel = kernel_for(isa, matmul.part);
            int count = kernel->tasks(&matmul);
            EACH_OF_SHARE(own, count, strip % strips, strips) kernel->multiply(&matmul, own);
        }
    }
}
