// Scratch memory for the kernels of one library.
//
// TVM's own pool belongs to a thread and is shared by every module on it. A CUDA graph keeps the
// addresses that it was captured with and replays on any thread, so each library has its own.

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <vector>

namespace {

struct Block {
  void* address;
  uint64_t size;
  bool taken;
};

std::vector<Block> blocks;
void* (*allocate)(uint64_t) = nullptr;  // the runtime frees what it gives

void* Take(int, int, uint64_t size, int, int) {
  Block* best = nullptr;
  uint64_t outgrown = 0;
  for (Block& block : blocks) {
    if (!block.taken && block.size > outgrown) outgrown = block.size;
    if (!block.taken && block.size >= size && (!best || block.size < best->size)) best = &block;
  }
  if (!best) {
    // A block is never freed, since a graph may use it. Doubling keeps rising sizes to a few.
    if (size < 2 * outgrown) size = 2 * outgrown;
    void* address = allocate(size);
    if (!address) return nullptr;
    best = &blocks.emplace_back(Block{address, size, false});
  }
  best->taken = true;
  return best->address;
}

int Give(int, int, void* address) {
  for (Block& block : blocks) {
    if (block.address == address) block.taken = false;
  }
  return 0;
}

}  // namespace

// Kernels call through these. Hidden, or TVM's loader overwrites them with its own pool's.
extern "C" {
__attribute__((visibility("hidden"))) decltype(&Take) __TVMBackendAllocWorkspace = Take;
__attribute__((visibility("hidden"))) decltype(&Give) __TVMBackendFreeWorkspace = Give;
}

// Through TVM's C interface, since its C++ one would tie the module to this machine's libstdc++.
extern "C" int __tvm_ffi_collage_start(void*, const TVMFFIAny* arguments, int32_t, TVMFFIAny*) {
  allocate = reinterpret_cast<void* (*)(uint64_t)>(arguments[0].v_int64);
  return blocks.clear(), 0;
}
