/* The float kernels for 128-bit vectors, which every x86-64 (16 registers) and Arm (32 registers) CPU has. */
#define LANES 4
#ifdef __aarch64__
#define ROWS 5
#else
#define ROWS 2
#endif
#define PANELS 1

#include "attention.h"
#include "encoders.h"
#include "floats.h"
#include "recurrent.h"
#include "scan.h"

const FloatKernels floats_portable = {
    {prepare, count_tasks, multiply}, attend, convolve, delta_rule, selective_scan, layer_norm, encoder_attention};
