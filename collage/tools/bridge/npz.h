// Files that appear whole or not at all, and a call as NumPy's .npz.
#pragma once

#include "source.h"

namespace collage::bridge {

using Parts = std::vector<std::string_view>;

// Only its owner can read it. On a failure, `errno` has the cause.
inline bool write_file(const Text& path, const Parts& parts) {
  const Text partial = path + ".partial";
  const int file = open(partial.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  bool written = file >= 0;
  for (std::string_view part : parts) {
    for (ssize_t count; written && !part.empty();) {
      count = write(file, part.data(), part.size());
      count > 0 ? part.remove_prefix(count) : void(written = errno == EINTR);
    }
  }
  if (file >= 0 && !close(file) && written && !rename(partial.c_str(), path.c_str())) return true;
  const int cause = errno;
  return unlink(partial.c_str()), errno = cause, false;
}

// A zip with no compression, of under 4 GB. It reads the arrays where they lie.
class Npz {
 public:
  static constexpr int64_t kMostBytes = 4'000'000'000;

  // NumPy's name for an element type, or null if it has none.
  static const char* type_name(int32_t type) {
    static const char* const names[] = {nullptr, "<f4", "|u1", "|i1", "<u2", "<i2", "<i4", "<i8", nullptr, "|b1", "<f2", "<f8", "<u4", "<u8"};
    return type <= kUint64 ? names[type] : nullptr;
  }

  void add_array(const Text& name, const Value& value) {
    Text head = "{'descr': '" + Text(type_name(value.type)) + "', 'fortran_order': False, 'shape': (";
    for (int axis = 0; axis < value.rank; ++axis) head += std::to_string(value.shape[axis]) + ",";
    head += ")}\n";
    add(name + ".npy", Text("\x93NUMPY\1\0", 8) + little(head.size(), 2) + head, {static_cast<const char*>(value.data), static_cast<size_t>(value.bytes())});
  }

  void add(const Text& name, const Text& head, std::string_view data) {
    constexpr int kVersion = 20, kInUtf8 = 0x800, kFirstDay = 33;
    const size_t size = head.size() + data.size();
    const Text shared = little(kVersion, 2) + little(kInUtf8, 2) + little(0, 4) + little(kFirstDay, 2) +
                        little(checksum(data.data(), data.size(), checksum(head.data(), head.size())), 4) + little(size, 4) + little(size, 4) +
                        little(name.size(), 2) + little(0, 2);
    listing_ += "PK\1\2" + little(kVersion, 2) + shared + Text(10, 0) + little(offset_, 4) + name;
    members_.emplace_back("PK\3\4" + shared + name + head, data);
    offset_ += members_.back().first.size() + data.size();
  }

  bool write(const Text& path) const {
    const Text count = little(members_.size(), 2);
    const Text end = "PK\5\6" + little(0, 4) + count + count + little(listing_.size(), 4) + little(offset_, 4) + little(0, 2);
    Parts parts;
    for (const auto& [head, data] : members_) parts.insert(parts.end(), {head, data});
    parts.insert(parts.end(), {listing_, end});
    return write_file(path, parts);
  }

 private:
  static Text little(uint64_t number, int bytes) { return Text(reinterpret_cast<const char*>(&number), bytes); }

  std::vector<std::pair<Text, std::string_view>> members_;
  Text listing_;
  size_t offset_ = 0;
};

}  // namespace collage::bridge
