// Which of a module's programs a call is for. routing.py writes the table that this reads.
#pragma once

#include "call.h"
#include "table.h"

namespace collage {

// A route's first symbols: whether only the last position is wanted, and then each state's capacity.
constexpr int kLastSymbol = 0, kFirstCapacity = 1;

struct Port {
  const char* name;  // in quotes
  int64_t type;
  int64_t state;  // which of the stream's values it is, or -1
};

struct Program {
  int64_t number, least_work;
  int64_t stacked;  // the position in the sizes of the rows that a call adds to a stack, or -1
  List capacities;  // for each state that it can keep in place, the most rows that this comes to
  List rows;        // and the position in the sizes of how many it has after this call
  int64_t any_address;  // whether those need not be aligned
};

// The programs for one way that the model's branches can go, and the calls that they take.
struct Route {
  struct Choice {
    int64_t input, others;
    List values;
  };
  struct Limit {
    int64_t input, size;
    const char* node;
  };
  struct Range {
    int64_t low, high, step;
    const char *name, *bounds;
    List places;  // pairs of an input and an axis. The first that is there gives the size.
  };
  struct Ceiling {
    int64_t place, most;
    const char* text;
  };
  struct Shape {
    int64_t rank;        // -1 if any value will do
    List fixed, places;  // for each axis: its size or -1, and its position in the sizes
    const char* text;
  };

  void read(Reader& in);
  // Whether the values of the inputs that choose a branch lead here.
  bool is_chosen(const Call& call) const;
  Status check_indices(const Call& call, const Port* ports) const;
  // Works out the call's sizes. An input that is absent is state that is yet to be made.
  Status admit(Call& call, const Port* ports) const;
  const Program& program_for(const Call& call) const;
  List range_sizes(const Call& call) const;

  Formulas formulas;
  int64_t work;
  std::vector<Choice> when;
  std::vector<Limit> limits;
  std::vector<Range> ranges;  // they are the last symbols
  std::vector<Ceiling> ceilings;
  List sources;               // the module's inputs that its programs read
  std::vector<Shape> shapes;  // of those
  std::vector<Program> programs;
};

}  // namespace collage
