// libcuda. It cannot run a cubin, so it runs what the stand-in nvcc makes of the same source.
#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>

#include "launch.h"

namespace {
constexpr size_t kMostShared = 227 << 10;  // an H100's, for a kernel that has asked for it
std::mutex table;
std::map<CUfunction, Kernel> kernels;
}  // namespace

extern "C" {
CUresult cuInit(unsigned) { return getenv("STANDIN_NO_DEVICE") ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { *count = 1; return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { *version = getenv("STANDIN_OLD_DRIVER") ? 12040 : 13000; return CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int size, CUdevice) { strncpy(name, "Stand-in GPU", size); return CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult, const char** text) { *text = "stand-in error"; return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > kMostShared) return CUDA_ERROR_INVALID_VALUE;
  std::lock_guard<std::mutex> lock(table);
  return kernels[function].most_shared = value, CUDA_SUCCESS;
}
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
  if (!*function) return CUDA_ERROR_NOT_FOUND;
  std::lock_guard<std::mutex> lock(table);
  Kernel& kernel = kernels[*function];
  kernel.entry = reinterpret_cast<const Entry*>(*function), kernel.name = name;
  if (void* bound = dlsym(module, (kernel.name + "_bound").c_str())) kernel.most_threads = *static_cast<unsigned*>(bound);
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** parameters, void**) {
  Kernel* kernel = (std::lock_guard<std::mutex>(table), &kernels[function]);
  Index grid{c->gridDimX, c->gridDimY, c->gridDimZ}, block{c->blockDimX, c->blockDimY, c->blockDimZ};
  if (!grid.Size() || grid.x >> 31 || grid.y > 65535 || grid.z > 65535) return CUDA_ERROR_INVALID_VALUE;
  if (!block.Size() || block.Size() > kernel->most_threads || block.z > 64) return CUDA_ERROR_INVALID_VALUE;
  if (c->sharedMemBytes > kernel->most_shared) return CUDA_ERROR_INVALID_VALUE;
  std::vector<void*> values;
  for (int i = 0; kernel->entry->kinds[i]; i++) values.push_back(*static_cast<void**>(parameters[i]));
  StandinEnqueue(c->hStream, [=, shared = c->sharedMemBytes]() mutable {
    static std::mutex one_kernel_at_a_time;
    std::lock_guard<std::mutex> lock(one_kernel_at_a_time);
    Run(*kernel, grid, block, shared, values);
  });
  return CUDA_SUCCESS;
}
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*,
    const cuuint64_t*, const cuuint32_t*, const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
    CUtensorMapL2promotion, CUtensorMapFloatOOBfill) { return CUDA_ERROR_NOT_SUPPORTED; }
}
