// An ONNX model as a program gives it: a file, or bytes.
#pragma once

#include "process.h"
#include "sha256.h"

namespace collage::bridge {

class Source {
 public:
  // The file stays open, so the program may delete or replace it as it could without Collage.
  explicit Source(const Text& named) : path(absolute(named)), file_(open(named.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    size_ = file_ < 0 ? -1 : lseek(file_, 0, SEEK_END);
  }
  Source(const void* data, size_t size) : data_(static_cast<const char*>(data)), size_(data ? size : -1) {}
  Source(const Source&) = delete;
  ~Source() { close(file_); }

  // -1 if it cannot be read.
  int64_t size() const { return size_; }
  Text name() const { return path.empty() ? "a model given as bytes" : path; }
  // Before the program has its bytes back.
  void keep() { data_ = data_ ? copy_.assign(data_, size_).data() : nullptr; }

  // Empty if it cannot be read.
  const Text& sha256() {
    if (!sha256_.empty() || size_ < 0) return sha256_;
    constexpr int64_t kPiece = 1 << 18;
    Sha256 hash;
    Text piece(data_ ? 0 : kPiece, 0);
    for (int64_t at = 0; at < size_; at += kPiece) {
      const int64_t count = std::min(kPiece, size_ - at);
      if (!data_ && !read_at(file_, piece.data(), count, at)) return sha256_;
      hash.add(data_ ? data_ + at : piece.data(), count);
    }
    return sha256_ = hash.finish();
  }

  // All of it, in `scratch` if it is a file. Null if that cannot be read.
  const char* bytes(Text& scratch) const {
    if (data_ || size_ < 0) return data_;
    return scratch.resize(size_), read_at(file_, scratch.data(), size_, 0) ? scratch.data() : nullptr;
  }

  const Text path;

 private:
  int file_ = -1;
  const char* data_ = nullptr;
  int64_t size_;
  Text copy_, sha256_;
};

// One of ONNX Runtime's values, where it lies.
struct Array {
  Array(const Api& api, const OrtValue* value) {
    int is_tensor = 0;
    OrtTensorTypeAndShapeInfo* info;
    if (api.failed(api.IsTensor(value, &is_tensor)) || !is_tensor || api.failed(api.GetTensorTypeAndShape(value, &info))) return;
    ONNXTensorElementDataType element;
    size_t rank = 0;
    const bool failed = api.failed(api.GetTensorElementType(info, &element)) || api.failed(api.GetDimensionsCount(info, &rank)) ||
                        (shape.resize(rank), api.failed(api.GetDimensions(info, shape.data(), rank))) ||
                        api.failed(api.GetTensorMutableData(const_cast<OrtValue*>(value), &data));
    api.ReleaseTensorTypeAndShapeInfo(info);
    if (!failed) type = element;
  }

  Value value() const { return {data, shape.data(), static_cast<int32_t>(shape.size()), type, nullptr}; }

  void* data = nullptr;
  std::vector<int64_t> shape;
  int32_t type = kAbsent;  // as it stays for what is no tensor
};

}  // namespace collage::bridge
