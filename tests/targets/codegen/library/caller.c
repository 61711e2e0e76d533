// A user of any library. Arguments: a task, the weights file, and the number of calls in inputs.bin.
// That holds the shape, the bytes and the data of each input. outputs.bin gets the shape and data of each
// output.
#undef NDEBUG
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define MOST 16  // calls, inputs or outputs
#define THREADS 8
#define COUNT(array) (sizeof(array) / sizeof *(array))

static Model *model;
static const ModelPort *input_ports, *output_ports;
static int call_count, input_count, output_count;
static ModelTensor inputs[MOST][MOST], answers[MOST][MOST];

static void check(ModelStatus status) {
  if (status) fprintf(stderr, "%s\n", model_message()), exit(1);
  assert(!*model_message());
}

static void release(ModelTensor *tensors, int count) {
  for (int i = 0; i < count; i++) free(tensors[i].data);
}

// Each buffer has just its bytes, so that AddressSanitizer sees a step beyond one.
static void run(const ModelTensor *given, ModelTensor *outputs) {
  check(model_output_sizes(model, given, input_count, outputs, output_count));
  for (int i = 0; i < output_count; i++) outputs[i].data = malloc(outputs[i].bytes);
  check(model_run(model, given, input_count, outputs, output_count));
}

static void answer_each_call(void) {
  FILE *from = fopen("inputs.bin", "rb"), *to = fopen("outputs.bin", "wb");
  for (int call = 0; call < call_count; call++) {
    for (int i = 0; i < input_count; i++) {
      ModelTensor *x = &inputs[call][i];
      x->dtype = input_ports[i].dtype, x->rank = input_ports[i].rank;
      assert(fread(x->shape, sizeof x->shape, 1, from) && fread(&x->bytes, 8, 1, from));
      assert(fread(x->data = malloc(x->bytes), x->bytes, 1, from));
    }
    run(inputs[call], answers[call]);
    for (ModelTensor *y = answers[call]; y < answers[call] + output_count; y++)
      assert(fwrite(y->shape, sizeof y->shape, 1, to) && fwrite(y->data, y->bytes, 1, to));
  }
  fclose(from), fclose(to);
}

static void *call_often(void *first) {
  for (long turn = (long)first; turn < (long)first + 25; turn++) {
    ModelTensor outputs[MOST];
    const int call = turn % call_count;
    assert(model_run(model, inputs[call], MOST + (long)first, outputs, output_count));
    assert(atoi(strrchr(model_message(), ' ')) == MOST + (long)first);  // a message is its own thread's
    run(inputs[call], outputs);
    for (int i = 0; i < output_count; i++)
      assert(!memcmp(outputs[i].data, answers[call][i].data, answers[call][i].bytes));
    release(outputs, output_count);
  }
  return first;
}

static void share_among_threads(void) {
  pthread_t threads[THREADS];
  for (long i = 0; i < THREADS; i++) assert(!pthread_create(&threads[i], NULL, call_often, (void *)i));
  for (long i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static int64_t any_size(void) {
  static const int64_t odd[] = {0,        -1,       1 << 20,   INT32_MAX, 1L << 32,
                                1L << 53, 1L << 62, INT64_MAX, INT64_MIN};
  return rand() % 3 ? 1 + rand() % 40 : odd[rand() % COUNT(odd)];
}

// A tensor that is small enough gets the memory that its new shape needs.
static void resize(ModelTensor *x, int axis, int64_t size) {
  if (axis >= x->rank) return;
  const double bytes = (double)x->bytes / x->shape[axis] * size;
  x->shape[axis] = size;
  if (bytes > 0 && bytes < 1 << 20) x->bytes = bytes;
}

// Changes a size in one input or in all, and now and then spoils something else.
static ModelStatus try_a_wrong_call(void) {
  ModelTensor given[MOST], outputs[MOST] = {0}, *x = &given[rand() % input_count];
  memcpy(given, inputs[rand() % call_count], sizeof given);
  const int axis = rand() % 4, everywhere = rand() % 2, fault = rand() % 24;
  const int64_t size = any_size();
  for (ModelTensor *each = given; each < given + input_count; each++) {
    if (each == x || (everywhere && input_ports[each - given].shape[axis] == MODEL_DYNAMIC))
      resize(each, axis, size);
    if (each == x && fault == 0) x->bytes--;
    each->data = memset(malloc(each->bytes), rand() % 8 ? 0 : rand(), each->bytes);
  }
  if (fault == 1) x->rank = (int)any_size();
  if (fault == 2) x->dtype = (ModelDtype)any_size();
  ModelStatus status = model_output_sizes(model, given, input_count, outputs, output_count);
  ModelTensor *y = &outputs[rand() % output_count];
  for (ModelTensor *each = outputs; each < outputs + output_count; each++) {
    if (status || each->bytes > 1 << 24 || (each == y && fault == 3)) each->bytes = each->bytes / 2 % 1000;
    each->data = malloc(each->bytes);
  }
  void *const own_x = x->data, *const own_y = y->data;
  if (fault == 4) x->data = NULL;
  if (fault == 5) y->data = NULL;
  if (fault == 6) y->data = x->data;
  status = model_run(fault == 7 ? NULL : model, fault == 8 ? NULL : given, input_count - (fault == 9),
                     fault == 10 ? NULL : outputs, output_count + (fault == 11));
  assert(!status == !*model_message());
  assert(status || fault == 1 || fault == 2 || fault > 11);  // those two may have drawn what is right
  x->data = own_x, y->data = own_y;
  release(given, input_count), release(outputs, output_count);
  return status;
}

static void try_wrong_calls(void) {
  int counts[MODEL_NO_MEMORY + 1] = {0};
  for (int turn = 0; turn < 3000; turn++) counts[try_a_wrong_call()]++;
  printf("%d %d %d\n", counts[MODEL_OK], counts[MODEL_BAD_ARGUMENT], counts[MODEL_BAD_INDEX]);
}

static void try_damaged_weights(const char *path) {
  FILE *file = fopen(path, "rb");
  fseek(file, 0, SEEK_END);
  const long bytes = ftell(file);
  unsigned char *content = calloc(2, bytes);
  for (int turn = 0; turn < 300; turn++) {
    rewind(file);
    assert(fread(content, bytes, 1, file));
    const long at = rand() % (rand() % 3 ? bytes : 64), kind = turn % 4;
    if (kind >= 2) content[at] ^= 1 << rand() % 8;
    for (long i = at + 1; kind == 3 && i < at + 500; i++) content[i] = rand();
    FILE *damaged = fopen("damaged.bin", "wb");
    fwrite(content, kind == 0 ? at : kind == 1 ? bytes + 1 + at : bytes, 1, damaged);
    fclose(damaged);
    Model *other = model;
    assert(model_open("damaged.bin", 1, &other) == MODEL_BAD_WEIGHTS && !other);
    puts(model_message());
  }
  free(content), fclose(file);
}

int main(int count, char **words) {
  assert(count == 4);
  call_count = atoi(words[3]);
  check(model_inputs(&input_ports, &input_count));
  check(model_outputs(&output_ports, &output_count));
  check(model_open(words[2], 2, &model));
  answer_each_call();
  srand(1);
  if (!strcmp(words[1], "threads")) share_among_threads();
  if (!strcmp(words[1], "wrong calls")) try_wrong_calls();
  if (!strcmp(words[1], "damaged weights")) try_damaged_weights(words[2]);
  for (int call = 0; call < call_count; call++)
    release(inputs[call], input_count), release(answers[call], output_count);
  check(model_close(model));
}
