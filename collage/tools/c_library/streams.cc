// Streams, as runtime/stream.py has them.
#include <cstring>

#include "library.h"

namespace collage {
namespace {

using Shape = std::vector<int64_t>;

int64_t product(const int64_t* first, const int64_t* end) {
  int64_t count = 1;
  while (first != end) count *= *first++;
  return count;
}

// One value of the state. It moves between two pieces of memory, so that a failure loses nothing.
struct Kept {
  Arena memory[2];
  int side = 0;
  Shape shape;
  int64_t room = 0;  // the rows of each matrix in memory, or 0 if it has only its own
  bool is_set = false;

  char* data() const { return memory[side].address(); }
  char* spare(int64_t bytes) { return memory[!side].fit(bytes); }

  bool make_room(int64_t rows, int64_t item) {
    if (rows == room) return true;
    const int64_t own = shape.end()[-2], line = shape.back() * item;
    const int64_t count = product(shape.data(), shape.data() + shape.size() - 2);
    const int64_t before = (room ? room : own) * line, after = (rows ? rows : own) * line;
    char* into = spare(count * after);
    if (!into) return false;
    for (int64_t at = 0; at < count; ++at) std::memcpy(into + at * after, data() + at * before, own * line);
    side = !side, room = rows;
    return true;
  }

  bool start(const Shape& first, int64_t item) {
    const int64_t bytes = product(first.data(), first.data() + first.size()) * item;
    shape = first, room = 0;
    return memory[side].fit(bytes) && std::memset(data(), 0, bytes);
  }
};

}  // namespace
}  // namespace collage

using namespace collage;

struct MODEL_stream {
  MODEL_stream(const MODEL_model& model, bool last) : context(model), kept(kTables.states.size), last(last) {}
  int step(MODEL_context::Frame& frame, collage_array* outputs);
  int keep(const std::vector<void*>& places, collage_array* outputs);

  MODEL_context context;
  std::vector<Kept> kept;
  const bool last;
  bool has_past = false;
};

// Gives -1 if the call is not for this frame.
int MODEL_stream::step(MODEL_context::Frame& frame, collage_array* outputs) {
  const Program& program = *frame.program;
  Context& own = *frame.context;
  std::vector<void*> places(kTables.outputs.size);
  std::vector<Array*> arrays(kept.size());
  own.assume(frame.arrays.data());
  for (int at = 0; at < kTables.states.size; ++at) {
    const int input = kTables.states[at].input;
    const int place = std::find(program.inputs.begin(), program.inputs.end(), input) - program.inputs.begin();
    if (place == program.inputs.size) continue;
    if (!kept[at].is_set) {
      Shape shape;
      for (int64_t size : own.operands[own.inputs[place].operand].shape) shape.push_back(own.sizes[size]);
      if (!kept[at].start(shape, bytes_of(kTables.inputs[input].type))) return fail(COLLAGE_NO_MEMORY, "There is no memory left for the state.");
    }
    *(arrays[at] = &frame.arrays[place]) = {kept[at].data(), kept[at].shape.data(), static_cast<int64_t>(kept[at].shape.size())};
  }
  if (!own.accepts(frame.arrays.data())) return -1;
  for (int at = 0; at < kTables.states.size; ++at) {
    if (!arrays[at]) continue;
    const Room* room = std::find_if(program.rooms.begin(), program.rooms.end(), [&](const Room& each) { return each.state == at; });
    const int64_t rows = room == program.rooms.end() ? 0 : room->rows;
    if (!kept[at].make_room(rows, bytes_of(kTables.inputs[kTables.states[at].input].type))) {
      return fail(COLLAGE_NO_MEMORY, "There is no memory left for the state.");
    }
    arrays[at]->data = kept[at].data();
    if (rows) own.sizes[room->symbol] = rows, places[kTables.states[at].output] = kept[at].data();
  }
  if (program.last >= 0) own.sizes[program.last] = last;
  const int code = context.run(frame, places.data(), outputs);
  return code ? code : keep(places, outputs);
}

int MODEL_stream::keep(const std::vector<void*>& places, collage_array* outputs) {
  enum Way { kAsBefore, kInPlace, kCopied };
  std::vector<Way> ways(kept.size());
  for (int at = 0; at < kTables.states.size; ++at) {
    const collage_array& made = outputs[kTables.states[at].output];
    const int64_t bytes = product(made.shape, made.shape + made.rank) * bytes_of(made.type);
    const bool dummy = made.rank && !made.shape[0] && kept[at].is_set;
    ways[at] = dummy ? kAsBefore : places[kTables.states[at].output] || made.data == kept[at].data() ? kInPlace : kCopied;
    if (ways[at] != kCopied) continue;
    char* into = kept[at].spare(bytes);
    if (!into) return fail(COLLAGE_NO_MEMORY, "There is no memory left for the state.");
    std::memcpy(into, made.data, bytes);
  }
  for (int at = 0; at < kTables.states.size; ++at) {
    collage_array& made = outputs[kTables.states[at].output];
    if (ways[at] == kCopied) kept[at].side = !kept[at].side, kept[at].room = 0;
    if (ways[at] != kAsBefore) kept[at].shape.assign(made.shape, made.shape + made.rank);
    kept[at].is_set = true, made = {};
  }
  has_past = true;
  return COLLAGE_OK;
}

extern "C" {

int MODEL_new_stream(const MODEL_model* model, int last, MODEL_stream** stream) {
  if (!model || !stream) return fail(COLLAGE_BAD_ARGUMENT, "Give a model, and a place for the stream.");
  *stream = new MODEL_stream(*model, last);
  return COLLAGE_OK;
}

void MODEL_free_stream(MODEL_stream* stream) { delete stream; }

void MODEL_reset(MODEL_stream* stream) {
  if (!stream) return;
  for (Kept& each : stream->kept) each.is_set = false;
  stream->has_past = false;
}

int MODEL_step(MODEL_stream* stream, const collage_array* inputs, int input_count, collage_array* outputs, int output_count) {
  if (!stream) return fail(COLLAGE_BAD_ARGUMENT, "Give a stream.");
  MODEL_context& context = stream->context;
  if (int code = context.take(inputs, input_count, outputs, output_count, true)) return code;
  if (const int flag = kTables.uses_cache; flag >= 0 && !context.given[flag].type) {
    context.given[flag] = {&stream->has_past, kTables.inputs[flag].shape, kTables.inputs[flag].rank, COLLAGE_BOOL};
  }
  for (int at = 0; at < kTables.states.size; ++at) {
    const Kept& kept = stream->kept[at];
    const int input = kTables.states[at].input;
    if (kept.is_set) context.given[input] = {kept.data(), kept.shape.data(), static_cast<int>(kept.shape.size()), kTables.inputs[input].type};
  }
  for (MODEL_context::Frame& frame : context.frames) {
    if (!context.routes(frame)) continue;
    if (const int code = stream->step(frame, outputs); code >= 0) return context.counted(code);
  }
  return context.unfit();
}
}
