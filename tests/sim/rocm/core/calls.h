// Counts calls, fails them on request, and ends the process where the hardware would.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string_view>

namespace sim {

using Counter = std::atomic<uint64_t>;

// Counters start at zero and live as long as the process.
Counter &counter(std::string_view name);

void arm_failure(const char *function_or_null, uint64_t nth, int error);
void hold_calls_of(const char *function_or_null);
// The error that this call must return, if it is the one that was armed. It waits while such calls are held.
std::optional<int> injected_failure(const char *function);
const char *failed_function();

[[noreturn]] void fault(const char *format, ...) __attribute__((format(printf, 1, 2)));

// The one instance of T. It is never destroyed: clients call in from their own exit handlers.
template <class T> T &immortal() {
  static T *instance = new T;
  return *instance;
}

} // namespace sim
