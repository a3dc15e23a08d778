/* AVX2: 12 of the 16 registers hold sums. */
#ifdef __x86_64__
#pragma GCC target("avx2,fma,f16c")

/* None is to spare. Left to choose the instruction, GCC spills a sum and loses a third of the rate. */
#define SUMS_IN_PLACE
#define LANES 8
#define ROWS 6
#define PANELS 1
#define LONE_PANELS 4

#include "attention.h"
#include "encoders.h"
#include "floats.h"
#include "recurrent.h"

const FloatKernels floats_avx2 = {
    {prepare, count_tasks, multiply}, attend, convolve, delta_rule, layer_norm, encoder_attention};
#endif
