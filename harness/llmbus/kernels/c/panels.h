/* Loads vectors from the layouts that formats.h describes. */
#pragma once

#include "grid.h"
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

typedef uint8_t bytes __attribute__((vector_size(LANES * 4)));

/* Gives each byte of `indexes`, which are under 16, that entry of the 16 bytes of `entries` that lie beside it. */
INLINE bits shuffle_bytes(bits entries, bits indexes) {
#if LANES == 16
    return (bits)_mm512_shuffle_epi8((__m512i)entries, (__m512i)indexes);
#elif LANES == 8
    return (bits)_mm256_shuffle_epi8((__m256i)entries, (__m256i)indexes);
#else
    return (bits)__builtin_shuffle((bytes)entries, (bytes)indexes);
#endif
}

/* Fills a vector with copies of 16 bytes. */
INLINE bits repeated(const uint8_t sixteen[16]) {
#if LANES == 16
    return (bits)_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)sixteen));
#elif LANES == 8
    return (bits)_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)sixteen));
#else
    bits copy;
    memcpy(&copy, sixteen, 16);
    return copy;
#endif
}

/* Loads a byte into each lane. */
INLINE bits load_uint8(const void *from) {
#if LANES == 16
    return (bits)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
#elif LANES == 8
    return (bits)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
#else
    return __builtin_convertvector(*(const narrow_bytes *)from, bits) & 0xff;
#endif
}

INLINE bits load_plane(const char *group, int plane, int column) {
    return (bits)load(group + plane * PLANE_BYTES + column * 4);
}

/* Moves each lane's bits so that the one at `from` comes to lie at `to`. */
INLINE bits moved(bits value, int from, int to) { return value << max(to - from, 0) >> max(from - to, 0); }

INLINE bits load_quad(int width, const char *group, int q, int column) {
    if (width == 8) return load_plane(group, q, column);
    int low = width >= 4 ? 4 : 2, spare = width - low;
    bits quad = load_plane(group, q % low, column) >> (q / low * low) & 0x01010101 * ((1 << low) - 1);
    if (!spare) return quad;
    bits high = moved(load_plane(group, low + q * spare / 8, column), q * spare % 8, low);
    return quad | (high & 0x01010101 * ((1 << spare) - 1) << low);
}

/* Gives the quads q and q + 4 of a group on the grid. A code has its sign in bit 3. */
INLINE void load_grid_quads(const char *group, int q, int column, bits quads[QUADS]) {
    bits ninth_bits = load_uint8(group + 3 * PLANE_BYTES + column), signs = load_plane(group, 2, column);
    bits indexes = load_plane(group, q / 2, column) >> (q % 2 * 8) & 0x00ff00ff;
    bits patterns = grid_patterns(indexes | ((ninth_bits | ninth_bits << 12) << (8 - q) & 0x01000100));
    quads[q] = (patterns & 0x0f0f) | (patterns << 12 & 0x0f0f0000) | (moved(signs, q, 3) & 0x08080808);
    quads[q + 4] = (patterns >> 16 & 0x0f0f) | (patterns >> 4 & 0x0f0f0000) | (moved(signs, q + 4, 3) & 0x08080808);
}

/* LANES columns of one quantized group, unpacked into registers. */
typedef struct {
    bits codes[QUADS];
    vec scales[2], offsets[2]; /* The second of each is for the second half, if the format is halved. */
} Unpacked;

INLINE void load_scales(Layout layout, const char *header, const char *factors, int column, Unpacked *w) {
    if (layout.scales == EXPONENTS) {
        w->scales[0] = (vec)(load_uint8(factors + column) << 23) * 0.5f;
    } else if (layout.scales == WORDS) {
        bits words = (bits)load(header + column * 4);
        w->scales[0] = (vec)(words & ~0xffu);
        w->offsets[0] = w->scales[0] * to_floats(centre(layout) - (ints)(words & 0xff));
    } else if (layout.scales == NIBBLES) {
        UNROLL for (int half = 0; half < 2; half++) {
            ints both = (ints)load_uint8(factors + half * GROUP + column);
            w->scales[half] = to_floats(both & 15) * load_f16(header + column * 2);
            w->offsets[half] = to_floats(both >> 4) * load_f16(header + (GROUP + column) * 2);
        }
    } else if (layout.scales == BYTES) {
        w->scales[0] = load_int8(factors + column) * load_f16(header + column * 2);
        if (layout.halved) w->scales[1] = load_int8(factors + GROUP + column) * load_f16(header + column * 2);
        if (layout.offset) w->offsets[0] = load_int8(factors + GROUP + column) * load_f16(header + (GROUP + column) * 2);
    } else {
        w->scales[0] = load_f16(factors + column * 2);
        if (layout.offset) w->offsets[0] = load_f16(factors + (GROUP + column) * 2);
    }
}

INLINE Unpacked unpack(Layout layout, const char *header, const char *group, int column) {
    Unpacked w = {0};
    if (layout.grid) UNROLL for (int q = 0; q < QUADS / 2; q++) load_grid_quads(group, q, column, w.codes);
    else UNROLL for (int q = 0; q < QUADS; q++) w.codes[q] = load_quad(layout.bits, group, q, column);
    if (layout.table) UNROLL for (int q = 0; q < QUADS; q++) w.codes[q] = shuffle_bytes(repeated(layout.table->entries), w.codes[q]);
    load_scales(layout, header, group + code_bytes(layout), column, &w);
    return w;
}

/* Turns a quad of E4M3 floats into two pairs of BF16, exactly.
 *
 * The low seven bits of a normal number only need to be moved, and given another bias. Those of the eight smallest are
 * first replaced with the bits that they would have as normal numbers. */
INLINE void fp8_to_pairs(bits quad, bits pairs[2]) {
    static const uint8_t order[16] = {0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15};
    static const uint8_t steps[16] = {0, 15, 22, 25, 28, 29, 30, 31, 32};
    static const uint8_t biases[16] = {0, 0x3a, 0x3a, 0x3a, 0x3a, 0x3a, 0x3a, 0x3a, 0x3a};
    quad = shuffle_bytes(quad, repeated(order));
    bits sizes = quad & 0x7f7f7f7f, small = (bits)((bytes)sizes < 8);
    bits kinds = (sizes & small) | (0x08080808 & ~small);
    bits low = sizes + shuffle_bytes(repeated(steps), kinds);
    bits high = shuffle_bytes(repeated(biases), kinds) | (quad & 0x80808080);
    pairs[0] = (low << 4 & 0x0ff00ff0) + (high << 8 & 0xff00ff00);
    pairs[1] = (low >> 4 & 0x0ff00ff0) + (high & 0xff00ff00);
}
