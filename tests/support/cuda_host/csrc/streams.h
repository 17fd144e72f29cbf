// Streams, events and graphs.
#pragma once

#include <algorithm>
#include <chrono>

#include "queues.h"

namespace host {

using Clock = std::chrono::steady_clock;

// One recording of an event. A stream that waits for it does not follow later ones.
struct Mark {
  std::atomic<bool> reached = true;
  Clock::time_point time;
  Graph* capture = nullptr;
};
using Event = std::shared_ptr<Mark>;

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

bool any_stream(const std::function<bool(const Stream&)>& test) {
  Lock lock(mutex);
  return std::ranges::any_of(streams, test);
}

// In the default mode, a capture forbids a sync or a query from any thread.
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
std::atomic<int> global_captures;

bool capture_forbids_waiting() { return global_captures && capture_mode == cudaStreamCaptureModeGlobal; }

void join_capture(Stream& stream, Graph* graph) {
  Lock lock(mutex);
  host_busy_streams += !stream.capture;
  stream.capture = graph;
}

}  // namespace host

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  NEEDS_CONTEXT;
  return *stream = host::new_stream(), cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return *priority = 0, cudaSuccess; }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  NEEDS_CONTEXT;
  return host::is_idle(host::stream_of(stream)) ? cudaSuccess : host::fail(cudaErrorNotReady);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  host::counters[host::kSyncs]++;
  NEEDS_CONTEXT;
  return host::wait_for(host::stream_of(stream));
}

cudaError_t cudaDeviceSynchronize() {
  host::counters[host::kSyncs]++;
  NEEDS_CONTEXT;
  if (host::any_stream([](auto& stream) { return stream.capture; })) {
    return host::fail(cudaErrorStreamCaptureUnsupported);
  }
  auto has_work = [](auto& stream) { return stream.device == host::device && !stream.queue.empty(); };
  return host::wait_until([&] { return !host::any_stream(has_work); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  NEEDS_CONTEXT;
  host::Stream& stream = host::stream_of(handle);
  const host::Event mark = host::event_of(event);
  if (mark->capture && host::any_stream([&](auto& other) { return other.capture == mark->capture; })) {
    host::join_capture(stream, mark->capture);
  } else if (!mark->reached) {
    host::enqueue(stream, [mark] { return mark->reached.load(); });
  }
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  NEEDS_CONTEXT;
  return *event = reinterpret_cast<cudaEvent_t>(new host::Event(new host::Mark)), cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &host::event_of(event);
  return host::fault ? host::fail(host::fault) : cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  NEEDS_CONTEXT;
  host::Stream& stream = host::stream_of(handle);
  const host::Event mark = host::event_of(event) = std::make_shared<host::Mark>();
  if ((mark->capture = stream.capture)) return cudaSuccess;
  mark->reached = false;
  host::enqueue(stream, [mark] { return mark->time = host::Clock::now(), mark->reached = true; });
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

// An event belongs to the context that it was made in, so asking for it makes none on the current device.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (host::fault) return host::fail(host::fault);
  if (host::capture_forbids_waiting()) return host::fail(cudaErrorStreamCaptureUnsupported);
  return host::event_of(event)->reached ? cudaSuccess : host::fail(cudaErrorNotReady);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  host::counters[host::kSyncs]++;
  if (host::capture_forbids_waiting()) return host::fail(cudaErrorStreamCaptureUnsupported);
  return host::wait_until([mark = host::event_of(event)] { return mark->reached.load(); });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t first, cudaEvent_t second) {
  NEEDS_CONTEXT;
  const host::Event start = host::event_of(first), end = host::event_of(second);
  if (!start->reached || !end->reached) return host::fail(cudaErrorNotReady);
  return *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count(), cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(*mode, host::capture_mode), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  NEEDS_CONTEXT;
  auto* graph = new host::Graph;
  host::global_captures += graph->is_global = mode == cudaStreamCaptureModeGlobal;
  host::join_capture(host::stream_of(stream), graph);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* result) {
  host::Lock lock(host::mutex);
  host::Graph* graph = host::stream_of(handle).capture;
  if (!graph) return host::fail(cudaErrorIllegalState);
  for (host::Stream& stream : host::streams) {
    if (stream.capture == graph) stream.capture = nullptr, host_busy_streams--;
  }
  host::global_captures -= graph->is_global;
  return *result = reinterpret_cast<cudaGraph_t>(graph), cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  NEEDS_CONTEXT;
  *status = host::stream_of(stream).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id, cudaGraph_t* graph,
    const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  host::Graph* capture = host::stream_of(stream).capture;
  *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (id) *id = reinterpret_cast<uintptr_t>(capture);
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture);
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return *count = reinterpret_cast<host::Graph*>(graph)->nodes.size(), cudaSuccess;
}

// A graph is its own executable form, and is never freed: its address is the id of its capture.
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return *executable = reinterpret_cast<cudaGraphExec_t>(graph), cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  host::counters[host::kLaunches]++;
  NEEDS_CONTEXT;
  for (const host::Work& node : reinterpret_cast<host::Graph*>(executable)->nodes) {
    if (!host::fault) host::enqueue(host::stream_of(stream), node);
  }
  return cudaSuccess;
}
}
