// For test_pool.py: the pool with teams larger than the machine. Its argument names one check.
#include <pthread.h>
#include <semaphore.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <thread>
#include <vector>

static std::atomic<int> wakeups;
static thread_local int own_wakeups;
#define pthread_create(...) (++own_wakeups, ++wakeups, pthread_create(__VA_ARGS__))
#define sem_post(...) (++own_wakeups, ++wakeups, sem_post(__VA_ARGS__))

#include "machine.cc"
#include "pool.cc"

#define CHECK(condition) ((condition) || (std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::_Exit(1), false))

using namespace collage;

// Counts the visits to each iteration, and finds a piece's iterations as TVM's code does.
struct Loop {
  std::vector<int> visits;

  explicit Loop(int iterations) : visits(iterations) {}

  static int task(int piece, Team* team, void* closure) {
    std::vector<int>& visits = static_cast<Loop*>(closure)->visits;
    const size_t step = (visits.size() + team->size - 1) / team->size;
    for (size_t at = piece * step; at < std::min((piece + 1) * step, visits.size()); ++at) ++visits[at];
    return 0;
  }

  void run(bool announces = true) {
    if (announces) collage_announce(visits.size());
    CHECK(collage_launch(task, this, 0) == 0);
    CHECK(visits == std::vector<int>(visits.size(), 1));
  }
};

void shares_are_level() {
  for (int threads : {2, 3, 16, 64, 256}) {
    for (int iterations = 1; iterations < 5000; ++iterations) {
      const Division division = Division::of(iterations, threads);
      const int step = (iterations + division.pieces - 1) / division.pieces;
      CHECK(division.shares == std::min(iterations, threads));
      CHECK((division.pieces - 1) * step < iterations);  // no piece is empty
      CHECK(division.first_piece(0) == 0 && division.first_piece(division.shares) == division.pieces);
      for (int share = 0; share < division.shares; ++share) {
        const int over = division.first_piece(share + 1) - division.first_piece(share) - division.pieces / division.shares;
        CHECK(over == 0 || over == 1);
      }
    }
  }
}

void every_iteration_runs_once() {
  collage_start(60);
  auto calls = [] {
    for (int threads : {2, 16, 33, 60}) {
      Caller caller(threads, nullptr, false);
      for (int iterations : {0, 1, 2, 3, 33, 96, 129, 5000}) Loop(iterations).run(), Loop(iterations).run(false);
    }
  };
  std::thread other(calls);
  calls();
  other.join();
}

void a_short_loop_wakes_only_whom_it_needs() {
  collage_start(16);
  Caller caller(16, nullptr, false);
  Loop(1).run();
  CHECK(wakeups == 0 && pool.awake == 0);
  Loop(2).run();
  CHECK(wakeups == 1 && pool.to_wake == 0);
}

void workers_wake_each_other() {
  collage_start(16);
  Caller caller(16, nullptr, false);
  Loop(96).run();
  CHECK(own_wakeups <= 2);
  while (wakeups < 15) sched_yield();
  CHECK(pool.to_wake == 0);
}

void finished_shares_are_not_visited() {
  Loop loop(130);
  Job& job = *claim_job();
  job.prepare(Loop::task, &loop, Division::of(130, 130));
  job.unfinished[0] = 1 << 3, job.unfinished[1] = 0;  // a visit to any other would find its piece
  job.work(70);
  for (int at = 0; at < 130; ++at) CHECK(loop.visits[at] == (at == 3 || at == 70 || at >= 128));
  CHECK(job.next_unfinished(0, 130) >= 130);
}

void one_thread_finishes_every_share() {
  Job& job = *claim_job();
  for (int threads : {63, 64, 65, 128, 130, 256}) {
    for (int seat : {0, 1, 62, threads - 1}) {
      Loop loop(5000);
      job.prepare(Loop::task, &loop, Division::of(5000, threads));
      job.work(seat);
      CHECK(loop.visits == std::vector<int>(5000, 1));
    }
  }
}

void a_kernel_is_told_its_threads() {
  collage_start(16);
  Caller caller(12, nullptr, false);
  CHECK(collage_threads() == 12);
  CHECK(collage_launch([](int, Team*, void*) { return collage_threads() - 1; }, nullptr, 0) == 0);
}

int main(int, char** arguments) {
#define NAMED(check) {#check, check}
  const std::map<std::string, void (*)()> checks{
      NAMED(shares_are_level),        NAMED(every_iteration_runs_once),       NAMED(a_short_loop_wakes_only_whom_it_needs),
      NAMED(workers_wake_each_other), NAMED(finished_shares_are_not_visited), NAMED(one_thread_finishes_every_share),
      NAMED(a_kernel_is_told_its_threads)};
  alarm(60);  // in case a wake-up is lost
  checks.at(arguments[1])();
}
