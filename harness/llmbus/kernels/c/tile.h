/* The inner loop for floats: up to ROWS rows of activations times PANELS panels, summed in registers.
 *
 * Activations ("operands") are laid out [block][ROWS][16], so that every address in the loop is a
 * constant offset and one page of attention weights is one block.
 */
#pragma once

#include "panels.h"

/* A matmul of one row is bound by memory, and some cores read faster from several panels at once. */
#ifndef LONE_PANELS
#define LONE_PANELS PANELS
#endif

enum {
    OPERAND_BLOCK = ROWS * BLOCK,
    PER_PANEL = BLOCK / LANES,
    MOST_VECTORS = LONE_PANELS * PER_PANEL
};
_Static_assert(ROWS <= MAX_ROWS, "scratch memory is sized for MAX_ROWS");
_Static_assert(PANELS <= LONE_PANELS, "arrays are sized for LONE_PANELS");

typedef struct {
    const char *start[LONE_PANELS];
    size_t stride;        /* from one block to the next */
    size_t ahead;         /* from a block to one that is needed soon */
    const int32_t *order; /* which blocks to take, or NULL for 0, 1, 2, ... */
    int depth;            /* in blocks */
    Format format;
} Panels;

/* x86 multiplies pairs of 16-bit integers twice as fast as floats. The operands of I16 are then integers too, and so are
 * its sums, though they lie in vectors of floats. Elsewhere I16 is widened like any other format. */
#if LANES > 4
#define DOT_I16

INLINE vec add_products(vec sum, bits a, bits b) {
#if defined DOT_BF16
    return (vec)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif LANES == 16
    return (vec)((bits)sum + (bits)_mm512_madd_epi16((__m512i)a, (__m512i)b));
#else
    bits products = (bits)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(products)); /* GCC would run out of registers. */
    return sum;
#endif
}
#endif

/* Returns the value of one of a tile's sums. */
INLINE vec value_of(vec sum, Format format) {
#ifdef DOT_I16
    if (format == I16) return to_floats((ints)sum);
#endif
    (void)format;
    return sum;
}

/* Writes the vector that begins at element `k` of a row of operands. */
INLINE void store_operand(float *row, int k, vec value, Format format) {
    float *slot = row + (size_t)(k / BLOCK) * OPERAND_BLOCK;
#ifdef DOT_BF16
    if (format == BF16) {
        _mm256_storeu_si256((__m256i *)slot, (__m256i)_mm512_cvtneps_pbh((__m512)value));
        return;
    }
#endif
#ifdef DOT_I16
    if (format == I16) {
        *(narrow_shorts *)((uint16_t *)slot + k % BLOCK) = to_shorts(value);
        return;
    }
#endif
    (void)format;
    store(slot + k % BLOCK, value);
}

/* Adds the products at the depths 2 * pair and 2 * pair + 1 of one block to the sums. */
INLINE void add_pair(int rows, int vectors, Format format, size_t pair, const float *x,
                     const char *const *block, vec sums[ROWS][MOST_VECTORS]) {
    vec w[MOST_VECTORS];
#ifdef DOT_BF16
    if (format == BF16) {
        UNROLL for (int v = 0; v < vectors; v++) w[v] = load(block[v] + pair * BLOCK * 4);
        UNROLL for (int r = 0; r < rows; r++) {
            int32_t two;
            memcpy(&two, x + r * BLOCK + pair, sizeof two);
            __m512bh both = (__m512bh)_mm512_set1_epi32(two);
            UNROLL for (int v = 0; v < vectors; v++)
                sums[r][v] = (vec)_mm512_dpbf16_ps((__m512)sums[r][v], both, (__m512bh)w[v]);
        }
        return;
    }
#endif
#ifdef DOT_I16
    if (format == I16) {
        UNROLL for (int v = 0; v < vectors; v++) w[v] = load(block[v / PER_PANEL] + (pair * BLOCK + v % PER_PANEL * LANES) * 4);
        UNROLL for (int r = 0; r < rows; r++) {
            uint32_t two;
            memcpy(&two, x + r * BLOCK + pair, sizeof two);
            UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = add_products(sums[r][v], two + (bits){0}, (bits)w[v]);
        }
        return;
    }
#endif
    UNROLL for (int half = 0; half < 2; half++) {
        size_t k = 2 * pair + half;
        UNROLL for (int v = 0; v < vectors; v++)
            w[v] = load_deep(format, block[v / PER_PANEL], pair, half, v % PER_PANEL * LANES);
        UNROLL for (int r = 0; r < rows; r++) {
            vec value = splat(x[r * BLOCK + k]);
            UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = multiply_add(sums[r][v], value, w[v]);
        }
    }
}

INLINE void tile_of(int rows, int width, Format format, const float *x, const Panels *panels, float *out) {
    int vectors = width * PER_PANEL;
    size_t pair_bytes = 2 * block_bytes(format) / BLOCK;
    vec sums[ROWS][MOST_VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = (vec){0};

    for (int b = 0; b < panels->depth; b++, x += OPERAND_BLOCK) {
        size_t offset = (panels->order ? panels->order[b] : b) * panels->stride;
        const char *block[LONE_PANELS];
        UNROLL for (int p = 0; p < width; p++) block[p] = panels->start[p] + offset;
        _Pragma("GCC unroll 1") for (size_t pair = 0; pair < BLOCK / 2; pair++) {
            UNROLL for (int p = 0; p < width; p++)
                prefetch_lines(block[p] + panels->ahead + pair * pair_bytes, pair_bytes);
            add_pair(rows, vectors, format, pair, x, block, sums);
        }
    }

    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++)
            store(out + v / PER_PANEL * OPERAND_BLOCK + r * BLOCK + v % PER_PANEL * LANES, sums[r][v]);
}

INLINE void tile_in_format(int rows, int width, const float *x, const Panels *panels, float *out) {
    if (panels->format == BF16) tile_of(rows, width, BF16, x, panels, out);
    else if (panels->format == F16) tile_of(rows, width, F16, x, panels, out);
    else if (panels->format == I16) tile_of(rows, width, I16, x, panels, out);
    else tile_of(rows, width, F32, x, panels, out);
}

/* Multiplies `rows` rows of operands with PANELS panels, into `out` of the shape [PANELS][ROWS][16]. Each row count
 * gets its own copy of the loop, with no spare work. */
static void tile(int rows, const float *x, const Panels *panels, float *out) {
#define CASE(count)                                                       \
    case count:                                                           \
        if (count <= ROWS) tile_in_format(count, PANELS, x, panels, out); \
        break;
    switch (rows) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
        CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
    }
#undef CASE
}

/* Does what `tile` does, for one row and LONE_PANELS panels. */
static void lone_tile(const float *x, const Panels *panels, float *out) {
    tile_in_format(1, LONE_PANELS, x, panels, out);
}

/* Reads back the vector that begins at `column` of one row of a tile's output. */
INLINE vec tile_result(const float *out, int row, int column) {
    return load(out + column / BLOCK * OPERAND_BLOCK + row * BLOCK + column % BLOCK);
}
