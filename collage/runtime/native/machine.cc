#include "machine.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdio>

namespace collage {
namespace {

bool lists(const std::string& names, const std::string& name) { return ("," + names + ",").find("," + name + ",") != names.npos; }

// One of the numbers that a file starts with. Anything else, such as "max" or -1, means no limit.
double number_in(const std::string& path, int at = 0) {
  const Words words = split(file_text(path), ' ');
  int64_t number = -1;
  if (at < static_cast<int>(words.size())) std::from_chars(words[at].data(), words[at].data() + words[at].size(), number);
  return number >= 0 ? number : INFINITY;
}

// The folders whose limits bind this process: its own group and those above, in v1 and in v2.
Words control_groups(const std::string& process, const std::string& controller) {
  const Words groups = split(file_text(process + "/cgroup"), '\n');
  Words folders;
  for (const std::string& line : split(file_text(process + "/mountinfo"), '\n')) {
    if (line.find(" - cgroup") == line.npos) continue;
    const Words fields = split(line, ' ');
    const bool unified = fields.end()[-3] == "cgroup2";
    if (!unified && !lists(fields.back(), controller)) continue;
    for (const std::string& group : groups) {
      const size_t names = group.find(':') + 1, end = group.find(':', names);
      if (!lists(group.substr(names, end - names), unified ? "" : controller)) continue;
      // In a container the mount often starts at the process's own group.
      const std::string own = group.substr(end + 1) + "/", root = fields[3] == "/" ? "" : fields[3];
      folders.push_back(fields[4]);
      for (const std::string& name : own.rfind(root + "/", 0) ? Words() : split(own.substr(root.size()), '/')) {
        if (!name.empty()) folders.push_back(folders.back() + "/" + name);
      }
    }
  }
  return folders;
}

}  // namespace

Words split(const std::string& text, char between) {
  Words words;
  for (size_t start = 0, end; start < text.size(); start = end + 1) {
    end = std::min(text.find(between, start), text.size());
    words.push_back(text.substr(start, end - start));
  }
  return words;
}

std::string file_text(const std::string& path) {
  std::string text;
  if (FILE* file = std::fopen(path.c_str(), "re")) {
    char piece[4096];
    while (const size_t count = std::fread(piece, 1, sizeof piece, file)) text.append(piece, count);
    std::fclose(file);
  }
  return text;
}

cpu_set_t process_cpus() {
  cpu_set_t own{}, main{};
  sched_getaffinity(0, sizeof own, &own), sched_getaffinity(getpid(), sizeof main, &main);
  CPU_OR(&own, &own, &main);
  return own;
}

Limits limits(const char* process) {
  const cpu_set_t allowed = process_cpus();
  cpu_set_t cores{};
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const double first = number_in("/sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology/thread_siblings_list");
    CPU_SET(first < CPU_SETSIZE ? static_cast<int>(first) : cpu, &cores);
  }
  double quota = CPU_COUNT(&allowed), memory = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGE_SIZE);
  for (const std::string& group : control_groups(process, "cpu")) {
    quota = std::fmin(quota, number_in(group + "/cpu.max") / number_in(group + "/cpu.max", 1));
    quota = std::fmin(quota, number_in(group + "/cpu.cfs_quota_us") / number_in(group + "/cpu.cfs_period_us"));
  }
  for (const std::string& group : control_groups(process, "memory")) {
    memory = std::min({memory, number_in(group + "/memory.max"), number_in(group + "/memory.limit_in_bytes")});
  }
  const int64_t whole = std::min<int64_t>(CPU_COUNT(&cores), quota);
  return {std::max<int64_t>(whole, 1), std::max<int64_t>(std::ceil(quota), 1), static_cast<int64_t>(memory)};
}

}  // namespace collage
