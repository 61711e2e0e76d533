// What the parts of a library share. They are compiled for any x86-64 CPU, and enter a region or a kernel
// only once check_cpu has passed. render/library.py writes the description.
#pragma once
#include "model.h"
#include "steps.h"

#define HEADER_BYTES 64  // of the weights file: see weights_file.py

// A bit that CPUID gives, and the registers that the system must save for it.
typedef struct {
  const char *name;
  unsigned leaf, subleaf, word, bit, state;
} InstructionSet;

// One way to compute the model.
typedef struct {
  const Region *region;  // null if there is none
  long constant_count;
  const long *offsets;  // of its constants in the weights file
} Way;

enum { FAST, CAREFUL, WAYS };  // the second is for calls on which the first gives up

typedef struct {
  int input_count, output_count;
  const ModelPort *inputs, *outputs;
  const char *(*broken_rule)(const long *given);  // null if the dynamic sizes are among those built for
  const long *shape_places;                       // of each output, in a plan of the fast way
  Way ways[WAYS];
  void *const *kernels;
  const InstructionSet *needed;  // the last has no name
  const char *header;
  long weights_bytes;
  uint64_t checksum;
} Description;

extern const Description description;

// Sets this thread's message, and gives the status back.
__attribute__((format(printf, 2, 3))) ModelStatus fail(ModelStatus status, const char *format, ...);

// cpu.c
ModelStatus check_cpu(void);
int default_threads(void);

// weights.c
ModelStatus map_weights(const char *path, char **start);

// tensors.c
ModelStatus plan_call(const Region *region, const ModelTensor *inputs, long *plan);
ModelStatus describe_outputs(const long *plan, ModelTensor *outputs);
ModelStatus check_buffers(const ModelTensor *inputs, const ModelTensor *outputs, const ModelTensor *needed);

// crew.c: the threads and the memory of one call at a time.
#define IDLE_CREWS 64
typedef struct Crew Crew;
Crew *take_crew(Crew **idle);  // null without memory
void give_back_crew(Crew **idle, Crew *crew);
void end_crew(Crew *crew);
ModelStatus run_on_crew(Crew *crew, const Region *region, long workspace_bytes, Frame *frame);
