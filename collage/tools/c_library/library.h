// What the files of the C library share.
#pragma once

#include <algorithm>
#include <memory>

#include "tables.h"

struct MODEL_model {
  collage::Arena weights;
  int level, threads;
  mutable std::atomic<int64_t> calls{0}, guarded_calls{0};
};

struct MODEL_context {
  struct Frame {
    const collage::Program* program;
    std::unique_ptr<collage::Context> context;
    std::vector<collage::Array> arrays;  // its own inputs, on the call under way
  };

  explicit MODEL_context(const MODEL_model& model);
  // Checks a call's counts and types, and fills in its defaults. With `keeps`, state is left out.
  int take(const collage_array* inputs, int input_count, const collage_array* outputs, int output_count, bool keeps);
  // Whether the call takes this frame's branch. If so, the frame has its arrays.
  bool routes(Frame& frame) const;
  int unfit() const;
  // Counts the call under way, if it has worked.
  int counted(int code) const;
  // Runs a frame that has accepted its arrays. `places` has an address for any output, or is null.
  // Gives -1 if a guard fails.
  int run(Frame& frame, void* const* places, collage_array* outputs);

  const MODEL_model& model;
  std::vector<Frame> frames;
  std::vector<collage_array> given;
  bool guarded = false;
};

namespace collage {

// Sets the thread's message, and gives `code`.
int fail(int code, const char* format, ...) __attribute__((format(printf, 2, 3)));
int64_t bytes_of(int type);

}  // namespace collage
