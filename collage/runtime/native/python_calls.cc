// Python as a client: a module, a stream or a lone context as a function from a dict to a dict.
#include <algorithm>
#include <cstring>

#include "python.h"
#include "stream.h"

namespace collage {
namespace {

constexpr int kWritable = 0x1, kStridedWithFormat = 0x1c, kFastCall = 0x80;
// An output this large is allocated aligned, and written in place. That costs more than a small copy.
constexpr int64_t kWorthAligning = 16 << 10;

bool is_exactly(PyObject* object, PyObject* type) {
  PyObject* own = PyObject_Type(object);
  return Py_DecRef(own), own == type;
}

int32_t type_of(const Py_buffer& buffer) {
  const char* format = buffer.format + (*buffer.format == '<' || *buffer.format == '=');
  if (!format[0] || format[1]) return kObject;
  const int width = __builtin_ctzl(buffer.itemsize);
  constexpr Type kSigned[] = {kInt8, kInt16, kInt32, kInt64}, kUnsigned[] = {kUint8, kUint16, kUint32, kUint64};
  switch (*format) {
    case '?': return kBool;
    case 'e': return kFloat16;
    case 'f': return kFloat32;
    case 'd': return kFloat64;
    default: return std::strchr("bhilq", *format) ? kSigned[width] : std::strchr("BHILQ", *format) ? kUnsigned[width] : kObject;
  }
}

// An object as a value, which lasts as long as this does. All but a plain array is only an object.
class Borrowed {
 public:
  Borrowed() = default;
  Borrowed(const Borrowed&) = delete;
  ~Borrowed() { release(); }

  Value borrow(PyObject* object, int flags = 0) {
    release();
    object_ = object;
    const Value opaque{nullptr, nullptr, 0, kObject, object};
    const bool is_array = is_exactly(object, python.array_type);
    if (!is_array && !is_exactly(object, python.resident_type)) return opaque;
    if (PyObject_GetBuffer(object, &buffer_, kStridedWithFormat | flags)) return PyErr_Clear(), buffer_.obj = nullptr, opaque;
    const int32_t type = type_of(buffer_);
    if (type == kObject || (is_array && !PyBuffer_IsContiguous(&buffer_, 'C'))) return opaque;
    return {is_array || !buffer_.readonly ? buffer_.buf : nullptr, buffer_.shape, buffer_.ndim, type, object};
  }

 private:
  void release() { buffer_.obj ? PyBuffer_Release(&buffer_) : void(); }

  Py_buffer buffer_{};
  Reference object_;
};

// A new reference to a value's own object, or else to an array over its memory.
PyObject* object_of(const Value& value) {
  if (value.object) return Py_IncRef(value.object), value.object;
  return PyObject_CallFunction(python.array_at, "LNO", value.data, tuple_of(value.shape, value.rank), PyTuple_GetItem(python.dtypes, value.type));
}

// Whoever makes one keeps its objects alive.
struct Names {
  PyObject *inputs, *outputs;
};

class PythonCall final : public Call {
 public:
  // `into` is null, or a dict of arrays that outputs are written to if they fit. A runner gets `request`.
  PythonCall(const Names& names, PyObject* into, PyObject* request)
      : names_(names), into_(into), request_(request), borrowed_(PyTuple_Size(names.inputs)), results_(PyTuple_Size(names.outputs)) {}

  // False unless it is a dict with no names but the inputs'.
  bool read(PyObject* given) {
    if (!is_exactly(given, &PyDict_Type)) return false;
    ssize_t found = 0;
    inputs.resize(borrowed_.size());
    for (size_t at = 0; at < inputs.size(); ++at) {
      if (PyObject* object = PyDict_GetItem(given, PyTuple_GetItem(names_.inputs, at))) inputs[at] = borrowed_[at].borrow(object), ++found;
    }
    return found == PyDict_Size(given);
  }

  // The outputs by name, or None if the inputs have to be converted first.
  // An output that was not taken is left out, or is `otherwise`.
  PyObject* finish(Status status, PyObject* otherwise = nullptr) {
    if (status) return status == kMismatch ? Py_BuildValue("") : raise(status);
    PyErr_Clear();  // a library may have raised in a stack, whose calls have since run alone
    if (whole_) return Py_IncRef(whole_), whole_;
    PyObject* outputs = PyDict_New();
    for (size_t at = 0; outputs && at < results_.size(); ++at) {
      PyObject* object = results_[at].object ? +results_[at].object : otherwise;
      if (object && PyDict_SetItem(outputs, PyTuple_GetItem(names_.outputs, at), object)) return Py_DecRef(outputs), nullptr;
    }
    return outputs;
  }

  Status place(int output, const Value& like, void** address) override {
    const Status status = lend(output, like) || like.bytes() < kWorthAligning ? kOk : allocate(output, like, python.empty_aligned);
    return *address = const_cast<void*>(results_[output].value.data), status;
  }

  Status place_over(int output, const Value& input, void** address) override {
    if (!lend(output, input, input.data)) return place(output, input, address);
    return *address = const_cast<void*>(results_[output].value.data), kOk;
  }

  Status take(int output, const Value& made) override {
    Result& result = results_[output];
    if (made.object) return result.object = made.object, kOk;
    const Status status = result.object || lend(output, made) ? kOk : allocate(output, made, python.empty);
    if (!status && result.value.data != made.data && made.bytes()) std::memcpy(const_cast<void*>(result.value.data), made.data, made.bytes());
    return status;
  }

  void retract() override {
    for (Result& result : results_) result.object = nullptr, result.value = {};
  }

  // A runner takes the inputs, the ranges' sizes and the request. It gives None if a guard fails.
  Status delegate(void* runner, const Route& route, Call& call) override {
    const Reference feed = owned(PyDict_New());
    for (size_t at = 0; feed && at < inputs.size(); ++at) {
      if (!call.inputs[at].type) continue;
      const Reference object = owned(object_of(call.inputs[at]));
      if (!object || PyDict_SetItem(feed, PyTuple_GetItem(names_.inputs, at), object)) return kFailed;
    }
    const List sizes = route.range_sizes(call);
    const Reference ranges = owned(tuple_of(sizes.first, sizes.size));
    const Reference outputs = feed && ranges ? owned(PyObject_CallFunctionObjArgs(runner, +feed, +ranges, request_, nullptr)) : nullptr;
    if (!outputs || outputs == kNone) return outputs ? kGuardFailed : kFailed;
    if (&call == this) return whole_ = outputs, kOk;
    for (size_t at = 0; at < results_.size(); ++at) {
      Reference object = owned(PyObject_GetItem(outputs, PyTuple_GetItem(names_.outputs, at)));
      if (!object || !(object = owned(PyObject_CallFunctionObjArgs(python.contiguous, +object, nullptr)))) return kFailed;
      if (Status status = call.take(at, Borrowed().borrow(object))) return status;
    }
    return kOk;
  }

  void pause() override { thread_ = PyEval_SaveThread(); }
  void resume() override { PyEval_RestoreThread(thread_); }

 private:
  struct Result {
    Reference object;
    Value value;
    Borrowed borrowed;
  };

  // Uses the caller's own array, unless it does not fit or shares memory with an input or an output.
  // It may be all of the one input that is at `shared`.
  bool lend(int output, const Value& like, const void* shared = nullptr) {
    PyObject* array = into_ ? PyDict_GetItem(into_, PyTuple_GetItem(names_.outputs, output)) : nullptr;
    if (!array) return false;
    const Value own = results_[output].borrowed.borrow(array, kWritable);
    auto overlaps = [&](const Value& other) { return other.type && other.overlaps(own.data, own.bytes()); };
    if (own.type != like.type || !std::equal(own.shape, own.shape + own.rank, like.shape, like.shape + like.rank)) return false;
    if (std::count_if(inputs.begin(), inputs.end(), overlaps) > (shared && own.data == shared)) return false;
    if (std::any_of(results_.begin(), results_.end(), [&](const Result& other) { return overlaps(other.value); })) return false;
    results_[output].object = array, results_[output].value = own;
    return true;
  }

  Status allocate(int output, const Value& like, PyObject* empty) {
    Result& result = results_[output];
    const Reference shape = owned(tuple_of(like.shape, like.rank));
    result.object = shape ? owned(PyObject_CallFunctionObjArgs(empty, +shape, PyTuple_GetItem(python.dtypes, like.type), nullptr)) : nullptr;
    if (!result.object) return kFailed;
    Py_buffer buffer;  // with no format, which would take as long as the allocation
    if (PyObject_GetBuffer(result.object, &buffer, kWritable)) return kFailed;
    result.value = {buffer.buf, nullptr, 0, kAbsent, nullptr};
    return PyBuffer_Release(&buffer), kOk;
  }

  const Names& names_;
  PyObject *const into_, *const request_;
  std::vector<Borrowed> borrowed_;
  std::vector<Result> results_;
  Reference whole_;
  void* thread_ = nullptr;
};

class PythonModule final : public Module {
 public:
  // `fields` are the names of the inputs and of the outputs, the defaults by name, and the maker of seats.
  PythonModule(const int64_t* table, PyObject* fields)
      : Module(table), names{PyTuple_GetItem(fields, 0), PyTuple_GetItem(fields, 1)}, maker_(PyTuple_GetItem(fields, 3)), borrowed_(inputs.size()) {
    for (size_t at = 0; at < inputs.size(); ++at) {
      if (PyObject* usual = PyDict_GetItem(PyTuple_GetItem(fields, 2), PyTuple_GetItem(names.inputs, at))) defaults[at] = borrowed_[at].borrow(usual);
    }
  }

  const Names names;

 private:
  // The maker gives the address of a context, or 0 and a runner.
  Status make_seat(int64_t program, Seat* seat) override {
    const Reference pair = owned(PyObject_CallFunction(maker_, "L", program));
    if (pair) *seat = {static_cast<Context*>(PyLong_AsVoidPtr(PyTuple_GetItem(pair, 0))), PyTuple_GetItem(pair, 1)};
    return pair ? kOk : kFailed;
  }

  PyObject* const maker_;
  std::vector<Borrowed> borrowed_;
};

// It takes the inputs, and then perhaps `into`, a request, and the address of a stream.
PyObject* serve_module(PyObject* self, PyObject* const* arguments, ssize_t count) {
  auto& module = *static_cast<PythonModule*>(PyLong_AsVoidPtr(self));
  auto optional = [&](int at) { return at < count && arguments[at] != kNone ? arguments[at] : nullptr; };
  PythonCall call(module.names, optional(1), count > 2 ? arguments[2] : kNone);
  if (!call.read(arguments[0])) return call.finish(kMismatch);
  return call.finish(optional(3) ? static_cast<Stream*>(PyLong_AsVoidPtr(arguments[3]))->step(call) : module.run(call));
}

}  // namespace
}  // namespace collage

using namespace collage;

// These are called with the GIL held. library.py has their signatures.
extern "C" {

void collage_python_start(PyObject* fields) {
  Reference::retain = Py_IncRef, Reference::release = Py_DecRef;
  int at = 0;
  for (PyObject** field : {&python.array_type, &python.resident_type, &python.dtypes, &python.empty, &python.empty_aligned,
                           &python.contiguous, &python.array_at, &python.fail}) {
    Py_IncRef(*field = PyTuple_GetItem(fields, at++));
  }
}

Module* collage_module(const int64_t* table, PyObject* fields) { return new PythonModule(table, fields); }

void collage_drop_module(Module* module) { delete module; }

void collage_cut_at(Module* module, int64_t elements) { module->pieces.elements = elements; }

void collage_forget_seats(Module* module) { module->forget(); }

PyObject* collage_counts(Module* module) { return Py_BuildValue("LLL", module->calls.load(), module->guarded_calls.load(), module->stacked_calls()); }

// It is a function of Python's own kind, since ctypes would take longer than a small model does.
PyObject* collage_server(Module* module) {
  static PyMethodDef definition{"serve", serve_module, kFastCall, nullptr};
  const Reference self = owned(PyLong_FromVoidPtr(static_cast<PythonModule*>(module)));
  return self ? PyCFunction_NewEx(&definition, self, nullptr) : nullptr;
}

// The number of the first program that takes a call, and its ranges' sizes. None as for a run.
PyObject* collage_choose(Module* module, PyObject* given) {
  PythonCall call(static_cast<PythonModule*>(module)->names, nullptr, kNone);
  Module::Choice choice;
  if (Status status = call.read(given) ? module->choose(call, false, &choice) : kMismatch) return call.finish(status);
  const List sizes = choice.route->range_sizes(call);
  return Py_BuildValue("LN", choice.program->number, tuple_of(sizes.first, sizes.size));
}

// A call of a lone context, at the sizes that it has been given.
PyObject* collage_serve(Context* context, PyObject* input_names, PyObject* output_names, PyObject* given) {
  const Names names{input_names, output_names};
  PythonCall call(names, nullptr, kNone);
  call.read(given);
  return call.finish(context->serve(call, nullptr), kNone);
}

Stream* collage_stream(Module* module, int last) { return new Stream(*module, last); }

void collage_drop_stream(Stream* stream) { delete stream; }

void collage_reset(Stream* stream) { stream->reset(); }

// False if the caches have to be brought to the host first.
PyObject* collage_rewind(Stream* stream, int64_t count) {
  const Status status = stream->rewind(count);
  return status && status != kMismatch ? raise(status) : Py_BuildValue("i", !status);
}

void collage_fork(Stream* stream, Stream* other) {
  if (Status status = stream->fork(*other)) raise(status);
}

// Puts a contiguous array in the place of a value of the state that is on a device.
void collage_set_state(Stream* stream, int64_t at, PyObject* array) {
  Borrowed borrowed;
  stream->kept[at].data = borrowed.borrow(array).data, stream->kept[at].object = array;
}

// None, or a value of the state with all of its capacity, and how many rows are in use if it has any spare.
PyObject* collage_state(Stream* stream, int64_t at) {
  Stream::Kept whole = stream->kept[at];
  if (!whole.type) return Py_BuildValue("");
  const int64_t rows = whole.capacity ? std::exchange(whole.shape.end()[-2], whole.capacity) : -1;
  return Py_BuildValue("NL", object_of(whole.value()), rows);
}
}
