// What passes between a client, such as Python or the C library, and the module that serves it.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace collage {

// As in library.py.
enum Status {
  kOk,
  kMismatch,  // an input is missing, or has another type
  kBadInput,
  kOutOfRange,  // no program is for this call, though the model may be
  kGuardFailed,
  kNoMemory,
  kFailed,  // a step or the client has failed, and has said why in its own way
};

// In a tensor whose size varies, as in sizes.py. Kernels' offsets have 32 bits.
constexpr int64_t kMostElements = (1ll << 31) - (1 << 24);

constexpr int kMessageBytes = 2048;
// Why this thread's last call failed.
char* message();
// Sets the message, and gives `status`.
Status fail(Status status, const char* format, ...) __attribute__((format(printf, 2, 3)));
Status no_memory();
Status too_large();

// Element types have ONNX's numbers.
enum Type : int32_t {
  kObject = -1, kAbsent, kFloat32, kUint8, kInt8, kUint16, kInt16, kInt32, kInt64, kBool = 9, kFloat16, kFloat64, kUint32, kUint64,
};

inline int64_t item_bytes(int32_t type) { return "?\4\1\1\2\2\4\10?\1\2\10\4\10"[type]; }

// A contiguous array, or only an `object` that means something to the client.
struct Value {
  const void* data;  // null if it is in a device's memory
  const int64_t* shape;
  int32_t rank, type;
  void* object;

  // How many elements the axes from `first` up to `end` have.
  int64_t count(int first, int end) const {
    int64_t product = 1;
    while (first < end) product *= shape[first++];
    return product;
  }
  int64_t count() const { return count(0, rank); }
  int64_t bytes() const { return count() * item_bytes(type); }
  bool overlaps(const void* start, int64_t length) const;
  // The least and the greatest of some integers or booleans.
  std::pair<int64_t, int64_t> extremes() const;
};

// Keeps a client's object alive.
class Reference {
 public:
  static inline void (*retain)(void*), (*release)(void*);

  Reference(void* object = nullptr) : object_(object) { object_ ? retain(object_) : void(); }
  Reference(const Reference& other) : Reference(other.object_) {}
  Reference& operator=(Reference other) { return std::swap(object_, other.object_), *this; }
  ~Reference() { object_ ? release(object_) : void(); }
  operator void*() const { return object_; }

 private:
  void* object_;
};

struct Route;
struct Program;

// One call. A client fills in `inputs`, and says by these methods where the outputs go.
class Call {
 public:
  // Before each program that is tried. One that is `hosted` is run by `delegate`.
  virtual Status prepare(const Route&, const Program&, bool /*hosted*/) { return kOk; }
  // May give memory for an output to be written to, which nothing else in the call uses.
  virtual Status place(int output, const Value& like, void** address) = 0;
  // The same for an output that continues `input`, and has its shape. It may give that input's memory.
  virtual Status place_over(int output, const Value& input, void** address) { return place(output, input, address); }
  // Once the program has run. `made` lasts only for now, and may be anywhere, placed or not.
  virtual Status take(int output, const Value& made) = 0;
  // After a guard has failed: forget what `prepare` and `place` did.
  virtual void retract() {}
  // Has the client itself run a program on the inputs of `call`, and give that the outputs.
  virtual Status delegate(void* /*runner*/, const Route&, Call& /*call*/) { return kFailed; }
  // Between these two it computes or waits, and calls no other method.
  virtual void pause() {}
  virtual void resume() {}

  std::vector<Value> inputs;
  bool in_place = false;       // whether no input may be copied if its readers take any address
  std::vector<int64_t> sizes;  // those of the route that is being tried

 protected:
  ~Call() = default;
};

}  // namespace collage
