// The CPU's vector, in GCC's portable extensions. Intrinsics stand only where those give poor code.
#pragma once
#include <string.h>

#include "elementary.h"
#include "intrinsics.h"
#include "jobs.h"

#define WIDEST (VECTORS * LANES)
#define LINE 64           // bytes
#define LONGEST_SUM 1024  // a longer one is added in parts, since its error grows with its length
#define UNROLLED(i, count) _Pragma("GCC unroll 32") for (int i = 0; i < (count); i++)
#define EACH_LANE(i, count) _Pragma("omp simd") for (long i = 0; i < (count); i++)

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef int8_t Bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

INLINE long round_up(long n, long unit) { return ceil_div(n, unit) * unit; }
INLINE Vector splat(float x) { return x - (Vector){0}; }
INLINE Vector load(const float *from) { return *(const Unaligned *)from; }
INLINE void store(float *to, Vector x) { *(Unaligned *)to = x; }
INLINE Vector pick(Integers first, Vector a, Vector b) {
  return (Vector)((first & (Integers)a) | (~first & (Integers)b));
}

// The part functions touch the first `count` lanes only, or all if there are fewer. Of `larger` and
// `smaller`, the second operand is the result if either is NaN.
#ifdef __AVX512F__
INLINE __mmask16 first_lanes(long count) { return (1u << least(count, LANES)) - 1; }
INLINE Vector load_part(const float *from, long count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), from);
}
INLINE void store_part(float *to, Vector x, long count) { _mm512_mask_storeu_ps(to, first_lanes(count), x); }
INLINE Vector larger(Vector a, Vector b) { return _mm512_max_ps(a, b); }
INLINE Vector smaller(Vector a, Vector b) { return _mm512_min_ps(a, b); }
INLINE Integers widened(Halves x) { return (Integers)_mm512_cvtepu16_epi32((__m256i)x); }
#elif LANES == 8
INLINE __m256i first_lanes(long count) { return (__m256i)((Integers){0, 1, 2, 3, 4, 5, 6, 7} < (int)count); }
INLINE Vector load_part(const float *from, long count) {
  return __builtin_expect(count >= LANES, 1) ? load(from)
                                             : (Vector)_mm256_maskload_ps(from, first_lanes(count));
}
INLINE void store_part(float *to, Vector x, long count) {
  __builtin_expect(count >= LANES, 1) ? store(to, x) : _mm256_maskstore_ps(to, first_lanes(count), x);
}
INLINE Vector larger(Vector a, Vector b) { return _mm256_max_ps(a, b); }
INLINE Vector smaller(Vector a, Vector b) { return _mm256_min_ps(a, b); }
INLINE Integers widened(Halves x) { return (Integers)_mm256_cvtepu16_epi32((__m128i)x); }
#else
INLINE Vector load_part(const float *from, long count) {
  if (count >= LANES) return load(from);
  Vector part = {from[0]};
  UNROLLED(lane, LANES - 2) part[lane + 1] = lane + 1 < count ? from[lane + 1] : 0;
  return part;
}
INLINE void store_part(float *to, Vector x, long count) {
  count >= LANES ? store(to, x) : (void)memcpy(to, &x, count * sizeof(float));
}
INLINE Vector larger(Vector a, Vector b) { return pick(a > b, a, b); }
INLINE Vector smaller(Vector a, Vector b) { return pick(a < b, a, b); }
INLINE Integers widened(Halves x) { return __builtin_convertvector(x, Integers); }
#endif

// The CPU's maximum drops a NaN of one operand.
INLINE Vector larger_or_nan(Vector best, Vector x) { return (Vector)((Integers)larger(x, best) | (x != x)); }

// Writes a whole, aligned vector without first reading its line into the cache. Other threads see it after
// `finish_past_cache`.
INLINE void store_past_cache(float *to, Vector x) {
#ifdef __AVX512F__
  _mm512_stream_ps(to, x);
#elif LANES == 8
  _mm256_stream_ps(to, x);
#else
  store(to, x);
#endif
}

INLINE void finish_past_cache(void) {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// With every register in use, compilers reload and spill if they are free to choose the form of this
// instruction.
INLINE Vector add_product(Vector sum, Vector a, Vector b) {
#if LANES == 8 && defined(__FMA__)
  __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return sum + a * b;
#endif
}

// Of one column, for each step of the depth.
INLINE long weight_bytes(Format format) {
  if (format >= INT8_GROUPS) return 2 + (format == INT8_GROUPS ? GROUP : GROUP / 2);
  return format == INT8 ? 1 : format == BFLOAT16 || format == FLOAT16 ? 2 : 4;
}
INLINE long input_bytes(Format format) { return format == INT8_QUADS ? 1 : format == BFLOAT16_PAIRS ? 2 : 4; }

INLINE Integers from_bytes(const int8_t *from) {
#ifdef __AVX512F__
  return (Integers)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from));
#elif LANES == 8
  return (Integers)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
#else
  return __builtin_convertvector(*(const Bytes *)from, Integers);
#endif
}

// Of each lane, the lowest.
INLINE Bytes to_bytes(Integers x) {
#if LANES == 8
  const __m256i picked = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  const __m128i joined =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(picked), _mm256_extracti128_si256(picked, 1));
  return (Bytes)_mm_cvtsi128_si64(joined);
#else
  return __builtin_convertvector(x, Bytes);
#endif
}

INLINE Vector load_as(Format format, const void *from, long index) {
  if (format == FLOAT32) return load((const float *)from + index);
  if (format == INT8) return __builtin_convertvector(from_bytes((const int8_t *)from + index), Vector);
  const Halves halves = *(const Halves *)((const uint16_t *)from + index);
  if (format == BFLOAT16) return (Vector)(widened(halves) << 16);
#ifdef __AVX512F__
  return _mm512_cvtph_ps((__m256i)halves);
#elif LANES == 8 && defined(__F16C__)
  return _mm256_cvtph_ps((__m128i)halves);
#else
  Vector result = {0};
  for (int lane = 0; lane < LANES; lane++) result[lane] = from_float16(halves[lane]);
  return result;
#endif
}

// Lanes are counted through a and then b.
INLINE Vector shuffled(Vector a, Vector b, Integers order) {
#ifdef __clang__
  Vector result;
  UNROLLED(lane, LANES) result[lane] = (order[lane] < LANES ? a : b)[order[lane] % LANES];
  return result;
#else
  return __builtin_shuffle(a, b, order);
#endif
}

// Each lane changes places with the one that is so far away, a power of two.
INLINE Integers swapped(Integers x, int distance) {
  Integers order;
  UNROLLED(lane, LANES) order[lane] = lane ^ distance;
  return (Integers)shuffled((Vector)x, (Vector)x, order);
}

INLINE Integers higher(Integers a, Integers b) { return (Integers)pick(a > b, (Vector)a, (Vector)b); }

// The lanes of one half of a and of b, in turns.
INLINE Vector zipped(Vector a, Vector b, int half) {
  Integers order;
  UNROLLED(lane, LANES) order[lane] = lane % 2 * LANES + (half * LANES + lane) / 2;
  return shuffled(a, b, order);
}

SPARE static void transpose(const float *from, long from_stride, long rows, long columns, float *to,
                            long to_stride) {
  for (long i = 0; i < rows; i += LANES) {
    for (long j = 0; j < columns; j += LANES) {
      Vector square[LANES], before[LANES];
      UNROLLED(n, LANES) square[n] = load_part(from + least(i + n, rows - 1) * from_stride + j, columns - j);
      UNROLLED(round, __builtin_ctz(LANES)) {
        UNROLLED(n, LANES) before[n] = square[n];
        UNROLLED(n, LANES) square[n] = zipped(before[n / 2], before[(n + LANES) / 2], n % 2);
      }
      UNROLLED(n, LANES) {
        if (j + n < columns) store_part(to + (j + n) * to_stride + i, square[n], rows - i);
      }
    }
  }
}

INLINE bool has_nan(Vector x) {
  bool found = false;
  for (int lane = 0; lane < LANES; lane++) found |= x[lane] != x[lane];
  return found;
}

INLINE float across_lanes(Vector x) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[LANES / 4], sum = {0};
  memcpy(parts, &x, sizeof x);
  UNROLLED(i, LANES / 4) sum += parts[i];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE Vector clamped(Vector x, float low, float high) { return smaller(splat(high), larger(splat(low), x)); }

// Stores `count` columns of a row of the result, which have their bias, but for the epilogue.
INLINE void finish(const Result *result, long row, long column, Vector sum, long count) {
  if (result->residual) sum += load_part(result->residual + row * result->residual_stride + column, count);
  store_part(result->data + row * result->stride + column, clamped(sum, result->low, result->high), count);
}

static __attribute__((noinline)) void narrow(Frame *frame, const Result *result, long r0, long r1, long j0,
                                             long j1) {
  const Narrowed copy = result->copy;
  const long stride = result->stride, count = j1 - j0;
  const float low = copy.low - copy.zero, high = copy.high - copy.zero;
  Vector cut = {0};  // squares
  float last_cut = 0;
  for (long at = r0 * stride + j0; at < r1 * stride; at += stride) {
    const float *from = result->data + at;
    if (copy.format == BFLOAT16_PAIRS) {
      EACH_LANE(j, count) ((uint16_t *)copy.data)[at + j] = as_bfloat16(nearest_bfloat16(from[j]));
      continue;
    }
    int8_t *to = (int8_t *)copy.data + at;
    long j = 0;
    for (; j + LANES <= count; j += LANES) {
      const Vector steps = load(from + j) * copy.factor;
      const Vector within = smaller(larger(steps, splat(low)), splat(high));
      cut += (steps - within) * (steps - within);
      *(Bytes *)(to + j) = to_bytes((Integers)(within + WHOLE) + (int)copy.zero);
    }
    for (; j < count; j++) {
      last_cut += square_beyond(from[j] * copy.factor, low, high);
      to[j] = (int)(rounded_within(from[j] * copy.factor, low, high) + copy.zero);
    }
  }
  if (copy.clipping_cost) note_clipping(frame, (across_lanes(cut) + last_cut) * copy.clipping_cost);
}

INLINE void run_epilogue(Frame *frame, const Result *result, long r0, long r1, long j0, long j1) {
  if (result->epilogue) {
    float *block = result->data + r0 * result->stride + j0;
    if (!result->operands && j1 - j0 == result->stride)
      result->epilogue(frame, 0, r0, r0 + 1, block, result->stride, j0, j0 + (r1 - r0) * result->stride);
    else
      result->epilogue(frame, result->operands, r0, r1, block, result->stride, j0, j1);
  }
  if (result->copy.data) narrow(frame, result, r0, r1, j0, j1);
}
