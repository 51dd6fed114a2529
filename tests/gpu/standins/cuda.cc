// libcuda. It cannot run a cubin, so it runs what the stand-in nvcc makes of the same source.
#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <vector>

#include "stream.h"

struct Index { unsigned x, y, z; };
struct Entry { void (*run)(void**); const char* kinds; bool synchronizes; };
Index threadIdx, blockIdx, blockDim;

namespace {
enum State { kReady, kAtBarrier, kDone };
struct Thread { ucontext_t context; State state; std::vector<char> stack; };
std::vector<Thread> threads(1024);
ucontext_t scheduler;
unsigned current;
const Entry* entry;
void** arguments;

void Enter(unsigned thread) {
  current = thread;
  threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / blockDim.x / blockDim.y};
}

// Threads take turns, each running up to its next barrier or shuffle.
void RunBlock(unsigned size) {
  for (unsigned i = 0; i < size; i++) {
    if (!entry->synchronizes) {
      Enter(i), entry->run(arguments);
      continue;
    }
    Thread& thread = threads[i];
    thread.stack.resize(1 << 15), thread.state = kReady;
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
    thread.context.uc_link = &scheduler;
    makecontext(&thread.context, [] { entry->run(arguments), threads[current].state = kDone; }, 0);
  }
  for (bool alive = entry->synchronizes; alive;) {
    bool ran = false;
    for (unsigned i = 0; i < size; i++) {
      if (threads[i].state == kReady) Enter(i), swapcontext(&scheduler, &threads[i].context), ran = true;
    }
    alive = ran;
    for (unsigned i = 0; i < size && !ran; i++) {
      if (threads[i].state == kAtBarrier) threads[i].state = kReady, alive = true;
    }
  }
}
}  // namespace

extern "C" {
unsigned standin_pause(bool barrier) {
  threads[current].state = barrier ? kAtBarrier : kReady;
  swapcontext(&threads[current].context, &scheduler);
  return current;
}

CUresult cuInit(unsigned) { return getenv("STANDIN_NO_DEVICE") ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { *count = 1; return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { *version = getenv("STANDIN_OLD_DRIVER") ? 12040 : 13000; return CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int size, CUdevice) { strncpy(name, "Stand-in GPU", size); return CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult, const char** text) { *text = "stand-in error"; return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
// Only NVIDIA's Python bindings ask by name. With no device, cuDNN's frontend leaves them alone.
CUresult cuGetProcAddress_v2(const char* name, void** function, int, cuuint64_t, CUdriverProcAddressQueryResult*) {
  *function = strcmp(name, "cuInit") ? nullptr : (void*)+[](unsigned) { return CUDA_ERROR_NO_DEVICE; };
  return CUDA_SUCCESS;
}
int* standin_context();
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = CUcontext(*standin_context() + 1L), CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return *standin_context() = long(context) - 1, CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  auto header = static_cast<const Elf64_Ehdr*>(image);
  if (memcmp(image, ELFMAG, SELFMAG) || header->e_machine == EM_CUDA) return CUDA_ERROR_INVALID_IMAGE;
  static int loaded = 0;  // the loader takes a name that it has seen for the same library
  std::string path = "/proc/self/fd/";
  for (int bits = ++loaded; bits; bits >>= 1) path += bits & 1 ? "./" : ".//";
  int file = memfd_create("kernels", 0);
  write(file, image, header->e_shoff + header->e_shnum * header->e_shentsize);
  *module = static_cast<CUmodule>(dlopen((path + std::to_string(file)).c_str(), RTLD_NOW));
  close(file);
  return *module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = static_cast<CUfunction>(dlsym(module, (std::string(name) + "_entry").c_str()));
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* given, CUfunction function, void** parameters, void**) {
  CUlaunchConfig c = *given;
  unsigned size = c.blockDimX * c.blockDimY * c.blockDimZ;
  if (!size || size > 1024 || !c.gridDimX || c.gridDimY > 65535 || c.gridDimZ > 65535) return CUDA_ERROR_INVALID_VALUE;
  auto kernel = reinterpret_cast<const Entry*>(function);
  std::vector<void*> values;
  for (int i = 0; kernel->kinds[i]; i++) values.push_back(*static_cast<void**>(parameters[i]));
  StandinEnqueue(c.hStream, [=]() mutable {
    static std::mutex one_kernel_at_a_time;
    std::lock_guard<std::mutex> lock(one_kernel_at_a_time);
    for (size_t i = 0; i < values.size(); i++) {
      if (kernel->kinds[i] == '*' && !standin_on_device(values[i], 0)) return standin_fault();
    }
    entry = kernel, arguments = values.data(), blockDim = {c.blockDimX, c.blockDimY, c.blockDimZ};
    for (unsigned z = 0; z < c.gridDimZ; z++)
      for (unsigned y = 0; y < c.gridDimY; y++)
        for (unsigned x = 0; x < c.gridDimX; x++) blockIdx = {x, y, z}, RunBlock(size);
  });
  return CUDA_SUCCESS;
}
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*,
    const cuuint64_t*, const cuuint32_t*, const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
    CUtensorMapL2promotion, CUtensorMapFloatOOBfill) { return CUDA_ERROR_NOT_SUPPORTED; }
}
