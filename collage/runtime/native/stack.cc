#include "stack.h"

#include <algorithm>
#include <cstring>

namespace collage {
namespace {

// So many calls are worth a thread each, however many more threads there are.
constexpr int kEnoughCalls = 8;

// Calls `work(at)` for each number below `count`, in order, on whichever thread is free.
template <class Work>
bool share_out(Caller& caller, size_t count, Work work) {
  struct Shared {
    Work& work;
    size_t count;
    std::atomic<size_t> next{0};
  } shared{work, count};
  auto task = [](int, Team*, void* closure) {
    Shared& own = *static_cast<Shared*>(closure);
    for (size_t at; own.next.load(std::memory_order_relaxed) < own.count && (at = own.next++) < own.count;) {
      if (!own.work(at)) return -1;
    }
    return 0;
  };
  return count == 1 ? work(0) : !count || !caller.launch(task, &shared, count);
}

}  // namespace

bool Stack::run(const std::vector<Member>& members) {
  members_ = members;
  const Context& first = *members[0].context;
  Caller caller(first.threads, first.openmp, first.shared);
  memory_.resize(std::max(memory_.size(), first.segments_.size()));
  bool worked = lay_out(0);
  for (size_t at = 0; worked && at < first.instructions.size(); ++at) {
    const Instruction& step = first.instructions[at];
    worked = (step.starts < 0 || lay_out(step.starts)) && (step.rows.most ? run_together(at) : run_each(at, caller));
  }
  end_loans(worked, caller);
  return worked;
}

// The blocks lie in the program's own order, each with the part of every call in turn.
bool Stack::lay_out(int64_t segment) {
  for (const Member& member : members_) {
    if (segment && member.context->plan(segment)) return false;
  }
  const Context& first = *members_[0].context;
  auto room = [&](const Context& context, int64_t at) {
    const Context::Block& block = context.blocks_[at];
    const int64_t bytes = context.operands[block.operands[0]].bytes;
    return block.any_address ? bytes : whole_lines(bytes);
  };
  starts_.assign(first.blocks_.size(), 0), ends_.assign(first.blocks_.size(), 0);
  int64_t total = 0;
  for (int64_t at : first.segments_[segment].blocks) {
    for (int64_t below : first.blocks_[at].above) starts_[at] = std::max(starts_[at], ends_[below]);
    int64_t bytes = 0;
    for (const Member& member : members_) bytes += first.blocks_[at].stacked ? room(*member.context, at) : 0;
    total = std::max(total, ends_[at] = starts_[at] + whole_lines(bytes));
  }
  char* const base = memory_[segment].fit(total);
  if (!base) return false;
  for (const Member& member : members_) {
    Context& context = *member.context;
    for (int64_t at : first.segments_[segment].blocks) {
      Context::Block& block = context.blocks_[at];
      if (!block.stacked) continue;
      const Operand& whole = context.operands[block.operands[0]];
      if (block.operands[0] < context.inputs_ && whole.bytes) std::memcpy(base + starts_[at], whole.tensor.data, whole.bytes);
      loans_.push_back({&context, at, block.outside});
      context.lend(block, base + starts_[at]);
      starts_[at] += room(context, at);
    }
  }
  return true;
}

// Once for each run of calls whose rows lie end to end, and are no more than the kernel takes.
bool Stack::run_together(int64_t instruction) {
  for (size_t start = 0, end; start < members_.size(); start = end) {
    Context& first = *members_[start].context;
    const Instruction& step = first.instructions[instruction];
    int64_t rows = first.sizes[step.rows.count];
    for (end = start + 1; end < members_.size(); ++end) {
      const Context &before = *members_[end - 1].context, &next = *members_[end].context;
      auto follows = [&](int64_t at) {
        const Operand& own = before.operands[at];
        return own.kind != Operand::kBlock || static_cast<char*>(own.tensor.data) + own.bytes == next.operands[at].tensor.data;
      };
      if (rows + next.sizes[step.rows.count] > step.rows.most || !std::all_of(step.operands.begin(), step.operands.end(), follows)) break;
      rows += next.sizes[step.rows.count];
    }
    int64_t result = 0;
    if (end == start + 1 || !rows ? first.perform(step, &result) || first.conclude(step, result) : !run_rows(first, step, rows)) return false;
  }
  return true;
}

// For a moment, the first call's context has the sizes of one call with all of the rows.
bool Stack::run_rows(Context& first, const Instruction& step, int64_t rows) {
  auto reshape = [&] {
    first.formulas_.evaluate(first.sizes.data());
    bool fits = true;
    for (int64_t at : step.operands) fits &= first.operands[at].kind != Operand::kBlock || !first.shape(first.operands[at]);
    return fits;
  };
  symbols_.assign(first.sizes.begin(), first.sizes.begin() + first.formulas_.symbols);
  first.sizes[step.rows.symbol] = rows;
  for (int64_t at = 0; at < step.rows.fixed.size; at += 2) first.sizes[step.rows.fixed[at]] = step.rows.fixed[at + 1];
  int64_t result = 0;
  const bool worked = reshape() && !first.perform(step, &result) && !first.conclude(step, result);
  std::copy(symbols_.begin(), symbols_.end(), first.sizes.begin());
  return reshape() && worked;
}

// A call that has over a thread's share of the work gets all the threads. The others get one each.
bool Stack::run_each(int64_t instruction, Caller& caller) {
  tasks_.clear();
  int64_t left = 0;
  for (const Member& member : members_) {
    int64_t bytes = 0;
    for (int64_t at : member.context->instructions[instruction].operands) {
      const Operand& operand = member.context->operands[at];
      bytes += operand.kind == Operand::kBlock ? operand.bytes : 0;
    }
    tasks_.push_back({member.context, bytes * member.rows, 0}), left += bytes * member.rows;
  }
  std::sort(tasks_.begin(), tasks_.end(), [](const Task& a, const Task& b) { return a.cost > b.cost; });
  auto perform = [&](Task& task) { return !task.context->perform(task.context->instructions[instruction], &task.result); };
  const int shares = std::min(caller.share(), kEnoughCalls);
  size_t done = 0;
  // A library has threads of its own.
  for (; done < tasks_.size() && (caller.openmp || 4 * shares * tasks_[done].cost > 5 * left); left -= tasks_[done++].cost) {
    if (!perform(tasks_[done])) return false;
  }
  if (!share_out(caller, tasks_.size() - done, [&](size_t at) { return perform(tasks_[done + at]); })) return false;
  return std::none_of(tasks_.begin(), tasks_.end(), [&](const Task& task) { return task.context->conclude(task.context->instructions[instruction], task.result); });
}

// Outputs move to where each context would have written them.
void Stack::end_loans(bool worked, Caller& caller) {
  struct Copy {
    const Operand* whole;
    const void* source;
  };
  std::vector<Copy> copies;
  for (const Loan& loan : loans_) {
    Context::Block& block = loan.context->blocks_[loan.block];
    const Operand& whole = loan.context->operands[block.operands[0]];
    if (worked && block.is_output && block.operands[0] >= loan.context->inputs_ && whole.bytes) copies.push_back({&whole, whole.tensor.data});
    loan.context->lend(block, loan.before);
  }
  loans_.clear();
  share_out(caller, copies.size(), [&](size_t at) { return std::memcpy(copies[at].whole->tensor.data, copies[at].source, copies[at].whole->bytes), true; });
}

}  // namespace collage
