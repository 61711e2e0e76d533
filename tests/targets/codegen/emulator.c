// Calls one region on the buffers in a file, and leaves the results there. The file starts with a Header.
// Arguments: the file, the region's library, the two libraries of kernels, and the name of each kernel.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
  long threads, scratch_bytes, constants, buffers;
  long offsets[];  // of the sizes, the memory, the constants, and the inputs and outputs
} Header;

typedef long Run(void *sizes, void **constants, void **tensors, void **kernels, void *memory, long threads,
                 long scratch_bytes, double *seconds);

int main(int count, char **words) {
  const int file = open(words[1], O_RDWR);
  const Header *header = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  void *region = dlopen(words[2], RTLD_NOW), *library = dlopen(words[3], RTLD_NOW);
  if (!region || !library) return fputs(dlerror(), stderr), 1;
  void *buffers[header->buffers], *kernels[count];
  for (long i = 0; i < header->buffers; i++) buffers[i] = (char *)header + header->offsets[i];
  void *dots = dlopen(words[4], RTLD_NOW);  // it is built only if a region needs it
  for (int i = 5; i < count; i++) kernels[i - 5] = dlsym(library, words[i]) ?: dlsym(dots, words[i]);
  Run *run = dlsym(region, "run");
  const long status = run(buffers[0], buffers + 2, buffers + 2 + header->constants, kernels, buffers[1],
                          header->threads, header->scratch_bytes, 0);
  return fprintf(stderr, "status %ld\n", status), status != 0;
}
