// How the threads of one call share its work. Every thread runs every step of a region, takes tasks until
// none is left, and then waits for the others. A thread starts on its own run of tasks, so that it reads
// what it wrote in the step before, and then helps its neighbours, since cores are not equally fast.
#pragma once
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define SPARE __attribute__((unused))                 // only some loops or some CPUs read it
#define HIDDEN __attribute__((visibility("hidden")))  // no other library of the process can stand in for it
#define HELPED_NEIGHBOURS 3

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long most(long a, long b) { return a > b ? a : b; }
INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }
INLINE long floor_div(long a, long b) { return a / b - (a % b < 0); }

// One call of a region.
typedef struct {
  const long *sizes;  // the dynamic sizes, and then where each buffer starts in the workspace
  void *const *constants, *const *tensors, *const *kernels;
  char *workspace, *scratch;
  long threads, scratch_bytes;   // of each thread
  long wanted_bytes;             // set by a kernel that has too little scratch, and so has done nothing
  long gave_up;                  // set where a kernel cannot vouch for its result
  double *seconds;               // if not null, the time of each step is added here
  long clipped;                  // what int8 ranges have cut off so far: see note_clipping
  long bad_index, indexed_size;  // the first index that was out of range, if the size is not 0
  long met_non_finite;           // see note_non_finite
} Frame;

typedef struct {
  _Alignas(128) long value;
} Counter;

typedef struct {
  Frame *frame;
  Counter *arrived,
      (*taken)[2];  // each thread's tasks are counted in turns, so that the idle count can be reset
  long id, count, turn, helping, first, last;
  bool starved;  // a step has found too little scratch
} Worker;

typedef void Kernel(Worker *worker, const void *job);
// It computes some rows, as a generated loop does, and so can share a step with loops.
typedef void RowKernel(Frame *frame, const void *job, long r0, long r1);

INLINE void give_up(Frame *frame) { __atomic_store_n(&frame->gave_up, 1, __ATOMIC_RELAXED); }

// The result is what the formula gives for a NaN or an infinity, but torch's kernel has an answer of its own.
INLINE void note_non_finite(Frame *frame) { __atomic_store_n(&frame->met_non_finite, 1, __ATOMIC_RELAXED); }

// The thread's own memory, until its next barrier. Null if there is too little, for every thread alike.
static inline void *scratch(Worker *worker, long bytes) {
  Frame *frame = worker->frame;
  if (bytes <= frame->scratch_bytes) return frame->scratch + worker->id * frame->scratch_bytes;
  if (worker->id == 0) frame->wanted_bytes = bytes;
  worker->starved = true;
  return 0;
}

// Takes one of `total` tasks. Between two barriers, `total` must not change.
static inline bool next_task(Worker *worker, long total, long *task) {
  for (; worker->helping <= least(HELPED_NEIGHBOURS, worker->count - 1);
       worker->helping++, worker->last = -1) {
    long owner = worker->id + worker->helping;
    owner -= owner < worker->count ? 0 : worker->count;
    if (worker->last < 0) {
      worker->first = ceil_div(total * owner, worker->count);
      worker->last = ceil_div(total * (owner + 1), worker->count);
    }
    if (worker->helping && worker->last - worker->first < 2) continue;  // its owner is about to take it
    long *taken = &worker->taken[owner][worker->turn & 1].value;
    *task = worker->first + __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED);
    if (*task < worker->last) return true;
  }
  return false;
}

// One turn of a loop that waits for another thread.
INLINE void spin(long *turns) {
  if (++*turns > 2000) sched_yield();  // the missing thread may be waiting for this very core
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

static inline void barrier(Worker *worker) {
  worker->turn++;
  worker->helping = 0, worker->last = -1;
  __atomic_store_n(&worker->taken[worker->id][worker->turn & 1].value, 0, __ATOMIC_RELAXED);
  __atomic_fetch_add(&worker->arrived->value, 1, __ATOMIC_RELEASE);
  for (long turns = 0;
       __atomic_load_n(&worker->arrived->value, __ATOMIC_ACQUIRE) < worker->turn * worker->count;)
    spin(&turns);
}
