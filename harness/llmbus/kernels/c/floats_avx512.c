/* The float kernels for AVX-512 without BF16 instructions. Weights are widened to fp32 as they are loaded. */
#ifdef __x86_64__
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma")

#define LANES 16
#define ROWS 12
#define PANELS 2

#include "attention.h"
#include "encoders.h"
#include "floats.h"
#include "recurrent.h"
#include "scan.h"

const FloatKernels floats_avx512 = {
    {prepare, count_tasks, multiply}, attend, convolve, delta_rule, selective_scan, layer_norm, encoder_attention};
#endif
