// The threads that kernels run on, shared by every call in the process.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>

#include "division.h"

namespace collage {

struct Team {  // TVMParallelGroupEnv
  void* sync;
  int32_t size;
};
using Task = int (*)(int piece, Team* team, void* closure);

// OpenMP's entry points, given only to a program that calls a library which runs on it.
struct OpenMp {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread_number)();
  int (*most_threads)();
  void (*set_threads)(int);
  int (*is_dynamic)();
  void (*set_dynamic)(int);
  int (*in_parallel)();
};

class Locked {
 public:
  explicit Locked(pthread_mutex_t& mutex) : mutex_(mutex) { pthread_mutex_lock(&mutex_); }
  ~Locked() { pthread_mutex_unlock(&mutex_); }

 private:
  pthread_mutex_t& mutex_;
};

// While one lasts, its thread counts as using a core, and its kernels' loops get helpers.
class Caller {
 public:
  // One that `yields` gives up OpenMP threads when other processes are taking the cores.
  Caller(int threads, const OpenMp* openmp, bool yields);
  ~Caller();
  Caller(const Caller&) = delete;

  static Caller* current();
  // How many threads it may use now: all of its own, unless other calls need the cores.
  int share() const;
  // How many a loop would get. One inside another gets no helpers.
  int loop_threads() const { return in_loop_ ? 1 : share(); }
  int launch(Task task, void* closure, int64_t iterations = kUnknownIterations);

  const int threads;
  const OpenMp* const openmp;

 private:
  friend void restart_pool();
  Caller* const outer_;
  const bool yields_;
  struct Job* job_ = nullptr;
  bool in_loop_ = false;
};

int pool_cores();
// How this thread rounds, and whether it flushes denormals.
uint64_t float_mode();
int64_t nanoseconds();
// Waits until no thread of the pool that `caller` does not use is still spinning.
void await_other_pool(const Caller& caller);
// Waits, briefly, until the workers that `caller` has woken are running.
void await_workers(const Caller& caller);

}  // namespace collage

extern "C" {
// Gives the pool at least this many cores. In a forked child, the first call may also take some away.
void collage_start(int cores);
// A kernel says how many iterations its next parallel loop has, and may ask how many threads that gets.
void collage_announce(int64_t iterations);
int collage_threads();
// What a TVM kernel calls for a parallel loop, and for scratch memory.
int collage_launch(collage::Task task, void* closure, int);
void* collage_take_scratch(int, int, uint64_t bytes, int, int);
int collage_give_scratch(int, int, void* address);
}
