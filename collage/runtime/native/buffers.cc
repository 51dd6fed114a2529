// Calls whose caches are at their full length, with only their first rows in use.
//
// GroupQueryAttention takes such a past, and gives a present of the same shape, which a client may
// bind to the same memory. To a program that is a shorter past, with rows to spare.
#include <algorithm>
#include <cstring>

#include "module.h"

namespace collage {
namespace {

class Buffered final : public Call {
 public:
  Buffered(const Module& module, Call& client, int64_t past, int64_t total)
      : module_(module), client_(client), past_(past), total_(total), caches_(module.states.size()) {
    inputs = client.inputs, in_place = true;
    for (int64_t state : module.buffers.states) {
      Cache& cache = caches_[state];
      Value& input = inputs[module.states[state].input];
      cache.given = input;
      cache.shape.assign(input.shape, input.shape + input.rank);
      cache.shape[input.rank - 2] = past;
      input.shape = cache.shape.data(), input.object = nullptr;
    }
  }

  Status prepare(const Route& route, const Program& program, bool hosted) override {
    for (int64_t state : module_.buffers.states) {
      Cache& cache = caches_[state];
      const Value& given = cache.given;
      void* address = nullptr;
      if (Status status = client_.place_over(module_.states[state].output, given, &address)) return status;
      if (!(cache.whole = address ? static_cast<char*>(address) : cache.spare.fit(given.bytes()))) return no_memory();
      if (cache.whole != given.data) cache.copy(cache.whole, cache.rows(), given.data, cache.rows(), past_), cache.clear_from(total_);
      const bool suits = !(reinterpret_cast<uintptr_t>(cache.whole) % (program.any_address ? 4 : kLine)) && given.count() <= kMostElements;
      const bool stays = !hosted && program.capacities[state] && suits;
      char* const past = stays ? cache.whole : cache.compact.fit(given.bytes() / cache.rows() * past_);
      if (!past) return no_memory();
      if (!stays) cache.copy(past, past_, given.data, cache.rows(), past_);
      inputs[module_.states[state].input].data = past;
      sizes[kFirstCapacity + state] = stays ? cache.rows() : 0;
    }
    return kOk;
  }

  Status place(int output, const Value& like, void** address) override {
    const int64_t state = module_.outputs[output].state;
    if (state < 0 || !caches_[state].whole) return client_.place(output, like, address);
    return *address = sizes[kFirstCapacity + state] ? caches_[state].whole : nullptr, kOk;
  }

  Status take(int output, const Value& made) override {
    const int64_t state = module_.outputs[output].state;
    if (state < 0 || !caches_[state].whole) return client_.take(output, made);
    const Cache& cache = caches_[state];
    if (made.data != cache.whole) cache.copy(cache.whole, cache.rows(), made.data, total_, total_);
    return client_.take(output, {cache.whole, cache.given.shape, made.rank, made.type, nullptr});
  }

  void retract() override { client_.retract(); }
  Status delegate(void* runner, const Route& route, Call& call) override { return client_.delegate(runner, route, call); }
  void pause() override { client_.pause(); }
  void resume() override { client_.resume(); }

 private:
  struct Cache {
    Value given{};
    std::vector<int64_t> shape;  // of the rows that are in use
    char* whole = nullptr;       // the present
    Arena spare, compact;

    int64_t rows() const { return given.shape[given.rank - 2]; }
    int64_t line() const { return given.shape[given.rank - 1] * item_bytes(given.type); }
    // The first `count` rows of each matrix, where the two have so many.
    void copy(char* target, int64_t target_rows, const void* source, int64_t source_rows, int64_t count) const {
      for (int64_t at = given.count(0, given.rank - 2); at--;) {
        std::memcpy(target + at * target_rows * line(), static_cast<const char*>(source) + at * source_rows * line(), count * line());
      }
    }
    void clear_from(int64_t row) const {
      for (int64_t at = given.count(0, given.rank - 2); at--;) std::memset(whole + (at * rows() + row) * line(), 0, (rows() - row) * line());
    }
  };

  const Module& module_;
  Call& client_;
  const int64_t past_, total_;
  std::vector<Cache> caches_;
};

// -1 if the input has no such axis.
int64_t size_at(const Call& call, List place) {
  const Value& value = call.inputs[place[0]];
  return value.type > kAbsent && place[1] < value.rank ? value.shape[place[1]] : -1;
}

}  // namespace

bool Module::has_buffers(const Call& call) const {
  if (!buffers.states.size) return false;
  const int64_t total = size_at(call, buffers.total), added = size_at(call, buffers.added);
  return 0 < added && added <= total && std::all_of(buffers.states.begin(), buffers.states.end(), [&](int64_t state) {
    const Value& value = call.inputs[states[state].input];
    return value.type > kAbsent && value.data && value.rank > 1 && value.shape[value.rank - 2] >= total;
  });
}

Status Module::run_in_buffers(Call& call, bool* guarded) {
  const int64_t total = size_at(call, buffers.total);
  Buffered shorter(*this, call, total - size_at(call, buffers.added), total);
  return run_whole(shorter, false, guarded);
}

}  // namespace collage
