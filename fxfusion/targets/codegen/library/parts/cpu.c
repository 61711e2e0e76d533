// What this machine has: instructions, and CPUs to run on.
#define _GNU_SOURCE
#include <cpuid.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "library.h"

// The kinds of registers that the system saves when it switches threads.
static unsigned saved_state(void) {
  unsigned words[4], low = 0, high;
  __cpuid(1, words[0], words[1], words[2], words[3]);
  if (words[2] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

ModelStatus check_cpu(void) {
  const unsigned state = saved_state();
  char missing[768] = "";
  for (const InstructionSet *set = description.needed; set->name; set++) {
    unsigned words[4] = {0};
    __get_cpuid_count(set->leaf, set->subleaf, words, words + 1, words + 2, words + 3);
    if (words[set->word] >> set->bit & 1 && (state & set->state) == set->state) continue;
    const size_t length = strlen(missing);
    snprintf(missing + length, sizeof missing - length, "%s%s", length ? ", " : "", set->name);
  }
  if (!*missing) return MODEL_OK;
  return fail(MODEL_BAD_CPU,
              "This CPU lacks %s. Write the library again with a lower x86-64 level as its cpu.", missing);
}

// A container may see every CPU of its host, and have the time of only a few.
static long cpus_in_quota(void) {
  long quota = 0, period = 0;
  FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
  const bool is_limited = file && fscanf(file, "%ld %ld", &quota, &period) == 2 && period > 0;
  if (file) fclose(file);
  return is_limited ? quota / period : MODEL_MAX_THREADS;
}

int default_threads(void) {
  const char *asked = getenv("OMP_NUM_THREADS");
  long count = asked ? strtol(asked, NULL, 10) : 0;
  if (count < 1) {
    cpu_set_t allowed;
    count =
        sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
    count = least(count, cpus_in_quota());
  }
  return most(1, least(count, MODEL_MAX_THREADS));
}
