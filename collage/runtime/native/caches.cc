// Lets the timer push memory out of the caches.
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "context.h"

namespace collage {
namespace {

void flush(const char* line) {
#if defined(__x86_64__)
  static const bool overlapped = [] {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_CLFLUSHOPT);
  }();
  if (overlapped) {
    asm volatile("clflushopt %0" ::"m"(*line));
  } else {
    asm volatile("clflush %0" ::"m"(*line));
  }
#elif defined(__aarch64__)
  asm volatile("dc civac, %0" ::"r"(line) : "memory");
#endif
}

struct Spans {
  const int64_t* pairs;  // an address and a length each
  int64_t count;
  bool evict;

  static int touch(int piece, Team* team, void* closure) {
    const Spans& spans = *static_cast<Spans*>(closure);
    for (const int64_t* pair = spans.pairs; pair != spans.pairs + 2 * spans.count; pair += 2) {
      const char* data = reinterpret_cast<char*>(pair[0]);
      const int64_t lines = (pair[1] + kLine - 1) / kLine;
      for (int64_t at = lines * piece / team->size; at < lines * (piece + 1) / team->size; ++at) {
        if (spans.evict) {
          flush(data + at * kLine);
        } else {
          static_cast<void>(static_cast<const volatile char*>(data)[at * kLine]);
        }
      }
    }
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    return 0;
  }
};

}  // namespace
}  // namespace collage

// Drops spans of memory from every cache, or else reads them, to displace what was there. It leaves
// the context's threads awake and no others, as the kernel before would in a model.
extern "C" void collage_disturb(collage::Context* context, const int64_t* pairs, int64_t count, int evict) {
  using namespace collage;
  Caller caller(context->threads, context->openmp, false);
  await_other_pool(caller);
  Spans spans{pairs, count, evict != 0};
  caller.launch(Spans::touch, &spans);
  await_workers(caller);
}
