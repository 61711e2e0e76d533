// Multiplies rows by one panel of weights, a tile of up to ROWS x VECTORS sums at a time, all in registers.
#include "panel.h"

#define UNROLLING 4
#define STREAM_AHEAD 2048  // bytes

INLINE long bytes_of(Format format) { return format == FLOAT32 ? 4 : 2; }

// A tile with few sums keeps several of each, for successive k, so that no multiply-add waits for the last.
INLINE void tile(int rows, int vectors, Format format, const Strip *strip, long row, const char *ahead,
                 long pace) {
  const int copies = rows * vectors <= 2 ? 4 : rows * vectors <= 6 ? 2 : 1;
  const long width = strip->width, depth = strip->depth, last = strip->columns - (vectors - 1) * LANES;
  Vector sums[UNROLLING][ROWS][VECTORS];
  UNROLLED
  for (int i = 0; i < rows; i++) UNROLLED
  for (int j = 0; j < vectors; j++) {
    UNROLLED
    for (int copy = 0; copy < copies; copy++) sums[copy][i][j] = (Vector){0};
  }
  UNROLLED
  for (int i = 0; i < rows; i++)
    for (int j = 0; j < vectors * LANES; j += LINE / 4) {
      __builtin_prefetch(strip->outputs[row + i] + strip->output_offset + j, 1);
      if (strip->residual) __builtin_prefetch(strip->residual + (row + i) * strip->residual_stride + j);
    }

  const char *weights = strip->weights;
  for (long tap = 0; tap < strip->taps; tap++) {
    const float *inputs[ROWS];
    UNROLLED
    for (int i = 0; i < rows; i++) {
      inputs[i] = strip->inputs[(row + i) * strip->inputs_stride + tap] + strip->input_offset;
    }
#define ADD_PRODUCTS(copy, k)                                                            \
  do {                                                                                   \
    Vector factors[VECTORS];                                                             \
    UNROLLED                                                                             \
    for (int j = 0; j < vectors; j++) factors[j] = load_as(format, weights, j * LANES);  \
    UNROLLED                                                                             \
    for (int i = 0; i < rows; i++) UNROLLED                                              \
    for (int j = 0; j < vectors; j++) {                                                  \
      sums[copy][i][j] = add_product(sums[copy][i][j], splat(inputs[i][k]), factors[j]); \
    }                                                                                    \
    weights += width * bytes_of(format);                                                 \
  } while (0)
    long k = 0;
    _Pragma("GCC unroll 1") for (; k + UNROLLING <= depth; k += UNROLLING) {
      if (rows <= 2) {  // memory sets the pace
        UNROLLED
        for (int at = 0; at < UNROLLING * vectors * LANES * bytes_of(format); at += LINE) {
          __builtin_prefetch(weights + STREAM_AHEAD + at);
        }
      } else {
        UNROLLED
        for (int at = 0; at < vectors * LANES * 4; at += LINE) __builtin_prefetch(ahead += pace, 0, 2);
      }
      UNROLLED
      for (int u = 0; u < UNROLLING; u++) ADD_PRODUCTS(u % copies, k + u);
    }
    _Pragma("GCC unroll 1") for (; k < depth; k++) ADD_PRODUCTS(0, k);
  }

#define EACH_SUM                          \
  UNROLLED                                \
  for (int i = 0; i < rows; i++) UNROLLED \
  for (int j = 0; j < vectors; j++)
#define PART (j < vectors - 1 ? LANES : last)
  const long offset = strip->output_offset;
  float *const *outputs = strip->outputs + row;
  const float low = strip->low, high = strip->high;
  EACH_SUM UNROLLED
  for (int copy = 1; copy < copies; copy++) sums[0][i][j] += sums[copy][i][j];
  if (strip->bias) EACH_SUM sums[0][i][j] += load_part(strip->bias + j * LANES, PART);
  if (strip->resumes) EACH_SUM sums[0][i][j] += load_part(outputs[i] + offset + j * LANES, PART);
  if (strip->residual) {
    EACH_SUM sums[0][i][j] +=
        load_part(strip->residual + (row + i) * strip->residual_stride + j * LANES, PART);
  }
  if (low > -INF) EACH_SUM sums[0][i][j] = larger(splat(low), sums[0][i][j]);
  if (high < INF) EACH_SUM sums[0][i][j] = smaller(splat(high), sums[0][i][j]);
  EACH_SUM store_part(outputs[i] + offset + j * LANES, sums[0][i][j], PART);
}

INLINE void tiles(int vectors, const Strip *strip) {
  if (strip->format == BFLOAT16) return tile(1, vectors, BFLOAT16, strip, 0, 0, 0);
  if (strip->format == FLOAT16) return tile(1, vectors, FLOAT16, strip, 0, 0, 0);
  // The tiles take turns to fetch the next panel, evenly, so that memory is busy all the time.
  const long count = ceil_div(strip->rows, ROWS), lines = ceil_div(vectors * LANES * 4, LINE);
  const long pace = strip->ahead ? least(LINE, ceil_div(UNROLLING * strip->width * 4, count * lines)) : 0;
  const long span = strip->taps * (strip->depth / UNROLLING) * lines * pace;
  const char *ahead = strip->ahead ? strip->ahead : strip->weights;
  for (long row = 0, rows; row < strip->rows; row += rows, ahead += span) {
    const long left = strip->rows - row;
    rows = left <= ROWS ? left : left < 2 * ROWS - 2 ? left - 4 : ROWS;  // four rows keep the CPU busy
    switch (rows) {
      case 6:
        tile(6, vectors, FLOAT32, strip, row, ahead, pace);
        break;
      case 5:
        tile(5, vectors, FLOAT32, strip, row, ahead, pace);
        break;
      case 4:
        tile(4, vectors, FLOAT32, strip, row, ahead, pace);
        break;
      case 3:
        tile(3, vectors, FLOAT32, strip, row, ahead, pace);
        break;
      case 2:
        tile(2, vectors, FLOAT32, strip, row, ahead, pace);
        break;
      default:
        tile(1, vectors, FLOAT32, strip, row, ahead, pace);
    }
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
