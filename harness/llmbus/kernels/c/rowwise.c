/* The operations that pass over a row once or twice. They cost too little to need wider vectors. */
#define LANES 4
#include "vector.h"

INLINE void write_row(const Call *call, float *to, vec value, int left, float after) {
    if (call->add) value += load_some(to, left);
    store_some(to, value * after, left);
}

void scaled_norm(Team *team, const ScaledNorm *op, const Call *call) {
    int width = op->norm ? op->norm_width : (int)call->x.width;
    EACH_TASK(row, team, call->rows)
        for (size_t first = 0; first < call->x.width; first += width) {
            const float *x = row_of(call->x, row) + first;
            float scale = op->scale * (op->norm ? inverse_rms(x, width, op->epsilon) : 1);
            for (int i = 0; i < width; i += LANES) {
                vec value = load_some(x + i, width - i) * scale;
                if (op->norm) value *= load_some(op->norm + i, width - i);
                write_row(call, row_of(call->out, row) + first + i, value, width - i, op->after);
            }
        }
}

void gate(Team *team, const Gate *op, const Call *call) {
    EACH_TASK(row, team, call->rows) {
        const float *x = row_of(call->x, row), *other = row_of(call->other, row) + op->first;
        for (int i = 0; i < op->width; i += LANES) {
            int left = op->width - i;
            vec gates = call->x.width == 1 ? splat(*x) : load_some(x + i, left);
            write_row(call, row_of(call->out, row) + i, gated_unit(op->activation, gates, load_some(other + i, left)), left, 1);
        }
    }
}

static void score_experts(const Router *op, const float *logits, float *scores) {
    float peak = -INFINITY, total = 0;
    for (int e = 0; e < op->experts; e++) peak = logits[e] > peak ? logits[e] : peak;
    for (int e = 0; e < op->experts; e += LANES) {
        vec logit = load_some(logits + e, op->experts - e);
        store_some(scores + e, op->sigmoid ? activate(SIGMOID, logit) : exp_clamped(logit - peak), op->experts - e);
    }
    for (int e = 0; e < op->experts; e++) total += scores[e];
    for (int e = 0; e < op->experts && !op->sigmoid; e++) scores[e] /= total;
}

/* Writes the indices of the `wanted` highest ranks, the highest first. Few ranks enter the list, so one pass is enough. */
static void find_best(const float *ranks, int count, int wanted, int *best) {
    for (int i = 0; i < count; i++) {
        if (i >= wanted && !(ranks[i] > ranks[best[wanted - 1]])) continue;
        int place = min(i, wanted - 1);
        for (; place > 0 && ranks[i] > ranks[best[place - 1]]; place--) best[place] = best[place - 1];
        best[place] = i;
    }
}

static void drop_worse_groups(const Router *op, float *ranks) {
    float of_groups[MAX_EXPERTS];
    int size = op->experts / op->groups, order[MAX_EXPERTS];
    for (int g = 0; g < op->groups; g++) {
        find_best(ranks + g * size, size, 2, order);
        of_groups[g] = ranks[g * size + order[0]] + ranks[g * size + order[1]];
    }
    find_best(of_groups, op->groups, op->groups, order);
    for (int g = op->top_groups; g < op->groups; g++)
        for (int e = 0; e < size; e++) ranks[order[g] * size + e] = -INFINITY;
}

void route(Team *team, const Router *op, const Call *call) {
    EACH_TASK(row, team, call->rows) {
        float scores[MAX_EXPERTS], ranks[MAX_EXPERTS], total = op->epsilon;
        float *experts = row_of(call->out, row), *weights = experts + op->top_k;
        score_experts(op, row_of(call->x, row), scores);
        for (int e = 0; e < op->experts; e++) ranks[e] = scores[e] + (op->bias ? op->bias[e] : 0);
        if (op->top_groups < op->groups) drop_worse_groups(op, ranks);
        int best[MAX_EXPERTS];
        find_best(ranks, op->experts, op->top_k, best);
        for (int c = 0; c < op->top_k; c++) {
            experts[c] = best[c];
            total += weights[c] = scores[best[c]];
        }
        for (int c = 0; c < op->top_k; c++)
            weights[c] *= op->scale / (op->normalises ? total : 1) * (op->scales ? op->scales[best[c]] : 1);
    }
}

void combine(Team *team, const Combine *op, const Call *call) {
    int width = call->out.width;
    EACH_TASK(row, team, call->rows) {
        const float *x = row_of(call->x, row), *weights = row_of(call->other, row) + op->top_k;
        for (int i = 0; i < width; i += LANES) {
            vec sum = {0};
            for (int c = 0; c < op->top_k; c++) sum += weights[c] * load_some(x + c * width + i, width - i);
            write_row(call, row_of(call->out, row) + i, sum, width - i, 1);
        }
    }
}
