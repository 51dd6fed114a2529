// As much of CUDA C++ as TVM's untuned kernels use, for a host compiler.
#include <math.h>
#include <stdint.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define UNCHECKED __attribute__((no_sanitize("kernel-address")))  // the stand-in's own memory
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN
#define CUDART_INF double(INFINITY)
#define CUDART_NAN double(NAN)
typedef unsigned uint;
typedef unsigned char uchar;
typedef unsigned short ushort;

struct Index { unsigned x, y, z; };
struct Entry { void (*run)(void**); const char* kinds; bool synchronizes; };
extern Index threadIdx, blockIdx, blockDim;
extern "C" unsigned standin_pause(bool barrier);
extern "C" void* standin_shared(size_t number, size_t size, size_t alignment);
extern "C" void standin_misaligned();

typedef _Float16 half;
struct nv_bfloat16 {
  ushort bits;
  nv_bfloat16() = default;
  nv_bfloat16(float x) {
    uint wide = __builtin_bit_cast(uint, x);
    bits = (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, uint(bits) << 16); }
};
inline half __float2half_rn(float x) { return x; }
inline nv_bfloat16 __float2bfloat16_rn(float x) { return x; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
template <class T> T atomicAdd(T* place, T x) { return (*place += x) - x; }
template <class T> T atomicCAS(T* place, T seen, T wanted) {
  T old = *place;
  return *place = old == seen ? wanted : old, old;
}

template <class T> constexpr int Fours = sizeof(T) < 4 ? 4 * sizeof(T) : 16;
#define VECTORS(name, T)                                              \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                  \
  struct name##3 { T x, y, z; };                                      \
  struct alignas(Fours<T>) name##4 { T x, y, z, w; };                 \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }          \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }  \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(int, int) VECTORS(uint, uint) VECTORS(ushort, ushort)
VECTORS(char, signed char) VECTORS(uchar, uchar) VECTORS(short, short) VECTORS(double, double)
VECTORS(ulonglong, uint64_t) VECTORS(longlong, int64_t) VECTORS(half, half) VECTORS(nv_bfloat16, nv_bfloat16)

inline void __syncthreads() { standin_pause(true); }
inline uint __activemask() { return ~0u; }
// From a lane that is not in the shuffle, it gives NaN.
template <class T, class Source> UNCHECKED T Shuffle(T value, Source source) {
  static T lanes[1024];
  static bool present[1024];
  uint thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  lanes[thread] = value, present[thread] = true;
  standin_pause(false);
  uint from = source(thread);
  if (present[from]) value = lanes[from];
  else __builtin_memset(&value, 0xFF, sizeof value);
  standin_pause(false);
  return present[thread] = false, value;
}
template <class T> T __shfl_down_sync(uint, T value, uint delta, uint width) {
  return Shuffle(value, [=](uint t) { return t % width + delta < width ? t + delta : t; });
}
template <class T> T __shfl_xor_sync(uint, T value, uint bits) {
  return Shuffle(value, [=](uint t) { return t ^ bits; });
}
template <class T> T __shfl_sync(uint, T value, uint lane, uint width) {
  return Shuffle(value, [=](uint t) { return t - t % width + lane % width; });
}
