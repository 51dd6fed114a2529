#include "batching.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

namespace collage {
namespace {

constexpr int64_t kSecond = 1'000'000'000;
constexpr int64_t kSpellCalls = 48, kSpellNs = 4'000'000;
constexpr double kClearlyFaster = 1.05, kAlike = 1.5, kSpentOnTrying = 0.005;

// Sleeps while the word has this value, but with a `limit`, for at most so many nanoseconds.
void sleep_on(std::atomic<uint32_t>& word, uint32_t value, int64_t limit = 0) {
  const timespec time{limit / kSecond, limit % kSecond};
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, limit ? &time : nullptr, 0, 0);
}

// The word may be gone by now, which is harmless.
void wake_all(std::atomic<uint32_t>* word) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT32_MAX, 0, 0, 0); }

}  // namespace

void Payoff::arrive(int64_t now, int64_t usual_gap) {
  spell_.nanoseconds += present_ ? now - since_ : std::min(now - since_, usual_gap);
  spell_.overlaps += present_ > 0, spell_.peak = std::max(spell_.peak, ++present_), since_ = now;
}

void Payoff::leave(int64_t now, int64_t calls, int64_t rows) {
  spell_.nanoseconds += now - since_, spell_.calls += calls, spell_.rows += rows;
  present_ -= calls, since_ = now;
  if (spell_.calls < std::max(kSpellCalls, 8 * spell_.peak) || spell_.nanoseconds < kSpellNs) return;
  judge();
  before_ = std::exchange(spell_, {});
}

// The other way takes over once it has won twice in a row. The worse it does, the longer it rests.
void Payoff::judge() {
  const bool tells = !spell_.disturbed && 4 * spell_.overlaps >= spell_.calls;
  if (!std::exchange(trying_, false)) return void(trying_ = tells && --rest_ <= 0);
  auto over_before = [&](int64_t Spell::*divisor) { return double(spell_.rows) / (spell_.*divisor) * (before_.*divisor) / before_.rows; };
  const double size = over_before(&Spell::calls), speed = over_before(&Spell::nanoseconds);
  rest_ = 8;
  if (!(tells && size < kAlike && size * kAlike > 1)) return;
  wins_ = speed > kClearlyFaster ? wins_ + 1 : 0;
  if (wins_ == 2) stacks_ = !stacks_, wins_ = 0;
  rest_ = wins_ ? 1 : std::clamp((1 / speed - 1) / kSpentOnTrying, 8.0, 400.0);
}

struct Batcher::Waiter {
  enum State : uint32_t { kAsleep, kCalled, kDone, kFailed };
  Stack::Member member;
  int64_t program;
  uint64_t float_mode;
  bool taken = false;  // into another's stack
  std::atomic<uint32_t> state{kAsleep};

  bool goes_with(const Waiter& other) const { return program == other.program && float_mode == other.float_mode; }
  void tell(State news) {
    std::atomic<uint32_t>* word = &state;
    word->store(news), wake_all(word);
  }
};

int64_t Batcher::lanes(const Context& context) const {
  return payoff_.stacks() ? std::max(pool_cores() / context.threads, 1) : side_by_side_;
}

// The earliest start of the next pass. Callers that come back at once, as in a loop over tokens, are
// worth waiting for: otherwise two groups would take turns, and read the weights twice.
int64_t Batcher::due() const {
  if (!payoff_.stacks() || running_) return 0;
  const bool expected = return_soon_ && returned_ < released_ && waiting_.size() < kMostCalls;
  return ended_ + std::max(long_steps_ ? took_ : 0, expected ? briefest_ / 2 : 0);
}

// Whoever finds that a pass may start leads it, since that thread is awake already.
Status Batcher::run_short(Context& context, int64_t program, int64_t rows) {
  Waiter self{{&context, rows}, program, float_mode()};
  pthread_mutex_lock(&lock_);
  int64_t now = nanoseconds();
  payoff_.arrive(now, briefest_);
  returned_ += now < ended_ + briefest_ / 2;
  waiting_.push_back(&self);
  for (;; now = nanoseconds()) {
    int64_t limit = 0;
    if (!self.taken && running_ < lanes(context)) {
      Waiter& first = *waiting_[0];
      if (const int64_t left = due() - now; left > 0) {
        limit = &first == &self ? left : 0;
      } else if (&first == &self || (payoff_.stacks() && first.goes_with(self))) {
        return lead(self, now);
      } else {
        first.tell(Waiter::kCalled);
      }
    }
    self.state = Waiter::kAsleep;
    pthread_mutex_unlock(&lock_);
    sleep_on(self.state, Waiter::kAsleep, limit);
    if (self.state < Waiter::kDone) {
      pthread_mutex_lock(&lock_);
      if (self.state < Waiter::kDone) continue;
      pthread_mutex_unlock(&lock_);
    }
    return self.state == Waiter::kDone ? kOk : context.run(0, context.instructions.size());
  }
}

// It is entered with the lock, and leaves without. If a stack fails, its callers each run alone, so
// that only the one at fault gets the error or the plain path, on its own thread.
Status Batcher::lead(Waiter& leader, int64_t now) {
  Context& context = *leader.member.context;
  std::vector<Waiter*> others;
  int64_t rows = leader.member.rows;
  const bool stacks = payoff_.stacks();
  auto joins = [&](Waiter* other) {
    if (other == &leader) return true;
    if (!stacks || !other->goes_with(leader) || rows + other->member.rows > kMostRows || others.size() + 1 == kMostCalls) return false;
    return others.push_back(other), rows += other->member.rows, other->taken = true;
  };
  waiting_.erase(std::remove_if(waiting_.begin(), waiting_.end(), joins), waiting_.end());
  if (++running_ < lanes(context) && !waiting_.empty()) waiting_[0]->tell(Waiter::kCalled);
  if (stacks && running_ >= lanes(context)) cores_taken_ = true;
  Stack stack;
  if (!others.empty() && !idle_.empty()) stack = std::move(idle_.back()), idle_.pop_back();
  pthread_mutex_unlock(&lock_);

  Status status = kOk;
  bool worked = true;
  if (others.empty()) {
    status = context.run(0, context.instructions.size());
  } else {
    std::vector<Stack::Member> members{leader.member};
    for (const Waiter* other : others) members.push_back(other->member);
    if ((worked = stack.run(members))) stacked_calls += members.size();
  }

  std::vector<std::atomic<uint32_t>*> words;
  {
    Locked locked(lock_);
    if (!others.empty()) idle_.push_back(std::move(stack));
    took_ = (ended_ = nanoseconds()) - now;
    if (!status && worked) briefest_ = briefest_ ? std::min(briefest_ + briefest_ / 1024, took_) : took_;
    return_soon_ = 2 * returned_ >= released_;
    released_ = 1 + others.size(), returned_ = 0;
    if (long_steps_) payoff_.disturb();
    payoff_.leave(ended_, released_, rows);
    --running_;
    if (cores_taken_.exchange(false) && long_steps_) words.push_back(&cores_taken_);
    for (Waiter* other : others) other->state = worked ? Waiter::kDone : Waiter::kFailed, words.push_back(&other->state);
    if (!waiting_.empty()) waiting_[0]->state = Waiter::kCalled, words.push_back(&waiting_[0]->state);
  }
  std::for_each(words.begin(), words.end(), wake_all);
  return worked ? status : context.run(0, context.instructions.size());
}

// Its pieces are runs of layers, not of tokens, so its products keep all their rows.
Status Batcher::run_long(Context& context) {
  auto count = [&](int change) {
    Locked locked(lock_);
    if (!(long_steps_ += change) && !waiting_.empty()) waiting_[0]->tell(Waiter::kCalled);
  };
  count(1);
  Status status = kOk;
  for (int64_t at = 0, end = context.instructions.size(); !status && at < end;) {
    sleep_on(cores_taken_, true);
    status = context.advance(&at, 0, end, &cores_taken_);
  }
  count(-1);
  return status;
}

void Batcher::restart() {
  waiting_.clear();
  payoff_ = {}, running_ = long_steps_ = released_ = returned_ = 0, cores_taken_ = false;
}

}  // namespace collage
