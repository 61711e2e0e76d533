// Makes strips for the multipliers: cuts a panel into chunks, and finds the rows of a conv.
#include "groups.h"
#include "panel.h"

#define FEW_ROWS (4 * ROWS)  // for more, 16-bit weights are widened once, and not in each tile

INLINE void widen(Format format, const void *from, long count, float *to) {
  for (long i = 0; i < count; i += LANES) {
    fetch_beyond(from + i * weight_bytes(format));
    store(to + i, load_as(format, from, i));
  }
}

// How much of the depth is taken at once, through all taps.
INLINE long chunk_of(const Strip *whole) {
  // Whole numbers are added in one go, so that the input's zero is taken off before anything is rounded.
  if (whole->format == INT8_QUADS) return whole->taps * whole->depth;
  if (is_in_groups(whole->format)) return CHUNK_BYTES / 4 / whole->width / weight_bytes(whole->format) * 4;
  return least(CHUNK_BYTES / 16 / whole->width * 4, LONGEST_SUM);
}

void multiply_panel(const Frame *frame, const Strip *whole, bool streams, float *widened) {
  const long chunk = chunk_of(whole);
  const long taps_at_once = most(1, chunk / whole->depth), bytes = weight_bytes(whole->format);
  const long depth_at_once = round_up(ceil_div(whole->depth, ceil_div(whole->depth, chunk)), 4);
  const char *weights = whole->weights;
  for (long tap = 0; tap < whole->taps; tap += taps_at_once) {
    for (long k = 0; k < whole->depth; k += depth_at_once) {
      Strip strip = *whole;
      strip.taps = least(taps_at_once, whole->taps - tap),
      strip.depth = least(depth_at_once, whole->depth - k);
      strip.inputs += tap, strip.input_offset = k, strip.weights = weights, strip.resumes = tap || k;
      const long count = strip.taps * strip.depth * strip.width;
      if (bytes < 4 && strip.rows > (strip.format == INT8 ? 1 : FEW_ROWS)) {
        if (strip.format == INT8) widen(INT8, strip.weights, count, widened);
        if (strip.format == BFLOAT16) widen(BFLOAT16, strip.weights, count, widened);
        if (strip.format == FLOAT16) widen(FLOAT16, strip.weights, count, widened);
        strip.weights = widened, strip.format = FLOAT32;
      }
      weights += count * bytes;
      strip.ahead = streams ? weights : 0;
      if (tap + strip.taps < whole->taps || k + strip.depth < whole->depth) {
        strip.bias = strip.residual = 0, strip.low = -INF, strip.high = INF;
      }
      multiplier(frame, strip.format)(&strip);
    }
  }
}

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
