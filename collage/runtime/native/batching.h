// Decides which of a module's calls run together, and when.
#pragma once

#include "stack.h"

namespace collage {

// Whether stacks beat calls that run side by side. That depends on the model, the calls and the
// cores, so now and then, while callers overlap, the other way is timed for a short while.
class Payoff {
 public:
  bool stacks() const { return stacks_ != trying_; }
  void arrive(int64_t now, int64_t usual_gap);
  void leave(int64_t now, int64_t calls, int64_t rows);
  void disturb() { spell_.disturbed = true; }

 private:
  struct Spell {
    int64_t calls, rows, overlaps, peak, nanoseconds;
    bool disturbed;
  };

  void judge();

  Spell spell_{}, before_{};
  bool stacks_ = true, trying_ = false;
  int64_t present_ = 0, since_ = 0, rest_ = 8, wins_ = 0;
};

// Calls of few rows wait here while the cores are in use, and then run as one `Stack`.
class Batcher {
 public:
  static constexpr int kFewRows = 32, kMostRows = 256, kMostCalls = 32;

  // `side_by_side` is how many calls may run at once where stacks do not pay.
  Batcher(pthread_mutex_t& lock, const int64_t& side_by_side) : lock_(lock), side_by_side_(side_by_side) {}

  // These run a context that is ready, with no other lock held.
  Status run_short(Context& context, int64_t program, int64_t rows);
  // A stream's step of many rows. It stops between instructions, so that short ones have half the time.
  Status run_long(Context& context);
  // In a forked child, where nobody is running or waiting.
  void restart();

  std::atomic<int64_t> stacked_calls{0};

 private:
  struct Waiter;

  int64_t lanes(const Context& context) const;
  int64_t due() const;
  Status lead(Waiter& leader, int64_t now);

  pthread_mutex_t& lock_;
  const int64_t& side_by_side_;
  std::vector<Waiter*> waiting_;
  std::vector<Stack> idle_;
  Payoff payoff_;
  int64_t running_ = 0, long_steps_ = 0;
  std::atomic<uint32_t> cores_taken_{0};
  int64_t ended_ = 0, took_ = 0;  // of the last pass
  int64_t briefest_ = 0;          // about what a pass takes with one row
  int64_t released_ = 0, returned_ = 0;
  bool return_soon_ = false;
};

}  // namespace collage
