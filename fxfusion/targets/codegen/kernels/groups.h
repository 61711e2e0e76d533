// A row of the input, as weights in groups are multiplied by it: int8, with a step for each group.
#pragma once
#include "dots.h"

#define SMALLEST_STEP 1e-30f  // as in formats.py

typedef struct {
  int8_t values[GROUP];
  float step;       // NaN, if the group holds a NaN or an infinity
  int32_t surplus;  // with which a sum starts, to make up for the zero of the weights
} Group;

INLINE bool is_in_groups(Format format) { return format == INT8_GROUPS || format == INT4_GROUPS; }

INLINE void quantize_group(const float *from, const float *factors, Format format, Group *to) {
  Vector parts[GROUP / LANES];
  Integers sizes = {0}, sums = {0};  // as whole numbers, the bits of a NaN are the largest
  UNROLLED(i, GROUP / LANES) {
    parts[i] = load(from + i * LANES) * load(factors + i * LANES);
    sizes = higher(sizes, (Integers)parts[i] & 0x7fffffff);
  }
  UNROLLED(round, __builtin_ctz(LANES)) sizes = higher(sizes, swapped(sizes, 1 << round));
  const Vector steps = larger(splat(SMALLEST_STEP), (Vector)sizes / 127 + (Vector)sizes * 0);
  UNROLLED(i, GROUP / LANES) {
    const Integers values = (Integers)(parts[i] / steps + WHOLE) - (Integers)splat(WHOLE);
    *(Bytes *)(to->values + i * LANES) = to_bytes(values);
    sums += values;
  }
  UNROLLED(round, __builtin_ctz(LANES)) sums += swapped(sums, 1 << round);
  to->step = steps[0], to->surplus = sums[0] * (SHIFT - (format == INT4_GROUPS ? 8 : 128));
}
