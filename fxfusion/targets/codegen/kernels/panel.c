// Multiplies rows by one panel of weights, a tile of up to ROWS x VECTORS sums at a time, all in registers.
#include "panel.h"

#define UNROLLING 4
#define STREAM_AHEAD 2048  // bytes
#define EACH_SUM(i, j) \
  UNROLLED(i, rows)    \
    UNROLLED(j, vectors)

INLINE long bytes_of(Format format) { return format == FLOAT32 ? 4 : 2; }

INLINE void add_products(int rows, int vectors, Format format, const float **inputs, long k,
                         const char *weights, Vector sums[][VECTORS]) {
  Vector factors[VECTORS];
  UNROLLED(j, vectors) factors[j] = load_as(format, weights, j * LANES);
  EACH_SUM(i, j) sums[i][j] = add_product(sums[i][j], splat(inputs[i][k]), factors[j]);
}

INLINE void store_tile(int rows, int vectors, const Strip *strip, const long *at, Vector sums[][VECTORS]) {
  const long offset = strip->output_offset, last = strip->columns - (vectors - 1) * LANES;
  const float low = strip->low, high = strip->high;
  float *const *outputs = strip->outputs;
#define PART (j < vectors - 1 ? LANES : last)
  if (strip->bias)
    EACH_SUM(i, j) sums[i][j] += load_part(strip->bias + j * LANES, PART);
  if (strip->resumes)
    EACH_SUM(i, j) sums[i][j] += load_part(outputs[at[i]] + offset + j * LANES, PART);
  if (strip->residual) {
    EACH_SUM(i, j)
      sums[i][j] += load_part(strip->residual + at[i] * strip->residual_stride + j * LANES, PART);
  }
  if (low > -INF)
    EACH_SUM(i, j) sums[i][j] = larger(splat(low), sums[i][j]);
  if (high < INF)
    EACH_SUM(i, j) sums[i][j] = smaller(splat(high), sums[i][j]);
  EACH_SUM(i, j) store_part(outputs[at[i]] + offset + j * LANES, sums[i][j], PART);
}

// A tile with few sums keeps several of each, for successive k, so that no multiply-add waits for the last.
INLINE void tile(int rows, int vectors, Format format, const Strip *strip, long row, const char *ahead,
                 long pace) {
  const int copies = rows * vectors <= 2 ? 4 : rows * vectors <= 6 ? 2 : 1;
  const long depth = strip->depth, step = strip->width * bytes_of(format);
  const int lines = ceil_div(vectors * LANES * (rows > 2 ? 4 : UNROLLING * bytes_of(format)), LINE);
  Vector sums[UNROLLING][ROWS][VECTORS];
  long at[ROWS];
  UNROLLED(i, rows) at[i] = row + i;
  at[rows - 1] = least(at[rows - 1], strip->rows - 1);  // an odd last row is computed twice
  EACH_SUM(i, j) {
    UNROLLED(copy, copies) sums[copy][i][j] = (Vector){0};
    if (j * LANES * 4 % LINE == 0)
      __builtin_prefetch(strip->outputs[at[i]] + strip->output_offset + j * LANES, 1);
  }
  if (strip->residual) {
    EACH_SUM(i, j) {
      if (j * LANES * 4 % LINE == 0)
        __builtin_prefetch(strip->residual + at[i] * strip->residual_stride + j * LANES);
    }
  }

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
          __builtin_prefetch(weights + STREAM_AHEAD + line * LINE);  // memory sets the pace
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
  if (strip->rows == 1) return tile(1, vectors, FLOAT32, strip, 0, 0, 0);
  if (strip->rows == 2) return tile(2, vectors, FLOAT32, strip, 0, 0, 0);
  // The tiles take turns to fetch the next panel, evenly, so that memory is busy all the time.
  const long count = ceil_div(strip->rows, ROWS), lines = ceil_div(vectors * LANES * 4, LINE);
  const long pace = strip->ahead ? least(LINE, ceil_div(UNROLLING * strip->width * 4, count * lines)) : 0;
  const long span = strip->taps * (strip->depth / UNROLLING) * lines * pace;
  const char *ahead = strip->ahead ? strip->ahead : strip->weights;
  for (long row = 0, left; (left = round_up(strip->rows - row, 2)) > 0; ahead += span) {
    if (left == 4 || left == 8)
      tile(4, vectors, FLOAT32, strip, row, ahead, pace), row += 4;
    else
      tile(ROWS, vectors, FLOAT32, strip, row, ahead, pace), row += ROWS;
  }
}

void multiply_strip(const Strip *strip) {
  const long vectors = ceil_div(strip->columns, LANES);
  if (vectors == 1) tiles(1, strip);
  if (vectors == 2) tiles(2, strip);
#if VECTORS == 4
  if (vectors == 3) tiles(3, strip);
  if (vectors == 4) tiles(4, strip);
#endif
}

void point_at_windows(const Product *conv, const float *data, long first, long count, const float **inputs) {
  static float zeros[MAX_PADDED_DEPTH];
  const Images in = conv->input;
  const Axis down = conv->y, across = conv->x;
  const long taps = down.kernel * across.kernel;
  long x = first % across.size, y = first / across.size % down.size, image = first / across.size / down.size;
  for (long run; count; count -= run, inputs += run * taps, x = 0) {  // the pixels of one row
    run = least(count, across.size - x);
    for (long i = 0; i < down.kernel; i++) {
      const long row = y * down.stride - down.padding + i * down.dilation;
      const unsigned long width = row >= 0 && row < in.height ? in.width : 0;
      for (long j = 0; j < across.kernel; j++) {
        long column = x * across.stride - across.padding + j * across.dilation;
        long offset = image * in.image_stride + row * in.row_stride + column * in.pixel_stride;
        for (long n = 0; n < run; n++, column += across.stride, offset += across.stride * in.pixel_stride) {
          inputs[n * taps + i * across.kernel + j] = (unsigned long)column < width ? data + offset : zeros;
        }
      }
    }
    if (++y == down.size) y = 0, image++;
  }
}
