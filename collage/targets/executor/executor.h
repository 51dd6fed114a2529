// Runs a program: checks a call's shapes and indices, works out its sizes and addresses, and makes
// its calls. It knows nothing of Python. runtime/executor/table.py writes the table that it reads.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <vector>

#include "memory.h"
#include "pool.h"

namespace collage {

// As in runtime/executor/native.py.
enum Status { kOk, kUnfit, kTooSmall, kTooLarge, kNoMemory, kStepFailed, kGuardFailed };

// A run of numbers in the table.
struct List {
  const int64_t* first;
  int64_t size;
  const int64_t* begin() const { return first; }
  const int64_t* end() const { return first + size; }
  int64_t operator[](int64_t at) const { return first[at]; }
};

// A kernel, a list of library calls or a callback. All have TVM's calling convention.
struct Function {
  TVMFFISafeCallType call;
  void* self;
};

// An input as the caller has it: contiguous, in host memory, and of the right element type.
struct Array {
  const void* data;
  const int64_t* shape;
  int64_t rank;
};

struct Operand {
  enum Kind { kBlock, kWeight, kCell, kSize };
  int64_t kind, index;
  int64_t offset;  // with `shape`, positions in the context's sizes
  List shape;
  DLTensor tensor;
  int64_t bytes;
};

// All that one call writes. Calls that overlap each have their own.
class Context {
 public:
  Context(const int64_t* table, void* const* weights, const OpenMp* openmp);

  // Takes the sizes from these inputs. False if they are not for this program.
  bool accepts(const Array* inputs);
  // Takes the sizes from those inputs that have a rank. Any that only the others have are at their least.
  void assume(const Array* inputs);
  // Lays out the first segment for the present sizes, and reads the inputs where they lie or copies them.
  Status begin(const Array* inputs);
  // Has an output written straight to `address`, if it can be. Otherwise copy it after the run.
  bool redirect(int output, void* address);
  bool can_redirect(int output) const;
  Status run(int64_t first, int64_t last);

  // For a device's memory, which the caller allocates: lays out the first segment from `base`.
  Status lay_out(char* base, int64_t* bytes);

  struct Instruction {
    Function function;
    List operands;
    TVMFFIAny* arguments;
    int64_t starts;  // the segment, or -1
    bool is_guard;
  };
  struct Input {
    int64_t operand, table_size;
  };
  struct Output {
    int64_t operand, own;  // `own` if no input or earlier output has its memory
  };

  int threads;
  bool shared;  // whether other calls may run beside this context's
  const OpenMp* openmp = nullptr;
  std::vector<int64_t> sizes;  // the symbols, and then each formula's value
  std::vector<Operand> operands;
  std::vector<Instruction> instructions;
  std::vector<Input> inputs;
  std::vector<Output> outputs;

 private:
  struct Range {
    int64_t symbol, input, axis, low, high, step;
  };
  struct Block {
    int64_t segment, any_address;
    List operands, above;  // the first operand gives its size
    int64_t offset;
  };
  struct Segment {
    List operands, blocks;
    int64_t end, version;
    char* base;
    Arena memory;
  };

  void evaluate();
  Status measure(int64_t segment, int64_t* bytes);
  void place(Segment& segment, char* base);
  Status plan(int64_t segment);
  void point(const Block& block, void* address);

  int64_t device_alignment_, work_, least_work_, most_work_, version_ = 0;
  bool on_host_;
  OpenMp openmp_;
  std::vector<List> formulas_;
  std::vector<Range> ranges_;
  std::vector<Block> blocks_;
  std::vector<Segment> segments_;
  std::vector<int64_t> evaluated_, dimensions_;  // the symbols that `sizes` are for; shapes and strides
  std::vector<TVMFFIAny> arguments_;
};

// In python.cc. False if the function raised, and that error then comes out of the call that is under way.
bool call_python(void* function, int64_t number);

}  // namespace collage

extern "C" {
collage::Context* collage_context(const int64_t* table, void* const* weights, const collage::OpenMp* openmp);
void collage_drop_context(collage::Context* context);
void collage_set_function(collage::Context* context, int64_t instruction, TVMFFISafeCallType call, void* self);
int64_t* collage_symbols(collage::Context* context);
const DLTensor* collage_tensor(collage::Context* context, int64_t operand);
int collage_lay_out(collage::Context* context, char* base, int64_t* bytes);
}
