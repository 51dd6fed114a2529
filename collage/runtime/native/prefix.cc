#include "prefix.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace collage {
namespace {

constexpr int64_t kCompared = 4096;  // bytes at a time

bool write_all(int file, const char* data, int64_t bytes, int64_t offset) {
  for (int64_t done; bytes; data += done, bytes -= done, offset += done) {
    if ((done = pwrite(file, data, bytes, offset)) <= 0) return false;
  }
  return true;
}

}  // namespace

bool Prefix::write(const std::vector<Matrices>& caches) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  std::vector<int64_t> offsets;
  for (const Matrices& cache : caches) offsets.push_back(bytes_), bytes_ += (cache.bytes() + page - 1) / page * page;
  if ((file_ = memfd_create("collage-prefix", MFD_CLOEXEC)) < 0 || ftruncate(file_, bytes_)) return false;
  void* const view = mmap(nullptr, bytes_, PROT_READ, MAP_SHARED, file_, 0);
  if (view == MAP_FAILED) return false;
  view_ = static_cast<char*>(view), caches_ = caches;
  for (size_t at = 0; at < caches.size(); ++at) {
    const Matrices& cache = caches[at];
    caches_[at].data = view_ + offsets[at];
    for (int64_t start = 0; start < cache.bytes(); start += cache.pitch) {
      if (!write_all(file_, cache.data + start, cache.used, offsets[at] + start)) return false;
    }
  }
  return true;
}

Prefix::~Prefix() {
  if (view_) munmap(view_, bytes_);
  if (file_ >= 0) close(file_);
}

bool Prefix::suits(const std::vector<Matrices>& caches, const std::vector<int64_t>& shared) const {
  for (size_t at = 0; at < caches.size(); ++at) {
    const Matrices& own = caches[at];
    if (own.count != caches_[at].count || own.pitch != caches_[at].pitch || own.used > shared[at] + shared[at] / 4) return false;
  }
  return true;
}

bool Prefix::map(int cache, Arena& memory) const { return memory.map(file_, caches_[cache].data - view_, caches_[cache].bytes()); }

// A step may write over earlier rows, as those of a padded batch do, so only a comparison can tell.
void Prefix::update(int cache, char* mapping, const Matrices& source, int64_t shared, bool certain) const {
  for (int64_t start = 0; start < source.bytes(); start += source.pitch) {
    for (int64_t at = start, end = start + shared; !certain && at < end; at += kCompared) {
      const int64_t bytes = std::min(kCompared, end - at);
      if (std::memcmp(source.data + at, caches_[cache].data + at, bytes)) std::memcpy(mapping + at, source.data + at, bytes);
    }
    std::memcpy(mapping + start + shared, source.data + start + shared, source.used - shared);
  }
}

}  // namespace collage
