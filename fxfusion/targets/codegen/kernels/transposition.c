// Copies a tensor whose dense axis is not that of the copy, a square at a time.
#include "vectors.h"

// The rows are the squares.
void transposition(SPARE Frame *frame, const Transposition *job, long r0, long r1) {
  const long down = job->sizes[3], across = job->sizes[4];
  const long tall = ceil_div(down, SQUARE), wide = ceil_div(across, SQUARE);
  for (long r = r0; r < r1; r++) {
    const long square = r % (tall * wide);  // those along the shorter side come first
    const long i = (tall < wide ? square % tall : square / wide) * SQUARE;
    const long j = (tall < wide ? square / tall : square % wide) * SQUARE;
    long source = i + j * job->source[4], target = i * job->target[3] + j;
    for (long axis = 2, rest = r / (tall * wide); axis >= 0; rest /= job->sizes[axis--]) {
      source += rest % job->sizes[axis] * job->source[axis];
      target += rest % job->sizes[axis] * job->target[axis];
    }
    transpose(job->input + source, job->source[4], least(SQUARE, across - j), least(SQUARE, down - i),
              job->result + target, job->target[3]);
  }
}
