// What the generated source of a region starts with: the jobs that it can hand to kernels, the functions
// that its loops call, and the one parallel section that runs its steps.
#pragma once
#include <time.h>

#include "elementary.h"
#include "jobs.h"

// A step only fills in a job, and optimising hundreds of them would take most of the time to compile.
#ifdef __clang__
#define STEP static __attribute__((optnone, noinline)) void
#else
#define STEP static __attribute__((optimize("O0"))) void
#endif
#define LOOP static __attribute__((noinline)) void

typedef void Step(Worker *worker, Frame *frame, const long *s);

static inline bool next_rows(Worker *worker, long rows, long block, long *first, long *last) {
  long task;
  if (!next_task(worker, ceil_div(rows, block), &task)) return false;
  *first = task * block, *last = least(rows, *first + block);
  return true;
}

// Where row 0 would be, for a buffer of which a thread holds only the rows from `first` on.
static inline void *from_row(char *held, long first, long row_bytes) {
  return (void *)((uintptr_t)held - (uintptr_t)(first * row_bytes));
}

// An index that is out of range reads element 0, and torch then raises its own error.
INLINE int64_t checked(Frame *frame, int64_t index, long size) {
  if (index >= 0 && index < size) return index;
  give_up(frame);
  return 0;
}

// C leaves undefined what does not fit in so many bits. torch then gives what the CPU does, and so does this.
INLINE int64_t truncated(float x, int bits) {
  const int64_t highest = INT64_MAX >> (64 - bits);
  if (__builtin_fabsf(x) < (float)highest) return (int64_t)x;
#ifdef __aarch64__
  if (!(x < 0)) return x > 0 ? highest : 0;
#endif
  return -highest - 1;
}

INLINE float finite_only(Frame *frame, float x) {
  if (x - x != 0) give_up(frame);
  return x;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void work(Worker worker, Step *const *steps, long count) {
  Frame *frame = worker.frame;
  // After a step that has done nothing, a later one might take what lies in its buffers for indices.
  for (long step = 0; step < count && !worker.starved; step++) {
    const bool timed = frame->seconds && worker.id == 0;
    const double started = timed ? now() : 0;
    steps[step](&worker, frame, frame->sizes);
    barrier(&worker);
    if (timed) frame->seconds[step] += now() - started;
  }
}

// The functions of torch's own OpenMP runtime. Until they are given, one thread does all the work.
typedef void Parallel(void (*function)(void *), void *argument, unsigned threads, unsigned flags);
static struct {
  Parallel *parallel;
  int (*thread_id)(void), (*thread_count)(void);
} openmp;

void use_openmp(Parallel *parallel, int (*thread_id)(void), int (*thread_count)(void)) {
  openmp.thread_id = thread_id, openmp.thread_count = thread_count, openmp.parallel = parallel;
}

typedef struct {
  Worker first;
  Step *const *steps;
  long count;
} Team;

static void join(void *argument) {
  const Team *team = argument;
  Worker worker = team->first;
  worker.id = openmp.thread_id(), worker.count = openmp.thread_count();
  work(worker, team->steps, team->count);
}

// Gives 0, or -1 if torch must compute the region, or the bytes of scratch with which to try again.
static long run_steps(Frame *frame, Step *const *steps, long count) {
  Counter arrived = {0}, taken[frame->threads][2];
  for (long id = 0; id < frame->threads; id++) taken[id][0].value = 0;
  const Worker first = {frame, &arrived, taken, .count = 1, .last = -1};
  if (frame->threads == 1 || !openmp.parallel) {
    work(first, steps, count);
  } else {
    openmp.parallel(join, &(Team){first, steps, count}, frame->threads, 0);
  }
  return frame->wanted_bytes ? frame->wanted_bytes : -frame->gave_up;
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

static long run_call(const Call *call, Step *const *steps, long count) {
  char *workspace = call->memory + call->threads * call->scratch_bytes;
  Frame frame = {call->sizes,  call->constants, call->tensors,       call->kernels,           workspace,
                 call->memory, call->threads,   call->scratch_bytes, .seconds = call->seconds};
  return run_steps(&frame, steps, count);
}

#define REGION(...)                                                     \
  long run(const Call *call) {                                          \
    static Step *const steps[] = {0, __VA_ARGS__};                      \
    return run_call(call, steps + 1, sizeof steps / sizeof *steps - 1); \
  }
