// The file of weights. Each is read when a program first needs it.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <string>

#include "call.h"
#include "memory.h"
#include "packing.h"
#include "tables.h"

namespace collage {

// zlib's CRC-32. It can go on from that of the bytes `before`.
inline uint32_t checksum(const char* data, int64_t bytes, uint32_t before = 0) {
  static const struct Remainders {
    uint32_t of[8][256];
    Remainders() {
      for (uint32_t byte = 0; byte < 256; ++byte) {
        uint32_t rest = byte;
        for (int bit = 1; bit <= 64; ++bit) {
          rest = rest >> 1 ^ (rest & 1 ? 0xEDB88320 : 0);
          if (bit % 8 == 0) of[bit / 8 - 1][byte] = rest;
        }
      }
    }
  } remainders;
  uint32_t rest = ~before;
  int64_t at = 0;
  for (; at + 8 <= bytes; at += 8) {
    uint64_t word;
    std::memcpy(&word, data + at, 8);
    word ^= rest, rest = 0;
#pragma GCC unroll 8
    for (int byte = 0; byte < 8; ++byte) rest ^= remainders.of[7 - byte][word >> 8 * byte & 255];
  }
  for (; at < bytes; ++at) rest = rest >> 8 ^ remainders.of[0][(rest ^ data[at]) & 255];
  return ~rest;
}

inline bool read_at(int file, char* into, int64_t bytes, int64_t offset) {
  for (int64_t done = 0, count; done < bytes; done += count) {
    if ((count = pread(file, into + done, bytes - done, offset + done)) <= 0) return false;
  }
  return true;
}

// Its failures are `kFailed`. Threads can share it.
class Weights {
 public:
  explicit Weights(const Tables& tables) : tables_(tables), loaded_(tables.weights.size), checked_(tables.stored.size) {}
  ~Weights() { close(file_); }

  Status open(const std::string& path) {
    path_ = path, file_ = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (file_ < 0) return fail(kFailed, "Cannot read %s: %s.", path.c_str(), std::strerror(errno));
    if (lseek(file_, 0, SEEK_END) != tables_.file_bytes) return damaged();
    return memory_.fit(tables_.memory_bytes) ? kOk : no_memory();
  }

  char* address(int number) const { return memory_.address() + tables_.weights[number].offset; }

  Status load(int number) {
    Locked locked(lock_);
    const Weight& weight = tables_.weights[number];
    const Status status = loaded_[number] ? kOk : weight.recipe ? pack(weight, address(number)) : read(weight.stored, address(number));
    return loaded_[number] = !status, status;
  }

  // So that damage shows now, and not on some later call.
  Status check_the_rest() {
    Locked locked(lock_);
    Arena scratch;
    for (int number = 0; number < tables_.stored.size; ++number) {
      if (checked_[number]) continue;
      if (!scratch.fit(tables_.stored[number].bytes)) return no_memory();
      if (Status status = read(number, scratch.address())) return status;
    }
    return kOk;
  }

 private:
  Status read(int number, char* into) {
    const auto [offset, bytes, known] = tables_.stored[number];
    return (checked_[number] = read_at(file_, into, bytes, offset) && checksum(into, bytes) == known) ? kOk : damaged();
  }

  Status pack(const Weight& weight, char* into) {
    Arena sides[2];
    char* from = sides[0].fit(tables_.stored[weight.stored].bytes);
    if (Status status = from ? read(weight.stored, from) : no_memory()) return status;
    Reader in{weight.recipe};
    for (int64_t step = 1, steps = in.number(); step <= steps; ++step) {
      const int64_t kind = in.number(), bytes = in.number();
      char* to = step == steps ? into : sides[step % 2].fit(bytes);
      if (!to) return no_memory();
      packing::kSteps[kind](in, std::exchange(from, to), to, bytes);
    }
    return kOk;
  }

  Status damaged() const { return fail(kFailed, "%s is damaged, or is for another library. Copy the two together.", path_.c_str()); }

  const Tables& tables_;
  std::string path_;
  int file_ = -1;
  Arena memory_;  // a page that is never touched costs nothing
  std::vector<char> loaded_, checked_;
  pthread_mutex_t lock_ = PTHREAD_MUTEX_INITIALIZER;
};

}  // namespace collage
