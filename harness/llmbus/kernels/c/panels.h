/* Loads vectors from the layouts that formats.h describes. */
#pragma once

#include "vector.h"

/* Loads the vector of a float block that begins at `column`, at the depth 2 * pair + half. */
INLINE vec load_deep(Format format, const char *block, size_t pair, int half, int column) {
    const char *both = block + pair * (2 * block_bytes(format) / BLOCK);
    if (format == F32) return load(both + (half * BLOCK + column) * 4);
    if (format == F16) return load_f16(both + (half * BLOCK + column) * 2);
    bits pairs = (bits)load(both + column * 4);
    if (half) return (vec)(pairs & 0xffff0000);
    return (vec)(pairs << 16);
}

/* LANES columns of one quantized group, unpacked into registers. */
typedef struct {
    bits codes[QUADS];
    vec scale, second; /* the second is the offset, or the scale of the second half */
} Unpacked;

INLINE Unpacked unpack(Layout layout, const char *header, const char *group, int column) {
#define PLANE(index) ((bits)load(group + (index) * PLANE_BYTES + column * 4))
    Unpacked w = {0};
    int spare = layout.bits - 4; /* high bits of a code */
    UNROLL for (int q = 0; q < QUADS; q++) {
        if (layout.bits == 8) {
            w.codes[q] = PLANE(q);
            continue;
        }
        w.codes[q] = PLANE(q % 4) >> (q / 4 * 4) & 0x0f0f0f0f;
        if (!spare) continue;
        bits high = PLANE(4 + q * spare / 8);
        int at = q * spare % 8;
        high = high << max(4 - at, 0) >> max(at - 4, 0);
        w.codes[q] |= high & (spare == 1 ? 0x10101010 : 0x30303030);
    }
#undef PLANE
    const char *scales = group + layout.bits * PLANE_BYTES, *seconds = scales + factor_bytes(layout);
    if (layout.nested) {
        w.scale = load_int8(scales + column) * load_f16(header + column * 2);
        w.second = load_int8(seconds + column) * load_f16(header + (layout.offset * GROUP + column) * 2);
    } else {
        w.scale = load_f16(scales + column * 2);
        if (layout.offset) w.second = load_f16(seconds + column * 2);
    }
    return w;
}
