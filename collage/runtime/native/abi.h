// How a kernel is called: the little of DLPack and of TVM's stable interface that this needs, so
// that it builds with no headers but the system's.
#pragma once

#include <cstdint>

namespace collage {

struct Tensor {  // DLTensor
  void* data;
  int32_t device_type, device_index, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Argument {  // TVMFFIAny
  enum Kind : int32_t { kNone = 0, kInteger = 1, kTensor = 7 } kind;
  uint32_t padding;
  union {
    int64_t integer;
    Tensor* tensor;
  };
};

// Gives 0 unless it has failed.
using Entry = int (*)(void* self, const Argument* arguments, int32_t count, Argument* result);

// A kernel, a list of library calls or a callback.
struct Function {
  Entry entry;
  void* self;
};

}  // namespace collage
