// Depthwise convs and pooling. A task is a band of rows of one image, and one panel's worth of channels. Its
// input is first copied, or computed by the conv before it, into a padded slab of [rows][pixels][width] that
// stays in the cache. So the window meets no edge, and a wide tensor between two convs is never stored.
#include "panel.h"

#define SLAB_BYTES (96 << 10)
#define PIXELS 7  // sums at a time, which leaves registers for a row of seven weights

typedef struct {
  long image, y0, y1, channel, channels;
  long top, height, row_stride;  // of the slab, whose first row is row `top` of the input
  float *slab;
} Band;

// Where the compiler knows `kernel` and `stride`, each input is loaded once for all the sums that need it.
INLINE void slide(int kernel, int stride, bool takes_maximum, const Sliding *job, const Band *band) {
  const long width = job->weights.width, taps = job->x.kernel, size = job->x.size;
  const float *panel =
      (const float *)job->weights.data + (takes_maximum ? 0 : band->channel * job->y.kernel * taps);
  const Result result = job->result;
  for (long y = band->y0; y < band->y1; y++) {
    for (long c = 0; c < band->channels; c += LANES) {
      const long channel = band->channel + c, count = band->channels - c;
      const Vector start = takes_maximum ? splat(-INF)
                           : result.bias ? load_part(result.bias + channel, count)
                                         : splat(0);
      for (long x = 0; x < size; x += PIXELS) {
        Vector sums[PIXELS];
        Integers nan[PIXELS];
        UNROLLED
        for (int i = 0; i < PIXELS; i++) sums[i] = start, nan[i] = (Integers){0};
        for (long row = 0; row < job->y.kernel; row++) {
          const long down = (y - band->y0) * job->y.stride + row * job->y.dilation;
          const float *input = band->slab + down * band->row_stride + x * job->x.stride * width + c;
          if (kernel) {
            Vector weights[PIXELS];
            UNROLLED
            for (int t = 0; t < kernel; t++) weights[t] = load(panel + (row * kernel + t) * width + c);
            UNROLLED
            for (int at = 0; at < (PIXELS - 1) * stride + kernel; at++, input += width) {
              const Vector pixel = load(input);
              UNROLLED
              for (int t = 0; t < kernel; t++) {
                if (at >= t && (at - t) % stride == 0 && (at - t) / stride < PIXELS) {
                  sums[(at - t) / stride] = add_product(sums[(at - t) / stride], pixel, weights[t]);
                }
              }
            }
            continue;
          }
          for (long t = 0; t < taps; t++, input += job->x.dilation * width) {
            UNROLLED
            for (int i = 0; i < PIXELS; i++) {
              const Vector pixel = load(input + i * job->x.stride * width);
              if (takes_maximum)
                sums[i] = larger(pixel, sums[i]), nan[i] |= pixel != pixel;
              else
                sums[i] += pixel * load(panel + (row * taps + t) * width + c);
            }
          }
        }
        const long first = (band->image * job->y.size + y) * size + x;
        UNROLLED
        for (int i = 0; i < PIXELS; i++) {
          if (x + i < size) finish(&result, first + i, channel, (Vector)((Integers)sums[i] | nan[i]), count);
        }
      }
    }
  }
}

static void consume(const Sliding *job, const Band *band) {
  if (!job->weights.data) return slide(0, 0, true, job, band);
  switch (job->x.dilation == 1 && job->x.stride <= 2 ? job->x.kernel * 10 + job->x.stride : 0) {
    case 31:
      return slide(3, 1, false, job, band);
    case 32:
      return slide(3, 2, false, job, band);
    case 51:
      return slide(5, 1, false, job, band);
    case 52:
      return slide(5, 2, false, job, band);
    case 71:
      return slide(7, 1, false, job, band);
    default:
      return slide(0, 0, false, job, band);
  }
}

static void fill(float *from, long count, float value) {
  for (long i = 0; i < count; i += LANES) store(from + i, splat(value));
}

static void copy_rows(const Sliding *job, const Band *band, long first, long last) {
  const Images in = job->input;
  const long width = job->weights.width;
  for (long y = first; y < last; y++) {
    const float *from = in.data + band->image * in.image_stride + y * in.row_stride + band->channel;
    float *to = band->slab + (y - band->top) * band->row_stride + job->x.padding * width;
    for (long x = 0; x < in.width; x++, from += in.pixel_stride, to += width) {
      UNROLLED
      for (int c = 0; c < WIDEST; c += LANES) {
        if (c < band->channels) store(to + c, load_part(from + c, band->channels - c));
      }
    }
  }
}

static void produce_rows(Frame *frame, const Product *conv, const Band *band, long rows, const float **inputs,
                         float **outputs) {
  const long taps = conv->y.kernel * conv->x.kernel, width = conv->weights.width, size = conv->x.size;
  const float *weights = (const float *)conv->weights.data + band->channel * taps * conv->depth;
  const Result *result = &conv->result;
  multiply_strip(&(Strip){
      rows * size, band->channels, taps, conv->depth, inputs, taps, .weights = weights, .width = width,
      .outputs = outputs, .bias = result->bias ? result->bias + band->channel : 0, .low = result->low,
      .high = result->high, .ahead = (const char *)(weights + taps * conv->depth * width)});
  for (long y = 0; y < rows && result->epilogue; y++) {
    result->epilogue(frame, 0, 0, 1, outputs[y * size], 0, 0, size * width);
  }
}

void sliding(Worker *worker, const Sliding *job) {
  const Product *conv = job->producer;
  const Axis down = job->y, across = job->x;
  const long width = job->weights.width, panels = ceil_div(job->channels, width), size = job->input.width;
  const long reach = (down.kernel - 1) * down.dilation + 1;
  const long pixels =
      (round_up(across.size, PIXELS) - 1) * across.stride + (across.kernel - 1) * across.dilation + 1;
  const long row_stride = most(pixels, across.padding + size) * width;
  // Bands overlap, and what the producer computes twice must stay a small part.
  const long fitting =
      most((SLAB_BYTES / 4 / row_stride - reach) / down.stride + 1, 4 * (reach - 1) / down.stride + 1);
  long bands = ceil_div(down.size, fitting);
  if (job->input.count * panels * bands < 4 * worker->count) bands = round_up(bands, worker->count);
  const long band_rows = ceil_div(down.size, bands), height = (band_rows - 1) * down.stride + reach;
  const long pointers = conv ? height * size * (1 + conv->y.kernel * conv->x.kernel) : 0;
  bands = ceil_div(down.size, band_rows);
  float *slab = scratch(worker, height * row_stride * 4 + pointers * sizeof(void *));
  if (!slab) return;
  float **outputs = (float **)(slab + height * row_stride);
  const float **inputs = (const float **)outputs + height * size;

  for (long task, ready = -1; next_task(worker, job->input.count * bands * panels, &task);) {
    Band band = {task / panels / bands, task / panels % bands * band_rows, .row_stride = row_stride,
                 .slab = slab};
    band.y1 = least(down.size, band.y0 + band_rows), band.top = band.y0 * down.stride - down.padding;
    band.channel = task % panels * width, band.channels = least(width, job->channels - band.channel);
    band.height = (band.y1 - band.y0 - 1) * down.stride + reach;
    const long first = most(band.top, 0),
               rows = most(0, least(job->input.height, band.top + band.height) - first);
    if (ready != task / panels) {
      const float padding = job->weights.data ? 0 : -INF;
      for (long y = band.top; y < band.top + band.height; y++) {
        float *row = slab + (y - band.top) * row_stride, *start = row + across.padding * width;
        const long inside = y >= first && y < first + rows ? size : 0;
        fill(row, across.padding * width, padding);
        fill(start + inside * width, row_stride - (across.padding + inside) * width, padding);
        for (long x = 0; conv && x < inside; x++) outputs[(y - first) * size + x] = start + x * width;
      }
      if (conv)
        point_at_windows(conv, conv->input.data, (band.image * conv->y.size + first) * size, rows * size,
                         inputs);
      ready = task / panels;
    }
    if (!conv)
      copy_rows(job, &band, first, first + rows);
    else if (rows)
      produce_rows(worker->frame, conv, &band, rows, inputs, outputs);
    consume(job, &band);
    const long r0 = (band.image * down.size + band.y0) * across.size,
               r1 = r0 + (band.y1 - band.y0) * across.size;
    run_epilogue(worker->frame, &job->result, r0, r1, band.channel, band.channel + band.channels);
  }
}
