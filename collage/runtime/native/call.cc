#include "call.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <limits>

namespace collage {
namespace {

template <class Integer>
std::pair<int64_t, int64_t> extremes_of(const void* data, int64_t count) {
  Integer least = std::numeric_limits<Integer>::max(), most = std::numeric_limits<Integer>::min();
  for (int64_t at = 0; at < count; ++at) {
    Integer item;
    std::memcpy(&item, static_cast<const char*>(data) + at * sizeof item, sizeof item);
    least = std::min(least, item), most = std::max(most, item);
  }
  auto wide = [](Integer item) { return item > 0 && static_cast<int64_t>(item) < 0 ? INT64_MAX : static_cast<int64_t>(item); };
  return {wide(least), wide(most)};
}

}  // namespace

char* message() {
  thread_local char text[kMessageBytes];
  return text;
}

Status fail(Status status, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message(), kMessageBytes, format, arguments);
  va_end(arguments);
  return status;
}

Status no_memory() { return fail(kNoMemory, "There is no memory left for this call's values."); }

Status too_large() { return fail(kOutOfRange, "A value of this call would have over %ld elements. Split the call.", kMostElements); }

bool Value::overlaps(const void* start, int64_t length) const {
  const uintptr_t own = reinterpret_cast<uintptr_t>(data), other = reinterpret_cast<uintptr_t>(start);
  return data && length && own < other + length && count() && other < own + bytes();
}

std::pair<int64_t, int64_t> Value::extremes() const {
  switch (type) {
    case kBool:
    case kUint8: return extremes_of<uint8_t>(data, count());
    case kInt8: return extremes_of<int8_t>(data, count());
    case kUint16: return extremes_of<uint16_t>(data, count());
    case kInt16: return extremes_of<int16_t>(data, count());
    case kUint32: return extremes_of<uint32_t>(data, count());
    case kInt32: return extremes_of<int32_t>(data, count());
    case kUint64: return extremes_of<uint64_t>(data, count());
    case kInt64: return extremes_of<int64_t>(data, count());
    default: return {0, 0};
  }
}

}  // namespace collage
