// How much of the machine this process may use.
#pragma once

#include <sched.h>

#include <cstdint>
#include <string>
#include <vector>

namespace collage {

using Words = std::vector<std::string>;
Words split(const std::string& text, char between);
// Empty if it cannot be read.
std::string file_text(const std::string& path);

// The main thread's CPUs and this thread's, so that one that is pinned does not speak for all.
cpu_set_t process_cpus();

// Within the affinity, and the limits of the control groups.
struct Limits {
  int64_t cores;    // physical ones, which is how many threads can really run at once
  int64_t threads;  // the most that can run at all
  int64_t memory;
};

Limits limits(const char* process = "/proc/self");

}  // namespace collage
