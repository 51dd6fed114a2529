// What takes the place of some of ONNX Runtime's functions. Each still calls the program's own.
#pragma once

#include "session.h"

namespace collage::bridge {

// Which function of which ONNX Runtime this thread has just called. A hook reads it first.
struct Entered {
  const Api* api;
  void* function;
  int slot;
};
inline thread_local Entered entered;

struct Known {
  ByAddress<Given> options;
  ByAddress<std::unique_ptr<Session>> sessions;
  ByAddress<Inputs> bindings;  // only while recording
  int shared_threads = 0;
};

// It holds `shared_lock` until the end of the expression, or of the block if it is given a name.
struct known : Locked {
  known() : Locked(shared_lock) {}
  Known* operator->() const {
    static Known* all = nullptr;
    return all ? all : all = new Known;
  }
};

template <class Change>
Error noting(Error error, const void* options, Change change) {
  if (const known all; Given* given = error ? nullptr : all->options.find(options)) change(*given);
  return error;
}

inline Given given_to(const void* options) {
  if (!options) return {};
  const known all;
  const Given* found = all->options.find(options);
  Given given = found ? *found : Given{{"options that were made out of Collage's sight"}};
  if (given.shares_threads) given.threads = all->shared_threads;
  return given;
}

inline Session* session_of(const OrtSession* handle) {
  const known all;
  const auto* found = all->sessions.find(handle);
  return found ? found->get() : nullptr;
}

template <class Options>
Error make_options(Options** options) {
  void* const function = entered.function;
  const Error error = reinterpret_cast<Error (*)(Options**)>(function)(options);
  if (!error) known()->options.set(*options, {.library = function});
  return error;
}

template <class Options>
void release_options(Options* options) {
  const auto release = reinterpret_cast<void (*)(Options*)>(entered.function);
  known()->options.take(options);
  release(options);
}

template <class Options>
Error add_entry(Options* options, const char* key, const char* value) {
  return noting(reinterpret_cast<decltype(&add_entry<Options>)>(entered.function)(options, key, value), options, [&](Given& given) {
    if (!includes(given.entries, key)) given.entries.push_back(key);
    if (!std::strcmp(key, "session.model_external_initializers_file_folder_path")) given.data_folder = value;
  });
}

inline Error note_doubt(Error error, const void* options, const Text& doubt) {
  return noting(error, options, [&](Given& given) { includes(given.doubts, doubt) ? void() : given.doubts.push_back(doubt); });
}

// One that fails has changed nothing: programs try a GPU, and go on without it.
inline Error doubtful(void* options, void* a, void* b, void* c, void* d, void* e, void* f, void* g) {
  const auto [api, function, slot] = entered;
#define COLLAGE_NAME(own, name) slot == own ? #name:
  const char* name = COLLAGE_DOUBTS(COLLAGE_NAME) "";
  return note_doubt(reinterpret_cast<decltype(&doubtful)>(function)(options, a, b, c, d, e, f, g), options, name);
}

// Each of the ways to make a session.
template <class Make, class... Model>
Error make_session(const Api& api, const OrtEnv* env, const OrtSessionOptions* options, OrtSession** out, Make make, Model... model) {
  if (!env || !out) return make();
  auto session = std::make_unique<Session>(api, model...);
  const Error error = session->open(env, options, given_to(options), out, make);
  if (!error && session->matters()) known()->sessions.set(*out, std::move(session));
  return error;
}

template <class... More>
struct Making {
  static Error from_path(const OrtEnv* env, const char* path, const OrtSessionOptions* options, More... more, OrtSession** out) {
    auto make = [=, own = reinterpret_cast<decltype(&from_path)>(entered.function)] { return own(env, path, options, more..., out); };
    return make_session(*entered.api, env, options, out, make, Text(path ? path : ""));
  }

  static Error from_bytes(const OrtEnv* env, const void* bytes, size_t size, const OrtSessionOptions* options, More... more, OrtSession** out) {
    auto make = [=, own = reinterpret_cast<decltype(&from_bytes)>(entered.function)] { return own(env, bytes, size, options, more..., out); };
    return make_session(*entered.api, env, options, out, make, bytes, size);
  }
};

template <class... More>
Error ask_of_defaults(const OrtSession* handle, More... more) {
  const auto ask = reinterpret_cast<Error (*)(const OrtSession*, More...)>(entered.function);
  auto* chosen = const_cast<OrtSession*>(handle);
  Session* session = session_of(handle);
  const Error error = session ? session->choose_for_defaults(&chosen) : nullptr;
  return error ? error : ask(chosen, more...);
}

// One call, in any of the three ways to make one.
struct Running {
  Running(OrtSession* handle, const OrtRunOptions* options, Names names, Values values, size_t count, const OrtIoBinding* binding = nullptr)
      : api(*entered.api), session(session_of(handle)), chosen(handle) {
    if (!session) return;
    error = session->choose(given_to(options), names, count, &chosen), was_moved = chosen != handle;
    if (!session->recorder()) return;
    if (const known all; const Inputs* bound = all->bindings.find(binding)) inputs = *bound;
    for (size_t at = 0; names && values && at < count; ++at) {
      int is_there = 0;
      if (names[at] && values[at] && !api.failed(api.HasValue(values[at], &is_there)) && is_there) inputs.emplace_back(api, names[at], values[at]);
    }
    entry = session->recorder()->consider(inputs);
  }

  Error finish(Error result) const {
    if (session && !result) session->count(was_moved);
    if (!entry.sizes.empty() && !result) session->recorder()->offer(entry, inputs);
    return result;
  }

  const Api& api;
  Session* const session;
  OrtSession* chosen;
  Error error = nullptr;
  bool was_moved = false;
  Inputs inputs;
  Entry entry{};
  Callback callback = nullptr;
  void* data = nullptr;
};

inline Error run(OrtSession* handle, const OrtRunOptions* options, Names names, Values values, size_t count, Names wanted, size_t outputs, OrtValue** made) {
  const Running call(handle, options, names, values, count);
  return call.error ? call.error : call.finish(call.api.Run(call.chosen, options, names, values, count, wanted, outputs, made));
}

inline Error run_bound(OrtSession* handle, const OrtRunOptions* options, const OrtIoBinding* binding) {
  const Running call(handle, options, nullptr, nullptr, 0, binding);
  return call.error ? call.error : call.finish(call.api.RunWithBinding(call.chosen, options, binding));
}

inline Error run_later(OrtSession* handle, const OrtRunOptions* options, Names names, Values values, size_t count, Names wanted, size_t outputs,
                       OrtValue** made, Callback callback, void* data) {
  auto* call = new Running(handle, options, names, values, count);
  call->callback = callback, call->data = data;
  const Callback ended = [](void* own, OrtValue** made, size_t outputs, Error result) {
    const std::unique_ptr<Running> call(static_cast<Running*>(own));
    call->callback(call->data, made, outputs, call->finish(result));
  };
  const Error error = call->error ?: call->api.RunAsync(call->chosen, options, names, values, count, wanted, outputs, made, callback ? ended : nullptr, call);
  if (error) delete call;
  return error;
}

// Puts the hooks in their places.
inline Api hooked(Api hooks) {
  hooks.CreateSessionOptions = make_options, hooks.ReleaseSessionOptions = release_options, hooks.AddSessionConfigEntry = add_entry;
  hooks.CreateRunOptions = make_options, hooks.ReleaseRunOptions = release_options, hooks.AddRunConfigEntry = add_entry;
  hooks.CloneSessionOptions = [](const OrtSessionOptions* options, OrtSessionOptions** copy) {
    const Error error = entered.api->CloneSessionOptions(options, copy);
    if (Given given = given_to(options); !error) known()->options.set(*copy, given);
    return error;
  };
  hooks.DisableProfiling = [](OrtSessionOptions* options) {
    return noting(entered.api->DisableProfiling(options), options, [](Given& given) {
      given.doubts.erase(std::remove(given.doubts.begin(), given.doubts.end(), "EnableProfiling"), given.doubts.end());
    });
  };
  hooks.SetIntraOpNumThreads = [](OrtSessionOptions* options, int threads) {
    return noting(entered.api->SetIntraOpNumThreads(options, threads), options, [&](Given& given) { given.threads = std::max(threads, 0); });
  };
  hooks.DisablePerSessionThreads = [](OrtSessionOptions* options) {
    return noting(entered.api->DisablePerSessionThreads(options), options, [](Given& given) { given.shares_threads = true; });
  };
  hooks.SetGlobalIntraOpNumThreads = [](OrtThreadingOptions* options, int threads) {
    known()->shared_threads = std::max(threads, 0);
    return entered.api->SetGlobalIntraOpNumThreads(options, threads);
  };

  using Prepacked = Making<OrtPrepackedWeightsContainer*>;
  hooks.CreateSession = Making<>::from_path, hooks.CreateSessionWithPrepackedWeightsContainer = Prepacked::from_path;
  hooks.CreateSessionFromArray = Making<>::from_bytes, hooks.CreateSessionFromArrayWithPrepackedWeightsContainer = Prepacked::from_bytes;
  hooks.ReleaseSession = [](OrtSession* handle) {
    const Api& api = *entered.api;
    const std::unique_ptr<Session> session = known()->sessions.take(handle);
    api.ReleaseSession(handle);
  };
  hooks.SessionGetOverridableInitializerCount = ask_of_defaults;
  hooks.SessionGetOverridableInitializerName = ask_of_defaults;
  hooks.SessionGetOverridableInitializerTypeInfo = ask_of_defaults;
  hooks.Run = run, hooks.RunWithBinding = run_bound, hooks.RunAsync = run_later;
  if (settings().record.empty()) return hooks;

  hooks.BindInput = [](OrtIoBinding* binding, const char* name, const OrtValue* value) {
    const Api& api = *entered.api;
    if (Error error = api.BindInput(binding, name, value)) return error;
    Input input(api, name, value);
    const known all;
    Inputs bound = all->bindings.take(binding);
    bound.erase(std::remove_if(bound.begin(), bound.end(), [&](const Input& each) { return each.name == name; }), bound.end());
    bound.push_back(std::move(input)), all->bindings.set(binding, std::move(bound));
    return Error{};
  };
  hooks.ClearBoundInputs = [](OrtIoBinding* binding) {
    known()->bindings.take(binding);
    entered.api->ClearBoundInputs(binding);
  };
  hooks.ReleaseIoBinding = [](OrtIoBinding* binding) {
    known()->bindings.take(binding);
    entered.api->ReleaseIoBinding(binding);
  };
  return hooks;
}

}  // namespace collage::bridge
