// Reading the flat lists of numbers that table.py and routing.py write.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace collage {

struct List {
  const int64_t* first;
  int64_t size;
  const int64_t* begin() const { return first; }
  const int64_t* end() const { return first + size; }
  int64_t operator[](int64_t at) const { return first[at]; }
};

struct Reader {
  const int64_t* at;

  int64_t number() { return *at++; }
  List list() {
    const List found{at + 1, *at};
    at = found.end();
    return found;
  }
  const char* text() { return reinterpret_cast<const char*>(list().first); }
  template <class Item, class Read>
  void each(std::vector<Item>& items, Read read) {
    items = std::vector<Item>(number());
    for (Item& item : items) read(item);
  }
};

// Sizes are kept in one array: the symbols, and then each formula's value.
struct Formulas {
  int64_t symbols;
  // A term is a whole number, and then pairs of an earlier size and its divisor. A negative one is the
  // complement of another earlier size, and the factor is the less of the two.
  std::vector<List> sums;

  void read(Reader& in) {
    symbols = in.number();
    in.each(sums, [&](List& sum) { sum = in.list(); });
  }
  int64_t count() const { return symbols + sums.size(); }
  void evaluate(int64_t* sizes) const {
    int64_t* value = sizes + symbols;
    for (List sum : sums) {
      uint64_t total = 0;
      for (Reader in{sum.begin()}; in.at != sum.end();) {
        uint64_t term = in.number();
        const List factors = in.list();
        for (int64_t at = 0; at < factors.size; at += 2) {
          const int64_t top = sizes[factors[at]], bottom = factors[at + 1];
          term *= bottom == 1 ? top : bottom < 0 ? std::min(top, sizes[~bottom]) : top / bottom - (top % bottom < 0);
        }
        total += term;
      }
      *value++ = total;
    }
  }
};

}  // namespace collage
