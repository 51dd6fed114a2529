// A module: checks a call, finds its program, lends it a context, and tries again if a guard fails.
// It knows nothing of Python or of files. routing.py writes the table that it reads.
#pragma once

#include <pthread.h>

#include <atomic>

#include "batching.h"
#include "route.h"

namespace collage {

// What one caller at a time needs to run a program: a context, or else the client's own runner.
struct Seat {
  Context* context;
  void* runner;
};

class Module {
 public:
  struct State {
    enum Course { kChanges, kGrows, kStays };  // from step to step. One that grows keeps its earlier rows.
    int64_t input, output, course;
  };
  struct Choice {
    const Route* route = nullptr;
    const Program* program = nullptr;
  };

  struct Pieces {
    List inputs;                  // those that are cut, along their first axes
    int64_t elements, most_rows;  // the most that one of them has in a piece, and in a call that is cut
  };

  struct Buffers {
    List states;        // those that a call may give at their full length
    List total, added;  // an input and an axis for each: how many rows are then in use, and new
  };

  explicit Module(const int64_t* table);
  Module(const Module&) = delete;
  virtual ~Module();

  // Threads may call it at once. With `blanks`, state may be absent, for `Call::prepare` to make.
  Status run(Call& call, bool blanks = false);
  // Checks a call, and moves `choice` on to the next route that takes it.
  Status choose(Call& call, bool blanks, Choice* choice) const;
  // Forgets every seat, which no call may be using.
  void forget();
  // The memory of a stream that has ended goes to the next, since its pages have been touched.
  void keep_spare(std::vector<Arena> memory);
  std::vector<Arena> take_spare();

  std::vector<Port> inputs, outputs;
  std::vector<Value> defaults;  // for each input, which the client fills in
  std::vector<State> states;
  int64_t past_flag;  // the input that says whether there is a past, or -1
  List past_flag_shape;
  List position_axes;         // of each output, or -1
  const char* no_positions;   // why those are not known, or empty
  Pieces pieces;
  Buffers buffers;
  std::atomic<int64_t> calls{0}, guarded_calls{0};
  int64_t stacked_calls() const { return batcher_.stacked_calls; }

 protected:
  // A program is loaded when it is first asked for. What this gives stays the client's.
  virtual Status make_seat(int64_t program, Seat* seat) = 0;

 private:
  // The seat that was used last is lent first, since its memory is still in the cache.
  struct Seats {
    std::vector<Seat> free;
    int64_t made = 0, tickets = 0, turn = 0;
  };

  Status run_whole(Call& call, bool blanks, bool* guarded);
  int64_t count_pieces(const Call& call) const;
  Status run_in_pieces(Call& call, int64_t count, bool* guarded);
  bool has_buffers(const Call& call) const;
  Status run_in_buffers(Call& call, bool* guarded);
  Status borrow(int64_t program, bool is_short, Call& call, Seat* seat);
  void give_back(int64_t program, bool is_short, const Seat* seat);
  static void before_fork();
  static void after_fork(bool in_child);

  std::vector<Route> routes_;
  const char* placed_;  // the branches, in words
  int64_t most_seats_;
  std::vector<Seats> seats_;  // two for each program: short calls have more, which stay small
  std::vector<std::vector<Arena>> spare_;
  pthread_mutex_t lock_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t changed_ = PTHREAD_COND_INITIALIZER;
  Batcher batcher_{lock_, most_seats_};
  Module* older_;
};

}  // namespace collage
