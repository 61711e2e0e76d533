// The inner part of every conv and matrix product: some rows times one panel of weights.
#pragma once
#include "vectors.h"

#define MAX_PADDED_DEPTH 65536  // a tap that falls in the padding reads this many zeros

// Rows are given by pointers, so that a conv needs no copy of its windows.
typedef struct {
  long rows, columns, taps, depth;
  const float *const *inputs;  // [rows][inputs_stride], of which `taps` are read, each from input_offset on
  long inputs_stride, input_offset;
  const void *weights;  // [taps * depth][width]
  long width;
  Format format;          // other than FLOAT32 for one row only
  float *const *outputs;  // [rows], each written from output_offset on
  long output_offset;
  bool resumes;  // the outputs hold the sum so far
  const float *bias, *residual;
  long residual_stride;
  float low, high;
  const char *ahead;  // if not null, as many bytes as the weights have are prefetched from here
} Strip;

void multiply_strip(const Strip *strip);

// Fills `inputs` with the taps of some pixels of a conv's result, which are counted through all images.
void point_at_windows(const Product *conv, const float *data, long first, long count, const float **inputs);
