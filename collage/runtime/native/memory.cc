#include "memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <ctime>
#include <utility>
#include <vector>

#include "pool.h"

namespace collage {
namespace {

constexpr int64_t kHugePage = 2 << 20, kWorthGivingBack = 64 << 20, kSecondsKept = 2;

struct Scratch {
  Arena memory;
  bool taken = false;
};
thread_local std::vector<Scratch> scratch;
thread_local Status refusal = kFailed;

}  // namespace

void Arena::swap(Arena& other) {
  std::swap(start_, other.start_), std::swap(address_, other.address_), std::swap(size_, other.size_);
  std::swap(mapped_, other.mapped_);
}

bool Arena::trim(int64_t needed) {
  if (size_ < kWorthGivingBack) return false;
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  if (needed > size_ / 4) spare_since_ = 0;
  else if (!spare_since_) spare_since_ = now.tv_sec;
  if (!spare_since_ || now.tv_sec - spare_since_ < kSecondsKept) return false;
  return release(), true;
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

bool Arena::map(int file, int64_t offset, int64_t bytes) {
  void* const block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, offset);
  if (block == MAP_FAILED) return false;
  release();
  start_ = address_ = static_cast<char*>(block), size_ = mapped_ = bytes;
  return true;
}

void Arena::release() {
  if (mapped_) {
    munmap(start_, std::exchange(mapped_, 0));
  } else if (size_ < kHugePage) {
    std::free(start_);
  } else {
    munmap(start_, size_ + kHugePage);
  }
  start_ = address_ = nullptr, size_ = spare_since_ = 0;
}

Status scratch_failure() { return std::exchange(refusal, kFailed); }

}  // namespace collage

// Kernels ask in the same order each time, so the first free block soon has the right size.
void* collage_take_scratch(int, int, uint64_t bytes, int, int bits) {
  using namespace collage;
  if (bytes / std::max(bits / 8, 1) > kMostElements) return refusal = too_large(), nullptr;
  Scratch* block = scratch.data();
  while (block != scratch.data() + scratch.size() && block->taken) ++block;
  if (block == scratch.data() + scratch.size()) block = &scratch.emplace_back();
  block->memory.trim(static_cast<int64_t>(bytes));
  char* address = block->memory.fit(static_cast<int64_t>(bytes));
  if (!address) refusal = no_memory();
  block->taken = address;
  return address;
}

int collage_give_scratch(int, int, void* address) {
  for (collage::Scratch& block : collage::scratch) {
    if (block.memory.address() == address) block.taken = false;
  }
  return 0;
}
