#include "core/calls.h"

#include <condition_variable>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>

namespace sim {
namespace {

struct Counters {
  std::mutex mutex;
  std::map<std::string, Counter> by_name;
};

struct Failure {
  std::mutex mutex;
  std::atomic<uint64_t> calls_left{0};
  std::string function;
  int error = 0;
  std::atomic<const char *> fired_in{nullptr};

  bool applies_to(std::string_view name) const {
    return function.empty() ? name.starts_with("hip") && !name.starts_with("hiprtc") : name == function;
  }
};

struct HeldCalls {
  std::mutex mutex;
  std::condition_variable changed;
  std::string function;
  std::atomic<bool> any{false};
};

} // namespace

Counter &counter(std::string_view name) {
  auto &counters = immortal<Counters>();
  std::lock_guard lock(counters.mutex);
  return counters.by_name[std::string(name)];
}

void arm_failure(const char *function_or_null, uint64_t nth, int error) {
  auto &failure = immortal<Failure>();
  std::lock_guard lock(failure.mutex);
  failure.function = function_or_null ? function_or_null : "";
  failure.error = error;
  failure.calls_left = nth;
  if (nth != 0) failure.fired_in = nullptr;
}

void hold_calls_of(const char *function_or_null) {
  auto &held = immortal<HeldCalls>();
  std::lock_guard lock(held.mutex);
  held.function = function_or_null ? function_or_null : "";
  held.any = function_or_null != nullptr;
  held.changed.notify_all();
}

std::optional<int> injected_failure(const char *function) {
  if (auto &held = immortal<HeldCalls>(); held.any) {
    std::unique_lock lock(held.mutex);
    held.changed.wait(lock, [&] { return held.function != function; });
  }
  auto &failure = immortal<Failure>();
  if (failure.calls_left == 0) return {};
  std::lock_guard lock(failure.mutex);
  if (failure.calls_left == 0 || !failure.applies_to(function) || --failure.calls_left != 0) return {};
  failure.fired_in = function;
  return failure.error;
}

const char *failed_function() { return immortal<Failure>().fired_in; }

void fault(const char *format, ...) {
  char message[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  fprintf(stderr, "simulated ROCm: %s\n", message);
  abort();
}

} // namespace sim
