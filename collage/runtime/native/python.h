// The little of Python's stable interface that this needs, so that one build serves every Python
// and needs no headers. Arrays are seen only as buffers.
#pragma once

#include <sys/types.h>

#include "call.h"

extern "C" {
using PyObject = void;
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
  PyObject* (*function)(PyObject* self, PyObject* const* arguments, ssize_t count);
  int flags;
  const char* doc;
};
extern char _Py_NoneStruct, PyDict_Type;
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
PyObject* Py_BuildValue(const char*, ...);
int PyBuffer_IsContiguous(const Py_buffer*, char);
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
long long PyLong_AsLongLong(PyObject*);
void* PyLong_AsVoidPtr(PyObject*);
PyObject* PyLong_FromLongLong(long long);
PyObject* PyLong_FromVoidPtr(void*);
PyObject* PyObject_CallFunction(PyObject*, const char*, ...);
PyObject* PyObject_CallFunctionObjArgs(PyObject*, ...);
PyObject* PyObject_CallObject(PyObject*, PyObject*);
int PyObject_GetBuffer(PyObject*, Py_buffer*, int);
PyObject* PyObject_GetItem(PyObject*, PyObject*);
PyObject* PyObject_Type(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, ssize_t);
PyObject* PyTuple_New(ssize_t);
int PyTuple_SetItem(PyObject*, ssize_t, PyObject*);
ssize_t PyTuple_Size(PyObject*);
}

namespace collage {

PyObject* const kNone = &_Py_NoneStruct;

// What library.py lends for the life of the process, in this order.
inline struct {
  PyObject *array_type, *resident_type, *dtypes, *empty, *empty_aligned, *contiguous, *array_at, *fail;
} python;

// Takes over a new reference.
inline Reference owned(PyObject* object) {
  Reference reference(object);
  return Py_DecRef(object), reference;
}

inline PyObject* tuple_of(const int64_t* numbers, int64_t count) {
  PyObject* tuple = PyTuple_New(count);
  for (int64_t at = 0; tuple && at < count; ++at) PyTuple_SetItem(tuple, at, PyLong_FromLongLong(numbers[at]));
  return tuple;
}

// Raises what a status means, unless something has been raised already. Gives null.
inline PyObject* raise(Status status) {
  if (!PyErr_Occurred()) Py_DecRef(PyObject_CallFunction(python.fail, "iy", status, message()));
  return nullptr;
}

// False if the function raised, and that error then comes out of the call that is under way.
bool call_python(PyObject* function, int64_t number);

}  // namespace collage
