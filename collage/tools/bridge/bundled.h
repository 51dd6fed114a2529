// The modules that a bundle has. Each is NAME.kernels, a library that bundling.py links, and NAME.weights.
#pragma once

#include <dirent.h>
#include <dlfcn.h>
#include <fnmatch.h>

#include "source.h"

namespace collage::bridge {

inline void* real_dlsym(void* handle, const char* name);

inline Words files_in(const Text& path) {
  Words names;
  if (DIR* folder = opendir(path.c_str())) {
    while (const dirent* entry = readdir(folder)) names.push_back(entry->d_name);
    closedir(folder);
  }
  return std::sort(names.begin(), names.end()), names;
}

// It lasts as long as the process. Its weights are in memory only while a session uses them.
class Bundled {
 public:
  // An input of the node.
  struct Input {
    const char* name;
    int64_t type;
    int64_t place;  // among the module's inputs, or -1
    bool is_fixed;
    std::string_view fixed;  // its bytes, if the module has them built in
  };

  Bundled(const Text& folder, const char* fault) : name(folder), fault(fault) {}

  explicit Bundled(const Text& stem) : stem(stem), name(stem + ".kernels") {
    const Text code = file_text(name), build = COLLAGE_BUILD;
    const size_t end = code.size() - 4;
    uint32_t known = 0;
    if (code.size() < build.size() + 4 || (std::memcpy(&known, &code[end], 4), checksum(code.data(), end) != known)) {
      fault = "it is damaged or missing. Copy the whole bundle again.";
    } else if (code.compare(end - build.size(), build.size(), build)) {
      fault = "it is from another version of Collage than the library beside it. Bundle it again.";
    } else if (void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
      read({static_cast<const int64_t*>(real_dlsym(library, "collage_description"))});
      tables = *static_cast<const Tables* const*>(real_dlsym(library, "collage_tables"));
    } else {
      fault = dlerror() + Text(".");
    }
  }

  bool is_harmless(const Text& entry) const {
    return std::any_of(harmless_.begin(), harmless_.end(), [&](const Text& glob) { return !fnmatch(glob.c_str(), entry.c_str(), 0); });
  }

  // Null, and a message, if it cannot run here. Give the module back to `unload`.
  Loaded* load(int threads) {
    const Level* level = tables ? best_level(*tables) : (fail(kFailed, "%s", refusal_), nullptr);
    if (!level) return nullptr;
    Status status = kOk;
    {
      Locked locked(lock_);
      if (!std::exchange(started_, true)) Loaded::start_pool(*tables);
      if (!users_++) weights_ = new Weights(*tables), is_open_ = false;
      if (!is_open_) is_open_ = !(status = weights_->open(stem + ".weights"));
    }
    auto* module = new Loaded(*tables, *level, *weights_, threads ? threads : settings().threads);
    return status || module->start() ? (unload(module), nullptr) : module;
  }

  void unload(Loaded* module) {
    delete module;
    Locked locked(lock_);
    if (!--users_) delete weights_;
  }

  const Text stem;
  Text name;   // as the user knows it
  Text fault;  // if there is one, nothing below is known
  const Tables* tables = nullptr;
  // Of the model that it was made from: its hash, its size, and those of the files that hold its weights.
  Text sha256;
  int64_t bytes = -1;
  std::vector<std::pair<Text, Text>> data;
  Words input_names, output_names;
  Words built_in;  // the inputs that have defaults, which the module has built in
  // The model of one node.
  std::string_view stand_in;
  const char* domain;
  std::vector<Input> inputs;

 private:
  void read(Reader in) {
    auto words = [&](Words& list) { in.each(list, [&](Text& word) { word = in.text(); }); };
    auto blob = [&] {
      const size_t size = in.number();
      return std::string_view(in.text(), size);
    };
    if (const char* own = in.text(); *own) name = own;
    refusal_ = in.text(), sha256 = in.text(), bytes = in.number();
    in.each(data, [&](auto& file) { file.first = in.text(), file.second = in.text(); });
    words(input_names), words(output_names), words(built_in), words(harmless_);
    stand_in = blob(), domain = in.text();
    in.each(inputs, [&](Input& input) { input = {in.text(), in.number(), in.number(), in.number() != 0, blob()}; });
  }

  const char* refusal_;  // why it has no tables
  Words harmless_;
  pthread_mutex_t lock_ = PTHREAD_MUTEX_INITIALIZER;
  Weights* weights_ = nullptr;
  int users_ = 0;
  bool started_ = false, is_open_ = false;
};

// The folder of this library. It is found on loading, since the program may then go elsewhere.
[[gnu::constructor]] static const Text& own_folder() {
  static const Text& folder = *new Text([] {
    Dl_info own;
    return dladdr(&shared_lock, &own) ? folder_of(absolute(own.dli_fname)) : Text();
  }());
  return folder;
}

inline const std::vector<Bundled*>& bundled() {
  static const auto& every = *[] {
    auto* found = new std::vector<Bundled*>;
    for (const Text& folder : settings().has_bundles ? settings().bundles : Words{own_folder()}) {
      Words stems;
      for (const Text& file : files_in(folder)) {
        const Text stem = file.substr(0, file.rfind('.'));
        if ((ends_with(file, ".kernels") || ends_with(file, ".weights")) && !includes(stems, stem)) stems.push_back(stem);
      }
      if (stems.empty() && settings().record.empty()) found->push_back(new Bundled(folder, "it holds no module."));
      for (const Text& stem : stems) found->push_back(new Bundled(folder + "/" + stem));
    }
    return found;
  }();
  return every;
}

}  // namespace collage::bridge
