// One direction of one layer of an LSTM or a GRU. At each step in time the threads share the product of the
// hidden state, and then the rows of the batch.
#include "vectors.h"

HIDDEN void run_product(Worker *worker, const Product *job);

INLINE void lstm_cell(long size, const float *given, const float *own, float *hidden, float *cell) {
  EACH_LANE(j, size) {
#define GATE(n) (given[n * size + j] + own[n * size + j])
    cell[j] = gated(hyperbolic_tangent(GATE(2)), GATE(0)) + gated(cell[j], GATE(1));
    hidden[j] = gated(hyperbolic_tangent(cell[j]), GATE(3));
  }
}

INLINE void gru_cell(long size, const float *given, const float *own, float *hidden) {
  EACH_LANE(j, size) {
    const float new = hyperbolic_tangent(given[2 * size + j] + gated(own[2 * size + j], GATE(0)));
    hidden[j] = new + gated(hidden[j] - new, GATE(1));
  }
}

void recurrence(Worker *worker, const Recurrence *job) {
  const Product *recurrent = &job->product;
  const long batch = recurrent->x.size, size = recurrent->depth, gates = recurrent->columns;
  for (long step = 0; step < job->steps && !worker->starved; step++) {
    const long first = (job->backwards ? job->steps - 1 - step : step) * batch;
    run_product(worker, recurrent);
    barrier(worker);
    for (long row; !worker->starved && next_task(worker, batch, &row);) {
      const float *given = job->gates + (first + row) * gates, *own = recurrent->result.data + row * gates;
      float *hidden = (float *)recurrent->input.data + row * size;
      job->cell ? lstm_cell(size, given, own, hidden, job->cell + row * size)
                : gru_cell(size, given, own, hidden);
      memcpy(job->result + (first + row) * job->stride, hidden, size * sizeof(float));
    }
    barrier(worker);
  }
}
