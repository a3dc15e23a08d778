/* Stands in for the two AVX-512 BF16 instructions, as Intel's manual defines them, so that the
 * path that uses them can be tested on any AVX-512 CPU. */
#ifdef __x86_64__
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <immintrin.h>

#define EMULATED static inline __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))

EMULATED __m512 emulated_dot(__m512 sums, __m512bh a, __m512bh b) {
    __m512i x = (__m512i)a, y = (__m512i)b, high = _mm512_set1_epi32(0xffff0000);
    sums = _mm512_fmadd_ps((__m512)(x & high), (__m512)(y & high), sums);
    return _mm512_fmadd_ps((__m512)_mm512_slli_epi32(x, 16), (__m512)_mm512_slli_epi32(y, 16), sums);
}

EMULATED __m256bh emulated_round(__m512 values) {
    __m512i raw = (__m512i)values, odd = _mm512_srli_epi32(raw, 16) & _mm512_set1_epi32(1);
    raw = _mm512_add_epi32(raw, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
    return (__m256bh)_mm512_cvtepi32_epi16(_mm512_srli_epi32(raw, 16));
}

#define _mm512_dpbf16_ps emulated_dot
#define _mm512_cvtneps_pbh emulated_round
#define __builtin_cpu_supports(name) (!strcmp(name, "avx512bf16") || __builtin_cpu_supports(name))
#endif
