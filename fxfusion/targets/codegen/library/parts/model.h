// A model that fxfusion has compiled. Link with libmodel.so, and give model_open the path of weights.bin.
// Any number of threads may call these at once, also on one Model, except for model_close.
#pragma once
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define MODEL_MAX_RANK 8
#define MODEL_MAX_THREADS 256
#define MODEL_DYNAMIC (-1)

typedef enum {
  MODEL_OK,
  MODEL_BAD_ARGUMENT,  // such as a null pointer, too small a buffer, or a wrong shape or dtype
  MODEL_BAD_INDEX,     // out of range, such as a token beyond the vocabulary
  MODEL_BAD_WEIGHTS,   // the file is missing, damaged or another library's
  MODEL_BAD_CPU,       // it lacks instructions that the library was compiled for
  MODEL_NO_MEMORY
} ModelStatus;

typedef enum {
  MODEL_FLOAT32 = 1,
  MODEL_FLOAT64,
  MODEL_FLOAT16,
  MODEL_BFLOAT16,
  MODEL_INT64,
  MODEL_INT32,
  MODEL_INT8,
  MODEL_UINT8,
  MODEL_BOOL  // a byte that is 0 or 1
} ModelDtype;

// What the model takes or gives at one place.
typedef struct {
  const char *name;  // in UTF-8
  const char *type;  // to be read, such as "int64[batch, 128]"
  ModelDtype dtype;
  int rank;
  int64_t shape[MODEL_MAX_RANK];  // each a size, or MODEL_DYNAMIC
} ModelPort;

// Its elements lie in row-major order without gaps, in memory that the caller owns.
typedef struct {
  void *data;
  size_t bytes;
  ModelDtype dtype;
  int rank;
  int64_t shape[MODEL_MAX_RANK];
} ModelTensor;

typedef struct Model Model;

// Why this thread's last call with a status failed, or "" if it did not.
const char *model_message(void);

// Each call of model_run uses up to `threads` threads. With 0, that is OMP_NUM_THREADS, or else as many as
// the process has CPUs. After a failure, *model is null.
ModelStatus model_open(const char *weights_path, int threads, Model **model);

// No call on the model may be under way. Null is ignored.
ModelStatus model_close(Model *model);

// These need no open model.
ModelStatus model_inputs(const ModelPort **ports, int *count);
ModelStatus model_outputs(const ModelPort **ports, int *count);

// Sets the bytes, dtype, rank and shape of each output. Of the inputs it reads the dtype, rank and shape.
ModelStatus model_output_sizes(const Model *model, const ModelTensor *inputs, int input_count,
                               ModelTensor *outputs, int output_count);

// Each output needs data with enough bytes, which overlap no other tensor, and gets its dtype, rank and
// shape. The inputs are only read. After a failure, the data of the outputs may have changed.
ModelStatus model_run(Model *model, const ModelTensor *inputs, int input_count, ModelTensor *outputs,
                      int output_count);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
