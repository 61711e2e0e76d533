// Depthwise convs and pooling. A task is a band of rows of one image, and one panel's worth of channels. Its
// input is first copied, or computed by the conv before it, into a padded slab of [rows][pixels][WIDEST] that
// stays in the cache. So the window meets no edge, and a wide tensor between two convs is never stored.
#include "panel.h"

#define SLAB_BYTES (12 * LANES << 10)
#define PIXELS 7  // sums at a time, which leaves registers for a row of seven weights

typedef struct {
  long image, y0, y1, channel, channels;
  long top, height, row_stride;  // of the slab, whose first row is row `top` of the input
  float *slab;
} Band;

// Adds one row of the window to the sums. Where the compiler knows `kernel` and `stride`, each input is
// loaded once for all the sums that need it.
INLINE void add_row(int kernel, int stride, const Axis *across, const float *input, const float *weights,
                    long width, Vector *sums) {
  if (!kernel) {
    for (long t = 0; t < across->kernel; t++, input += across->dilation * WIDEST) {
      const Vector weight = load(weights + t * width);
      UNROLLED(i, PIXELS) sums[i] += load(input + i * across->stride * WIDEST) * weight;
    }
    return;
  }
  Vector taps[PIXELS];
  UNROLLED(t, kernel) taps[t] = load(weights + t * width);
  UNROLLED(at, (PIXELS - 1) * stride + kernel) {
    const Vector pixel = load(input + at * WIDEST);
    UNROLLED(t, kernel) {
      const int i = (at - t) / stride;
      if (at >= t && (at - t) % stride == 0 && i < PIXELS) sums[i] = add_product(sums[i], pixel, taps[t]);
    }
  }
}

INLINE void maximum_row(const Axis *across, const float *input, Vector *best) {
  for (long t = 0; t < across->kernel; t++, input += across->dilation * WIDEST)
    UNROLLED(i, PIXELS) best[i] = larger_or_nan(best[i], load(input + i * across->stride * WIDEST));
}

INLINE void slide(int kernel, int stride, bool takes_maximum, const Sliding *job, const Band *band) {
  const Axis down = job->y, across = job->x;
  const Result result = job->result;
  const long width = job->weights.width, channels = band->channels, step = down.dilation * band->row_stride;
  const float *panel =
      takes_maximum ? 0 : (const float *)job->weights.data + band->channel * down.kernel * across.kernel;
  Vector start[VECTORS];
  for (long c = 0; c < channels; c += LANES) {
    start[c / LANES] = result.bias ? load_part(result.bias + band->channel + c, channels - c)
                                   : splat(takes_maximum ? -INF : 0);
  }
  for (long y = band->y0; y < band->y1; y++) {
    for (long x = 0; x < across.size; x += PIXELS) {
      const float *corner =
          band->slab + (y - band->y0) * down.stride * band->row_stride + x * across.stride * WIDEST;
      const long first = (band->image * down.size + y) * across.size + x;
      float *stored = result.data + first * result.stride + band->channel;
      for (long c = 0; c < channels; c += LANES) {
        Vector sums[PIXELS];
        UNROLLED(i, PIXELS) sums[i] = start[c / LANES];
        _Pragma("GCC unroll 1") for (long row = 0; row < down.kernel; row++) {
          if (takes_maximum)
            maximum_row(&across, corner + row * step + c, sums);
          else
            add_row(kernel, stride, &across, corner + row * step + c, panel + row * across.kernel * width + c,
                    width, sums);
        }
        if (x + PIXELS <= across.size && c + LANES <= channels && !result.residual) {
          float *to = stored + c;
          UNROLLED(i, PIXELS) {
            store(to, clamped(sums[i], result.low, result.high));
            __builtin_prefetch(to + PIXELS * result.stride, 1);
            to += result.stride;
          }
        } else {
          Vector held[PIXELS];
          UNROLLED(i, PIXELS) held[i] = sums[i];
          for (long i = 0; i < least(PIXELS, across.size - x); i++)
            finish(&result, first + i, band->channel + c, held[i], channels - c);
        }
      }
    }
  }
}

static void consume(const Sliding *job, const Band *band) {
  if (!job->weights.data) return slide(0, 0, true, job, band);
  switch (job->x.dilation == 1 && job->x.stride <= 2 ? job->x.kernel * 10 + job->x.stride : 0) {
    case 31: return slide(3, 1, false, job, band);
    case 32: return slide(3, 2, false, job, band);
    case 51: return slide(5, 1, false, job, band);
    case 52: return slide(5, 2, false, job, band);
    case 71: return slide(7, 1, false, job, band);
    default: return slide(0, 0, false, job, band);
  }
}

static void fill(float *from, long count, float value) {
  for (long i = 0; i < count; i += LANES) store(from + i, splat(value));
}

static void copy_rows(const Sliding *job, const Band *band, long first, long last) {
  const Images in = job->input;
  for (long y = first; y < last; y++) {
    const float *from =
        (const float *)in.data + band->image * in.image_stride + y * in.row_stride + band->channel;
    float *to = band->slab + (y - band->top) * band->row_stride + job->x.padding * WIDEST;
    for (long x = 0; x < in.width; x++, from += in.pixel_stride, to += WIDEST) {
      UNROLLED(j, VECTORS) {
        const long c = j * LANES;
        if (c < band->channels) store(to + c, load_part(from + c, band->channels - c));
      }
    }
  }
}

static void produce_rows(Frame *frame, const Product *conv, const Band *band, long rows, const float **inputs,
                         float **outputs) {
  const long size = conv->x.size;
  const Result *result = &conv->result;
  Strip strip = panel_of(conv, band->channel / conv->weights.width, band->channel);
  strip.rows = rows * size, strip.inputs = inputs, strip.outputs = outputs;
  strip.ahead = strip.weights + strip.taps * strip.depth * strip.width * 4;
  multiplier(frame, strip.format)(&strip);
  for (long y = 0; y < rows && result->epilogue; y++) {
    const Result row = {outputs[y * size], WIDEST, .epilogue = result->epilogue};
    run_epilogue(frame, &row, 0, size, 0, band->channels);
  }
}

void sliding(Worker *worker, const Sliding *job) {
  const Product *conv = job->producer;
  const Axis down = job->y, across = job->x;
  const long width = job->weights.width, panels = ceil_div(job->channels, width), size = job->input.width;
  const long reach = (down.kernel - 1) * down.dilation + 1;
  const long pixels =
      (round_up(across.size, PIXELS) - 1) * across.stride + (across.kernel - 1) * across.dilation + 1;
  const long row_stride = most(pixels, across.padding + size) * WIDEST;
  // Bands overlap, and what the producer computes twice must stay a small part.
  const long fitting =
      most((SLAB_BYTES / 4 / row_stride - reach) / down.stride + 1, 4 * (reach - 1) / down.stride + 1);
  long bands = ceil_div(down.size, fitting);
  // A thread that keeps to its own rows finds them in its own cache in the next layer.
  const bool by_rows =
      down.size * down.stride >= 7 * (reach - 1) * worker->count || panels * bands < 4 * worker->count;
  if (by_rows && job->input.count < worker->count) bands = round_up(bands, worker->count);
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
        float *row = slab + (y - band.top) * row_stride, *start = row + across.padding * WIDEST;
        const long inside = y >= first && y < first + rows ? size : 0;
        fill(row, across.padding * WIDEST, padding);
        fill(start + inside * WIDEST, row_stride - (across.padding + inside) * WIDEST, padding);
        for (long x = 0; conv && x < inside; x++) outputs[(y - first) * size + x] = start + x * WIDEST;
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
