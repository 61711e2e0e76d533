// Calls one region on the buffers in a file, and leaves the results there. The file starts with a Header.
// Arguments: the file, the region's library, and each kernel's library and name.
#include <dlfcn.h>
#include <fcntl.h>
#include <omp.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
  long threads, scratch_bytes, constants, buffers;
  long offsets[];  // of the sizes, the memory, the constants, and the inputs and outputs
} Header;

typedef long Run(void **call);

void GOMP_parallel(void (*function)(void *), void *argument, unsigned threads, unsigned flags);

int main(int count, char **words) {
  const int file = open(words[1], O_RDWR);
  const Header *header = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  void *region = dlopen(words[2], RTLD_NOW);
  if (!region) return fputs(dlerror(), stderr), 1;
  void *buffers[header->buffers], *kernels[count];
  for (long i = 0; i < header->buffers; i++) buffers[i] = (char *)header + header->offsets[i];
  // A library that no region needs is not built, and its kernel is null.
  for (int i = 3; i < count; i += 2) kernels[i / 2 - 1] = dlsym(dlopen(words[i], RTLD_NOW), words[i + 1]);
  void (*use_openmp)(void *, void *, void *) = dlsym(region, "use_openmp");
  use_openmp(GOMP_parallel, omp_get_thread_num, omp_get_num_threads);
  Run *run = dlsym(region, "run");
  void *call[7 + header->buffers], **next = call;
  *next++ = buffers[0], *next++ = buffers + 2, *next++ = kernels, *next++ = buffers[1];
  *next++ = (void *)header->threads, *next++ = (void *)header->scratch_bytes, *next++ = 0;
  for (long i = 2 + header->constants; i < header->buffers; i++) *next++ = buffers[i];
  const long status = run(call);
  return fprintf(stderr, "status %ld\n", status), status != 0;
}
