// cuBLASLt, compiled against the real header. It multiplies what the descriptors describe.
#include <cublasLt.h>
#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "bfloat16.h"
#include "stream.h"

namespace {
struct Layout {
  cudaDataType type;
  long rows, columns, leading;
  int32_t batch = 1;
  int64_t stride = 0;
  long Place(long b, long row, long column) const { return b * stride + column * leading + row; }
  long Bytes() const { return (Place(batch - 1, rows - 1, columns - 1) + 1) * Size(); }
  long Size() const { return type == CUDA_R_32F ? 4 : 2; }
  float Read(const void* at, long i) const {
    if (type == CUDA_R_16BF) return FromBfloat16(((uint16_t*)at)[i]);
    return type == CUDA_R_16F ? float(((_Float16*)at)[i]) : ((float*)at)[i];
  }
  // Row by row, as the product sees it.
  std::vector<float> Matrix(const void* at, long b, bool transposed) const {
    std::vector<float> all(rows * columns);
    for (long j = 0; j < columns; j++) for (long i = 0; i < rows; i++) all[transposed ? j * rows + i : i * columns + j] = Read(at, Place(b, i, j));
    return all;
  }
};
struct Operation {
  cublasComputeType_t compute;
  int32_t transpose_a = CUBLAS_OP_N, transpose_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
  int64_t bias_stride = 0;
};
struct Preference { uint64_t workspace = 0; uint32_t reductions = 0; };
constexpr size_t kWorkspace = 4096;
constexpr auto kOk = CUBLAS_STATUS_SUCCESS, kInvalid = CUBLAS_STATUS_INVALID_VALUE;

template <class T> cublasStatus_t Set(T& field, const void* value, size_t size) {
  return size == sizeof field ? memcpy(&field, value, size), kOk : kInvalid;
}

float Round(float x, cublasComputeType_t compute) {
  if (compute == CUBLAS_COMPUTE_32F_FAST_16F) return _Float16(x);
  int dropped = compute == CUBLAS_COMPUTE_32F_FAST_TF32 ? 13 : compute == CUBLAS_COMPUTE_32F_FAST_16BF ? 16 : 0;
  uint32_t bits;
  memcpy(&bits, &x, 4);
  bits = (bits + (1u << dropped >> 1)) >> dropped << dropped;
  return memcpy(&x, &bits, 4), x;
}

bool Fits(const Operation& o, const Layout& a, const Layout& b, const Layout& c, const Layout& d) {
  bool ta = o.transpose_a == CUBLAS_OP_T, tb = o.transpose_b == CUBLAS_OP_T;
  for (const Layout* m : {&a, &b, &c}) if (m->batch != d.batch) return false;
  // The combinations of types in cuBLAS's table for cublasLtMatmul.
  if (a.type != b.type || c.type != d.type || (d.type != a.type && d.type != CUDA_R_32F)) return false;
  if (a.type != CUDA_R_32F && o.compute != CUBLAS_COMPUTE_32F) return false;
  return (ta ? a.columns : a.rows) == d.rows && (tb ? b.rows : b.columns) == d.columns &&
         (ta ? a.rows : a.columns) == (tb ? b.columns : b.rows) && c.rows == d.rows && c.columns == d.columns;
}
}  // namespace

extern "C" {
size_t cublasLtGetVersion() { return 130000; }
const char* cublasLtGetStatusName(cublasStatus_t) { return "CUBLAS_STATUS_INVALID_VALUE"; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { *handle = (cublasLtHandle_t) new int; return kOk; }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { delete (int*)handle; return kOk; }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t m) { delete (Layout*)m; return kOk; }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t o) {
  standin_add("products", -1);
  delete (Operation*)o;
  return kOk;
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t p) { delete (Preference*)p; return kOk; }
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* p) { *p = (cublasLtMatmulPreference_t) new Preference; return kOk; }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* made, cudaDataType type, uint64_t rows, uint64_t columns, int64_t leading) {
  if (leading < long(rows) || (type != CUDA_R_32F && type != CUDA_R_16F && type != CUDA_R_16BF)) return kInvalid;
  *made = (cublasLtMatrixLayout_t) new Layout{type, long(rows), long(columns), leading};
  return kOk;
}
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* made, cublasComputeType_t compute, cudaDataType_t scale) {
  if (scale != CUDA_R_32F || (compute != CUBLAS_COMPUTE_32F && Round(1.0001f, compute) != 1)) return kInvalid;
  standin_add("products", 1), standin_add("plans", 1);
  *made = (cublasLtMatmulDesc_t) new Operation{compute};
  return kOk;
}
cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t m, cublasLtMatrixLayoutAttribute_t name, const void* value, size_t size) {
  if (name == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return Set(((Layout*)m)->batch, value, size);
  return name == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET ? Set(((Layout*)m)->stride, value, size) : kInvalid;
}
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t o, cublasLtMatmulDescAttributes_t name, const void* value, size_t size) {
  if (name == CUBLASLT_MATMUL_DESC_TRANSA) return Set(((Operation*)o)->transpose_a, value, size);
  if (name == CUBLASLT_MATMUL_DESC_TRANSB) return Set(((Operation*)o)->transpose_b, value, size);
  if (name == CUBLASLT_MATMUL_DESC_EPILOGUE) return Set(((Operation*)o)->epilogue, value, size);
  if (name == CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE) return Set(((Operation*)o)->bias_stride, value, size);
  return name == CUBLASLT_MATMUL_DESC_BIAS_POINTER ? Set(((Operation*)o)->bias, value, size) : kInvalid;
}
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t p, cublasLtMatmulPreferenceAttributes_t name, const void* value, size_t size) {
  if (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return Set(((Preference*)p)->workspace, value, size);
  return name == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK ? Set(((Preference*)p)->reductions, value, size) : kInvalid;
}

// Two algorithms, of which the first needs a workspace and is hidden unless one is allowed.
// Each is for one size of result, and so is its workspace.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t o, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d, cublasLtMatmulPreference_t p,
    int wanted, cublasLtMatmulHeuristicResult_t results[], int* count) {
  if (!Fits(*(Operation*)o, *(Layout*)a, *(Layout*)b, *(Layout*)c, *(Layout*)d)) return kInvalid;
  *count = 0;
  for (size_t needs : {kWorkspace + ((Layout*)d)->Bytes(), size_t(0)}) {
    if (needs <= ((Preference*)p)->workspace && *count < wanted) results[(*count)++] = {{{uint64_t(((Layout*)d)->Bytes()), needs}}, needs, kOk};
  }
  return kOk;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* alpha_at, const void* A,
    cublasLtMatrixLayout_t la, const void* B, cublasLtMatrixLayout_t lb, const void* beta_at, const void* C,
    cublasLtMatrixLayout_t lc, void* D, cublasLtMatrixLayout_t ld, const cublasLtMatmulAlgo_t* algorithm,
    void* workspace, size_t workspace_size, cudaStream_t stream) {
  Operation o = *(Operation*)operation;
  Layout a = *(Layout*)la, b = *(Layout*)lb, c = *(Layout*)lc, d = *(Layout*)ld;
  float alpha = *(float*)alpha_at, beta = *(float*)beta_at;
  size_t needs = algorithm->data[1];
  if (!Fits(o, a, b, c, d) || algorithm->data[0] != d.Bytes() || workspace_size < needs) return kInvalid;
  for (const void* at : {A, B, C, (const void*)D, (const void*)workspace}) if (size_t(at) % 256) return kInvalid;
  StandinEnqueue(stream, [=] {
    bool biased = o.epilogue & CUBLASLT_EPILOGUE_BIAS, ta = o.transpose_a, tb = o.transpose_b;
    if (!standin_on_device(A, a.Bytes()) || !standin_on_device(B, b.Bytes()) || !standin_on_device(C, c.Bytes()) ||
        !standin_on_device(D, d.Bytes()) || (biased && !standin_on_device(o.bias, d.Size() * (d.rows + (d.batch - 1) * o.bias_stride))) ||
        (needs && !standin_on_device(workspace, needs))) return standin_fault();
    if (needs) memset(workspace, 0xFF, needs);
    if (a.type == CUDA_R_32F && getenv("STANDIN_SLOW_FP32")) usleep(2000);  // so that a search prefers 16 bits
    const long depth = ta ? a.rows : a.columns;
    for (long n = 0; n < d.batch; n++) {
      std::vector<float> left = a.Matrix(A, n, ta), right = b.Matrix(B, n, !tb);
      for (auto* matrix : {&left, &right}) for (float& x : *matrix) x = Round(x, o.compute);
      for (long j = 0; j < d.columns; j++) for (long i = 0; i < d.rows; i++) {
        double x = 0;
        for (long k = 0; k < depth; k++) x += left[i * depth + k] * right[j * depth + k];
        x = alpha * x + (beta ? beta * c.Read(C, c.Place(n, i, j)) : 0) + (biased ? d.Read(o.bias, n * o.bias_stride + i) : 0);
        if (o.epilogue & CUBLASLT_EPILOGUE_RELU) x = x > 0 ? x : 0;  // nothing promises to keep a NaN
        if (o.epilogue & CUBLASLT_EPILOGUE_GELU) x *= (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
        if (d.type == CUDA_R_16BF) ((uint16_t*)D)[d.Place(n, i, j)] = ToBfloat16(x);
        else if (d.type == CUDA_R_16F) ((_Float16*)D)[d.Place(n, i, j)] = x;
        else ((float*)D)[d.Place(n, i, j)] = x;
      }
    }
  });
  return kOk;
}
}
