// A caller does its own loop, and idle workers join in. It waits only for pieces that a worker has
// begun, never for a worker to arrive, so a core that another process holds cannot stall it.
// Workers stay awake only while they and the callers together fit the cores.
#include "pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <utility>

#include "machine.h"

namespace collage {

constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr int kMostThreads = 256, kMostJobs = 256;

// How a thread does its arithmetic: how it rounds, and whether it flushes denormals. Whoever works
// on a call does as its caller does, or the answer would depend on who took which piece.
struct FloatMode {
  uint64_t bits;

  static FloatMode current() {
    uint64_t bits = 0;
#if defined(__x86_64__)
    bits = __builtin_ia32_stmxcsr() & ~0x3f;  // less the flags of what has happened
#elif defined(__aarch64__)
    asm volatile("mrs %0, fpcr" : "=r"(bits));
#endif
    return {bits};
  }

  void adopt() const {
    if (bits == current().bits) return;
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr(bits);
#elif defined(__aarch64__)
    asm volatile("msr fpcr, %0" ::"r"(bits));
#endif
  }
};

// A thread's share of a loop, in pieces. It takes them from the front, and a thread that has run
// out takes from the back: cores are seldom equally fast, least of all in a virtual machine.
struct alignas(64) Share {
  std::atomic<uint32_t> taken;  // from the front in the low half, from the back in the high half

  struct Taken {
    int piece;  // counted from the share's first, or -1 if none was left
    bool last;
  };

  Taken take(int pieces, bool own) {
    auto left = [pieces](uint32_t counts) { return pieces - static_cast<int>((counts & 0xffff) + (counts >> 16)); };
    if (left(taken.load(kRelaxed)) <= 0) return {-1, false};
    const uint32_t counts = taken.fetch_add(own ? 1 : 1 << 16, kRelaxed);
    if (left(counts) <= 0) return {-1, false};
    return {static_cast<int>(own ? counts & 0xffff : pieces - 1 - (counts >> 16)), left(counts) == 1};
  }
};

// One caller's loop. Jobs are never freed, so a worker may look at any of them at any time.
struct alignas(64) Job {
  static constexpr uint32_t kOpen = 1u << 31, kWaiting = 1u << 30, kHelpers = kWaiting - 1;
  std::atomic<uint32_t> state;
  std::atomic<int> threads, status;
  std::atomic<bool> owned;
  std::atomic<int> core;
  int pieces;
  FloatMode mode;
  Task task;
  void* closure;
  // A bit for each share that has pieces left, so that nobody fetches the others' cache lines.
  std::atomic<uint64_t> unfinished[kMostThreads / 64];
  Share shares[kMostThreads];

  void prepare(Task new_task, void* new_closure, Division division) {
    const int count = division.shares;
    for (int at = 0; at < count; ++at) shares[at].taken.store(0, kRelaxed);
    for (int at = 0; at < count; at += 64) unfinished[at / 64].store(~uint64_t{0} >> std::max(at + 64 - count, 0), kRelaxed);
    task = new_task, closure = new_closure, pieces = division.pieces, mode = FloatMode::current();
    core.store(sched_getcpu(), kRelaxed);
    threads.store(count, kRelaxed), status.store(0, kRelaxed);
  }

  // The first share from `from` on that has pieces left, or else `end` or more.
  int next_unfinished(int from, int end) const {
    for (; from < end; from = (from | 63) + 1) {
      if (const uint64_t bits = unfinished[from / 64].load(kRelaxed) >> from % 64) return from + __builtin_ctzll(bits);
    }
    return end;
  }

  void drain(int share, bool own, Division division) {
    const int first = division.first_piece(share), count = division.first_piece(share + 1) - first;
    Team team{nullptr, division.pieces};
    for (Share::Taken taken{}; !taken.last && (taken = shares[share].take(count, own)).piece >= 0;) {
      if (taken.last) unfinished[share / 64].fetch_and(~(uint64_t{1} << share % 64), kRelaxed);
      if (task(first + taken.piece, &team, closure)) status.store(-1, kRelaxed);
    }
  }

  // On return, every piece has been begun.
  void work(int seat) {
    const Division division{pieces, threads.load(kRelaxed)};
    mode.adopt();
    drain(seat, true, division);
    for (auto [from, end] : {std::pair{seat + 1, division.shares}, std::pair{0, seat}}) {
      while ((from = next_unfinished(from, end)) < end) drain(from++, false, division);
    }
  }
};

namespace {

// Long enough to bridge the gap between two kernels, or two calls in a row.
constexpr int64_t kIdleSpinNs = 400'000;
// A caller that waits longer for a piece sleeps, so that Linux can give its core to that worker.
constexpr int64_t kWaitSpinNs = 300'000;
// How long OpenMP's threads spin, at most, with the count that runtime/cpu/openmp.py sets.
constexpr int64_t kOpenMpSpinNs = 1'500'000;
// How many workers one thread wakes. Each of those wakes as many, since a wake-up is a system call.
constexpr int kFanOut = 2;

Job jobs[kMostJobs];
struct {
  std::atomic<int> cores{1}, jobs_used{0}, workers{0};
  std::atomic<bool> counted{false};  // whether `cores` is this process's own count
  sem_t wakeups;
  alignas(64) std::atomic<int> callers{0};
  alignas(64) std::atomic<int> awake{0}, running{0}, asleep{0}, on_openmp{0};
  std::atomic<int> to_wake{0};  // workers that count as awake, and that nobody has woken yet
  alignas(64) std::atomic<int> wanted{0};
  std::atomic<int64_t> openmp_ended{0};
} pool;
thread_local Caller* innermost = nullptr;
thread_local bool is_worker = false;
thread_local int64_t announced = kUnknownIterations;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

int least(int a, int b) { return a < b ? a : b; }

// Linux may wake a thread on the core of its waker and leave it there. This moves the thread once,
// and does not pin it.
void leave_core(int core) {
  if (core < 0 || sched_getcpu() != core) return;
  const cpu_set_t allowed = process_cpus();
  if (CPU_COUNT(&allowed) < 2) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}

bool help(Job& job, int worker) {
  uint32_t state = job.state.load(kRelaxed);
  if (!(state & Job::kOpen)) return false;
  if (static_cast<int>(state & Job::kHelpers) + 1 >= job.threads.load(kRelaxed)) return false;
  if (sched_getcpu() == job.core) return leave_core(job.core), false;
  if (!job.state.compare_exchange_strong(state, state + 1, std::memory_order_acquire)) return false;
  job.work(1 + worker % (job.threads.load(kRelaxed) - 1));
  state = job.state.load(kRelaxed);
  while (!job.state.compare_exchange_weak(state, (state & ~Job::kOpen) - 1)) {}
  if (state & Job::kWaiting) syscall(SYS_futex, &job.state, FUTEX_WAKE_PRIVATE, 1, 0, 0, 0);
  return true;
}

// How many workers the cores have room for, beside the callers.
int room() {
  if (pool.on_openmp.load(kRelaxed)) return 0;
  const int callers = pool.callers.load(kRelaxed);
  return pool.cores.load(kRelaxed) - (callers ? callers : 1);
}

// Helps until there is nothing to do, or no room. It is no longer counted as awake on return.
void serve(int worker) {
  int64_t idle_since = 0;
  for (unsigned spins = 1;; ++spins) {
    for (int at = 0, used = pool.jobs_used.load(kRelaxed); at < used; ++at) {
      if (help(jobs[(at + worker) % used], worker)) idle_since = 0;
    }
    relax();
    if (spins % 32) continue;
    int awake = pool.awake.load(kRelaxed);
    if (awake > room() && pool.awake.compare_exchange_strong(awake, awake - 1)) return;
    if (!idle_since) idle_since = nanoseconds();
    if (nanoseconds() - idle_since > kIdleSpinNs) return static_cast<void>(--pool.awake);
  }
}

void pass_on_wakeups();

void* work_forever(void* number) {
  is_worker = true;
  pthread_setname_np(pthread_self(), "collage");
  const cpu_set_t allowed = process_cpus();  // the thread that made it may be pinned
  sched_setaffinity(0, sizeof allowed, &allowed);
  for (;;) {
    ++pool.running;
    pass_on_wakeups();
    serve(static_cast<int>(reinterpret_cast<intptr_t>(number)));
    --pool.running, ++pool.asleep;
    while (sem_wait(&pool.wakeups)) {}
  }
}

bool wake_one() {
  for (int asleep = pool.asleep.load(); asleep > 0;) {
    if (pool.asleep.compare_exchange_weak(asleep, asleep - 1)) return !sem_post(&pool.wakeups);
  }
  const intptr_t number = pool.workers++;
  bool made = false;
  if (number + 1 < pool.cores.load(kRelaxed)) {
    sigset_t all, before;  // signals are for the program's own threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    made = !pthread_create(&thread, nullptr, work_forever, reinterpret_cast<void*>(number));
    if (made) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }
  if (!made) --pool.workers;
  return made;
}

void pass_on_wakeups() {
  for (int woken = 0, left; woken < kFanOut && (left = pool.to_wake.load(kRelaxed)) > 0;) {
    if (!pool.to_wake.compare_exchange_weak(left, left - 1)) continue;
    if (!wake_one()) return static_cast<void>(pool.awake -= 1 + pool.to_wake.exchange(0));
    ++woken;
  }
}

// `spare` is how many of its threads the caller's loop has no share for.
void wake_workers(int spare) {
  const int due = least(pool.wanted.load(kRelaxed) - spare, room());
  int awake = pool.awake.load(kRelaxed);
  while (awake < due && !pool.awake.compare_exchange_weak(awake, due)) {}
  if (awake < due) pool.to_wake += due - awake;
  pass_on_wakeups();
}

void await_helpers(Job& job) {
  uint32_t state = job.state.fetch_and(~Job::kOpen) & ~Job::kOpen;
  int64_t since = 0;
  for (unsigned spins = 1; state & Job::kHelpers; ++spins, state = job.state.load()) {
    relax();
    if (spins % 32 && !(state & Job::kWaiting)) continue;
    if (!since) since = nanoseconds();
    if (nanoseconds() - since < kWaitSpinNs) continue;
    state = job.state.fetch_or(Job::kWaiting) | Job::kWaiting;
    if (state & Job::kHelpers) syscall(SYS_futex, &job.state, FUTEX_WAIT_PRIVATE, state, 0, 0, 0);
  }
}

Job* claim_job() {
  for (int at = 0; at < kMostJobs; ++at) {
    if (jobs[at].owned.load(kRelaxed) || jobs[at].owned.exchange(true)) continue;
    for (int used = pool.jobs_used; used <= at && !pool.jobs_used.compare_exchange_weak(used, at + 1);) {}
    return &jobs[at];
  }
  return nullptr;
}

// OpenMP ends each loop in a barrier, which waits a whole time slice for a thread that has lost its
// core. So while this process keeps being preempted, teams leave a core out.
struct Contention {
  static constexpr int64_t kWindowNs = 40'000'000, kRespiteNs = 1'000'000'000, kGapNs = 16'000'000;
  std::atomic<int64_t> since{0}, preemptions{0}, until{0};
  std::atomic<int> cores_lost{0};

  void observe(int64_t now) {
    const int64_t elapsed = now - since.load(kRelaxed);
    if (elapsed < kWindowNs) return;
    rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    const int64_t recent = usage.ru_nivcsw - preemptions.exchange(usage.ru_nivcsw);
    const bool first = !since.exchange(now);
    if (!first && recent >= 4 && recent > elapsed / kGapNs) {
      cores_lost = least(cores_lost + 1, pool.cores - 1), until = now + kRespiteNs;
    } else if (now > until && cores_lost) {
      --cores_lost;
    }
  }
} contention;

// A library's loops run on the team of the calling thread, whose mode may have changed since that began.
void share_float_mode(const OpenMp& openmp, int threads) {
  thread_local FloatMode shared{~uint64_t{0}};
  thread_local int among = 0;
  if (shared.bits == FloatMode::current().bits && threads <= among) return;
  shared = FloatMode::current(), among = threads;
  openmp.parallel([](void* mode) { static_cast<FloatMode*>(mode)->adopt(); }, &shared, threads, 0);
}

struct OnOpenMp {
  Job* job;
  const OpenMp* openmp;

  static void body(void* data) {
    auto [job, openmp] = *static_cast<OnOpenMp*>(data);
    const int seat = openmp->thread_number();
    if (seat) is_worker = true, leave_core(job->core);
    if (seat < job->threads.load(kRelaxed)) job->work(seat);
  }
};

}  // namespace

int pool_cores() { return pool.cores; }

uint64_t float_mode() { return FloatMode::current().bits; }

int64_t nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * int64_t{1'000'000'000} + now.tv_nsec;
}

Caller::Caller(int threads, const OpenMp* openmp, bool yields)
    : threads(least(threads, kMostThreads)), openmp(openmp), outer_(innermost), yields_(yields) {
  innermost = this;
  if (!outer_) ++pool.callers;
  if (this->threads > 1) (openmp ? pool.on_openmp : pool.wanted) += this->threads - 1;
  if (this->threads > 1 && openmp) share_float_mode(*openmp, this->threads);
}

Caller::~Caller() {
  if (job_) job_->owned.store(false, std::memory_order_release);
  if (threads > 1) (openmp ? pool.on_openmp : pool.wanted) -= threads - 1;
  if (openmp && threads > 1) {
    const int64_t now = pool.openmp_ended = nanoseconds();
    if (yields_) contention.observe(now);
  }
  if (!outer_) --pool.callers;
  innermost = outer_;
}

Caller* Caller::current() { return innermost; }

int Caller::share() const {
  if (threads == 1) return 1;
  const int callers = pool.callers.load(kRelaxed), cores = pool.cores.load(kRelaxed);
  const int lost = openmp && yields_ ? contention.cores_lost.load(kRelaxed) : 0;
  // A team is fixed for a whole loop, whereas workers go to whichever loop has pieces left.
  const int free = openmp ? (cores - lost) / (callers > 1 ? callers : 1) : room() + 1;
  return free < 1 ? 1 : least(free, threads);
}

int Caller::launch(Task task, void* closure, int64_t iterations) {
  const int count = loop_threads();
  const Division division = Division::of(iterations, count);
  if (division.shares == 1 || !(job_ || (job_ = claim_job()))) {
    Team team{nullptr, 1};
    return task(0, &team, closure);
  }
  in_loop_ = true;
  job_->prepare(task, closure, division);
  if (openmp) {
    OnOpenMp data{job_, openmp};
    // OpenMP ends the threads that a smaller team leaves out, and must then start them again.
    openmp->parallel(OnOpenMp::body, &data, count, 0);
  } else {
    job_->state.store(Job::kOpen, std::memory_order_release);
    wake_workers(threads - division.shares);
    job_->work(0);
    await_helpers(*job_);
  }
  in_loop_ = false;
  return job_->status.load(kRelaxed);
}

void await_other_pool(const Caller& caller) {
  if (caller.threads == 1) return;
  const int64_t end = (caller.openmp ? nanoseconds() : pool.openmp_ended.load()) + kOpenMpSpinNs;
  while (nanoseconds() < end && (!caller.openmp || pool.awake)) relax();
}

void await_workers(const Caller& caller) {
  const int64_t end = nanoseconds() + kIdleSpinNs;
  while (!caller.openmp && pool.running < pool.awake && nanoseconds() < end) relax();
}

// In a forked child, which has only the thread that forked. That one may be inside a call.
void restart_pool() {
  pool.workers = pool.awake = pool.running = pool.asleep = pool.to_wake = pool.wanted = pool.on_openmp = 0;
  contention.since = 0, contention.cores_lost = 0, pool.counted = false;
  sem_init(&pool.wakeups, 0, 0);
  for (int at = 0; at < pool.jobs_used; ++at) jobs[at].state = 0, jobs[at].owned = false;
  pool.callers = innermost != nullptr;
  for (Caller* caller = innermost; caller; caller = caller->outer_) {
    caller->job_ = nullptr;
    (caller->openmp ? pool.on_openmp : pool.wanted) += caller->threads - 1;
  }
}

}  // namespace collage

void collage_start(int cores) {
  using namespace collage;
  [[maybe_unused]] static const int once = sem_init(&pool.wakeups, 0, 0) | pthread_atfork(nullptr, nullptr, restart_pool);
  if (!pool.counted.exchange(true) || cores > pool.cores) pool.cores = cores;
}

void collage_announce(int64_t iterations) { collage::announced = iterations; }

int collage_threads() {
  using namespace collage;
  return innermost ? innermost->loop_threads() : is_worker ? 1 : least(pool.cores, kMostThreads);
}

int collage_launch(collage::Task task, void* closure, int) {
  using namespace collage;
  const int64_t iterations = std::exchange(announced, kUnknownIterations);
  if (innermost) return innermost->launch(task, closure, iterations);
  Caller direct(is_worker ? 1 : pool.cores.load(), nullptr, false);  // such as from Relax's VM
  return direct.launch(task, closure, iterations);
}
