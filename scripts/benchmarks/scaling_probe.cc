// For scaling.py: stands in for the pool. It cuts each loop as the pool would for a team of any
// size, and times the pieces one after another on the calling thread.
#include <time.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "pool.h"

using namespace collage;

namespace {

int team_size = 1;
int64_t announced = kUnknownIterations;
// For each piece: its loop's number, its share and its nanoseconds.
std::vector<int64_t> records;
int64_t loops = 0, in_loops = 0;  // the latter in nanoseconds of the wall clock

int64_t read(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * int64_t{1'000'000'000} + now.tv_nsec;
}

}  // namespace

extern "C" {

void probe_start(int threads) { team_size = threads, loops = in_loops = 0, records.clear(); }
int64_t probe_in_loops() { return in_loops; }
int64_t probe_count() { return records.size(); }
void probe_read(int64_t* into) { std::copy(records.begin(), records.end(), into); }

void probe_announce(int64_t iterations) { announced = iterations; }
int probe_threads() { return team_size; }

int probe_launch(Task task, void* closure, int) {
  const Division division = Division::of(std::exchange(announced, kUnknownIterations), team_size);
  Team team{nullptr, division.pieces};
  const int64_t start = read(CLOCK_MONOTONIC);
  int64_t last = read(CLOCK_THREAD_CPUTIME_ID);
  for (int share = 0; share < division.shares; ++share) {
    for (int piece = division.first_piece(share); piece < division.first_piece(share + 1); ++piece) {
      if (task(piece, &team, closure)) return -1;
      const int64_t now = read(CLOCK_THREAD_CPUTIME_ID);
      records.insert(records.end(), {loops, share, now - std::exchange(last, now)});
    }
  }
  ++loops, in_loops += read(CLOCK_MONOTONIC) - start;
  return 0;
}

// A piece that does nothing, to find what timing one costs.
int probe_blank(int, Team*, void*) { return 0; }
}
