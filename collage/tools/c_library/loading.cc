// Loading a model: the CPU's instructions, the weights, and errors as text.
#include <sched.h>
#include <sys/auxv.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "library.h"

namespace collage {
namespace {

thread_local char message[512];
std::atomic<int> callers;

bool has(const Feature& feature) {
#if defined(__x86_64__)
  unsigned words[4], saved = 0, high;
  if (feature.saved && __get_cpuid(1, words, words + 1, words + 2, words + 3) && words[2] & bit_OSXSAVE) {
    asm volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  }
  return (saved & feature.saved) == feature.saved &&
         __get_cpuid_count(feature.leaf, feature.subleaf, words, words + 1, words + 2, words + 3) &&
         words[feature.word] >> feature.bit & 1;
#else
  return getauxval(AT_HWCAP) >> feature.bit & 1;
#endif
}

const char* lacking(Span<Feature> features) {
  for (const Feature& feature : features) {
    if (!has(feature)) return feature.name;
  }
  return nullptr;
}

// zlib's CRC-32, of whole words.
uint32_t checksum(const char* data, int64_t bytes) {
  uint32_t table[8][256];
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t rest = byte;
    for (int bit = 1; bit <= 64; ++bit) {
      rest = rest >> 1 ^ (rest & 1 ? 0xEDB88320 : 0);
      if (bit % 8 == 0) table[bit / 8 - 1][byte] = rest;
    }
  }
  uint32_t rest = ~0u;
  for (int64_t at = 0; at < bytes; at += 8) {
    uint64_t word;
    std::memcpy(&word, data + at, 8);
    word ^= rest, rest = 0;
    for (int byte = 0; byte < 8; ++byte) rest ^= table[7 - byte][word >> 8 * byte & 255];
  }
  return ~rest;
}

int read_weights(const char* path, char* into) {
  FILE* file = std::fopen(path, "rbe");
  if (!file) return fail(COLLAGE_BAD_WEIGHTS, "Cannot read %s: %s.", path, std::strerror(errno));
  const size_t bytes = kTables.weight_bytes;
  const bool whole = std::fread(into, 1, bytes, file) == bytes && std::fgetc(file) == EOF;
  std::fclose(file);
  if (whole && checksum(into, bytes) == kTables.checksum) return COLLAGE_OK;
  return fail(COLLAGE_BAD_WEIGHTS, "%s is damaged, or is for another library. Copy the two together.", path);
}

int count_cores() {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
  collage_start(cores, &callers);
  return cores;
}

}  // namespace

int fail(int code, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return code;
}

}  // namespace collage

using namespace collage;

extern "C" {

// All that the kernels ask of TVM's runtime.
auto __TVMBackendParallelLaunch = collage_launch;
auto __TVMBackendAllocWorkspace = collage_take_scratch;
auto __TVMBackendFreeWorkspace = collage_give_scratch;

void TVMFFIErrorSetRaisedFromCStr(const char*, const char* text) { fail(0, "%s", text); }

void TVMFFIErrorSetRaisedFromCStrParts(const char*, const char** parts, int32_t count) {
  message[0] = 0;
  for (int at = 0; at < count; ++at) {
    if (parts[at]) std::strncat(message, parts[at], sizeof message - 1 - std::strlen(message));
  }
}

const char* MODEL_error(void) { return message; }

const collage_port* MODEL_inputs(int* count) { return count && (*count = kTables.inputs.size), kTables.inputs.first; }

const collage_port* MODEL_outputs(int* count) { return count && (*count = kTables.outputs.size), kTables.outputs.first; }

int MODEL_load(const char* weights, int threads, MODEL_model** model) {
  if (!weights || !model || threads < 0) return fail(COLLAGE_BAD_ARGUMENT, "Give a path, 0 or more threads, and a place for the model.");
  *model = nullptr;
  int level = 0;
  while (level + 1 < kTables.levels.size && lacking(kTables.levels[level])) ++level;
  if (const char* name = lacking(kTables.levels[level])) {
    return fail(COLLAGE_BAD_CPU, "The kernels need %s, which this CPU lacks. Optimize with a lower --cpu.", name);
  }
  static const int cores = count_cores();
  auto made = std::make_unique<MODEL_model>();
  char* memory = made->weights.fit(kTables.weight_bytes);
  if (!memory) return fail(COLLAGE_NO_MEMORY, "There is no memory left for the weights.");
  if (int code = read_weights(weights, memory)) return code;
  made->level = level, made->threads = std::min(threads ? threads : kTables.threads, cores);
  *model = made.release();
  return COLLAGE_OK;
}

int64_t MODEL_calls(const MODEL_model* model) { return model ? model->calls.load() : 0; }

int64_t MODEL_guarded_calls(const MODEL_model* model) { return model ? model->guarded_calls.load() : 0; }

void MODEL_free(MODEL_model* model) { delete model; }
}
