// Attention with few queries, which waits for the memory of its keys and values. A task takes all the queries
// that read one head of those, so that they are fetched once. Where such tasks would leave threads idle, each
// takes a part of the keys, and the parts' sums are joined afterwards.
#include "attention.h"

#define SHORTEST_PART 128  // keys
#define AT_ONCE 4          // vectors of the depth

// Lane i is the sum of all lanes of vector i.
INLINE Vector sum_of_each(Vector *vectors) {
  UNROLLED(round, __builtin_ctz(LANES)) {
    const int half = LANES / 2 >> round;
    UNROLLED(i, half)
      vectors[i] = zipped(vectors[i], vectors[i + half], 0) + zipped(vectors[i], vectors[i + half], 1);
  }
  return vectors[0];
}

// Which lines of the next block to fetch for each key of this one. The queries take turns.
typedef struct {
  const char *next;
  long pace;
} Ahead;

INLINE void score(Format format, Rows keys, long count, const float *query, long depth, Ahead ahead,
                  float *scores) {
  keys.format = format;
  for (long first = 0; first < count; first += LANES) {
    Vector sums[LANES];
    UNROLLED(n, LANES) sums[n] = splat(0);
    for (long d = 0; d < depth; d += LANES) {
      const Vector factor = load_part(query + d, depth - d);
      UNROLLED(n, LANES) {
        if (format != FLOAT32 && depth - d < LANES) __builtin_unreachable();
        sums[n] += factor * part_of(keys, least(first + n, count - 1), d, depth);
        if (n % 2 == 0 || format == FLOAT32) __builtin_prefetch(ahead.next += ahead.pace, 0, 2);
      }
    }
    store(scores + first, sum_of_each(sums));
  }
}

INLINE void add_values(Format format, Rows values, long count, const float *weights, long depth, Ahead ahead,
                       float kept, float *running) {
  values.format = format;
  for (long d = 0; d < depth; d += AT_ONCE * LANES) {
    Vector sums[2][AT_ONCE] = {{{0}}};
    for (long key = 0; key < count; key += 2) {
      UNROLLED(n, 2)
        UNROLLED(j, AT_ONCE) {
          const long at = d + j * LANES;
          if (at >= depth) continue;
          if (format != FLOAT32 && depth - at < LANES) __builtin_unreachable();
          sums[n][j] += weights[key + n] * part_of(values, least(key + n, count - 1), at, depth);
          if (n == 0 || format == FLOAT32) __builtin_prefetch(ahead.next += ahead.pace, 0, 2);
        }
    }
    UNROLLED(j, AT_ONCE) {
      const long at = d + j * LANES, left = depth - at;
      if (left > 0)
        store_part(running + at, load_part(running + at, left) * kept + sums[0][j] + sums[1][j], left);
    }
  }
}

// The share of the block after these rows that falls to one of so many readers.
INLINE Ahead share_ahead(Rows rows, long count, long depth, long reader, long readers) {
  const long pace = rows.stride == depth ? ceil_div(4 * LANES, readers) : 0;
  return (Ahead){element_of(rows, count + count * reader / readers, 0), pace};
}

#define IN_ITS_FORMAT(function, rows, ...)                           \
  (rows.format == FLOAT32    ? function(FLOAT32, rows, __VA_ARGS__)  \
   : rows.format == BFLOAT16 ? function(BFLOAT16, rows, __VA_ARGS__) \
                             : function(FLOAT16, rows, __VA_ARGS__))

// Adds one block to the running sums of one query, which is a reader of its head. Gives NaN if in doubt.
static float add_block(const Attention *job, const Queries *one, long reader, Keys block, float *room,
                       float *running) {
  const long depth = job->depth, value_depth = job->value_depth, readers = job->sharing * job->queries;
  const long count = job->causal ? least(block.count, one->first + 1 - block.first) : block.count;
  if (count <= 0) return 0;
  float scores[MOST_KEYS + LANES], *total = running + value_depth, *top = total + 1, doubt = 0;
  const float *query =
      in_floats(rows_of(&job->query, one->batch, one->head, one->first), 1, depth, room).data;
  room += round_up(depth, LANES);
  const Rows keys = depth % LANES ? in_floats(block.keys, count, depth, room) : block.keys;
  IN_ITS_FORMAT(score, keys, count, query, depth, share_ahead(keys, count, depth, reader, readers), scores);

#pragma omp simd reduction(+ : doubt)
  for (long key = 0; key < count; key++) doubt += (scores[key] *= job->scale) * 0;
  if (job->mask.data) {
    const float *mask = rows_of(&job->mask, one->batch, one->head, block.first).data;
    const long stride = job->mask.row;
    mask += job->mask_varies * one->first;
    if (stride == 1)
      EACH_LANE(key, count) scores[key] += mask[key];
    else
      for (long key = 0; key < count; key++) scores[key] += mask[key * stride];
  }
  store(scores + count, splat(-INF));
  Vector highest = splat(*top), weights = {0};
  for (long key = 0; key < count; key += LANES) highest = larger(load(scores + key), highest);
  float best = *top;
  UNROLLED(lane, LANES) best = at_least(best, highest[lane]);
  for (long key = 0; key <= count; key += LANES) {
    store(scores + key, exp_of(load(scores + key) - best));
    weights += load(scores + key);
  }
  const float kept = decay(*top - best);
  *total = *total * kept + across_lanes(weights), *top = best;
  // The last of an odd number of values is read twice, and a weight of 0 would turn an infinity into a NaN.
  if (count % 2) scores[count] = scores[count - 1] *= 0.5f;

  const Rows values = value_depth % LANES ? in_floats(block.values, count, value_depth, room) : block.values;
  const Ahead ahead = share_ahead(values, count, value_depth, reader, readers);
  IN_ITS_FORMAT(add_values, values, count, scores, value_depth, ahead, kept, running);
  return doubt;
}

// Queries are counted through [batches][heads][queries].
INLINE Queries query_at(const Attention *job, long place) {
  const long head = place / job->queries;
  return (Queries){head / job->heads, head % job->heads, place % job->queries, 1};
}

static float write_result(const Attention *job, long place, const float *running) {
  const Queries one = query_at(job, place);
  float *result = (float *)rows_of(&job->result, one.batch, one.head, one.first).data, doubt = 0;
  const float total = running[job->value_depth], factor = total == 0 ? 0 : 1 / total;
#pragma omp simd reduction(+ : doubt)
  for (long d = 0; d < job->value_depth; d++) doubt += (result[d] = running[d] * factor) * 0;
  return doubt;
}

void attend_with_few(Worker *worker, const Attention *job) {
  const long readers = job->sharing * job->queries, groups = job->batches * job->heads / job->sharing;
  const long length = job->lengths[0] + job->lengths[1], value_depth = job->value_depth;
  const bool is_even = groups % worker->count == 0 || groups >= 8 * worker->count;
  const long parts = is_even ? 1 : most(1, least(worker->count, length / SHORTEST_PART));
  const long pitch = round_up(2 * (value_depth + 2), LINE / 4),
             room = round_up(job->depth, LANES) + room_for_rows(job);
  float *own = scratch(worker, (room + readers * pitch * (parts > 1 ? groups * parts : 1)) * sizeof(float));
  if (!own) return;
  float *all = (parts > 1 ? (float *)worker->frame->scratch : own) + room,
        doubt = 0;  // parts lie with thread 0
  for (long task; next_task(worker, parts * groups, &task);) {
    const long part = task / groups, first = task % groups * readers;
    float *sums = all + (parts > 1 ? task * readers * pitch : 0);
    Queries together = query_at(job, first);
    together.count = job->queries;
    for (long n = 0; n < readers; n++) clear_sums(value_depth, 1, sums + n * pitch);
    long blocks = 0;
    for (Keys block = {.first = length * part / parts};
         next_keys(job, &together, length * (part + 1) / parts, &block); blocks++) {
      for (long n = 0; n < readers; n++) {
        const Queries one = query_at(job, first + n);
        start_block(blocks, value_depth, 1, sums + n * pitch);
        doubt += add_block(job, &one, n, block, own, sums + n * pitch);
      }
    }
    for (long n = 0; n < readers; n++) {
      join_spans(blocks, value_depth, 1, sums + n * pitch);
      if (parts == 1) doubt += write_result(job, first + n, sums + n * pitch);
    }
  }
  if (parts > 1) barrier(worker);
  for (long place; parts > 1 && next_task(worker, groups * readers, &place);) {
    float *sums = all + place * pitch;
    for (long part = 1; part < parts; part++)
      move_sums(value_depth, 1, sums + part * groups * readers * pitch, sums);
    doubt += write_result(job, place, sums);
  }
  if (doubt != doubt) note_non_finite(worker->frame);
}
