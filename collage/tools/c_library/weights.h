// The file of weights. Each is read when a program first needs it.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <string>

#include "call.h"
#include "memory.h"
#include "tables.h"

namespace collage {

// zlib's CRC-32, of whole words.
inline uint32_t checksum(const char* data, int64_t bytes) {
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
  uint32_t rest = ~0u;
  for (int64_t at = 0; at < bytes; at += 8) {
    uint64_t word;
    std::memcpy(&word, data + at, 8);
    word ^= rest, rest = 0;
    for (int byte = 0; byte < 8; ++byte) rest ^= remainders.of[7 - byte][word >> 8 * byte & 255];
  }
  return ~rest;
}

// Its failures are `kFailed`. It takes one caller at a time.
class Weights {
 public:
  ~Weights() { close(file_); }

  Status open(const char* path) {
    path_ = path, file_ = ::open(path, O_RDONLY | O_CLOEXEC);
    if (file_ < 0) return fail(kFailed, "Cannot read %s: %s.", path, std::strerror(errno));
    if (lseek(file_, 0, SEEK_END) != kTables.weight_bytes) return damaged();
    return memory_.fit(kTables.weight_bytes) ? kOk : no_memory();
  }

  char* address(int number) const { return memory_.address() + kTables.weights[number].offset; }

  Status load(int number) {
    const Status status = loaded_[number] ? kOk : read(number, address(number));
    return loaded_[number] = !status, status;
  }

  // So that damage shows now, and not on some later call.
  Status check_the_rest() const {
    Arena scratch;
    for (int number = 0; number < kTables.weights.size; ++number) {
      if (loaded_[number]) continue;
      if (!scratch.fit(kTables.weights[number].bytes)) return no_memory();
      if (Status status = read(number, scratch.address())) return status;
    }
    return kOk;
  }

 private:
  Status read(int number, char* into) const {
    const Weight& weight = kTables.weights[number];
    for (int64_t done = 0, count; done < weight.bytes; done += count) {
      if ((count = pread(file_, into + done, weight.bytes - done, weight.offset + done)) <= 0) return damaged();
    }
    return checksum(into, weight.bytes) == weight.checksum ? kOk : damaged();
  }

  Status damaged() const { return fail(kFailed, "%s is damaged, or is for another library. Copy the two together.", path_.c_str()); }

  std::string path_;
  int file_ = -1;
  Arena memory_;  // a page that is never touched costs nothing
  std::vector<bool> loaded_ = std::vector<bool>(kTables.weights.size);
};

}  // namespace collage
