#if defined __x86_64__ && __GNUC__ >= 11
#pragma GCC target("avx2,avxvnni,fma,f16c")

#define INTEGERS integers_avxvnni
#define LANES 8
#define VECTORS 1

#include "integers.h"

INLINE ints dot(ints sums, const bits *codes, const int32_t *x, int quads, int width) {
    (void)width;
    UNROLL for (int q = 0; q < quads; q++)
        sums = (ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes[q], _mm256_set1_epi32(x[q]));
    return sums;
}
#endif
