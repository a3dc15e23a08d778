/* The quantized matmul for AVX-512 without VNNI. */
#ifdef __x86_64__
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma")

#define INTEGERS integers_avx512
#define LANES 16
#define VECTORS 2
#define Wide __m512i
#define WIDE(name) _mm512_##name

#include "maddubs.h"
#endif
