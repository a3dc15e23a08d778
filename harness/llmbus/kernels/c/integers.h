/* The matmul for quantized weights, against activations that are quantized to 8 bits on the fly.
 *
 * A group of weights is unpacked into registers once, and is then multiplied with all rows. The sums within a group
 * are exact. Each integers_*.c compiles this file for one instruction set: it says how many VECTORS of columns its
 * registers hold, and defines `dot`.
 */
#pragma once

#include "panels.h"
#include "matmul.h"

/* TILE rows are summed side by side, on CPUs where one row alone would leave the core waiting. */
#ifndef TILE
#define TILE 1
#endif

enum { BAND = 64 /* rows whose sums stay in the L1 cache */, PREFETCH_BYTES = 12 << 10, STRETCH = 16 * GROUP };

/* 32 quantized activations of one row. Their scale comes from them alone, so no row depends on another. */
typedef struct {
    int32_t quads[QUADS];
    union {
        int32_t start[2];   /* -centre times the sum of its codes; for each half, if they have scales.
                             * If narrow, the second is two of 16 bits, for the two sides of its quads. */
        float half_sums[2]; /* `sum` for each half, if they have offsets. Such a format has no centre. */
    };
    float scale;
    float sum; /* The sum of the activations, which a format's offset multiplies. */
} Operand;

/* Adds to each row's sums the dot product of its activations with the codes, over `quads` quads from `first` on. */
INLINE void dot(ints *sums, const bits *codes, const Operand *x, int rows, int first, int quads, Layout layout);

#define EACH_ROW UNROLL for (int r = 0; r < rows; r++)

INLINE void quantize_group(Layout layout, const vec values[GROUP / LANES], Operand *to) {
    vec most = splat(1e-30f), poison = {0}, totals[2] = {0};
    UNROLL for (int v = 0; v < GROUP / LANES; v++) {
        most = larger(most, magnitude(values[v]));
        poison += values[v] * 0; /* A NaN has no code, so it travels in the scale. */
    }
    float peak = max_lanes(most) + sum_lanes(poison), inverse = 127 / peak;
    UNROLL for (int v = 0; v < GROUP / LANES; v++) {
        vec shifted = values[v] * inverse + ROUNDER;
        store_low_bytes((char *)to->quads + v * LANES, (ints)shifted);
        totals[layout.halved && v * LANES >= GROUP / 2] += shifted - ROUNDER;
    }
    to->scale = peak / 127;
    to->sum = sum_lanes(totals[0]) * to->scale;
    UNROLL for (int half = 0; half <= layout.halved; half++) {
        if (layout.halved && layout.offset) to->half_sums[half] = sum_lanes(totals[half]) * to->scale;
        else to->start[half] = sum_lanes(totals[half]) * -centre(layout);
    }
}

/* A side of a quad is its first two values or its last two. Gives each lane the sum of its side over all quads. */
INLINE vec sum_sides(vec pairs) {
    UNROLL for (int distance = LANES / 2; distance > 2; distance /= 2) pairs += swapped(pairs, distance);
    return pairs;
}

/* Quantizes a group for Q8_N. The scale is chosen so that the sizes of a pair's codes sum to at most 128, and those
 * of a side to at most 255, even if all are rounded up. */
INLINE void quantize_narrowly(const vec values[GROUP / LANES], Operand *to) {
    vec most = splat(1e-30f), sizes = {0}, codes = {0};
    UNROLL for (int v = 0; v < GROUP / LANES; v++) {
        vec pairs = magnitude(values[v]) + swapped(magnitude(values[v]), 1);
        most = larger(most, pairs);
        sizes += pairs;
    }
    sizes = sum_sides(sizes);
    float poison = (sizes[0] + sizes[2]) * 0;
    float scale = max_lanes(larger(most * (1.f / 127), sizes * (1.f / 247))) + poison, inverse = 1 / scale;
    UNROLL for (int v = 0; v < GROUP / LANES; v++) {
        vec shifted = values[v] * inverse + ROUNDER;
        store_low_bytes((char *)to->quads + v * LANES, (ints)shifted);
        codes += shifted - ROUNDER;
    }
    ints starts = __builtin_convertvector(sum_sides(codes + swapped(codes, 1)) * -128, ints);
    to->scale = scale;
    to->start[0] = (uint32_t)starts[0] + starts[2];
    to->start[1] = (uint16_t)starts[0] | (uint32_t)starts[2] << 16;
}

/* Quantizes one row. Operands lie [band][group][row of the band], in the order that they are read. */
INLINE void quantize_row(Layout layout, const Matmul *matmul, int row, const float *x) {
    const Linear copy = *matmul->op, *op = &copy; /* The compiler knows that no store can change a copy. */
    int depth = groups(op->inputs), first = row / BAND * BAND, count = min(BAND, matmul->rows - first);
    Operand *to = (Operand *)matmul->operands + (size_t)first * depth + row % BAND;
    float scale = norm_scale(op, x);
    /* It takes a stretch at a time, in two loops: one long chain of latencies would leave the core idle. */
    for (int start = 0; start < op->inputs; start += STRETCH) {
        vec values[STRETCH / LANES];
        int k = 0, left = min(STRETCH, op->inputs - start);
        for (; k + LANES <= left; k += LANES) values[k / LANES] = activated(op, x, scale, start + k, LANES);
        for (; k < groups(left) * GROUP; k += LANES) values[k / LANES] = activated(op, x, scale, start + k, left - k);
        for (k = 0; k < left; k += GROUP, to += count) {
            if (layout.narrow) quantize_narrowly(values + k / LANES, to);
            else quantize_group(layout, values + k / LANES, to);
        }
    }
}

/* Adds one group to the sums of `rows` rows. `sums` points at one vector of columns of the first row. */
INLINE void add_group(Layout layout, const Unpacked *w, const Operand *x, int rows, vec *sums) {
    int quads = layout.halved ? QUADS / 2 : QUADS;
    vec scaled[TILE];
    UNROLL for (int half = 0; half <= layout.halved; half++) {
        ints totals[TILE];
        EACH_ROW totals[r] = (ints){0} + (centre(layout) ? x[r].start[half] : 0);
        dot(totals, w->codes, x, rows, half * quads, quads, layout);
        EACH_ROW {
            vec total = to_floats(totals[r]);
            if (half) scaled[r] = multiply_add(scaled[r], total, w->scales[1]);
            else scaled[r] = total * w->scales[0];
        }
    }
    EACH_ROW {
        vec *sum = sums + r * (GROUP / LANES);
        if (layout.offset) UNROLL for (int half = 0; half <= layout.halved; half++)
            *sum = multiply_add(*sum, w->offsets[half], splat(layout.halved ? x[r].half_sums[half] : x[r].sum));
        *sum = multiply_add(*sum, scaled[r], splat(x[r].scale));
    }
}

INLINE void multiply_panel(Layout layout, const char *panel, int inputs, const Operand *x, int rows,
                           vec sums[][GROUP / LANES]) {
    const char *group = panel + headers_bytes(layout, inputs);
    for (int g = 0; g < groups(inputs); g++, group += group_bytes(layout), x += rows) {
        prefetch_lines(group + PREFETCH_BYTES, group_bytes(layout));
        const char *header = panel + header_of(layout, g);
        for (int first = 0; first < GROUP / LANES; first += VECTORS) {
            Unpacked w[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; v++) w[v] = unpack(layout, header, group, (first + v) * LANES);
            int r = 0;
            for (; TILE > 1 && r + TILE <= rows; r += TILE)
                UNROLL for (int v = 0; v < VECTORS; v++) add_group(layout, &w[v], x + r, TILE, &sums[r][first + v]);
            for (; r < rows; r++)
                UNROLL for (int v = 0; v < VECTORS; v++) add_group(layout, &w[v], x + r, 1, &sums[r][first + v]);
        }
    }
}

INLINE void multiply_as(Format format, const Matmul *matmul, int panel) {
    int inputs = matmul->op->inputs;
    const char *weights = matmul->part->panels + panel * panel_bytes(format, inputs);
    for (int first = 0; first < matmul->rows; first += BAND) {
        vec sums[BAND][GROUP / LANES] __attribute__((aligned(64)));
        int rows = min(BAND, matmul->rows - first);
        const Operand *x = (const Operand *)matmul->operands + (size_t)first * groups(inputs);
        memset(sums, 0, rows * sizeof *sums);
        prefetch_results(matmul, first, rows, panel * GROUP, GROUP);
        multiply_panel(LAYOUTS[format], weights, inputs, x, rows, sums);
        for (int c = 0; c < GROUP; c += LANES)
            write_results(matmul, first, rows, panel * GROUP + c, (const float *)sums + c, GROUP);
    }
}

/* Each format gets its own copy of the loops, in which its layout is constant. */
#define BY_FORMAT(CASE) switch (matmul->part->format) { EACH_INTEGER_FORMAT(CASE) default: break; }

static void prepare(const Matmul *matmul, int row, const float *x) {
#define PREPARE(format) case format: quantize_row(LAYOUTS[format], matmul, row, x); break;
    BY_FORMAT(PREPARE)
}

static int count_panels(const Matmul *matmul) { return groups(matmul->part->outputs); }

static void multiply(const Matmul *given, int panel) {
    const Matmul copy = *given, *matmul = &copy; /* The compiler knows that no store can change a copy. */
#define MULTIPLY(format) case format: multiply_as(format, matmul, panel); break;
    BY_FORMAT(MULTIPLY)
}

const MatmulKernel INTEGERS = {prepare, count_panels, multiply};
