// softmax(query . keys * scale + mask) . values, with a running maximum and total for each query, so that
// only one block of scores exists at a time. A row that is masked altogether gives zeros, as in torch. If
// anything else is not finite, that is noted.
//
// With many queries, a task is one head and some bundles of up to WIDEST of them, which lie along the vector:
// the scores are [keys][queries], and the softmax never adds across lanes. The bundles share the work of
// converting each block. With few, as in a step of generation, a task is
// all the queries that read the same keys, and the depth lies along the vector.
#include "attention.h"

#include "dots.h"

#define MOST_BUNDLES (128 / WIDEST)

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

INLINE Vector lane_numbers(void) {
  Vector lanes;
  UNROLLED(lane, LANES) lanes[lane] = lane;
  return lanes;
}

// True if the mask hides these keys from all the queries.
INLINE bool are_hidden(const Attention *job, const Queries *queries, long first, long count) {
  const float *row = rows_of(&job->mask, queries->batch, queries->head, first).data;
  const long stride = job->mask.row, width = job->mask_varies ? queries->count : 1;
  Words seen = {0};
  row += job->mask_varies * queries->first;
  for (long j = 0; j < width; j += LANES) {
    Words others = {0};
    for (long key = 0; key < count; key++)
      others |= (Words)load_part(row + key * stride + j, width - j) ^ (Words)splat(-INF);
    seen |= others & (Words)(lane_numbers() < (float)(width - j));
  }
  uint32_t any = 0;
  UNROLLED(lane, LANES) any |= seen[lane];
  return !any;
}

static bool are_finite(Rows rows, long count, long depth) {
  Vector doubt = {0};
  for (long key = 0; key < count; key++) {
    Vector sum = {0};
    for (long d = 0; d < depth; d += LANES) sum += part_of(rows, key, d, depth);
    doubt += sum * 0.f;
  }
  return !has_nan(doubt);
}

typedef struct {
  long start, stop;
} Part;

// Of a block, without the keys at either end that are hidden from all these queries. It starts at a pair.
static Part visible_part(const Attention *job, const Queries *queries, const Keys *block) {
  Part part = {0, block->count};
  if (job->causal) part.stop = most(0, least(part.stop, queries->first + queries->count - block->first));
  if (!job->mask.data) return part;
  for (long run = 16; run; run /= 4) {
    while (part.stop >= run && are_hidden(job, queries, block->first + part.stop - run, run))
      part.stop -= run;
  }
  for (long run = 32; run > 1; run /= 4) {
    while (part.stop - part.start > run && are_hidden(job, queries, block->first + part.start, run))
      part.start += run;
  }
  return part;
}

// Scales and masks the scores of LANES queries from the jth on. Gives the highest of these and `best`.
INLINE Vector mask_scores(const Attention *job, const Queries *queries, const Keys *block, long j,
                          float *scores, Vector best, Vector *doubt) {
  const float *mask =
      job->mask.data ? rows_of(&job->mask, queries->batch, queries->head, block->first).data : 0;
  const long stride = job->mask.row, first = queries->first + j, left = queries->count - j;
  const bool is_causal = job->causal && first < block->first + block->count, varies = job->mask_varies;
  const float scale = job->scale;
  const Vector lanes = lane_numbers();
  Words odd = {0};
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

typedef struct {
  Queries queries;
  float *transposed, *sums;
  long blocks;  // that it has added so far
} Bundle;

INLINE bool takes_pairs(const Attention *job) {
  return BFLOAT16_DOT == 2 && job->is_bfloat16 && job->depth % 2 == 0;
}

INLINE long bundle_floats(const Attention *job) { return (job->depth + 2 * (job->value_depth + 2)) * WIDEST; }

static Bundle new_bundle(const Attention *job, Queries queries, float *own, float *room) {
  const bool pairs = takes_pairs(job);
  const Bundle bundle = {queries, own, own + job->depth * WIDEST, 0};
  memset(own, 0, (job->depth >> pairs) * WIDEST * sizeof(float));
  clear_sums(job->value_depth, WIDEST, bundle.sums);
  const Rows given = rows_of(&job->query, queries.batch, queries.head, queries.first);
  const Rows query = (pairs ? in_words : in_floats)(given, queries.count, job->depth, room);
  transpose(query.data, query.stride, queries.count, job->depth >> pairs, own, WIDEST);
  return bundle;
}

// `keys` and `values` are those of the whole block, as the products read them.
static Vector add_part(const Attention *job, Bundle *bundle, const Keys *whole, Part part, Rows keys,
                       Rows values, float *scores) {
  const bool pairs = takes_pairs(job);
  const Keys block = {whole->first + part.start, part.stop - part.start, from_row(whole->keys, part.start),
                      from_row(whole->values, part.start)};
  const Queries *queries = &bundle->queries;
  const long vectors = ceil_div(queries->count, LANES);
  float *total = bundle->sums + job->value_depth * WIDEST, *top = total + WIDEST, kept[WIDEST] = {0};
  Vector doubt = {0};
  start_block(bundle->blocks++, job->value_depth, WIDEST, bundle->sums);
  const float *key = (const float *)keys.data + part.start * keys.stride;
  const Factors first = {job->depth >> pairs, key, keys.stride, 1, bundle->transposed, 0, pairs};
  multiply(vectors, block.count, &first, scores);
  for (long j = 0; j < queries->count; j += LANES) {
    const Vector best = mask_scores(job, queries, &block, j, scores + j, load(top + j), &doubt);
    store(kept + j, exp_of(load(top + j) - best));
    store(total + j, load(total + j) * load(kept + j) + weigh(&block, j, pairs, scores + j, best));
    store(top + j, best);
  }
  const float *value = (const float *)values.data + (part.start >> pairs) * values.stride;
  const Factors second = {(block.count + pairs) >> pairs, value, 1, values.stride, scores, kept, pairs};
  multiply(vectors, job->value_depth, &second, bundle->sums);
  return doubt;
}

static Vector write_bundle(const Attention *job, const Bundle *bundle) {
  const Queries *queries = &bundle->queries;
  float *sums = bundle->sums, *total = sums + job->value_depth * WIDEST;
  Vector doubt = {0};
  join_spans(bundle->blocks, job->value_depth, WIDEST, sums);
  for (long j = 0; j < queries->count; j += LANES) {
    const Vector factor = pick(load(total + j) == 0, splat(0), 1 / load(total + j));
    for (float *at = sums + j; at < total; at += WIDEST)
      store(at, load(at) * factor), doubt += load(at) * 0.f;
  }
  float *result = (float *)rows_of(&job->result, queries->batch, queries->head, queries->first).data;
  transpose(sums, WIDEST, job->value_depth, queries->count, result, job->result.row);
  return doubt;
}

static Vector attend_many(const Attention *job, Queries all, float *scores) {
  const bool pairs = takes_pairs(job);
  const long count = ceil_div(all.count, WIDEST);
  float *room = scores + MOST_KEYS * WIDEST, *other_room = room + room_for_rows(job);
  Bundle bundles[MOST_BUNDLES];
  for (long n = 0; n < count; n++) {
    const Queries own = {all.batch, all.head, all.first + n * WIDEST, least(WIDEST, all.count - n * WIDEST)};
    bundles[n] = new_bundle(job, own, other_room + room_for_rows(job) + n * bundle_floats(job), room);
  }
  Vector doubt = {0};
  for (Keys block = {0}; next_keys(job, &all, INT64_MAX, &block);) {
    Part parts[MOST_BUNDLES];
    long seen = 0;
    for (long n = 0; n < count; n++) {
      parts[n] = visible_part(job, &bundles[n].queries, &block);
      seen += parts[n].stop - parts[n].start;
    }
    // What a mask hides still reaches the result if it is not finite.
    const bool takes_all = job->mask.data && seen < count * block.count &&
                           !(are_finite(block.keys, block.count, job->depth) &&
                             are_finite(block.values, block.count, job->value_depth));
    if (!seen && !takes_all) continue;
    const Rows keys = (pairs ? in_words : in_floats)(block.keys, block.count, job->depth, room);
    const Rows values =
        (pairs ? in_pairs_of_rows : in_floats)(block.values, block.count, job->value_depth, other_room);
    for (long n = 0; n < count; n++) {
      const Part part = takes_all ? (Part){0, block.count} : parts[n];
      if (part.stop) doubt += add_part(job, bundles + n, &block, part, keys, values, scores);
    }
  }
  for (long n = 0; n < count; n++) doubt += write_bundle(job, bundles + n);
  return doubt;
}

void attention(Worker *worker, const Attention *job) {
  if (job->queries <= FEW_QUERIES) return attend_with_few(worker, job);
  const long heads = job->batches * job->heads, of_head = ceil_div(job->queries, WIDEST);
  const long bundles = most(1, least(least(MOST_BUNDLES, of_head), heads * of_head / (6 * worker->count)));
  const long tasks = ceil_div(of_head, bundles), size = ceil_div(of_head, tasks) * WIDEST;  // of a head
  const long own = MOST_KEYS * WIDEST + 2 * room_for_rows(job) + bundles * bundle_floats(job);
  float *scores = scratch(worker, own * sizeof(float));
  for (long task; scores && next_task(worker, heads * tasks, &task);) {
    const long head = task / tasks, first = task % tasks * size;
    const Queries all = {head / job->heads, head % job->heads, first, least(size, job->queries - first)};
    if (has_nan(attend_many(job, all, scores))) note_non_finite(worker->frame);
  }
}
