/* The kernels as a program, for a CPU that has no Python here. `remote.py` is the other end.
 *
 * Each argument comes on standard input as its length and its bytes, and gets an allocation of just
 * that size, so that AddressSanitizer sees any step outside it.
 */
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

static void *held[32];
static int held_count;

static void *hold(size_t bytes) { return held[held_count++] = bytes ? malloc(bytes) : NULL; }

static void *receive(void) {
    int64_t bytes;
    if (fread(&bytes, sizeof bytes, 1, stdin) != 1) exit(0);
    void *data = hold(bytes);
    if (bytes && fread(data, bytes, 1, stdin) != 1) exit(1);
    return data;
}

static int number(void) { return *(int32_t *)receive(); }
static float real(void) { return *(float *)receive(); }

static Linear receive_linear(void) {
    Linear op = {.part_count = number()};
    for (Part *part = op.parts; part < op.parts + op.part_count; part++) {
        part->format = number();
        part->first_output = op.outputs;
        op.outputs += part->outputs = number();
        part->panels = receive();
    }
    op.bias = receive(), op.norm = receive();
    op.epsilon = real(), op.inputs = number(), op.gated = number();
    return op;
}

static void linear(const Isa *isa) {
    Linear op = receive_linear();
    float *x = receive();
    int rows = number();
    size_t bytes = sizeof(float) * rows * op.outputs;
    float *out = hold(bytes);
    run_linear(isa, 2, &op, x, out, rows);
    fwrite(out, bytes, 1, stdout);
}

static void look_up(void) {
    Linear op = receive_linear();
    float *out = hold(sizeof(float) * op.inputs);
    read_weights(&op, number(), out);
    fwrite(out, sizeof(float), op.inputs, stdout);
}

static void attend(const Isa *isa) {
    Attention op;
    op.cache = receive(), op.query_norm = receive(), op.key_norm = receive();
    op.epsilon = real(), op.scale = real();
    op.heads = number(), op.kv_heads = number(), op.head_dim = number(), op.pages = number();
    op.format = number();
    Batch batch = {.rows = number()};
    batch.positions = receive(), batch.tables = receive(), batch.pages = receive();
    batch.cos = receive(), batch.sin = receive();
    size_t bytes = sizeof(float) * batch.rows * op.heads * op.head_dim;
    float *qkv = receive(), *out = hold(bytes);
    run_attention(isa, 2, &op, &batch, qkv, out);
    fwrite(out, bytes, 1, stdout);
    fwrite(op.cache, page_bytes(&op), op.pages, stdout);
}

int main(void) {
    Isa usable[MAX_ISAS];
    int count = find_instruction_sets(usable);
    for (int i = 0; i < count; i++) printf("%s%c", usable[i].name, i + 1 < count ? ' ' : '\n');
    for (;;) {
        fflush(stdout);
        int call = number();
        if (call == 0) linear(&usable[number()]);
        else if (call == 1) attend(&usable[number()]);
        else look_up();
        while (held_count) free(held[--held_count]);
    }
}
