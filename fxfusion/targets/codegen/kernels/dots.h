// Dot products of narrow numbers. Each lane holds a word of 32 bits: four bytes, or two bfloat16.
#pragma once
#include "vectors.h"

#ifdef __aarch64__
#include <arm_neon.h>
#elif INT8_DOT == 4 || defined(__AVX512BF16__)
#include <immintrin.h>
#endif

typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint32_t Word __attribute__((aligned(1), may_alias));

INLINE Words repeated(const float *input, long k) { return ((const Word *)input)[k] + (Words){0}; }

// Arm's instruction is for two signed operands, so there the input is taken to be this much less.
#if INT8_DOT == 4 && defined(__aarch64__)
#define SHIFT 128
#else
#define SHIFT 0
#endif

INLINE Words add_quads(Words sum, Words a, Words b) {
#if SHIFT
  return (Words)vdotq_s32((int32x4_t)sum, (int8x16_t)(a ^ 0x80808080), (int8x16_t)b);
#elif INT8_DOT == 4 && LANES == 16
  return (Words)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif INT8_DOT == 4
  return (Words)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#else
  UNROLLED(i, 4) sum += (a >> 8 * i & 255) * (Words)((Integers)(b << (24 - 8 * i)) >> 24);
  return sum;
#endif
}

INLINE Words add_pairs(Words sum, Words a, Words b) {
#if defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && !defined(AS_IF_AVX512)
  return (Words)vbfdotq_f32((float32x4_t)sum, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
#elif defined(__AVX512BF16__)
  return (Words)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b);
#else
  const Vector even = (Vector)sum + (Vector)(a << 16) * (Vector)(b << 16);
  return (Words)(even + (Vector)(a & 0xffff0000) * (Vector)(b & 0xffff0000));
#endif
}

#if INT8_DOT == 2
// x86 without VNNI. The instructions are written out, or compilers reorder them and spill.
INLINE Words in_register(const void *from) {
  Words x;
  __asm__ volatile("vmovups %1, %0" : "=v"(x) : "m"(*(const Words *)from));
  return x;
}

INLINE Words in_16_bits(Words input, Words factors) {
  Words pairs;
  __asm__ volatile("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(input), "v"(factors));
  return pairs;
}

INLINE Words input_word(const float *input, long k) {
  Words x;
  __asm__ volatile("vpbroadcastd %1, %0" : "=v"(x) : "m"(((const Word *)input)[k]));
  return x;
}
#endif
