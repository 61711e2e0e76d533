// Checks the tensors of a call, and works out the sizes of its outputs.
#include <inttypes.h>
#include <stdio.h>

#include "library.h"

#define REFUSE(...) return fail(MODEL_BAD_ARGUMENT, __VA_ARGS__)

static const struct {
  const char *name;
  size_t bytes;
} DTYPES[] = {
    [MODEL_FLOAT32] = {"float32", 4},   [MODEL_FLOAT64] = {"float64", 8}, [MODEL_FLOAT16] = {"float16", 2},
    [MODEL_BFLOAT16] = {"bfloat16", 2}, [MODEL_INT64] = {"int64", 8},     [MODEL_INT32] = {"int32", 4},
    [MODEL_INT8] = {"int8", 1},         [MODEL_UINT8] = {"uint8", 1},     [MODEL_BOOL] = {"bool", 1}};

typedef struct {
  char text[512];
  size_t length;
} Text;

// What has no room is cut off.
#define APPEND(to, ...)                                                                          \
  ((to).length += snprintf((to).text + (to).length, sizeof(to).text - (to).length, __VA_ARGS__), \
   (to).length = least((to).length, sizeof(to).text - 1))

// Each input by its name and shape.
static Text spelled(const ModelTensor *inputs, int first, int last) {
  Text all = {0};
  for (int i = first; i < last; i++) {
    APPEND(all, "%s%.100s: [", i > first ? ", " : "", description.inputs[i].name);
    for (int axis = 0; axis < inputs[i].rank; axis++)
      APPEND(all, "%s%" PRId64, axis ? ", " : "", inputs[i].shape[axis]);
    APPEND(all, "]");
  }
  return all;
}

static ModelStatus check_type(const ModelTensor *inputs, int place) {
  const ModelPort *port = &description.inputs[place];
  const ModelTensor *x = &inputs[place];
  if (x->dtype != port->dtype) {
    const bool is_known = x->dtype >= MODEL_FLOAT32 && x->dtype <= MODEL_BOOL;
    REFUSE("%.100s is %s, but the model takes %.200s.", port->name,
           is_known ? DTYPES[x->dtype].name : "of an unknown dtype", port->type);
  }
  if (x->rank != port->rank)
    REFUSE("%.100s has the rank %d, but the model takes %.200s.", port->name, x->rank, port->type);
  for (int axis = 0; axis < x->rank; axis++) {
    const int64_t size = x->shape[axis];
    if (port->shape[axis] == MODEL_DYNAMIC ? size < 1 : size != port->shape[axis]) {
      REFUSE("The model takes %.200s%s, but got %s.", port->type, size < 1 ? " with sizes from 1 on" : "",
             spelled(inputs, place, place + 1).text);
    }
  }
  return MODEL_OK;
}

ModelStatus plan_call(const Region *region, const ModelTensor *inputs, long *plan) {
  const int count = description.input_count;
  long given[count * MODEL_MAX_RANK], *next = given;
  for (int i = 0; i < count; i++) {
    const ModelStatus status = check_type(inputs, i);
    if (status) return status;
    for (int axis = 0; axis < inputs[i].rank; axis++) *next++ = inputs[i].shape[axis];
  }
  const char *rule = description.broken_rule(given);
  if (rule)
    REFUSE("The model was built for sizes where %.300s, but got %s.", rule, spelled(inputs, 0, count).text);
  const Fit fit = make_plan(region->formulas, given, plan);
  if (fit == DOES_NOT_FIT) REFUSE("The compiled code does not take %s.", spelled(inputs, 0, count).text);
  if (fit == TOO_LARGE) REFUSE("These sizes are too large: %s.", spelled(inputs, 0, count).text);
  return MODEL_OK;
}

// False if it has more bytes than can be counted.
static bool count_bytes(const ModelTensor *x, size_t *bytes) {
  bool overflows = false;
  *bytes = DTYPES[x->dtype].bytes;
  for (int axis = 0; axis < x->rank; axis++)
    overflows |= __builtin_mul_overflow(*bytes, x->shape[axis], bytes);
  return !overflows;
}

ModelStatus describe_outputs(const long *plan, ModelTensor *outputs) {
  for (int i = 0; i < description.output_count; i++) {
    const ModelPort *port = &description.outputs[i];
    ModelTensor *y = &outputs[i];
    y->dtype = port->dtype, y->rank = port->rank;
    for (int axis = 0; axis < MODEL_MAX_RANK; axis++)
      y->shape[axis] = axis < y->rank ? plan[description.shape_places[i] + axis] : 0;
    if (!count_bytes(y, &y->bytes)) REFUSE("For these sizes, %.100s would be too large.", port->name);
  }
  return MODEL_OK;
}

static ModelStatus check_address(const ModelPort *port, const void *data) {
  const size_t unit = DTYPES[port->dtype].bytes;
  if (!data) REFUSE("The data of %.100s is null.", port->name);
  if ((uintptr_t)data % unit) REFUSE("The data of %.100s is not aligned to %zu bytes.", port->name, unit);
  return MODEL_OK;
}

static bool overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes) {
  return (uintptr_t)a - (uintptr_t)b < b_bytes || (uintptr_t)b - (uintptr_t)a < a_bytes;
}

// A step may write an output while later ones have yet to read an input.
static ModelStatus check_apart(const ModelTensor *inputs, const ModelTensor *outputs,
                               const ModelTensor *needed, int place) {
  const void *data = outputs[place].data;
  const char *other = NULL;
  for (int i = 0; i < description.input_count; i++)
    if (overlap(data, needed[place].bytes, inputs[i].data, inputs[i].bytes))
      other = description.inputs[i].name;
  for (int i = 0; i < place; i++)
    if (overlap(data, needed[place].bytes, outputs[i].data, needed[i].bytes))
      other = description.outputs[i].name;
  if (other) REFUSE("%.100s overlaps %.100s in memory.", description.outputs[place].name, other);
  return MODEL_OK;
}

ModelStatus check_buffers(const ModelTensor *inputs, const ModelTensor *outputs, const ModelTensor *needed) {
  ModelStatus status = MODEL_OK;
  for (int i = 0; i < description.input_count && !status; i++) {
    size_t bytes;
    if (!count_bytes(&inputs[i], &bytes) || bytes != inputs[i].bytes)
      REFUSE("%zu bytes are not the size of %s.", inputs[i].bytes, spelled(inputs, i, i + 1).text);
    status = check_address(&description.inputs[i], inputs[i].data);
  }
  for (int i = 0; i < description.output_count && !status; i++) {
    const ModelPort *port = &description.outputs[i];
    if (outputs[i].bytes < needed[i].bytes)
      REFUSE("%.100s needs %zu bytes, but has %zu.", port->name, needed[i].bytes, outputs[i].bytes);
    status = check_address(port, outputs[i].data) ?: check_apart(inputs, outputs, needed, i);
  }
  return status;
}
