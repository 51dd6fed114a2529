// Running one kernel on the host, as unkindly as a card may.
//
// Each warp runs to its barrier before the next starts, and the order turns round from block to
// block and from launch to launch. Shared memory starts as NaN. The compiler's sanitizers call in
// here for each access, and a bad one takes the device down.
#undef _FORTIFY_SOURCE  // which takes a jump to another stack for a fault
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "stream.h"

struct Index {
  unsigned x, y, z;
  size_t Size() const { return size_t(x) * y * z; }
  Index At(size_t n) const { return {unsigned(n % x), unsigned(n / x % y), unsigned(n / x / y)}; }
};
// The stored modules of tests/released have kernels that use this, these three, and standin_pause.
struct Entry { void (*run)(void**); const char* kinds; bool synchronizes; };
Index threadIdx, blockIdx, blockDim;

struct Kernel {
  const Entry* entry;
  std::string name;
  size_t most_threads = 1024, most_shared = 48 << 10, launches = 0;
};

namespace {
constexpr size_t kWarp = 32, kStaticShared = 48 << 10, kGap = 4096;
enum State { kNew, kReady, kInWarp, kAtBarrier, kDone };
struct Thread { jmp_buf start, paused; State state; long accesses; std::vector<char> stack; };
struct Span {
  char* start;
  size_t size;
  bool Holds(const char* at, size_t bytes) const { return at >= start && at + bytes <= start + size; }
};

std::vector<Thread> threads(1024);
jmp_buf scheduler, abandon;
unsigned current;
const Kernel* running;
void** arguments;
const char* stack_top;
std::vector<Span> global, shared;  // shared[0] is the launch's own, and the others are declared
alignas(kGap) char arena[4 << 20];

[[noreturn]] void Fault(const char* kind) {
  fprintf(stderr, "stand-in GPU: %s in %s, block %u, thread %u\n", kind, running->name.c_str(), blockIdx.x, current);
  standin_add(kind, 1), standin_fault();
  _longjmp(abandon, 1);
}

inline void Access(const char* at, size_t size) {
  if (at > __builtin_frame_address(0) && at < stack_top) return;
  for (const Span& span : global) if (span.Holds(at, size)) return void(threads[current].accesses++);
  for (const Span& span : shared) if (span.Holds(at, size)) return;
  Fault(Span{arena, sizeof arena}.Holds(at, 0) ? "access outside shared memory" : "access outside an allocation");
}

void Enter(unsigned thread, const char* top) { current = thread, threadIdx = blockDim.At(thread), stack_top = top; }

// Threads are coroutines. Jumps switch between them, since swapcontext makes a system call.
void RunThread() {
  if (_setjmp(threads[current].start)) running->entry->run(arguments), threads[current].state = kDone;
  _longjmp(scheduler, 1);
}

__attribute__((noinline)) void Resume(Thread& thread) {
  if (!_setjmp(scheduler)) _longjmp(thread.state == kNew ? thread.start : thread.paused, 1);
}

__attribute__((noinline)) void Create(unsigned number) {
  ucontext_t context;
  threads[current = number].stack.resize(1 << 16), getcontext(&context);
  context.uc_stack = {threads[number].stack.data(), 0, threads[number].stack.size()};
  makecontext(&context, RunThread, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

void RunWarp(unsigned first, unsigned size, bool backwards) {
  for (bool again = true; again;) {
    again = false;
    for (unsigned i = 0; i < size; i++) {
      unsigned number = first + (backwards ? size - 1 - i : i);
      Thread& thread = threads[number];
      if (thread.state > kInWarp) continue;
      Enter(number, &thread.stack.back()), Resume(thread);
      again |= thread.state == kInWarp;
    }
  }
}

void RunBlock(unsigned size, bool backwards) {
  for (const Span& span : shared) memset(span.start, 0xFF, span.size);
  for (unsigned i = 0; i < size; i++) {
    unsigned number = backwards ? size - 1 - i : i;
    Thread& thread = threads[number];
    thread.accesses = 0;
    if (!running->entry->synchronizes) {
      Enter(number, static_cast<char*>(__builtin_frame_address(0))), running->entry->run(arguments);
      continue;
    }
    if (thread.stack.empty()) Create(number);
    thread.state = kNew;
  }
  for (bool alive = running->entry->synchronizes; alive;) {
    for (unsigned warps = (size + kWarp - 1) / kWarp, i = 0; i < warps; i++) {
      unsigned first = kWarp * (backwards ? warps - 1 - i : i);
      RunWarp(first, std::min<unsigned>(kWarp, size - first), backwards);
    }
    alive = false;
    for (unsigned i = 0; i < size; i++) {
      if (threads[i].state == kAtBarrier) threads[i].state = kReady, alive = true;
    }
  }
}

void Run(Kernel& kernel, Index grid, Index block, size_t shared_bytes, std::vector<void*>& values) {
  running = &kernel, arguments = values.data(), blockDim = block;
  global.clear(), shared = {{arena + kGap, shared_bytes}};
  standin_add("kernels", 1);
  if (_setjmp(abandon)) return;
  for (size_t i = 0; i < values.size(); i++) {
    if (kernel.entry->kinds[i] != '*') continue;
    Span& span = global.emplace_back();
    if (!standin_allocation(values[i], &span.start, &span.size)) Fault("access outside an allocation");
  }
  bool backwards = kernel.launches++ & 1;
  long busiest = 0, all = 0;
  for (size_t i = 0; i < grid.Size(); i++) {
    size_t number = backwards ? grid.Size() - 1 - i : i;
    blockIdx = grid.At(number), RunBlock(block.Size(), backwards ^ number & 1);
    for (size_t t = 0; t < block.Size(); t++) busiest = std::max(busiest, threads[t].accesses), all += threads[t].accesses;
  }
  // A walk is the accesses of a thread that does a large share of all its launch's work.
  if (busiest * 16 > all) standin_add("longest walk", std::max(busiest - standin_count("longest walk"), 0L));
}
}  // namespace

extern "C" {
// Until the whole block has come to a barrier, or else the warp has come to a pause.
unsigned standin_pause(bool barrier) {
  threads[current].state = barrier ? kAtBarrier : kInWarp;
  if (!_setjmp(threads[current].paused)) _longjmp(scheduler, 1);
  return current;
}

// A kernel's arrays are numbered from 1, as it declares them. Each is no more aligned than it says.
void* standin_shared(size_t number, size_t size, size_t alignment) {
  if (number == shared.size()) {
    size_t end = shared.back().start + shared.back().size - arena, declared = size;
    shared.push_back({arena + (end / kGap + 2) * kGap + alignment, size});
    memset(shared.back().start, 0xFF, size);
    for (size_t i = 1; i < number; i++) declared += shared[i].size;
    if (declared > kStaticShared) Fault("too much shared memory");
  }
  return shared.at(number).start;
}

void standin_misaligned() { Fault("misaligned address"); }
void __ubsan_handle_type_mismatch_v1(void*, void*) { standin_misaligned(); }
void __ubsan_handle_out_of_bounds(void*, void*) { Fault("index outside an array"); }
#define ACCESS(n)                                                 \
  void __asan_load##n##_noabort(const char* at) { Access(at, n); } \
  void __asan_store##n##_noabort(const char* at) { Access(at, n); }
ACCESS(1) ACCESS(2) ACCESS(4) ACCESS(8) ACCESS(16)
void __asan_loadN_noabort(const char* at, size_t size) { Access(at, size); }
void __asan_storeN_noabort(const char* at, size_t size) { Access(at, size); }
void __asan_handle_no_return() {}
}
