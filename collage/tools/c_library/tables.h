// What c_library/tables.py writes about a module.
#pragma once

#include "abi.h"
#include "model.h"

namespace collage {

template <class Item>
struct Span {
  const Item* first;
  int size;
  const Item* begin() const { return first; }
  const Item* end() const { return first + size; }
  const Item& operator[](int at) const { return first[at]; }
};

// On x86-64, a bit of one register that CPUID gives. On AArch64, a bit of AT_HWCAP.
struct Feature {
  const char* name;
  unsigned leaf, subleaf, word, bit;
  unsigned saved;  // the registers that the system must save, as bits of XCR0
};

// A part of the file of weights.
struct Weight {
  int64_t offset, bytes;
  uint32_t checksum;
};

struct Code {
  const int64_t* table;
  Span<int> weights;
  Span<Entry> kernels;  // for each instruction
  bool is_reserve;
};

struct Level {
  Span<Feature> needs;
  const int64_t* table;
  Span<Code> programs;
};

struct Default {
  int input, weight;
  Span<int64_t> shape;
};

struct Tables {
  int64_t weight_bytes;
  int threads;
  Span<collage_port> inputs, outputs;
  Span<Weight> weights;
  Span<Default> defaults;
  Span<Level> levels;  // the best first
};

extern const Tables kTables;

}  // namespace collage
