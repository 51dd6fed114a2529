// Makes a list of C calls into a library, such as oneDNN, with no Python in between.
#include <pthread.h>
#include <sched.h>

#include <cstring>

#include "context.h"
#include "python.h"

namespace collage {
namespace {

// Laid out as in runtime/cpu/c_calls.py. On both x86-64 and AArch64, integers and floats travel
// apart, and a function ignores arguments beyond its own, so one signature serves all.
constexpr int kArguments = 18, kMostSlots = 256;
// What an argument is, if it is not a tensor's address. Extents count down, one for each tensor.
enum Source { kValue = -1, kSlot = -2, kSlotAddress = -3, kFirstExtent = -4 };
struct CCall {
  int64_t function, checked;
  float floats[2];
  int64_t tensors[kArguments];  // the tensor whose address is added to the value, or a `Source`
  int64_t values[kArguments];
};

// Each list ends with a call whose function is null.
struct CCalls {
  const CCall *with_team, *alone;
  int64_t one_at_a_time;
};

// For each of the sizes that were used last, a row of numbers that the calls read as their slots.
// All contexts share it. It is laid out as in runtime/cpu/size_table.py.
struct SizeTable {
  struct State {
    int64_t users, used_at;  // `used_at` is 0 while the row has no valid contents
  };
  int64_t most, symbols, slots;
  int64_t scratches;  // this many slots come first and hold a count of bytes, which a call gets memory for
  int64_t* keys;      // the symbols' values, for each row
  State* states;
  int64_t* rows;  // whether there is anything to compute, and then the slots
  int64_t filled, clock;
};

struct CCallsBySize {
  CCalls calls;
  SizeTable* table;
  const int64_t* const* symbols;  // where this context has their values
  void* fill;                     // a Python function, which writes a row for those values
};

pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER, tables = PTHREAD_MUTEX_INITIALIZER;

// Bit 0 of `axes` is what a size of 0 counts as. The other bits choose axes, from the last one back.
int64_t extent(const Tensor& tensor, int64_t axes) {
  int64_t product = 1;
  for (int back = 1; axes >> back; ++back) {
    const int64_t size = axes >> back & 1 ? tensor.shape[tensor.rank - back] : 1;
    product *= size ? size : axes & 1;
  }
  return product;
}

int64_t argument(int64_t source, int64_t value, const Argument* arguments, int64_t* slots) {
  auto tensor = [&](int64_t at) -> const Tensor& { return *arguments[at].tensor; };
  if (source == kValue) return value;
  if (source == kSlot) return slots[value];
  if (source == kSlotAddress) return reinterpret_cast<int64_t>(slots + value);
  return source < 0 ? extent(tensor(kFirstExtent - source), value) : reinterpret_cast<int64_t>(tensor(source).data) + value;
}

int make(const CCall* call, const Argument* arguments, int64_t* slots) {
  for (; call->function; ++call) {
    int64_t v[kArguments];
    for (int i = 0; i < kArguments; ++i) v[i] = argument(call->tensors[i], call->values[i], arguments, slots);
    using I = int64_t;
    using Signature = int (*)(float, float, I, I, I, I, I, I, I, I, I, I, I, I, I, I, I, I, I, I);
    const int status = reinterpret_cast<Signature>(call->function)(
        call->floats[0], call->floats[1], v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7], v[8], v[9],
        v[10], v[11], v[12], v[13], v[14], v[15], v[16], v[17]);
    if (call->checked && status) return status;
  }
  return 0;
}

// A library has planned for a whole team, or for one thread, and leaves work undone if OpenMP gives
// it fewer threads than that.
struct OnTeam {
  const CCall* calls;
  const Argument* arguments;
  int64_t* slots;
  const OpenMp& openmp;
  int threads, status;

  static void* make_calls(void* self) {
    OnTeam& own = *static_cast<OnTeam*>(self);
    const int before = own.openmp.most_threads(), dynamic = own.openmp.is_dynamic();
    own.openmp.set_threads(own.threads), own.openmp.set_dynamic(0);
    own.status = make(own.calls, own.arguments, own.slots);
    own.openmp.set_threads(before), own.openmp.set_dynamic(dynamic);
    return nullptr;
  }

  int run() {
    if (!openmp.in_parallel()) return make_calls(this), status;
    pthread_t outside;  // inside the program's own parallel region, a team would be of one
    return pthread_create(&outside, nullptr, make_calls, this) || pthread_join(outside, nullptr) ? -1 : status;
  }
};

// Callers that have less than a whole team's cores each, but more than one, take turns at a whole team.
int make_on_team(const CCalls& calls, const Argument* arguments, int64_t* slots) {
  const Caller& caller = *Caller::current();
  const int share = caller.share();
  const CCall* list = share > 1 ? calls.with_team : calls.alone;
  const bool waits = calls.one_at_a_time || (1 < share && share < caller.threads);
  if (waits) pthread_mutex_lock(&turn);
  const int status = caller.openmp ? OnTeam{list, arguments, slots, *caller.openmp, share > 1 ? caller.threads : 1}.run() : make(list, arguments, slots);
  if (waits) pthread_mutex_unlock(&turn);
  return status ? fail(kFailed, "a library call gave status %d", status) : 0;
}

// With `tables` locked: the row that has these sizes, or -1.
int64_t row_with(const SizeTable& table, const int64_t* const* symbols) {
  for (int64_t row = 0; row < table.filled; ++row) {
    int64_t same = 0;
    while (same < table.symbols && table.keys[row * table.symbols + same] == *symbols[same]) ++same;
    if (same == table.symbols && table.states[row].used_at) return row;
  }
  return -1;
}

// With `tables` locked: a new row, or else the least recently used of those that no call is using, or -1.
int64_t spare_row(SizeTable& table) {
  if (table.filled < table.most) return table.filled++;
  int64_t oldest = -1;
  for (int64_t row = 0; row < table.most; ++row) {
    const SizeTable::State& state = table.states[row];
    if (!state.users && (oldest < 0 || state.used_at < table.states[oldest].used_at)) oldest = row;
  }
  return oldest;
}

// A row for this call's sizes, which stays as it is until it is given back. `known` if it is written already.
int64_t borrow(SizeTable& table, const int64_t* const* symbols, bool* known) {
  for (;; sched_yield()) {
    Locked locked(tables);
    int64_t row = row_with(table, symbols);
    if (!(*known = row >= 0) && (row = spare_row(table)) >= 0) {
      table.states[row].used_at = 0;
      for (int64_t at = 0; at < table.symbols; ++at) table.keys[row * table.symbols + at] = *symbols[at];
    }
    if (row >= 0) return ++table.states[row].users, row;
  }
}

void give_back(SizeTable& table, int64_t row, bool written) {
  Locked locked(tables);
  --table.states[row].users;
  if (written) table.states[row].used_at = ++table.clock;
}

// The calls may write to their slots, so they get a copy.
int make_with_row(const CCallsBySize& sized, const int64_t* row, const Argument* arguments) {
  if (!row[0]) return 0;
  const SizeTable& table = *sized.table;
  int64_t slots[kMostSlots], taken = 0;
  std::memcpy(slots, row + 1, table.slots * sizeof *slots);
  for (; taken < table.scratches; ++taken) {
    if (!(slots[taken] = reinterpret_cast<int64_t>(collage_take_scratch(0, 0, slots[taken], 0, 0)))) break;
  }
  const int status = taken == table.scratches ? make_on_team(sized.calls, arguments, slots) : -1;
  while (taken--) collage_give_scratch(0, 0, reinterpret_cast<void*>(slots[taken]));
  return status;
}

}  // namespace
}  // namespace collage

using namespace collage;

extern "C" int collage_c_calls(void* self, const Argument* arguments, int32_t, Argument*) {
  return make_on_team(*static_cast<CCalls*>(self), arguments, nullptr);
}

extern "C" int collage_c_calls_by_size(void* self, const Argument* arguments, int32_t, Argument*) {
  const CCallsBySize& sized = *static_cast<CCallsBySize*>(self);
  SizeTable& table = *sized.table;
  bool known;
  const int64_t row = borrow(table, sized.symbols, &known);
  const bool written = known || call_python(sized.fill, row);
  const int status = written ? make_with_row(sized, table.rows + row * (1 + table.slots), arguments) : -1;
  give_back(table, row, written);
  return status;
}
