// The tensor cores' operations on 16x16 tiles. A warp's first thread does the work of them all.
namespace nvcuda::wmma {
struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major { static constexpr bool by_rows = true; };
struct col_major { static constexpr bool by_rows = false; };
enum layout_t { mem_row_major, mem_col_major };

template <class Use, int M, int N, int K, class T, class Order = void> struct fragment {
  static_assert(M == 16 && N == 16 && K == 16);
  T tile[16][16];
};

template <class Visit> void EachElement(Visit visit) {
  if ((threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32) return;
  for (int i = 0; i < 256; i++) visit(i / 16, i % 16);
}
// The warp goes to memory together, and only to rows that are aligned.
template <class T, class Visit> void InMemory(const T* tile, uint pitch, Visit visit) {
  if (uintptr_t(tile) % 32 || pitch * sizeof(T) % 16) standin_misaligned();
  standin_pause(false), EachElement(visit), standin_pause(false);
}
template <class Fragment, class T> void fill_fragment(Fragment& f, T value) {
  EachElement([&](int i, int j) { f.tile[i][j] = value; });
}
template <class Use, class T, class Order>
void load_matrix_sync(fragment<Use, 16, 16, 16, T, Order>& f, const T* from, uint pitch) {
  InMemory(from, pitch, [&](int i, int j) { f.tile[i][j] = from[Order::by_rows ? i * pitch + j : j * pitch + i]; });
}
template <class T>
void store_matrix_sync(T* to, const fragment<accumulator, 16, 16, 16, T>& f, uint pitch, layout_t order) {
  InMemory(to, pitch, [&](int i, int j) { to[order == mem_row_major ? i * pitch + j : j * pitch + i] = f.tile[i][j]; });
}
template <class Sums, class A, class B> void mma_sync(Sums& d, const A& a, const B& b, const Sums& c) {
  EachElement([&](int i, int j) {
    float sum = c.tile[i][j];
    for (int k = 0; k < 16; k++) sum += float(a.tile[i][k]) * float(b.tile[k][j]);
    d.tile[i][j] = sum;
  });
}
}  // namespace nvcuda::wmma
