// What all parts of the stand-in share: settings, counters, contexts and errors.
#pragma once

#include <cuda_runtime_api.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <mutex>

namespace host {

constexpr int kMaxDevices = 8;

// The order is that of `Counter` in __init__.py.
enum Counter { kSyncs, kLaunches, kCollectives, kPinnedBytes, kContexts, kCallsAfterFork, kCounters };

// torch calls the runtime from its destructors at exit, so no state here has a destructor of its own.
auto& mutex = *new std::recursive_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

std::atomic<long> counters[kCounters];  // kContexts has one bit for each device
std::atomic<int> fault;                 // once set, every call that needs a context fails with it
std::atomic<pid_t> owner;               // the process that made the first context
thread_local int device;
thread_local cudaError_t last_error;

long setting(const char* name, long otherwise) {
  const char* value = getenv(name);
  return value ? atol(value) : otherwise;
}

cudaError_t fail(int code) { return last_error = static_cast<cudaError_t>(code); }

bool has_context(int index) { return counters[kContexts] >> index & 1; }

// Makes the current device's context if it has none, as nearly every call of the real runtime does.
cudaError_t use_context() {
  if (!owner) owner = getpid();
  if (owner != getpid()) {
    counters[kCallsAfterFork]++;
    return fail(cudaErrorInitializationError);
  }
  counters[kContexts] |= 1 << device;
  return fault ? fail(fault) : cudaSuccess;
}

}  // namespace host

#define NEEDS_CONTEXT \
  if (cudaError_t error = host::use_context()) return error
