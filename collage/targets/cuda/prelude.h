// Comes before the kernels in each CUDA source.

// CUDA's own max and min drop a NaN, which would turn a broken input into a confident answer.
template <class A, class B>
__device__ __forceinline__ auto collage_max(A a, B b) { return a > b || a != a ? a : b; }
template <class A, class B>
__device__ __forceinline__ auto collage_min(A a, B b) { return a < b || a != a ? a : b; }
#define max collage_max
#define min collage_min

template <int bytes> struct CollageWord { using Type = unsigned; };
template <> struct CollageWord<8> { using Type = unsigned long long; };

// Changes a value of 4 or 8 bytes that other threads may be changing too.
template <class T, class Change>
__device__ int collage_atomic(T* place, Change change) {
  using Word = typename CollageWord<sizeof(T)>::Type;
  union { Word bits; T value; } seen, wanted;
  for (Word now = *reinterpret_cast<volatile Word*>(place);;) {
    seen.bits = now;
    wanted.value = change(seen.value);
    if (wanted.bits == seen.bits) return 0;
    now = atomicCAS(reinterpret_cast<Word*>(place), seen.bits, wanted.bits);
    if (now == seen.bits) return 0;
  }
}
#define collage_atomic_add(place, x) collage_atomic(place, [&](auto old) { return old + (x); })
#define collage_atomic_mul(place, x) collage_atomic(place, [&](auto old) { return old * (x); })
#define collage_atomic_max(place, x) collage_atomic(place, [&](auto old) { return max(old, x); })
#define collage_atomic_min(place, x) collage_atomic(place, [&](auto old) { return min(old, x); })
