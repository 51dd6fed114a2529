// Host memory for values, and the kernels' scratch memory.
#pragma once

#include <cstdint>

#include "call.h"

namespace collage {

constexpr int64_t kLine = 64;  // kernels assume this alignment without checking

inline int64_t whole_lines(int64_t bytes) { return (bytes + kLine - 1) / kLine * kLine; }

// A block that is replaced by a larger one when it has to be.
class Arena {
 public:
  Arena() = default;
  Arena(Arena&& other) noexcept { swap(other); }
  void swap(Arena& other);
  ~Arena() { release(); }
  // Its address once it has this many bytes, or null. If it moves, its contents are lost.
  char* fit(int64_t bytes);
  // Gives a large block back, and says so, once nothing has needed much of it for a while.
  bool trim(int64_t needed);
  // Becomes a private copy of part of a file, or else stays as it was.
  bool map(int file, int64_t offset, int64_t bytes);
  // Lets go of such a file.
  void unmap() { mapped_ ? release() : void(); }
  char* address() const { return address_; }
  int64_t size() const { return size_; }

 private:
  void release();
  char *start_ = nullptr, *address_ = nullptr;
  int64_t size_ = 0, spare_since_ = 0, mapped_ = 0;
};

// Why a step has failed on this thread: that its scratch memory was refused, or else `kFailed`.
Status scratch_failure();

}  // namespace collage
