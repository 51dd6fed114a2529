#include "module.h"

#include <algorithm>
#include <string>

namespace collage {
namespace {

// Every module, for the handlers of a fork.
Module* newest_module = nullptr;
pthread_mutex_t modules_lock = PTHREAD_MUTEX_INITIALIZER;

}  // namespace

Module::Module(const int64_t* table) {
  Reader in{table};
  for (std::vector<Port>* ports : {&inputs, &outputs}) {
    in.each(*ports, [&](Port& port) { port = {in.text(), in.number(), in.number()}; });
  }
  in.each(states, [&](State& state) { state = {in.number(), in.number(), in.number()}; });
  past_flag = in.number(), past_flag_shape = in.list();
  position_axes = in.list(), no_positions = in.text(), placed_ = in.text();
  seats_.resize(2 * in.number()), defaults.resize(inputs.size());
  most_seats_ = in.number();
  if (!most_seats_) most_seats_ = std::max(2 * pool_cores(), 4);
  pieces = {in.list(), in.number(), in.number()};
  const int64_t threads = in.number();
  pieces.elements *= threads ? threads : pool_cores();
  buffers = {in.list(), in.list(), in.list()};
  in.each(routes_, [&](Route& route) { route.read(in); });

  [[maybe_unused]] static const int once = pthread_atfork(before_fork, [] { after_fork(false); }, [] { after_fork(true); });
  Locked locked(modules_lock);
  older_ = std::exchange(newest_module, this);
}

Module::~Module() {
  Locked locked(modules_lock);
  Module** link = &newest_module;
  while (*link != this) link = &(*link)->older_;
  *link = older_;
}

Status Module::choose(Call& call, bool blanks, Choice* choice) const {
  for (size_t at = 0; at < inputs.size(); ++at) {
    const Port& port = inputs[at];
    Value& value = call.inputs[at];
    if (!value.type && blanks && port.state >= 0) continue;
    if (!value.type) value = defaults[at];
    if (!value.type) return fail(kMismatch, "Input %s is missing.", port.name);
    if (port.type != kObject && value.type != port.type) return fail(kMismatch, "Input %s has another type than the model's.", port.name);
  }
  const bool guarded = choice->route;
  std::string refusal;
  for (const Route* route = guarded ? choice->route + 1 : routes_.data(); route != routes_.data() + routes_.size(); ++route) {
    if (!route->is_chosen(call)) continue;
    if (Status status = route->check_indices(call, inputs.data())) return status;
    if (!route->admit(call, inputs.data())) return *choice = {route, &route->program_for(call)}, kOk;
    refusal = message();
  }
  if (guarded) return fail(kOutOfRange, "The call's values are not such as the module's kernels assume.");
  if (refusal.empty()) return fail(kOutOfRange, "The call takes a branch that was not placed. The module is for: %s.", placed_);
  return fail(kOutOfRange, "%s", refusal.c_str());
}

Status Module::run(Call& call, bool blanks) {
  bool guarded = false;
  const int64_t count = blanks ? 1 : count_pieces(call);
  const Status status = !blanks && has_buffers(call) ? run_in_buffers(call, &guarded)
                        : count > 1                  ? run_in_pieces(call, count, &guarded)
                                                     : run_whole(call, blanks, &guarded);
  if (!status) ++calls, guarded_calls += guarded;
  return status;
}

Status Module::run_whole(Call& call, bool blanks, bool* guarded) {
  Choice choice;
  for (;; *guarded = true, call.retract()) {
    Seat seat;
    Status status;
    if ((status = choose(call, blanks, &choice))) return status;
    const Route& route = *choice.route;
    const Program& program = *choice.program;
    const int64_t rows = program.stacked < 0 ? 0 : call.sizes[program.stacked];
    const bool is_short = 0 < rows && rows <= Batcher::kFewRows;
    if ((status = borrow(program.number, is_short, call, &seat))) return status;
    status = call.prepare(route, program, !seat.context);
    if (!status && seat.context) {
      Context& context = *seat.context;
      std::copy_n(call.sizes.begin(), route.formulas.symbols, context.sizes.begin());
      status = context.serve(call, route.sources.first, [&] {
        if (is_short && !context.calls_back) return batcher_.run_short(context, program.number, rows);
        return blanks && rows > Batcher::kFewRows ? batcher_.run_long(context) : context.run(0, context.instructions.size());
      });
    } else if (!status) {
      status = call.delegate(seat.runner, route, call);
    }
    give_back(program.number, is_short, &seat);
    if (status != kGuardFailed) return status;
  }
}

// It makes a seat when all are taken, up to a limit. After that, callers wait in line.
Status Module::borrow(int64_t program, bool is_short, Call& call, Seat* seat) {
  Seats& seats = seats_[2 * program + is_short];
  const int64_t most = std::max<int64_t>(most_seats_, is_short * Batcher::kMostCalls);
  bool waits, makes;
  {
    Locked locked(lock_);
    const int64_t ticket = seats.tickets++;
    auto must_wait = [&] { return ticket != seats.turn || (seats.free.empty() && seats.made >= most); };
    if ((waits = must_wait())) call.pause();
    while (must_wait()) pthread_cond_wait(&changed_, &lock_);
    if (++seats.turn != seats.tickets) pthread_cond_broadcast(&changed_);
    seats.made += makes = seats.free.empty();
    if (!makes) *seat = seats.free.back(), seats.free.pop_back();
  }
  if (waits) call.resume();
  const Status status = makes ? make_seat(program, seat) : kOk;
  if (status) give_back(program, is_short, nullptr);
  return status;
}

// With null, one could not be made.
void Module::give_back(int64_t program, bool is_short, const Seat* seat) {
  Locked locked(lock_);
  Seats& seats = seats_[2 * program + is_short];
  seat ? seats.free.push_back(*seat) : void(--seats.made);
  if (seats.turn != seats.tickets) pthread_cond_broadcast(&changed_);
}

void Module::forget() {
  Locked locked(lock_);
  seats_.assign(seats_.size(), {});
}

void Module::keep_spare(std::vector<Arena> memory) {
  Locked locked(lock_);
  if (static_cast<int>(spare_.size()) < pool_cores()) spare_.push_back(std::move(memory));
}

std::vector<Arena> Module::take_spare() {
  Locked locked(lock_);
  std::vector<Arena> memory(states.size());
  if (!spare_.empty()) memory.swap(spare_.back()), spare_.pop_back();
  return memory;
}

void Module::before_fork() {
  pthread_mutex_lock(&modules_lock);
  for (Module* module = newest_module; module; module = module->older_) pthread_mutex_lock(&module->lock_);
}

// In a child, the seats that were lent are lost with their callers, and nobody is waiting.
void Module::after_fork(bool in_child) {
  for (Module* module = newest_module; module; module = module->older_) {
    if (in_child) {
      pthread_cond_init(&module->changed_, nullptr);
      module->batcher_.restart();
      for (Seats& seats : module->seats_) seats.made = seats.free.size(), seats.turn = seats.tickets;
    }
    pthread_mutex_unlock(&module->lock_);
  }
  pthread_mutex_unlock(&modules_lock);
}

}  // namespace collage
