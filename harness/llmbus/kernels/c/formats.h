/* How matrices are stored. `kernels/formats.py` writes these layouts and is their specification.
 *
 * A column is one output of a matmul, and depth counts its inputs. A panel is some adjacent columns at every depth.
 *
 * Floats lie in panels of 16 columns, made of blocks 16 deep. Weights, a page of keys and a page of
 * values are all stored so:
 *
 *     F32, F16   [16 deep][16 columns]
 *     BF16       [8 deep][16 columns][2 deep]     pairs, as vdpbf16ps wants them
 *
 * Integers lie in panels of 32 columns, made of groups 32 deep. A weight is
 * scale * (code - centre) + offset, where a format has either a centre or an offset.
 *
 *     panel      [header of each 8 groups, if nested][group]
 *     header     fp16 [32 columns] that multiply the scales; the same for any offsets
 *     group      [a plane for each bit][scales][offsets]; fp16 [32 columns], or int8 if nested
 *     plane      [32 columns][4 deep] bytes, as vpdpbusd and sdot want them
 *
 * The codes 4q to 4q + 3 deep are quad q. With 8 bits, plane q is quad q. With fewer, planes 0 to 3
 * hold the low four bits of quads q and q + 4, and the rest hold the high bits, lowest quad first.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define INLINE static inline __attribute__((always_inline))

typedef enum { F32, BF16, F16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, Q8_N, FORMATS } Format;

/* The properties of a format. `kernels/formats.py` explains each. */
typedef struct {
    const char *name;
    int bits;
    bool offset;
    bool nested;
    bool halved; /* Each half of a group has a scale of its own. */
    bool narrow; /* Activations are rounded so that a group's sums fit in 16 bits. */
} Layout;

static const Layout LAYOUTS[FORMATS] = {
    [F32] = {"F32", .bits = 32},
    [BF16] = {"BF16", .bits = 16},
    [F16] = {"F16", .bits = 16},
    [Q8_0] = {"Q8_0", .bits = 8},
    [Q4_0] = {"Q4_0", .bits = 4},
    [Q4_1] = {"Q4_1", .bits = 4, .offset = true},
    [Q5_0] = {"Q5_0", .bits = 5},
    [Q5_1] = {"Q5_1", .bits = 5, .offset = true},
    [Q4_K] = {"Q4_K", .bits = 4, .offset = true, .nested = true},
    [Q5_K] = {"Q5_K", .bits = 5, .offset = true, .nested = true},
    [Q6_K] = {"Q6_K", .bits = 6, .nested = true, .halved = true},
    [Q8_N] = {"Q8_N", .bits = 8, .narrow = true},
};

enum {
    BLOCK = 16, /* floats: columns of a panel, depth of a block, tokens of a page */
    GROUP = 32, /* integers: columns of a panel, depth of a group */
    QUADS = GROUP / 4,
    PLANE_BYTES = GROUP * 4,
    NEST = 8 /* groups under one header */
};

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE int blocks(int count) { return ceil_div(count, BLOCK); }
INLINE int groups(int count) { return ceil_div(count, GROUP); }

INLINE bool is_float(Format format) { return LAYOUTS[format].bits > 8; }
INLINE size_t block_bytes(Format format) { return BLOCK * BLOCK * LAYOUTS[format].bits / 8; }
INLINE int centre(Layout layout) { return layout.offset ? 0 : 1 << (layout.bits - 1); }
INLINE size_t header_bytes(Layout layout) { return layout.nested * (1 + layout.offset) * GROUP * 2; }
INLINE size_t factor_bytes(Layout layout) { return GROUP * (layout.nested ? 1 : 2); }

INLINE size_t group_bytes(Layout layout) {
    return layout.bits * PLANE_BYTES + (1 + layout.halved + layout.offset) * factor_bytes(layout);
}

INLINE size_t headers_bytes(Layout layout, int inputs) {
    return ceil_div(groups(inputs), NEST) * header_bytes(layout);
}

INLINE int panel_columns(Format format) { return is_float(format) ? BLOCK : GROUP; }

INLINE size_t panel_bytes(Format format, int inputs) {
    if (is_float(format)) return blocks(inputs) * block_bytes(format);
    return headers_bytes(LAYOUTS[format], inputs) + groups(inputs) * group_bytes(LAYOUTS[format]);
}
