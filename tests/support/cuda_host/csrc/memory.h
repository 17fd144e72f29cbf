// Device memory, which is the host's, pinned memory, and copies between them.
#pragma once

#include <sys/mman.h>

#include <map>

#include "devices.h"

namespace host {

struct Block {
  size_t bytes;
  int device;
};
using Blocks = std::map<const char*, Block>;

auto &device_blocks = *new Blocks, &pinned_blocks = *new Blocks;
auto& freed_blocks = *new Blocks;  // still mapped, since queued work may use them
size_t used_bytes[kMaxDevices];

const Block* find(const Blocks& blocks, const void* pointer) {
  Lock lock(mutex);
  const char* address = static_cast<const char*>(pointer);
  auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return nullptr;
  auto& [start, block] = *--after;
  return address < start + block.bytes ? &block : nullptr;
}

bool is_pageable(const void* pointer) { return !find(device_blocks, pointer) && !find(pinned_blocks, pointer); }

char* map(size_t bytes) {
  return static_cast<char*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

void unmap(Blocks::node_type block) {
  freed_blocks.insert(std::move(block));
  if (host_busy_streams) return;
  for (auto& [start, freed] : freed_blocks) munmap(const_cast<char*>(start), freed.bytes);
  freed_blocks.clear();
}

bool can_pin(size_t bytes) {
  return counters[kPinnedBytes] + bytes <= static_cast<size_t>(setting("CUDA_HOST_PINNED_MIB", 1 << 20)) << 20;
}

void pin(void* pointer, size_t bytes) {
  pinned_blocks[static_cast<char*>(pointer)] = {bytes, device};
  counters[kPinnedBytes] += bytes;
}

Blocks::node_type unpin(void* pointer) {
  auto block = pinned_blocks.extract(static_cast<char*>(pointer));
  if (block) counters[kPinnedBytes] -= block.mapped().bytes;
  return block;
}

}  // namespace host

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  NEEDS_CONTEXT;
  host::Lock lock(host::mutex);
  if (host::used_bytes[host::device] + bytes > host::capacity()) return host::fail(cudaErrorMemoryAllocation);
  host::used_bytes[host::device] += bytes;
  host::device_blocks[static_cast<char*>(*pointer = host::map(bytes))] = {bytes, host::device};
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  NEEDS_CONTEXT;
  host::Lock lock(host::mutex);
  if (auto block = host::device_blocks.extract(static_cast<char*>(pointer))) {
    host::used_bytes[block.mapped().device] -= block.mapped().bytes;
    host::unmap(std::move(block));
  }
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  NEEDS_CONTEXT;
  *total = host::capacity();
  *free = *total - host::used_bytes[host::device];
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  NEEDS_CONTEXT;
  host::Lock lock(host::mutex);
  if (!host::can_pin(bytes)) return host::fail(cudaErrorMemoryAllocation);
  host::pin(*pointer = host::map(bytes), bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  NEEDS_CONTEXT;
  host::Lock lock(host::mutex);
  if (auto block = host::unpin(pointer)) host::unmap(std::move(block));
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  NEEDS_CONTEXT;
  host::Lock lock(host::mutex);
  if (!bytes) return host::fail(cudaErrorInvalidValue);
  if (host::find(host::pinned_blocks, pointer)) return host::fail(cudaErrorHostMemoryAlreadyRegistered);
  if (!host::can_pin(bytes)) return host::fail(cudaErrorMemoryAllocation);
  host::pin(pointer, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  NEEDS_CONTEXT;
  host::Lock lock(host::mutex);
  return host::unpin(pointer) ? cudaSuccess : host::fail(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  host::Lock lock(host::mutex);
  *attributes = {};
  if (auto* block = host::find(host::device_blocks, pointer)) {
    *attributes = {cudaMemoryTypeDevice, block->device, const_cast<void*>(pointer)};
  } else if ((block = host::find(host::pinned_blocks, pointer))) {
    *attributes = {cudaMemoryTypeHost, block->device, const_cast<void*>(pointer), const_cast<void*>(pointer)};
  }
  return cudaSuccess;
}

// As on a card, a copy into pageable memory blocks the host, and one out of it reads the source before it returns.
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t handle) {
  NEEDS_CONTEXT;
  host::Stream& stream = host::stream_of(handle);
  if (host::is_pageable(target)) {
    if (cudaError_t error = host::wait_for(stream)) return error;
  }
  // Without values the device's memory stays zero, so what a kernel has not computed is never taken for a bad index.
  static const bool has_values = host::setting("CUDA_HOST_VALUES", 1);
  if (!has_values && host::find(host::device_blocks, target)) return cudaSuccess;
  std::shared_ptr<char[]> staged;
  if (host::is_pageable(source) && (stream.capture || !host::is_idle(stream))) {
    staged.reset(new char[bytes]);
    source = memcpy(staged.get(), source, bytes);
  }
  host::enqueue(stream, [target, source, bytes, staged] { return memmove(target, source, bytes), true; });
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  if (cudaError_t error = cudaMemcpyAsync(target, source, bytes, kind, nullptr)) return error;
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  NEEDS_CONTEXT;
  host::enqueue(host::stream_of(stream), [=] { return memset(target, value, bytes), true; });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* target, int value, size_t bytes) { return cudaMemsetAsync(target, value, bytes, nullptr); }
}
