/* AVX-512 BF16: activations are rounded to bf16, and one instruction does two products. */
#ifdef __x86_64__
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,fma")
#include <immintrin.h>

#define DOT_BF16
#define LANES 16
#define ROWS 12
#define PANELS 2

#include "attention.h"
#include "linear.h"

const Isa isa_avx512bf16 = {"avx512bf16", linear, attend};
#endif
