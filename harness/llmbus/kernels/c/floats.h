/* The matmul for weights in F32, BF16 or F16. Each floats_*.c compiles it for one instruction set. */
#pragma once

#include "matmul.h"
#include "tile.h"

/* Rows are taken in bands whose operands stay in the L2 cache while all weights stream past. */
enum { BAND_BYTES = 384 << 10, FEWEST_BAND_ROWS = 48, PREFETCH_BYTES = 4 << 10 };

INLINE size_t tile_floats(const Matmul *matmul) { return (size_t)blocks(matmul->op->inputs) * OPERAND_BLOCK; }

/* Applies the norm or the activation to one row of `x`, and stores it in the layout that `tile` reads. */
static void prepare(const Matmul *matmul, int row, const float *x) {
    const Linear copy = *matmul->op, *op = &copy; /* The compiler knows that no store can change a copy. */
    Format format = matmul->part->format;
    float scale = norm_scale(op, x);
    float *to = (float *)matmul->operands + row / ROWS * tile_floats(matmul) + row % ROWS * BLOCK;
    int k = 0;
    for (; k + LANES <= op->inputs; k += LANES) store_operand(to, k, activated(op, x, scale, k, LANES), format);
    for (; k < blocks(op->inputs) * BLOCK; k += LANES)
        store_operand(to, k, activated(op, x, scale, k, op->inputs - k), format);
}

/* A task is one band of tiles against `width` panels. */
typedef struct {
    int tiles, bands, width, across;
} Tasks;

INLINE Tasks tasks_of(const Matmul *matmul) {
    int tiles = ceil_div(matmul->rows, ROWS), width = matmul->rows == 1 ? LONE_PANELS : PANELS;
    int most_tiles = max(FEWEST_BAND_ROWS / ROWS, BAND_BYTES / (tile_floats(matmul) * sizeof(float)));
    return (Tasks){tiles, ceil_div(tiles, most_tiles), width, ceil_div(blocks(matmul->part->outputs), width)};
}

static int count_tasks(const Matmul *matmul) {
    Tasks tasks = tasks_of(matmul);
    return tasks.bands * tasks.across;
}

static void multiply(const Matmul *given, int task) {
    const Matmul copy = *given, *matmul = &copy; /* The compiler knows that no store can change a copy. */
    const Part *part = matmul->part;
    Tasks tasks = tasks_of(matmul);
    int rows = matmul->rows, depth = blocks(matmul->op->inputs), width = tasks.width;
    int band = ceil_div(tasks.tiles, tasks.bands), first = task / tasks.across * band;
    int panel = task % tasks.across * width;
    size_t stride = block_bytes(part->format);
    Panels panels = {.stride = stride, .ahead = PREFETCH_BYTES, .depth = depth, .format = part->format};
    for (int p = 0; p < width; p++) /* A short tile is filled up by repeating the last panel. */
        panels.start[p] = part->panels + min(panel + p, blocks(part->outputs) - 1) * stride * depth;
    for (int t = first; t < min(first + band, tasks.tiles); t++) {
        float sums[LONE_PANELS * OPERAND_BLOCK] __attribute__((aligned(64)));
        const float *operands = (const float *)matmul->operands + t * tile_floats(matmul);
        int count = min(ROWS, rows - t * ROWS);
        prefetch_results(matmul, t * ROWS, count, panel * BLOCK, width * BLOCK);
        if (rows == 1) lone_tile(operands, &panels, sums);
        else tile(count, operands, &panels, sums);
        for (int c = 0; c < width * BLOCK; c += LANES)
            write_results(matmul, t * ROWS, count, panel * BLOCK + c, sums + c / BLOCK * OPERAND_BLOCK + c % BLOCK, BLOCK);
    }
}
