// The executor as a Python function, and Python functions as its steps.
//
// A stored module must load in Pythons and NumPys that are newer than it. So this uses only Python's
// stable ABI, which it declares for itself so as to need no headers, and sees arrays only as buffers.
#include <sys/types.h>

#include <cstring>

#include "executor.h"

extern "C" {
struct PyObject;
struct Py_buffer {
  void* buf;
  PyObject* obj;
  ssize_t len, itemsize;
  int readonly, ndim;
  char* format;
  ssize_t *shape, *strides, *suboffsets;
  void* internal;
};
struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject*, PyObject*);
  int flags;
  const char* doc;
};
extern PyObject _Py_NoneStruct, PyDict_Type;
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
void PyBuffer_Release(Py_buffer*);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject*, PyObject*);
PyObject* PyDict_GetItem(PyObject*, PyObject*);
PyObject* PyDict_New();
int PyDict_SetItem(PyObject*, PyObject*, PyObject*);
ssize_t PyDict_Size(PyObject*);
void PyErr_Clear();
PyObject* PyErr_Occurred();
void PyEval_RestoreThread(void*);
void* PyEval_SaveThread();
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyLong_AsVoidPtr(PyObject*);
PyObject* PyLong_FromLongLong(long long);
PyObject* PyLong_FromVoidPtr(void*);
PyObject* PyObject_CallFunction(PyObject*, const char*, ...);
PyObject* PyObject_CallFunctionObjArgs(PyObject*, ...);
PyObject* PyObject_CallObject(PyObject*, PyObject*);
int PyObject_GetBuffer(PyObject*, Py_buffer*, int);
int PyObject_IsTrue(PyObject*);
PyObject* PyObject_Type(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, ssize_t);
PyObject* PyTuple_New(ssize_t);
int PyTuple_SetItem(PyObject*, ssize_t, PyObject*);
}

namespace collage {
namespace {

constexpr int kWritable = 0x1, kContiguousWithFormat = 0x3c, kOneArgument = 0x8;
// An output this large is allocated aligned, and written in place. That costs more than a small copy.
constexpr int64_t kWorthAligning = 16 << 10;
PyObject* const kNone = &_Py_NoneStruct;

// A Python function as a step. It gets the same array objects for as long as they stay where they are.
struct Callback {
  struct Binding* binding;
  PyObject* function;
  List operands;
  std::vector<PyObject*> objects;
  std::vector<int64_t> seen;  // each tensor's address and shape
};

// Every object here is borrowed from the fields that runtime/executor/frame.py gives and keeps.
struct Binding {
  Context* context;
  PyObject *input_names, *defaults, *output_names, *output_types, *cells;
  PyObject *array_type, *empty, *empty_aligned, *view, *fail, *whole;
  std::vector<Py_buffer> buffers;
  std::vector<Array> arrays;
  std::vector<void*> results;  // for each output that is written in place, its address
  std::vector<Callback> callbacks;
};

PyObject* none() { return Py_IncRef(kNone), kNone; }

bool is_exactly(PyObject* object, PyObject* type) {
  PyObject* own = PyObject_Type(object);
  Py_DecRef(own);
  return own == type;
}

PyObject* shape_of(const DLTensor& tensor) {
  PyObject* shape = PyTuple_New(tensor.ndim);
  for (int axis = 0; shape && axis < tensor.ndim; ++axis) {
    PyTuple_SetItem(shape, axis, PyLong_FromLongLong(tensor.shape[axis]));
  }
  return shape;
}

bool has_type(const Py_buffer& buffer, DLDataType type) {
  const char* format = buffer.format + (*buffer.format == '<' || *buffer.format == '=');
  const char* letters = type.code == kDLInt ? "bhilq" : type.code == kDLFloat ? "efd" : type.code == kDLBool ? "?" : "BHILQ";
  return buffer.itemsize == (type.bits + 7) / 8 && format[0] && !format[1] && std::strchr(letters, format[0]);
}

// False, with no error set, unless `given` has just the inputs, as plain arrays of the right types.
bool borrow_inputs(Binding& binding, PyObject* given) {
  if (!is_exactly(given, &PyDict_Type)) return false;
  ssize_t found = 0;
  for (size_t at = 0; at < binding.buffers.size(); ++at) {
    PyObject* value = PyDict_GetItem(given, PyTuple_GetItem(binding.input_names, at));
    found += value != nullptr;
    if (!value && (value = PyTuple_GetItem(binding.defaults, at)) == kNone) return false;
    const Operand& operand = binding.context->operands[binding.context->inputs[at].operand];
    if (operand.kind == Operand::kCell) continue;
    Py_buffer& buffer = binding.buffers[at];
    if (!is_exactly(value, binding.array_type)) return false;
    if (PyObject_GetBuffer(value, &buffer, kContiguousWithFormat)) return PyErr_Clear(), buffer.obj = nullptr, false;
    if (!has_type(buffer, operand.tensor.dtype)) return false;
    binding.arrays[at] = {buffer.buf, reinterpret_cast<int64_t*>(buffer.shape), buffer.ndim};
  }
  return found == PyDict_Size(given);
}

// Puts a new array for an output into `outputs`, and gives its address. Null if that raised.
void* allocate(Binding& binding, int at, PyObject* outputs, bool aligned) {
  PyObject* shape = shape_of(binding.context->operands[binding.context->outputs[at].operand].tensor);
  if (!shape) return nullptr;
  PyObject* type = PyTuple_GetItem(binding.output_types, at);
  PyObject* array = PyObject_CallFunctionObjArgs(aligned ? binding.empty_aligned : binding.empty, shape, type, nullptr);
  Py_DecRef(shape);
  Py_buffer buffer;
  void* address = nullptr;
  if (array && !PyObject_GetBuffer(array, &buffer, kWritable)) {
    if (!PyDict_SetItem(outputs, PyTuple_GetItem(binding.output_names, at), array)) address = buffer.buf;
    PyBuffer_Release(&buffer);
  }
  Py_DecRef(array);
  return address;
}

// Raises, unless a callback has raised already.
bool failed(Binding& binding, Status status) {
  if (PyErr_Occurred()) return false;
  TVMFFIObjectHandle error = nullptr;
  if (status == kStepFailed) TVMFFIErrorMoveFromRaised(&error);
  const auto* cell = reinterpret_cast<TVMFFIErrorCell*>(static_cast<char*>(error) + sizeof(TVMFFIObject));
  const char *kind = error ? cell->kind.data : "", *message = error ? cell->message.data : "";
  Py_DecRef(PyObject_CallFunction(binding.fail, "iyy", status, kind, message));
  if (error) TVMFFIObjectDecRef(error);
  return false;
}

// Puts the caller's own array for an output into `outputs`, if it has one that fits. Gives its address.
void* lent(Binding& binding, int at, PyObject* outputs, PyObject* into) {
  PyObject* name = PyTuple_GetItem(binding.output_names, at);
  PyObject* array = into ? PyDict_GetItem(into, name) : nullptr;
  const Operand& operand = binding.context->operands[binding.context->outputs[at].operand];
  Py_buffer buffer;
  if (!array || operand.kind == Operand::kCell) return nullptr;
  if (PyObject_GetBuffer(array, &buffer, kContiguousWithFormat | kWritable)) return PyErr_Clear(), nullptr;
  const bool fits = has_type(buffer, operand.tensor.dtype) && buffer.ndim == operand.tensor.ndim &&
                    (!buffer.ndim || !std::memcmp(buffer.shape, operand.tensor.shape, buffer.ndim * sizeof(int64_t)));
  void* address = fits && !PyDict_SetItem(outputs, name, array) ? buffer.buf : nullptr;
  PyBuffer_Release(&buffer);
  return address;
}

bool fill(Binding& binding, PyObject* outputs, PyObject* into) {
  Context& context = *binding.context;
  if (Status status = context.begin(binding.arrays.data())) return failed(binding, status);
  for (size_t at = 0; at < context.outputs.size(); ++at) {
    const Operand& operand = context.operands[context.outputs[at].operand];
    const bool direct = context.can_redirect(at), early = direct && operand.bytes >= kWorthAligning;
    void* address = direct ? lent(binding, at, outputs, into) : nullptr;
    if (!address) {
      address = early ? allocate(binding, at, outputs, true) : nullptr;
      if (early ? !address : PyDict_SetItem(outputs, PyTuple_GetItem(binding.output_names, at), kNone)) return false;
    }
    binding.results[at] = direct && context.redirect(at, address) ? address : nullptr;
  }
  void* thread = PyEval_SaveThread();
  const Status status = context.run(0, context.instructions.size());
  PyEval_RestoreThread(thread);
  if (status) return failed(binding, status);
  for (size_t at = 0; at < context.outputs.size(); ++at) {
    const Operand& operand = context.operands[context.outputs[at].operand];
    if (binding.results[at] || operand.kind == Operand::kCell) continue;
    void* address = lent(binding, at, outputs, into);
    if (!address && !(address = allocate(binding, at, outputs, false))) return false;
    if (operand.bytes && address != operand.tensor.data) std::memcpy(address, operand.tensor.data, operand.bytes);
  }
  return true;
}

// The outputs by name, or None if the inputs are not for this program as they are.
// `into` is null, or a dict of arrays for outputs to be written to.
PyObject* serve(PyObject* self, PyObject* given, PyObject* into) {
  Binding& binding = *static_cast<Binding*>(PyLong_AsVoidPtr(self));
  PyObject* outputs;
  if (!borrow_inputs(binding, given) || !binding.context->accepts(binding.arrays.data())) {
    outputs = none();
  } else if (binding.whole != kNone) {
    outputs = PyObject_CallFunctionObjArgs(binding.whole, given, nullptr);
  } else if ((outputs = PyDict_New()) && !fill(binding, outputs, into)) {
    Py_DecRef(outputs), outputs = nullptr;
  }
  for (Py_buffer& buffer : binding.buffers) PyBuffer_Release(&buffer);
  return outputs;
}

PyObject* offer(PyObject* self, PyObject* given) { return serve(self, given, nullptr); }

PyObject* offer_into(PyObject* self, PyObject* pair) {
  return serve(self, PyTuple_GetItem(pair, 0), PyTuple_GetItem(pair, 1));
}

PyObject* arguments_of(Callback& callback) {
  Binding& binding = *callback.binding;
  PyObject* arguments = PyTuple_New(callback.operands.size);
  int64_t* seen = callback.seen.data();
  for (int64_t at = 0; arguments && at < callback.operands.size; ++at) {
    const Operand& operand = binding.context->operands[callback.operands[at]];
    const DLTensor& tensor = operand.tensor;
    const int64_t address = reinterpret_cast<int64_t>(tensor.data), bytes = tensor.ndim * sizeof *seen;
    PyObject*& object = callback.objects[at];
    if (operand.kind == Operand::kCell) {
      if (!object) Py_IncRef(object = PyTuple_GetItem(binding.cells, operand.index));
    } else if (!object || *seen != address || std::memcmp(seen + 1, tensor.shape, bytes)) {
      Py_DecRef(object);
      object = PyObject_CallFunction(binding.view, "LLN", callback.operands[at], address, shape_of(tensor));
      if (!object) return Py_DecRef(arguments), nullptr;
      *seen = address, std::memcpy(seen + 1, tensor.shape, bytes);
    }
    seen += 1 + tensor.ndim;
    Py_IncRef(object);
    PyTuple_SetItem(arguments, at, object);
  }
  return arguments;
}

// An exception stays set on this thread, and so comes out of the call that is under way.
int call_back(void* self, const TVMFFIAny*, int32_t, TVMFFIAny* number) {
  Callback& callback = *static_cast<Callback*>(self);
  const int state = PyGILState_Ensure();
  PyObject* arguments = arguments_of(callback);
  PyObject* result = arguments ? PyObject_CallObject(callback.function, arguments) : nullptr;
  if (result && result != kNone) number->v_int64 = PyObject_IsTrue(result);
  Py_DecRef(arguments), Py_DecRef(result);
  PyGILState_Release(state);
  return result ? 0 : -1;
}

}  // namespace

bool call_python(void* function, int64_t number) {
  const int state = PyGILState_Ensure();
  PyObject* result = PyObject_CallFunction(static_cast<PyObject*>(function), "L", static_cast<long long>(number));
  Py_DecRef(result);
  PyGILState_Release(state);
  return result;
}

}  // namespace collage

// These are called with the GIL held.
extern "C" {

collage::Binding* collage_python_bind(collage::Context* context, PyObject* fields) {
  auto* binding = new collage::Binding{context};
  int at = 0;
  for (PyObject** field : {&binding->input_names, &binding->defaults, &binding->output_names,
                           &binding->output_types, &binding->cells, &binding->array_type, &binding->empty,
                           &binding->empty_aligned, &binding->view, &binding->fail, &binding->whole}) {
    *field = PyTuple_GetItem(fields, at++);
  }
  binding->buffers = std::vector<Py_buffer>(context->inputs.size());
  binding->arrays = std::vector<collage::Array>(context->inputs.size());
  binding->results = std::vector<void*>(context->outputs.size());
  binding->callbacks = std::vector<collage::Callback>(context->instructions.size());
  return binding;
}

void collage_python_drop(collage::Binding* binding) {
  for (collage::Callback& callback : binding->callbacks) {
    for (PyObject* object : callback.objects) Py_DecRef(object);
  }
  delete binding;
}

void collage_python_set_function(collage::Binding* binding, int64_t instruction, PyObject* function) {
  collage::Callback& callback = binding->callbacks[instruction];
  callback.binding = binding, callback.function = function;
  callback.operands = binding->context->instructions[instruction].operands;
  size_t numbers = 0;
  for (int64_t operand : callback.operands) numbers += 1 + binding->context->operands[operand].shape.size;
  callback.objects = std::vector<PyObject*>(callback.operands.size);
  callback.seen.assign(numbers, 0);
  collage_set_function(binding->context, instruction, collage::call_back, &callback);
}

// With `into`, the function takes a pair: the inputs, and arrays for some of the outputs.
PyObject* collage_python_offer(collage::Binding* binding, int into) {
  static PyMethodDef definitions[] = {{"offer", collage::offer, collage::kOneArgument, nullptr},
                                      {"offer_into", collage::offer_into, collage::kOneArgument, nullptr}};
  PyObject* self = PyLong_FromVoidPtr(binding);
  PyObject* function = self ? PyCFunction_NewEx(&definitions[into != 0], self, nullptr) : nullptr;
  Py_DecRef(self);
  return function;
}

// Runs some of the instructions again, on the same memory, and gives the seconds that they took.
double collage_python_run(collage::Binding* binding, int64_t first, int64_t last) {
  void* thread = PyEval_SaveThread();
  const int64_t start = collage::nanoseconds();
  const collage::Status status = binding->context->run(first, last);
  const int64_t end = collage::nanoseconds();
  PyEval_RestoreThread(thread);
  if (status) collage::failed(*binding, status);
  return (end - start) * 1e-9;
}
}
