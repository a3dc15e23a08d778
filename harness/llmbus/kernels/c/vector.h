/* Vectors of LANES floats. The compiler maps them to the instruction set of the including file. */
#pragma once

#include <math.h>
#include <string.h>

#include "kernels.h"

#if defined __aarch64__
#include <arm_neon.h>
#elif LANES > 4
#include <immintrin.h>
#endif

#define UNROLL _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef uint32_t bits __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef uint16_t narrow_shorts __attribute__((vector_size(LANES * 2), aligned(2), may_alias));
typedef int8_t narrow_bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

/* Adding this to a float leaves the nearest integer in its low bits. */
#define ROUNDER 0x1.8p23f

INLINE vec load(const void *from) { return *(const vec *)from; }
INLINE void store(void *to, vec value) { *(vec *)to = value; }
INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec choose(bits mask, vec yes, vec no) { return (vec)((mask & (bits)yes) | (~mask & (bits)no)); }
INLINE vec magnitude(vec value) { return (vec)((bits)value & 0x7fffffff); }
INLINE vec to_floats(ints value) { return __builtin_convertvector(value, vec); }

INLINE vec larger(vec a, vec b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return choose((bits)(a > b), a, b);
#endif
}

/* Returns sum + a * b. The FMA is explicit: where `sum` is a product too, two copies of a loop might otherwise each
 * fuse a different one, and round differently. */
INLINE vec multiply_add(vec sum, vec a, vec b) {
#ifdef SUMS_IN_PLACE
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#elif LANES == 16
    return _mm512_fmadd_ps(a, b, sum);
#elif LANES == 8
    return _mm256_fmadd_ps(a, b, sum);
#elif defined __aarch64__
    return vfmaq_f32(sum, a, b);
#else
    return sum + a * b;
#endif
}

/* Prefetches into the L2 cache, which can wait for many more lines at once than the L1 cache can. */
INLINE void prefetch_lines(const char *from, size_t bytes) {
    UNROLL for (size_t line = 0; line < bytes; line += 64) __builtin_prefetch(from + line, 0, 2);
}

/* Loads the first `count` floats at `from` and fills up with zeros, for the ragged end of a row. */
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

/* Returns 0, 1, 2, ... It reads a table, because GCC would build the vector anew at each call, a lane at a time. */
INLINE ints lane_numbers(void) {
    static const int32_t lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ints)load(lanes);
}

INLINE bits lanes_below(int count) { return (bits)(lane_numbers() < count); }

/* Exchanges the lanes that are `distance` apart. */
INLINE vec swapped(vec value, int distance) { return __builtin_shuffle(value, (bits)lane_numbers() ^ distance); }

INLINE float sum_lanes(vec value) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2) value += swapped(value, distance);
    return value[0];
}

INLINE float max_lanes(vec value) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2)
        value = larger(value, swapped(value, distance));
    return value[0];
}

/* e^x = 2^n e^r. Clamping at 60 keeps later products clear of denormals, which are slow. */
INLINE vec exp_clamped(vec x) {
    x = larger(splat(-60), -larger(splat(-60), -x));
    vec shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec series = r * (1.f / 720) + 1.f / 120;
    series = ((((series * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r + 1) * r + 1;
    return series * (vec)(((bits)shifted + 127) << 23);
}

/* Returns x times the normal distribution's mass below x. A tail's mass is the exponential of a polynomial, which is
 * fitted so that the result is within 4e-7. */
INLINE vec exact_gelu(vec x) {
    vec size = -larger(splat(-6), -magnitude(x));
    vec power = (size * 2.18818158e-5f - 5.23480444e-4f) * size + 5.56732524e-3f;
    power = (((power * size - 0.0369662029f) * size - 0.318041889f) * size - 0.797935183f) * size - 0.693144468f;
    return larger(splat(0), x) - size * exp_clamped(power);
}

#define SWIGLU_LIMIT 7.f

/* A NaN in `value` stays one. */
INLINE vec capped(vec value, float limit) { return -larger(splat(-limit), -value); }

/* GELU's tanh form is a sigmoid of twice the argument. */
INLINE vec activate(Activation activation, vec x) {
    if (activation == EXACT_GELU) return exact_gelu(x);
    if (activation == SIGMOID) return 1 / (1 + exp_clamped(-x));
    if (activation == SILU) return x / (1 + exp_clamped(-x));
    if (activation == SQUARED_RELU) return larger(splat(0), x) * x;
    if (activation == CLAMPED_SILU) return x = capped(x, SWIGLU_LIMIT), x / (1 + exp_clamped(x * -1.702f));
    return x / (1 + exp_clamped(-x * (1.59576912f + 0.0713548163f * x * x)));
}

INLINE vec gated_unit(Activation activation, vec gate, vec up) {
    if (activation == CLAMPED_SILU) up = larger(splat(-SWIGLU_LIMIT), capped(up, SWIGLU_LIMIT)) + 1;
    return activate(activation, gate) * up;
}

INLINE float dot_product(const float *a, const float *b, int count) {
    vec sums[4] = {0}; /* A single sum would wait for its own last addition. */
    int i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES)
        UNROLL for (int s = 0; s < 4; s++) sums[s] = multiply_add(sums[s], load(a + i + s * LANES), load(b + i + s * LANES));
    for (; i < count; i += LANES) sums[0] = multiply_add(sums[0], load_some(a + i, count - i), load_some(b + i, count - i));
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

INLINE float inverse_rms(const float *x, int count, float epsilon) {
    return 1 / sqrtf(dot_product(x, x, count) / count + epsilon);
}

INLINE vec load_f16(const void *from) {
#if LANES == 16
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
#elif LANES == 8
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
#elif defined __aarch64__
    return vcvt_f32_f16(vld1_f16(from));
#else
    bits raw = __builtin_convertvector(*(const narrow_shorts *)from, bits);
    bits not_finite = (bits)((raw & 0x7c00) == 0x7c00) & 0x7f800000;
    return (vec)((raw & 0x8000) << 16 | (raw & 0x7fff) << 13 | not_finite) * 0x1p112f;
#endif
}

INLINE vec load_int8(const void *from) {
#if LANES == 16
    return to_floats((ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)));
#elif LANES == 8
    return to_floats((ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)));
#else
    return __builtin_convertvector(*(const narrow_bytes *)from, vec);
#endif
}

/* Stores the low byte of each lane. Without the intrinsics, GCC moves them one by one. */
INLINE void store_low_bytes(void *to, ints value) {
#if LANES == 16
    _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)value));
#elif LANES == 8
    __m256i quads = _mm256_shuffle_epi8((__m256i)value, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(quads), _mm256_extracti128_si256(quads, 1)));
#else
    *(narrow_bytes *)to = __builtin_convertvector(value, narrow_bytes);
#endif
}

/* Drops the low `count` bits, rounding to nearest with ties to even. */
INLINE bits shortened(bits raw, int count) {
    return (raw + ((1 << (count - 1)) - 1) + (raw >> count & 1)) >> count;
}

#define F16_NAN 0x7e00

/* Marks the lanes that would round to infinity in F16, or are NaN. */
INLINE bits beyond_f16(vec value) { return ~(bits)(magnitude(value) < 65520); }

/* Converts to BF16 or F16. F16 saturates at its largest number, so the caller must check `beyond_f16`. */
INLINE narrow_shorts to_halves(vec value, Format format) {
    if (format == BF16) return __builtin_convertvector(shortened((bits)value, 16), narrow_shorts);
    vec size = -larger(-magnitude(value), splat(-65504));
    bits raw = shortened((bits)(size * 0x1p-112f), 13) | ((bits)value >> 16 & 0x8000);
    return __builtin_convertvector(raw, narrow_shorts);
}
