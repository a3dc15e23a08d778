/* Stands in for the VNNI and BF16 instructions, as Intel's manual defines them, so that the paths
 * that use them can be tested on any CPU with vectors of their width. */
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

/* Unsigned bytes times signed ones, four to a lane: as 16-bit numbers, the even and then the odd. */
#define EMULATE_BYTE_DOT(name, Type, mm)                                                            \
    Type name(Type sums, Type a, Type b) {                                                          \
        Type even = mm##madd_epi16(a & mm##set1_epi16(0xff), mm##srai_epi16(mm##slli_epi16(b, 8), 8)); \
        Type odd = mm##madd_epi16(mm##srli_epi16(a, 8), mm##srai_epi16(b, 8));                      \
        return mm##add_epi32(sums, mm##add_epi32(even, odd));                                       \
    }

EMULATED EMULATE_BYTE_DOT(emulated_byte_dot_512, __m512i, _mm512_)
static inline __attribute__((target("avx2"))) EMULATE_BYTE_DOT(emulated_byte_dot_256, __m256i, _mm256_)

#ifdef EMULATE_avx512bf16
#define _mm512_dpbf16_ps emulated_dot
#define _mm512_cvtneps_pbh emulated_round
#endif
#ifdef EMULATE_avx512vnni
#define _mm512_dpbusd_epi32 emulated_byte_dot_512
#define _mm512_dpwssd_epi32(sums, a, b) _mm512_add_epi32(sums, _mm512_madd_epi16(a, b))
#endif
#ifdef EMULATE_avxvnni
#define _mm256_dpbusd_avx_epi32 emulated_byte_dot_256
#endif
#define __builtin_cpu_supports(name) \
    (strstr(name, "vnni") || strstr(name, "bf16") || __builtin_cpu_supports(name))
#endif
