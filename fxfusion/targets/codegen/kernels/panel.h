// The inner part of every conv and matrix product: some rows times one panel of weights.
#pragma once
#include "vectors.h"

#define MAX_PADDED_DEPTH 65536   // a tap that falls in the padding reads this many zeros
#define CHUNK_BYTES (128 << 10)  // of one panel, which stays in the second cache while the rows pass
#define EACH_SUM(i, j) \
  UNROLLED(i, rows)    \
    UNROLLED(j, vectors)

// Rows are given by pointers, so that a conv needs no copy of its windows.
typedef struct {
  long rows, columns, taps, depth;
  const float *const *inputs;  // [rows][inputs_stride], of which `taps` are read, each from input_offset on
  long inputs_stride, input_offset;
  const void *weights;  // [taps * depth][width]
  long width;
  Format format;          // INT8 is for one row only
  float *const *outputs;  // [rows], each written from output_offset on
  long output_offset;
  bool resumes;       // the outputs hold the sum so far
  bool passes_cache;  // they are whole, aligned vectors, which nobody reads soon
  const float *bias, *residual;
  long residual_stride;
  float low, high;
  const char *ahead;  // if not null, as many bytes as the weights have are prefetched from here
  const float *scales, *steps, *lows;  // these and the rest are as in Panels and Product
  const int32_t *totals;
  const uint8_t *overflows;
  int zero;
} Strip;

typedef void Multiply(const Strip *strip);
Multiply multiply_strip, multiply_dots, multiply_groups, multiply_bfloat16, multiply_float16;

// Each is in a library of its own, which is compiled only for those who need it.
INLINE Multiply *multiplier(const Frame *frame, Format format) {
  if (format == FLOAT32 || format == INT8) return (Multiply *)frame->kernels[BY_FLOAT32];
  if (format < INT8) return (Multiply *)frame->kernels[format == BFLOAT16 ? BY_BFLOAT16 : BY_FLOAT16];
  return (Multiply *)frame->kernels[format < INT8_GROUPS ? DOTS : GROUPS];
}

INLINE long taps_of(const Product *job) { return job->z.kernel * job->y.kernel * job->x.kernel; }

// All that a product's job says of the panel at `place`, which starts at `column`, and nothing of its rows.
INLINE Strip panel_of(const Product *job, long place, long column) {
  const Panels *all = &job->weights;
  const long taps = taps_of(job), before = place * taps * job->depth;
  return (Strip){.columns = least(all->width, job->columns - column),
                 .taps = taps,
                 .depth = job->depth,
                 .inputs_stride = taps,
                 .weights = all->data + before * all->width * weight_bytes(all->format),
                 .width = all->width,
                 .format = all->format,
                 .bias = job->result.bias ? job->result.bias + column : 0,
                 .low = job->result.low,
                 .high = job->result.high,
                 .scales = all->scales ? all->scales + column : 0,
                 .totals = all->totals ? all->totals + column : 0,
                 .overflows = all->overflows ? all->overflows + before : 0,
                 .zero = job->zero};
}

// Calls `function` with the number of vectors in a row, as a constant.
#define FOR_ITS_WIDTH(function, strip)                         \
  switch (ceil_div(strip->columns, LANES)) {                   \
    case 1: return function(1, strip);                         \
    case 2: return function(2, strip);                         \
    case 3: return VECTORS > 2 ? function(3, strip) : (void)0; \
    case 4: return VECTORS > 2 ? function(4, strip) : (void)0; \
  }

// For weights that are read once, in order.
INLINE void fetch_beyond(const char *line) { __builtin_prefetch(line + 2048); }

typedef struct {
  const char *ahead;
  long pace, span;  // the bytes from one prefetch to the next, and from one tile to the next
} Turns;

// The tiles take turns to fetch the next panel, evenly, so that memory is busy all the time.
INLINE Turns turns_to_fetch(const Strip *strip, int vectors, long tiles) {
  const long lines = ceil_div(vectors * LANES * 4, LINE);
  const long pace =
      strip->ahead ? least(LINE, ceil_div(4 * strip->width * weight_bytes(strip->format), tiles * lines)) : 0;
  return (Turns){strip->ahead ? strip->ahead : strip->weights, pace,
                 strip->taps * (strip->depth / 4) * lines * pace};
}

// Calls tile(rows, ..., strip, row, turns) until the strip is done, with 2, 4 or ROWS rows as a constant.
#define IN_TILES(tile, strip, turns, ...)                                                            \
  if (strip->rows <= 2) return tile(2, __VA_ARGS__, strip, 0, turns);                                \
  for (long row = 0, left; (left = round_up(strip->rows - row, 2)) > 0; turns.ahead += turns.span) { \
    if (left == 4 || left == 8)                                                                      \
      tile(4, __VA_ARGS__, strip, row, turns), row += 4;                                             \
    else                                                                                             \
      tile(ROWS, __VA_ARGS__, strip, row, turns), row += ROWS;                                       \
  }

// Notes the tile's rows in `at`, and fetches what its end will need. Past the strip, the last row is
// repeated.
INLINE void start_tile(int rows, int vectors, const Strip *strip, long row, long *at) {
  UNROLLED(i, rows) at[i] = i < rows - 1 ? row + i : least(row + i, strip->rows - 1);
  if (!strip->passes_cache) {
    EACH_SUM(i, j) {
      if (j * LANES * 4 % LINE == 0)
        __builtin_prefetch(strip->outputs[at[i]] + strip->output_offset + j * LANES, 1);
    }
  }
  if (strip->residual) {
    EACH_SUM(i, j) {
      if (j * LANES * 4 % LINE == 0)
        __builtin_prefetch(strip->residual + at[i] * strip->residual_stride + j * LANES);
    }
  }
}

INLINE void store_tile(int rows, int vectors, const Strip *strip, const long *at, Vector sums[][VECTORS]) {
  const long offset = strip->output_offset, last = strip->columns - (vectors - 1) * LANES;
  const float low = strip->low, high = strip->high;
  float *const *outputs = strip->outputs;
#define PART (j < vectors - 1 ? LANES : last)
  if (strip->scales)
    EACH_SUM(i, j) sums[i][j] *= load_part(strip->scales + j * LANES, PART);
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
  if (strip->passes_cache) {
    EACH_SUM(i, j) store_past_cache(outputs[at[i]] + offset + j * LANES, sums[i][j]);
  } else {
    EACH_SUM(i, j) store_part(outputs[at[i]] + offset + j * LANES, sums[i][j], PART);
  }
}

// One panel, in chunks of its depth. `whole` says what is to be done, and holds the panel's start.
HIDDEN void multiply_panel(const Frame *frame, const Strip *whole, bool streams, float *widened);

// Fills `inputs` with the taps of some pixels of a conv's result, which are counted through all images.
HIDDEN void point_at_windows(const Product *conv, const void *data, long first, long count,
                             const float **inputs);
