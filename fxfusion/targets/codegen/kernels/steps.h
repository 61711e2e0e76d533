// Runs the steps of a region in one parallel section, on whichever threads its caller has.
#pragma once
#include <time.h>

#include "plan.h"
#include "team.h"

// Steps that differ only in some numbers share their function.
typedef struct {
  void (*function)(Worker *worker, Frame *frame, const long *s, const long *numbers);
  const long *numbers;
} Step;

typedef struct {
  Formulas *formulas;
  long size_count, plan_length;  // of Frame.sizes, and of all that the formulas write
  const Step *steps;             // the last has no function
} Region;

// Each of `count` threads calls this, with an id of its own.
typedef void Share(void *job, long id, long count);
// Has up to `threads` threads do their shares of a job, and waits for them.
typedef void Launch(void *pool, long threads, Share *share, void *job);

typedef struct {
  Worker first;
  const Step *steps;
} Team;

static inline double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static inline void work(void *job, long id, long count) {
  const Team *team = job;
  Worker worker = team->first;
  worker.id = id, worker.count = count;
  Frame *frame = worker.frame;
  // After a step that has done nothing, a later one might take what lies in its buffers for indices.
  for (long step = 0; team->steps[step].function && !worker.starved; step++) {
    const bool timed = frame->seconds && id == 0;
    const double started = timed ? now() : 0;
    team->steps[step].function(&worker, frame, frame->sizes, team->steps[step].numbers);
    barrier(&worker);
    if (timed) frame->seconds[step] += now() - started;
  }
}

// Afterwards the frame says whether scratch was lacking, and whether a step gave up.
static inline void run_steps(const Region *region, Frame *frame, Launch *launch, void *pool) {
  Counter arrived = {0}, taken[frame->threads][2];
  for (long id = 0; id < frame->threads; id++) taken[id][0].value = 0;
  Team team = {{frame, &arrived, taken, .last = -1}, region->steps};
  frame->threads == 1 ? work(&team, 0, 1) : launch(pool, frame->threads, work, &team);
}
