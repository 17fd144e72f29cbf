// Devices, contexts and errors. Each device claims to be a Hopper card.
#pragma once

#include <cuda.h>

#include <cstring>

#include "queues.h"

namespace host {

constexpr int kMajor = 9, kMultiprocessors = 132, kSharedBytes = 48 << 10;

size_t capacity() { return setting("CUDA_HOST_MIB", 8192) << 20; }

}  // namespace host

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  *count = visible && !*visible ? 0 : host::setting("CUDA_HOST_GPUS", 1);
  return *count ? cudaSuccess : host::fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* index) { return *index = host::device, cudaSuccess; }

cudaError_t cudaSetDevice(int index) {
  if (index >= host::setting("CUDA_HOST_GPUS", 1)) return host::fail(cudaErrorInvalidDevice);
  host::device = index;
  if (!host::has_context(index)) NEEDS_CONTEXT;  // as from CUDA 12 on
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  cudaDeviceProp& card = *properties = {};
  strcpy(card.name, "CUDA host stand-in");
  card.major = host::kMajor;
  card.totalGlobalMem = host::capacity();
  card.multiProcessorCount = host::kMultiprocessors;
  card.warpSize = card.maxBlocksPerMultiProcessor = 32;
  card.maxThreadsPerBlock = card.maxThreadsDim[0] = card.maxThreadsDim[1] = 1024;
  card.maxThreadsDim[2] = 64;
  card.maxThreadsPerMultiProcessor = 2048;
  card.maxGridSize[0] = INT32_MAX;
  card.maxGridSize[1] = card.maxGridSize[2] = UINT16_MAX;
  card.sharedMemPerBlock = host::kSharedBytes;
  card.sharedMemPerBlockOptin = card.sharedMemPerMultiprocessor = 227 << 10;
  card.regsPerBlock = card.regsPerMultiprocessor = 1 << 16;
  card.l2CacheSize = 50 << 20;
  card.unifiedAddressing = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = host::kMajor; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    case cudaDevAttrMultiProcessorCount: *value = host::kMultiprocessors; break;
    case cudaDevAttrMaxGridDimX: *value = INT32_MAX; break;
    case cudaDevAttrMaxSharedMemoryPerBlock:
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = host::kSharedBytes; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    default: *value = 1024;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -5, cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

cudaError_t cudaPeekAtLastError() { return host::last_error; }

cudaError_t cudaGetLastError() {
  const cudaError_t error = host::last_error;
  host::last_error = cudaSuccess;
  return error;
}

// The driver. cudaGetErrorString and cudaGetErrorName are the real runtime's, which need no driver for it.

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxGetState(CUdevice index, unsigned* flags, int* active) {
  return *flags = 0, *active = host::has_context(index), CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = host::has_context(host::device) ? reinterpret_cast<CUcontext>(&host::mutex) : nullptr;
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(+[] { return CUDA_SUCCESS; });
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
}
