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
 * Quantized weights lie in panels of 32 columns, made of groups 32 deep. A weight is its scale times what its code
 * stands for, plus any offset.
 *
 *     panel      [a header for each nest of groups, if there are nests][group]
 *     header     [multipliers of the scales][those of any offsets]; each [32 columns]
 *     group      [a plane for each bit][factors: scales, then offsets or the second half's]; each [32 columns]
 *     plane      [32 columns][4 deep] bytes, as vpdpbusd and sdot want them
 *
 * The codes 4q to 4q + 3 deep are quad q. With 8 bits, plane q is quad q. With 4 to 6, planes 0 to 3 hold the low four
 * bits of quads q and q + 4. With 2 or 3, planes 0 and 1 hold the low two bits of the even and of the odd quads. Later
 * planes hold the high bits, lowest quad first.
 *
 * On a grid, a quad is an index of 9 bits and four signs. Two planes hold the indexes' low bytes, for the quads
 * 0 1 4 5 and 2 3 6 7. A third holds the signs, and then [32 columns] bytes hold the ninth bits.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

/* The formats whose codes stand for integers. `X` is applied to each. */
#define EACH_INTEGER_FORMAT(X)                                                               \
    X(Q8_0) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q4_K) X(Q5_K) X(Q6_K) X(Q3_K) X(Q2_K)           \
    X(IQ4_NL) X(IQ4_XS) X(IQ3_S) X(MXFP4) X(INT4_G32) X(INT4_G128) X(INT8_G128) X(Q8_N)

#define LISTED(format) format,
typedef enum { F32, BF16, F16, FP8, EACH_INTEGER_FORMAT(LISTED) FORMATS } Format;

typedef enum { HALVES, BYTES, NIBBLES, EXPONENTS, WORDS } Scales;

/* A table's entries are stored with a centre added, like plain codes of `bits` bits. */
typedef struct {
    int bits;
    uint8_t entries[16];
} Table;

static const Table IQ4_TABLE = {8, {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241}};
static const Table ODD_NUMBERS = {5, {17, 19, 21, 23, 25, 27, 29, 31, 15, 13, 11, 9, 7, 5, 3, 1}};
static const Table DOUBLED_FP4 = {5, {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4}};

/* The properties of a format. `kernels/formats.py` explains each. */
typedef struct {
    int bits;
    const Table *table;
    bool grid;
    Scales scales;
    int nest;
    bool offset;
    bool halved; /* Each half of a group has a scale of its own. */
    bool narrow; /* Activations are rounded so that a group's sums fit in 16 bits. */
} Layout;

static const Layout LAYOUTS[FORMATS] = {
    [F32] = {.bits = 32},
    [BF16] = {.bits = 16},
    [F16] = {.bits = 16},
    [FP8] = {.bits = 8, .scales = WORDS, .nest = 4},
    [Q8_0] = {.bits = 8},
    [Q4_0] = {.bits = 4},
    [Q4_1] = {.bits = 4, .offset = true},
    [Q5_0] = {.bits = 5},
    [Q5_1] = {.bits = 5, .offset = true},
    [Q4_K] = {.bits = 4, .scales = BYTES, .nest = 8, .offset = true},
    [Q5_K] = {.bits = 5, .scales = BYTES, .nest = 8, .offset = true},
    [Q6_K] = {.bits = 6, .scales = BYTES, .nest = 8, .halved = true},
    [Q3_K] = {.bits = 3, .scales = BYTES, .nest = 8, .halved = true},
    [Q2_K] = {.bits = 2, .scales = NIBBLES, .nest = 8, .offset = true, .halved = true},
    [IQ4_NL] = {.bits = 4, .table = &IQ4_TABLE},
    [IQ4_XS] = {.bits = 4, .table = &IQ4_TABLE, .scales = BYTES, .nest = 8},
    [IQ3_S] = {.bits = 4, .table = &ODD_NUMBERS, .grid = true, .scales = BYTES, .nest = 8},
    [MXFP4] = {.bits = 4, .table = &DOUBLED_FP4, .scales = EXPONENTS},
    [INT4_G32] = {.bits = 4, .scales = WORDS, .nest = 1, .offset = true},
    [INT4_G128] = {.bits = 4, .scales = WORDS, .nest = 4, .offset = true},
    [INT8_G128] = {.bits = 8, .scales = WORDS, .nest = 4, .offset = true},
    [Q8_N] = {.bits = 8, .narrow = true},
};

enum {
    BLOCK = 16, /* floats: columns of a panel, depth of a block, tokens of a page */
    GROUP = 32, /* quantized: columns of a panel, depth of a group */
    QUADS = GROUP / 4,
    PLANE_BYTES = GROUP * 4
};

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE int blocks(int count) { return ceil_div(count, BLOCK); }
INLINE int groups(int count) { return ceil_div(count, GROUP); }

INLINE bool is_float(Format format) { return LAYOUTS[format].bits > 8; }
INLINE size_t block_bytes(Format format) { return BLOCK * BLOCK * LAYOUTS[format].bits / 8; }

/* Returns the width of a code once it has been through any table. */
INLINE int value_bits(Layout layout) { return layout.table ? layout.table->bits : layout.bits; }

INLINE int centre(Layout layout) { return layout.offset && layout.bits < 8 ? 0 : 1 << (value_bits(layout) - 1); }
INLINE size_t code_bytes(Layout layout) { return layout.grid ? 3 * PLANE_BYTES + GROUP : layout.bits * PLANE_BYTES; }
INLINE size_t factor_bytes(Layout layout) { return GROUP * (layout.scales == HALVES ? 2 : layout.scales != WORDS); }

INLINE size_t group_bytes(Layout layout) {
    return code_bytes(layout) + (layout.halved || layout.offset ? 2 : 1) * factor_bytes(layout);
}

INLINE size_t header_bytes(Layout layout) { return GROUP * (layout.scales == WORDS || layout.offset ? 4 : 2); }

/* Returns where a group's header lies in its panel. */
INLINE size_t header_of(Layout layout, int group) { return layout.nest ? group / layout.nest * header_bytes(layout) : 0; }

INLINE size_t headers_bytes(Layout layout, int inputs) {
    return layout.nest ? ceil_div(groups(inputs), layout.nest) * header_bytes(layout) : 0;
}

INLINE int panel_columns(Format format) { return is_float(format) ? BLOCK : GROUP; }

INLINE size_t panel_bytes(Format format, int inputs) {
    if (is_float(format)) return blocks(inputs) * block_bytes(format);
    return headers_bytes(LAYOUTS[format], inputs) + groups(inputs) * group_bytes(LAYOUTS[format]);
}
