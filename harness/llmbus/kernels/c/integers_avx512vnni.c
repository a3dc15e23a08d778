/* The quantized matmul for AVX-512 VNNI, whose vpdpbusd sums four products of bytes. */
#ifdef __x86_64__
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")

#define INTEGERS integers_avx512vnni
#define LANES 16
#define VECTORS 2

#include "integers.h"

INLINE void dot(ints *sums, const bits *codes, const Operand *x, int rows, int first, int quads, Layout layout) {
    (void)layout;
    UNROLL for (int q = first; q < first + quads; q++) EACH_ROW {
        __m512i values = _mm512_set1_epi32(x[r].quads[q]);
        sums[r] = (ints)_mm512_dpbusd_epi32((__m512i)sums[r], (__m512i)codes[q], values);
    }
}
#endif
