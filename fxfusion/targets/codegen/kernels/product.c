// Convs and matrix products. A task is a block of rows (pixels) of one group, times a run of its panels.
#include "groups.h"
#include "panel.h"

#define CACHED_BYTES (192 << 10)   // weights of this size stay there altogether
#define BLOCK_BYTES (256 << 10)    // of input, which stays there while the panels pass
#define TASK_WORK (1 << 19)        // multiply-adds
#define UNCACHED_BYTES (64 << 20)  // no cache holds such a result until it is read

typedef struct {
  long rows, block, blocks;  // of one group
  long panels, run, runs;    // of one half, if the result has two
  bool streams;
} Plan;

static Plan plan_for(const Product *job, long threads) {
  const long words = job->depth * (is_in_groups(job->weights.format) ? GROUP / 4 : 1);  // of a tap's input
  const long depth = taps_of(job) * words, width = job->weights.width;
  Plan plan = {.rows = job->input.count * job->z.size * job->y.size * job->x.size};
  plan.panels = ceil_div(job->columns >> job->halves, width);
  plan.streams = depth * job->columns * 4 > CACHED_BYTES;
  // Where the weights are the larger part, each thread reads its own; otherwise each reads its own rows.
  const bool by_rows = plan.rows > job->columns * job->y.kernel || plan.panels * job->groups < 2 * threads;
  const long limit = plan.streams ? most(BLOCK_BYTES / 4 / words, 34 * ROWS) : 8 * ROWS;
  plan.blocks = ceil_div(plan.rows, limit);
  if (by_rows && job->groups < threads && depth * job->columns * plan.rows > TASK_WORK / 8) {
    plan.blocks = round_up(plan.blocks, threads);
  }
  plan.block = round_up(ceil_div(plan.rows, plan.blocks), plan.rows < 8 * ROWS * plan.blocks ? 1 : ROWS);
  plan.blocks = ceil_div(plan.rows, plan.block);
  const long for_balance = plan.panels * plan.blocks * job->groups / (4 * threads);
  plan.run = most(1, least(TASK_WORK / (most(plan.block, ROWS) * depth * width), for_balance));
  plan.runs = ceil_div(plan.panels, plan.run);
  plan.run = ceil_div(plan.panels, plan.runs);
  return plan;
}

static void apply_gate(const Product *job, long first, long rows, const float **inputs, void *room) {
  float *gated = room;
  for (long i = 0; i < rows; inputs[i++] = gated, gated += job->depth) {
    const float *gate = job->gate + (first + i) / (job->y.size * job->x.size) * job->depth,
                *input = inputs[i];
    EACH_LANE(k, job->depth) gated[k] = input[k] * gate[k];
  }
}

static void quantize_rows(const Product *job, SPARE long first, long rows, const float **inputs, void *room) {
  Group *groups = room;
  for (long i = 0; i < rows; inputs[i++] = (const float *)groups, groups += job->depth) {
    for (long k = 0; k < job->depth; k++)
      quantize_group(inputs[i] + k * GROUP, job->gate + k * GROUP, job->weights.format, groups + k);
  }
}

// A zero that the model's weights lack would turn an infinity into a NaN, and spread a NaN. So a sum that is
// NaN is taken again without those.
static void mend_nans(const Result *result, const Strip *strip, long r0, long origin) {
  for (long i = 0; i < strip->rows; i++) {
    for (long j = 0; j < strip->columns; j += LANES) {
      const long count = strip->columns - j;
      if (!has_nan(load_part(strip->outputs[i] + strip->output_offset + j, count))) continue;
      Vector sum = strip->bias ? load_part(strip->bias + j, count) : splat(0);
      const float *weights = (const float *)strip->weights + j;
      for (long tap = 0; tap < strip->taps; tap++) {
        const float *input = strip->inputs[i * strip->inputs_stride + tap];
        Vector part = {0};
        for (long k = 0; k < strip->depth; k++, weights += strip->width)
          part += pick((Integers)load(weights) == INT32_MIN, splat(0), input[k] * load(weights));
        sum += part;
      }
      finish(result, r0 + i, origin + strip->output_offset + j, sum, count);
    }
  }
}

static bool holds_nan(const Strip *strip) {
  int found = 0;
  for (long i = 0; i < strip->rows; i++) {
    const float *sums = strip->outputs[i] + strip->output_offset;
#pragma omp simd reduction(| : found)
    for (long j = 0; j < strip->columns; j++) found |= sums[j] != sums[j];
  }
  return found;
}

// Short sums wait for the memory of their result, half of which is the reading of what they overwrite.
static bool passes_cache(const Product *job, long rows) {
  const Result *result = &job->result;
  const long starts = result->stride | job->columns | job->group_columns | job->weights.width;
  return job->groups * rows * job->columns * 4 >= UNCACHED_BYTES && taps_of(job) * job->depth <= 128 &&
         !(result->epilogue || result->copy.data || job->doubts_nan) &&
         (starts * 4 | (uintptr_t)result->data) % LINE == 0;
}

void product(Worker *worker, const Product *job) {
  const Plan plan = plan_for(job, worker->count);
  const Result *result = &job->result;
  const long taps = taps_of(job), width = job->weights.width;
  const long pointers = round_up(plan.block * (taps + 1) * sizeof(void *), LINE);
  const bool in_groups = is_in_groups(job->weights.format);
  const long row_bytes = job->depth * (in_groups   ? sizeof(Group)
                                       : job->gate ? sizeof(float)
                                                   : 0);  // of a copy
  char *own = scratch(worker, CHUNK_BYTES + pointers + plan.block * row_bytes);
  if (!own) return;
  float **outputs = (float **)(own + CHUNK_BYTES);
  const float **inputs = (const float **)outputs + plan.block;
  const bool is_past_cache = passes_cache(job, plan.rows);

  for (long task, ready = -1; next_task(worker, job->groups * plan.blocks * plan.runs, &task);) {
    const long block = task / plan.runs, group = block / plan.blocks,
               first = block % plan.blocks * plan.block;
    const long rows = least(plan.block, plan.rows - first);
    const long r0 = group * job->group_rows + first, origin = group * job->group_columns;
    if (ready != block) {
      point_at_windows(job, job->input.data + group * job->group_input * sizeof(float), first, rows, inputs);
      if (job->gate)
        (in_groups ? quantize_rows : apply_gate)(job, first, rows, inputs, own + CHUNK_BYTES + pointers);
      for (long i = 0; i < rows; i++) outputs[i] = result->data + (r0 + i) * result->stride + origin;
      ready = block;
    }
    const long p0 = task % plan.runs * plan.run, p1 = least(plan.panels, p0 + plan.run);
    for (long half = 0; half <= job->halves; half++) {
      for (long panel = half * plan.panels + p0; panel < half * plan.panels + p1; panel++) {
        const long column = panel * width, place = (group * plan.panels << job->halves) + panel;
        Strip strip = panel_of(job, place, column);
        strip.rows = rows, strip.inputs = inputs, strip.outputs = outputs, strip.output_offset = column;
        strip.passes_cache = is_past_cache;
        if (strip.bias) strip.bias += group * job->group_bias;
        if (job->steps) strip.steps = job->steps + r0, strip.lows = job->lows + r0;
        if (result->residual)
          strip.residual = result->residual + r0 * result->residual_stride + origin + column;
        strip.residual_stride = result->residual_stride;
        multiply_panel(worker->frame, &strip, plan.streams, (float *)own);
        if (job->doubts_nan && holds_nan(&strip)) mend_nans(result, &strip, r0, origin);
      }
    }
    const long j0 = p0 * width, j1 = least(job->columns, p1 * width);
    run_epilogue(worker->frame, result, r0, r0 + rows, origin + j0, origin + j1);
  }
  if (is_past_cache) finish_past_cache();
}
