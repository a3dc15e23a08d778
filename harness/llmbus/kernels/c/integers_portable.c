/* The quantized matmul for any CPU, on 128-bit vectors. */
#define INTEGERS integers_portable
#define LANES 4
#define VECTORS 1

#include "integers.h"

typedef int16_t shorts __attribute__((vector_size(LANES * 4)));

/* Adds the two 16-bit numbers in each lane. */
INLINE ints add_pairs(shorts pairs) { return ((ints)((bits)pairs << 16) >> 16) + ((ints)pairs >> 16); }

INLINE void dot(ints *sums, const bits *codes, const Operand *x, int rows, int first, int quads, Layout layout) {
    UNROLL for (int q = first; q < first + quads; q++) EACH_ROW {
        bits values = x[r].quads[q] + (bits){0};
        shorts even = (shorts)(codes[q] & 0x00ff00ff) * ((shorts)(values << 8) >> 8);
        shorts odd = (shorts)(codes[q] >> 8 & 0x00ff00ff) * ((shorts)values >> 8);
        if (value_bits(layout) == 8) sums[r] += add_pairs(even) + add_pairs(odd);
        else sums[r] += add_pairs(even + odd);
    }
}
