// What the whole process shares: its settings, its warnings and its counts.
// Nothing here is ever destroyed, since a program may free its sessions as it exits.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <memory>
#include <utility>

#include "api.h"
#include "machine.h"
#include "pool.h"

namespace collage::bridge {

using Text = std::string;

inline Text absolute(const Text& path) {
  const std::unique_ptr<char, decltype(&std::free)> here(getcwd(nullptr, 0), std::free);
  return path.empty() || path[0] == '/' || !here ? path : here.get() + ("/" + path);
}

inline Text folder_of(const Text& path) { return path.substr(0, path.rfind('/')); }

inline bool ends_with(const Text& text, const Text& end) { return text.size() >= end.size() && !text.compare(text.size() - end.size(), end.size(), end); }

inline bool includes(const Words& words, const Text& word) { return std::count(words.begin(), words.end(), word); }

// With those above it. Whoever writes there finds out if it has failed.
inline void make_folder(const Text& path, int mode = 0777) {
  if (mkdir(path.c_str(), mode) && errno == ENOENT && path.rfind('/') + 1 > 1) make_folder(folder_of(path)), mkdir(path.c_str(), mode);
}

template <class Number>
Number number_from(const Text& text, int base = 10) {
  Number number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number, base);
  return number;
}

// docs/other-languages.md describes them. They are read as the library is loaded.
struct Settings {
  static Text named(const char* name) { return std::getenv(name) ? std::getenv(name) : ""; }

  bool has_bundles = std::getenv("COLLAGE_BUNDLES");
  Words bundles = split(named("COLLAGE_BUNDLES"), '\n');
  Text record = absolute(named("COLLAGE_RECORD")), stats = absolute(named("COLLAGE_STATS")), seen = named("COLLAGE_SEEN");
  int64_t record_bytes = number_from<int64_t>(named("COLLAGE_RECORD_BYTES")) ?: 200'000'000;
  int threads = std::max(number_from<int>(named("COLLAGE_THREADS")), 0);
  bool strict = named("COLLAGE_STRICT") != "" && named("COLLAGE_STRICT") != "0";
};

inline const Settings& settings() {
  static const Settings& read = *new Settings;
  return read;
}

// It is held only for moments, and never while ONNX Runtime is called.
inline pthread_mutex_t shared_lock = PTHREAD_MUTEX_INITIALIZER;
inline int forks = 0;

[[gnu::constructor]] static void start_process() {
  settings();
  pthread_atfork([] { pthread_mutex_lock(&shared_lock); }, [] { pthread_mutex_unlock(&shared_lock); },
                 [] { ++forks, pthread_mutex_unlock(&shared_lock); });
}

// What goes with some of ONNX Runtime's objects, by their addresses. Hold `shared_lock` to use it.
template <class Item>
class ByAddress {
 public:
  Item* find(const void* address) {
    const auto found = place(address);
    return found != items_.end() && found->first == address ? &found->second : nullptr;
  }

  void set(const void* address, Item item) { take(address), items_.emplace(place(address), address, std::move(item)); }

  Item take(const void* address) {
    if (!find(address)) return {};
    Item item = std::move(place(address)->second);
    return items_.erase(place(address)), std::move(item);
  }

 private:
  auto place(const void* address) {
    return std::lower_bound(items_.begin(), items_.end(), address, [](auto& item, const void* key) { return item.first < key; });
  }

  std::vector<std::pair<const void*, Item>> items_;
};

// Once for each text.
inline void warn(const Text& text) {
  static Words& said = *new Words;
  {
    Locked locked(shared_lock);
    if (includes(said, text)) return;
    said.push_back(text);
  }
  std::fprintf(stderr, "collage: warning: %s\n", text.c_str());
}

// Says that ONNX Runtime takes a module's place or, if strict, refuses that.
inline Error give_way(const Api& api, const Text& module, const Text& cause) {
  if (settings().strict) {
    return api.CreateStatus(ORT_FAIL, ("collage: " + module + " cannot be used: " + cause + " Without strict, ONNX Runtime would serve.").c_str());
  }
  return warn(module + " is not used: " + cause + " ONNX Runtime runs the model."), nullptr;
}

// Tells `collage exec` that there has been a "session", or one that a "module" is meant for.
inline void note_seen(const char* what) {
  if (!settings().seen.empty()) mkdir((settings().seen + "/" + what).c_str(), 0700);
}

// This process's calls to one model, as a line of JSON in a mapped file. So it is up to date however the process ends.
class Counts {
 public:
  // Null unless they are asked for.
  static Counts* of(const Text& model, const Text& sha256) {
    static auto& every = *new std::vector<Counts*>;
    if (settings().stats.empty()) return nullptr;
    Counts* counts = nullptr;
    {
      Locked locked(shared_lock);
      for (Counts* each : every) counts = each->sha256_ == sha256 ? each : counts;
      if (!counts) every.push_back(counts = new Counts(model, sha256));
    }
    if (!counts->add(0, 0, 0)) warn("Calls are not being counted in " + settings().stats + ": it cannot be written.");
    return counts;
  }

  bool add(int calls, int fallback, int guarded) {
    Locked locked(shared_lock);
    if (std::exchange(forks_, forks) != forks) start();
    if (!line_) return false;
    const int added[] = {calls, fallback, guarded};
    for (int at = 0; at < 3; ++at) {
      char* digit = line_ + ends_[at];
      for (int64_t rest = numbers_[at] += added[at]; rest; rest /= 10) *--digit = '0' + rest % 10;
    }
    return true;
  }

 private:
  Counts(const Text& model, const Text& sha256) : sha256_(sha256), text_("{\"model\": \"") {
    for (unsigned char byte : model) {
      char escaped[7] = {static_cast<char>(byte)};
      if (byte < ' ' || byte == '"' || byte == '\\') std::snprintf(escaped, sizeof escaped, "\\u%04x", byte);
      text_ += escaped;
    }
    text_ += "\", \"sha256\": \"" + sha256 + "\"";
    size_t* end = ends_;
    for (Text key : {"calls", "fallback_calls", "guarded_calls"}) *end++ = (text_ += ", \"" + key + "\":" + Text(15, ' ') + "0").size();
    text_ += "}\n";
  }

  void start() {
    Text path = settings().stats + "/" + std::to_string(getpid()) + "-XXXXXX.json";
    make_folder(settings().stats);
    const int file = mkostemps(path.data(), 5, O_CLOEXEC);
    const bool written = file >= 0 && !fchmod(file, 0644) && write(file, text_.data(), text_.size()) == static_cast<ssize_t>(text_.size());
    void* mapped = written ? mmap(nullptr, text_.size(), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
    line_ = mapped == MAP_FAILED ? nullptr : static_cast<char*>(mapped);
    std::fill_n(numbers_, 3, 0), close(file);
  }

  Text sha256_, text_;
  size_t ends_[3];
  int64_t numbers_[3];
  char* line_ = nullptr;
  int forks_ = -1;  // a child has a file of its own
};

}  // namespace collage::bridge
