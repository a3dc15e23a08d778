/* Defines `dot` for x86 CPUs without VNNI. vpmaddubsw sums pairs of products in 16 bits, so each variant here has
 * its own way to keep those sums from saturating. */
#pragma once

#include "integers.h"

typedef int16_t shorts __attribute__((vector_size(LANES * 4)));

INLINE shorts byte_pairs(bits codes, ints x) { return (shorts)WIDE(maddubs_epi16)((Wide)codes, (Wide)x); }

INLINE ints widened(shorts pairs, int times) {
    return (ints)WIDE(madd_epi16)((Wide)pairs, WIDE(set1_epi16)(times));
}

/* Left alone, GCC regroups the additions row by row, and the rows no longer overlap. */
INLINE shorts in_order(shorts sum) {
    if (TILE > 1) __asm__ volatile("" : "+x"(sum));
    return sum;
}

/* This is for codes of under 8 bits. It widens after each run of quads, which sums to at most 32,004. */
INLINE void dot_of_short_codes(ints *sums, const bits *codes, const Operand *x, int rows, int first,
                               int quads, int width) {
    int run = min(quads, 128 >> width);
    UNROLL for (int done = 0; done < quads; done += run) {
        shorts pairs[TILE];
        EACH_ROW pairs[r] = (shorts){0};
        UNROLL for (int i = 0; i < run; i++) EACH_ROW {
            int q = first + done + i;
            pairs[r] = in_order(pairs[r] + byte_pairs(codes[q], x[r].quads[q] + (ints){0}));
        }
        EACH_ROW sums[r] += widened(pairs[r], 1);
    }
}

/* This is for Q8_N. No pair saturates, and though the additions wrap, their result fits in 16 bits. */
INLINE void dot_in_shorts(ints *sums, const bits *codes, const Operand *x, int rows) {
    shorts pairs[TILE];
    EACH_ROW pairs[r] = (shorts)(x[r].start[1] + (ints){0});
    UNROLL for (int q = 0; q < QUADS; q++) EACH_ROW {
        shorts more = byte_pairs(codes[q], x[r].quads[q] + (ints){0});
        pairs[r] = in_order((shorts)WIDE(add_epi16)((Wide)pairs[r], (Wide)more));
    }
    EACH_ROW sums[r] = widened(pairs[r], 1);
}

#if LANES == 8
/* This is for values of 8 bits. Each weight hands its sign to its activation, which also leaves the centre out of the sum. */
INLINE void dot_of_bytes(ints *sums, const bits *codes, const Operand *x, int rows) {
    EACH_ROW sums[r] = (ints){0};
    UNROLL for (int q = 0; q < QUADS; q++) EACH_ROW {
        Wide w = (Wide)(codes[q] ^ 0x80808080), signed_x = _mm256_sign_epi8(_mm256_set1_epi32(x[r].quads[q]), w);
        ints products = widened(byte_pairs((bits)_mm256_abs_epi8(w), (ints)signed_x), 1);
        sums[r] = (ints)in_order((shorts)(sums[r] + products));
    }
}
#else
/* AVX-512 has no vpsignb, but has the registers to hold each code as two of 4 bits. */
INLINE void dot_of_bytes(ints *sums, const bits *codes, const Operand *x, int rows) {
    EACH_ROW {
        shorts low = {0}, high = {0};
        UNROLL for (int q = 0; q < QUADS; q++) {
            low += byte_pairs(codes[q] & 0x0f0f0f0f, x[r].quads[q] + (ints){0});
            high += byte_pairs(codes[q] >> 4 & 0x0f0f0f0f, x[r].quads[q] + (ints){0});
        }
        sums[r] += widened(low, 1) + widened(high, 16);
    }
}
#endif

INLINE void dot(ints *sums, const bits *codes, const Operand *x, int rows, int first, int quads, Layout layout) {
    if (layout.narrow) dot_in_shorts(sums, codes, x, rows);
    else if (value_bits(layout) == 8) dot_of_bytes(sums, codes, x, rows);
    else dot_of_short_codes(sums, codes, x, rows, first, quads, value_bits(layout));
}
