// A module as a custom operator. ONNX Runtime itself then checks calls, binds memory and gives metadata.
#pragma once

#include "bundled.h"

namespace collage::bridge {

// The program's own ONNX Runtime on the model itself. It is opened by the first call that needs it.
class Original {
 public:
  Original(const Api& api, const Bundled& bundled, Source& source, const OrtSessionOptions* given) : api_(api), bundled_(bundled), source_(source) {
    api.failed(given ? api.CloneSessionOptions(given, &options_) : api.CreateSessionOptions(&options_));
    api.failed(api.CreateEnv(ORT_LOGGING_LEVEL_WARNING, "collage", &env_));  // there is only ever one, which this keeps alive
  }
  ~Original() { api_.ReleaseSession(session_), api_.ReleaseSessionOptions(options_), api_.ReleaseEnv(env_); }

  bool exists() const { return source_.size() >= 0; }

  Error get(OrtSession** session) {
    Locked locked(lock_);
    const Error error = session_ ? nullptr : open();
    return *session = session_, error;
  }

 private:
  Error open() {
    if (!bundled_.data.empty() && !source_.path.empty()) {  // its other files are found by its path
      return Source(source_.path).sha256() == bundled_.sha256 ? api_.CreateSession(env_, source_.path.c_str(), options_, &session_) : changed();
    }
    Text scratch;
    const char* bytes = source_.bytes(scratch);
    if (Source(bytes, source_.size()).sha256() != bundled_.sha256) return changed();
    return api_.CreateSessionFromArray(env_, bytes, source_.size(), options_, &session_);
  }

  Error changed() const {
    const Text text = "collage: ONNX Runtime must serve this call, but " + source_.name() + " is not the file that " + bundled_.name +
                      " was made from. Put that there, and do not write over it while it is in use.";
    return api_.CreateStatus(ORT_FAIL, text.c_str());
  }

  const Api& api_;
  const Bundled& bundled_;
  Source& source_;
  OrtEnv* env_ = nullptr;
  OrtSessionOptions* options_ = nullptr;
  OrtSession* session_ = nullptr;
  pthread_mutex_t lock_ = PTHREAD_MUTEX_INITIALIZER;
};

// One call of the node. The module reads ONNX Runtime's inputs, and writes to its outputs.
class NodeCall final : public Call {
 public:
  NodeCall(const Api& api, OrtKernelContext* context) : api_(api), context_(context) {}

  Status read(const Bundled& bundled) {
    Status status = kOk;
    inputs.resize(bundled.tables->inputs.size), arrays_.reserve(bundled.inputs.size());
    for (const Bundled::Input& input : bundled.inputs) {
      const size_t at = given.size();
      if (keep(api_.KernelContext_GetInput(context_, at, &given.emplace_back()))) return kFailed;
      const Value value = arrays_.emplace_back(api_, given.back()).value();
      if (input.place >= 0) inputs[input.place] = value;
      if (input.is_fixed && input.fixed != std::string_view(static_cast<const char*>(value.data), value.bytes())) {
        status = fail(kOutOfRange, "Input '%s' has another value than --fix built into the module.", input.name);
      }
    }
    return status;
  }

  // A binding may give the same memory as an input and as an output.
  Status place(int output, const Value& like, void** address) override {
    if (Status status = memory_of(output, like, address)) return status;
    for (const Value& input : inputs) *address = input.overlaps(*address, *address ? like.bytes() : 0) ? nullptr : *address;
    return kOk;
  }

  Status place_over(int output, const Value& input, void** address) override {
    if (Status status = memory_of(output, input, address)) return status;
    return *address == input.data ? kOk : place(output, input, address);
  }

  Status take(int output, const Value& made) override {
    void* address;
    if (Status status = memory_of(output, made, &address)) return status;
    if (address != made.data && made.bytes()) std::memmove(address, made.data, made.bytes());
    return kOk;
  }

  void retract() override { guarded = true; }

  std::vector<const OrtValue*> given;
  Error error = nullptr;  // ONNX Runtime's own
  bool guarded = false;

 private:
  Status memory_of(int output, const Value& like, void** address) {
    OrtValue* value;
    const bool failed = keep(api_.KernelContext_GetOutput(context_, output, like.shape, like.rank, &value)) || keep(api_.GetTensorMutableData(value, address));
    return failed ? kFailed : kOk;
  }

  bool keep(Error result) { return (error = result); }

  const Api& api_;
  OrtKernelContext* const context_;
  std::vector<Array> arrays_;
};

// What the node of one session runs.
class Kernel {
 public:
  // `module` is from `bundled.load`. With null, the original takes every call.
  Kernel(const Api& api, Bundled& bundled, Loaded* module, Source& source, const OrtSessionOptions* options, Counts* counts)
      : bundled(bundled), original(api, bundled, source, options), api_(api), module_(module), counts_(counts) {}
  ~Kernel() { module_ ? bundled.unload(module_) : void(); }

  Error compute(OrtKernelContext* context) {
    NodeCall call(api_, context);
    Status status = call.read(bundled);
    if (!status) status = module_ ? module_->run(call) : kOutOfRange;
    if (call.error) return call.error;
    if (status == kBadInput) return api_.CreateStatus(ORT_INVALID_ARGUMENT, message());
    const Error error = status ? fall_back(call, status, *message() ? message() : "There is no memory left.") : nullptr;
    if (!error && counts_) counts_->add(1, status != kOk, call.guarded && !status);
    return error;
  }

  Bundled& bundled;
  Original original;

 private:
  Error fall_back(NodeCall& call, Status status, const Text& cause) {
    if (!original.exists()) {
      const Text text = cause + " To have ONNX Runtime serve such calls, copy the model to " + bundled.stem + ".original.onnx.";
      return api_.CreateStatus(status == kOutOfRange ? ORT_INVALID_ARGUMENT : ORT_FAIL, text.c_str());
    }
    if (std::exchange(weights_failed, false)) {
      if (Error error = give_way(api_, bundled.name, cause)) return error;
      warned_ = true;
    }
    std::vector<const char*> inputs, outputs;
    for (const Bundled::Input& input : bundled.inputs) inputs.push_back(input.name);
    for (const collage_port& output : bundled.tables->outputs) outputs.push_back(output.name);
    std::vector<OrtValue*> made(outputs.size());
    OrtSession* session;
    Error error = original.get(&session);
    if (!error) error = api_.Run(session, nullptr, inputs.data(), call.given.data(), inputs.size(), outputs.data(), outputs.size(), made.data());
    for (size_t at = 0; !error && at < made.size(); ++at) call.take(at, Array(api_, made[at]).value()), error = call.error;
    for (OrtValue* value : made) api_.ReleaseValue(value);
    if (!error && module_ && !warned_.exchange(true)) warn(bundled.name + " cannot serve a call: " + cause + " ONNX Runtime serves such calls.");
    return error;
  }

  const Api& api_;
  Loaded* const module_;
  Counts* const counts_;
  std::atomic<bool> warned_{false};
};

// The operator of one module, in a domain of its own. It must outlive the sessions that it is given to.
class Operator : CustomOp {
 public:
  // With no `kernel`, each session loads one.
  Operator(const Api& api, Bundled& bundled, Kernel* kernel) : CustomOp{kOldestVersion}, api_(api), bundled_(bundled), kernel_(kernel) {
    using Op = const OrtCustomOp*;
    using Element = ONNXTensorElementDataType;
    GetName = [](Op) { return "Module"; };
    GetExecutionProviderType = [](Op) { return "CPUExecutionProvider"; };
    GetInputTypeCount = [](Op op) { return of(op).bundled_.inputs.size(); };
    GetOutputTypeCount = [](Op op) -> size_t { return of(op).bundled_.tables->outputs.size; };
    GetInputType = [](Op op, size_t at) { return static_cast<Element>(of(op).bundled_.inputs[at].type); };
    GetOutputType = [](Op op, size_t at) { return static_cast<Element>(of(op).bundled_.tables->outputs[at].type); };
    GetInputCharacteristic = GetOutputCharacteristic = [](Op, size_t) { return INPUT_OUTPUT_REQUIRED; };
    GetInputMemoryType = [](Op, size_t) { return OrtMemTypeDefault; };
    GetVariadicInputMinArity = GetVariadicInputHomogeneity = GetVariadicOutputMinArity = GetVariadicOutputHomogeneity = [](Op) { return 0; };
    GetStartVersion = [](Op) { return 1; };
    GetEndVersion = [](Op) { return INT32_MAX; };
    CreateKernelV2 = [](Op op, const OrtApi*, const OrtKernelInfo*, void** node) { return of(op).make(node); };
    KernelComputeV2 = [](void* node, OrtKernelContext* context) { return static_cast<Node*>(node)->kernel->compute(context); };
    KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
    if (!api.failed(api.CreateCustomOpDomain(bundled.domain, &domain_))) api.failed(api.CustomOpDomain_Add(domain_, reinterpret_cast<Op>(this)));
  }
  ~Operator() { api_.ReleaseCustomOpDomain(domain_); }

  Error add_to(OrtSessionOptions* options) const { return api_.AddCustomOpDomain(options, domain_); }

 private:
  struct Node {
    Kernel* kernel;
    std::unique_ptr<Source> source;
    std::unique_ptr<Kernel> own;
  };

  static const Operator& of(const OrtCustomOp* op) { return *reinterpret_cast<const Operator*>(op); }

  Error make(void** node) const {
    *node = nullptr;
    if (kernel_) return *node = new Node{kernel_}, nullptr;
    auto source = std::make_unique<Source>(bundled_.stem + ".original.onnx");
    Loaded* module = bundled_.load(0);
    if (!module) {
      const Text cause = message();
      if (source->size() < 0) return api_.CreateStatus(ORT_FAIL, ("collage: " + bundled_.name + " cannot be used: " + cause).c_str());
      if (Error error = give_way(api_, bundled_.name, cause)) return error;
    }
    auto own = std::make_unique<Kernel>(api_, bundled_, module, *source, nullptr, Counts::of(bundled_.stem + ".onnx", bundled_.sha256));
    return *node = new Node{own.get(), std::move(source), std::move(own)}, nullptr;
  }

  const Api& api_;
  Bundled& bundled_;
  Kernel* const kernel_;
  OrtCustomOpDomain* domain_ = nullptr;
};

}  // namespace collage::bridge
