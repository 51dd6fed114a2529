// The functions of model.h, as a client of the native module.
#include <sys/auxv.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <algorithm>
#include <list>
#include <memory>

#include "machine.h"
#include "stream.h"
#include "weights.h"

namespace collage {
namespace {

constexpr int64_t kMostElements = int64_t{1} << 40;
// Set where a call fails to read weights, since a kernel's failure has the same status.
thread_local bool weights_failed;

template <class... Arguments>
int refuse(int code, const char* format, Arguments... arguments) {
  return std::snprintf(message(), kMessageBytes, format, arguments...), code;
}

int refuse(const char* wanted) { return refuse(COLLAGE_BAD_ARGUMENT, "Give %s.", wanted); }

int code_for(Status status) {
  if (status == kFailed && !*message()) status = no_memory();  // a kernel gives no error when it gets no scratch
  if (status == kNoMemory) return COLLAGE_NO_MEMORY;
  return std::exchange(weights_failed, false) ? COLLAGE_BAD_WEIGHTS : status ? COLLAGE_BAD_INPUT : COLLAGE_OK;
}

bool has(const Feature& feature) {
#if defined(__x86_64__)
  unsigned words[4], saved = 0, high;
  if (feature.saved && __get_cpuid(1, words, words + 1, words + 2, words + 3) && words[2] & bit_OSXSAVE) {
    asm volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  }
  return (saved & feature.saved) == feature.saved &&
         __get_cpuid_count(feature.leaf, feature.subleaf, words, words + 1, words + 2, words + 3) &&
         words[feature.word] >> feature.bit & 1;
#else
  return getauxval(AT_HWCAP) >> feature.bit & 1;
#endif
}

const char* lacking(const Level& level) {
  const Feature* feature = std::find_if_not(level.needs.begin(), level.needs.end(), has);
  return feature == level.needs.end() ? nullptr : feature->name;
}

// Its outputs are in its own memory, and last until the next call that it makes.
class Client final : public Call {
 public:
  // That the arrays are well formed. Whether they fit is for the module to say.
  int read(const collage_array* given, int input_count, collage_array* outputs, int output_count) {
    if (input_count != kTables.inputs.size || output_count != kTables.outputs.size || (input_count && !given) || !outputs) {
      return refuse(COLLAGE_BAD_ARGUMENT, "The model has %d inputs and %d outputs.", kTables.inputs.size, kTables.outputs.size);
    }
    inputs.assign(input_count, {});
    for (int at = 0; at < input_count; ++at) {
      const collage_array& array = given[at];
      const collage_port& port = kTables.inputs[at];
      if (!array.type) continue;
      bool sound = array.type == port.type && array.rank == port.rank && (array.shape || !array.rank);
      int64_t count = 1;
      for (int axis = 0; sound && axis < array.rank; ++axis) {
        sound = array.shape[axis] >= 0 && !__builtin_mul_overflow(count, array.shape[axis], &count) && count < kMostElements;
      }
      if (!sound) return refuse(COLLAGE_BAD_INPUT, "Input '%s' must be %s.", port.name, port.description);
      if (count && !array.data) return refuse(COLLAGE_BAD_ARGUMENT, "Input '%s' has no data.", port.name);
      inputs[at] = {array.data, array.shape, array.rank, array.type, nullptr};
    }
    for (Output& output : outputs_) {
      auto is_read = [&](const Value& input) {
        const Side& side = output.sides[output.side];
        return input.overlaps(side.memory.address(), side.memory.size()) ||
               Value{input.shape, nullptr, 0, kInt64}.overlaps(side.shape.data(), side.shape.size() * sizeof(int64_t));
      };
      output.side ^= std::any_of(inputs.begin(), inputs.end(), is_read), output.made = {};
    }
    return COLLAGE_OK;
  }

  int finish(Status status, collage_array* outputs) const {
    for (size_t at = 0; !status && at < outputs_.size(); ++at) outputs[at] = outputs_[at].made;
    return code_for(status);
  }

  Status place(int output, const Value& like, void** address) override {
    return (*address = outputs_[output].sides[outputs_[output].side].memory.fit(like.bytes())) ? kOk : no_memory();
  }

  Status take(int output, const Value& made) override {
    void* address;
    if (Status status = place(output, made, &address)) return status;
    if (address != made.data && made.bytes()) std::memcpy(address, made.data, made.bytes());
    std::vector<int64_t>& shape = outputs_[output].sides[outputs_[output].side].shape;
    shape.assign(made.shape, made.shape + made.rank);
    return outputs_[output].made = {address, shape.data(), made.rank, made.type}, kOk;
  }

 private:
  struct Side {
    Arena memory;
    std::vector<int64_t> shape;
  };
  // It moves to its other side when a call reads what the one before has left here.
  struct Output {
    Side sides[2];
    int side = 0;
    collage_array made;
  };

  std::vector<Output> outputs_ = std::vector<Output>(kTables.outputs.size);
};

}  // namespace
}  // namespace collage

using namespace collage;

struct MODEL_model final : Module {
  MODEL_model(const Level& level, int threads) : Module(level.table), level(level), threads(threads) {}

  Status start(const char* path) {
    Status status = weights.open(path);
    for (const Default& usual : kTables.defaults) {
      if (!status) status = weights.load(usual.weight);
      if (!status) defaults[usual.input] = {weights.address(usual.weight), usual.shape.first, usual.shape.size, kTables.inputs[usual.input].type};
    }
    for (const Code& code : level.programs) {
      for (int number : code.weights) status = status || code.is_reserve ? status : weights.load(number);
    }
    if (!status) status = weights.check_the_rest();
    return weights_failed = status == kFailed, status;
  }

  Status make_seat(int64_t program, Seat* seat) override {
    Locked locked(lock);
    const Code& code = level.programs[program];
    std::vector<void*> addresses;
    for (int number : code.weights) {
      if (Status status = weights.load(number)) return weights_failed = true, status;
      addresses.push_back(weights.address(number));
    }
    Context& context = contexts.emplace_back(code.table, addresses.data(), nullptr);
    context.threads = threads;
    for (int at = 0; at < code.kernels.size; ++at) context.instructions[at].function = {code.kernels[at], nullptr};
    return *seat = {&context, nullptr}, kOk;
  }

  const Level& level;
  const int threads;
  Weights weights;
  std::list<Context> contexts;
  pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
};

struct MODEL_context {
  Module& module;
  Client client;
};

struct MODEL_stream {
  Stream stream;
  Client client;
};

extern "C" {

// All that the kernels ask of TVM's runtime.
auto __TVMBackendParallelLaunch = collage_launch;
auto __TVMBackendAllocWorkspace = collage_take_scratch;
auto __TVMBackendFreeWorkspace = collage_give_scratch;

void TVMFFIErrorSetRaisedFromCStr(const char*, const char* text) { fail(kFailed, "%s", text); }

void TVMFFIErrorSetRaisedFromCStrParts(const char*, const char** parts, int32_t count) {
  std::string text;
  for (int at = 0; at < count; ++at) text += parts[at] ? parts[at] : "";
  fail(kFailed, "%s", text.c_str());
}

const char* MODEL_error(void) { return message(); }

const collage_port* MODEL_inputs(int* count) { return count && (*count = kTables.inputs.size), kTables.inputs.first; }

const collage_port* MODEL_outputs(int* count) { return count && (*count = kTables.outputs.size), kTables.outputs.first; }

int MODEL_load(const char* weights, int threads, MODEL_model** model) {
  if (!weights || !model || threads < 0) return refuse("a path, 0 or more threads, and a place for the model");
  *model = nullptr;
  const Level& level = *std::find_if_not(kTables.levels.begin(), kTables.levels.end() - 1, lacking);
  if (const char* name = lacking(level)) {
    return refuse(COLLAGE_BAD_CPU, "The kernels need %s, which this CPU lacks. Optimize with a lower --cpu.", name);
  }
  const Limits most = limits();
  collage_start(most.cores);
  auto made = std::make_unique<MODEL_model>(level, threads ? std::min<int>(threads, most.threads) : std::min<int>(kTables.threads, most.cores));
  const Status status = made->start(weights);
  if (!status) *model = made.release();
  return code_for(status);
}

void MODEL_free(MODEL_model* model) { delete model; }

int MODEL_threads(const MODEL_model* model) { return model ? model->threads : 0; }

int64_t MODEL_calls(const MODEL_model* model) { return model ? model->calls.load() : 0; }

int64_t MODEL_guarded_calls(const MODEL_model* model) { return model ? model->guarded_calls.load() : 0; }

int MODEL_new_context(const MODEL_model* model, MODEL_context** context) {
  if (!model || !context) return refuse("a model, and a place for the context");
  return *context = new MODEL_context{*const_cast<MODEL_model*>(model)}, COLLAGE_OK;
}

void MODEL_free_context(MODEL_context* context) { delete context; }

int MODEL_run(MODEL_context* context, const collage_array* inputs, int input_count, collage_array* outputs, int output_count) {
  if (!context) return refuse("a context");
  if (int code = context->client.read(inputs, input_count, outputs, output_count)) return code;
  return context->client.finish(context->module.run(context->client), outputs);
}

int MODEL_new_stream(const MODEL_model* model, int last, MODEL_stream** stream) {
  if (!model || !stream) return refuse("a model, and a place for the stream");
  if (last && *model->no_positions) return refuse(COLLAGE_BAD_ARGUMENT, "%s", model->no_positions);
  return *stream = new MODEL_stream{{*const_cast<MODEL_model*>(model), last != 0}}, COLLAGE_OK;
}

void MODEL_free_stream(MODEL_stream* stream) { delete stream; }

int MODEL_step(MODEL_stream* stream, const collage_array* inputs, int input_count, collage_array* outputs, int output_count) {
  if (!stream) return refuse("a stream");
  if (int code = stream->client.read(inputs, input_count, outputs, output_count)) return code;
  return stream->client.finish(stream->stream.step(stream->client), outputs);
}

void MODEL_reset(MODEL_stream* stream) { stream ? stream->stream.reset() : void(); }
}
