// Going back in a stream, and going on from one in two ways.
#include <algorithm>
#include <cstring>

#include "stream.h"

namespace collage {
namespace {

// Less is copied sooner than its pages are mapped: in all, and of each matrix.
constexpr int64_t kWorthSharing = 1 << 20, kWorthSharingEach = 16 << 10;

// Of a cache, with or without rows to spare.
Matrices matrices_of(const Stream::Kept& kept) {
  const Value value = kept.value();
  const int64_t rows = value.shape[value.rank - 2], line = value.shape[value.rank - 1] * item_bytes(value.type);
  return {static_cast<const char*>(kept.data), value.count(0, value.rank - 2), (kept.capacity ? kept.capacity : rows) * line, rows * line};
}

}  // namespace

Status Stream::rewind(int64_t count) {
  if (count < 0) return fail(kBadInput, "A stream cannot forget %ld positions. Give 0 or more.", count);
  if (!count) return kOk;
  std::vector<int> caches;
  int64_t length = INT64_MAX;
  for (size_t at = 0; at < kept.size(); ++at) {
    const Module::State& state = module.states[at];
    if (state.course == Module::State::kStays) continue;
    if (state.course != Module::State::kGrows) {
      return fail(kBadInput, "The state %s is no cache that each step only adds rows to, so it cannot be rewound. Keep a fork from before, and go on from that.",
                  module.inputs[state.input].name);
    }
    if (kept[at].type && !kept[at].data) return kMismatch;
    caches.push_back(at), length = std::min(length, kept[at].type ? kept[at].shape.end()[-2] : 0);
  }
  if (caches.empty()) length = 0;
  if (count > length) return fail(kBadInput, "The stream has %ld positions, so it cannot forget %ld.", length, count);
  if (count == length && module.past_flag >= 0) return reset(), kOk;  // its first step is another branch
  for (int at : caches) {
    if (!kept[at].capacity && !spare(at, kept[at].value().bytes())) return no_memory();
  }
  for (int at : caches) {
    Kept& own = kept[at];
    const int64_t rows = own.shape.end()[-2];
    own.shape.end()[-2] -= count;
    if (!own.capacity) own.capacity = rows, set_capacity(at, 0);  // as if the others were spare
    if (prefix_) shared_[at] = std::min(shared_[at], matrices_of(own).used);
  }
  return kOk;
}

Status Stream::fork(Stream& other) {
  std::vector<Matrices> caches(kept.size());
  int64_t worth = 0;
  for (size_t at = 0; at < kept.size(); ++at) {
    if (kept[at].capacity) caches[at] = matrices_of(kept[at]);
    worth += caches[at].used < kWorthSharingEach ? 0 : caches[at].count * caches[at].used;
  }
  if (worth < kWorthSharing) {
    prefix_ = nullptr;
  } else if (!prefix_ || !prefix_->suits(caches, shared_)) {
    share(caches);
  }
  for (size_t at = 0; at < kept.size(); ++at) {
    Kept& own = kept[at];
    if (own.type && !own.capacity && !own.object && !own.frozen) {  // nothing will write to it again
      own.frozen.make().swap(compact_[2 * at + (compact_[2 * at].address() != own.data)]);
    }
    other.kept[at] = own;
    if (!own.capacity) continue;
    const Matrices& cache = caches[at];
    Arena& memory = other.spacious_[at];
    if (prefix_ && prefix_->map(at, memory)) {
      prefix_->update(at, memory.address(), cache, std::min(shared_[at], cache.used), !has_stepped_);
    } else if (memory.fit(cache.bytes())) {
      for (int64_t start = 0; start < cache.bytes(); start += cache.pitch) std::memcpy(memory.address() + start, cache.data + start, cache.used);
    } else {
      return other.reset(), no_memory();
    }
    other.kept[at].data = memory.address();
  }
  other.prefix_ = prefix_, other.shared_ = shared_, other.has_stepped_ = has_stepped_;
  return kOk;
}

// Moves the caches to a new prefix, and gives their memory back.
void Stream::share(std::vector<Matrices>& caches) {
  if (!prefix_.make().write(caches)) return void(prefix_ = nullptr);
  shared_.clear(), has_stepped_ = false;
  for (size_t at = 0; at < kept.size(); ++at) {
    shared_.push_back(caches[at].used);
    if (kept[at].capacity && prefix_->map(at, spacious_[at])) kept[at].data = caches[at].data = spacious_[at].address();
  }
}

}  // namespace collage
