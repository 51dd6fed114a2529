// The native module over a module's tables and its file of weights.
#pragma once

#include <sys/auxv.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <algorithm>
#include <memory>

#include "machine.h"
#include "module.h"
#include "weights.h"

namespace collage {

inline bool has(const Feature& feature) {
#if defined(__x86_64__)
  unsigned words[4], saved = 0, high;
  if (feature.saved && __get_cpuid(1, words, words + 1, words + 2, words + 3) && words[2] & bit_OSXSAVE) {
    asm volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  }
  return (saved & feature.saved) == feature.saved &&
         __get_cpuid_count(feature.leaf, feature.subleaf, words, words + 1, words + 2, words + 3) &&
         words[feature.word] >> feature.bit & 1;
#else
  return getauxval(AT_HWCAP) >> feature.bit & 1;
#endif
}

// The best that this CPU can run, or else null and a message.
inline const Level* best_level(const Tables& tables) {
  for (const Level& level : tables.levels) {
    const Feature* lacking = std::find_if_not(level.needs.begin(), level.needs.end(), has);
    if (lacking == level.needs.end()) return &level;
    fail(kFailed, "The kernels need %s, which this CPU lacks. Optimize with a lower --cpu.", lacking->name);
  }
  return nullptr;
}

// Set where a call fails to read weights, since a kernel's failure has the same status.
inline thread_local bool weights_failed;

class Loaded final : public Module {
 public:
  // With 0 `asked` threads, the module's own number. Several can share `weights`.
  Loaded(const Tables& tables, const Level& level, Weights& weights, int asked)
      : Module(level.table), tables_(tables), level_(level), weights_(weights) {
    const Limits most = limits();
    threads = asked ? std::min<int64_t>(asked, most.threads) : tables.threads ? std::min<int64_t>(tables.threads, most.cores) : most.cores;
  }

  // Before any is made, since a module's seats go by the cores.
  static void start_pool(const Tables& tables) {
    collage_start(limits().cores);
    tables.connect({collage_launch, collage_announce, collage_threads, collage_take_scratch, collage_give_scratch, message, kMessageBytes});
  }

  // Reads all the weights but those of the reserves.
  Status start() {
    Status status = kOk;
    for (const Default& usual : tables_.defaults) {
      if ((status = weights_.load(usual.weight))) return status;
      defaults[usual.input] = {weights_.address(usual.weight), usual.shape.first, usual.shape.size, tables_.inputs[usual.input].type};
    }
    for (const Code& code : level_.programs) {
      for (int number : code.weights) status = status || code.is_reserve ? status : weights_.load(number);
    }
    return status ? status : weights_.check_the_rest();
  }

  int threads;

 private:
  Status make_seat(int64_t program, Seat* seat) override {
    const Code& code = level_.programs[program];
    std::vector<void*> addresses;
    for (int number : code.weights) {
      if (Status status = weights_.load(number)) return weights_failed = true, status;
      addresses.push_back(weights_.address(number));
    }
    Locked locked(lock_);
    Context& context = *contexts_.emplace_back(std::make_unique<Context>(code.table, addresses.data(), nullptr));
    context.threads = threads;
    for (int at = 0; at < code.kernels.size; ++at) context.instructions[at].function = {code.kernels[at], nullptr};
    return *seat = {&context, nullptr}, kOk;
  }

  const Tables& tables_;
  const Level& level_;
  Weights& weights_;
  std::vector<std::unique_ptr<Context>> contexts_;
  pthread_mutex_t lock_ = PTHREAD_MUTEX_INITIALIZER;
};

}  // namespace collage
