// Convs, plain or transposed, on images that keep each channel's pixels together. A vector holds neighbouring
// pixels, so few channels fill it too.
//
// The input is padded, and for a stride it is dealt into one part for each place within the stride. Each tap
// is then the same distance from every pixel, and a run of lines is computed as if it were one long line. The
// pixels between its lines are dropped as the sums are stored. A transposed conv is one such conv for each
// place within the stride of its result, over the taps that reach that place.
#include "vectors.h"

#define PIXEL_VECTORS 3
#define RUN (24 * LANES)         // the most pixels that are computed before they are stored
#define INPUT_BYTES (128 << 10)  // of one run, which is read again for each panel

typedef struct {
  long input, weights;
} Tap;

// The sums of one panel, for a run of pixels.
typedef struct {
  const Tap *taps;
  long tap_count, depth, channel_stride, pixels;
  const float *input, *weights, *bias;  // without a bias, the sums are added to what `sums` holds
  float *sums;                          // [width][stride]
  long stride;
} Run;

INLINE void tile(int width, int vectors, const Run *run, long first) {
  const long depth = run->depth, step = run->channel_stride, left = run->pixels - first, stride = run->stride;
  float *to = run->sums + first;
  Vector sums[PLANAR_WIDTH][2 * PIXEL_VECTORS];
  UNROLLED(i, width)
    UNROLLED(j, vectors) sums[i][j] = (Vector){0};
  for (const Tap *tap = run->taps, *end = tap + run->tap_count; tap < end; tap++) {
    const float *input = run->input + tap->input + first, *weights = run->weights + tap->weights;
    long k = depth;
    do {
      Vector pixels[2 * PIXEL_VECTORS];
      UNROLLED(j, vectors) pixels[j] = vectors > 1 ? load(input + j * LANES) : load_part(input, left);
      UNROLLED(i, width)
        UNROLLED(j, vectors) sums[i][j] = add_product(sums[i][j], pixels[j], splat(weights[i]));
      input += step, weights += width;
    } while (--k);
  }
  const float *bias = run->bias;
  UNROLLED(i, width) {
    const Vector start = bias ? splat(bias[i]) : (Vector){0};
    UNROLLED(j, vectors) store(to + j * LANES, sums[i][j] + (bias ? start : load(to + j * LANES)));
    to += stride;
  }
}

INLINE void tiles(int width, const Run *run) {
  const int vectors = PIXEL_VECTORS * (4 * width > PLANAR_WIDTH ? 1 : 2);
  long first = 0;
  for (; first + vectors * LANES <= run->pixels; first += vectors * LANES) tile(width, vectors, run, first);
  for (; first < run->pixels; first += LANES) tile(width, 1, run, first);
}

static __attribute__((noinline)) void multiply(long width, const Run *run) {
  if (width == PLANAR_WIDTH) return tiles(PLANAR_WIDTH, run);
  if (width == 4) return tiles(4, run);
  return width == 2 ? tiles(2, run) : tiles(1, run);
}

// How far this tap of the result's pixel `at` lies along the input. Negative if it falls between two pixels.
INLINE long source_of(const Axis *axis, bool transposed, long at, long tap) {
  if (!transposed) return at * axis->stride + tap * axis->dilation - axis->padding;
  const long spread = at + axis->padding - tap * axis->dilation;
  return spread % axis->stride ? -1 : spread / axis->stride;
}

// Those of the first pixel at this place within the result's strides. Gives their number.
static long find_taps(const Planar *job, long z, long y, long x, Tap *taps) {
  const long down = job->transposed ? 1 : job->y.stride, across = job->transposed ? 1 : job->x.stride;
  long count = 0, shifts[job->x.kernel];
  for (long k = 0; k < job->x.kernel; k++) {
    const long column = source_of(&job->x, job->transposed, x, k);
    shifts[k] = column < 0 ? -1 : column % across * job->part_stride + column / across;
  }
  for (long i = 0; i < job->z.kernel; i++) {
    const long plane = source_of(&job->z, job->transposed, z, i);
    for (long j = 0; j < job->y.kernel && plane >= 0 && plane < job->planes; j++) {
      const long line = source_of(&job->y, job->transposed, y, j);
      const long start = plane * job->source.plane + line % down * across * job->part_stride +
                         line / down * job->source.line;
      for (long k = 0; k < job->x.kernel && line >= 0; k++) {
        const long tap = (i * job->y.kernel + j) * job->x.kernel + k;
        if (shifts[k] >= 0) taps[count++] = (Tap){start + shifts[k], tap * job->depth * job->weights.width};
      }
    }
  }
  return count;
}

// Stores `count` pixels of a line in each of some channels. They come in turns from `places` runs of sums.
INLINE void store_lines(long places, const float *sums, long stride, long apart, long channels, long count,
                        float *to, long channel_stride) {
  for (long c = 0; c < channels; c++, sums += stride, to += channel_stride) {
    if (places == 1) {
      for (long x = 0; x < count; x += LANES) store_part(to + x, load(sums + x), count - x);
    } else if (places == 2) {
      for (long x = 0; x < count; x += 2 * LANES) {
        const Vector even = load(sums + x / 2), odd = load(sums + apart + x / 2);
        store_part(to + x, zipped(even, odd, 0), count - x);
        if (x + LANES < count) store_part(to + x + LANES, zipped(even, odd, 1), count - x - LANES);
      }
    } else {
      for (long place = 0; place < places; place++)
        for (long x = place, at = place * apart; x < count; x += places) to[x] = sums[at++];
    }
  }
}

// Of one plane, the lines at the place `y` within the stride, from the `first` of those to before the `last`.
static void convolve(const Planar *job, long image, long z, long y, long first, long last) {
  const long down = job->transposed ? job->y.stride : 1, places = job->transposed ? job->x.stride : 1;
  const long width = job->weights.width, depth = job->depth, pitch = job->source.line;
  const long length = ceil_div(job->x.size, places), panels = ceil_div(job->columns, width);
  const long all_taps = job->z.kernel * job->y.kernel * job->x.kernel, unit = 2 * PIXEL_VECTORS * LANES;
  const long fitting = least(places > 2 ? unit : RUN, INPUT_BYTES / 4 / depth / job->z.kernel);
  const long stride = most(unit, fitting / unit * unit), end = (last - 1) * pitch + length;
  const bool gapless = places * down == 1 && pitch == length && job->target.line == length;
  Tap taps[all_taps];
  long starts[MAX_PLANAR_STRIDE + 1] = {0};
  for (long x = 0; x < places; x++) starts[x + 1] = starts[x] + find_taps(job, z, y, x, taps + starts[x]);
  _Alignas(LINE) float sums[2 * PLANAR_WIDTH * RUN + LANES];

  for (long start = first * pitch; start < end; start += stride) {
    const long pixels = least(stride, end - start), first_line = start / pitch;
    for (long group = 0; group < job->groups; group++) {
      for (long panel = 0; panel < panels; panel++) {
        const long column = group * job->columns + panel * width;
        const long channels = least(width, job->columns - panel * width);
        float bias[PLANAR_WIDTH] = {0};
        for (long c = 0; job->bias && c < channels; c++) bias[c] = job->bias[column + c];
        Run run = {.depth = depth, .channel_stride = job->source.channel, .pixels = pixels, .stride = stride};
        run.input = job->input + image * job->source.image + group * depth * job->source.channel + start;
        run.weights = (const float *)job->weights.data + (group * panels + panel) * all_taps * depth * width;
        for (long x = 0; x < places; x++) {
          long tap = starts[x];
          run.sums = sums + x * width * stride, run.bias = bias;
          do {
            run.taps = taps + tap, run.tap_count = starts[x + 1] - tap;
            if (run.tap_count * depth > LONGEST_SUM) run.tap_count = most(1, LONGEST_SUM / depth);
            multiply(width, &run);
            run.bias = 0;
          } while ((tap += run.tap_count) < starts[x + 1]);
        }
        float *plane =
            job->result + image * job->target.image + z * job->target.plane + column * job->target.channel;
        if (gapless) store_lines(1, sums, stride, 0, channels, pixels, plane + start, job->target.channel);
        for (long line = first_line; !gapless && line * pitch < start + pixels; line++) {
          const long from = most(0, start - line * pitch), x = from * places;
          const long count = least((start + pixels - line * pitch) * places, job->x.size) - x;
          store_lines(places, sums + line * pitch + from - start, stride, width * stride, channels, count,
                      plane + (line * down + y) * job->target.line + x, job->target.channel);
        }
      }
    }
  }
}

// The rows are the result's lines, which are counted through all planes and images.
void planar(SPARE Frame *frame, const Planar *job, long r0, long r1) {
  const long height = job->y.size, down = job->transposed ? job->y.stride : 1;
  for (long plane = r0 / height; plane * height < r1; plane++) {
    const long top = most(0, r0 - plane * height), bottom = least(height, r1 - plane * height);
    for (long y = 0; y < down; y++) {
      const long first = ceil_div(top - y, down), last = ceil_div(bottom - y, down);
      if (first < last) convolve(job, plane / job->z.size, plane % job->z.size, y, first, last);
    }
  }
}
