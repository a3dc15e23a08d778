/* The quantized matmul for AVX2 without VNNI. */
#ifdef __x86_64__
#pragma GCC target("avx2,fma,f16c")

#define INTEGERS integers_avx2
#define LANES 8
#define VECTORS 1
#define TILE 4
#define Wide __m256i
#define WIDE(name) _mm256_##name

#include "maddubs.h"
#endif
