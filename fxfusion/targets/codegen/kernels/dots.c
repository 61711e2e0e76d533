// Multiplies rows of uint8 or bfloat16 by one panel of int8 or bfloat16 weights. Both come in words of 32
// bits, so that the tile is that of tile.h, but each lane of a product is a dot product of 4 or 2 numbers.
#include "dots.h"

#include "panel.h"

#define WORDS 4  // of the depth, at a time

#if INT8_DOT == 2
// x86 without VNNI adds pairs of products in 16 bits, which can overflow, and widening them costs as much
// again. Python finds from the weights alone what is safe for any input.
static const int16_t ONES[2 * LANES] = {[0 ... 2 * LANES - 1] = 1};

// Four words are added up in 16 bits. Those sums fill the registers, and the wide ones stay in memory.
INLINE void add_tame_words(int rows, int vectors, const float **inputs, long k, const Words *weights,
                           long step, Words sums[][VECTORS]) {
  Words halves[ROWS][VECTORS], factors[VECTORS];
  UNROLLED(word, WORDS) {
    UNROLLED(j, vectors) factors[j] = in_register(weights + word * step + j);
    UNROLLED(i, rows) {
      const Words input = input_word(inputs[i], k + word);
      UNROLLED(j, vectors) {
        const Words pairs = in_16_bits(input, factors[j]);
        if (word)
          __asm__ volatile("vpaddw %1, %0, %0" : "+v"(halves[i][j]) : "v"(pairs));
        else
          halves[i][j] = pairs;
      }
    }
  }
  const Words ones = in_register(ONES);
  EACH_SUM(i, j) {
    __asm__ volatile("vpmaddwd %2, %0, %0\n\tvpaddd %1, %0, %0\n\tvmovups %0, %1"
                     : "+&v"(halves[i][j]), "+m"(sums[i][j])
                     : "v"(ones));
  }
}

// These bits of one word of the input, widened at once.
INLINE void add_word(int rows, int vectors, uint32_t bits, const float **inputs, long k, const Words *weights,
                     Words sums[][VECTORS]) {
  Words factors[VECTORS];
  UNROLLED(j, vectors) factors[j] = in_register(weights + j);
  UNROLLED(i, rows) {
    const Words input = input_word(inputs[i], k) & bits;
    UNROLLED(j, vectors) {
      Words pairs = in_16_bits(input, factors[j]);
      __asm__ volatile("vpmaddwd %2, %1, %1\n\tvpaddd %1, %0, %0"
                       : "+v"(sums[i][j]), "+v"(pairs)
                       : "m"(ONES));
    }
  }
}
#endif

INLINE void add_words(int rows, int vectors, Format format, SPARE bool is_tame,
                      SPARE const uint8_t *overflows, const float **inputs, long k, const Words *weights,
                      long step, Words sums[][VECTORS]) {
#if INT8_DOT == 2
  if (format == INT8_QUADS && is_tame) return add_tame_words(rows, vectors, inputs, k, weights, step, sums);
#endif
#pragma GCC unroll 2
  for (int word = 0; word < WORDS; word++, weights += step) {
#if INT8_DOT == 2
    if (format == INT8_QUADS) {
      if (__builtin_expect(overflows[word], 0)) {
        add_word(rows, vectors, 0x7f7f7f7f, inputs, k + word, weights, sums);
        add_word(rows, vectors, 0x80808080, inputs, k + word, weights, sums);
      } else {
        add_word(rows, vectors, ~0u, inputs, k + word, weights, sums);
      }
      continue;
    }
#endif
    EACH_SUM(i, j) {
      const Words input = repeated(inputs[i], k + word);
      sums[i][j] = format == INT8_QUADS ? add_quads(sums[i][j], input, weights[j])
                                        : add_pairs(sums[i][j], input, weights[j]);
    }
  }
}

// From sums of q * weight to sums of what q stands for times the weight. The sums may have wrapped around.
INLINE void dequantize(int rows, int vectors, const Strip *strip, const long *at, Words sums[][VECTORS],
                       Vector results[][VECTORS]) {
  UNROLLED(j, vectors) {
    const Words totals = *(const Words *)(strip->totals + j * LANES);
    const Words surplus = totals * (uint32_t)(strip->zero - SHIFT);
    UNROLLED(i, rows) results[i][j] = __builtin_convertvector((Integers)(sums[i][j] - surplus), Vector);
    if (!strip->steps) continue;
    const Vector weights = __builtin_convertvector((Integers)totals, Vector);
    UNROLLED(i, rows) results[i][j] = results[i][j] * strip->steps[at[i]] + strip->lows[at[i]] * weights;
  }
}

INLINE void tile(int rows, int vectors, Format format, bool is_tame, const Strip *strip, long row,
                 Turns turns) {
  const long depth = strip->depth, step = strip->width / LANES;
  const int lines = ceil_div(vectors * LANES * 4 * (rows > 2 ? 1 : WORDS), LINE);
  Words sums[ROWS][VECTORS];
  long at[ROWS];
  start_tile(rows, vectors, strip, row, at);
  EACH_SUM(i, j) sums[i][j] = (Words){0};
  const Words *weights = strip->weights;
  for (long tap = 0; tap < strip->taps; tap++) {
    const float *inputs[ROWS];
    UNROLLED(i, rows) inputs[i] = strip->inputs[at[i] * strip->inputs_stride + tap] + strip->input_offset;
    for (long k = 0; k < depth; k += WORDS, weights += WORDS * step) {
      UNROLLED(line, lines) {
        if (rows > 2)
          __builtin_prefetch(turns.ahead += turns.pace, 0, 2);
        else
          fetch_beyond((const char *)weights + line * LINE);
      }
      add_words(rows, vectors, format, is_tame, is_tame ? 0 : strip->overflows + tap * depth + k, inputs, k,
                weights, step, sums);
    }
  }
  Vector results[ROWS][VECTORS];
  if (format == INT8_QUADS)
    dequantize(rows, vectors, strip, at, sums, results);
  else
    EACH_SUM(i, j) results[i][j] = (Vector)sums[i][j];
  store_tile(rows, vectors, strip, at, results);
}

INLINE void tiles(int vectors, Format format, bool is_tame, const Strip *strip) {
  Turns turns = turns_to_fetch(strip, vectors, ceil_div(strip->rows, ROWS));
  IN_TILES(tile, strip, turns, vectors, format, is_tame)
}

INLINE void in_format(int vectors, const Strip *strip) {
  if (strip->format == BFLOAT16_PAIRS) return tiles(vectors, BFLOAT16_PAIRS, true, strip);
  if (INT8_DOT == 2 && strip->overflows) return tiles(vectors, INT8_QUADS, false, strip);
  tiles(vectors, INT8_QUADS, true, strip);
}

void multiply_dots(const Strip *strip) { FOR_ITS_WIDTH(in_format, strip); }
