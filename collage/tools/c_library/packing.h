// The steps of weights.py's recipes, which rearrange a weight for its kernel.
#pragma once

#include <algorithm>
#include <cstring>

#include "table.h"

namespace collage::packing {

struct Axis {
  int64_t size, from, to;  // the strides are in bytes
};

template <class Move>
void copy_block(const Axis* axis, const Axis* last, const char* from, char* to, Move move) {
  const auto [size, from_stride, to_stride] = *axis;
  for (int64_t at = 0; at < size; ++at, from += from_stride, to += to_stride) {
    axis == last ? move(from, to) : copy_block(axis + 1, last, from, to, move);
  }
}

// It halves the longest axis until a block fits in the cache, whatever the strides are.
template <class Move>
void copy(std::vector<Axis>& axes, int64_t count, const char* from, char* to, Move move) {
  if (count <= 4096) return copy_block(axes.data(), &axes.back(), from, to, move);
  Axis& longest = *std::max_element(axes.begin(), axes.end(), [](Axis a, Axis b) { return a.size < b.size; });
  const int64_t whole = longest.size, half = whole / 2;
  longest.size = half, copy(axes, count / whole * half, from, to, move);
  longest.size = whole - half, copy(axes, count / whole * longest.size, from + half * longest.from, to + half * longest.to, move);
  longest.size = whole;
}

inline void transpose(Reader& in, const char* from, char* to, int64_t bytes) {
  int64_t run = in.number();
  const List shape = in.list(), order = in.list();
  int64_t rank = shape.size;
  while (rank > 1 && order[rank - 1] == rank - 1) run *= shape[--rank];
  std::vector<int64_t> strides(rank, run);
  for (int64_t at = rank - 1; at > 0; --at) strides[at - 1] = strides[at] * shape[at];
  std::vector<Axis> axes(rank);
  for (int64_t at = rank, stride = run; at--; stride *= axes[at].size) axes[at] = {shape[order[at]], strides[order[at]], stride};
  if (run == 4) return copy(axes, bytes / run, from, to, [](const char* from, char* to) { std::memcpy(to, from, 4); });
  copy(axes, bytes / run, from, to, [run](const char* from, char* to) { std::memcpy(to, from, run); });
}

inline void pad(Reader& in, const char* from, char* to, int64_t bytes) {
  const int64_t rows = in.number(), old = in.number(), row = bytes / rows;
  for (int64_t at = 0; at < rows; ++at, from += old, to += row) std::memcpy(to, from, old), std::memset(to + old, 0, row - old);
}

inline void take(Reader& in, const char* from, char* to, int64_t) {
  const int64_t rows = in.number(), length = in.number(), inner = in.number();
  const List indices = in.list();
  for (int64_t at = 0; at < rows; ++at, from += length * inner) {
    for (int64_t index : indices) std::memcpy(to, from + index * inner, inner), to += inner;
  }
}

// A small matrix times the weight.
inline void mix(Reader& in, const char* from, char* to, int64_t) {
  constexpr int64_t kBlock = 256;
  const int64_t depth = in.number(), width = in.number();
  const List matrix = in.list();
  std::vector<float> terms(depth * kBlock);
  for (int64_t start = 0; start < width; start += kBlock) {
    const int64_t bytes = 4 * std::min(kBlock, width - start);
    for (int64_t k = 0; k < depth; ++k) std::memcpy(&terms[k * kBlock], from + 4 * (k * width + start), bytes);
    for (int64_t row = 0; row < matrix.size / depth; ++row) {
      float sums[kBlock] = {}, factor;
      for (int64_t k = 0; k < depth; ++k) {
        std::memcpy(&factor, &matrix.first[row * depth + k], 4);
        for (int64_t at = 0; at < kBlock; ++at) sums[at] += factor * terms[k * kBlock + at];
      }
      std::memcpy(to + 4 * (row * width + start), sums, bytes);
    }
  }
}

// Each is told how many bytes it makes.
constexpr void (*kSteps[])(Reader&, const char*, char*, int64_t) = {transpose, pad, take, mix};

}  // namespace collage::packing
