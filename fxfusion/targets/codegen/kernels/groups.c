// Multiplies rows of Groups by one panel of int8 or int4 weights in groups. Each group is added up in whole
// numbers, and then scaled into a float32 sum.
//
// For each group a panel holds [width] scales in bfloat16, and then [words][width] words of unsigned weights,
// which stand for 128 or 8 less. With int4, byte b holds weight b in its low half and b + 16 in its high one.
#include "groups.h"

#include "dots.h"
#include "panel.h"

#define WORDS (GROUP / 4)  // of the input
#define MOST_ROWS (INT8_DOT == 2 ? 4 : ROWS)

INLINE Words nibbles(Words x, int half) { return (half ? x >> 4 : x) & 0x0f0f0f0f; }

#if INT8_DOT == 2
// Without VNNI, products are added in 16 bits, which hold a whole group of nibbles. A byte is taken as two.
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
#if LANES == 16
#define X86(name, a, b) _mm512_##name##_epi16((__m512i)(a), (__m512i)(b))
#else
#define X86(name, a, b) _mm256_##name##_epi16((__m256i)(a), (__m256i)(b))
#endif
#endif

INLINE void add_group(int rows, int vectors, Format format, const Group *const *inputs, long k,
                      const Words *weights, long step, Words sums[][VECTORS]) {
  const int halves = format == INT4_GROUPS ? 2 : 1;
#if INT8_DOT == 2
#pragma GCC unroll 1
  for (int plane = 0; plane < 2 / halves; plane++) {
    Shorts narrow[ROWS][VECTORS];
    EACH_SUM(i, j) narrow[i][j] = (Shorts){0};
#pragma GCC unroll 1
    for (int word = 0; word < WORDS / halves; word++) {
      UNROLLED(half, halves)
        EACH_SUM(i, j) {
          const Words input = repeated((const float *)inputs[i][k].values, word + half * WORDS / 2);
          const Words factors = weights[word * step + j] >> 4 * (plane + half) & 0x0f0f0f0f;
          narrow[i][j] += (Shorts)X86(maddubs, factors, input);
        }
    }
    EACH_SUM(i, j) sums[i][j] += (Words)X86(madd, narrow[i][j], (Shorts){0} + (int16_t)(1 << 4 * plane));
  }
#else
#pragma GCC unroll 1
  for (int word = 0; word < WORDS / halves; word++, weights += step) {
    UNROLLED(half, halves)
      EACH_SUM(i, j) {
        const Words input = repeated((const float *)inputs[i][k].values, word + half * WORDS / 2);
        sums[i][j] = add_quads(sums[i][j], halves == 2 ? nibbles(weights[j], half) : weights[j], input);
      }
  }
#endif
}

INLINE void tile(int rows, int vectors, Format format, const Strip *strip, long row, Turns turns) {
  const long width = strip->width, lines = ceil_div(turns.span, strip->depth * LINE);
  const int zero = format == INT4_GROUPS ? 8 : 128;
  const Group *inputs[ROWS];
  Vector totals[ROWS][VECTORS];
  long at[ROWS];
  start_tile(rows, vectors, strip, row, at);
  UNROLLED(i, rows) inputs[i] = (const Group *)strip->inputs[at[i]] + strip->input_offset;
  EACH_SUM(i, j) totals[i][j] = (Vector){0};
  const uint16_t *scales = strip->weights;
  for (long k = 0; k < strip->depth; k++, scales += width * weight_bytes(format) / 2) {
    for (long line = 0; line < lines; line++) {
      if (rows > 2)
        __builtin_prefetch(turns.ahead + k * turns.pace + line * LINE, 0, 2);
      else
        fetch_beyond((const char *)scales + line * LINE);
    }
    Words sums[ROWS][VECTORS];
    EACH_SUM(i, j) sums[i][j] = (Words){0} + (uint32_t)inputs[i][k].sum * (SHIFT - zero);
    add_group(rows, vectors, format, inputs, k, (const Words *)(scales + width), width / LANES, sums);
    UNROLLED(j, vectors) {
      const Vector scale = load_as(BFLOAT16, scales, j * LANES);
      UNROLLED(i, rows)
        totals[i][j] += __builtin_convertvector((Integers)sums[i][j], Vector) * scale * inputs[i][k].step;
    }
  }
  store_tile(rows, vectors, strip, at, totals);
}

// Tiles of several rows take turns to fetch the next panel, as in panel.c.
INLINE void tiles(int vectors, Format format, const Strip *strip) {
  const long bytes = strip->width * weight_bytes(format);
  const long pace = ceil_div(bytes, ceil_div(strip->rows, MOST_ROWS));
  Turns turns = {strip->ahead ? strip->ahead : strip->weights, pace, pace * strip->depth};
  if (strip->rows == 1) return tile(1, vectors, format, strip, 0, turns);
  for (long row = 0, left; (left = round_up(strip->rows - row, 2)) > 0; turns.ahead += turns.span) {
    if (left == 2)
      tile(2, vectors, format, strip, row, turns), row += 2;
    else if (left == 4 || left == 8 || MOST_ROWS == 4)
      tile(4, vectors, format, strip, row, turns), row += 4;
    else
      tile(ROWS, vectors, format, strip, row, turns), row += ROWS;
  }
}

INLINE void in_format(int vectors, const Strip *strip) {
  strip->format == INT4_GROUPS ? tiles(vectors, INT4_GROUPS, strip) : tiles(vectors, INT8_GROUPS, strip);
}

void multiply_groups(const Strip *strip) { FOR_ITS_WIDTH(in_format, strip); }
