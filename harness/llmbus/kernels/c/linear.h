/* out = (or +=) activate(x) @ weight.T + bias, where activate is RMS norm, SiLU gating or nothing. */
#pragma once

#include "tile.h"

/* Rows are taken in groups whose operands stay in the L2 cache while all weights stream past. */
enum { GROUP_BYTES = 384 << 10, FEWEST_GROUP_ROWS = 48 };

static void activate(const Linear *op, const float *x, float *operands) {
    float scale = op->norm ? inverse_rms(x, op->inputs, op->epsilon) : 1;
    for (int k = 0; k < blocks(op->inputs) * BLOCK; k += LANES) {
        int left = op->inputs - k;
        vec value = load_some(x + k, left);
        if (op->norm) value = value * scale * load_some(op->norm + k, left);
        if (op->gated) value = value / (1 + exp_clamped(-value)) * load_some(x + op->inputs + k, left);
        store_operand(operands, k, value, op->bf16);
    }
}

static void write_tile(const Linear *op, const float *sums, int rows, int first_column, int width,
                       bool add, float *out) {
    int columns = min(width * BLOCK, op->outputs - first_column);
    for (int r = 0; r < rows; r++)
        for (int c = 0; c < columns; c += LANES) {
            float *to = out + (size_t)r * op->outputs + first_column + c;
            vec value = tile_result(sums, r, c);
            if (op->bias) value += load_some(op->bias + first_column + c, columns - c);
            if (add) value += load_some(to, columns - c);
            store_some(to, value, columns - c);
        }
}

static void linear(const Linear *op, const float *x, float *out, int rows, bool add, float *shared) {
    int depth = blocks(op->inputs), panel_count = blocks(op->outputs);
    size_t tile_floats = (size_t)depth * OPERAND_BLOCK, stride = block_bytes(op->bf16);

#pragma omp for schedule(static)
    for (int r = 0; r < rows; r++)
        activate(op, x + r * input_width(op), shared + r / ROWS * tile_floats + r % ROWS * BLOCK);

    int tiles = ceil_div(rows, ROWS), width = rows == 1 ? LONE_PANELS : PANELS;
    int most_tiles = max(FEWEST_GROUP_ROWS / ROWS, GROUP_BYTES / (tile_floats * sizeof(float)));
    int group = ceil_div(tiles, ceil_div(tiles, most_tiles));
    for (int first = 0; first < tiles; first += group) {
#pragma omp for schedule(static) nowait
        for (int panel = 0; panel < panel_count; panel += width) {
            Panels panels = {.stride = stride, .depth = depth, .bf16 = op->bf16};
            for (int p = 0; p < width; p++) /* the last panel fills up a short tile */
                panels.start[p] = op->weight + min(panel + p, panel_count - 1) * stride * depth;
            for (int t = first; t < min(first + group, tiles); t++) {
                float sums[LONE_PANELS * OPERAND_BLOCK] __attribute__((aligned(64)));
                int count = min(ROWS, rows - t * ROWS);
                if (rows == 1) lone_tile(shared, &panels, sums);
                else tile(count, shared + t * tile_floats, &panels, sums);
                write_tile(op, sums, count, panel * BLOCK, width, add, out + (size_t)t * ROWS * op->outputs);
            }
        }
    }
#pragma omp barrier
}
