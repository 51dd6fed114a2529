// libcudart over host memory, compiled against the real header.
#include <cuda_runtime_api.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "stream.h"

using Work = std::function<void()>;
using Clock = std::chrono::steady_clock;
struct CUgraph_st { std::vector<Work> nodes; };
struct CUgraphExec_st { std::vector<Work> nodes; };
using Flag = std::shared_ptr<std::atomic<bool>>;
struct CUstream_st { std::deque<Work> queue; CUgraph_st* capture = nullptr; bool spoiled = false; int gpu = 0; std::recursive_mutex running; };
struct CUevent_st { Clock::time_point time; cudaStream_t stream = nullptr; Flag reached; };

namespace {
constexpr size_t kFence = 4096;  // bytes after each block, which nothing may write
constexpr size_t kL2 = 1 << 16;
std::recursive_mutex mutex;
std::map<const char*, size_t> device, pinned;
std::set<cudaStream_t> streams;
std::set<cudaGraphExec_t> graphs;
std::map<std::string, long> counts;
CUstream_st default_stream;  // only a caller gives it work
cudaError_t sticky = cudaSuccess;
thread_local int bound = -1;  // the GPU whose context this thread has, if any
#define LOCK std::lock_guard<std::recursive_mutex> lock(mutex)

// For a call that needs a context. A thread that has none is given GPU 0's.
int Current() {
  LOCK;
  if (bound < 0) bound = 0;
  return counts["uses of GPU " + std::to_string(bound)]++, bound;
}

bool Within(const std::map<const char*, size_t>& blocks, const void* address, size_t size) {
  auto after = blocks.upper_bound(static_cast<const char*>(address));
  if (after == blocks.begin()) return false;
  --after;
  return static_cast<const char*>(address) + size <= after->first + after->second;
}

cudaStream_t Named(cudaStream_t stream) { return stream == cudaStreamLegacy ? &default_stream : stream; }
bool Known(cudaStream_t stream) { LOCK; return stream == cudaStreamLegacy || streams.count(stream); }

// Work may call into Python, so it runs with no lock held.
cudaError_t Drain(cudaStream_t stream, Flag until = nullptr) {
  while (stream && !(until && *until)) {
    std::unique_lock<std::recursive_mutex> running(stream->running, std::try_to_lock);
    if (!running) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      continue;
    }
    Work work;
    {
      LOCK;
      if (stream->capture) return stream->spoiled = true, cudaErrorStreamCaptureUnsupported;
      if (stream->queue.empty()) break;
      work = std::move(stream->queue.front());
      stream->queue.pop_front();
    }
    if (!sticky) work();
  }
  return sticky;
}
}  // namespace

extern "C" {
long standin_count(const char* name) { LOCK; return counts[name]; }
void standin_set(const char* name, long value) { LOCK; counts[name] = value; }
void standin_add(const char* name, long value) { LOCK; counts[name] += value; }
int standin_capturing(cudaStream_t stream) { LOCK; return stream->capture != nullptr; }
void standin_spoil(cudaStream_t stream) { LOCK; stream->spoiled = true; }
int* standin_context() { return &bound; }
void standin_fault() { sticky = cudaErrorIllegalAddress; }
void standin_recover() { sticky = cudaSuccess; }
int standin_on_device(const void* address, unsigned long size) { LOCK; return Within(device, address, size); }
int standin_allocation(const void* address, char** start, unsigned long* size) {
  LOCK;
  if (!Within(device, address, 0)) return false;
  auto block = --device.upper_bound(static_cast<const char*>(address));
  return *start = const_cast<char*>(block->first), *size = block->second, true;
}
void standin_enqueue(void* stream, void (*work)()) { StandinEnqueue(stream, work); }
void StandinEnqueue(void* handle, Work work) {
  LOCK;
  if (!Known(static_cast<cudaStream_t>(handle))) return standin_fault();  // such as 0: none was set
  auto stream = Named(static_cast<cudaStream_t>(handle));
  counts["on the wrong GPU"] += stream->gpu != Current();
  if (stream->capture) return stream->capture->nodes.push_back(work);
  counts["launches"]++;
  stream->queue.push_back(work);
}

cudaError_t cudaMalloc(void** address, size_t size) {
  LOCK;
  const char* limit = getenv("STANDIN_LARGEST_ALLOCATION");
  if (limit && size > strtoul(limit, nullptr, 10)) return cudaErrorMemoryAllocation;
  size_t padded = size / 256 * 256 + 256 + kFence;
  *address = memset(aligned_alloc(256, padded), 0xFF, padded);  // NaN, until written
  device[static_cast<char*>(*address)] = size;
  counts["allocations"]++, counts["allocations on GPU " + std::to_string(Current())]++, counts["bytes"] += size;
  return sticky;
}
cudaError_t cudaFree(void* address) {
  LOCK;
  Current();
  // The bytes are never reused, so queued work stays harmless, and a later use of them is seen.
  if (auto block = device.find(static_cast<char*>(address)); block != device.end()) {
    counts["bytes"] -= block->second;
    counts["overruns"] += std::string(block->first + block->second, kFence) != std::string(kFence, '\xFF');
    device.erase(block);
  }
  return cudaSuccess;
}
cudaError_t cudaMallocHost(void** address, size_t size) {
  LOCK;
  Current();
  pinned[static_cast<char*>(*address = calloc(1, size))] = size;
  counts["pinned allocations"]++, counts["pinned bytes"] += size;
  return cudaSuccess;
}
cudaError_t cudaHostGetFlags(unsigned* flags, void* address) {
  LOCK;
  return *flags = 0, Within(pinned, address, 1) ? cudaSuccess : cudaErrorInvalidValue;
}
cudaError_t cudaFreeHost(void* address) {
  LOCK;
  Current();
  counts["pinned bytes"] -= pinned[static_cast<char*>(address)];
  pinned.erase(static_cast<char*>(address));
  return cudaSuccess;
}
cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height, cudaMemcpyKind kind, cudaStream_t stream) {
  if (width > to_pitch || width > from_pitch) return cudaErrorInvalidPitchValue;
  for (size_t row = 0; row < height; ++row) {
    if (auto error = cudaMemcpyAsync(static_cast<char*>(to) + row * to_pitch, static_cast<const char*>(from) + row * from_pitch, width, kind, stream)) return error;
  }
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  if (standin_on_device(to, size) != (kind != cudaMemcpyDeviceToHost) ||
      standin_on_device(from, size) != (kind != cudaMemcpyHostToDevice)) return cudaErrorInvalidValue;
  bool pageable = false;
  if (kind != cudaMemcpyDeviceToDevice) {
    LOCK;
    counts["pageable copies"] += pageable = !Within(pinned, kind == cudaMemcpyHostToDevice ? from : to, size);
    counts["host copies"]++, counts["bytes copied"] += size;
    if (Named(stream)->capture && pageable) stream->spoiled = true;
  }
  if (kind == cudaMemcpyHostToDevice && !pageable) {  // read only when the stream gets to it
    StandinEnqueue(stream, [=] { memcpy(to, from, size); });
  } else if (kind == cudaMemcpyHostToDevice) {
    std::string staged(static_cast<const char*>(from), size);
    StandinEnqueue(stream, [=] { memcpy(to, staged.data(), size); });
  } else {
    StandinEnqueue(stream, [=] {
      memcpy(to, from, size);
      standin_add("bytes written since a flush", size), standin_add("ticks", 30);
    });
  }
  return sticky;
}
cudaError_t cudaMemcpy3DAsync(const cudaMemcpy3DParms* given, cudaStream_t stream) {
  cudaMemcpy3DParms p = *given;
  auto row = [](cudaPitchedPtr side, size_t y, size_t z) { return static_cast<char*>(side.ptr) + (z * side.ysize + y) * side.pitch; };
  if (p.srcArray || p.dstArray || p.kind != cudaMemcpyDeviceToDevice) return cudaErrorInvalidValue;
  for (cudaPitchedPtr side : {p.srcPtr, p.dstPtr}) {
    size_t bytes = row(side, p.extent.height - 1, p.extent.depth - 1) + p.extent.width - row(side, 0, 0);
    if (p.extent.width > side.pitch || p.extent.height > side.ysize || !standin_on_device(side.ptr, bytes)) return cudaErrorInvalidValue;
  }
  StandinEnqueue(stream, [=] {
    for (size_t z = 0; z < p.extent.depth; z++)
      for (size_t y = 0; y < p.extent.height; y++) memcpy(row(p.dstPtr, y, z), row(p.srcPtr, y, z), p.extent.width);
  });
  return sticky;
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  if (!standin_on_device(to, size)) return cudaErrorInvalidValue;
  StandinEnqueue(stream, [=] {
    LOCK;
    memset(to, value, size);
    if (size >= 2 * kL2) counts["flushes"]++, counts["ticks"] += 700, counts["bytes written since a flush"] = 0;
  });
  return sticky;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  LOCK;
  streams.insert(*stream = new CUstream_st);
  (*stream)->gpu = Current(), counts["streams"]++;
  return sticky;
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  LOCK;
  Current(), counts["streams"] -= streams.erase(stream);  // it stays, since another may wait for its work
  return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return Current(), standin_add("synchronizations", 1), Drain(Named(stream)); }
cudaError_t cudaDeviceSynchronize() {
  std::vector<cudaStream_t> own{&default_stream};
  {
    LOCK;
    for (cudaStream_t stream : streams) if (stream->gpu == Current()) own.push_back(stream);
  }
  for (cudaStream_t stream : own) if (cudaError_t error = Drain(stream)) return error;
  return cudaSuccess;
}
cudaError_t cudaStreamQuery(cudaStream_t stream) { LOCK; return Current(), stream->queue.empty() ? sticky : cudaErrorNotReady; }
cudaError_t cudaStreamGetDevice(cudaStream_t stream, int* gpu) {
  if (!Known(stream)) return cudaErrorInvalidResourceHandle;
  return *gpu = stream == cudaStreamLegacy ? Current() : stream->gpu, sticky;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  if (!Known(stream)) return cudaErrorInvalidResourceHandle;
  return *status = Named(stream)->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone, sticky;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  LOCK;
  if (!Known(stream)) return cudaErrorInvalidResourceHandle;
  if (Named(stream)->capture) return stream->spoiled = true, cudaErrorStreamCaptureIsolation;
  Named(stream)->queue.push_back([other = event->stream, reached = event->reached] { Drain(other, reached); });
  return sticky;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  LOCK;
  stream->capture = new CUgraph_st, stream->spoiled = counts["spoil captures"];
  return sticky;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  LOCK;
  *graph = stream->spoiled ? nullptr : stream->capture;
  stream->capture = nullptr;
  return *graph ? sticky : cudaErrorStreamCaptureInvalidated;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* made, cudaGraph_t graph, unsigned long long) {
  LOCK;
  counts["graphs"]++, counts["captures"]++;
  graphs.insert(*made = new CUgraphExec_st{graph->nodes});
  return sticky;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  LOCK;
  if (!graphs.count(graph)) return cudaErrorInvalidValue;
  counts["graph launches"]++, counts["on the wrong GPU"] += stream->gpu != Current();
  stream->queue.push_back([] { standin_add("ticks", 5000); });
  stream->queue.insert(stream->queue.end(), graph->nodes.begin(), graph->nodes.end());
  return sticky;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { delete graph; return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  LOCK;
  Current(), counts["graphs"] -= graphs.erase(graph);
  graph->nodes.clear();  // its address is never reused, so that a later launch is seen
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { *event = new CUevent_st; return sticky; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }  // it stays, since a queue may hold it
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  LOCK;
  if (!Known(stream)) return cudaErrorInvalidResourceHandle;
  Flag reached = event->reached = std::make_shared<std::atomic<bool>>(false);
  event->stream = Named(stream), event->time = {};
  event->stream->queue.push_back([=] {
    *reached = true;
    // On the made-up clock, a graph's launch, a flush and a copy each take some microseconds.
    const Clock::time_point made_up(std::chrono::microseconds(1 + standin_count("ticks")));
    event->time = standin_count("made-up clock") ? made_up : Clock::now();
  });
  return sticky;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return standin_add("synchronizations", 1), Drain(event->stream); }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  if (end->time == Clock::time_point{}) return cudaErrorNotReady;
  *ms = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return sticky;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return *value = 9, cudaSuccess;
    case cudaDevAttrComputeCapabilityMinor: return *value = 0, cudaSuccess;
    case cudaDevAttrL2CacheSize: return *value = kL2, cudaSuccess;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return *value = 48 << 10, cudaSuccess;
    default: return cudaErrorInvalidValue;
  }
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  properties->major = 9;
  return cudaSuccess;
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { *free = *total = 1 << 30; return cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { LOCK; *count = 1 + counts["more GPUs"]; return cudaSuccess; }
cudaError_t cudaGetDevice(int* ordinal) { *ordinal = bound < 0 ? 0 : bound; return cudaSuccess; }
cudaError_t cudaSetDevice(int ordinal) {
  LOCK;
  if (ordinal > counts["more GPUs"]) return cudaErrorInvalidDevice;
  return bound = ordinal, Current(), cudaSuccess;
}
cudaError_t cudaGetLastError() { return sticky; }
cudaError_t cudaPeekAtLastError() { return sticky; }
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorIllegalAddress ? "an illegal memory access was encountered"
         : error == cudaErrorStreamCaptureInvalidated ? "the capture was invalidated" : "invalid argument";
}

// TVM's runtime links these, and Collage never reaches them.
cudaError_t cudaStreamCreate(cudaStream_t*) { return cudaErrorNotSupported; }
cudaError_t cudaMemcpyPeerAsync(void*, int, const void*, int, size_t, cudaStream_t) { return cudaErrorNotSupported; }
}
