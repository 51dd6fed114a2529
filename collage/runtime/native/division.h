// How a parallel loop is cut into pieces, and those into a share for each thread.
#pragma once

#include <algorithm>
#include <cstdint>

namespace collage {

// The iterations of a loop that has not said how many it has, such as one of an older module.
constexpr int64_t kUnknownIterations = INT32_MAX;

struct Division {
  static constexpr int kPiecesInShare = 16;  // at most
  int pieces, shares;

  // A kernel gives each piece its iterations over the pieces, rounded up. So only some counts of
  // pieces leave none empty.
  static Division of(int64_t iterations, int threads) {
    if (iterations <= 1 || threads <= 1) return {1, 1};
    const int64_t each = (iterations - 1) / (threads * kPiecesInShare) + 1;
    const int pieces = (iterations - 1) / each + 1;
    return {pieces, std::min(pieces, threads)};
  }

  // The caller's share is first. It starts soonest, so it is never one of the smaller.
  int first_piece(int share) const { return (share * pieces + shares - 1) / shares; }
};

}  // namespace collage
