// softmax(query . keys * scale + mask) . values, with a running maximum and total for each query, so that
// only one block of scores exists at a time. A row that is masked altogether gives zeros, as in torch. If
// anything else is not finite, that is noted.
//
// With many queries, a task is one head and up to WIDEST of them, which lie along the vector: the scores are
// [keys][queries], and the softmax never adds across lanes. With few, as in a step of generation, a task is
// all the queries that read the same keys, and the depth lies along the vector.
#include "attention.h"

#include "dots.h"

// Both are [depth][WIDEST], and the first is read at [i * row_step + k * step]. With `pairs`, they hold words
// of two bfloat16.
typedef struct {
  long depth;
  const float *a;
  long row_step, step;
  const float *b, *kept;
  bool pairs;
} Factors;

// to[i] = to[i] * kept + sum over k of a[i][k] * b[k]
INLINE void tile(int rows, int vectors, bool pairs, Factors of, float *to) {
  Vector sums[ROWS][VECTORS];
  UNROLLED(i, rows)
    UNROLLED(j, vectors) sums[i][j] = splat(0);
  _Pragma("GCC unroll 2") for (long k = 0; k < of.depth; k++, of.a += of.step, of.b += WIDEST) {
    UNROLLED(i, rows)
      UNROLLED(j, vectors) {
        const Vector b = load(of.b + j * LANES);
        sums[i][j] = pairs ? (Vector)add_pairs((Words)sums[i][j], repeated(of.a, i * of.row_step), (Words)b)
                           : add_product(sums[i][j], splat(of.a[i * of.row_step]), b);
      }
  }
  UNROLLED(i, rows)
    UNROLLED(j, vectors) {
      float *at = to + i * WIDEST + j * LANES;
      store(at, of.kept ? load(at) * load(of.kept + j * LANES) + sums[i][j] : sums[i][j]);
    }
}

INLINE void tiles(int vectors, bool pairs, long rows, Factors of, float *to) {
  for (long taken; rows; rows -= taken, of.a += taken * of.row_step, to += taken * WIDEST) {
    taken = rows >= ROWS && rows != 8 ? ROWS : rows >= 4 ? 4 : 1;
    if (taken == ROWS) tile(ROWS, vectors, pairs, of, to);
    if (taken == 4) tile(4, vectors, pairs, of, to);
    if (taken == 1) tile(1, vectors, pairs, of, to);
  }
}

static __attribute__((noinline)) void multiply(long vectors, long rows, const Factors *of, float *to) {
  UNROLLED(count, VECTORS) {
    if (vectors != count + 1) continue;
    BFLOAT16_DOT == 2 && of->pairs ? tiles(count + 1, true, rows, *of, to)
                                   : tiles(count + 1, false, rows, *of, to);
  }
}

// The rows in bfloat16, which holds them exactly, with their stride in words.
static Rows in_words(Rows from, long count, long depth, float *room) {
  if (from.format == BFLOAT16 && from.stride % 2 == 0) return (Rows){from.data, from.stride / 2, BFLOAT16};
  const long stride = round_up(depth, 2 * LANES);
  for (long i = 0; i < count; i++) {
    for (long d = 0; d < depth; d += LANES) {
      const Words bits = (Words)part_of(from, i, d, depth);
      *(Halves *)((uint16_t *)room + i * stride + d) = __builtin_convertvector(bits >> 16, Halves);
    }
  }
  return (Rows){room, stride / 2, BFLOAT16};
}

// Each word holds a number of one row and that of the next.
static Rows in_pairs_of_rows(Rows from, long count, long depth, float *room) {
  const long stride = round_up(depth, LANES);
  for (long i = 0; i < count; i += 2) {
    for (long d = 0; d < depth; d += LANES) {
      const Words next = i + 1 < count ? (Words)part_of(from, i + 1, d, depth) : (Words){0};
      store(room + i / 2 * stride + d, (Vector)((Words)part_of(from, i, d, depth) >> 16 | next));
    }
  }
  return (Rows){room, stride, BFLOAT16};
}

static bool is_hidden(const Attention *job, const Queries *queries, long key) {
  const float *row = rows_of(&job->mask, queries->batch, queries->head, key).data;
  if (!job->mask_varies) return *row == -INF;
  int seen = 0;
#pragma omp simd reduction(| : seen)
  for (long i = 0; i < queries->count; i++) seen |= row[queries->first + i] != -INF;
  return !seen;
}

// Without the keys at either end that the mask hides from all these queries. Those stay if not finite.
static Keys visible_part(const Attention *job, const Queries *queries, Keys block) {
  Vector doubt = {0};
  long start = 0, stop = block.count;
  while (start < stop && is_hidden(job, queries, block.first + start)) start++;
  while (start < stop && is_hidden(job, queries, block.first + stop - 1)) stop--;
  for (long key = start ? 0 : stop; key < block.count; key = key + 1 == start ? stop : key + 1) {
    Vector sum = {0};
    for (long d = 0; d < job->depth; d += LANES) sum += part_of(block.keys, key, d, job->depth);
    for (long d = 0; d < job->value_depth; d += LANES) sum += part_of(block.values, key, d, job->value_depth);
    doubt += sum * 0.f;
  }
  if (has_nan(doubt)) return block;
  return (Keys){block.first + start, stop - start, from_row(block.keys, start),
                from_row(block.values, start)};
}

// Scales and masks the scores of LANES queries from the jth on. Gives the highest of these and `best`.
INLINE Vector mask_scores(const Attention *job, const Queries *queries, const Keys *block, long j,
                          float *scores, Vector best, Vector *doubt) {
  const float *mask =
      job->mask.data ? rows_of(&job->mask, queries->batch, queries->head, block->first).data : 0;
  const long stride = job->mask.row, first = queries->first + j, left = queries->count - j;
  const bool is_causal = job->causal && first < block->first + block->count, varies = job->mask_varies;
  const float scale = job->scale;
  Vector lanes;
  Words odd = {0};
  UNROLLED(lane, LANES) lanes[lane] = lane;
  for (long key = 0, count = block->count; key < count; key++, scores += WIDEST) {
    Vector score = load(scores) * scale;
    odd |= (Words)(score - score);
    if (mask) score += varies ? load_part(mask + key * stride + first, left) : splat(mask[key * stride]);
    if (is_causal) score = pick(lanes < (float)(block->first + key - first), splat(-INF), score);
    store(scores, score);
    best = larger(score, best);
  }
  *doubt += (Vector)odd;
  return best;
}

// Turns scores into weights, in place, and gives their sum.
INLINE Vector weigh(const Keys *block, long j, bool pairs, float *scores, Vector best) {
  const Keys at = *block;
  Vector added = {0};
  for (long key = 0; key < at.count; key += 2) {
    Vector two[2];
    UNROLLED(n, 2) {
      // Another core may have written what the next two products read.
      __builtin_prefetch(element_of(at.values, key + n, j), 0, 2);
      __builtin_prefetch(element_of(at.keys, key + n + at.count, j), 0, 2);
      two[n] = key + n < at.count ? exp_of(load(scores + (key + n) * WIDEST) - best) : splat(0);
    }
    added += two[0] + two[1];
    if (pairs) {
      const Words word = ((Words)two[0] + 0x8000) >> 16 | (((Words)two[1] + 0x8000) & 0xffff0000);
      store(scores + key / 2 * WIDEST, (Vector)word);
    } else {
      UNROLLED(n, 2) store(scores + (key + n) * WIDEST, two[n]);
    }
  }
  return added;
}

static Vector attend_many(const Attention *job, const Queries *queries, float *scores, float *room) {
  const bool pairs = BFLOAT16_DOT == 2 && job->is_bfloat16 && job->depth % 2 == 0;
  const long vectors = ceil_div(queries->count, LANES), depth = job->depth >> pairs;
  float *transposed = scores + MOST_KEYS * WIDEST, *sums = transposed + job->depth * WIDEST;
  float *total = sums + job->value_depth * WIDEST, *top = total + WIDEST, kept[WIDEST] = {0};
  memset(transposed, 0, depth * WIDEST * sizeof(float));
  clear_sums(job->value_depth, WIDEST, sums);
  const Rows given = rows_of(&job->query, queries->batch, queries->head, queries->first);
  const Rows query = (pairs ? in_words : in_floats)(given, queries->count, job->depth, room);
  transpose(query.data, query.stride, queries->count, depth, transposed, WIDEST);

  Vector doubt = {0};
  long blocks = 0;
  for (Keys whole = {0}; next_keys(job, queries, INT64_MAX, &whole);) {
    const Keys block = job->mask.data ? visible_part(job, queries, whole) : whole;
    if (!block.count) continue;
    start_block(blocks++, job->value_depth, WIDEST, sums);
    const Rows keys = (pairs ? in_words : in_floats)(block.keys, block.count, job->depth, room);
    multiply(vectors, block.count, &(Factors){depth, keys.data, keys.stride, 1, transposed, 0, pairs},
             scores);
    for (long j = 0; j < queries->count; j += LANES) {
      const Vector best = mask_scores(job, queries, &block, j, scores + j, load(top + j), &doubt);
      store(kept + j, exp_of(load(top + j) - best));
      store(total + j, load(total + j) * load(kept + j) + weigh(&block, j, pairs, scores + j, best));
      store(top + j, best);
    }
    const Rows values =
        (pairs ? in_pairs_of_rows : in_floats)(block.values, block.count, job->value_depth, room);
    const Factors second = {
        (block.count + pairs) >> pairs, values.data, 1, values.stride, scores, kept, pairs};
    multiply(vectors, job->value_depth, &second, sums);
  }
  join_spans(blocks, job->value_depth, WIDEST, sums);

  for (long j = 0; j < queries->count; j += LANES) {
    const Vector factor = pick(load(total + j) == 0, splat(0), 1 / load(total + j));
    for (float *at = sums + j; at < total; at += WIDEST)
      store(at, load(at) * factor), doubt += load(at) * 0.f;
  }
  float *result = (float *)rows_of(&job->result, queries->batch, queries->head, queries->first).data;
  transpose(sums, WIDEST, job->value_depth, queries->count, result, job->result.row);
  return doubt;
}

void attention(Worker *worker, const Attention *job) {
  if (job->queries <= FEW_QUERIES) return attend_with_few(worker, job);
  const long blocks = ceil_div(job->queries, WIDEST);
  const long own = (MOST_KEYS + job->depth + 2 * (job->value_depth + 2)) * WIDEST;
  float *scores = scratch(worker, (own + room_for_rows(job)) * sizeof(float));
  for (long task; scores && next_task(worker, job->batches * job->heads * blocks, &task);) {
    const long first = task % blocks * WIDEST, count = least(WIDEST, job->queries - first);
    const Queries queries = {task / blocks / job->heads, task / blocks % job->heads, first, count};
    if (has_nan(attend_many(job, &queries, scores, scores + own))) note_non_finite(worker->frame);
  }
}
