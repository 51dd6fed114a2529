#include "executor.h"

#include <cstring>

namespace collage {
namespace {

// For a tensor whose size has no stated range. Kernels index with 32 bits.
constexpr int64_t kMostFoundElements = 1 << 28;
// A smaller input is copied to an aligned address even if its readers take any.
constexpr int64_t kWorthNotCopying = 1 << 20;

struct Reader {
  const int64_t* at;

  int64_t number() { return *at++; }
  List list() {
    const List found{at + 1, *at};
    at = found.end();
    return found;
  }
  template <class Item, class Read>
  void each(std::vector<Item>& items, Read read) {
    items = std::vector<Item>(number());
    for (Item& item : items) read(item);
  }
};

int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b && (a < 0) != (b < 0)); }

bool is_aligned(const void* address, int64_t bytes) { return !(reinterpret_cast<uintptr_t>(address) % bytes); }

template <class Index>
bool all_within(const void* data, int64_t count, int64_t size) {
  bool within = true;
  for (int64_t at = 0; at < count; ++at) {
    Index index;
    std::memcpy(&index, static_cast<const char*>(data) + at * sizeof index, sizeof index);
    within &= index < 0 ? -size <= static_cast<int64_t>(index) : static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
  }
  return within;
}

bool all_within(const void* data, DLDataType type, int64_t count, int64_t size) {
  const bool sign = type.code == kDLInt;
  switch (sign || type.code == kDLUInt ? type.bits : 0) {
    case 8: return sign ? all_within<int8_t>(data, count, size) : all_within<uint8_t>(data, count, size);
    case 16: return sign ? all_within<int16_t>(data, count, size) : all_within<uint16_t>(data, count, size);
    case 32: return sign ? all_within<int32_t>(data, count, size) : all_within<uint32_t>(data, count, size);
    case 64: return sign ? all_within<int64_t>(data, count, size) : all_within<uint64_t>(data, count, size);
    default: return false;
  }
}

}  // namespace

Context::Context(const int64_t* table, void* const* weights, const OpenMp* team) {
  Reader in{table};
  if (team) openmp = &(openmp_ = *team);
  threads = in.number(), shared = in.number();
  const DLDevice device{static_cast<DLDeviceType>(in.number()), static_cast<int32_t>(in.number())};
  on_host_ = device.device_type == kDLCPU, device_alignment_ = in.number();
  evaluated_.assign(in.number(), 0);
  in.each(formulas_, [&](List& formula) { formula = in.list(); });
  sizes.assign(evaluated_.size() + formulas_.size(), 0);
  work_ = in.number(), least_work_ = in.number(), most_work_ = in.number();
  in.each(ranges_, [&](Range& range) {
    range = {in.number(), in.number(), in.number(), in.number(), in.number(), in.number()};
  });
  size_t ranks = 0, count = 0;
  in.each(operands, [&](Operand& operand) {
    operand.kind = in.number(), operand.index = in.number(), operand.offset = in.number();
    operand.tensor.dtype = {static_cast<uint8_t>(in.number()), static_cast<uint8_t>(in.number()), 1};
    ranks += operand.tensor.ndim = (operand.shape = in.list()).size;
    operand.tensor.device = device;
    if (operand.kind == Operand::kWeight) operand.tensor.data = weights[operand.index];
  });
  in.each(blocks_, [&](Block& block) { block = {in.number(), in.number(), in.list(), in.list(), 0}; });
  in.each(segments_, [&](Segment& segment) {
    segment.end = in.number(), segment.operands = in.list(), segment.blocks = in.list();
  });
  in.each(instructions, [&](Instruction& instruction) {
    instruction.starts = -1;
    count += (instruction.operands = in.list()).size;
  });
  in.each(inputs, [&](Input& input) { input = {in.number(), in.number()}; });
  in.each(outputs, [&](Output& output) { output = {in.number(), in.number()}; });
  for (int64_t guard : in.list()) instructions[guard].is_guard = true;

  dimensions_.assign(2 * ranks + 1, 0);
  int64_t* dimension = dimensions_.data();
  for (Operand& operand : operands) {
    operand.tensor.shape = dimension, operand.tensor.strides = dimension + operand.shape.size;
    dimension += 2 * operand.shape.size;
  }
  arguments_ = std::vector<TVMFFIAny>(count);
  TVMFFIAny* argument = arguments_.data();
  for (Instruction& instruction : instructions) {
    instruction.arguments = argument;
    for (int64_t operand : instruction.operands) {
      argument->type_index = operands[operand].kind == Operand::kSize ? kTVMFFIInt : kTVMFFIDLTensorPtr;
      argument++->v_ptr = &operands[operand].tensor;
    }
  }
  for (size_t at = 1; at < segments_.size(); ++at) instructions[segments_[at - 1].end].starts = at;
}

// A formula is a sum of terms: a whole number, and then pairs of an earlier size and its divisor.
void Context::evaluate() {
  const size_t symbols = evaluated_.size();
  size_t same = 0;
  while (same < symbols && evaluated_[same] == sizes[same]) ++same;
  if (version_ && same == symbols) return;
  for (size_t at = 0; at < symbols; ++at) evaluated_[at] = sizes[at];
  int64_t* value = sizes.data() + symbols;
  for (List formula : formulas_) {
    uint64_t total = 0;
    for (Reader in{formula.begin()}; in.at != formula.end();) {
      uint64_t term = in.number();
      const List factors = in.list();
      for (int64_t at = 0; at < factors.size; at += 2) term *= floor_div(sizes[factors[at]], factors[at + 1]);
      total += term;
    }
    *value++ = total;
  }
  ++version_;
}

bool Context::accepts(const Array* given) {
  for (size_t at = 0; at < inputs.size(); ++at) {
    const Operand& operand = operands[inputs[at].operand];
    if (operand.kind == Operand::kBlock && given[at].rank != operand.shape.size) return false;
  }
  for (const Range& range : ranges_) {
    const int64_t size = sizes[range.symbol] = given[range.input].shape[range.axis];
    if (size < range.low || size > range.high || (size - range.low) % range.step) return false;
  }
  evaluate();
  if (sizes[work_] < least_work_ || sizes[work_] >= most_work_) return false;
  for (size_t at = 0; at < inputs.size(); ++at) {
    const Operand& operand = operands[inputs[at].operand];
    if (operand.kind != Operand::kBlock) continue;
    int64_t count = 1;
    for (int64_t axis = 0; axis < operand.shape.size; ++axis) {
      if (given[at].shape[axis] != sizes[operand.shape[axis]]) return false;
      count *= given[at].shape[axis];
    }
    const int64_t size = inputs[at].table_size;
    if (size >= 0 && !all_within(given[at].data, operand.tensor.dtype, count, size)) return false;
  }
  return true;
}

void Context::assume(const Array* given) {
  for (const Range& range : ranges_) {
    int64_t& size = sizes[range.symbol] = range.low;
    for (size_t at = 0; at < inputs.size(); ++at) {
      const List shape = operands[inputs[at].operand].shape;
      for (int64_t axis = 0; given[at].rank == shape.size && axis < shape.size; ++axis) {
        const int64_t own = given[at].shape[axis];
        if (shape[axis] == range.symbol && range.low <= own && own <= range.high) size = own;
      }
    }
  }
  evaluate();
}

Status Context::measure(int64_t number, int64_t* total) {
  const Segment& segment = segments_[number];
  for (int64_t at : segment.operands) {
    Operand& operand = operands[at];
    if (operand.kind == Operand::kSize) continue;
    int64_t count = 1;
    for (int64_t axis = operand.shape.size; axis--;) {
      const int64_t size = operand.tensor.shape[axis] = sizes[operand.shape[axis]];
      operand.tensor.strides[axis] = count;
      if (size < 0) return kTooSmall;
      if (__builtin_mul_overflow(count, size, &count)) return kTooLarge;
    }
    if (number && operand.kind == Operand::kBlock && count > kMostFoundElements) return kTooLarge;
    operand.bytes = count * ((operand.tensor.dtype.bits + 7) / 8);
  }
  // Even an empty tensor gets an address of its own, which TensorRT wants.
  auto end = [&](const Block& block) {
    const int64_t bytes = operands[block.operands[0]].bytes;
    return block.offset + (bytes ? (bytes - 1) / device_alignment_ + 1 : 1) * device_alignment_;
  };
  *total = 0;
  for (int64_t at : segment.blocks) {
    Block& block = blocks_[at];
    block.offset = 0;
    for (int64_t below : block.above) {
      if (end(blocks_[below]) > block.offset) block.offset = end(blocks_[below]);
    }
    if (end(block) > *total) *total = end(block);
  }
  for (int64_t at = number ? segments_[number - 1].end : 0; at < segment.end; ++at) {
    TVMFFIAny* argument = instructions[at].arguments;
    for (int64_t operand : instructions[at].operands) {
      if (operands[operand].kind == Operand::kSize) argument->v_int64 = sizes[operands[operand].shape[0]];
      ++argument;
    }
  }
  return kOk;
}

void Context::point(const Block& block, void* address) {
  for (int64_t at : block.operands) {
    Operand& operand = operands[at];
    operand.tensor.data = static_cast<char*>(address) + sizes[operand.offset] * ((operand.tensor.dtype.bits + 7) / 8);
  }
}

void Context::place(Segment& segment, char* base) {
  segment.base = base, segment.version = version_;
  for (int64_t at : segment.blocks) point(blocks_[at], base + blocks_[at].offset);
}

Status Context::plan(int64_t number) {
  Segment& segment = segments_[number];
  evaluate();
  if (segment.version == version_) return kOk;
  segment.version = 0;
  int64_t bytes;
  if (Status status = measure(number, &bytes)) return status;
  char* base = segment.memory.fit(bytes);
  if (!base) return kNoMemory;
  place(segment, base);
  return kOk;
}

Status Context::lay_out(char* base, int64_t* bytes) {
  evaluate();
  if (Status status = measure(0, bytes)) return status;
  place(segments_[0], base);
  return kOk;
}

Status Context::begin(const Array* given) {
  if (Status status = plan(0)) return status;
  char* const base = segments_[0].base;
  for (size_t at = 0; at < inputs.size(); ++at) {
    const Operand& operand = operands[inputs[at].operand];
    if (operand.kind != Operand::kBlock) continue;
    const Block& block = blocks_[operand.index];
    const bool loose = block.any_address && operand.bytes >= kWorthNotCopying;
    if (operand.bytes && is_aligned(given[at].data, loose ? (operand.tensor.dtype.bits + 7) / 8 : kLine)) {
      point(block, const_cast<void*>(given[at].data));
    } else {
      point(block, base + block.offset);
      if (operand.bytes) std::memcpy(base + block.offset, given[at].data, operand.bytes);
    }
  }
  return kOk;
}

bool Context::can_redirect(int at) const {
  const Operand& operand = operands[outputs[at].operand];
  return outputs[at].own && operand.kind == Operand::kBlock && !blocks_[operand.index].segment;
}

bool Context::redirect(int at, void* address) {
  const Block& block = blocks_[operands[outputs[at].operand].index];
  const bool taken = address && is_aligned(address, kLine);
  point(block, taken ? address : segments_[0].base + block.offset);
  return taken;
}

Status Context::run(int64_t first, int64_t last) {
  Caller caller(on_host_ ? threads : 1, openmp, shared);
  for (int64_t at = first; at < last; ++at) {
    const Instruction& step = instructions[at];
    if (step.starts > 0) {
      if (Status status = plan(step.starts)) return status;
    }
    TVMFFIAny result{};
    if (step.function.call(step.function.self, step.arguments, step.operands.size, &result)) return kStepFailed;
    if (step.is_guard && result.v_int64) return kGuardFailed;
  }
  return kOk;
}

}  // namespace collage

using collage::Context;

Context* collage_context(const int64_t* table, void* const* weights, const collage::OpenMp* openmp) {
  return new Context(table, weights, openmp);
}

void collage_drop_context(Context* context) { delete context; }

void collage_set_function(Context* context, int64_t instruction, TVMFFISafeCallType call, void* self) {
  context->instructions[instruction].function = {call, self};
}

int64_t* collage_symbols(Context* context) { return context->sizes.data(); }

const DLTensor* collage_tensor(Context* context, int64_t operand) { return &context->operands[operand].tensor; }

int collage_lay_out(Context* context, char* base, int64_t* bytes) { return context->lay_out(base, bytes); }
