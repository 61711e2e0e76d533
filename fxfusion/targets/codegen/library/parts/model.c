// The functions of model.h.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "library.h"

struct Model {
  char *weights;
  int threads;
  void **constants[WAYS];
  Crew *idle[IDLE_CREWS];
};

static _Thread_local char message[1024];

const char *model_message(void) { return message; }

ModelStatus fail(ModelStatus status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return status;
}

static ModelStatus succeed(void) {
  message[0] = 0;
  return MODEL_OK;
}

static ModelStatus find_constants(Model *model) {
  for (int i = 0; i < WAYS; i++) {
    const Way *way = &description.ways[i];
    if (!(model->constants[i] = calloc(way->constant_count + 1, sizeof(void *))))
      return fail(MODEL_NO_MEMORY, "There is no memory for the model.");
    for (long n = 0; n < way->constant_count; n++) model->constants[i][n] = model->weights + way->offsets[n];
  }
  return MODEL_OK;
}

static void release(Model *model) {
  for (int i = 0; i < IDLE_CREWS; i++) end_crew(model->idle[i]);
  for (int i = 0; i < WAYS; i++) free(model->constants[i]);
  if (model->weights) munmap(model->weights, description.weights_bytes);
  free(model);
}

ModelStatus model_open(const char *weights_path, int threads, Model **opened) {
  if (opened) *opened = NULL;
  if (!opened || !weights_path) return fail(MODEL_BAD_ARGUMENT, "model_open was given a null pointer.");
  if (threads < 0 || threads > MODEL_MAX_THREADS)
    return fail(MODEL_BAD_ARGUMENT, "threads must be from 0 to %d.", MODEL_MAX_THREADS);
  Model *model = calloc(1, sizeof *model);
  if (!model) return fail(MODEL_NO_MEMORY, "There is no memory for the model.");
  ModelStatus status = check_cpu();
  status = status ?: map_weights(weights_path, &model->weights);
  status = status ?: find_constants(model);
  if (status) return release(model), status;
  model->threads = threads ?: default_threads();
  *opened = model;
  return succeed();
}

ModelStatus model_close(Model *model) {
  if (model) release(model);
  return succeed();
}

static ModelStatus give_ports(const ModelPort *own, int own_count, const ModelPort **ports, int *count) {
  if (!ports || !count)
    return fail(MODEL_BAD_ARGUMENT, "The place for the ports or for their count is null.");
  *ports = own, *count = own_count;
  return succeed();
}

ModelStatus model_inputs(const ModelPort **ports, int *count) {
  return give_ports(description.inputs, description.input_count, ports, count);
}

ModelStatus model_outputs(const ModelPort **ports, int *count) {
  return give_ports(description.outputs, description.output_count, ports, count);
}

static ModelStatus check_counts(const Model *model, const void *inputs, int input_count, const void *outputs,
                                int output_count) {
  if (!model) return fail(MODEL_BAD_ARGUMENT, "The model is null. Open it first.");
  if (input_count != description.input_count)
    return fail(MODEL_BAD_ARGUMENT, "The model takes %d inputs, not %d.", description.input_count,
                input_count);
  if (output_count != description.output_count)
    return fail(MODEL_BAD_ARGUMENT, "The model gives %d outputs, not %d.", description.output_count,
                output_count);
  return inputs && outputs ? MODEL_OK : fail(MODEL_BAD_ARGUMENT, "The inputs or the outputs are null.");
}

ModelStatus model_output_sizes(const Model *model, const ModelTensor *inputs, int input_count,
                               ModelTensor *outputs, int output_count) {
  const Region *region = description.ways[FAST].region;
  long plan[region->plan_length];
  ModelStatus status = check_counts(model, inputs, input_count, outputs, output_count);
  status = status ?: plan_call(region, inputs, plan);
  status = status ?: describe_outputs(plan, outputs);
  return status ?: succeed();
}

static ModelStatus compute(Model *model, int way, const ModelTensor *inputs, void *const *tensors) {
  const Region *region = description.ways[way].region;
  long plan[region->plan_length];
  ModelStatus status = plan_call(region, inputs, plan);
  if (status) return status;
  const long workspace_bytes = plan[region->size_count], is_shared = plan[region->size_count + 1];
  Frame frame = {plan, model->constants[way], tensors, description.kernels,
                 .threads = is_shared ? model->threads : 1};
  Crew *crew = take_crew(model->idle);
  if (!crew) return fail(MODEL_NO_MEMORY, "There is no memory for another call.");
  status = run_on_crew(crew, region, workspace_bytes, &frame);
  give_back_crew(model->idle, crew);
  if (status) return status;
  if (frame.gave_up && way == FAST && description.ways[CAREFUL].region)
    return compute(model, CAREFUL, inputs, tensors);
  if (frame.indexed_size) {
    return fail(MODEL_BAD_INDEX, "The index %ld is out of range for a size of %ld.", frame.bad_index,
                frame.indexed_size);
  }
  return frame.gave_up ? fail(MODEL_BAD_ARGUMENT, "A kernel has no answer for these values.") : MODEL_OK;
}

ModelStatus model_run(Model *model, const ModelTensor *inputs, int input_count, ModelTensor *outputs,
                      int output_count) {
  ModelTensor needed[description.output_count];
  ModelStatus status = check_counts(model, inputs, input_count, outputs, output_count);
  status = status ?: model_output_sizes(model, inputs, input_count, needed, output_count);
  status = status ?: check_buffers(inputs, outputs, needed);
  if (status) return status;
  void *tensors[input_count + output_count];
  for (int i = 0; i < input_count; i++) tensors[i] = inputs[i].data;
  for (int i = 0; i < output_count; i++) {
    tensors[input_count + i] = needed[i].data = outputs[i].data;
    needed[i].bytes = outputs[i].bytes;
    outputs[i] = needed[i];
  }
  return compute(model, FAST, inputs, tensors);
}
