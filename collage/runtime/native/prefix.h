// The rows that several streams' caches begin with, held once.
#pragma once

#include <atomic>
#include <utility>
#include <vector>

#include "memory.h"

namespace collage {

// Counted ownership. The standard library's would need a newer glibc than 2.28.
template <class Item>
class Shared {
 public:
  Shared(std::nullptr_t = nullptr) {}
  Shared(const Shared& other) : block_(other.block_) { block_ && ++block_->owners; }
  Shared& operator=(Shared other) { return std::swap(block_, other.block_), *this; }
  ~Shared() { block_ && !--block_->owners ? delete block_ : void(); }
  Item& make() { return *this = nullptr, (block_ = new Block)->item; }
  const Item* operator->() const { return &block_->item; }
  explicit operator bool() const { return block_; }

 private:
  struct Block {
    Item item;
    std::atomic<int64_t> owners{1};
  }* block_ = nullptr;
};

// Some matrices, one after another, of which only the first bytes of each are in use.
struct Matrices {
  const char* data;
  int64_t count, pitch, used;

  int64_t bytes() const { return count * pitch; }
};

// A file in memory, which is never written again. Each stream maps it privately, so kernels see an
// ordinary cache, and Linux copies a page only when that stream writes to it.
class Prefix {
 public:
  Prefix() = default;
  Prefix(const Prefix&) = delete;
  ~Prefix();

  // False if the system refuses, as when the process has too many files open.
  bool write(const std::vector<Matrices>& caches);
  // Whether these caches have its layout, and are not much longer than the bytes that are still `shared`.
  bool suits(const std::vector<Matrices>& caches, const std::vector<int64_t>& shared) const;
  bool map(int cache, Arena& memory) const;
  // Makes a new mapping of one cache equal to `source`, and writes only the pages that differ. The
  // first `shared` bytes of each matrix may be the file's, and are if that is `certain`.
  void update(int cache, char* mapping, const Matrices& source, int64_t shared, bool certain) const;

 private:
  int file_ = -1;
  char* view_ = nullptr;
  int64_t bytes_ = 0;
  std::vector<Matrices> caches_;  // in the view
};

}  // namespace collage
