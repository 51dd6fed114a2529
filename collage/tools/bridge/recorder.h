// Recording a session's calls, in the format and by the rule of runtime/recording.py and docs/formats.md.
#pragma once

#include <sys/file.h>
#include <sys/random.h>

#include "bundled.h"
#include "npz.h"

namespace collage::bridge {

// One input of a call. It reads the program's own memory until it is told to `keep` it.
struct Input : Array {
  Input(const Api& api, const char* name, const OrtValue* given) : Array(api, given), name(name) {
    const OrtMemoryInfo* memory;
    OrtMemoryInfoDeviceType device = OrtMemoryInfoDeviceType_CPU;
    if (type && !api.failed(api.GetTensorMemoryInfo(given, &memory))) api.MemoryInfoGetDeviceType(memory, &device);
    if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING) {
      size_t size = 0;
      lengths.resize(value().count());
      if (api.failed(api.GetStringTensorDataLength(given, &size))) fault = "cannot be read";
      text.resize(size);
      if (api.failed(api.GetStringTensorContent(given, text.data(), size, lengths.data(), lengths.size()))) fault = "cannot be read";
      for (size_t at = lengths.size(); at--;) lengths[at] = size - lengths[at], size -= lengths[at];  // from where each starts
    } else if (!Npz::type_name(type)) {
      fault = type ? "has a type that NumPy lacks" : "is no tensor";
    } else if (device != OrtMemoryInfoDeviceType_CPU) {
      fault = "is in a device's memory";
    }
  }

  bool is_text() const { return type == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING; }

  void keep() { is_text() ? void() : void(copy.assign(static_cast<const char*>(data), value().bytes())); }

  // As it goes into the file, once it is kept.
  Value stored() const {
    Value array = value();
    array.data = copy.data();
    if (is_text()) array.data = lengths.data(), array.type = kInt64;
    return array;
  }

  Text name, text, copy;
  std::vector<size_t> lengths;
  const char* fault = nullptr;
};

using Inputs = std::vector<Input>;

// A line of index.txt.
struct Entry {
  using Size = std::pair<Text, int64_t>;

  static Text hex(uint64_t number) {
    char text[17];
    return std::snprintf(text, sizeof text, "%016lx", number), text;
  }

  const int64_t* size(const Text& key) const {
    const auto found = std::find_if(sizes.begin(), sizes.end(), [&](const Size& each) { return each.first == key; });
    return found == sizes.end() ? nullptr : &found->second;
  }

  uint64_t ticket;
  std::vector<Size> sizes;  // "bytes" first
};

struct Index {
  static constexpr size_t kSample = 48;

  bool read(const Text& text) {
    const Words lines = split(text, '\n'), head = split(lines.empty() ? "" : lines[0], ' ');
    if (lines.empty()) return true;
    if (head.size() != 4 || head[1] != "2") return false;
    limit = number_from<uint64_t>(head[3], 16);
    for (size_t at = 1; at < lines.size(); ++at) {
      const Words words = split(lines[at], ' ');
      if (words.size() < 2 || words[1].rfind("bytes=", 0)) return false;
      Entry& entry = entries.emplace_back(Entry{number_from<uint64_t>(words[0], 16)});
      for (auto word = words.begin() + 1; word != words.end(); ++word) {
        entry.sizes.emplace_back(word->substr(0, word->find('=')), number_from<int64_t>(word->substr(word->find('=') + 1)));
      }
    }
    return true;
  }

  Text text() const {
    Text lines = "recording 2 limit " + Entry::hex(limit);
    for (const Entry& entry : entries) {
      lines += "\n" + Entry::hex(entry.ticket);
      for (const auto& [key, size] : entry.sizes) lines += " " + key + "=" + std::to_string(size);
    }
    return lines + "\n";
  }

  bool has(uint64_t ticket) const {
    return std::any_of(entries.begin(), entries.end(), [&](const Entry& entry) { return entry.ticket == ticket; });
  }

  // The extremes take up to half of the bytes, the largest call first. Then the sample.
  Index adding(const Entry& added, int64_t most_bytes) const {
    std::vector<const Entry*> all{&added};
    for (const Entry& entry : entries) all.push_back(&entry);
    std::sort(all.begin(), all.end(), [](auto* a, auto* b) { return a->ticket < b->ticket; });
    Index kept{limit};
    int64_t used = 0;
    auto keep = [&](const Entry& entry, int64_t room) {
      const int64_t bytes = entry.sizes[0].second;
      if (!kept.has(entry.ticket) && used + bytes <= room) used += bytes, kept.entries.push_back(entry);
      return kept.has(entry.ticket);
    };
    Words keys;
    for (const Entry* first : all) {
      for (const auto& [key, size] : first->sizes) {
        if (includes(keys, key)) continue;
        const Entry *most = first, *least = first;
        for (const Entry* entry : all) {
          if (const int64_t* own = entry->size(key)) most = *own > *most->size(key) ? entry : most, least = *own < *least->size(key) ? entry : least;
        }
        keys.push_back(key), keep(*most, most_bytes / 2), keep(*least, most_bytes / 2);
      }
    }
    for (size_t at = 0; at < all.size() && all[at]->ticket < kept.limit; ++at) {
      if (at == kSample || !keep(*all[at], most_bytes)) kept.limit = all[at]->ticket;
    }
    return kept;
  }

  uint64_t limit = UINT64_MAX;
  std::vector<Entry> entries;
};

// Most calls cost it a random number, and a look at their shapes. Threads can share it.
class Recorder {
 public:
  // `names` are the model's inputs, in order.
  Recorder(Source& source, Words names) : source_(source), names_(std::move(names)), folder_(settings().record + "/" + source.sha256().substr(0, 16)) {}

  // Before a call, which may write over its inputs. If that is wanted, they are kept, and the entry has sizes.
  Entry consider(Inputs& call) {
    if (failed_) return {};
    Entry entry{0, {{"bytes", 0}}};
    for (const Input& input : call) {
      if (input.fault) return stop("the input '" + input.name + "' " + input.fault), Entry{};
      const Text number = std::to_string(std::find(names_.begin(), names_.end(), input.name) - names_.begin()) + ".";
      const Value value = input.value();
      entry.sizes[0].second += kHeaderBytes + input.stored().bytes() + input.text.size();
      for (int axis = 0; axis < value.rank; ++axis) entry.sizes.emplace_back(number + std::to_string(axis), value.shape[axis]);
      const bool is_whole = !input.is_text() && Npz::type_name(value.type)[1] != 'f';
      if (is_whole && value.rank < 2 && value.count() == 1) entry.sizes.emplace_back(number + "v", value.extremes().first);
    }
    if (entry.sizes[0].second > std::min(settings().record_bytes / 2, Npz::kMostBytes)) {
      return say("Some calls", "they take over half of --record-megabytes. Allow more"), Entry{};
    }
    if (getrandom(&entry.ticket, sizeof entry.ticket, 0) < 0) return stop(std::strerror(errno)), Entry{};
    if (!is_wanted(entry)) return {};
    for (Input& input : call) input.keep();
    return entry;
  }

  // Once the call has worked.
  void offer(const Entry& entry, const Inputs& call) {
    make_folder(folder_, 0700);
    const int lock = open((folder_ + "/lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    while (lock >= 0 && flock(lock, LOCK_EX) && errno == EINTR) {}
    if (lock < 0 || !add(entry, call)) stop(std::strerror(errno));
    flock(lock, LOCK_UN), close(lock);  // closing is not enough if a child was forked
  }

 private:
  struct Ends {
    Text key;
    int64_t low, high;
  };
  static constexpr int64_t kHeaderBytes = 1024;
  // A call of this many bytes is a new extreme only by a sixteenth, or a decoder would save each.
  static constexpr int64_t kLarge = 1 << 20;

  Ends* ends_of(const Text& key) {
    const auto found = std::find_if(ends_.begin(), ends_.end(), [&](const Ends& each) { return each.key == key; });
    return found == ends_.end() ? nullptr : &*found;
  }

  bool is_wanted(const Entry& entry) {
    Locked locked(shared_lock);
    return entry.ticket < limit_ || std::any_of(entry.sizes.begin(), entry.sizes.end(), [&](const Entry::Size& size) {
             const Ends* ends = ends_of(size.first);
             const double value = size.second, step = entry.sizes[0].second > kLarge ? __builtin_fabs(value) / 16 : 0;
             return !ends || value + step < ends->low || value - step > ends->high;
           });
  }

  void note(const Entry& entry) {
    for (const auto& [key, size] : entry.sizes) {
      Ends& ends = *(ends_of(key) ?: &ends_.emplace_back(Ends{key, size, size}));
      ends.low = std::min(ends.low, size), ends.high = std::max(ends.high, size);
    }
  }

  bool exists(const char* name) const { return !access((folder_ + "/" + name).c_str(), F_OK); }

  // Says which model the folder is for. One with no file is copied there.
  bool start() const {
    Text unused;
    const bool has_file = !source_.path.empty();
    return (has_file || exists("model.onnx") || write_file(folder_ + "/model.onnx", {{source_.bytes(unused), static_cast<size_t>(source_.size())}})) &&
           ((!has_file && exists("model.txt")) || write_file(folder_ + "/model.txt", {source_.name(), "\n"})) && write_file(folder_ + "/bridged", {});
  }

  bool add(const Entry& entry, const Inputs& call) {
    if ((!started_.exchange(true) || !exists("bridged")) && !start()) return false;
    const Text path = folder_ + "/index.txt", before = file_text(path);
    Index index;
    if (!index.read(before)) return stop("its index.txt is damaged, or of a later version. Record in a new folder"), true;
    index = index.adding(entry, settings().record_bytes);
    {
      Locked locked(shared_lock);
      limit_ = index.limit, note(entry);
      for (const Entry& each : index.entries) note(each);
    }
    if (index.text() == before) return true;
    if (index.has(entry.ticket)) {
      Npz npz;
      for (const Input& input : call) {
        npz.add_array(input.name, input.stored());
        if (input.is_text()) npz.add(input.name + ".utf8", "", input.text);
      }
      if (!npz.write(folder_ + "/" + Entry::hex(entry.ticket) + ".npz")) return false;
    }
    if (!write_file(path, {index.text()})) return false;
    for (const Text& name : files_in(folder_)) {  // what has been pushed out, or left by a killed process
      const uint64_t ticket = number_from<uint64_t>(name, 16);
      if (ends_with(name, ".partial") || (name == Entry::hex(ticket) + ".npz" && !index.has(ticket))) unlink((folder_ + "/" + name).c_str());
    }
    return true;
  }

  void stop(const Text& why) { failed_ = true, say("Calls", why); }
  void say(const Text& which, const Text& why) const { warn(which + " to " + source_.name() + " are not being recorded in " + folder_ + ": " + why + "."); }

  Source& source_;
  const Words names_;
  const Text folder_;
  uint64_t limit_ = UINT64_MAX;
  std::vector<Ends> ends_;
  std::atomic<bool> started_{false}, failed_{false};
};

}  // namespace collage::bridge
