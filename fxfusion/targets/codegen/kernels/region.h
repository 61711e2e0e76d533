// What the generated source of a region starts with: the jobs that it can hand to kernels, and the functions
// that its loops call. A library that needs no torch gives each of its regions a REGION_NAME.
#pragma once
#include "elementary.h"
#include "jobs.h"
#include "steps.h"

#ifndef REGION_NAME
#define REGION_NAME region
#include "from_torch.h"
#endif

// A step only fills in a job, and optimising hundreds of them would take most of the time to compile.
#ifdef __clang__
#define STEP static __attribute__((optnone, noinline)) void
#else
#define STEP static __attribute__((optimize("O0"))) void
#endif
#ifdef IN_UNITS
#define LOOP HIDDEN __attribute__((noinline)) void
#else
#define LOOP static __attribute__((noinline)) void
#endif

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

static SPARE __attribute__((noinline, cold)) void note_bad_index(Frame *frame, int64_t index, long size) {
  long none = 0;
  if (__atomic_compare_exchange_n(&frame->indexed_size, &none, size, false, __ATOMIC_RELAXED,
                                  __ATOMIC_RELAXED))
    frame->bad_index = index;
}

// An index that is out of range reads element 0, and the call then ends in an error.
INLINE int64_t checked(Frame *frame, int64_t index, long size) {
  if (index >= 0 && index < size) return index;
  note_bad_index(frame, index, size);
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
  if (x - x != 0) note_non_finite(frame);
  return x;
}

#define REGION(formulas, size_count, plan_length, steps) \
  HIDDEN const Region REGION_NAME = {formulas, size_count, plan_length, steps};
