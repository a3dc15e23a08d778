/* The quantized matmul for Arm CPUs that have the sdot instruction. */
#ifdef __aarch64__
#pragma GCC target("arch=armv8.2-a+dotprod")

#define INTEGERS integers_dotprod
#define LANES 4
#define VECTORS 2

#include "integers.h"

INLINE void dot(ints *sums, const bits *codes, const Operand *x, int rows, int first, int quads, Layout layout) {
    /* sdot takes signed codes. Flipping the top bit takes the centre off, so `sums` need not. */
    if (value_bits(layout) == 8) EACH_ROW sums[r] = (ints){0};
    UNROLL for (int q = first; q < first + quads; q++) EACH_ROW {
        bits w = codes[q] ^ (value_bits(layout) == 8 ? 0x80808080 : 0);
        sums[r] = vdotq_s32(sums[r], (int8x16_t)w, (int8x16_t)vdupq_n_s32(x[r].quads[q]));
    }
}
#endif
