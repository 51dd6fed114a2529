// How a program comes to the bridge: through OrtGetApiBase, linked or looked up, or by registering it.
#include <link.h>

#include "hooks.h"
#include "stubs.h"

namespace collage::bridge {

// A process may have several copies of ONNX Runtime. Each gets this many stubs, far more than it has functions.
constexpr int kSlots = 2048, kMostRuntimes = COLLAGE_STUBS / kSlots;
constexpr int kGetBase = kSlots - 2, kGetApi = kSlots - 1;

// The loaded libraries, by name.
Words libraries() {
  Words names;
  dl_iterate_phdr([](dl_phdr_info* library, size_t, void* names) { return static_cast<Words*>(names)->push_back(library->dlpi_name), 0; }, &names);
  return names;
}

// How many pointers there are from this one to the end of its segment. A table does not say its length.
size_t readable(void* const* table) {
  uintptr_t span[] = {reinterpret_cast<uintptr_t>(table), reinterpret_cast<uintptr_t>(table + kKnownSlots)};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* data) {
        auto* span = static_cast<uintptr_t*>(data);
        for (const auto* part = library->dlpi_phdr; part != library->dlpi_phdr + library->dlpi_phnum; ++part) {
          const uintptr_t start = library->dlpi_addr + part->p_vaddr;
          if (part->p_type == PT_LOAD && start <= span[0] && span[0] < start + part->p_memsz) return span[1] = start + part->p_memsz, 1;
        }
        return 0;
      },
      span);
  return (span[1] - span[0]) / sizeof(void*);
}

// One copy of ONNX Runtime, and the table that the program gets in place of its own.
struct Runtime {
  Runtime(const Base* theirs, int number) : theirs(theirs), real(theirs->GetApi(kOldestVersion)), api(real), first_stub(number * kSlots) {
    base = {reinterpret_cast<decltype(Base::GetApi)>(stub(kGetApi)), theirs->GetVersionString};
    const auto* functions = reinterpret_cast<void* const*>(real);
    const int count = std::min<size_t>(readable(functions), kGetBase);
    copy(functions, count);
    const Api own = hooked(api);
#define COLLAGE_HOOK(slot, Result, name, ...) hooks[slot] = own.name == api.name ? nullptr : reinterpret_cast<void*>(own.name);
    COLLAGE_FUNCTIONS(COLLAGE_HOOK)
#define COLLAGE_DOUBT(slot, name) hooks[slot] = reinterpret_cast<void*>(doubtful);
    COLLAGE_DOUBTS(COLLAGE_DOUBT)
    for (int slot = 0; slot < count; ++slot) table[slot] = slots[slot] && (hooks[slot] || slot >= kKnownSlots) ? stub(slot) : slots[slot];
  }

  // What lies past the table's end is copied too, and never called.
  [[gnu::no_sanitize_address]] void copy(void* const volatile* functions, int count) {
    for (int slot = 0; slot < count; ++slot) slots[slot] = functions[slot];
  }

  void* stub(int slot) const { return collage_stubs + (first_stub + slot) * kStubBytes; }

  const Base* const theirs;
  const OrtApi* const real;
  const Api api;
  const int first_stub;
  Base base;
  void *slots[kSlots] = {}, *hooks[kSlots] = {}, *table[kSlots] = {};
  std::vector<Operator*> operators;  // once the library has been registered
};

std::atomic<Runtime*> runtimes[kMostRuntimes];

// Null, and a warning, if Collage cannot work with it.
Runtime* runtime_of(const Base* base) {
  const Words version = split(base->GetVersionString() + Text(".0"), '.');
  if (std::pair(number_from<int>(version[0]), number_from<int>(version[1])) < std::pair(1, kOldestVersion)) {
    return warn("ONNX Runtime " + Text(base->GetVersionString()) + " serves this program by itself. Collage needs 1.17 or later."), nullptr;
  }
  for (int number = 0; number < kMostRuntimes; ++number) {
    Runtime* known = runtimes[number];
    if (!known) {
      auto made = std::make_unique<Runtime>(base, number);
      if (runtimes[number].compare_exchange_strong(known, made.get())) return made.release();
    }
    if (known->theirs == base || &known->base == base) return known;
  }
  return warn("This program has more than four copies of ONNX Runtime, and Collage sees only the first four."), nullptr;
}

thread_local Runtime* current;

const Base* get_base() { return &current->base; }

const OrtApi* get_api(uint32_t version) {
  const Runtime& runtime = *current;
  const OrtApi* real = runtime.theirs->GetApi(version);
  return real == runtime.real ? reinterpret_cast<const OrtApi*>(runtime.table) : real;
}

// A sanitizer calls `dlsym` before it is ready itself.
[[gnu::no_sanitize_address]] void* find_dlsym() {
#if defined(__x86_64__)
  constexpr const char* kFirstVersion = "GLIBC_2.2.5";
#else
  constexpr const char* kFirstVersion = "GLIBC_2.17";
#endif
  static void* found = nullptr;
  if (!__atomic_load_n(&found, __ATOMIC_RELAXED)) __atomic_store_n(&found, dlvsym(RTLD_NEXT, "dlsym", kFirstVersion), __ATOMIC_RELAXED);
  return found;
}

inline void* real_dlsym(void* handle, const char* name) { return reinterpret_cast<decltype(&dlsym)>(find_dlsym())(handle, name); }

bool is_own(const void* address) {
  Dl_info own, other;
  return dladdr(runtimes, &own) && dladdr(address, &other) && own.dli_fbase == other.dli_fbase;
}

// ONNX Runtime's own function: the one that the library at `near` was linked with, or else the first that is loaded.
void* definition(const char* name, const void* near) {
  auto within = [&](const char* library) -> void* {
    void* handle = *library ? dlopen(library, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
    void* found = handle ? real_dlsym(handle, name) : nullptr;
    if (found && !is_own(found)) return found;  // and the library is never unloaded
    return handle && dlclose(handle), nullptr;
  };
  Dl_info caller;
  void* found = dladdr(near, &caller) ? within(caller.dli_fname) : nullptr;
  for (const Text& library : found ? Words() : libraries()) found = found ? found : within(library.c_str());
  return dlerror(), found;
}

Runtime* runtime_at(void* get) { return get ? runtime_of(reinterpret_cast<const Base* (*)()>(get)()) : nullptr; }

// These are not in the table. Each moves a session to a GPU.
#define COLLAGE_PROVIDERS(F) F(CUDA) F(Tensorrt) F(ROCM) F(MIGraphX)

Error add_provider(const char* name, OrtSessionOptions* options, int device, const void* caller) {
  void* real = definition(name, given_to(options).library ?: caller);
  if (!real) std::fprintf(stderr, "collage: this program calls %s, which its ONNX Runtime lacks.\n", name), std::abort();
  return note_doubt(reinterpret_cast<Error (*)(OrtSessionOptions*, int)>(real)(options, device), options, name);
}

#define COLLAGE_PROVIDER(kind)                                                                               \
  extern "C" Error OrtSessionOptionsAppendExecutionProvider_##kind(OrtSessionOptions* options, int device) { \
    return add_provider(__func__, options, device, __builtin_return_address(0));                             \
  }
COLLAGE_PROVIDERS(COLLAGE_PROVIDER)

// `dlsym`, for the names that the bridge has too. C#, Go and Rust find ONNX Runtime in this way.
void* look_up(void* handle, const char* name) {
  void* found = handle == RTLD_DEFAULT || handle == RTLD_NEXT ? nullptr : real_dlsym(handle, name);
  if (handle == RTLD_DEFAULT || handle == RTLD_NEXT || (found && is_own(found))) found = definition(name, __builtin_return_address(0));
  if (!found) return real_dlsym(RTLD_NEXT, name), nullptr;  // which leaves an error for `dlerror`
  if (std::strcmp(name, "OrtGetApiBase")) return real_dlsym(RTLD_DEFAULT, name);
  const Runtime* runtime = runtime_at(definition(name, found));
  return runtime ? runtime->stub(kGetBase) : found;
}

[[gnu::no_sanitize_address]] bool is_exported(const char* name) {
#define COLLAGE_PROVIDER_NAME(kind) "OrtSessionOptionsAppendExecutionProvider_" #kind,
  static const char* const names[] = {COLLAGE_PROVIDERS(COLLAGE_PROVIDER_NAME) "OrtGetApiBase"};
  for (const char* own : names) {
    for (const char* other = name; *own == *other; ++own, ++other) {
      if (!*own) return true;
    }
  }
  return false;
}

void* route(void* first, int stub) {
  const Runtime& runtime = *(current = runtimes[stub / kSlots]);
  const int slot = stub % kSlots;
  if (slot >= kGetBase) return slot == kGetApi ? reinterpret_cast<void*>(get_api) : reinterpret_cast<void*>(get_base);
  entered = {&runtime.api, runtime.slots[slot], slot};
  if (runtime.hooks[slot]) return runtime.hooks[slot];
  noting(nullptr, first, [&](Given& given) {
    if (given.doubts.empty()) given.doubts.push_back("function number " + std::to_string(slot) + " of a later ONNX Runtime");
  });
  return runtime.slots[slot];
}

}  // namespace collage::bridge

using namespace collage::bridge;

[[gnu::no_sanitize_address]] void* collage_route(void* first, const char* second, int stub) {
  if (stub != kDlsym) return route(first, stub);
  return second && is_exported(second) ? reinterpret_cast<void*>(look_up) : find_dlsym();
}

extern "C" const Base* OrtGetApiBase() {
  void* get = definition("OrtGetApiBase", __builtin_return_address(0));
  Runtime* runtime = runtime_at(get);
  return runtime ? &runtime->base : get ? reinterpret_cast<const Base* (*)()>(get)() : nullptr;
}

extern "C" Error RegisterCustomOps(OrtSessionOptions* options, const Base* base) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  Runtime* runtime = runtime_of(base);
  if (!runtime) return nullptr;
  const std::vector<Bundled*>& modules = bundled();
  collage::Locked locked(lock);
  for (Bundled* each : runtime->operators.empty() ? modules : std::vector<Bundled*>()) {
    if (each->tables) runtime->operators.push_back(new Operator(runtime->api, *each, nullptr));
    if (!each->fault.empty()) warn(each->name + " cannot be used: " + each->fault);
  }
  for (const Operator* each : runtime->operators) {
    if (Error error = each->add_to(options)) return error;
  }
  return nullptr;
}
