// The stand-ins' streams. Work waits in a queue until something synchronizes, as on a GPU.
#include <functional>

extern "C" void StandinEnqueue(void* stream, std::function<void()> work);
extern "C" int standin_on_device(const void* address, unsigned long size);
extern "C" int standin_allocation(const void* address, char** start, unsigned long* size);
extern "C" long standin_count(const char* name);
extern "C" void standin_fault();
extern "C" void standin_add(const char* name, long value);
