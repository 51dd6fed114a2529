// Host memory for values, and the kernels' scratch memory.
#pragma once

#include <cstdint>

namespace collage {

constexpr int64_t kLine = 64;  // kernels assume this alignment without checking

// A block that is replaced by a larger one when it has to be.
class Arena {
 public:
  Arena() = default;
  Arena(Arena&& other) noexcept;
  ~Arena() { release(); }
  // Its address once it has this many bytes, or null. If it moves, its contents are lost.
  char* fit(int64_t bytes);
  char* address() const { return address_; }
  int64_t size() const { return size_; }

 private:
  void release();
  char *start_ = nullptr, *address_ = nullptr;
  int64_t size_ = 0;
};

}  // namespace collage
