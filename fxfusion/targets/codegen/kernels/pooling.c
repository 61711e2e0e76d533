// The sum or the maximum of a window over any axes, in any layout. For each line of the result, the lines of
// its window are first made one, and the window then slides along that.
#include "vectors.h"

#define LAST (POOLED_AXES - 1)
#define AHEAD 512                     // elements are fetched from at least so far on
#define PIECE (2 * MAX_POOLED_REACH)  // of a line

// Those of one window.
typedef struct {
  const float *input;
  const long *offsets;
  long count, ahead;
} Lines;

INLINE Vector joined(bool takes_maximum, Vector a, Vector b) {
  return takes_maximum ? larger_or_nan(a, b) : a + b;
}

INLINE Vector evens(Vector a, Vector b, int shift) {
  Integers order;
  UNROLLED(lane, LANES) order[lane] = 2 * lane + shift;
  return shuffled(a, b, order);
}

// Each of `count` offsets once for each tap of this axis that lies inside the input. Gives their number.
INLINE long spread(const Pooling *job, int axis, long at, const long *offsets, long count, long *more) {
  const Axis window = job->axes[axis];
  long found = 0;
  for (long tap = 0, i = at * window.stride - window.padding; tap < window.kernel;
       tap++, i += window.dilation)
    for (long n = 0; n < count && i >= 0 && i < job->sizes[axis]; n++)
      more[found++] = offsets[n] + i * job->strides[axis];
  return found;
}

INLINE void slide(bool takes_maximum, const Axis *window, float *line, long count, float *to) {
  const long stride = window->stride, gap = window->dilation, reach = window->kernel * gap;
  // With a longer stride, the window is taken at every pixel, and some of the results are then picked.
  const long taken = stride <= 2 ? count : (count - 1) * stride + 1;
  for (long x = 0; x < taken; x += LANES) {
    const float *from = line + (stride == 2 ? 2 * x : x);
    Vector a = load(from), b = load(from + LANES);
    for (long tap = gap; tap < reach; tap += gap) {
      a = joined(takes_maximum, a, load(from + tap));
      if (stride == 2) b = joined(takes_maximum, b, load(from + tap + LANES));
    }
    stride > 2 ? store(line + x, a) : store_part(to + x, stride == 2 ? evens(a, b, 0) : a, count - x);
  }
  for (long x = 0; x < count && stride > 2; x++) to[x] = line[x * stride];
}

// `count` pixels of the window's lines as one, from `at` on.
INLINE Vector across_lines(bool takes_maximum, const Lines *lines, long at, long count) {
  Vector total = splat(takes_maximum ? -INF : 0);
  for (long n = 0; n < lines->count; n++) {
    const float *from = lines->input + lines->offsets[n] + at;
    const Vector each = count >= LANES ? load(from) : load_part(from, count);
    __builtin_prefetch(from + lines->ahead);
    total = joined(takes_maximum, total, each);
  }
  return total;
}

// The commonest window needs no copy of the line.
INLINE void pool_pairs(bool takes_maximum, const Lines *lines, long count, float *to) {
  for (long x = 0; x < count; x += LANES) {
    const long left = 2 * (count - x);
    const Vector a = across_lines(takes_maximum, lines, 2 * x, left);
    const Vector b = left > LANES ? across_lines(takes_maximum, lines, 2 * x + LANES, left - LANES) : a;
    store_part(to + x, joined(takes_maximum, evens(a, b, 0), evens(a, b, 1)), count - x);
  }
}

INLINE void pool_line(bool takes_maximum, const Pooling *job, const Lines *lines, float *to, long at_once) {
  const Axis window = job->axes[LAST];
  const Vector padding = splat(takes_maximum ? -INF : 0);
  _Alignas(LINE) float held[PIECE + 4 * LANES];
  for (long x = 0; x < window.size; x += at_once) {
    const long results = least(at_once, window.size - x), left = x * window.stride - window.padding;
    const long reach = (results - 1) * window.stride + (window.kernel - 1) * window.dilation + 1;
    const long first = least(reach, most(0, -left)),
               last = most(first, least(reach, job->sizes[LAST] - left));
    for (long i = 0; i < first; i += LANES) store(held + i, padding);
    for (long i = first; i < last; i += LANES)
      store(held + i, across_lines(takes_maximum, lines, left + i, last - i));
    for (long i = last; i < reach; i += LANES) store(held + i, padding);
    slide(takes_maximum, &window, held, results, to + x);
  }
}

INLINE void pool(bool takes_maximum, const Pooling *job, long r0, long r1) {
  const Axis window = job->axes[LAST];
  const long at_once = most(1, (PIECE - window.kernel * window.dilation) / window.stride);
  const bool in_pairs = window.kernel == 2 && window.stride == 2 && window.dilation == 1 && !window.padding &&
                        2 * window.size <= job->sizes[LAST];
  const long step = job->axes[LAST - 1].stride * job->strides[LAST - 1];
  const long ahead = step ? ceil_div(AHEAD, step) * step : AHEAD;
  long at[LAST], counts[LAST + 1] = {1}, offsets[LAST + 1][MAX_POOLED_LINES];
  for (long axis = LAST - 1, rest = r0; axis >= 0; rest /= job->axes[axis--].size)
    at[axis] = rest % job->axes[axis].size;
  offsets[0][0] = 0;
  for (long r = r0, changed = 0; r < r1; r++) {
    for (long axis = changed; axis < LAST; axis++)
      counts[axis + 1] = spread(job, axis, at[axis], offsets[axis], counts[axis], offsets[axis + 1]);
    const Lines lines = {job->input, offsets[LAST], counts[LAST], ahead};
    float *to = job->result + r * window.size;
    in_pairs ? pool_pairs(takes_maximum, &lines, window.size, to)
             : pool_line(takes_maximum, job, &lines, to, at_once);
    for (changed = LAST - 1; ++at[changed] == job->axes[changed].size && changed;) at[changed--] = 0;
  }
}

// The rows are the result's lines.
void pooling(SPARE Frame *frame, const Pooling *job, long r0, long r1) {
  job->takes_maximum ? pool(true, job, r0, r1) : pool(false, job, r0, r1);
}
