// What c_library/tables.py writes about a module.
#pragma once

#include "abi.h"
#include "model.h"
#include "pool.h"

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
struct Stored {
  int64_t offset, bytes;
  uint32_t checksum;
};

struct Weight {
  int stored;
  int64_t offset;         // in memory
  const int64_t* recipe;  // null if it is stored as its kernels read it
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

struct Services {
  decltype(&collage_launch) launch;
  decltype(&collage_announce) announce;
  decltype(&collage_threads) threads;
  decltype(&collage_take_scratch) take;
  decltype(&collage_give_scratch) give;
  char* (*message)();
  int message_bytes;
};

struct Tables {
  void (*connect)(const Services&);
  int64_t file_bytes, memory_bytes;
  int threads;  // 0 for one on each core
  Span<collage_port> inputs, outputs;
  Span<Stored> stored;
  Span<Weight> weights;
  Span<Default> defaults;
  Span<Level> levels;  // the best first
};

extern const Tables kTables;

}  // namespace collage
