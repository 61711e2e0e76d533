// The sum or the maximum of a window over any axes, in any layout. For each line of the result, the lines of
// its window are first made one, and the window then slides along that.
#include "vectors.h"

#define LAST (POOLED_AXES - 1)
#define PIECE (2 * MAX_POOLED_REACH)  // of a line

// The CPU's maximum drops a NaN, so where there is one, torch computes the region.
INLINE Vector joined(bool takes_maximum, Vector a, Vector b) { return takes_maximum ? larger(a, b) : a + b; }

INLINE Vector evens(Vector a, Vector b) {
  Integers order;
  UNROLLED(lane, LANES) order[lane] = 2 * lane;
  return shuffled(a, b, order);
}

// Each of `count` offsets once for each tap of this axis that lies inside the input. Gives their number.
INLINE long spread(const Pooling *job, int axis, long at, const long *offsets, long count, long *more) {
  const Axis window = job->axes[axis];
  long found = 0;
  for (long tap = 0, i = at * window.stride - window.padding; tap < window.kernel; tap++, i += window.dilation)
    for (long n = 0; n < count && i >= 0 && i < job->sizes[axis]; n++)
      more[found++] = offsets[n] + i * job->strides[axis];
  return found;
}

INLINE void slide(bool takes_maximum, const Axis *window, const float *line, long count, float *to) {
  const long stride = window->stride, gap = window->dilation, reach = window->kernel * gap;
  for (long x = 0; x < count && stride <= 2; x += LANES) {
    const float *from = line + x * stride;
    Vector a = load(from), b = load(from + LANES);
    for (long tap = gap; tap < reach; tap += gap) {
      a = joined(takes_maximum, a, load(from + tap));
      if (stride == 2) b = joined(takes_maximum, b, load(from + tap + LANES));
    }
    store_part(to + x, stride == 2 ? evens(a, b) : a, count - x);
  }
  for (long x = 0; x < count && stride > 2; x++, line += stride) {
    float total = line[0];
    for (long tap = gap; tap < reach; tap += gap)
      total = takes_maximum ? at_least(total, line[tap]) : total + line[tap];
    to[x] = total;
  }
}

INLINE void pool_line(bool takes_maximum, const Pooling *job, const long *offsets, long count, float *to,
                      long at_once, Integers *nan) {
  const Axis window = job->axes[LAST];
  const Vector padding = splat(takes_maximum ? -INF : 0);
  _Alignas(LINE) float held[PIECE + 4 * LANES];
  for (long x = 0; x < window.size; x += at_once) {
    const long results = least(at_once, window.size - x), left = x * window.stride - window.padding;
    const long reach = (results - 1) * window.stride + (window.kernel - 1) * window.dilation + 1;
    const long first = least(reach, most(0, -left)), last = most(first, least(reach, job->sizes[LAST] - left));
    for (long i = 0; i < first; i += LANES) store(held + i, padding);
    for (long i = first; i < last; i += LANES) {
      Vector total = padding;
      for (long n = 0; n < count; n++) {
        const Vector each = load_part(job->input + offsets[n] + left + i, last - i);
        total = joined(takes_maximum, total, each);
        if (takes_maximum) *nan |= each != each;
      }
      store(held + i, total);
    }
    for (long i = last; i < reach; i += LANES) store(held + i, padding);
    slide(takes_maximum, &window, held, results, to + x);
  }
}

INLINE void pool(bool takes_maximum, Frame *frame, const Pooling *job, long r0, long r1) {
  const Axis window = job->axes[LAST];
  const long at_once = most(1, (PIECE - window.kernel * window.dilation) / window.stride);
  long at[LAST], counts[LAST + 1] = {1}, offsets[LAST + 1][MAX_POOLED_LINES];
  for (long axis = LAST - 1, rest = r0; axis >= 0; rest /= job->axes[axis--].size)
    at[axis] = rest % job->axes[axis].size;
  offsets[0][0] = 0;
  Integers nan = {0};
  for (long r = r0, changed = 0; r < r1; r++) {
    for (long axis = changed; axis < LAST; axis++)
      counts[axis + 1] = spread(job, axis, at[axis], offsets[axis], counts[axis], offsets[axis + 1]);
    pool_line(takes_maximum, job, offsets[LAST], counts[LAST], job->result + r * window.size, at_once, &nan);
    for (changed = LAST - 1; ++at[changed] == job->axes[changed].size && changed;) at[changed--] = 0;
  }
  if (has_nan((Vector)nan)) give_up(frame);
}

// The rows are the result's lines.
void pooling(Frame *frame, const Pooling *job, long r0, long r1) {
  job->takes_maximum ? pool(true, frame, job, r0, r1) : pool(false, frame, job, r0, r1);
}
