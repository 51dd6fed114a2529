// The functions of model.h, as a client of the native module.
#include <algorithm>
#include <memory>

#include "loaded.h"
#include "model.h"
#include "stream.h"

namespace collage {
namespace {

constexpr int64_t kMostGiven = int64_t{1} << 40;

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
        sound = array.shape[axis] >= 0 && !__builtin_mul_overflow(count, array.shape[axis], &count) && count < kMostGiven;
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

struct MODEL_model {
  MODEL_model(const Level& level, int threads) : module(kTables, level, weights, threads) {}

  Weights weights{kTables};
  mutable Loaded module;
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

const char* MODEL_error(void) { return message(); }

const collage_port* MODEL_inputs(int* count) { return count && (*count = kTables.inputs.size), kTables.inputs.first; }

const collage_port* MODEL_outputs(int* count) { return count && (*count = kTables.outputs.size), kTables.outputs.first; }

int MODEL_load(const char* weights, int threads, MODEL_model** model) {
  if (!weights || !model || threads < 0) return refuse("a path, 0 or more threads, and a place for the model");
  *model = nullptr;
  const Level* level = best_level(kTables);
  if (!level) return COLLAGE_BAD_CPU;
  Loaded::start_pool(kTables);
  auto made = std::make_unique<MODEL_model>(*level, threads);
  Status status = made->weights.open(weights);
  if (!status) status = made->module.start();
  weights_failed = status == kFailed;
  if (!status) *model = made.release();
  return code_for(status);
}

void MODEL_free(MODEL_model* model) { delete model; }

int MODEL_threads(const MODEL_model* model) { return model ? model->module.threads : 0; }

int64_t MODEL_calls(const MODEL_model* model) { return model ? model->module.calls.load() : 0; }

int64_t MODEL_guarded_calls(const MODEL_model* model) { return model ? model->module.guarded_calls.load() : 0; }

int64_t MODEL_batched_calls(const MODEL_model* model) { return model ? model->module.stacked_calls() : 0; }

int MODEL_new_context(const MODEL_model* model, MODEL_context** context) {
  if (!model || !context) return refuse("a model, and a place for the context");
  return *context = new MODEL_context{model->module}, COLLAGE_OK;
}

void MODEL_free_context(MODEL_context* context) { delete context; }

int MODEL_run(MODEL_context* context, const collage_array* inputs, int input_count, collage_array* outputs, int output_count) {
  if (!context) return refuse("a context");
  if (int code = context->client.read(inputs, input_count, outputs, output_count)) return code;
  return context->client.finish(context->module.run(context->client), outputs);
}

int MODEL_new_stream(const MODEL_model* model, int last, MODEL_stream** stream) {
  if (!model || !stream) return refuse("a model, and a place for the stream");
  if (last && *model->module.no_positions) return refuse(COLLAGE_BAD_ARGUMENT, "%s", model->module.no_positions);
  return *stream = new MODEL_stream{{model->module, last != 0}}, COLLAGE_OK;
}

void MODEL_free_stream(MODEL_stream* stream) { delete stream; }

int MODEL_step(MODEL_stream* stream, const collage_array* inputs, int input_count, collage_array* outputs, int output_count) {
  if (!stream) return refuse("a stream");
  if (int code = stream->client.read(inputs, input_count, outputs, output_count)) return code;
  return stream->client.finish(stream->stream.step(stream->client), outputs);
}

void MODEL_reset(MODEL_stream* stream) { stream ? stream->stream.reset() : void(); }

int MODEL_rewind(MODEL_stream* stream, int64_t count) { return stream ? code_for(stream->stream.rewind(count)) : refuse("a stream"); }

int MODEL_fork(MODEL_stream* stream, MODEL_stream** other) {
  if (!stream || !other) return refuse("a stream, and a place for the other");
  std::unique_ptr<MODEL_stream> made(new MODEL_stream{{stream->stream.module, stream->stream.last}});
  const Status status = stream->stream.fork(made->stream);
  return *other = status ? nullptr : made.release(), code_for(status);
}
}
