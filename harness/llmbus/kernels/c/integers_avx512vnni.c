#ifdef __x86_64__
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")

#define INTEGERS integers_avx512vnni
#define LANES 16
#define VECTORS 2

#include "integers.h"

INLINE ints dot(ints sums, const bits *codes, const int32_t *x, int quads, int width) {
    (void)width;
    UNROLL for (int q = 0; q < quads; q++)
        sums = (ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes[q], _mm512_set1_epi32(x[q]));
    return sums;
}
#endif
