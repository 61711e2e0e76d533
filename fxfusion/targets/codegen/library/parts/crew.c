// A crew is what one call needs for itself: helper threads, their scratch, and a workspace. A model keeps its
// idle crews for later calls, so there are as many as there were calls at once. They are taken and given back
// without a lock, which a fork could leave locked.
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "library.h"

#define AWAKE_SECONDS 1e-3  // a helper looks out for the next call so long before it sleeps
#define FIRST_SCRATCH_BYTES (1 << 19)
#define PAGE 4096
#define HUGE_PAGE (2 << 20)

struct Crew {
  pid_t process;  // that has its helpers
  long helper_count, last_id;
  bool has_started;
  pthread_t helpers[MODEL_MAX_THREADS];
  pthread_mutex_t lock;
  pthread_cond_t wake;
  long round, finished;  // how many jobs there have been, and how many helpers are done with this one
  Share *share;          // null tells them to end
  void *job;
  char *memory;
  long bytes, scratch_bytes;
};

static void wait_for_round(Crew *crew, long round) {
  const double sleeps_at = now() + AWAKE_SECONDS;
  for (long turns = 0; turns % 64 || now() < sleeps_at; spin(&turns))
    if (__atomic_load_n(&crew->round, __ATOMIC_ACQUIRE) == round) return;
  pthread_mutex_lock(&crew->lock);
  while (crew->round != round) pthread_cond_wait(&crew->wake, &crew->lock);
  pthread_mutex_unlock(&crew->lock);
}

static void *help(void *argument) {
  Crew *crew = argument;
  const long id = __atomic_add_fetch(&crew->last_id, 1, __ATOMIC_RELAXED);
  for (long round = 1; wait_for_round(crew, round), crew->share; round++) {
    crew->share(crew->job, id, crew->helper_count + 1);
    __atomic_add_fetch(&crew->finished, 1, __ATOMIC_RELEASE);
  }
  return NULL;
}

// If the system grants fewer, those do the work. Signals are left to the program's own threads.
static void start_helpers(Crew *crew, long count) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  while (crew->helper_count < count && !pthread_create(&crew->helpers[crew->helper_count], NULL, help, crew))
    crew->helper_count++;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  crew->has_started = true;
}

static void start_round(Crew *crew, Share *share, void *job) {
  crew->share = share, crew->job = job, crew->finished = 0;
  pthread_mutex_lock(&crew->lock);
  __atomic_add_fetch(&crew->round, 1, __ATOMIC_RELEASE);
  pthread_mutex_unlock(&crew->lock);
  pthread_cond_broadcast(&crew->wake);
}

// `threads` is the same in every call.
static void launch(void *pool, long threads, Share *share, void *job) {
  Crew *crew = pool;
  if (!crew->has_started) start_helpers(crew, threads - 1);
  start_round(crew, share, job);
  share(job, 0, crew->helper_count + 1);
  for (long turns = 0; __atomic_load_n(&crew->finished, __ATOMIC_ACQUIRE) < crew->helper_count;) spin(&turns);
}

void end_crew(Crew *crew) {
  if (!crew) return;
  if (crew->process == getpid()) {
    start_round(crew, NULL, NULL);
    for (long i = 0; i < crew->helper_count; i++) pthread_join(crew->helpers[i], NULL);
  }
  free(crew->memory);
  free(crew);
}

Crew *take_crew(Crew **idle) {
  for (int i = 0; i < IDLE_CREWS; i++) {
    Crew *crew = __atomic_exchange_n(&idle[i], NULL, __ATOMIC_ACQUIRE);
    if (crew && crew->process == getpid()) return crew;
    end_crew(crew);  // a forked child has none of its parent's helpers
  }
  Crew *crew = malloc(sizeof *crew);
  if (crew) {
    *crew = (Crew){getpid(), .lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER,
                   .scratch_bytes = FIRST_SCRATCH_BYTES};
  }
  return crew;
}

void give_back_crew(Crew **idle, Crew *crew) {
  for (int i = 0; i < IDLE_CREWS; i++) {
    Crew *none = NULL;
    if (__atomic_compare_exchange_n(&idle[i], &none, crew, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) return;
  }
  end_crew(crew);
}

static bool reserve(Crew *crew, long bytes) {
  if (bytes <= crew->bytes) return true;
  free(crew->memory);
  const bool is_large = bytes >= 2 * HUGE_PAGE;
  void *memory;
  if (posix_memalign(&memory, is_large ? HUGE_PAGE : PAGE, bytes)) memory = NULL;
  if (memory && is_large) madvise(memory, bytes / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
  crew->memory = memory, crew->bytes = memory ? bytes : 0;
  return memory;
}

ModelStatus run_on_crew(Crew *crew, const Region *region, long workspace_bytes, Frame *frame) {
  for (const Frame fresh = *frame;; *frame = fresh) {
    const long scratch = frame->threads * crew->scratch_bytes;
    if (!reserve(crew, scratch + workspace_bytes)) {
      crew->scratch_bytes = FIRST_SCRATCH_BYTES;
      return fail(MODEL_NO_MEMORY, "There is no memory for a workspace of %ld bytes.",
                  scratch + workspace_bytes);
    }
    frame->scratch = crew->memory, frame->workspace = crew->memory + scratch;
    frame->scratch_bytes = crew->scratch_bytes;
    run_steps(region, frame, launch, crew);
    if (!frame->wanted_bytes) return MODEL_OK;
    crew->scratch_bytes = (frame->wanted_bytes / PAGE + 1) * PAGE;
  }
}
