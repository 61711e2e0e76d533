// Checks the weights file, which weights_file.py describes, and maps it.
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "library.h"

#define BLOCK_BYTES (128 << 10)
#define REFUSE(format, ...) return fail(MODEL_BAD_WEIGHTS, "%.600s " format, path, ##__VA_ARGS__)

typedef struct {
  char magic[8];
  uint64_t version;
  char identity[48];
} Header;

static bool read_fully(int file, void *to, long bytes, long offset) {
  for (long done = 0, count; done < bytes; done += most(count, 0)) {
    count = pread(file, (char *)to + done, bytes - done, offset + done);
    if (count == 0) errno = EIO;
    if (count <= 0 && errno != EINTR) return false;
  }
  return true;
}

static ModelStatus check_header(const char *path, int file) {
  struct stat facts;
  Header found = {0}, own;
  memcpy(&own, description.header, HEADER_BYTES);
  if (fstat(file, &facts) || !S_ISREG(facts.st_mode)) REFUSE("is not a plain file.");
  const long bytes = facts.st_size;
  if (!read_fully(file, &found, least(bytes, HEADER_BYTES), 0)) REFUSE("cannot be read: %m.");
  if (memcmp(found.magic, own.magic, least(bytes, sizeof own.magic)))
    REFUSE("is not a weights file of fxfusion.");
  if (bytes >= HEADER_BYTES && found.version != own.version)
    REFUSE("has the format version %" PRIu64 ", but this library reads %" PRIu64 ".", found.version,
           own.version);
  if (bytes >= HEADER_BYTES && memcmp(found.identity, own.identity, sizeof own.identity))
    REFUSE("belongs to another library. Use the file that was written with this one.");
  if (bytes != description.weights_bytes) {
    REFUSE("is %s: it has %ld bytes, and should have %ld.",
           bytes < description.weights_bytes ? "truncated" : "too long", bytes, description.weights_bytes);
  }
  return MODEL_OK;
}

// It reads the file and not the mapping, so that rows of a table that no call needs never become resident.
static ModelStatus check_content(const char *path, int file, uint64_t *block) {
  uint64_t sum = 0, factor = 1;
  for (long at = HEADER_BYTES; at < description.weights_bytes; at += BLOCK_BYTES) {
    const long bytes = least(BLOCK_BYTES, description.weights_bytes - at);
    if (!read_fully(file, block, bytes, at)) REFUSE("cannot be read: %m.");
    for (long i = 0; i < bytes / 8; i++, factor += 2) sum += (block[i] ^ block[i] >> 32) * factor;
  }
  if (sum != description.checksum) REFUSE("is damaged: its checksum is wrong.");
  return MODEL_OK;
}

static ModelStatus map_file(const char *path, int file, char **start) {
  void *mapped = mmap(NULL, description.weights_bytes, PROT_READ, MAP_PRIVATE, file, 0);
  if (mapped == MAP_FAILED)
    return fail(errno == ENOMEM ? MODEL_NO_MEMORY : MODEL_BAD_WEIGHTS, "%.600s cannot be mapped: %m.", path);
  *start = mapped;
  return MODEL_OK;
}

ModelStatus map_weights(const char *path, char **start) {
  const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // a pipe would make it wait
  if (file < 0) REFUSE("cannot be opened: %m.");
  uint64_t *block = malloc(BLOCK_BYTES);
  ModelStatus status =
      block ? check_header(path, file) : fail(MODEL_NO_MEMORY, "There is no memory for the model.");
  status = status ?: check_content(path, file, block);
  status = status ?: map_file(path, file, start);
  free(block);
  close(file);
  return status;
}
