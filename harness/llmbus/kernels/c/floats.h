/* The matmul for weights in F32, BF16, F16 or FP8. Each floats_*.c compiles it for one instruction set. */
#pragma once

#include "matmul.h"
#include "tile.h"

/* Rows are taken in bands whose operands stay in the L2 cache while all weights stream past. */
enum { BAND_BYTES = 384 << 10, FEWEST_BAND_ROWS = 48, PREFETCH_BYTES = 4 << 10 };

INLINE size_t tile_floats(const Matmul *matmul) { return (size_t)blocks(matmul->op->inputs) * OPERAND_BLOCK; }

/* Applies the norm or the activation to one row of `x`, and stores it in the layout that `tile` reads. */
static void prepare(const Matmul *matmul, int row, const float *x) {
    const Linear copy = *matmul->op, *op = &copy; /* The compiler knows that no store can change a copy. */
    Format format = matmul->part->format == FP8 ? BF16 : matmul->part->format;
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

/* FP8 weights are widened to BF16 a nest at a time, in the L1 cache, and each tile of a band is multiplied with that. */
enum { FP8_TILES = 96 / ROWS, NEST_DEPTH = 4 * GROUP, SIDE_BY_SIDE = GROUP / BLOCK };

_Static_assert(SIDE_BY_SIDE % PANELS == 0, "a tile must not reach beyond a quantized panel");

/* Widens `quads` quads of a panel's codes into two float panels. */
INLINE void widen_fp8(const char *codes, int quads, uint32_t widened[SIDE_BY_SIDE][NEST_DEPTH / 2][BLOCK]) {
    for (int q = 0; q < quads; q++) {
        prefetch_lines(codes + q * PLANE_BYTES + PREFETCH_BYTES, PLANE_BYTES);
        UNROLL for (int c = 0; c < GROUP; c += LANES) {
            bits pairs[2];
            fp8_to_pairs(load_plane(codes, q, c), pairs);
            UNROLL for (int p = 0; p < 2; p++) store(&widened[c / BLOCK][2 * q + p][c % BLOCK], (vec)pairs[p]);
        }
    }
}

static void multiply_fp8(const Matmul *matmul, int task) {
    Layout layout = LAYOUTS[FP8];
    int inputs = matmul->op->inputs, across = groups(matmul->part->outputs), column = task % across * GROUP;
    int first = task / across * FP8_TILES * ROWS, rows = min(FP8_TILES * ROWS, matmul->rows - first);
    const char *panel = matmul->part->panels + task % across * panel_bytes(FP8, inputs);
    uint32_t widened[SIDE_BY_SIDE][NEST_DEPTH / 2][BLOCK] __attribute__((aligned(64)));
    float sums[FP8_TILES * ROWS][GROUP] __attribute__((aligned(64))), products[PANELS * OPERAND_BLOCK] __attribute__((aligned(64)));
    memset(sums, 0, rows * sizeof *sums);

    for (int k = 0; k < inputs; k += NEST_DEPTH) {
        const float *scales = (const float *)(panel + header_of(layout, k / GROUP));
        Panels panels = {.stride = block_bytes(BF16), .depth = blocks(min(NEST_DEPTH, inputs - k)), .format = BF16};
        widen_fp8(panel + headers_bytes(layout, inputs) + (size_t)k * GROUP, panels.depth * BLOCK / 4, widened);
        for (int row = 0; row < rows; row += ROWS) {
            const float *operands = (const float *)matmul->operands + (first + row) / ROWS * tile_floats(matmul) + k * ROWS;
            int count = min(ROWS, rows - row);
            for (int left = 0; left < GROUP; left += PANELS * BLOCK) {
                for (int p = 0; p < PANELS; p++) panels.start[p] = (const char *)widened[left / BLOCK + p];
                tile(count, operands, &panels, products);
                for (int r = 0; r < count; r++)
                    UNROLL for (int c = 0; c < PANELS * BLOCK; c += LANES) {
                        float *sum = &sums[row + r][left + c];
                        store(sum, multiply_add(load(sum), tile_result(products, r, c), load(scales + left + c)));
                    }
            }
        }
    }
    for (int c = 0; c < GROUP; c += LANES) write_results(matmul, first, rows, column + c, sums[0] + c, GROUP);
}

static int count_tasks(const Matmul *matmul) {
    if (matmul->part->format == FP8) return ceil_div(matmul->rows, FP8_TILES * ROWS) * groups(matmul->part->outputs);
    Tasks tasks = tasks_of(matmul);
    return tasks.bands * tasks.across;
}

static void multiply(const Matmul *given, int task) {
    const Matmul copy = *given, *matmul = &copy; /* The compiler knows that no store can change a copy. */
    const Part *part = matmul->part;
    if (part->format == FP8) {
        multiply_fp8(matmul, task);
        return;
    }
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
