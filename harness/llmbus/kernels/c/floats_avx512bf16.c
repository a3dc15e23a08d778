/* The float kernels for AVX-512 BF16. Activations are rounded to bf16, and one instruction multiplies two pairs. */
#ifdef __x86_64__
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,fma")

#define DOT_BF16
#define LANES 16
#define ROWS 12
#define PANELS 2

#include "attention.h"
#include "encoders.h"
#include "floats.h"
#include "recurrent.h"
#include "scan.h"

const FloatKernels floats_avx512bf16 = {
    {prepare, count_tasks, multiply}, attend, convolve, delta_rule, selective_scan, layer_norm, encoder_attention};
#endif
