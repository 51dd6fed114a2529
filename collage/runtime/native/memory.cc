#include "memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <vector>

#include "pool.h"

namespace collage {
namespace {

constexpr int64_t kHugePage = 2 << 20;

struct Scratch {
  Arena memory;
  bool taken = false;
};
thread_local std::vector<Scratch> scratch;

}  // namespace

Arena::Arena(Arena&& other) noexcept : start_(other.start_), address_(other.address_), size_(other.size_) {
  other.start_ = other.address_ = nullptr, other.size_ = 0;
}

char* Arena::fit(int64_t bytes) {
  if (address_ && bytes <= size_) return address_;
  const int64_t roomy = (bytes + (size_ ? bytes / 4 : 0)) / kLine * kLine + kLine;
  release();
  if (roomy < kHugePage) {
    start_ = address_ = static_cast<char*>(std::aligned_alloc(kLine, roomy));
  } else {  // huge pages, so that streaming through it misses no TLB entry
    void* block = mmap(nullptr, roomy + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED) return nullptr;
    start_ = static_cast<char*>(block);
    address_ = start_ + -reinterpret_cast<uintptr_t>(block) % kHugePage;
    madvise(address_, roomy, MADV_HUGEPAGE);
  }
  size_ = address_ ? roomy : 0;
  return address_;
}

void Arena::release() {
  if (size_ < kHugePage) {
    std::free(start_);
  } else {
    munmap(start_, size_ + kHugePage);
  }
  start_ = address_ = nullptr, size_ = 0;
}

}  // namespace collage

// Kernels ask in the same order each time, so the first free block soon has the right size.
void* collage_take_scratch(int, int, uint64_t bytes, int, int) {
  using namespace collage;
  Scratch* block = scratch.data();
  while (block != scratch.data() + scratch.size() && block->taken) ++block;
  if (block == scratch.data() + scratch.size()) block = &scratch.emplace_back();
  char* address = block->memory.fit(static_cast<int64_t>(bytes));
  block->taken = address;
  return address;
}

int collage_give_scratch(int, int, void* address) {
  for (collage::Scratch& block : collage::scratch) {
    if (block.memory.address() == address) block.taken = false;
  }
  return 0;
}
