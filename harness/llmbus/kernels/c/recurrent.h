/* Layers whose cache is a state of fixed size: a short causal convolution, and the gated delta rule.
 *
 * A sequence's rows are taken one by one, in prefill as in decode. A blocked parallel form would sum in another
 * order, and so make a result depend on where its prompt was cut.
 */
#pragma once

#include "vector.h"

enum { CHANNELS = 512 /* of a convolution's task */, STRIP_VECTORS = STRIP / LANES };

static void convolve_chunk(const Convolution *op, const Call *call, int chunk, int first) {
    const Batch *batch = call->batch;
    int count = min(CHANNELS, op->channels - first), kept = op->taps - 1, read = batch->state_reads[chunk];
    float history[MAX_TAPS][CHANNELS] __attribute__((aligned(64)));
#define SLOT(slot, tap) (op->states + (slot) * history_floats(op) + (size_t)(tap) * op->channels + first)
    for (int tap = 0; tap < kept; tap++)
        for (int c = 0; c < count; c += LANES)
            store(&history[tap][c], read < 0 ? splat(0) : load_some(SLOT(read, tap) + c, count - c));

    for (int row = batch->starts[chunk]; row < batch->starts[chunk + 1]; row++) {
        const float *x = row_of(call->x, row) + op->first + first;
        for (int c = 0; c < count; c += LANES) {
            int left = count - c;
            vec input = load_some(x + c, left), sum = op->bias ? load_some(op->bias + first + c, left) : splat(0);
            if (op->gated) input *= load_some(x + 2 * op->channels + c, left);
            store(&history[kept][c], input);
            for (int tap = 0; tap <= kept; tap++) {
                vec value = load(&history[tap][c]);
                sum = multiply_add(sum, value, load_some(op->weights + (size_t)tap * op->channels + first + c, left));
                if (tap) store(&history[tap - 1][c], value);
            }
            if (op->gated) sum *= load_some(x + op->channels + c, left);
            else sum = activate(SILU, sum);
            store_some(row_of(call->out, row) + first + c, sum, left);
        }
        for (int tap = 0; tap < kept && batch->state_writes[row] >= 0; tap++)
            memcpy(SLOT(batch->state_writes[row], tap), history[tap], count * sizeof(float));
    }
#undef SLOT
}

static void convolve(Team *team, const Convolution *op, const Call *call) {
    int across = ceil_div(op->channels, CHANNELS);
    EACH_TASK(task, team, call->batch->chunks * across) convolve_chunk(op, call, task / across, task % across * CHANNELS);
}

typedef struct {
    float size, decay;
} TimeStep;

/* A step's size is the softplus of `time`. Its decay is clamped, to keep the state clear of denormals. */
INLINE TimeStep time_step(float time, float rate) {
    float size = time > 20 ? time : log1pf(expf(time));
    return (TimeStep){size, expf(fmaxf(-30, -rate * size))};
}

/* The scalars that one row of one head needs. Its query and key stay unnormalised, and are scaled by these. */
typedef struct {
    float query_scale, key_scale, overlap, decay, beta;
} Factors;
_Static_assert(sizeof(Factors) == ROW_FACTORS * sizeof(float), "scratch memory is sized for these");

static Factors factors_of(const DeltaRule *op, int head, const float *query, const float *key, const float *gates) {
    Factors f = {
        .query_scale = 1 / sqrtf((dot_product(query, query, op->key_dim) + 1e-6f) * op->key_dim),
        .key_scale = 1 / sqrtf(dot_product(key, key, op->key_dim) + 1e-6f),
        .decay = time_step(gates[op->heads + head] + op->time_bias[head], op->rates[head]).decay,
        .beta = 1 / (1 + expf(-gates[head])),
    };
    f.overlap = dot_product(query, key, op->key_dim) * f.query_scale * f.key_scale;
    return f;
}

/* Advances one strip of a state by one row. `from` and `to` may be the same. */
static void advance_strip(int depth, int columns, Factors f, const float *query, const float *key,
                          const float *value, const float *from, float *to, float *out) {
    vec recalled[STRIP_VECTORS] = {0}, read[STRIP_VECTORS] = {0}, change[STRIP_VECTORS];
    for (int k = 0; k < depth; k++)
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
            vec state = load(from + k * STRIP + v * LANES);
            recalled[v] = multiply_add(recalled[v], splat(key[k]), state);
            read[v] = multiply_add(read[v], splat(query[k]), state);
        }
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
        int left = columns - v * LANES;
        vec delta = (load_some(value + v * LANES, left) - recalled[v] * (f.decay * f.key_scale)) * f.beta;
        store_some(out + v * LANES, multiply_add(read[v] * (f.decay * f.query_scale), delta, splat(f.overlap)), left);
        change[v] = delta * f.key_scale;
    }
    for (int k = 0; k < depth; k++) {
        /* While this strip is in the cache, the next one comes from memory. */
        prefetch_lines((const char *)(from + (depth + k) * STRIP), STRIP * sizeof(float));
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
            int at = k * STRIP + v * LANES;
            store(to + at, multiply_add(load(from + at) * f.decay, splat(key[k]), change[v]));
        }
    }
}

static void delta_head(const DeltaRule *op, const Call *call, int chunk, int head) {
    const Batch *batch = call->batch;
    int first = batch->starts[chunk], end = batch->starts[chunk + 1], depth = op->key_dim, width = op->value_dim;
    int key_head = op->tiled ? head % op->key_heads : head / (op->heads / op->key_heads);
    size_t query = (size_t)key_head * depth, key = query + (size_t)op->key_heads * depth;
    size_t value = (size_t)2 * op->key_heads * depth + (size_t)head * width;
    size_t z = delta_width(op) + (size_t)head * width, gates = delta_width(op) + (size_t)op->heads * width;
    float *passing = call->own; /* It holds the strip after a row whose state is not saved. */
    Factors *factors = (Factors *)(passing + depth * STRIP);
    for (int row = first; row < end; row++) {
        const float *x = row_of(call->x, row);
        factors[row] = factors_of(op, head, x + query, x + key, row_of(call->other, row) + gates);
    }

    for (int column = 0; column < width; column += STRIP) {
#define SLOT(slot) (op->states + ((size_t)(slot) * op->heads + head) * head_floats(depth, width) + column * depth)
        const float *from = batch->state_reads[chunk] < 0 ? memset(passing, 0, depth * STRIP * sizeof(float))
                                                    : SLOT(batch->state_reads[chunk]);
        for (int row = first; row < end; row++) {
            const float *x = row_of(call->x, row);
            float *to = batch->state_writes[row] < 0 ? passing : SLOT(batch->state_writes[row]);
            advance_strip(depth, width - column, factors[row], x + query, x + key, x + value + column, from, to,
                          row_of(call->out, row) + head * width + column);
            from = to;
        }
#undef SLOT
    }

    for (int row = first; row < end; row++) {
        float *out = row_of(call->out, row) + head * width, scale = inverse_rms(out, width, op->epsilon);
        for (int i = 0; i < width; i += LANES) {
            int left = width - i;
            vec gates = activate(SILU, load_some(row_of(call->other, row) + z + i, left));
            store_some(out + i, load_some(out + i, left) * scale * load_some(op->norm + i, left) * gates, left);
        }
    }
}

static void delta_rule(Team *team, const DeltaRule *op, const Call *call) {
    /* Tasks go head by head, so that each thread gets a part of a long chunk. */
    int chunks = call->batch->chunks;
    EACH_TASK(task, team, op->heads * chunks) delta_head(op, call, task % chunks, task / chunks);
}
