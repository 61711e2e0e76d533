// Elementary functions of one float, without branches or calls, so that the compiler can vectorise the loops
// that use them. The polynomials are minimax fits, and each function is within about 1e-6 of the true value.
// A NaN passes through all of them.
#pragma once
#include "team.h"

#define INF __builtin_inff()

INLINE float multiply_add(float a, float b, float c) {
#if defined(__FMA__) || defined(__aarch64__)
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

typedef union {
  float number;
  uint32_t bits;
} Float;

INLINE uint32_t bits_of(float x) { return (Float){.number = x}.bits; }
INLINE float from_bits(uint32_t bits) { return (Float){.bits = bits}.number; }
INLINE float at_least(float x, float low) { return x < low ? low : x; }
INLINE float at_most(float x, float high) { return high < x ? high : x; }
INLINE float maximum(float a, float b) { return ((a > b) | (a != a)) ? a : b; }
INLINE float minimum(float a, float b) { return ((a < b) | (a != a)) ? a : b; }

// GCC compiles a clamp to a known number as a comparison and a blend, and to a variable as a single
// instruction.
__attribute__((weak, visibility("hidden"))) float BINARY_RANGE[] = {-127, 128}, NATURAL_RANGE[] = {-104, 89},
                                                  TAIL_END = 6;

// In pairs of terms, since the length of the chain of operations is what sets the pace of these functions.
INLINE float polynomial(float x, int count, const float *coefficients) {
  const float *last = coefficients + (count - 1) / 2 * 2;
  float sum = count % 2 ? last[0] : multiply_add(last[1], x, last[0]);
#ifdef __clang__
#pragma unroll  // given a count, it unrolls too late to vectorise the loop around this one
#else
#pragma GCC unroll 4
#endif
  for (int i = (count - 3) / 2 * 2; i >= 0; i -= 2) {
    sum = multiply_add(sum, x * x, multiply_add(coefficients[i + 1], x, coefficients[i]));
  }
  return sum;
}
#define POLYNOMIAL(x, ...) polynomial(x, sizeof((float[]){__VA_ARGS__}) / 4, (const float[]){__VA_ARGS__})

// Adding this rounds to a whole number, and leaves that plus 127, a float's exponent, in the low bits of the
// sum.
#define ROUNDER (12582912.f + 127)
#define LOG2_E 1.44269504f

// 2^x = *whole * result, for x from -127, which gives 0 and no slow subnormal number, to 128, which gives
// infinity.
INLINE float power_of_two(float x, float *whole) {
  const float sum = x + ROUNDER, rest = x - (sum - ROUNDER);
  *whole = from_bits(bits_of(sum) << 23);
  return POLYNOMIAL(rest, 1, 0.693146978f, 0.240222421f, 0.0555073374f, 0.00967151245f, 0.00132647267f);
}

// For x up to 0, and to an absolute error.
INLINE float decay(float x) {
  float whole;
  const float fraction = power_of_two(at_least(x * LOG2_E, BINARY_RANGE[0]), &whole);
  return fraction * whole;
}

INLINE float exponential(float x) {
  const float within = at_most(at_least(x, NATURAL_RANGE[0]), NATURAL_RANGE[1]);
  const float sum = multiply_add(within, LOG2_E, ROUNDER), n = sum - ROUNDER;
  const float rest = multiply_add(n, 2.12194440e-4f, multiply_add(n, -0.693359375f, within));
  const uint32_t both = bits_of(sum) + 127, half = both >> 1;  // two factors reach the ends of the range
  return POLYNOMIAL(rest, 1, 0.999999707f, 0.499991493f, 0.166676365f, 0.0418979636f, 0.00829030794f) *
         from_bits(half << 23) * (x < -104 ? 0 : from_bits((both - half) << 23));
}

// x * sigmoid(gate)
INLINE float gated(float x, float gate) {
  float whole;
  const float fraction =
      power_of_two(at_most(at_least(gate * -LOG2_E, BINARY_RANGE[0]), BINARY_RANGE[1]), &whole);
  return x / multiply_add(fraction, whole, 1);
}

INLINE float hyperbolic_tangent(float x) {
  const float square = x * x, size = __builtin_fabsf(x);
  const float near = size * POLYNOMIAL(square, 1, -0.333326216f, 0.133135208f, -0.0522311107f, 0.015640487f);
  const float small = decay(-2 * size), far = (1 - small) / (1 + small);
  return __builtin_copysignf(size < 0.6f ? near : far, x);
}

// The share of a standard normal distribution that lies above size >= 0, to an absolute error.
INLINE float normal_tail(float size) {
  const float near = at_most(size, TAIL_END);
  float whole;
  const float fraction =
      power_of_two(POLYNOMIAL(near, -1.00000149f, -1.15109689f, -0.459101723f, -0.0530134995f, 0.00787253181f,
                              -0.000723394399f, 2.98142614e-05f),
                   &whole);
  return fraction * (size < 6 ? whole : 0);
}

INLINE float error_function(float x) {
  const float size = __builtin_fabsf(x), far = 1 - 2 * normal_tail(size * 1.41421356f);
  const float near =
      POLYNOMIAL(x * x, 1.12837916f, -0.376125171f, 0.112810535f, -0.0266497191f, 0.00451614038f);
  return __builtin_copysignf(size < 0.6f ? size * near : far, x);
}

INLINE float gelu(float x) {
  const float tail = normal_tail(__builtin_fabsf(x));
  return x * (x > 0 ? 1 - tail : tail);
}

INLINE float tanh_gelu(float x) { return gated(x, x * multiply_add(x * x, 0.0713548163f, 1.59576912f)); }

// log(1 + x) for x in [0, 1], as 2 atanh(x / (2 + x)).
INLINE float log_of_one_plus(float x) {
  const float ratio = x / (2 + x);
  return ratio * POLYNOMIAL(ratio * ratio, 2, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f, 2 / 11.f, 2 / 13.f);
}

// log(one + x), where `one` is 0 or 1. In float64, so that it rounds as libm's does: positions are put into
// buckets by truncating a ratio of logarithms.
INLINE float scaled_logarithm(float one, float x, double scale) {
  const float near = one + x, normal = near < 0x1p-126f ? near * 0x1p24f : near;
  const int32_t n = ((int32_t)(bits_of(normal) - bits_of(0.70710678f)) >> 23) - (near < 0x1p-126f ? 24 : 0);
  const double power =
      (double)from_bits((uint32_t)((n >> 1) + 127) << 23) * from_bits((uint32_t)(n - (n >> 1) + 127) << 23);
  const double ratio = ((one - power) + x) / ((one + power) + x), square = ratio * ratio;
  const double high = 2 / 7. + square * (2 / 9. + square * (2 / 11. + square * (2 / 13.)));
  const double rest = ratio * (2 + square * (2 / 3. + square * (2 / 5. + square * high)));
  const float result = (n * 0.6931471805599453 + rest) * scale;
  const float outside = near == 0 ? -INF : near < 0 ? INF - INF : x;
  return ((near > 0) & (near < INF) & (x != 0)) ? result : outside;
}

INLINE float logarithm(float x) { return scaled_logarithm(0, x, 1); }
INLINE float logarithm_of_next(float x) { return scaled_logarithm(1, x, 1); }
INLINE float binary_logarithm(float x) { return scaled_logarithm(0, x, 1.4426950408889634); }

INLINE float softplus(float x) { return at_least(x, 0) + log_of_one_plus(exponential(-__builtin_fabsf(x))); }

// x * tanh(softplus(x)), with one exponential. Past 20, the ratio is 1.
INLINE float mish(float x) {
  const float power = exponential(at_most(x, 20)), sum = power * (power + 2);
  return x * (sum / (sum + 2));
}

INLINE float exp_minus_one(float x) {
  const float near = x * POLYNOMIAL(x, 1, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f);
  return __builtin_fabsf(x) < 0.25f ? near : exponential(x) - 1;
}

// Of the functions for 16 bits, `nearest` rounds, to the even one of two, and `as` takes a number that fits.
INLINE float from_bfloat16(uint16_t x) { return from_bits((uint32_t)x << 16); }
INLINE uint16_t as_bfloat16(float x) { return bits_of(x) >> 16; }

INLINE float nearest_bfloat16(float x) {
  return from_bits((x != x ? 0x7fc00000 : bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) & 0xffff0000);
}

#define EXPONENT_GAP (112 << 23)  // between the biases of float32 and float16

INLINE float from_float16(uint16_t x) {
  const uint32_t size = x & 0x7fff, normal = (size << 13) + (size < 0x7c00 ? 1 : 2) * EXPONENT_GAP;
  const float magnitude = size < 0x400 ? (float)(int32_t)size * 0x1p-24f : from_bits(normal);
  return from_bits(bits_of(magnitude) | (uint32_t)(x & 0x8000) << 16);
}

INLINE uint16_t as_float16(float x) {
  const float size = __builtin_fabsf(x);
  const uint32_t normal = (bits_of(size) - (size < INF ? 1 : 2) * EXPONENT_GAP) >> 13;
  return (size < 0x1p-14f ? bits_of(size + 0.5f) & 0x3ff : normal) | (bits_of(x) >> 16 & 0x8000);
}

// A sum with a number 2^13 times as large drops the digits that float16 lacks.
INLINE float nearest_float16(float x) {
  const float size = __builtin_fabsf(x),
              large = from_bits(bits_of(at_least(size, 0x1p-14f)) & 0x7f800000) * 0x1p13f;
  return __builtin_copysignf(size >= 65520 ? INF : (size + large) - large, x);
}

#define WHOLE 12582912.f  // a small number plus this is rounded, and stands in the low bits

// Here a NaN gives `low`.
INLINE float rounded_within(float x, float low, float high) {
  return (at_most(x > low ? x : low, high) + WHOLE) - WHOLE;
}

INLINE float square_beyond(float x, float low, float high) {
  const float cut = x - at_most(at_least(x, low), high);
  return cut * cut;
}

// The layers of a call add up their shares of the clipping that it may have. Past the whole of it, or for a
// NaN, this gives up. The result is only there for a loop to store.
static inline float note_clipping(Frame *frame, float share) {
  const long whole = 1L << 40;
  if (share == 0) return 0;
  if (!(share < 1) || __atomic_add_fetch(&frame->clipped, (long)(share * whole), __ATOMIC_RELAXED) > whole)
    give_up(frame);
  return share;
}
