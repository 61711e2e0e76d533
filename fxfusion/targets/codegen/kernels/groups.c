// Multiplies rows of Groups by one panel of int8 or int4 weights in groups. Each group is added up in whole
// numbers, and then scaled into a float32 sum.
//
// For each group a panel holds [width] scales in bfloat16, and then [words][width] words of unsigned weights,
// which stand for 128 or 8 less. With int4, byte b holds weight b in its low half and b + 16 in its high one.
#include "groups.h"

#include "panel.h"

#define WORDS (GROUP / 4)  // of the input

#if INT8_DOT == 2
// Products are added in 16 bits, which hold those of a whole group of nibbles. A byte is taken as two.
static const uint8_t LOW_NIBBLES[4 * LANES] = {[0 ... 4 * LANES - 1] = 15};
static const int16_t WORTHS[2][2 * LANES] = {{[0 ... 2 * LANES - 1] = 1}, {[0 ... 2 * LANES - 1] = 16}};

INLINE void add_nibbles(int rows, int vectors, int half, bool is_first, const Group *const *inputs, long word,
                        const Words *weights, Words narrow[][VECTORS]) {
  Words factors[VECTORS];
  UNROLLED(j, vectors) {
    factors[j] = in_register(weights + j) >> 4 * half;
    __asm__ volatile("vandps %1, %0, %0" : "+v"(factors[j]) : "m"(LOW_NIBBLES));
  }
  UNROLLED(i, rows) {
    const Words input = input_word((const float *)inputs[i]->values, word);
    UNROLLED(j, vectors) {
      const Words pairs = in_16_bits(factors[j], input);
      if (is_first)
        narrow[i][j] = pairs;
      else
        __asm__ volatile("vpaddw %1, %0, %0" : "+v"(narrow[i][j]) : "v"(pairs));
    }
  }
}

INLINE void sums_of_group(int rows, int vectors, Format format, const Group *const *inputs,
                          const Words *weights, long step, Words sums[][VECTORS]) {
  const int planes = format == INT4_GROUPS ? 1 : 2, words = WORDS * planes / 2;
  UNROLLED(plane, planes) {
    Words narrow[ROWS][VECTORS];
    UNROLLED(word, WORDS) {
      const Words *own = weights + word % words * step;
      add_nibbles(rows, vectors, plane + word / words, !word, inputs, word, own, narrow);
    }
    EACH_SUM(i, j) {
      __asm__ volatile("vpmaddwd %1, %0, %0" : "+v"(narrow[i][j]) : "m"(WORTHS[plane]));
      sums[i][j] = narrow[i][j] + (plane ? sums[i][j] : input_word((const float *)&inputs[i]->surplus, 0));
    }
  }
}
#else
INLINE void sums_of_group(int rows, int vectors, Format format, const Group *const *inputs,
                          const Words *weights, long step, Words sums[][VECTORS]) {
  const int halves = format == INT4_GROUPS ? 2 : 1;
  EACH_SUM(i, j) sums[i][j] = repeated((const float *)&inputs[i]->surplus, 0);
#pragma GCC unroll 1
  for (int word = 0; word < WORDS / halves; word++, weights += step) {
    UNROLLED(half, halves)
      EACH_SUM(i, j) {
        const Words factors = weights[j] >> 4 * half & (halves == 2 ? 0x0f0f0f0fu : ~0u);
        const Words input = repeated((const float *)inputs[i]->values, word + half * WORDS / 2);
        sums[i][j] = add_quads(sums[i][j], factors, input);
      }
  }
}
#endif

INLINE void tile(int rows, int vectors, Format format, const Strip *strip, long row, Turns turns) {
  const long width = strip->width, lines = ceil_div(turns.span, strip->depth * LINE);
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
    sums_of_group(rows, vectors, format, inputs, (const Words *)(scales + width), width / LANES, sums);
    UNROLLED(j, vectors) {
      const Vector scale = load_as(BFLOAT16, scales, j * LANES);
      UNROLLED(i, rows)
        totals[i][j] += __builtin_convertvector((Integers)sums[i][j], Vector) * scale * inputs[i]->step;
    }
    UNROLLED(i, rows) inputs[i]++;
  }
  store_tile(rows, vectors, strip, at, totals);
}

// Tiles of several rows take turns to fetch the next panel, as in tile.h.
INLINE void tiles(int vectors, Format format, const Strip *strip) {
  const long bytes = strip->width * weight_bytes(format);
  const long pace = ceil_div(bytes, ceil_div(strip->rows, ROWS));
  Turns turns = {strip->ahead ? strip->ahead : strip->weights, pace, pace * strip->depth};
  if (strip->rows == 1) return tile(1, vectors, format, strip, 0, turns);
  IN_TILES(tile, strip, turns, vectors, format)
}

INLINE void in_format(int vectors, const Strip *strip) {
  strip->format == INT4_GROUPS ? tiles(vectors, INT4_GROUPS, strip) : tiles(vectors, INT8_GROUPS, strip);
}

void multiply_groups(const Strip *strip) { FOR_ITS_WIDTH(in_format, strip); }
