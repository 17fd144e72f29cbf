// NCCL, over shared memory. A collective holds its stream back until every rank has reached it, and moves real data.
#pragma once

// nccl.h includes these without using them, and they need headers that no wheel of torch's has.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__

#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>

#include <bit>
#include <cstdio>
#include <cstring>

#include "queues.h"

namespace host {

constexpr size_t kMaxMessageBytes = 256 << 20;

// One rank's part of the shared memory. The counts are of collectives.
struct Mailbox {
  std::atomic<long> joined, posted, finished;
  alignas(64) char message[kMaxMessageBytes];
};
constexpr size_t kSharedMemoryBytes = kMaxDevices * sizeof(Mailbox);

struct Communicator {
  Mailbox* mailboxes;
  int size, rank;
  std::atomic<bool> aborted;

  bool all_have(std::atomic<long> Mailbox::*count, long least) const {
    for (int other = 0; other < size; other++) {
      if (mailboxes[other].*count < least) return false;
    }
    return true;
  }
};

Communicator& communicator_of(ncclComm_t handle) { return *reinterpret_cast<Communicator*>(handle); }

ncclComm_t join(const ncclUniqueId& id, int size, int rank) {
  const int file = open(id.internal, O_RDWR | O_CLOEXEC);
  if (file < 0) return nullptr;
  auto* all = static_cast<Mailbox*>(mmap(nullptr, kSharedMemoryBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  close(file);
  all[rank].joined = 1;
  return reinterpret_cast<ncclComm_t>(new Communicator{all, size, rank});
}

// Queues a collective: this rank posts `bytes` from `source`, and calls `receive` once all ranks have posted theirs.
ncclResult_t exchange(
    ncclComm_t handle, cudaStream_t stream, const void* source, size_t bytes,
    std::function<void(const Communicator&)> receive) {
  if (fault) return ncclUnhandledCudaError;
  if (bytes > kMaxMessageBytes) return ncclInvalidArgument;
  counters[kCollectives]++;
  enqueue(stream_of(stream), [&group = communicator_of(handle), source, bytes, receive] {
    Mailbox& own = group.mailboxes[group.rank];
    if (group.aborted) return true;
    if (own.posted == own.finished) {
      if (!group.all_have(&Mailbox::finished, own.finished)) return false;  // They still read the last message.
      memcpy(own.message, source, bytes);
      own.posted++;
    }
    if (!group.all_have(&Mailbox::posted, own.posted)) return false;
    receive(group);
    own.finished++;
    return true;
  });
  return ncclSuccess;
}

struct Bfloat16 {
  uint16_t bits;
  Bfloat16(float value) : bits(std::bit_cast<uint32_t>(value) >> 16) {}
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

// Calls `visit` with a value of the C++ type that NCCL's stands for.
template <typename Visit>
auto with_type(ncclDataType_t type, Visit visit) {
  switch (type) {
    case ncclInt8: return visit(int8_t{});
    case ncclInt32: return visit(int32_t{});
    case ncclInt64: return visit(int64_t{});
    case ncclFloat16: return visit(_Float16{});
    case ncclBfloat16: return visit(Bfloat16(0));
    case ncclFloat32: return visit(float{});
    case ncclFloat64: return visit(double{});
    default: return visit(uint8_t{});
  }
}

size_t bytes_of(size_t count, ncclDataType_t type) {
  return count * with_type(type, [](auto value) { return sizeof value; });
}

// Reduces `count` elements of all messages, from the element `first` on.
void reduce(const Communicator& group, void* target, size_t first, size_t count, ncclDataType_t type, ncclRedOp_t op) {
  with_type(type, [&]<typename Element>(Element) {
    for (size_t index = 0; index < count; index++) {
      auto of_rank = [&](int rank) { return reinterpret_cast<Element*>(group.mailboxes[rank].message)[first + index]; };
      Element total = of_rank(0);
      for (int rank = 1; rank < group.size; rank++) {
        const Element next = of_rank(rank);
        if (op == ncclMax || op == ncclMin) {
          total = (next > total) == (op == ncclMax) ? next : total;
        } else {
          total = op == ncclProd ? total * next : total + next;
        }
      }
      static_cast<Element*>(target)[index] = op == ncclAvg ? Element(total / group.size) : total;
    }
  });
}

}  // namespace host

extern "C" {

// The id is the path of a memfd, so that no file is left when the ranks are killed.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const int file = memfd_create("nccl", MFD_CLOEXEC);
  snprintf(id->internal, sizeof id->internal, "/proc/%d/fd/%d", getpid(), file);
  return ftruncate(file, host::kSharedMemoryBytes) ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  if (!(*handle = host::join(id, size, rank))) return ncclSystemError;
  host::wait_until([&] { return host::communicator_of(*handle).all_have(&host::Mailbox::joined, 1); });
  return ncclSuccess;
}

ncclResult_t ncclCommInitAll(ncclComm_t* handles, int size, const int*) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  for (int rank = 0; rank < size; rank++) handles[rank] = host::join(id, size, rank);
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t group, int* size) { return *size = host::communicator_of(group).size, ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm_t group, int* rank) {
  return *rank = host::communicator_of(group).rank, ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }
ncclResult_t ncclCommAbort(ncclComm_t group) { return host::communicator_of(group).aborted = true, ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }

ncclResult_t ncclAllReduce(
    const void* source, void* target, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t handle,
    cudaStream_t stream) {
  return host::exchange(handle, stream, source, host::bytes_of(count, type), [=](auto& group) {
    host::reduce(group, target, 0, count, type, op);
  });
}

ncclResult_t ncclReduce(
    const void* source, void* target, size_t count, ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t handle,
    cudaStream_t stream) {
  return host::exchange(handle, stream, source, host::bytes_of(count, type), [=](auto& group) {
    if (group.rank == root) host::reduce(group, target, 0, count, type, op);
  });
}

ncclResult_t ncclReduceScatter(
    const void* source, void* target, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t handle,
    cudaStream_t stream) {
  const size_t bytes = host::bytes_of(count * host::communicator_of(handle).size, type);
  return host::exchange(handle, stream, source, bytes, [=](auto& group) {
    host::reduce(group, target, group.rank * count, count, type, op);
  });
}

ncclResult_t ncclAllGather(
    const void* source, void* target, size_t count, ncclDataType_t type, ncclComm_t handle, cudaStream_t stream) {
  const size_t bytes = host::bytes_of(count, type);
  return host::exchange(handle, stream, source, bytes, [=](auto& group) {
    for (int rank = 0; rank < group.size; rank++) {
      memcpy(static_cast<char*>(target) + rank * bytes, group.mailboxes[rank].message, bytes);
    }
  });
}

ncclResult_t ncclBroadcast(
    const void* source, void* target, size_t count, ncclDataType_t type, int root, ncclComm_t handle,
    cudaStream_t stream) {
  const size_t bytes = host::bytes_of(count, type), posted = host::communicator_of(handle).rank == root ? bytes : 0;
  return host::exchange(handle, stream, source, posted, [=](auto& group) {
    memcpy(target, group.mailboxes[root].message, bytes);
  });
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t handle, cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, handle, stream);
}
}
