// Multiplies rows by one panel of weights, a tile of up to ROWS x VECTORS sums at a time, all in registers.
#include "panel.h"

#define UNROLLING 4

INLINE void add_products(int rows, int vectors, Format format, const float **inputs, long k,
                         const char *weights, Vector sums[][VECTORS]) {
  Vector factors[VECTORS];
  UNROLLED(j, vectors) factors[j] = load_as(format, weights, j * LANES);
  EACH_SUM(i, j) sums[i][j] = add_product(sums[i][j], splat(inputs[i][k]), factors[j]);
}

// A tile with few sums keeps several of each, for successive k, so that no multiply-add waits for the last.
INLINE void tile(int rows, int vectors, Format format, const Strip *strip, long row, const char *ahead,
                 long pace) {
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
          __builtin_prefetch(ahead += pace, 0, 2);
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

INLINE void tiles(int vectors, const Strip *strip) {
  if (strip->format == BFLOAT16) return tile(1, vectors, BFLOAT16, strip, 0, 0, 0);
  if (strip->format == FLOAT16) return tile(1, vectors, FLOAT16, strip, 0, 0, 0);
  if (strip->format == INT8) return tile(1, vectors, INT8, strip, 0, 0, 0);
  if (strip->rows == 1) return tile(1, vectors, FLOAT32, strip, 0, 0, 0);
  if (strip->rows == 2) return tile(2, vectors, FLOAT32, strip, 0, 0, 0);
  const Turns turns = turns_to_fetch(strip, vectors, ceil_div(strip->rows, ROWS));
  const char *ahead = turns.ahead;
  for (long row = 0, left; (left = round_up(strip->rows - row, 2)) > 0; ahead += turns.span) {
    if (left == 4 || left == 8)
      tile(4, vectors, FLOAT32, strip, row, ahead, turns.pace), row += 4;
    else
      tile(ROWS, vectors, FLOAT32, strip, row, ahead, turns.pace), row += ROWS;
  }
}

void multiply_strip(const Strip *strip) { FOR_ITS_WIDTH(tiles, strip); }

void point_at_windows(const Product *conv, const void *data, long first, long count, const float **inputs) {
  static float zeros[MAX_PADDED_DEPTH];
  const void *outside = conv->padding ? conv->padding : zeros;
  const long bytes = input_bytes(conv->weights.format);
  const Images in = conv->input;
  const Axis deep = conv->z, down = conv->y, across = conv->x;
  const long taps = taps_of(conv), planes = first / across.size / down.size;
  long x = first % across.size, y = first / across.size % down.size;
  long z = planes % deep.size, image = planes / deep.size;
  for (long run; count; count -= run, inputs += run * taps, x = 0) {  // the pixels of one row
    run = least(count, across.size - x);
    for (long k = 0, tap = 0; k < deep.kernel; k++) {
      const long plane = z * deep.stride - deep.padding + k * deep.dilation;
      const unsigned long height = plane >= 0 && plane < in.planes ? in.height : 0;
      for (long i = 0; i < down.kernel; i++) {
        const long row = y * down.stride - down.padding + i * down.dilation;
        const long start = image * in.image_stride + plane * in.plane_stride + row * in.row_stride;
        const unsigned long width = (unsigned long)row < height ? in.width : 0;
        for (long j = 0; j < across.kernel; j++, tap++) {
          long column = x * across.stride - across.padding + j * across.dilation;
          long offset = start + column * in.pixel_stride;
          for (long n = 0; n < run; n++, column += across.stride, offset += across.stride * in.pixel_stride)
            inputs[n * taps + tap] = (unsigned long)column < width ? data + offset * bytes : outside;
        }
      }
    }
    if (++y == down.size) y = 0, z++;
    if (z == deep.size) z = 0, image++;
  }
}
