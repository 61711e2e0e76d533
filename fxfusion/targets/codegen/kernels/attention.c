// softmax(query . keys * scale + mask) . values, with a running maximum and total for each query, so that
// only one block of scores exists at a time. A task is one head and up to WIDEST queries, which lie along the
// vector: the scores are [keys][queries], and the softmax never adds across lanes. A row that is masked
// altogether gives zeros, as in torch. If anything else is not finite, torch computes the region.
// Sums grow in three levels, a block, a span of blocks and all spans, so that no small term meets a large
// sum.
#include "vectors.h"

#define KEYS 96
#define SPAN 64                  // blocks
#define FEW_QUERIES (LANES / 4)  // up to here, each is a task, with its depth along the vector

typedef struct {
  long batch, head, first, count;
} Queries;

typedef struct {
  long first, count;
  const float *keys, *values;
  long key_stride, value_stride;
} Keys;

INLINE float *row_of(const Heads *heads, long batch, long head, long row) {
  return heads->data + batch * heads->batch + head * heads->head + row * heads->row;
}

// Moves on to the next block that these queries see. No block crosses from the first run into the second.
static bool next_keys(const Attention *job, const Queries *queries, Keys *block) {
  const long first = block->first + block->count, run = first >= job->lengths[0];
  const long start = run ? job->lengths[0] : 0, head = queries->head / job->sharing;
  const long left =
      least(start + job->lengths[run], job->causal ? queries->first + queries->count : INT64_MAX) - first;
  if (left <= 0) return false;
  *block = (Keys){first,
                  left < KEYS + ROWS ? left : KEYS,
                  row_of(&job->keys[run], queries->batch, head, first - start),
                  row_of(&job->values[run], queries->batch, head, first - start),
                  job->keys[run].row,
                  job->values[run].row};
  return true;
}

// to[i] = to[i] * kept + sum over k of a[i * row_step + k * step] * b[k], where b and to have WIDEST columns.
INLINE void tile(int rows, int vectors, long depth, const float *a, long row_step, long step, const float *b,
                 const float *kept, float *to) {
  Vector sums[ROWS][VECTORS];
  UNROLLED(i, rows)
    UNROLLED(j, vectors) sums[i][j] = splat(0);
  _Pragma("GCC unroll 2") for (long k = 0; k < depth; k++, a += step, b += WIDEST) {
    UNROLLED(i, rows)
      UNROLLED(j, vectors) {
        sums[i][j] = add_product(sums[i][j], splat(a[i * row_step]), load(b + j * LANES));
      }
  }
  UNROLLED(i, rows)
    UNROLLED(j, vectors) {
      float *at = to + i * WIDEST + j * LANES;
      store(at, kept ? load(at) * load(kept + j * LANES) + sums[i][j] : sums[i][j]);
    }
}

INLINE void multiply(int vectors, long rows, long depth, const float *a, long row_step, long step,
                     const float *b, const float *kept, float *to) {
  for (long taken; rows; rows -= taken, a += taken * row_step, to += taken * WIDEST) {
    taken = rows >= ROWS && rows != 8 ? ROWS : rows >= 4 ? 4 : 1;
    if (taken == ROWS) tile(ROWS, vectors, depth, a, row_step, step, b, kept, to);
    if (taken == 4) tile(4, vectors, depth, a, row_step, step, b, kept, to);
    if (taken == 1) tile(1, vectors, depth, a, row_step, step, b, kept, to);
  }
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

INLINE Vector attend_many(int vectors, const Attention *job, const Queries *queries, float *scores) {
  float *transposed = scores + (KEYS + ROWS) * WIDEST, *sums = transposed + job->depth * WIDEST;
  float *total = sums + job->value_depth * WIDEST, *top = total + WIDEST, kept[WIDEST], position[WIDEST];
  memset(transposed, 0, job->depth * WIDEST * sizeof(float));
  clear_sums(job->value_depth, WIDEST, sums);
  for (long i = 0; i < WIDEST; i++) position[i] = i, kept[i] = 0;
  transpose(row_of(&job->query, queries->batch, queries->head, queries->first), job->query.row,
            queries->count, job->depth, transposed, WIDEST);

  Vector doubt = {0};
  long blocks = 0;
  for (Keys block = {0}; next_keys(job, queries, &block);) {
    start_block(blocks++, job->value_depth, WIDEST, sums);
    multiply(vectors, block.count, job->depth, block.keys, block.key_stride, 1, transposed, 0, scores);
    const float *mask = job->mask.data ? row_of(&job->mask, queries->batch, queries->head, block.first) : 0;
    for (long j = 0; j < vectors * LANES && j < queries->count; j += LANES) {
      Vector best = load(top + j), added = {0};
      for (long key = 0; key < block.count; key++) {
        Vector score = load(scores + key * WIDEST + j) * job->scale;
        doubt += score * 0.f;
        if (mask) {
          const float *row = mask + key * job->mask.row;
          score += job->mask_varies ? load_part(row + queries->first + j, queries->count - j) : splat(*row);
        }
        if (job->causal)
          score = pick(load(position + j) < (float)(block.first + key - queries->first), splat(-INF), score);
        store(scores + key * WIDEST + j, score);
        best = larger(score, best);
      }
      for (long key = 0; key < block.count; key++) {
        float *at = scores + key * WIDEST + j;
        // Another core may have written what the next two products read.
        __builtin_prefetch(block.values + key * block.value_stride + j, 0, 2);
        __builtin_prefetch(block.keys + (key + block.count) * block.key_stride + j, 0, 2);
        store(at, exp_of(load(at) - best));
        added += load(at);
      }
      store(kept + j, exp_of(load(top + j) - best));
      store(total + j, load(total + j) * load(kept + j) + added);
      store(top + j, best);
    }
    multiply(vectors, job->value_depth, block.count, block.values, 1, block.value_stride, scores, kept, sums);
  }
  join_spans(blocks, job->value_depth, WIDEST, sums);

  for (long j = 0; j < vectors * LANES; j += LANES) {
    const Vector factor = pick(load(total + j) == 0, splat(0), 1 / load(total + j));
    for (float *at = sums + j; at < total; at += WIDEST)
      store(at, load(at) * factor), doubt += load(at) * 0.f;
  }
  transpose(sums, WIDEST, job->value_depth, queries->count,
            row_of(&job->result, queries->batch, queries->head, queries->first), job->result.row);
  return doubt;
}

static Vector attend_one(const Attention *job, const Queries *queries, float *scores) {
  const float *query = row_of(&job->query, queries->batch, queries->head, queries->first);
  float *result = row_of(&job->result, queries->batch, queries->head, queries->first);
  const long depth = job->depth, value_depth = job->value_depth;
  float *running = scores + KEYS + ROWS, *total = running + value_depth, *top = total + 1, doubt = 0;
  clear_sums(value_depth, 1, running);
  long blocks = 0;
  for (Keys block = {0}; next_keys(job, queries, &block);) {
    start_block(blocks++, value_depth, 1, running);
    const float *mask = job->mask.data ? row_of(&job->mask, queries->batch, queries->head, block.first) : 0;
    float best = *top, added = 0;
    for (long key = 0; key < block.count; key++) {
      const float *row = block.keys + key * block.key_stride;
      Vector sum = {0};
      for (long d = 0; d < depth; d += LANES) {
        sum += load_part(query + d, depth - d) * load_part(row + d, depth - d);
        __builtin_prefetch(row + 8 * block.key_stride + d);
        __builtin_prefetch(block.values + key * block.value_stride + d);
      }
      scores[key] = across_lanes(sum) * job->scale;
      doubt += scores[key] * 0;
      if (mask) scores[key] += mask[key * job->mask.row + job->mask_varies * queries->first];
      best = at_least(best, scores[key]);
    }
#pragma omp simd reduction(+ : added)
    for (long key = 0; key < block.count; key++) added += scores[key] = decay(scores[key] - best);
    const float kept = decay(*top - best);
    *total = *total * kept + added, *top = best;
    for (long d = 0; d < value_depth; d += 4 * LANES) {
      Vector sums[4] = {{0}};
      for (long key = 0; key < block.count; key++) {
        UNROLLED(j, 4) {
          const long at = d + j * LANES;
          if (at < value_depth)
            sums[j] +=
                scores[key] * load_part(block.values + key * block.value_stride + at, value_depth - at);
        }
      }
      UNROLLED(j, 4) {
        const long at = d + j * LANES, count = value_depth - at;
        if (count > 0) store_part(running + at, load_part(running + at, count) * kept + sums[j], count);
      }
    }
  }
  join_spans(blocks, value_depth, 1, running);
  const float factor = *total == 0 ? 0 : 1 / *total;
#pragma omp simd reduction(+ : doubt)
  for (long d = 0; d < value_depth; d++) doubt += (result[d] = running[d] * factor) * 0;
  return splat(doubt);
}

void attention(Worker *worker, const Attention *job) {
  const long block = job->queries <= FEW_QUERIES ? 1 : WIDEST, blocks = ceil_div(job->queries, block);
  float *own =
      scratch(worker, (KEYS + ROWS + job->depth + 2 * (job->value_depth + 2)) * WIDEST * sizeof(float));
  for (long task; own && next_task(worker, job->batches * job->heads * blocks, &task);) {
    const long first = task % blocks * block, count = least(block, job->queries - first);
    const Queries queries = {task / blocks / job->heads, task / blocks % job->heads, first, count};
    const long vectors = ceil_div(count, LANES);
    Vector doubt = {0};
    if (count == 1)
      doubt = attend_one(job, &queries, own);
    else if (vectors == 1)
      doubt = attend_many(1, job, &queries, own);
    else if (vectors == 2)
      doubt = attend_many(2, job, &queries, own);
#if VECTORS == 4
    else if (vectors == 3)
      doubt = attend_many(3, job, &queries, own);
    else
      doubt = attend_many(4, job, &queries, own);
#endif
    if (has_nan(doubt)) give_up(worker->frame);
  }
}
