// What a call needs for inputs of given shapes. A region's generated formulas check the shapes, and write
// these numbers in turn:
//   Frame.sizes: the dynamic sizes, and where each slot starts in the workspace
//   the bytes of the workspace, and whether the work is worth sharing among threads
//   the shapes of the outputs, the strides that the inputs must have, and the operations of each step
// They are computed in doubles, which are exact for any size that memory can hold and cannot wrap around.
#pragma once
#include "team.h"

#define MIN_SHARED_WORK (1 << 16)  // with fewer operations, waking another thread takes longer than the work

typedef enum { FITS, DOES_NOT_FIT, TOO_LARGE } Fit;

typedef struct {
  long *next;
  double workspace_bytes;
  Fit fit;
} Plan;

// `given` holds the shapes of all inputs, one after another.
typedef void Formulas(const long *given, Plan *plan);

static inline double floor_of_quotient(double a, double b) { return __builtin_floor(a / b); }
static inline double smaller_size(double a, double b) { return a < b ? a : b; }
static inline double larger_size(double a, double b) { return a > b ? a : b; }

// The text of a size then means in doubles what it means in longs elsewhere.
typedef double OfTwoSizes(double, double);
#define IN_DOUBLES SPARE OfTwoSizes *const floor_div = floor_of_quotient, *const least = smaller_size

static inline void require(Plan *plan, bool holds) {
  if (!holds) plan->fit = DOES_NOT_FIT;
}

static inline void put(Plan *plan, double number) {
  const bool is_exact = __builtin_fabs(number) < 0x1p53;
  if (!is_exact && plan->fit == FITS) plan->fit = TOO_LARGE;
  *plan->next++ = is_exact ? (long)number : 0;
}

// An odd number of cache lines keeps buffers of one size out of each other's cache sets.
static inline void put_slot(Plan *plan, double bytes) {
  put(plan, plan->workspace_bytes);
  plan->workspace_bytes += (2 * floor_of_quotient(bytes + 64, 128) + 1) * 64;
}

static inline void put_needs(Plan *plan, double work) {
  put(plan, plan->workspace_bytes);
  put(plan, work >= MIN_SHARED_WORK);
}

static inline Fit make_plan(Formulas *formulas, const long *given, long *numbers) {
  Plan plan = {numbers, 0, FITS};
  formulas(given, &plan);
  return plan.fit;
}
