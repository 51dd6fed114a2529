/* An ONNX Runtime of the future, over today's: it has a GPU, and a function that nobody knows yet.
 * Like any wrapper, it relies on what RTLD_NEXT means from where it is. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

typedef struct {
  void** (*api)(unsigned);
  const char* (*version)(void);
} Base;

static void* table[1000];

static double sum(void* options, long a, long b, long c, long d, long e, long f, long g, long h, double i) {
  return a + b + c + d + e + f + g + h + i + (dlsym(RTLD_NEXT, "OrtSessionOptionsAppendExecutionProvider_CPU") ? 0 : 100);
}
static void** api(unsigned version) { return table; }
static const char* version(void) { return "2.0.0"; }

void* OrtSessionOptionsAppendExecutionProvider_CUDA(void* options, int device) { return NULL; }

const Base* OrtGetApiBase(void) {
  static const Base ours = {api, version};
  const Base* (*today)(void) = dlvsym(dlopen(TODAY, RTLD_NOW), "OrtGetApiBase", VERSION);
  memcpy(table, today()->api(17), 276 * sizeof(void*));
  return table[900] = sum, &ours;
}
