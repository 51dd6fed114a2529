// Runs several calls of one program in step, so that they share one pass over its weights.
#pragma once

#include "context.h"

namespace collage {

// Each call keeps its own context, sizes and caches. An instruction that has `Rows` runs once, on the
// rows of all the calls end to end, so the blocks that it uses are lent from here. Any other runs
// for each call by itself. lower/stacks.py finds out which are which.
class Stack {
 public:
  struct Member {
    Context* context;
    int64_t rows;
  };

  // The contexts must be ready to run. If it fails, they still are, and each can be run alone.
  bool run(const std::vector<Member>& members);

 private:
  struct Loan {
    Context* context;
    int64_t block;
    char* before;
  };
  struct Task {
    Context* context;
    int64_t cost, result;
  };

  bool lay_out(int64_t segment);
  bool run_together(int64_t instruction);
  bool run_rows(Context& first, const Instruction& step, int64_t rows);
  bool run_each(int64_t instruction, Caller& caller);
  void end_loans(bool worked, Caller& caller);

  std::vector<Member> members_;
  std::vector<Arena> memory_;  // for each segment
  std::vector<Loan> loans_;
  std::vector<Task> tasks_;
  std::vector<int64_t> starts_, ends_, symbols_;
};

}  // namespace collage
