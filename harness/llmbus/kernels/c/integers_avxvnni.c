/* The quantized matmul for AVX-VNNI, which has vpdpbusd on 256-bit vectors. */
#if defined __x86_64__ && __GNUC__ >= 11
#pragma GCC target("avx2,avxvnni,fma,f16c")

#define INTEGERS integers_avxvnni
#define LANES 8
#define VECTORS 1

#include "integers.h"

INLINE void dot(ints *sums, const bits *codes, const Operand *x, int rows, int first, int quads, Layout layout) {
    (void)layout;
    UNROLL for (int q = first; q < first + quads; q++) EACH_ROW {
        __m256i values = _mm256_set1_epi32(x[r].quads[q]);
        sums[r] = (ints)_mm256_dpbusd_avx_epi32((__m256i)sums[r], (__m256i)codes[q], values);
    }
}
#endif
