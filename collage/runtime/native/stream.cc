#include "stream.h"

#include <algorithm>
#include <cstring>

namespace collage {
namespace {

constexpr int64_t kSpareRows = 500;  // beyond twice those that a cache has when it is moved

void copy_rows(char* target, int64_t target_pitch, const char* source, int64_t source_pitch, int64_t count, int64_t bytes) {
  for (int64_t at = 0; bytes && at < count; ++at) std::memcpy(target + at * target_pitch, source + at * source_pitch, bytes);
}

}  // namespace

// The client's call, with the state added to its inputs and taken from its outputs.
class Stream::Step final : public Call {
 public:
  Step(Stream& stream, Call& client) : stream_(stream), module_(stream.module), client_(client) {
    inputs = client.inputs;
    fill();
    for (const Module::State& state : module_.states) has_past_ |= inputs[state.input].type != kAbsent;
    if (const int64_t flag = module_.past_flag; flag >= 0 && !inputs[flag].type) {
      inputs[flag] = {&has_past_, module_.past_flag_shape.first, static_cast<int32_t>(module_.past_flag_shape.size), kBool, nullptr};
    }
  }

  Status prepare(const Route& route, const Program& program, bool hosted) override {
    sizes[kLastSymbol] = stream_.last;
    for (int64_t at = 0; at < route.sources.size; ++at) {
      const Port& port = module_.inputs[route.sources[at]];
      if (port.state < 0 || given(port.state).type) continue;
      Kept& kept = stream_.kept[port.state];
      if (Status status = kept.type ? kOk : start(port, route.shapes[at])) return status;
      const int64_t most = hosted ? 0 : program.capacities[port.state], rows = most ? sizes[program.rows[port.state]] : 0;
      const int64_t capacity = most && rows <= kept.capacity ? kept.capacity : std::min(most, 2 * rows + kSpareRows);
      const Value past = kept.value();
      if (capacity && past.count(0, past.rank - 2) * capacity * past.shape[past.rank - 1] > kMostElements) return too_large();
      sizes[kFirstCapacity + port.state] = capacity;
      if (!stream_.set_capacity(port.state, capacity)) return no_memory();
      inputs[route.sources[at]] = kept.value();
    }
    return kOk;
  }

  Status place(int output, const Value& like, void** address) override {
    const int64_t state = module_.outputs[output].state;
    if (state < 0) return position_axis(output, like) < 0 ? client_.place(output, like, address) : kOk;
    *address = sizes[kFirstCapacity + state] ? stream_.spacious_[state].address() : stream_.spare(state, like.bytes());
    return *address ? kOk : no_memory();
  }

  Status take(int output, const Value& made) override {
    const int64_t state = module_.outputs[output].state;
    if (state >= 0) return keep(state, made);
    const int axis = position_axis(output, made);
    if (axis < 0) return client_.take(output, made);
    const int64_t count = made.count(0, axis), bytes = made.count(axis + 1, made.rank) * item_bytes(made.type);
    const int64_t pitch = made.shape[axis] * bytes;
    char* const cut = stream_.cut_.fit(count * bytes);
    if (!cut) return no_memory();
    copy_rows(cut, bytes, static_cast<const char*>(made.data) + pitch - bytes, pitch, count, bytes);
    std::vector<int64_t> shape(made.shape, made.shape + made.rank);
    shape[axis] = 1;
    return client_.take(output, {cut, shape.data(), made.rank, made.type, nullptr});
  }

  void retract() override { forget_blanks(), fill(), client_.retract(); }
  Status delegate(void* runner, const Route& route, Call& call) override { return client_.delegate(runner, route, call); }
  void pause() override { client_.pause(); }
  void resume() override { client_.resume(); }

  // The zeros that a first step starts from are no state until it has worked.
  void forget_blanks() {
    for (int64_t state : blanks_) stream_.kept[state] = {};
    blanks_.clear();
  }

 private:
  const Value& given(int64_t state) const { return client_.inputs[module_.states[state].input]; }

  void fill() {
    for (size_t at = 0; at < module_.states.size(); ++at) {
      inputs[module_.states[at].input] = given(at).type ? given(at) : stream_.kept[at].value();
    }
  }

  // Zeros, which are none if the value grows from nothing.
  Status start(const Port& port, const Route::Shape& shape) {
    if (shape.rank < 0) return fail(kBadInput, "The state %s is no tensor. Give it on the first call.", port.name);
    Kept& kept = stream_.kept[port.state];
    blanks_.push_back(port.state);
    kept.type = port.type;
    for (int64_t place : shape.places) kept.shape.push_back(std::max<int64_t>(sizes[place], 0));
    char* const zeros = stream_.spare(port.state, kept.value().bytes());
    if (!zeros) return no_memory();
    kept.data = std::memset(zeros, 0, kept.value().bytes());
    return kOk;
  }

  // -1 unless the output has to be cut.
  int position_axis(int output, const Value& value) const {
    const int axis = stream_.last ? module_.position_axes[output] : -1;
    return 0 <= axis && axis < value.rank && value.shape[axis] > 1 ? axis : -1;
  }

  Status keep(int64_t state, Value made) {
    const Kept& kept = stream_.kept[state];
    Kept& next = stream_.next_[state];
    const bool is_blank = !kept.type || std::count(blanks_.begin(), blanks_.end(), state);
    if (made.rank && !made.shape[0]) {  // a dummy, which means "as before"
      if (!given(state).type && !is_blank) return next = kept, kOk;
      if (given(state).type) made = given(state), made.object = made.data ? nullptr : made.object;
    }
    next.shape.assign(made.shape, made.shape + made.rank);
    next.data = made.data, next.type = made.type, next.capacity = 0, next.object = made.object;
    if (made.object) return kOk;
    if (made.data == kept.data) return next.capacity = kept.capacity, next.object = kept.object, next.frozen = kept.frozen, kOk;
    char* const spare = stream_.spare(state, made.bytes());
    if (!spare) return no_memory();
    if (spare != made.data && made.bytes()) std::memcpy(spare, made.data, made.bytes());
    return next.data = spare, kOk;
  }

  Stream& stream_;
  Module& module_;
  Call& client_;
  std::vector<int64_t> blanks_;
  bool has_past_ = false;
};

Stream::Stream(Module& module, bool last)
    : module(module), last(last), kept(module.states.size()), next_(kept.size()), spacious_(module.take_spare()), compact_(2 * kept.size()) {}

Stream::~Stream() { reset(), module.keep_spare(std::move(spacious_)); }

Status Stream::step(Call& client) {
  has_stepped_ = true;
  Step step(*this, client);
  const Status status = module.run(step, true);
  status ? step.forget_blanks() : kept.swap(next_);
  for (Kept& each : next_) each.object = nullptr, each.frozen = nullptr;
  return status;
}

void Stream::reset() {
  kept.assign(kept.size(), {}), prefix_ = nullptr;
  for (Arena& memory : spacious_) memory.unmap();
}

// Memory that the value is not in.
char* Stream::spare(int state, int64_t bytes) {
  return compact_[2 * state + (compact_[2 * state].address() == kept[state].data)].fit(bytes);
}

// Moves a value to memory with room for so many rows in each matrix, or with 0, for only its own.
bool Stream::set_capacity(int state, int64_t rows) {
  Kept& own = kept[state];
  if (rows == own.capacity) return true;
  Arena smaller;  // where it is until it has been copied
  if (rows && own.capacity) smaller.swap(spacious_[state]);
  const Value value = own.value();
  const int64_t used = value.shape[value.rank - 2], line = value.shape[value.rank - 1] * item_bytes(value.type);
  const int64_t count = value.count(0, value.rank - 2), pitch = (rows ? rows : used) * line;
  char* const memory = rows ? spacious_[state].fit(count * pitch) : spare(state, count * pitch);
  if (!memory && smaller.address()) smaller.swap(spacious_[state]);
  if (!memory) return false;
  copy_rows(memory, pitch, static_cast<const char*>(own.data), (own.capacity ? own.capacity : used) * line, count, used * line);
  own.data = memory, own.capacity = rows, own.object = nullptr, own.frozen = nullptr;
  return true;
}

}  // namespace collage
