// What c_library/tables.py writes about a module.
#pragma once

#include "executor.h"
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

struct Choice {
  int input, others;
  Span<int64_t> values;
};

struct State {
  int input, output;
};

// A cache that a program keeps in place.
struct Room {
  int state, symbol;
  int64_t rows;
};

struct Program {
  int level;
  const char* ranges;
  Span<int64_t> table, weights;  // the offset of each weight in the file
  Span<TVMFFISafeCallType> kernels;
  Span<int> inputs;  // which of the model's each of its own is
  Span<Choice> when;
  Span<Room> rooms;
  int last;  // the symbol that asks for only the last position, or -1
};

struct Default {
  int input;
  int64_t offset;
  Span<int64_t> shape;
};

struct Tables {
  int64_t weight_bytes;
  uint32_t checksum;
  int threads;
  int uses_cache;  // the input that says whether there is a past, or -1
  Span<collage_port> inputs, outputs;
  Span<Default> defaults;
  Span<State> states;
  Span<Span<Feature>> levels;  // the best first
  Span<Program> programs;
};

extern const Tables kTables;

}  // namespace collage
