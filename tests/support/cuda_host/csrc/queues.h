// The order of work on a stream. Work runs at once unless earlier work waits; then a thread finishes it later.
#pragma once

#include <dlfcn.h>

#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "state.h"

// How many streams have work left or are being captured. Python reads it before each op.
extern "C" {
std::atomic<int> host_busy_streams;
}

namespace host {

using Work = std::function<bool()>;  // called again and again until it returns true

struct Graph {
  std::vector<Work> nodes;
  bool is_global = false;  // the mode of its capture
};

struct Stream {
  int device;
  std::deque<Work> queue;
  Graph* capture = nullptr;
};

constexpr int kPauseMicroseconds = 100;
auto& streams = *new std::deque<Stream>;  // the first kMaxDevices are the default streams
std::atomic<bool> exiting;

Stream& stream_of(cudaStream_t handle, int index = device) {
  Lock lock(mutex);
  while (streams.size() < kMaxDevices) streams.push_back({static_cast<int>(streams.size())});
  const bool is_default = !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  return is_default ? streams[index] : *reinterpret_cast<Stream*>(handle);
}

cudaStream_t new_stream() {
  Lock lock(mutex);
  stream_of(nullptr);
  streams.push_back({device});
  return reinterpret_cast<cudaStream_t>(&streams.back());
}

bool is_idle(const Stream& stream) {
  Lock lock(mutex);
  return stream.queue.empty();
}

// Runs the stream's first work, and returns whether that is done. Work may take the GIL, so the mutex is not held.
bool advance(Stream& stream) {
  std::unique_lock lock(mutex);
  if (stream.queue.empty() || fault || exiting) return false;
  Work& work = stream.queue.front();
  lock.unlock();
  if (!work()) return false;
  lock.lock();
  stream.queue.pop_front();
  host_busy_streams -= stream.queue.empty();
  return true;
}

void finish_queued_work() {
  while (true) {
    std::vector<Stream*> all;
    {
      Lock lock(mutex);
      for (Stream& stream : streams) all.push_back(&stream);
    }
    bool progress = false;
    for (Stream* stream : all) {
      while (advance(*stream)) progress = true;
    }
    if (!progress) usleep(host_busy_streams ? kPauseMicroseconds : 10 * kPauseMicroseconds);
  }
}

void enqueue(Stream& stream, Work work) {
  static std::once_flag started;
  if (stream.capture) {
    Lock lock(mutex);
    return stream.capture->nodes.push_back(std::move(work));
  }
  if (is_idle(stream) && work()) return;
  Lock lock(mutex);
  host_busy_streams += stream.queue.empty();
  stream.queue.push_back(std::move(work));
  std::call_once(started, [] { std::thread(finish_queued_work).detach(); });
}

// torch waits without the GIL, but an op that values.py has passed on still holds it.
class WithoutGil {
 public:
  WithoutGil() {
    auto holds_gil = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "PyGILState_Check"));
    if (holds_gil && holds_gil()) thread_ = reinterpret_cast<void* (*)()>(dlsym(RTLD_DEFAULT, "PyEval_SaveThread"))();
  }
  ~WithoutGil() noexcept(false) {  // Python ends a daemon thread by unwinding it from here.
    if (thread_) reinterpret_cast<void (*)(void*)>(dlsym(RTLD_DEFAULT, "PyEval_RestoreThread"))(thread_);
  }

 private:
  void* thread_ = nullptr;
};

cudaError_t wait_until(const std::function<bool()>& is_done) {
  if (!is_done() && !exiting) {
    WithoutGil released;
    while (!is_done() && !fault) usleep(kPauseMicroseconds);
  }
  return fault ? fail(fault) : cudaSuccess;
}

cudaError_t wait_for(const Stream& stream) {
  return stream.capture ? fail(cudaErrorStreamCaptureUnsupported) : wait_until([&] { return is_idle(stream); });
}

}  // namespace host
