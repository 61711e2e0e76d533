// What a region asks of each kernel. Python fills these in. Numbers are float32 unless a Format says
// otherwise, images are channels-last unless a job says otherwise, and every stride counts elements.
#pragma once
#include "team.h"

// Python reads LANES and VECTORS, to pack the weights.
#if defined(__AVX512F__) || defined(AS_IF_AVX512)  // the second tests its geometry on any CPU
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
// A tile of ROWS x VECTORS sums, a row of weights and one input fill the 16 or 32 registers.
#define ROWS 6
#if LANES == 16 || defined(__aarch64__)
#define VECTORS 4
#else
#define VECTORS 2
#endif
#define PLANAR_WIDTH (2 * VECTORS)  // the most channels in a tile whose vectors hold pixels

// Python reads these too. In one lane, an instruction adds up so many products of narrow numbers.
#if defined(AS_IF_AVX512)
#define INT8_DOT 1
#elif defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && LANES == 8) || defined(__ARM_FEATURE_DOTPROD)
#define INT8_DOT 4
#elif defined(__AVX512BW__) || LANES == 8
#define INT8_DOT 2
#else
#define INT8_DOT 1
#endif
#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) || defined(AS_IF_AVX512)
#define BFLOAT16_DOT 2
#else
#define BFLOAT16_DOT 1
#endif

enum {
  PRODUCT,
  SLIDING,
  WINOGRAD,
  RECURRENCE,
  ATTENTION,
  DOTS,
  PLANAR,
  POOLING,
  TRANSPOSITION,
  GROUPS,
  BY_BFLOAT16,
  BY_FLOAT16,
  BY_FLOAT32
};  // places in Frame.kernels

// How weights are stored. With quads and pairs the input is narrow too, uint8 or bfloat16, and a depth counts
// words of 32 bits, of which it is a multiple of four. With the last two it counts groups: see groups.c.
typedef enum {
  FLOAT32,
  BFLOAT16,
  FLOAT16,
  INT8,
  INT8_QUADS,
  BFLOAT16_PAIRS,
  INT8_GROUPS,
  INT4_GROUPS
} Format;

#define GROUP 32  // weights that share a scale

// Matrices of [depth][columns], each cut into panels of [depth][width] and padded with zeros to whole panels.
typedef struct {
  const void *data;
  long width;
  Format format;
  const float *scales;    // of each column of int8 weights: what a step is worth
  const int32_t *totals;  // and their sum
  // For each word of a panel, whether its pairs can overflow 16 bits. Null if not even four words can.
  const uint8_t *overflows;
} Panels;

// A narrow copy of a result: bfloat16, or clamp(round(x * factor) + zero, low, high) in uint8.
typedef struct {
  void *data;
  Format format;
  float factor, zero, low, high;
  float clipping_cost;  // for note_clipping, of each squared step that is cut off; 0 if clipping is meant
} Narrowed;

// A generated loop. It changes rows [r0, r1) and columns [j0, j1) of a result, of which `block` is the
// corner.
typedef void Epilogue(Frame *frame, void *const *operands, long r0, long r1, float *block, long stride,
                      long j0, long j1);

// A result, with a row for each pixel: epilogue(clamp(sum + bias + residual, low, high)). Pointers may be
// null.
typedef struct {
  float *data;
  long stride;
  const float *bias, *residual;
  long residual_stride;
  float low, high;
  Epilogue *epilogue;
  void *const *operands;  // null if the epilogue reads nothing but the block, so that any run is a row to it
  Narrowed copy;
} Result;

typedef struct {
  const void *data;
  long count, height, width, image_stride, row_stride, pixel_stride;
  long planes, plane_stride;  // of a volume, which only a Product reads
} Images;

typedef struct {
  long size, kernel, stride, dilation, padding;  // the size is the result's, and the padding comes before
} Axis;

// A conv, of which a matrix product is the case of one tap on one row of pixels. Each group has a matrix of
// [taps * depth][columns], and its result starts some rows (in a batched product) or columns further on.
typedef struct {
  Images input;
  Axis z, y, x;
  long depth, columns;
  long groups, group_input, group_bias, group_rows, group_columns;
  Panels weights;
  // If not null, [images][depth] factors for the input of a conv with one tap. Weights in groups have them.
  const float *gate;
  bool halves;      // the epilogue joins each column of the first half with that of the second
  bool doubts_nan;  // the weights hold zeros that the model's do not, and only those are negative
  // A uint8 input q stands for q - zero, or else for q * steps[row] + lows[row].
  int zero;
  const float *steps, *lows;
  const void *padding;  // what a tap outside the image reads, if not zeros
  Result result;
} Product;

// A window that slides over each channel alone. Without weights it takes the maximum.
typedef struct {
  Images input;
  const Product *producer;  // if not null, it computes the input, which is then never stored
  Axis y, x;
  long channels;
  Panels weights;  // [taps][channels]
  Result result;
} Sliding;

// How far apart they lie. The pixels of a line are neighbours.
typedef struct {
  long image, channel, plane, line;
} Steps;

#define MAX_PLANAR_STRIDE 8

// A conv of planar images: see planar.c. Each group has a matrix of [taps * depth][columns].
typedef struct {
  const float *input;
  Steps source;
  long planes, part_stride;
  Axis z, y, x;  // only the planes are not padded
  bool transposed;
  long depth, columns, groups;
  Panels weights;
  const float *bias;
  float *result;
  Steps target;
} Planar;

#define POOLED_AXES 5
#define MAX_POOLED_REACH 1024  // of a window along one axis
#define MAX_POOLED_LINES 1024  // in a window

// The axes are in the order in which they lie in memory, and the last is dense. So is all of the result.
typedef struct {
  const float *input;
  long sizes[5], strides[5];
  Axis axes[5];
  bool takes_maximum;  // or else the sum
  float *result;
} Pooling;

#define SQUARE 128

// Of the last two axes, the first is dense in the input and the second in the result.
typedef struct {
  const float *input;
  long sizes[5], source[5], target[5];
  float *result;
} Transposition;

// A 3x3 conv with stride 1, in tiles of 2x2 or 4x4 pixels. The weights are (tile + 2)^2 matrices.
typedef struct {
  Product conv;
  long tile;
  float *shared;  // room for the transformed input and result; if null, each thread takes its own tiles
} Winograd;

// The steps of an LSTM, or of a GRU if there is no cell. Rows are counted through [steps][batch].
typedef struct {
  Product product;       // of the first hidden state, which is dense, with a group for each gate
  const float *gates;    // the product of the input
  float *cell, *result;  // the cell is changed in place
  long steps, stride;
  bool backwards;
} Recurrence;

typedef struct {
  void *data;
  long batch, head, row;  // strides
  Format format;          // of a query, keys or values, which may have 16 bits
} Heads;

// Keys and values come in two runs, such as a cache and what is new, of which the second may be empty.
typedef struct {
  long batches, heads, sharing, queries, lengths[2], depth,
      value_depth;  // `sharing` heads read the same keys
  Heads query, keys[2], values[2], result;
  Heads mask;        // added to the scores, with a row for each key; its data may be null
  bool mask_varies;  // a row holds a number for each query, and not one for all
  bool causal;
  bool is_bfloat16;  // which holds the query, the keys and the values exactly, whatever their format
  float scale;
} Attention;
