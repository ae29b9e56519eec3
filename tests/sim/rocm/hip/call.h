// What every HIP entry point does around its own work, and the calling thread's state.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "core/calls.h"
#include "core/machine.h"
#include "core/queue.h"
#include "hip/api.h"

namespace sim::hip {

// Whether a call is one of those that a graph capture elsewhere in the process prohibits.
enum Capture { kCaptureSafe, kBreaksCapture };

// The error that ends a call before it has done anything, if any.
std::optional<hipError_t> refusal(const char *function, Capture capture);
hipError_t record_result(hipError_t result);

// Each entry point passes a closure of its own type, and so gets its own counter.
template <class Body> hipError_t call(const char *function, Capture capture, Body body) {
  static Counter &calls = counter(function);
  calls++;
  auto refused = refusal(function, capture);
  return record_result(refused ? *refused : body());
}

template <class Body> hipError_t call(const char *function, Body body) { return call(function, kCaptureSafe, body); }

struct ThreadState {
  int device = 0;
  hipError_t last_error = hipSuccess;
  hipStreamCaptureMode capture_mode = hipStreamCaptureModeGlobal;
  bool in_host_function = false;
};

ThreadState &this_thread();
void set_capturing(bool capturing);

std::optional<Gpu> gpu_of(int device);
int device_of(Gpu gpu);
inline Gpu current_gpu() { return machine().hip_gpus[this_thread().device]; }

// Null for a stream that does not exist.
std::shared_ptr<Queue> queue_of(hipStream_t stream);

// Objects behind opaque handles. No handle is issued twice, so a stale one is always noticed.
template <class Key, class T> class Registry {
public:
  explicit Registry(const char *live_counter) : live_(counter(live_counter)) {}

  Key add(std::shared_ptr<T> object) {
    std::lock_guard lock(mutex_);
    Key key = reinterpret_cast<Key>(last_key_ += 16);
    objects_[key] = std::move(object);
    live_++;
    return key;
  }

  std::shared_ptr<T> find(Key key) {
    std::lock_guard lock(mutex_);
    auto found = objects_.find(key);
    return found == objects_.end() ? nullptr : found->second;
  }

  std::shared_ptr<T> remove(Key key) {
    std::lock_guard lock(mutex_);
    auto node = objects_.extract(key);
    if (!node) return nullptr;
    live_--;
    return node.mapped();
  }

private:
  std::mutex mutex_;
  std::map<Key, std::shared_ptr<T>> objects_;
  // Far from the keys of other registries, and wider than 32 bits, like a real pointer.
  uintptr_t last_key_ = reinterpret_cast<uintptr_t>(this) << 16;
  Counter &live_;
};

} // namespace sim::hip
