#include "context.h"

#include <algorithm>
#include <cstring>

namespace collage {
namespace {

// A smaller input is copied to an aligned address even if its readers take any.
constexpr int64_t kWorthNotCopying = 1 << 20;
constexpr int kCpu = 1;  // DLPack's number

bool is_aligned(const void* address, int64_t bytes) { return !(reinterpret_cast<uintptr_t>(address) % bytes); }

int64_t element_bytes(const Tensor& tensor) { return (tensor.bits + 7) / 8; }

}  // namespace

Context::Context(const int64_t* table, void* const* weights, const OpenMp* team) {
  Reader in{table};
  if (team) openmp = &(openmp_ = *team);
  threads = in.number(), shared = in.number();
  const int32_t device_type = in.number(), device_index = in.number();
  on_host_ = device_type == kCpu, alignment_ = in.number(), inputs_ = in.number();
  formulas_.read(in);
  evaluated_.assign(formulas_.symbols, 0), sizes.assign(formulas_.count(), 0);
  size_t ranks = 0, count = 0;
  in.each(operands, [&](Operand& operand) {
    operand = {in.number(), in.number(), in.number(), in.number(), in.list()};
    operand.tensor = {operand.kind == Operand::kWeight ? weights[operand.index] : nullptr, device_type, device_index};
    ranks += operand.tensor.rank = operand.shape.size;
    operand.tensor.code = in.number(), operand.tensor.bits = in.number(), operand.tensor.lanes = 1;
    operand.varies = in.number();
  });
  in.each(blocks_, [&](Block& block) { block = {in.number(), in.number(), in.list(), in.list()}; });
  in.each(segments_, [&](Segment& segment) { segment.operands = in.list(), segment.blocks = in.list(); });
  in.each(instructions, [&](Instruction& step) {
    step = {in.list(), in.number(), in.number(), in.number(), in.number(), in.number()};
    count += step.operands.size;
  });
  in.each(outputs_, [&](Output& output) {
    output = {in.number(), in.number()};
    if (operands[output.operand].kind == Operand::kBlock) blocks_[operands[output.operand].index].is_output = true;
  });
  for (int64_t left = in.number(); left--;) {
    Instruction& step = instructions[in.number()];
    step.rows = {in.number(), in.number(), in.number(), in.list()};
    for (int64_t at : step.operands) {
      if (operands[at].kind == Operand::kBlock) blocks_[operands[at].index].stacked = true;
    }
  }

  dimensions_.assign(2 * ranks + 1, 0);
  int64_t* dimension = dimensions_.data();
  for (Operand& operand : operands) {
    operand.tensor.shape = dimension, operand.tensor.strides = dimension + operand.shape.size;
    dimension += 2 * operand.shape.size;
  }
  arguments_ = std::vector<Argument>(count);
  Argument* argument = arguments_.data();
  for (Instruction& step : instructions) {
    step.arguments = argument;
    for (int64_t operand : step.operands) {
      argument->kind = operands[operand].kind == Operand::kSize ? Argument::kInteger : Argument::kTensor;
      argument++->tensor = &operands[operand].tensor;
    }
  }
  evaluate();
  for (Operand& operand : operands) {  // a jump may pass over the segment that first has a weight
    if (operand.kind == Operand::kWeight) shape(operand);
  }
}

void Context::evaluate() {
  if (version_ && std::equal(evaluated_.begin(), evaluated_.end(), sizes.begin())) return;
  std::copy_n(sizes.begin(), evaluated_.size(), evaluated_.begin());
  formulas_.evaluate(sizes.data());
  ++version_;
}

Status Context::shape(Operand& operand) {
  int64_t count = 1;
  bool overflows = false;
  for (int64_t axis = operand.shape.size; axis--;) {
    const int64_t size = operand.tensor.shape[axis] = sizes[operand.shape[axis]];
    operand.tensor.strides[axis] = count;
    if (size < 0) return fail(kOutOfRange, "The inputs are too small for one of the model's windows.");
    overflows |= __builtin_mul_overflow(count, size, &count);
  }
  if (overflows || (operand.varies && count > kMostElements)) return too_large();
  operand.bytes = count * element_bytes(operand.tensor);
  return kOk;
}

Status Context::measure(int64_t number, int64_t* total) {
  const Segment& segment = segments_[number];
  for (int64_t at : segment.operands) {
    if (operands[at].kind == Operand::kSize) continue;
    if (Status status = shape(operands[at])) return status;
  }
  // Even an empty tensor gets an address of its own, which TensorRT wants.
  auto end = [&](const Block& block) {
    const int64_t bytes = operands[block.operands[0]].bytes;
    return block.offset + (bytes ? (bytes - 1) / alignment_ + 1 : 1) * alignment_;
  };
  *total = 0;
  for (int64_t at : segment.blocks) {
    Block& block = blocks_[at];
    block.offset = 0;
    for (int64_t below : block.above) block.offset = std::max(block.offset, end(blocks_[below]));
    *total = std::max(*total, end(block));
  }
  return kOk;
}

void Context::point(Operand& operand) {
  const Block& block = blocks_[operand.index];
  const uintptr_t start = block.outside ? reinterpret_cast<uintptr_t>(block.outside)
                                        : reinterpret_cast<uintptr_t>(segments_[block.segment].base) + block.offset;
  operand.tensor.data = reinterpret_cast<void*>(start + sizes[operand.offset] * element_bytes(operand.tensor));
}

// Has a block be at `address`, or with null, in its segment's memory.
void Context::lend(Block& block, const void* address) {
  block.outside = static_cast<char*>(const_cast<void*>(address));
  for (int64_t at : block.operands) point(operands[at]);
}

void Context::place(Segment& segment, char* base) {
  segment.base = base, segment.version = version_;
  for (int64_t at : segment.blocks) lend(blocks_[at], blocks_[at].outside);
  if (&segment == segments_.data()) return;
  for (int64_t at : segment.operands) {  // a view of an earlier block may start at a size that is known only now
    if (operands[at].kind == Operand::kBlock) point(operands[at]);
  }
}

Status Context::plan(int64_t number) {
  Segment& segment = segments_[number];
  evaluate();
  if (segment.version == version_ && !segment.memory.trim(segment.bytes)) return kOk;
  segment.version = 0;
  if (Status status = measure(number, &segment.bytes)) return status;
  segment.memory.trim(segment.bytes);
  char* base = segment.memory.fit(segment.bytes);
  if (!base) return no_memory();
  place(segment, base);
  return kOk;
}

Status Context::lay_out(char* base, int64_t* bytes) {
  evaluate();
  if (Status status = measure(0, bytes)) return status;
  place(segments_[0], base);
  return kOk;
}

// Each is read where it lies, or else copied.
Status Context::read_inputs(const Call& call, const int64_t* sources) {
  for (int64_t at = 0; at < inputs_; ++at) {
    const Operand& operand = operands[at];
    const Value& given = call.inputs[sources ? sources[at] : at];
    if (operand.kind != Operand::kBlock) continue;
    if (given.type != operand.type || !std::equal(given.shape, given.shape + given.rank, operand.tensor.shape, operand.tensor.strides)) {
      return fail(kBadInput, "The inputs do not have the program's types and shapes.");
    }
    Block& block = blocks_[operand.index];
    const bool loose = block.any_address && (call.in_place || operand.bytes >= kWorthNotCopying);
    const bool readable = operand.bytes && is_aligned(given.data, loose ? element_bytes(operand.tensor) : kLine);
    lend(block, readable ? given.data : nullptr);
    if (operand.bytes && !readable) std::memcpy(operand.tensor.data, given.data, operand.bytes);
  }
  return kOk;
}

Status Context::place_outputs(Call& call) {
  for (size_t at = 0; at < outputs_.size(); ++at) {
    if (!outputs_[at].placeable) continue;
    Operand& operand = operands[outputs_[at].operand];
    Block& block = blocks_[operand.index];
    Operand& whole = operands[block.operands[0]];
    const bool known = &operand - operands.data() < segments_[0].operands.size || (!shape(operand) && !shape(whole));
    void* address = nullptr;
    if (known && operand.bytes == whole.bytes) {
      if (Status status = call.place(at, operand.value(), &address)) return status;
    }
    auto is_input = [&](const Value& input) { return input.data == address; };
    const bool continues = call.in_place && std::any_of(call.inputs.begin(), call.inputs.end(), is_input);
    lend(block, continues || is_aligned(address, kLine) ? address : nullptr);
  }
  return kOk;
}

Status Context::give_outputs(Call& call) {
  Status status = kOk;
  for (size_t at = 0; !status && at < outputs_.size(); ++at) {
    const Operand& operand = operands[outputs_[at].operand];
    if (operand.kind != Operand::kCell) status = call.take(at, operand.value());
  }
  return status;
}

Status Context::perform(const Instruction& step, int64_t* result) {
  Argument* const arguments = step.arguments;
  for (int64_t at = 0; at < step.operands.size; ++at) {
    if (arguments[at].kind == Argument::kInteger) arguments[at].integer = sizes[operands[step.operands[at]].shape[0]];
  }
  if (step.action == Instruction::kCall) {
    Argument given{};
    if (step.function.entry(step.function.self, arguments, step.operands.size, &given)) return scratch_failure();
    return *result = given.integer, kOk;
  }
  const Operand& source = operands[step.operands[0]];
  if (step.action == Instruction::kCopy) {
    const Operand& target = operands[step.operands[1]];
    if (source.bytes != target.bytes) return fail(kOutOfRange, "A value has an unforeseen shape.");
    if (source.bytes) std::memmove(target.tensor.data, source.tensor.data, source.bytes);
  } else if (step.action == Instruction::kEnds) {
    const int64_t run = arguments[2].integer * element_bytes(source.tensor), end = arguments[3].integer * element_bytes(source.tensor);
    char* target = static_cast<char*>(operands[step.operands[1]].tensor.data);
    for (int64_t at = run; run && at <= source.bytes; at += run, target += end) {
      std::memcpy(target, static_cast<const char*>(source.tensor.data) + at - end, end);
    }
  } else if (source.kind == Operand::kSize) {
    *result = arguments[0].integer;
  } else {
    *result = step.operands.size > 1 ? source.tensor.shape[arguments[1].integer] : source.value().extremes().second;
  }
  return kOk;
}

// Acts on an instruction's result, unless that is a jump.
Status Context::conclude(const Instruction& step, int64_t result) {
  if (step.result == Instruction::kGuard && result) return fail(kGuardFailed, "A guard failed on these values.");
  if (step.result == Instruction::kMargin && result < 0) {
    return fail(kOutOfRange, "One of the model's operators has no kernel for the sizes that reach it.");
  }
  if (step.result == Instruction::kSize) {
    if (result < 0 || result > sizes[step.most]) {
      return fail(kOutOfRange, "A size found at run time is %ld, outside 0..%ld.", result, sizes[step.most]);
    }
    sizes[step.target] = result;
    evaluate();
  }
  return kOk;
}

Status Context::advance(int64_t* at, int64_t first, int64_t last, const std::atomic<uint32_t>* stop) {
  Caller caller(on_host_ ? threads : 1, openmp, shared);
  message()[0] = 0;
  while (first <= *at && *at < last) {
    const Instruction& step = instructions[(*at)++];
    int64_t result = 0;
    if (Status status = step.starts < 0 ? kOk : plan(step.starts)) return status;
    if (Status status = perform(step, &result)) return status;
    if (Status status = conclude(step, result)) return status;
    if (step.result == Instruction::kJump && result <= 0) *at = step.target;
    if (stop && stop->load(std::memory_order_relaxed)) break;
  }
  return kOk;
}

}  // namespace collage
