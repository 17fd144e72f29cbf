// Launches of kernels and of cuBLAS, which are counted and compute nothing. values.py supplies the results.
#pragma once

#include <cstring>

#include "streams.h"

namespace host {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};
thread_local Configuration configuration;

// `torch.cuda._sleep` is the one kernel that does its job, so that a test can hold a stream back as on a card.
const void* sleep_kernel;
constexpr long kCyclesPerNanosecond = 2;

Work sleep_for(long cycles) {
  return [end = Clock::time_point(), cycles]() mutable {
    if (end == Clock::time_point()) end = Clock::now() + std::chrono::nanoseconds(cycles / kCyclesPerNanosecond);
    return Clock::now() >= end;
  };
}

constexpr int kCublasExecutionFailed = 13;

int launch_cublas() {
  counters[kLaunches]++;
  return fault ? kCublasExecutionFailed : 0;
}

}  // namespace host

extern "C" {

// What nvcc's generated code calls.

void** __cudaRegisterFatBinary(void*) { return new void*; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  if (strstr(name, "spin_kernel")) host::sleep_kernel = function;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  return host::configuration = {grid, block, shared_bytes, stream}, 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  const host::Configuration& pushed = host::configuration;
  *grid = pushed.grid, *block = pushed.block, *shared_bytes = pushed.shared_bytes, *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) { return *kernel = function, cudaSuccess; }

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3, void** arguments, size_t, cudaStream_t stream) {
  host::counters[host::kLaunches]++;
  NEEDS_CONTEXT;
  if (!grid.x || !grid.y || !grid.z) return host::fail(cudaErrorInvalidConfiguration);
  if (kernel == host::sleep_kernel) {
    host::enqueue(host::stream_of(stream), host::sleep_for(*static_cast<long*>(arguments[0])));
  }
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t, cudaStream_t stream) {
  return __cudaLaunchKernel(kernel, grid, block, arguments, 0, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void* kernel, void** arguments) {
  return __cudaLaunchKernel(kernel, launch->gridDim, launch->blockDim, arguments, 0, launch->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return *blocks = 2, cudaSuccess;
}

// cuBLAS. The arguments that these ignore are left out.

int cublasCreate_v2(void** handle) { return *handle = new char, 0; }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  return *found = 1, 0;
}

#define SUCCEEDS(name) \
  int name() { return 0; }
#define LAUNCHES(name) \
  int name() { return host::launch_cublas(); }

SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasLtMatmulDescCreate)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasDgemmStridedBatched)
LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasDgemv_v2)
}
