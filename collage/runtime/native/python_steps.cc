// Setting a context up from Python, with Python functions among its steps.
#include <algorithm>

#include "context.h"
#include "machine.h"
#include "python.h"

namespace collage {
namespace {

// A function as a step. It gets the same objects for as long as their tensors stay where they are.
struct Callback {
  const Context* context;
  PyObject *function, *view;  // `view` makes the object for an operand, from its address and shape
  List operands;
  std::vector<Reference> objects;
  std::vector<int64_t> seen;  // each tensor's address and shape

  Reference arguments() {
    const Reference tuple = owned(PyTuple_New(operands.size));
    int64_t* own = seen.data();
    for (int64_t at = 0; tuple && at < operands.size; ++at) {
      const Tensor& tensor = context->operands[operands[at]].tensor;
      const int64_t address = reinterpret_cast<int64_t>(tensor.data);
      if (!objects[at] || *own != address || !std::equal(tensor.shape, tensor.shape + tensor.rank, own + 1)) {
        objects[at] = owned(PyObject_CallFunction(view, "LLN", operands[at], address, tuple_of(tensor.shape, tensor.rank)));
        if (!objects[at]) return nullptr;
        *own = address, std::copy_n(tensor.shape, tensor.rank, own + 1);
      }
      own += 1 + tensor.rank;
      Py_IncRef(objects[at]), PyTuple_SetItem(tuple, at, objects[at]);
    }
    return tuple;
  }

  // An exception stays set on this thread, and so comes out of the call that is under way.
  bool call(int64_t* number) {
    const Reference given = arguments(), result = given ? owned(PyObject_CallObject(function, given)) : nullptr;
    if (result && number) *number = result == kNone ? 0 : PyLong_AsLongLong(result);
    return !PyErr_Occurred();
  }
};

template <bool kGivesNumber>
int call_back(void* self, const Argument*, int32_t, Argument* result) {
  const int state = PyGILState_Ensure();
  const bool worked = static_cast<Callback*>(self)->call(kGivesNumber ? &result->integer : nullptr);
  PyGILState_Release(state);
  return worked ? 0 : -1;
}

struct PythonContext : Context {
  using Context::Context;
  std::vector<Callback> callbacks{instructions.size()};
};

}  // namespace

bool call_python(PyObject* function, int64_t number) {
  const int state = PyGILState_Ensure();
  const bool worked = owned(PyObject_CallFunction(function, "L", number));
  PyGILState_Release(state);
  return worked;
}

}  // namespace collage

using namespace collage;

// These are called with the GIL held. library.py has their signatures.
extern "C" {

PyObject* collage_limits(const char* process) {
  const Limits found = limits(process);
  return Py_BuildValue("LLL", found.cores, found.threads, found.memory);
}

Context* collage_context(const int64_t* table, void* const* weights, const OpenMp* openmp) { return new PythonContext(table, weights, openmp); }

void collage_drop_context(Context* context) { delete static_cast<PythonContext*>(context); }

void collage_set_function(Context* context, int64_t instruction, Entry entry, void* self) {
  context->instructions[instruction].function = {entry, self};
}

// The caller keeps `function` and `view` alive.
void collage_set_callback(Context* context, int64_t instruction, PyObject* function, PyObject* view) {
  Instruction& step = context->instructions[instruction];
  Callback& callback = static_cast<PythonContext*>(context)->callbacks[instruction];
  size_t numbers = 0;
  for (int64_t operand : step.operands) numbers += 1 + context->operands[operand].shape.size;
  callback = {context, function, view, step.operands, std::vector<Reference>(step.operands.size), std::vector<int64_t>(numbers)};
  context->calls_back = true;
  step.function = {step.result ? call_back<true> : call_back<false>, &callback};
}

int64_t* collage_symbols(Context* context) { return context->sizes.data(); }

void* collage_address(Context* context, int64_t operand) { return context->operands[operand].tensor.data; }

// Gives the bytes that the values take.
int64_t collage_lay_out(Context* context, char* base) {
  int64_t bytes = 0;
  if (Status status = context->lay_out(base, &bytes)) raise(status);
  return bytes;
}

// Runs some of the instructions again, on the same memory, and gives the seconds that they took.
double collage_run(Context* context, int64_t first, int64_t last) {
  void* thread = PyEval_SaveThread();
  const int64_t start = nanoseconds();
  const Status status = context->run(first, last);
  const int64_t end = nanoseconds();
  PyEval_RestoreThread(thread);
  if (status) raise(status);
  return (end - start) * 1e-9;
}
}
