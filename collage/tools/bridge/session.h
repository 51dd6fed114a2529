// Choosing what serves a session that a program is making: a module, or ONNX Runtime.
#pragma once

#include "operator.h"
#include "recorder.h"

namespace collage::bridge {

// What a session's or a call's options have been given. ONNX Runtime does not show that, so it is noted as it happens.
struct Given {
  // The first thing that is not known to leave the answers alone, or nothing.
  Text doubt(const Bundled& module) const {
    for (const Text& key : entries) {
      if (!module.is_harmless(key)) return "the config entry '" + key + "'";
    }
    return doubts.empty() ? "" : doubts[0];
  }

  Words doubts, entries;
  Text data_folder;
  int threads = 0;
  bool shares_threads = false;
  const void* library = nullptr;  // some address in the ONNX Runtime that made them
};

// All that the bridge adds to one of the program's sessions.
class Session {
 public:
  template <class... Model>
  explicit Session(const Api& api, Model... model) : api_(api), source_(model...) {}

  // `make` opens the model itself. A session that a module serves is on the model of one node.
  template <class Make>
  Error open(const OrtEnv* env, const OrtSessionOptions* options, const Given& given, OrtSession** session, Make make) {
    note_seen("session");
    if (source_.size() < 0) return make();  // which refuses it in its own words
    Error error = check_bundles();
    if (!error) error = serve(env, options, given, session);
    if (error || (!kernel_ && (error = make()))) return error;
    if (!meant_ && (error = look_for_change(*session))) return api_.ReleaseSession(std::exchange(*session, nullptr)), error;
    if (meant_ && !kernel_) counts_ = counts(*meant_);
    if (!settings().record.empty()) {
      Words names = names_of(*session, api_.SessionGetInputCount, api_.SessionGetInputName);
      for (const Text& name : names_of(*session, api_.SessionGetOverridableInitializerCount, api_.SessionGetOverridableInitializerName)) names.push_back(name);
      recorder_ = std::make_unique<Recorder>(source_, names);
    }
    if (kernel_ || recorder_) source_.keep();
    return nullptr;
  }

  bool matters() const { return kernel_ || recorder_ || counts_; }

  // Moves `session` to the original, if this call is given what a module cannot honour.
  Error choose(const Given& options, Names names, size_t count, OrtSession** session) {
    if (!kernel_) return nullptr;
    const Bundled& module = kernel_->bundled;
    if (const Text doubt = options.doubt(module); !doubt.empty()) {
      if (Error error = give_way(api_, module.name, "a call's run options have " + doubt + ".")) return error;
      return kernel_->original.get(session);
    }
    for (size_t at = 0; names && !module.built_in.empty() && at < count; ++at) {
      if (!names[at] || !includes(module.built_in, names[at])) continue;
      warn(module.name + " cannot serve a call: it has the default of the input '" + names[at] + "' built in. ONNX Runtime serves such calls.");
      return kernel_->original.get(session);
    }
    return nullptr;
  }

  // Likewise for a question about the inputs that have defaults, if the model of one node lacks some.
  Error choose_for_defaults(OrtSession** session) { return kernel_ && !kernel_->bundled.built_in.empty() ? kernel_->original.get(session) : nullptr; }

  // A call has worked. The kernel counts those that reach it.
  void count(bool was_moved) {
    if (counts_ && (was_moved || !kernel_)) counts_->add(1, 1, 0);
  }

  Recorder* recorder() const { return recorder_.get(); }

 private:
  Error check_bundles() const {
    for (const Bundled* each : bundled()) {
      if (each->fault.empty()) continue;
      note_seen("module");
      if (Error error = give_way(api_, each->name, each->fault)) return error;
    }
    return nullptr;
  }

  // From the first module that can.
  Error serve(const OrtEnv* env, const OrtSessionOptions* options, const Given& given, OrtSession** session) {
    Text cause;
    for (Bundled* each : bundled()) {
      if (each->bytes != source_.size() || each->sha256 != source_.sha256()) continue;
      meant_ = each, note_seen("module");
      if ((cause = why_not(*each, given)).empty() && (cause = stand_in(*each, env, options, given, session)).empty()) return nullptr;
    }
    return meant_ ? give_way(api_, meant_->name, cause) : nullptr;
  }

  Text why_not(const Bundled& module, const Given& given) const {
    if (const Text doubt = given.doubt(module); !doubt.empty()) return "the session is given " + doubt + ", which a module cannot honour.";
    const Text folder = !given.data_folder.empty() ? given.data_folder : source_.path.empty() ? "." : folder_of(source_.path);
    for (const auto& [name, sha256] : module.data) {
      if (Source(folder + "/" + name).sha256() != sha256) return "the model's " + name + " has changed. Optimize it again.";
    }
    return "";
  }

  // Gives the cause if it fails.
  Text stand_in(Bundled& module, const OrtEnv* env, const OrtSessionOptions* options, const Given& given, OrtSession** session) {
    Loaded* loaded = module.load(given.threads);
    if (!loaded) return message();
    kernel_ = std::make_unique<Kernel>(api_, module, loaded, source_, options, counts_ = counts(module));
    operator_ = std::make_unique<Operator>(api_, module, kernel_.get());
    OrtSessionOptions* own = nullptr;
    Error error = options ? api_.CloneSessionOptions(options, &own) : api_.CreateSessionOptions(&own);
    // Its threads have nothing to do but start calls that are asynchronous, and must not spin beside the module's.
    constexpr const char* kSpinning = "session.intra_op.allow_spinning";
    if (!error && !includes(given.entries, kSpinning)) error = api_.AddSessionConfigEntry(own, kSpinning, "0");
    if (!error) error = operator_->add_to(own);
    if (!error) error = api_.CreateSessionFromArray(env, module.stand_in.data(), module.stand_in.size(), own, session);
    api_.ReleaseSessionOptions(own);
    if (!error) return "";
    const Text cause = "ONNX Runtime refuses its operator (" + Text(api_.GetErrorMessage(error)) + ").";
    return api_.ReleaseStatus(error), operator_.reset(), kernel_.reset(), cause;
  }

  // A model with just a module's inputs and outputs may be a new version of that module's.
  Error look_for_change(const OrtSession* session) {
    if (bundled().empty()) return nullptr;
    const Words inputs = names_of(session, api_.SessionGetInputCount, api_.SessionGetInputName);
    const Words outputs = names_of(session, api_.SessionGetOutputCount, api_.SessionGetOutputName);
    for (const Bundled* each : bundled()) {
      const std::string_view own = each->stand_in;
      const bool is_own = source_.size() == static_cast<int64_t>(own.size()) && source_.sha256() == Source(own.data(), own.size()).sha256();
      if (is_own) return note_seen("module"), meant_ = nullptr, nullptr;
      if (!meant_ && each->fault.empty() && each->input_names == inputs && each->output_names == outputs) meant_ = each;
    }
    if (!meant_) return nullptr;
    note_seen("module");
    return give_way(api_, meant_->name, source_.name() + " is not the file that it was made from. Optimize that again.");
  }

  Counts* counts(const Bundled& module) {
    if (settings().stats.empty()) return nullptr;
    return Counts::of(source_.path.empty() ? module.stem + ".onnx" : source_.path, source_.sha256());
  }

  Words names_of(const OrtSession* session, decltype(Api::SessionGetInputCount) get_count, decltype(Api::SessionGetInputName) get_name) const {
    Words names;
    size_t count;
    OrtAllocator* allocator;
    if (api_.failed(api_.GetAllocatorWithDefaultOptions(&allocator)) || api_.failed(get_count(session, &count))) return names;
    for (char* name; names.size() < count && !api_.failed(get_name(session, names.size(), allocator, &name));) {
      names.push_back(name), api_.failed(api_.AllocatorFree(allocator, name));
    }
    return names;
  }

  const Api& api_;
  Source source_;
  const Bundled* meant_ = nullptr;  // the module that is for this model, whether or not it serves
  Counts* counts_ = nullptr;
  std::unique_ptr<Kernel> kernel_;
  std::unique_ptr<Operator> operator_;
  std::unique_ptr<Recorder> recorder_;
};

}  // namespace collage::bridge
