// A stand-in for the CUDA runtime, cuBLAS and NCCL, to preload under torch's CUDA build. Here are its own controls.

#include "collectives.h"
#include "kernels.h"
#include "memory.h"

extern "C" {

long host_count(int counter) { return host::counters[counter]; }

int host_fault() { return host::fault; }

// With 0 this clears the fault, and drops the work that it has held up.
void host_set_fault(int code) {
  host::Lock lock(host::mutex);
  if (!code && host::fault) {
    for (host::Stream& stream : host::streams) {
      host_busy_streams -= !stream.queue.empty();
      stream.queue.clear();
    }
    host::last_error = cudaSuccess;
  }
  host::fault = code;
}

// Has `callback(key, again)` called in the stream's order. `again` says that a graph holds the call.
void host_enqueue(int device, cudaStream_t handle, void (*callback)(long, bool), long key) {
  host::Stream& stream = host::stream_of(handle, device);
  host::enqueue(stream, [callback, key, again = stream.capture != nullptr] { return callback(key, again), true; });
}

// Queued work may call Python, which cannot be done while the interpreter shuts down.
void host_stop_working() { host::exiting = true; }
}
