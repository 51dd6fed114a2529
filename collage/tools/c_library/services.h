// All that the kernels ask of TVM's runtime and of the pool. It is part of what tables.py writes.
#pragma once

#include <cstdio>

#include "tables.h"

extern "C" {
decltype(&collage_launch) __TVMBackendParallelLaunch;
decltype(&collage_take_scratch) __TVMBackendAllocWorkspace;
decltype(&collage_give_scratch) __TVMBackendFreeWorkspace;
decltype(&collage_announce) __collage_announce;
decltype(&collage_threads) __collage_threads;
}

namespace collage {

static Services services;

static void connect(const Services& given) {
  services = given;
  __TVMBackendParallelLaunch = given.launch, __TVMBackendAllocWorkspace = given.take, __TVMBackendFreeWorkspace = given.give;
  __collage_announce = given.announce, __collage_threads = given.threads;
}

extern "C" void TVMFFIErrorSetRaisedFromCStrParts(const char*, const char** parts, int32_t count) {
  for (int at = 0, used = 0; at < count && used < services.message_bytes; ++at) {
    used += std::snprintf(services.message() + used, services.message_bytes - used, "%s", parts[at] ? parts[at] : "");
  }
}

extern "C" void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* text) { TVMFFIErrorSetRaisedFromCStrParts(kind, &text, 1); }

}  // namespace collage
