// The little of ONNX Runtime's C interface that the bridge needs. A program reaches it through a table
// of functions that only ever grows, so each keeps its slot. tests/bridge/test_bridge_interface.py compares
// all this with the real header.
#pragma once

#include <cstddef>
#include <cstdint>

#ifndef ORT_API_VERSION
struct OrtAllocator;
struct OrtApi;
struct OrtCustomOp;
struct OrtCustomOpDomain;
struct OrtEnv;
struct OrtIoBinding;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtMemoryInfo;
struct OrtPrepackedWeightsContainer;
struct OrtRunOptions;
struct OrtSession;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtThreadingOptions;
struct OrtTypeInfo;
struct OrtValue;
enum OrtErrorCode : int { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2 };
enum OrtLoggingLevel : int { ORT_LOGGING_LEVEL_WARNING = 2 };
enum ONNXTensorElementDataType : int { ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING = 8 };
enum OrtCustomOpInputOutputCharacteristic : int { INPUT_OUTPUT_REQUIRED = 0 };
enum OrtMemType : int { OrtMemTypeDefault = 0 };
enum OrtMemoryInfoDeviceType : int { OrtMemoryInfoDeviceType_CPU = 0 };
#endif

namespace collage::bridge {

constexpr int kOldestVersion = 17;
// The slots of version 1.24. Any later function that is given options could change the answers.
constexpr int kKnownSlots = 415;

using Error = OrtStatus*;
using Names = const char* const*;
using Values = const OrtValue* const*;
using Callback = void (*)(void*, OrtValue**, size_t, Error);

// Each one's slot, result, name and parameters.
#define COLLAGE_FUNCTIONS(F)                                                                                                    \
  F(0, Error, CreateStatus, OrtErrorCode, const char*)                                                                          \
  F(2, const char*, GetErrorMessage, const OrtStatus*)                                                                          \
  F(3, Error, CreateEnv, OrtLoggingLevel, const char*, OrtEnv**)                                                                \
  F(7, Error, CreateSession, const OrtEnv*, const char*, const OrtSessionOptions*, OrtSession**)                                \
  F(8, Error, CreateSessionFromArray, const OrtEnv*, const void*, size_t, const OrtSessionOptions*, OrtSession**)               \
  F(9, Error, Run, OrtSession*, const OrtRunOptions*, Names, Values, size_t, Names, size_t, OrtValue**)                         \
  F(10, Error, CreateSessionOptions, OrtSessionOptions**)                                                                       \
  F(12, Error, CloneSessionOptions, const OrtSessionOptions*, OrtSessionOptions**)                                              \
  F(15, Error, DisableProfiling, OrtSessionOptions*)                                                                            \
  F(24, Error, SetIntraOpNumThreads, OrtSessionOptions*, int)                                                                   \
  F(26, Error, CreateCustomOpDomain, const char*, OrtCustomOpDomain**)                                                          \
  F(27, Error, CustomOpDomain_Add, OrtCustomOpDomain*, const OrtCustomOp*)                                                      \
  F(28, Error, AddCustomOpDomain, OrtSessionOptions*, OrtCustomOpDomain*)                                                       \
  F(30, Error, SessionGetInputCount, const OrtSession*, size_t*)                                                                \
  F(31, Error, SessionGetOutputCount, const OrtSession*, size_t*)                                                               \
  F(32, Error, SessionGetOverridableInitializerCount, const OrtSession*, size_t*)                                               \
  F(35, Error, SessionGetOverridableInitializerTypeInfo, const OrtSession*, size_t, OrtTypeInfo**)                              \
  F(36, Error, SessionGetInputName, const OrtSession*, size_t, OrtAllocator*, char**)                                           \
  F(37, Error, SessionGetOutputName, const OrtSession*, size_t, OrtAllocator*, char**)                                          \
  F(38, Error, SessionGetOverridableInitializerName, const OrtSession*, size_t, OrtAllocator*, char**)                          \
  F(39, Error, CreateRunOptions, OrtRunOptions**)                                                                               \
  F(50, Error, IsTensor, const OrtValue*, int*)                                                                                 \
  F(51, Error, GetTensorMutableData, OrtValue*, void**)                                                                         \
  F(53, Error, GetStringTensorDataLength, const OrtValue*, size_t*)                                                             \
  F(54, Error, GetStringTensorContent, const OrtValue*, void*, size_t, size_t*, size_t)                                         \
  F(60, Error, GetTensorElementType, const OrtTensorTypeAndShapeInfo*, ONNXTensorElementDataType*)                              \
  F(61, Error, GetDimensionsCount, const OrtTensorTypeAndShapeInfo*, size_t*)                                                   \
  F(62, Error, GetDimensions, const OrtTensorTypeAndShapeInfo*, int64_t*, size_t)                                               \
  F(65, Error, GetTensorTypeAndShape, const OrtValue*, OrtTensorTypeAndShapeInfo**)                                             \
  F(76, Error, AllocatorFree, OrtAllocator*, void*)                                                                             \
  F(78, Error, GetAllocatorWithDefaultOptions, OrtAllocator**)                                                                  \
  F(90, Error, KernelContext_GetInput, const OrtKernelContext*, size_t, const OrtValue**)                                       \
  F(91, Error, KernelContext_GetOutput, OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**)                          \
  F(92, void, ReleaseEnv, OrtEnv*)                                                                                              \
  F(93, void, ReleaseStatus, OrtStatus*)                                                                                        \
  F(95, void, ReleaseSession, OrtSession*)                                                                                      \
  F(96, void, ReleaseValue, OrtValue*)                                                                                          \
  F(97, void, ReleaseRunOptions, OrtRunOptions*)                                                                                \
  F(99, void, ReleaseTensorTypeAndShapeInfo, OrtTensorTypeAndShapeInfo*)                                                        \
  F(100, void, ReleaseSessionOptions, OrtSessionOptions*)                                                                       \
  F(101, void, ReleaseCustomOpDomain, OrtCustomOpDomain*)                                                                       \
  F(120, Error, DisablePerSessionThreads, OrtSessionOptions*)                                                                   \
  F(130, Error, AddSessionConfigEntry, OrtSessionOptions*, const char*, const char*)                                            \
  F(133, Error, RunWithBinding, OrtSession*, const OrtRunOptions*, const OrtIoBinding*)                                         \
  F(135, void, ReleaseIoBinding, OrtIoBinding*)                                                                                 \
  F(136, Error, BindInput, OrtIoBinding*, const char*, const OrtValue*)                                                         \
  F(141, void, ClearBoundInputs, OrtIoBinding*)                                                                                 \
  F(147, Error, SetGlobalIntraOpNumThreads, OrtThreadingOptions*, int)                                                          \
  F(165, Error, AddRunConfigEntry, OrtRunOptions*, const char*, const char*)                                                    \
  F(168, Error, CreateSessionWithPrepackedWeightsContainer, const OrtEnv*, const char*, const OrtSessionOptions*,               \
    OrtPrepackedWeightsContainer*, OrtSession**)                                                                                \
  F(169, Error, CreateSessionFromArrayWithPrepackedWeightsContainer, const OrtEnv*, const void*, size_t,                        \
    const OrtSessionOptions*, OrtPrepackedWeightsContainer*, OrtSession**)                                                      \
  F(192, Error, HasValue, const OrtValue*, int*)                                                                                \
  F(194, Error, GetTensorMemoryInfo, const OrtValue*, const OrtMemoryInfo**)                                                    \
  F(225, void, MemoryInfoGetDeviceType, const OrtMemoryInfo*, OrtMemoryInfoDeviceType*)                                         \
  F(260, Error, RunAsync, OrtSession*, const OrtRunOptions*, Names, Values, size_t, Names, size_t, OrtValue**, Callback, void*)

// These give options something that a module cannot honour. Each takes the options and up to seven
// more words, and gives a status.
#define COLLAGE_DOUBTS(F)                                     \
  F(11, SetOptimizedModelFilePath)                            \
  F(14, EnableProfiling)                                      \
  F(28, AddCustomOpDomain)                                    \
  F(29, RegisterCustomOpsLibrary)                             \
  F(79, AddFreeDimensionOverride)                             \
  F(124, AddFreeDimensionOverrideByName)                      \
  F(150, AddInitializer)                                      \
  F(152, SessionOptionsAppendExecutionProvider_CUDA)          \
  F(153, SessionOptionsAppendExecutionProvider_ROCM)          \
  F(154, SessionOptionsAppendExecutionProvider_OpenVINO)      \
  F(159, SessionOptionsAppendExecutionProvider_TensorRT)      \
  F(170, SessionOptionsAppendExecutionProvider_TensorRT_V2)   \
  F(175, EnableOrtCustomOps)                                  \
  F(204, SessionOptionsAppendExecutionProvider_CUDA_V2)       \
  F(209, SessionOptionsAppendExecutionProvider_MIGraphX)      \
  F(210, AddExternalInitializers)                             \
  F(216, SessionOptionsAppendExecutionProvider)               \
  F(220, SessionOptionsAppendExecutionProvider_CANN)          \
  F(228, RegisterCustomOpsLibrary_V2)                         \
  F(229, RegisterCustomOpsUsingFunction)                      \
  F(239, SessionOptionsAppendExecutionProvider_Dnnl)          \
  F(275, SessionOptionsAppendExecutionProvider_OpenVINO_V2)   \
  F(276, SessionOptionsAppendExecutionProvider_VitisAI)       \
  F(279, AddExternalInitializersFromFilesInMemory)            \
  F(283, RunOptionsAddActiveLoraAdapter)                      \
  F(304, SessionOptionsAppendExecutionProvider_V2)            \
  F(305, SessionOptionsSetEpSelectionPolicy)                  \
  F(306, SessionOptionsSetEpSelectionPolicyDelegate)

// One copy of ONNX Runtime's own functions.
struct Api {
#define COLLAGE_MEMBER(slot, Result, name, ...) Result (*name)(__VA_ARGS__);
  COLLAGE_FUNCTIONS(COLLAGE_MEMBER)

  explicit Api(const OrtApi* table) {
#define COLLAGE_READ(slot, Result, name, ...) name = reinterpret_cast<decltype(name)>(reinterpret_cast<void* const*>(table)[slot]);
    COLLAGE_FUNCTIONS(COLLAGE_READ)
  }

  // For a failure that the program need not hear of.
  bool failed(Error error) const { return error && (ReleaseStatus(error), true); }
};

struct Base {  // OrtApiBase
  const OrtApi* (*GetApi)(uint32_t);
  const char* (*GetVersionString)();
};

struct CustomOp {  // OrtCustomOp, as far as the oldest version has it
  uint32_t version;
  void* (*CreateKernel)(const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*);
  const char* (*GetName)(const OrtCustomOp*);
  const char* (*GetExecutionProviderType)(const OrtCustomOp*);
  ONNXTensorElementDataType (*GetInputType)(const OrtCustomOp*, size_t);
  size_t (*GetInputTypeCount)(const OrtCustomOp*);
  ONNXTensorElementDataType (*GetOutputType)(const OrtCustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const OrtCustomOp*);
  void (*KernelCompute)(void*, OrtKernelContext*);
  void (*KernelDestroy)(void*);
  OrtCustomOpInputOutputCharacteristic (*GetInputCharacteristic)(const OrtCustomOp*, size_t);
  OrtCustomOpInputOutputCharacteristic (*GetOutputCharacteristic)(const OrtCustomOp*, size_t);
  OrtMemType (*GetInputMemoryType)(const OrtCustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const OrtCustomOp*);
  int (*GetVariadicInputHomogeneity)(const OrtCustomOp*);
  int (*GetVariadicOutputMinArity)(const OrtCustomOp*);
  int (*GetVariadicOutputHomogeneity)(const OrtCustomOp*);
  Error (*CreateKernelV2)(const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*, void**);
  Error (*KernelComputeV2)(void*, OrtKernelContext*);
  Error (*InferOutputShapeFn)(const OrtCustomOp*, OrtShapeInferContext*);
  int (*GetStartVersion)(const OrtCustomOp*);
  int (*GetEndVersion)(const OrtCustomOp*);
};

}  // namespace collage::bridge
