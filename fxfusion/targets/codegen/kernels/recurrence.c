// One direction of one layer of an LSTM or a GRU. In each step in time, a task multiplies some rows of the
// hidden state by the same panel of each gate's weights, and so can finish those units at once.
#include "panel.h"

#define BLOCK (8 * ROWS)  // rows of the batch
#define MOST_GATES 4
#define GATE(n) (given[n * size + j] + own[n * WIDEST + j])

INLINE void lstm_cell(long count, long size, const float *given, const float *own, float *cell,
                      float *hidden) {
  EACH_LANE(j, count) {
    cell[j] = gated(hyperbolic_tangent(GATE(2)), GATE(0)) + gated(cell[j], GATE(1));
    hidden[j] = gated(hyperbolic_tangent(cell[j]), GATE(3));
  }
}

INLINE void gru_cell(long count, long size, const float *given, const float *own, const float *before,
                     float *hidden) {
  EACH_LANE(j, count) {
    const float new = hyperbolic_tangent(given[2 * size + j] + gated(own[2 * WIDEST + j], GATE(0)));
    hidden[j] = new + gated(before[j] - new, GATE(1));
  }
}

void recurrence(Worker *worker, const Recurrence *job) {
  const Product *own = &job->product;
  const long batch = own->x.size, size = own->depth, gates = own->groups, width = own->weights.width;
  const long panels = ceil_div(size, width), wanted = most(ceil_div(batch, BLOCK), worker->count / panels);
  const long block = ceil_div(batch, wanted), blocks = ceil_div(batch, block);
  float *sums = scratch(worker, BLOCK * MOST_GATES * WIDEST * sizeof(float)), *outputs[BLOCK];
  if (!sums) return;
  const float *inputs[BLOCK], *state = own->input.data;
  for (long i = 0; i < block; i++) outputs[i] = sums + i * MOST_GATES * WIDEST;
  for (long step = 0, stride = size; step < job->steps; step++) {
    const long first = (job->backwards ? job->steps - 1 - step : step) * batch;
    for (long task; next_task(worker, panels * blocks, &task);) {
      const long panel = task / blocks, column = panel * width, r0 = task % blocks * block;
      const long rows = least(block, batch - r0), count = least(width, size - column);
      const float *given = job->gates + (first + r0) * gates * size + column;
      for (long i = 0; i < rows; i++) inputs[i] = state + (r0 + i) * stride;
      for (long gate = 0; gate < gates; gate++) {
        for (long i = 0; i < rows; i++)
          for (long j = 0; j < count; j += LINE / 4)
            __builtin_prefetch(given + (i * gates + gate) * size + j);
        Strip strip = panel_of(own, gate * panels + panel, column);
        strip.rows = rows, strip.inputs = inputs, strip.outputs = outputs,
        strip.output_offset = gate * WIDEST;
        if (strip.bias) strip.bias += gate * size;
        multiply_panel(worker->frame, &strip, false, 0);
      }
      for (long i = 0; i < rows; i++, given += gates * size) {
        float *hidden = job->result + (first + r0 + i) * job->stride + column;
        job->cell ? lstm_cell(count, size, given, outputs[i], job->cell + (r0 + i) * size + column, hidden)
                  : gru_cell(count, size, given, outputs[i], inputs[i] + column, hidden);
      }
    }
    barrier(worker);
    state = job->result + first * job->stride, stride = job->stride;
  }
}
