/* A product with weights that are floats. */
#pragma once

#include "product.h"
#include "tile.h"

/* Rows are taken in bands whose operands stay in the L2 cache while all weights stream past. */
enum { BAND_BYTES = 384 << 10, FEWEST_BAND_ROWS = 48, PREFETCH_BYTES = 4 << 10 };

static void multiply(Team *team, const Product *product, const Part *part) {
    const Linear *op = product->op;
    int rows = product->rows, depth = blocks(op->inputs), panel_count = blocks(part->outputs);
    size_t tile_floats = (size_t)depth * OPERAND_BLOCK, stride = block_bytes(part->format);
    float *operands = product->shared;

    EACH_TASK(r, team, rows) {
        const float *x = product->x + r * input_width(op);
        float scale = norm_scale(op, x), *row = operands + r / ROWS * tile_floats + r % ROWS * BLOCK;
        for (int k = 0; k < depth * BLOCK; k += LANES)
            store_operand(row, k, activated(op, x, scale, k), part->format);
    }

    int tiles = ceil_div(rows, ROWS), width = rows == 1 ? LONE_PANELS : PANELS;
    int most_tiles = max(FEWEST_BAND_ROWS / ROWS, BAND_BYTES / (tile_floats * sizeof(float)));
    int bands = ceil_div(tiles, most_tiles), band = ceil_div(tiles, bands);
    int across = ceil_div(panel_count, width);
    EACH_TASK(task, team, bands * across) {
        int first = task / across * band, panel = task % across * width;
        Panels panels = {.stride = stride, .ahead = PREFETCH_BYTES, .depth = depth, .format = part->format};
        for (int p = 0; p < width; p++) /* the last panel fills up a short tile */
            panels.start[p] = part->panels + min(panel + p, panel_count - 1) * stride * depth;
        for (int t = first; t < min(first + band, tiles); t++) {
            float sums[LONE_PANELS * OPERAND_BLOCK] __attribute__((aligned(64)));
            int count = min(ROWS, rows - t * ROWS);
            for (int r = 0; r < count; r++)
                for (int p = 0; p < width; p++) prefetch_result(product, part, t * ROWS + r, (panel + p) * BLOCK);
            if (rows == 1) lone_tile(operands, &panels, sums);
            else tile(count, operands + t * tile_floats, &panels, sums);
            for (int r = 0; r < count; r++)
                for (int c = 0; c < width * BLOCK; c += LANES)
                    write_result(product, part, t * ROWS + r, panel * BLOCK + c, tile_result(sums, r, c));
        }
    }
}
