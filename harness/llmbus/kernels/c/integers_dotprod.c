#ifdef __aarch64__
#pragma GCC target("arch=armv8.2-a+dotprod")

#define INTEGERS integers_dotprod
#define LANES 4
#define VECTORS 2

#include "integers.h"

INLINE ints dot(ints sums, const bits *codes, const int32_t *x, int quads, int width) {
    /* sdot takes signed codes. Flipping the top bit takes the centre off, so `sums` need not. */
    if (width == 8) sums = (ints){0};
    UNROLL for (int q = 0; q < quads; q++) {
        bits w = codes[q] ^ (width == 8 ? 0x80808080 : 0);
        sums = vdotq_s32(sums, (int8x16_t)w, (int8x16_t)vdupq_n_s32(x[q]));
    }
    return sums;
}
#endif
