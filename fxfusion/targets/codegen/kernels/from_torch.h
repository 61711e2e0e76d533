// What Python calls in a region that is compiled for its own process. It runs on torch's OpenMP threads.
#pragma once
#include "steps.h"

// Until these are given, one thread does all the work.
typedef void Parallel(void (*function)(void *), void *argument, unsigned threads, unsigned flags);
static struct {
  Parallel *parallel;
  int (*thread_id)(void), (*thread_count)(void);
} openmp;

void use_openmp(Parallel *parallel, int (*thread_id)(void), int (*thread_count)(void)) {
  openmp.thread_id = thread_id, openmp.thread_count = thread_count, openmp.parallel = parallel;
}

typedef struct {
  Share *share;
  void *job;
} Section;

static void join(void *argument) {
  const Section *section = argument;
  section->share(section->job, openmp.thread_id(), openmp.thread_count());
}

static void launch_openmp(SPARE void *pool, long threads, Share *share, void *job) {
  openmp.parallel ? openmp.parallel(join, &(Section){share, job}, threads, 0) : share(job, 0, 1);
}

// One argument, since each costs Python as much as a small region's work.
typedef struct {
  const long *sizes;
  void *const *constants, *const *kernels;
  char *memory;  // each thread's scratch, and then the workspace
  long threads, scratch_bytes;
  double *seconds;
  void *tensors[];
} Call;

HIDDEN extern const Region REGION_NAME;

Fit plan(const long *given, long *numbers) { return make_plan(REGION_NAME.formulas, given, numbers); }

// Gives 0, or less if torch must compute the region, or the bytes of scratch with which to try again.
long run(const Call *call) {
  char *workspace = call->memory + call->threads * call->scratch_bytes;
  Frame frame = {call->sizes,  call->constants, call->tensors,       call->kernels,           workspace,
                 call->memory, call->threads,   call->scratch_bytes, .seconds = call->seconds};
  run_steps(&REGION_NAME, &frame, launch_openmp, 0);
  return frame.wanted_bytes ? frame.wanted_bytes
                            : -(frame.gave_up || frame.indexed_size || frame.met_non_finite);
}
