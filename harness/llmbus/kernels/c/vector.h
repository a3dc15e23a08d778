/* Vectors of LANES floats. The compiler maps them to the instruction set of the including file. */
#pragma once

#include <math.h>
#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef uint32_t bits __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

INLINE vec load(const void *from) { return *(const vec *)from; }
INLINE void store(void *to, vec value) { *(vec *)to = value; }
INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec choose(bits mask, vec yes, vec no) { return (vec)((mask & (bits)yes) | (~mask & (bits)no)); }
INLINE vec larger(vec a, vec b) { return choose((bits)(a > b), a, b); }

INLINE vec add_product(vec sum, vec a, vec b) {
#ifdef SUMS_IN_PLACE
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

/* The first `count` floats at `from`, then zeros: for the ragged end of a row. */
INLINE vec load_some(const float *from, int count) {
    if (count >= LANES) return load(from);
    vec value = {0};
    for (int lane = 0; lane < count; lane++) value[lane] = from[lane];
    return value;
}

INLINE void store_some(float *to, vec value, int count) {
    if (count >= LANES) store(to, value);
    else for (int lane = 0; lane < count; lane++) to[lane] = value[lane];
}

INLINE float sum_lanes(vec value) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += value[lane];
    return sum;
}

INLINE float max_lanes(vec value) {
    float most = value[0];
    for (int lane = 1; lane < LANES; lane++) most = value[lane] > most ? value[lane] : most;
    return most;
}

/* e^x = 2^n e^r. Clamping at 60 keeps later products clear of denormals, which are slow. */
INLINE vec exp_clamped(vec x) {
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    x = larger(splat(-60), -larger(splat(-60), -x));
    vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec series = r * (1.f / 720) + 1.f / 120;
    series = ((((series * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r + 1) * r + 1;
    return series * (vec)(((bits)shifted + 127) << 23);
}

INLINE float inverse_rms(const float *x, int count, float epsilon) {
    vec squares = {0};
    for (int i = 0; i < count; i += LANES) {
        vec value = load_some(x + i, count - i);
        squares += value * value;
    }
    return 1 / sqrtf(sum_lanes(squares) / count + epsilon);
}

/* Rounds to nearest, ties to even. */
INLINE uint16_t to_bf16(float value) {
    uint32_t raw;
    memcpy(&raw, &value, sizeof raw);
    return (raw + 0x7fff + (raw >> 16 & 1)) >> 16;
}
