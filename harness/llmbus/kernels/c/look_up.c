/* The embedding look-up. It reads one column of a panel back, so that a tied embedding is stored once, as the head. */
#define LANES 4
#include "panels.h"

static void read_floats(Format format, const char *panel, int column, int inputs, float *weights) {
    for (int k = 0; k < inputs; k++)
        weights[k] = load_deep(format, panel, k / 2, k % 2, column / LANES * LANES)[column % LANES];
}

static void read_integers(Layout layout, const char *panel, int column, int inputs, float *weights) {
    int lane = column % LANES;
    for (int g = 0; g < groups(inputs); g++) {
        const char *group = panel + headers_bytes(layout, inputs) + g * group_bytes(layout);
        Unpacked w = unpack(layout, panel + header_of(layout, g), group, column - lane);
        for (int k = 0; k < min(GROUP, inputs - g * GROUP); k++) {
            int code = w.codes[k / 4][lane] >> k % 4 * 8 & 0xff;
            int half = layout.halved && k >= GROUP / 2;
            weights[g * GROUP + k] = w.scales[half][lane] * (code - centre(layout)) + w.offsets[half][lane];
        }
    }
}

static void read_fp8(const char *panel, int column, int inputs, float *weights) {
    Layout layout = LAYOUTS[FP8];
    int lane = column % LANES;
    for (int k = 0; k < inputs; k++) {
        bits pairs[2];
        fp8_to_pairs(load_plane(panel + headers_bytes(layout, inputs), k / 4, column - lane), pairs);
        vec value = (vec)(pairs[k / 2 % 2] >> k % 2 * 16 << 16);
        weights[k] = value[lane] * ((const float *)(panel + header_of(layout, k / GROUP)))[column];
    }
}

void read_weights(const Linear *op, int output, float *weights) {
    const Part *part = op->parts;
    for (; output >= part->outputs; part++) output -= part->outputs;
    int columns = panel_columns(part->format);
    const char *panel = part->panels + output / columns * panel_bytes(part->format, op->inputs);
    if (is_float(part->format)) read_floats(part->format, panel, output % columns, op->inputs, weights);
    else if (part->format == FP8) read_fp8(panel, output % columns, op->inputs, weights);
    else read_integers(LAYOUTS[part->format], panel, output % columns, op->inputs, weights);
}
