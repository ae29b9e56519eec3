// Streams and events.
#include <algorithm>

#include "core/cache.h"
#include "hip/call.h"

using namespace sim;
using namespace sim::hip;

namespace {

constexpr int kHighestPriority = -1, kLowestPriority = 1;

using Time = std::chrono::steady_clock::time_point;

struct Recording {
  Mark mark;
  std::shared_ptr<Time> time; // Written by the queue before the mark is reached.
};

class Event {
public:
  Event(Gpu gpu, bool timed, bool fences) : gpu(gpu), timed(timed), fences(fences) {}

  void record(Queue &queue) {
    auto time = std::make_shared<Time>();
    std::lock_guard lock(mutex_);
    auto work = [time, gpu = gpu, fences = fences] {
      if (fences) system_fence(gpu);
      *time = Time::clock::now();
    };
    latest_ = {queue.submit(work), time};
  }

  Recording latest() {
    std::lock_guard lock(mutex_);
    return latest_;
  }

  const Gpu gpu;
  const bool timed, fences;

private:
  std::mutex mutex_;
  Recording latest_;
};

auto &streams = *new Registry<hipStream_t, Queue>("live_streams");
auto &events = *new Registry<hipEvent_t, Event>("live_events");

hipError_t create_stream(hipStream_t *stream, unsigned flags, int priority = 0) {
  if (!stream || (flags & ~hipStreamNonBlocking)) return hipErrorInvalidValue;
  auto role = flags ? Queue::Role::NonBlocking : Queue::Role::Blocking;
  *stream = streams.add(Queue::create(current_gpu(), role, std::clamp(priority, kHighestPriority, kLowestPriority)));
  return hipSuccess;
}

hipError_t create_event(hipEvent_t *event, unsigned flags) {
  constexpr unsigned kFences = hipEventDisableSystemFence | hipEventReleaseToDevice | hipEventReleaseToSystem;
  constexpr unsigned kKnownFlags = hipEventBlockingSync | hipEventDisableTiming | kFences;
  if (!event || (flags & ~kKnownFlags) || __builtin_popcount(flags & kFences) > 1) return hipErrorInvalidValue;
  bool fences = !(flags & (hipEventDisableSystemFence | hipEventReleaseToDevice));
  *event = events.add(std::make_shared<Event>(current_gpu(), !(flags & hipEventDisableTiming), fences));
  return hipSuccess;
}

} // namespace

std::shared_ptr<Queue> sim::hip::queue_of(hipStream_t stream) {
  return stream ? streams.find(stream) : Queue::null_of(current_gpu());
}

hipError_t hipStreamCreate(hipStream_t *stream) {
  return call(__func__, [&] { return create_stream(stream, 0); });
}

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
  return call(__func__, [&] { return create_stream(stream, flags); });
}

hipError_t hipStreamCreateWithPriority(hipStream_t *stream, unsigned flags, int priority) {
  return call(__func__, [&] { return create_stream(stream, flags, priority); });
}

hipError_t hipDeviceGetStreamPriorityRange(int *lowest, int *highest) {
  return call(__func__, [&] {
    if (lowest) *lowest = kLowestPriority;
    if (highest) *highest = kHighestPriority;
    return hipSuccess;
  });
}

// HIP does not promise to wait for the stream's work here, so the simulator does not wait.
hipError_t hipStreamDestroy(hipStream_t stream) {
  return call(__func__, [&] {
    if (!stream) return hipErrorInvalidHandle;
    auto queue = streams.remove(stream);
    if (!queue) return hipErrorContextIsDestroyed;
    queue->close();
    return hipSuccess;
  });
}

hipError_t hipStreamQuery(hipStream_t stream) {
  return call(__func__, kBreaksCapture, [&] {
    auto queue = queue_of(stream);
    if (!queue) return hipErrorContextIsDestroyed;
    if (queue->capturing) return hipErrorStreamCaptureUnsupported;
    if (!queue->end().reached()) return hipErrorNotReady;
    system_fence(queue->gpu);
    return hipSuccess;
  });
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  return call(__func__, kBreaksCapture, [&] {
    auto queue = queue_of(stream);
    if (!queue) return hipErrorContextIsDestroyed;
    if (queue->capturing) return hipErrorStreamCaptureUnsupported;
    queue->end().wait();
    system_fence(queue->gpu);
    return hipSuccess;
  });
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) {
  return call(__func__, [&] {
    auto queue = queue_of(stream);
    if (!queue) return hipErrorContextIsDestroyed;
    if (!status) return hipErrorInvalidValue;
    *status = queue->capturing ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
    return hipSuccess;
  });
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t handle, unsigned flags) {
  return call(__func__, [&] {
    auto queue = queue_of(stream);
    auto event = events.find(handle);
    if (!event) return hipErrorInvalidHandle;
    if (!queue) return hipErrorContextIsDestroyed;
    if (flags != 0) return hipErrorInvalidValue;
    queue->submit([] {}, event->latest().mark);
    return hipSuccess;
  });
}

hipError_t hipLaunchHostFunc(hipStream_t stream, hipHostFn_t function, void *user_data) {
  return call(__func__, [&] {
    auto queue = queue_of(stream);
    if (!queue) return hipErrorContextIsDestroyed;
    if (!function) return hipErrorInvalidValue;
    queue->submit([=, gpu = queue->gpu] {
      system_fence(gpu);
      this_thread().in_host_function = true;
      function(user_data);
      this_thread().in_host_function = false;
    });
    return hipSuccess;
  });
}

hipError_t hipEventCreate(hipEvent_t *event) {
  return call(__func__, [&] { return create_event(event, 0); });
}

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
  return call(__func__, [&] { return create_event(event, flags); });
}

hipError_t hipEventDestroy(hipEvent_t event) {
  return call(__func__, [&] { return events.remove(event) ? hipSuccess : hipErrorInvalidHandle; });
}

hipError_t hipEventRecord(hipEvent_t handle, hipStream_t stream) {
  return call(__func__, [&] {
    auto queue = queue_of(stream);
    auto event = events.find(handle);
    if (!queue) return hipErrorContextIsDestroyed;
    if (!event || event->gpu != queue->gpu) return hipErrorInvalidHandle;
    event->record(*queue);
    return hipSuccess;
  });
}

hipError_t hipEventQuery(hipEvent_t handle) {
  return call(__func__, kBreaksCapture, [&] {
    auto event = events.find(handle);
    if (!event) return hipErrorInvalidHandle;
    return event->latest().mark.reached() ? hipSuccess : hipErrorNotReady;
  });
}

hipError_t hipEventSynchronize(hipEvent_t handle) {
  return call(__func__, kBreaksCapture, [&] {
    auto event = events.find(handle);
    if (!event) return hipErrorInvalidHandle;
    event->latest().mark.wait();
    return hipSuccess;
  });
}

hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start_handle, hipEvent_t stop_handle) {
  return call(__func__, [&] {
    auto start = events.find(start_handle), stop = events.find(stop_handle);
    if (!milliseconds) return hipErrorInvalidValue;
    if (!start || !stop || !start->timed || !stop->timed || start->gpu != stop->gpu) return hipErrorInvalidHandle;
    Recording from = start->latest(), to = stop->latest();
    if (!from.time || !to.time) return hipErrorInvalidHandle;
    if (!from.mark.reached() || !to.mark.reached()) return hipErrorNotReady;
    *milliseconds = std::chrono::duration<float, std::milli>(*to.time - *from.time).count();
    return hipSuccess;
  });
}
