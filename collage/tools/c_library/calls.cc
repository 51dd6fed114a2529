// Contexts, and running one call.
#include <cstring>

#include "library.h"

namespace collage {
namespace {

constexpr int64_t kMostElements = int64_t{1} << 40;

int check(const collage_array& tensor, const collage_port& port) {
  bool fits = tensor.type == port.type && tensor.rank == port.rank && (tensor.shape || !tensor.rank);
  int64_t count = 1;
  for (int axis = 0; fits && axis < port.rank; ++axis) {
    const int64_t size = tensor.shape[axis];
    fits = (port.shape[axis] < 0 ? size >= 0 : size == port.shape[axis]) &&
           !__builtin_mul_overflow(count, size, &count) && count < kMostElements;
  }
  if (!fits) return fail(COLLAGE_BAD_INPUT, "Input '%s' must be %s.", port.name, port.description);
  return count && !tensor.data ? fail(COLLAGE_BAD_ARGUMENT, "Input '%s' has no data.", port.name) : COLLAGE_OK;
}

bool takes(const Choice& choice, const collage_array& tensor) {
  if (!tensor.type) return false;
  int64_t value = 0;
  const int spare = 64 - 8 * bytes_of(tensor.type);
  std::memcpy(&value, tensor.data, bytes_of(tensor.type));
  if (tensor.type == COLLAGE_INT8 || tensor.type == COLLAGE_INT16 || tensor.type == COLLAGE_INT32) {
    value = static_cast<int64_t>(static_cast<uint64_t>(value) << spare) >> spare;
  }
  return (std::find(choice.values.begin(), choice.values.end(), value) != choice.values.end()) != choice.others;
}

}  // namespace

int64_t bytes_of(int type) { return "?\4\1\1\2\2\4\10?\1\2\10\4\10"[type]; }

}  // namespace collage

using namespace collage;

MODEL_context::MODEL_context(const MODEL_model& model) : model(model) {
  for (const Program& program : kTables.programs) {
    if (program.level != model.level) continue;
    std::vector<void*> weights;
    for (int64_t offset : program.weights) weights.push_back(model.weights.address() + offset);
    auto context = std::make_unique<Context>(program.table.first, weights.data(), nullptr);
    context->threads = model.threads;
    for (int at = 0; at < program.kernels.size; ++at) context->instructions[at].function = {program.kernels[at], nullptr};
    frames.push_back({&program, std::move(context), std::vector<Array>(program.inputs.size)});
  }
}

int MODEL_context::take(const collage_array* inputs, int input_count, const collage_array* outputs, int output_count, bool keeps) {
  if (input_count != kTables.inputs.size || output_count != kTables.outputs.size || (input_count && !inputs) || !outputs) {
    return fail(COLLAGE_BAD_ARGUMENT, "The model has %d inputs and %d outputs.", kTables.inputs.size, kTables.outputs.size);
  }
  guarded = false;
  given.assign(inputs, inputs + input_count);
  for (const Default& usual : kTables.defaults) {
    if (given[usual.input].type) continue;
    given[usual.input] = {model.weights.address() + usual.offset, usual.shape.first, usual.shape.size, kTables.inputs[usual.input].type};
  }
  for (int at = 0; at < input_count; ++at) {
    const collage_port& port = kTables.inputs[at];
    if (keeps && port.is_state && given[at].type) return fail(COLLAGE_BAD_INPUT, "The stream keeps '%s'. Give it no type.", port.name);
    if (keeps && !given[at].type && (port.is_state || at == kTables.uses_cache)) continue;
    if (int code = check(given[at], port)) return code;
  }
  return COLLAGE_OK;
}

bool MODEL_context::routes(Frame& frame) const {
  for (const Choice& choice : frame.program->when) {
    if (!takes(choice, given[choice.input])) return false;
  }
  for (int at = 0; at < frame.program->inputs.size; ++at) {
    const collage_array& tensor = given[frame.program->inputs[at]];
    frame.arrays[at] = {tensor.data, tensor.shape, tensor.type ? tensor.rank : -1};
  }
  return true;
}

int MODEL_context::unfit() const {
  return fail(COLLAGE_BAD_INPUT, "The inputs' sizes disagree or are outside the ranges (%s), an index is outside its table, "
              "or the call takes a branch that was not placed.", frames[0].program->ranges);
}

int MODEL_context::counted(int code) const {
  if (!code) ++model.calls, model.guarded_calls += guarded;
  return code;
}

int MODEL_context::run(Frame& frame, void* const* places, collage_array* outputs) {
  Context& context = *frame.context;
  Status status = context.begin(frame.arrays.data());
  for (int at = 0; !status && places && at < kTables.outputs.size; ++at) {
    if (context.can_redirect(at)) context.redirect(at, places[at]);
  }
  fail(0, "%s", "");
  if (!status) status = context.run(0, context.instructions.size());
  if (status == kGuardFailed) return guarded = true, -1;
  if (status == kTooSmall || status == kTooLarge) return fail(COLLAGE_BAD_INPUT, "The inputs are too small or too large for the model.");
  if (status == kStepFailed && *MODEL_error()) return COLLAGE_BAD_INPUT;
  if (status) return fail(COLLAGE_NO_MEMORY, "There is no memory left for this call's values.");
  for (int at = 0; at < kTables.outputs.size; ++at) {
    const DLTensor& tensor = context.operands[context.outputs[at].operand].tensor;
    outputs[at] = {tensor.data, tensor.shape, tensor.ndim, kTables.outputs[at].type};
  }
  return COLLAGE_OK;
}

extern "C" {

int MODEL_new_context(const MODEL_model* model, MODEL_context** context) {
  if (!model || !context) return fail(COLLAGE_BAD_ARGUMENT, "Give a model, and a place for the context.");
  *context = new MODEL_context(*model);
  return COLLAGE_OK;
}

void MODEL_free_context(MODEL_context* context) { delete context; }

int MODEL_run(MODEL_context* context, const collage_array* inputs, int input_count, collage_array* outputs, int output_count) {
  if (!context) return fail(COLLAGE_BAD_ARGUMENT, "Give a context.");
  if (int code = context->take(inputs, input_count, outputs, output_count, false)) return code;
  for (MODEL_context::Frame& frame : context->frames) {
    if (!context->routes(frame) || !frame.context->accepts(frame.arrays.data())) continue;
    if (const int code = context->run(frame, nullptr, outputs); code >= 0) return context->counted(code);
  }
  return context->unfit();
}
}
