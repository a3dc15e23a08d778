/* The float kernels for AVX2. Sums take 12 of the 16 registers. */
#ifdef __x86_64__
#pragma GCC target("avx2,fma,f16c")

/* No register is spare. If GCC chooses the FMA instruction, it spills a sum and loses a third of the speed. */
#define SUMS_IN_PLACE
#define LANES 8
#define ROWS 6
#define PANELS 1
#define LONE_PANELS 4

#include "attention.h"
#include "encoders.h"
#include "floats.h"
#include "recurrent.h"
#include "scan.h"

const FloatKernels floats_avx2 = {
    {prepare, count_tasks, multiply}, attend, convolve, delta_rule, selective_scan, layer_norm, encoder_attention};
#endif
