// What the HSA entry points share.
#pragma once

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

#include "core/calls.h"
#include "core/machine.h"

namespace sim::hsa {

// The number of hsa_init calls that hsa_shut_down has not undone.
[[gnu::visibility("hidden")]] inline std::atomic<int> users;

// Each entry point passes a closure of its own type, and so gets its own counter.
template <class Body> hsa_status_t call_uninitialized(const char *function, Body body) {
  static Counter &calls = counter(function);
  calls++;
  auto error = injected_failure(function);
  return error ? hsa_status_t(*error) : hsa_status_t(body());
}

template <class Body> hsa_status_t call(const char *function, Body body) {
  return call_uninitialized(function, [&] { return users > 0 ? hsa_status_t(body()) : HSA_STATUS_ERROR_NOT_INITIALIZED; });
}

constexpr hsa_agent_t kCpuAgent = {0x1000};
inline hsa_agent_t agent_of(Gpu gpu) { return {0x2000 + uint64_t(gpu)}; }

inline std::optional<Gpu> gpu_of(hsa_agent_t agent) {
  for (Gpu gpu : machine().hsa_gpus)
    if (agent_of(gpu).handle == agent.handle) return gpu;
  return {};
}

inline bool is_agent(hsa_agent_t agent) { return agent.handle == kCpuAgent.handle || gpu_of(agent); }

} // namespace sim::hsa
