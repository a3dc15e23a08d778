/* `dot` without VNNI. vpmaddubsw sums pairs of products in 16 bits, and would saturate. */
#pragma once

#include "integers.h"

typedef int16_t shorts __attribute__((vector_size(LANES * 4)));

INLINE ints dot(ints sums, const bits *codes, const int32_t *x, int quads, int width) {
    /* 8-bit codes go as two of 4 bits. A run of quads then sums to at most 32,004. */
    int nibbles = width == 8 ? 2 : 1, run = min(quads, width == 8 ? 8 : 128 >> width);
    UNROLL for (int first = 0; first < quads; first += run) {
        shorts pairs[2] = {0};
        UNROLL for (int q = first; q < first + run; q++)
            UNROLL for (int n = 0; n < nibbles; n++) {
                bits w = codes[q];
                if (width == 8) w = w >> 4 * n & 0x0f0f0f0f;
                pairs[n] += (shorts)WIDE(maddubs_epi16)((Wide)w, (Wide)(x[q] + (ints){0}));
            }
        UNROLL for (int n = 0; n < nibbles; n++)
            sums += (ints)WIDE(madd_epi16)((Wide)pairs[n], WIDE(set1_epi16)(n ? 16 : 1));
    }
    return sums;
}
