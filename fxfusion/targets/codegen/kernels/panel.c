// Multiplies rows by one panel of float32 weights, or one row by int8 ones, and finds the rows of a conv.
#include "tile.h"

INLINE void in_format(int vectors, const Strip *strip) {
  strip->format == INT8 ? tile(1, vectors, INT8, strip, 0, 0, 0) : tiles(vectors, FLOAT32, strip);
}

void multiply_strip(const Strip *strip) { FOR_ITS_WIDTH(in_format, strip); }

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
