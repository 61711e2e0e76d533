// What the two ways of attention share: blocks of keys, and running sums. Those grow in three levels, a
// block, a span of blocks and all spans, so that no small term meets a large sum.
#pragma once
#include "vectors.h"

#define KEYS 96
#define MOST_KEYS (KEYS + ROWS)  // in a block, which takes a short rest too
#define SPAN 64                  // blocks
#define FEW_QUERIES (LANES / 4)

typedef struct {
  long batch, head, first, count;
} Queries;

typedef struct {
  const void *data;
  long stride;
  Format format;
} Rows;

typedef struct {
  long first, count;
  Rows keys, values;
} Keys;

INLINE const void *element_of(Rows rows, long row, long column) {
  return rows.data + (row * rows.stride + column) * weight_bytes(rows.format);
}

INLINE Rows from_row(Rows rows, long row) {
  return (Rows){element_of(rows, row, 0), rows.stride, rows.format};
}

INLINE Rows rows_of(const Heads *heads, long batch, long head, long row) {
  const void *start = heads->data + (batch * heads->batch + head * heads->head) * weight_bytes(heads->format);
  return from_row((Rows){start, heads->row, heads->format}, row);
}

static __attribute__((noinline)) Vector end_of_row(Format format, const void *from, long count) {
  uint16_t halves[LANES] = {0};
  memcpy(halves, from, 2 * count);
  return format == BFLOAT16 ? load_as(BFLOAT16, halves, 0) : load_as(FLOAT16, halves, 0);
}

// A vector from this column on, with zeros past the depth.
INLINE Vector part_of(Rows rows, long row, long column, long depth) {
  if (rows.format == FLOAT32)
    return load_part((const float *)rows.data + row * rows.stride + column, depth - column);
  const uint16_t *from = (const uint16_t *)rows.data + row * rows.stride + column;
  if (__builtin_expect(depth - column < LANES, 0)) return end_of_row(rows.format, from, depth - column);
  return rows.format == BFLOAT16 ? load_as(BFLOAT16, from, 0) : load_as(FLOAT16, from, 0);
}

// In floats, for a block of keys or of values in another format.
INLINE long room_for_rows(const Attention *job) {
  return MOST_KEYS * round_up(most(job->depth, job->value_depth), 2 * LANES);
}

static Rows in_floats(Rows from, long count, long depth, float *room) {
  if (from.format == FLOAT32) return from;
  const long stride = round_up(depth, LANES);
  for (long i = 0; i < count; i++) {
    for (long d = 0; d < depth; d += LANES) store(room + i * stride + d, part_of(from, i, d, depth));
  }
  return (Rows){room, stride, FLOAT32};
}

// Moves on to the next block below `end` that these queries see. None crosses from one run into the other.
static bool next_keys(const Attention *job, const Queries *queries, long end, Keys *block) {
  const long first = block->first + block->count, run = first >= job->lengths[0];
  const long start = run ? job->lengths[0] : 0, head = queries->head / job->sharing;
  if (job->causal) end = least(end, queries->first + queries->count);
  const long left = least(start + job->lengths[run], end) - first;
  if (left <= 0) return false;
  *block = (Keys){first, left < MOST_KEYS ? left : KEYS,
                  rows_of(&job->keys[run], queries->batch, head, first - start),
                  rows_of(&job->values[run], queries->batch, head, first - start)};
  return true;
}

INLINE Vector exp_of(Vector x) {
  float each[LANES];
  store(each, x);
  EACH_LANE(lane, LANES) each[lane] = decay(each[lane]);
  return load(each);
}

// What some keys have given each of `width` queries is [value_depth + 2][width]: sums, their total, and the
// top score, to which both are relative. This moves one such into another, and leaves both with the higher
// top.
static void move_sums(long value_depth, long width, float *from, float *to) {
  const long tops = (value_depth + 1) * width;
  for (long query = 0; query < width; query++) {
    const float top = at_least(from[tops + query], to[tops + query]);
    const float taken = decay(from[tops + query] - top), kept = decay(to[tops + query] - top);
    for (long at = query; at < tops; at += width) to[at] = to[at] * kept + from[at] * taken, from[at] = 0;
    from[tops + query] = to[tops + query] = top;
  }
}

INLINE void clear_sums(long value_depth, long width, float *sums) {
  memset(sums, 0, (value_depth + 1) * width * sizeof(float));
  for (long query = 0; query < width; query++) sums[(value_depth + 1) * width + query] = -__FLT_MAX__;
}

// Call it before each block, which is counted from 0. The earlier spans lie behind the sums of this one.
INLINE void start_block(long block, long value_depth, long width, float *sums) {
  float *earlier = sums + (value_depth + 2) * width;
  if (block == SPAN) clear_sums(value_depth, width, earlier);
  if (block && block % SPAN == 0) move_sums(value_depth, width, sums, earlier);
}

INLINE void join_spans(long blocks, long value_depth, long width, float *sums) {
  if (blocks > SPAN) move_sums(value_depth, width, sums + (value_depth + 2) * width, sums);
}

HIDDEN void attend_with_few(Worker *worker, const Attention *job);
