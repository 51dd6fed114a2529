// Runs one program: works out its sizes and addresses, and follows its instructions.
// table.py writes the table that it reads.
#pragma once

#include "abi.h"
#include "call.h"
#include "memory.h"
#include "pool.h"
#include "table.h"

namespace collage {

struct Operand {
  enum Kind { kBlock, kWeight, kCell, kSize };
  int64_t kind, index, type;
  int64_t offset;  // with `shape`, positions in the context's sizes
  List shape;
  Tensor tensor;
  int64_t bytes;
  bool varies;

  Value value() const { return {tensor.data, tensor.shape, tensor.rank, static_cast<int32_t>(type), nullptr}; }
};

struct Instruction {
  enum Action { kCall, kCopy, kRead, kEnds };
  enum Result { kUnused, kGuard, kMargin, kSize, kJump };
  List operands;
  int64_t starts;  // the segment that is laid out first, or -1
  int64_t action, result;
  int64_t target, most;  // an instruction to jump to; or a symbol, and the position of its bound
  // As in program.py. With no `most`, it cannot take the rows of several calls.
  struct Rows {
    int64_t most, count, symbol;
    List fixed;  // pairs of a symbol and its value
  } rows;
  Function function;
  Argument* arguments;
};

// All that one call writes. Calls that overlap each have their own.
class Context {
 public:
  Context(const int64_t* table, void* const* weights, const OpenMp* openmp);

  // A whole call, at the present sizes. `sources` says which of its inputs each of the program's is.
  // `execute` runs all of the instructions.
  template <class Execute>
  Status serve(Call& call, const int64_t* sources, Execute execute) {
    Status status;
    if ((status = plan(0)) || (status = read_inputs(call, sources)) || (status = place_outputs(call))) return status;
    call.pause();
    status = execute();
    call.resume();
    return status ? status : give_outputs(call);
  }
  Status serve(Call& call, const int64_t* sources) {
    return serve(call, sources, [&] { return run(0, instructions.size()); });
  }
  // Follows the instructions, on the memory as it is, until it leaves this span of them.
  Status run(int64_t first, int64_t last) {
    int64_t at = first;
    return advance(&at, first, last, nullptr);
  }
  // The same from instruction `at`, which it moves on. It also ends, after one or more, once `stop` is set.
  Status advance(int64_t* at, int64_t first, int64_t last, const std::atomic<uint32_t>* stop);
  // For a device's memory, which the caller allocates: lays out the first segment from `base`.
  Status lay_out(char* base, int64_t* bytes);

  int threads;
  bool shared;  // whether other calls may run beside this context's
  bool calls_back = false;  // whether a step is the client's own code, which must run on its caller's thread
  const OpenMp* openmp = nullptr;
  std::vector<int64_t> sizes;
  std::vector<Operand> operands;
  std::vector<Instruction> instructions;

 private:
  friend class Stack;
  struct Block {
    int64_t segment, any_address;
    List operands, above;  // the first operand gives its size
    int64_t offset;
    char* outside;  // the caller's own memory, if that is used instead
    bool stacked, is_output;  // `stacked` if an instruction with `Rows` uses it
  };
  struct Segment {
    List operands, blocks;
    int64_t version, bytes;
    char* base;
    Arena memory;
  };
  struct Output {
    int64_t operand, placeable;  // `placeable` if its block is its own, and its shape is known at the start
  };

  void evaluate();
  Status shape(Operand& operand);
  Status measure(int64_t segment, int64_t* bytes);
  void place(Segment& segment, char* base);
  Status plan(int64_t segment);
  void point(Operand& operand);
  void lend(Block& block, const void* address);
  Status read_inputs(const Call& call, const int64_t* sources);
  Status place_outputs(Call& call);
  Status give_outputs(Call& call);
  Status perform(const Instruction& step, int64_t* result);
  Status conclude(const Instruction& step, int64_t result);

  int64_t alignment_, inputs_, version_ = 0;
  bool on_host_;
  OpenMp openmp_;
  Formulas formulas_;
  std::vector<Block> blocks_;
  std::vector<Segment> segments_;
  std::vector<Output> outputs_;
  std::vector<int64_t> evaluated_, dimensions_;  // the symbols that `sizes` are for; shapes and strides
  std::vector<Argument> arguments_;
};

}  // namespace collage
