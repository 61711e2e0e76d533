// Multiplies rows of float32 by one panel of weights, a tile of up to ROWS x VECTORS sums at a time, all in
// registers.
#pragma once
#include "panel.h"

#define UNROLLING 4

INLINE void add_products(int rows, int vectors, Format format, const float **inputs, long k,
                         const char *weights, Vector sums[][VECTORS]) {
  Vector factors[VECTORS];
  UNROLLED(j, vectors) factors[j] = load_as(format, weights, j * LANES);
  EACH_SUM(i, j) sums[i][j] = add_product(sums[i][j], splat(inputs[i][k]), factors[j]);
}

// A tile with few sums keeps several of each, for successive k, so that no multiply-add waits for the last.
INLINE void tile(int rows, int vectors, Format format, const Strip *strip, long row, Turns turns) {
  const int copies = rows * vectors <= 2 ? 4 : rows * vectors <= 6 ? 2 : 1;
  const long depth = strip->depth, step = strip->width * weight_bytes(format);
  const int lines = ceil_div(vectors * LANES * (rows > 2 ? 4 : UNROLLING * weight_bytes(format)), LINE);
  Vector sums[UNROLLING][ROWS][VECTORS];
  long at[ROWS];
  start_tile(rows, vectors, strip, row, at);
  EACH_SUM(i, j)
    UNROLLED(copy, copies) sums[copy][i][j] = (Vector){0};

  const char *weights = strip->weights;
  for (long tap = 0; tap < strip->taps; tap++) {
    const float *inputs[ROWS];
    UNROLLED(i, rows) inputs[i] = strip->inputs[at[i] * strip->inputs_stride + tap] + strip->input_offset;
    long k = 0;
    for (; k + UNROLLING <= depth; k += UNROLLING) {
      UNROLLED(line, lines) {
        if (rows > 2)
          __builtin_prefetch(turns.ahead += turns.pace, 0, 2);
        else
          fetch_beyond(weights + line * LINE);  // memory sets the pace
      }
      UNROLLED(u, UNROLLING) {
        add_products(rows, vectors, format, inputs, k + u, weights, sums[u % copies]);
        weights += step;
      }
    }
#pragma GCC unroll 1
    for (; k < depth; k++, weights += step) add_products(rows, vectors, format, inputs, k, weights, sums[0]);
  }
  EACH_SUM(i, j)
    UNROLLED(copy, copies - 1) sums[0][i][j] += sums[copy + 1][i][j];
  store_tile(rows, vectors, strip, at, sums[0]);
}

INLINE void tiles(int vectors, Format format, const Strip *strip) {
  if (strip->rows == 1) return tile(1, vectors, format, strip, 0, (Turns){0});
  Turns turns = turns_to_fetch(strip, vectors, ceil_div(strip->rows, ROWS));
  IN_TILES(tile, strip, turns, vectors, format)
}
