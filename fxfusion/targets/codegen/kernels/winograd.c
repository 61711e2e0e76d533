// 3x3 convs by Winograd's minimal filtering, F(2x2, 3x3) and F(4x4, 3x3). Each tile of the input becomes one
// row of (tile + 2)^2 planes of [tiles][depth]; each plane is multiplied by its own matrix; and the planes of
// [tiles][columns] become the tiles of the result.
//
// Each pixel of the result gets rounding errors from the whole tile, and not only from its own window. So a
// window of zeros is given its exact zero, and the kernel gives up if any other is far smaller than its
// tile, as beside a no-data value. It also does where a NaN or an infinity appears.
#include "panel.h"

// The points are 0, +-A, +-B and infinity, which lose fewer digits than 1 and 2. winograd.py has the same.
#define A 0.6875f
#define B 1.5f
#define OWN_BYTES (384 << 10)
#define CONTRAST 4096  // the most that a tile's sum of squares may be, as a multiple of a window's

typedef struct {
  long across, down, tiles;                 // in one image, and in all
  long depth, columns, input_plane, plane;  // strides of a row and of a plane
  float *inputs, *products;
  float **input_rows, **product_rows;  // of the first plane
  uint32_t *blanks;  // for each row, a bit for each pixel of the result whose window holds only zeros
} Planes;

INLINE void spread(int tile, Vector *d) {
  const Vector d0 = d[0], d1 = d[1], d2 = d[2], d3 = d[3];
  if (tile == 2) {
    d[0] = d2 - d0, d[1] = d2 + d1, d[2] = d2 - d1, d[3] = d3 - d1;
    return;
  }
  const Vector d4 = d[4], d5 = d[5];
  const Vector even_a = d4 - B * B * d2, odd_a = d3 - B * B * d1, even_b = d4 - A * A * d2,
               odd_b = d3 - A * A * d1;
  d[0] = A * A * B * B * d0 + (even_a - A * A * d2);
  d[1] = even_a + A * odd_a, d[2] = even_a - A * odd_a;
  d[3] = even_b + B * odd_b, d[4] = even_b - B * odd_b;
  d[5] = (d5 - A * A * d3) - B * B * odd_b;
}

INLINE void gather(int tile, Vector *m) {
  const Vector even_a = m[1] + m[2], odd_a = m[1] - m[2];
  if (tile == 2) {
    m[0] += even_a, m[1] = odd_a + m[3];
    return;
  }
  const Vector even_b = m[3] + m[4], odd_b = m[3] - m[4];
  m[0] += even_a + even_b;
  m[1] = A * odd_a + B * odd_b;
  m[2] = A * A * even_a + B * B * even_b;
  m[3] = A * A * A * odd_a + (B * B * B * odd_b + m[5]);
}

static uint32_t check_each_window(int tile, Frame *frame, const float **pixels, long depth, long height,
                                  long width) {
  const int side = tile + 2;
  double squares[36], whole = 0;
  for (int pixel = 0; pixel < side * side; pixel++) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (long c = 0; c < depth; c++) sum += (double)pixels[pixel][c] * pixels[pixel][c];
    whole += squares[pixel] = sum;
  }
  uint32_t blanks = 0;
  for (int i = 0; i < height; i++) {
    for (int j = 0; j < width; j++) {
      double window = 0;
      for (int tap = 0; tap < 9; tap++) window += squares[(i + tap / 3) * side + j + tap % 3];
      if (window == 0)
        blanks |= 1u << (i * tile + j);
      else if (!(whole <= CONTRAST * window))
        give_up(frame);
    }
  }
  return blanks;
}

INLINE float sum_of_squares(const float *pixel, long depth) {
  Vector sum = {0};
  for (long c = 0; c < depth; c += LANES)
    sum += load_part(pixel + c, depth - c) * load_part(pixel + c, depth - c);
  return across_lanes(sum);
}

// Gives the tile's blanks. Each window holds one of the four pixels in the middle, and most often those
// settle it.
INLINE uint32_t check_tile(int tile, Frame *frame, const Product *conv, const Planes *planes, long index,
                           const float **pixels, float whole) {
  const long height = least(tile, conv->y.size - index / planes->across % planes->down * tile);
  const long width = least(tile, conv->x.size - index % planes->across * tile);
  float smallest = INF;
  for (long i = least(height, 2); i <= most(least(height, 2), height - 1); i++) {
    for (long j = least(width, 2); j <= most(least(width, 2), width - 1); j++)
      smallest = at_most(smallest, sum_of_squares(pixels[i * (tile + 2) + j], conv->depth));
  }
  if (smallest > 1e-30f && whole < CONTRAST * smallest) return 0;
  return check_each_window(tile, frame, pixels, conv->depth, height, width);
}

INLINE void transform_input(int tile, Frame *frame, const Product *conv, const Planes *planes, long index,
                            long row) {
  const int side = tile + 2;
  const Product tiled = {.input = conv->input,
                         .z = conv->z,
                         .y = {planes->down, side, tile, 1, conv->y.padding},
                         .x = {planes->across, side, tile, 1, conv->x.padding}};
  const float *pixels[36];
  point_at_windows(&tiled, conv->input.data, index, 1, pixels);
  const long plane = planes->input_plane, depth = conv->depth;
  Vector whole = {0};
  for (long c = 0; c < depth; c += LANES) {
    float *to = planes->inputs + row * planes->depth + c;
    Vector d[36];
    for (int i = 0; i < side; i++) {
      UNROLLED(j, side) d[i * side + j] = load_part(pixels[i * side + j] + c, depth - c);
      Vector squares = d[i * side] * d[i * side];
      UNROLLED(j, side - 1) squares += d[i * side + j + 1] * d[i * side + j + 1];
      whole += squares;
      spread(tile, d + i * side);
    }
    for (int j = 0; j < side; j++) {
      Vector column[6];
      UNROLLED(i, side) column[i] = d[i * side + j];
      spread(tile, column);
      UNROLLED(i, side) store(to + (i * side + j) * plane, column[i]);
    }
  }
  planes->blanks[row] = check_tile(tile, frame, conv, planes, index, pixels, across_lanes(whole));
}

INLINE void transform_result(int tile, Frame *frame, const Product *conv, const Planes *planes, long index,
                             long row) {
  const int side = tile + 2;
  const long x = index % planes->across * tile, y = index / planes->across % planes->down * tile;
  const long size = conv->x.size,
             corner = (index / planes->across / planes->down * conv->y.size + y) * size + x;
  const long height = least(tile, conv->y.size - y), width = least(tile, size - x), plane = planes->plane;
  const Result result = conv->result;
  const uint32_t blanks = planes->blanks[row];
  Vector doubt = {0};
  for (long c = 0; c < conv->columns; c += LANES) {
    const long count = conv->columns - c;
    const float *from = planes->products + row * planes->columns + c;
    const Vector bias = result.bias ? load_part(result.bias + c, count) : splat(0);
    Vector m[24];
    for (int j = 0; j < side; j++) {
      Vector column[6];
      UNROLLED(i, side) column[i] = load(from + (i * side + j) * plane);
      gather(tile, column);
      UNROLLED(i, tile) m[i * side + j] = column[i];
    }
    for (int i = 0; i < height; i++) {
      Vector line[6];
      UNROLLED(j, side) line[j] = m[i * side + j];
      gather(tile, line);
      doubt += (tile == 2 ? line[0] + line[1] : (line[0] + line[1]) + (line[2] + line[3])) * 0.f;
      if (__builtin_expect(blanks, 0))
        UNROLLED(j, tile) line[j] = blanks >> (i * tile + j) & 1 ? splat(0) : line[j];
      UNROLLED(j, tile) {
        if (j < width) finish(&result, corner + i * size + j, c, line[j] + bias, count);
      }
    }
  }
  if (has_nan(doubt)) give_up(frame);
  for (long i = 0; i < height; i++) {
    run_epilogue(frame, &result, corner + i * size, corner + i * size + width, 0, conv->columns);
  }
}

static void spread_tile(Frame *frame, const Winograd *job, const Planes *planes, long index, long row) {
  job->tile == 2 ? transform_input(2, frame, &job->conv, planes, index, row)
                 : transform_input(4, frame, &job->conv, planes, index, row);
}

static void gather_tile(Frame *frame, const Winograd *job, const Planes *planes, long index, long row) {
  job->tile == 2 ? transform_result(2, frame, &job->conv, planes, index, row)
                 : transform_result(4, frame, &job->conv, planes, index, row);
}

// Panels are counted through all planes, as they lie in memory.
static void multiply(const Frame *frame, const Product *conv, const Planes *planes, long rows, long first,
                     long last) {
  const long width = conv->weights.width, panels = ceil_div(conv->columns, width);
  Multiply *const by_floats = multiplier(frame, FLOAT32);
  for (long place = first, plane = first / panels, panel = first % panels; place < last; place++) {
    const float *weights = (const float *)conv->weights.data + place * conv->depth * width;
    by_floats(&(Strip){rows, least(width, planes->columns - panel * width), 1, conv->depth,
                       (const float **)planes->input_rows, 1, plane * planes->input_plane, weights, width,
                       .outputs = planes->product_rows,
                       .output_offset = plane * planes->plane + panel * width, .low = -INF, .high = INF,
                       .ahead = (const char *)(weights + conv->depth * width)});
    if (++panel == panels) panel = 0, plane++;
  }
}

void winograd(Worker *worker, const Winograd *job) {
  const Product *conv = &job->conv;
  const long count = (job->tile + 2) * (job->tile + 2), panels = ceil_div(conv->columns, conv->weights.width);
  Planes planes = {.across = ceil_div(conv->x.size, job->tile), .down = ceil_div(conv->y.size, job->tile)};
  planes.tiles = conv->input.count * planes.down * planes.across;
  planes.depth = round_up(conv->depth, LANES), planes.columns = round_up(conv->columns, LANES);
  const long fitting = most(2, OWN_BYTES / 4 / count / (planes.depth + planes.columns) / ROWS) * ROWS;
  const long block = job->shared ? planes.tiles : least(fitting, ceil_div(planes.tiles, worker->count));
  // Planes that lay a power of two apart would all fall in one set of the cache.
  planes.input_plane = round_up(block * planes.depth, 32) + 16,
  planes.plane = round_up(block * planes.columns, 32) + 16;
  const long floats = job->shared ? 0 : count * (planes.input_plane + planes.plane) + round_up(block, 2);
  float *own = scratch(worker, floats * 4 + 2 * block * sizeof(void *));
  if (!own) return;
  planes.inputs = job->shared ? job->shared : own,
  planes.products = planes.inputs + count * planes.input_plane;
  planes.blanks = (uint32_t *)(planes.products + count * planes.plane);
  planes.input_rows = (float **)(own + floats), planes.product_rows = planes.input_rows + block;
  for (long i = 0; i < block; i++) {
    planes.input_rows[i] = planes.inputs + i * planes.depth;
    planes.product_rows[i] = planes.products + i * planes.columns;
  }

  long task;
  if (job->shared) {  // the weights are the larger part, so each thread reads its own
    while (next_task(worker, planes.tiles, &task)) spread_tile(worker->frame, job, &planes, task, task);
    barrier(worker);
    while (next_task(worker, count * panels, &task))
      multiply(worker->frame, conv, &planes, block, task, task + 1);
    barrier(worker);
    while (next_task(worker, planes.tiles, &task)) gather_tile(worker->frame, job, &planes, task, task);
    return;
  }
  const long blocks = round_up(ceil_div(planes.tiles, block), worker->count);
  while (next_task(worker, blocks, &task)) {
    const long first = planes.tiles * task / blocks, rows = planes.tiles * (task + 1) / blocks - first;
    for (long i = 0; i < rows; i++) spread_tile(worker->frame, job, &planes, first + i, i);
    if (rows) multiply(worker->frame, conv, &planes, rows, 0, count * panels);
    for (long i = 0; i < rows; i++) gather_tile(worker->frame, job, &planes, first + i, i);
  }
}
