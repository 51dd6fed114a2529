// One conversation or recording: a module's state, kept from each call to the next.
#pragma once

#include "module.h"
#include "prefix.h"

namespace collage {

// It takes one call at a time, and must not outlive its module.
class Stream {
 public:
  // One value of the state.
  struct Kept {
    const void* data = nullptr;
    std::vector<int64_t> shape;
    int32_t type = kAbsent;
    int64_t capacity = 0;  // the rows that each matrix has room for, or 0 if it has only its own
    Reference object;      // the client's own, if a hosted program made it
    Shared<Arena> frozen;   // its memory, if forks have that too

    Value value() const { return {data, shape.data(), static_cast<int32_t>(shape.size()), type, object}; }
  };

  // With `last`, outputs have only their last position.
  Stream(Module& module, bool last);
  ~Stream();

  // The client may give state, to go on from that. It gets the other outputs. A failure changes nothing.
  Status step(Call& client);
  void reset();
  // Forgets the last positions, or else changes nothing. `kMismatch` if a cache is in a device's memory.
  Status rewind(int64_t count);
  // Gives a new stream this one's state.
  Status fork(Stream& other);

  Module& module;
  const bool last;
  std::vector<Kept> kept;

 private:
  class Step;

  char* spare(int state, int64_t bytes);
  bool set_capacity(int state, int64_t rows);
  void share(std::vector<Matrices>& caches);

  std::vector<Kept> next_;
  std::vector<Arena> spacious_;  // for each cache that stays in place
  std::vector<Arena> compact_;   // two for each value, so that a step never writes what it reads
  Arena cut_;
  Shared<Prefix> prefix_;
  std::vector<int64_t> shared_;  // how many bytes of each matrix were the prefix's, and have not been rewound
  bool has_stepped_ = false;     // since then
};

}  // namespace collage
