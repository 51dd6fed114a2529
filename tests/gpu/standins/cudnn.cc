// cuDNN's pooling, softmax and batch normalization, compiled against the real header.
#include <cudnn.h>

#include <cmath>
#include <vector>

#include "bfloat16.h"
#include "stream.h"

using Sizes = std::vector<int>;
struct cudnnContext { cudaStream_t stream = nullptr; };
struct cudnnPoolingStruct { cudnnPoolingMode_t mode; Sizes window, padding, strides; bool keeps_nan; };
struct cudnnActivationStruct { cudnnActivationMode_t mode; bool keeps_nan; };
struct cudnnTensorStruct {
  cudnnDataType_t type;
  Sizes dims, strides;
  long Place(const Sizes& at) const {
    long place = 0;
    for (size_t i = 0; i < at.size(); i++) place += long(at[i]) * strides[i];
    return place;
  }
  double Read(const void* data, const Sizes& at) const {
    if (type == CUDNN_DATA_BFLOAT16) return FromBfloat16(((uint16_t*)data)[Place(at)]);
    return type == CUDNN_DATA_HALF ? float(((_Float16*)data)[Place(at)]) : ((float*)data)[Place(at)];
  }
};

namespace {
constexpr auto kOk = CUDNN_STATUS_SUCCESS, kBad = CUDNN_STATUS_BAD_PARAM;

double Max(double a, double b, bool keeps_nan) { return keeps_nan && (a != a || b != b) ? NAN : fmax(a, b); }

template <class F> void Each(const Sizes& dims, F visit) {
  for (Sizes at(dims.size()); at[0] < dims[0];) {
    visit(at);
    for (size_t i = dims.size() - 1; ++at[i] == dims[i] && i; i--) at[i] = 0;
  }
}

// y = alpha * value(index) + beta * y, on the handle's stream.
template <class F> cudnnStatus_t Fill(cudnnHandle_t handle, const void* alpha, const void* beta, cudnnTensorStruct d, void* y, F value) {
  float a = *(float*)alpha, b = *(float*)beta;
  StandinEnqueue(handle->stream, [=] {
    if (!standin_on_device(y, 1)) return standin_fault();
    Each(d.dims, [&](const Sizes& at) {
      double result = a * value(at) + (b ? b * d.Read(y, at) : 0);
      if (d.type == CUDNN_DATA_BFLOAT16) ((uint16_t*)y)[d.Place(at)] = ToBfloat16(result);
      else if (d.type == CUDNN_DATA_HALF) ((_Float16*)y)[d.Place(at)] = result;
      else ((float*)y)[d.Place(at)] = result;
    });
  });
  return kOk;
}
}  // namespace

extern "C" {
size_t cudnnGetVersion() { return CUDNN_VERSION; }
const char* cudnnGetErrorString(cudnnStatus_t) { return "CUDNN_STATUS_BAD_PARAM"; }
void cudnnGetLastErrorString(char* text, size_t) { *text = 0; }
cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { *handle = new cudnnContext; return kOk; }
cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) { delete handle; return kOk; }
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) { handle->stream = stream; return kOk; }
cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) { *stream = handle->stream; return kOk; }
cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* d) { *d = new cudnnTensorStruct; return kOk; }
cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t d) { delete d; return kOk; }
cudnnStatus_t cudnnCreatePoolingDescriptor(cudnnPoolingDescriptor_t* d) { *d = new cudnnPoolingStruct; return kOk; }
cudnnStatus_t cudnnDestroyPoolingDescriptor(cudnnPoolingDescriptor_t d) { delete d; return kOk; }

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t d, cudnnDataType_t type, int rank, const int dims[], const int strides[]) {
  if (rank < 4 || rank > 5 || (type != CUDNN_DATA_FLOAT && type != CUDNN_DATA_HALF && type != CUDNN_DATA_BFLOAT16)) return kBad;
  *d = {type, Sizes(dims, dims + rank), Sizes(strides, strides + rank)};
  return kOk;
}
cudnnStatus_t cudnnSetPoolingNdDescriptor(cudnnPoolingDescriptor_t d, const cudnnPoolingMode_t mode,
    const cudnnNanPropagation_t nan, int rank, const int window[], const int padding[], const int strides[]) {
  *d = {mode, Sizes(window, window + rank), Sizes(padding, padding + rank), Sizes(strides, strides + rank), nan == CUDNN_PROPAGATE_NAN};
  return kOk;
}

cudnnStatus_t cudnnPoolingForward(cudnnHandle_t handle, const cudnnPoolingDescriptor_t pool, const void* alpha,
    const cudnnTensorDescriptor_t xd, const void* x, const void* beta, const cudnnTensorDescriptor_t yd, void* y) {
  if (pool->window.size() + 2 != xd->dims.size()) return kBad;
  for (size_t i = 0; i < pool->window.size(); i++) {
    if (yd->dims[i + 2] != 1 + (xd->dims[i + 2] + 2 * pool->padding[i] - pool->window[i]) / pool->strides[i]) return kBad;
  }
  return Fill(handle, alpha, beta, *yd, y, [p = *pool, d = *xd, x](const Sizes& at) {
    double largest = -INFINITY, sum = 0, inside = 0, all = 0;
    Each(p.window, [&](const Sizes& offset) {
      Sizes from = at;
      all++;
      for (size_t i = 0; i < offset.size(); i++) {
        from[i + 2] = at[i + 2] * p.strides[i] - p.padding[i] + offset[i];
        if (from[i + 2] < 0 || from[i + 2] >= d.dims[i + 2]) return;
      }
      largest = Max(largest, d.Read(x, from), p.keeps_nan), sum += d.Read(x, from), inside++;
    });
    return p.mode == CUDNN_POOLING_MAX ? largest : sum / (p.mode == CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING ? all : inside);
  });
}

cudnnStatus_t cudnnCreateActivationDescriptor(cudnnActivationDescriptor_t* d) { *d = new cudnnActivationStruct; return kOk; }
cudnnStatus_t cudnnDestroyActivationDescriptor(cudnnActivationDescriptor_t d) { delete d; return kOk; }
cudnnStatus_t cudnnSetActivationDescriptor(cudnnActivationDescriptor_t d, cudnnActivationMode_t mode, cudnnNanPropagation_t nan, double) {
  *d = {mode, nan == CUDNN_PROPAGATE_NAN};
  return kOk;
}
cudnnStatus_t cudnnActivationForward(cudnnHandle_t handle, cudnnActivationDescriptor_t activation, const void* alpha,
    const cudnnTensorDescriptor_t xd, const void* x, const void* beta, const cudnnTensorDescriptor_t yd, void* y) {
  if (activation->mode != CUDNN_ACTIVATION_RELU || xd->dims != yd->dims) return kBad;
  return Fill(handle, alpha, beta, *yd, y, [d = *xd, x, a = *activation](const Sizes& at) { return Max(d.Read(x, at), 0, a.keeps_nan); });
}
cudnnStatus_t cudnnAddTensor(cudnnHandle_t handle, const void* alpha, const cudnnTensorDescriptor_t xd, const void* x,
    const void* beta, const cudnnTensorDescriptor_t yd, void* y) {
  if (xd->dims.size() != yd->dims.size()) return kBad;
  return Fill(handle, alpha, beta, *yd, y, [d = *xd, x](Sizes at) {
    for (size_t i = 0; i < at.size(); i++) at[i] = d.dims[i] == 1 ? 0 : at[i];
    return d.Read(x, at);
  });
}

cudnnStatus_t cudnnSoftmaxForward(cudnnHandle_t handle, cudnnSoftmaxAlgorithm_t algorithm, cudnnSoftmaxMode_t mode,
    const void* alpha, const cudnnTensorDescriptor_t xd, const void* x, const void* beta, const cudnnTensorDescriptor_t yd, void* y) {
  if (mode != CUDNN_SOFTMAX_MODE_CHANNEL || algorithm == CUDNN_SOFTMAX_FAST || xd->dims != yd->dims) return kBad;
  return Fill(handle, alpha, beta, *yd, y, [d = *xd, x, algorithm](Sizes at) {
    double own = d.Read(x, at), sum = 0;
    for (at[1] = 0; at[1] < d.dims[1]; at[1]++) sum += exp(d.Read(x, at) - own);
    return algorithm == CUDNN_SOFTMAX_LOG ? -log(sum) : 1 / sum;
  });
}

cudnnStatus_t cudnnBatchNormalizationForwardInference(cudnnHandle_t handle, cudnnBatchNormMode_t mode, const void* alpha,
    const void* beta, const cudnnTensorDescriptor_t xd, const void* x, const cudnnTensorDescriptor_t yd, void* y,
    const cudnnTensorDescriptor_t terms, const void* scale, const void* shift, const void* mean, const void* variance, double epsilon) {
  Sizes wanted(xd->dims.size(), 1);
  wanted[1] = xd->dims[1];
  if (mode != CUDNN_BATCHNORM_SPATIAL || terms->dims != wanted || terms->type != CUDNN_DATA_FLOAT || epsilon < CUDNN_BN_MIN_EPSILON) return kBad;
  return Fill(handle, alpha, beta, *yd, y, [=, d = *xd, t = *terms](const Sizes& at) {
    Sizes c = {0, at[1]};
    return t.Read(shift, c) + t.Read(scale, c) * (d.Read(x, at) - t.Read(mean, c)) / sqrt(epsilon + t.Read(variance, c));
  });
}
}
