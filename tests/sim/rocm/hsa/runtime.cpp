// Initialization, agents and signals.
#include "hsa/call.h"

using namespace sim;
using namespace sim::hsa;

namespace {

template <class T> hsa_status_t answer(void *out, T value) {
  if (!out) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  *static_cast<T *>(out) = value;
  return HSA_STATUS_SUCCESS;
}

using Signal = std::atomic<hsa_signal_value_t>;
Signal *signal_of(hsa_signal_t signal) { return reinterpret_cast<Signal *>(signal.handle); }

const char *name_of(hsa_status_t status) {
#define NAME(status) case status: return #status
  switch (status) {
    NAME(HSA_STATUS_SUCCESS);
    NAME(HSA_STATUS_INFO_BREAK);
    NAME(HSA_STATUS_ERROR);
    NAME(HSA_STATUS_ERROR_INVALID_ARGUMENT);
    NAME(HSA_STATUS_ERROR_INVALID_ALLOCATION);
    NAME(HSA_STATUS_ERROR_INVALID_AGENT);
    NAME(HSA_STATUS_ERROR_INVALID_SIGNAL);
    NAME(HSA_STATUS_ERROR_OUT_OF_RESOURCES);
    NAME(HSA_STATUS_ERROR_NOT_INITIALIZED);
    NAME(HSA_STATUS_ERROR_RESOURCE_FREE);
  default: return nullptr;
  }
#undef NAME
}

} // namespace

hsa_status_t hsa_init() {
  return call_uninitialized(__func__, [] {
    // The driver admits one runtime to a process, so a second copy of this library cannot start.
    uint64_t first = 0, own = reinterpret_cast<uint64_t>(&users);
    if (!counter("hsa_first_copy").compare_exchange_strong(first, own) && first != own) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
    users++;
    return HSA_STATUS_SUCCESS;
  });
}

hsa_status_t hsa_shut_down() {
  return call(__func__, [] {
    if (--users < 0) fault("hsa_shut_down without hsa_init would end HIP's use of the runtime");
    return HSA_STATUS_SUCCESS;
  });
}

hsa_status_t hsa_status_string(hsa_status_t status, const char **text) {
  return call_uninitialized(__func__, [&] { return name_of(status) ? answer(text, name_of(status)) : HSA_STATUS_ERROR_INVALID_ARGUMENT; });
}

hsa_status_t hsa_system_get_info(hsa_system_info_t attribute, void *value) {
  return call(__func__, [&] {
    switch (attribute) {
    case HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED: return answer(value, true);
    case HSA_AMD_SYSTEM_INFO_VIRTUAL_MEM_API_SUPPORTED: return answer(value, machine().vmm_supported.load());
    default: return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    }
  });
}

hsa_status_t hsa_iterate_agents(hsa_status_t (*visit)(hsa_agent_t, void *), void *data) {
  return call(__func__, [&] {
    if (!visit) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    hsa_status_t status = visit(kCpuAgent, data);
    for (Gpu gpu : machine().hsa_gpus)
      if (status == HSA_STATUS_SUCCESS) status = visit(agent_of(gpu), data);
    return status;
  });
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t attribute, void *value) {
  return call(__func__, [&] {
    if (!is_agent(agent)) return HSA_STATUS_ERROR_INVALID_AGENT;
    auto gpu = gpu_of(agent);
    switch (int(attribute)) {
    case HSA_AGENT_INFO_DEVICE: return answer(value, gpu ? HSA_DEVICE_TYPE_GPU : HSA_DEVICE_TYPE_CPU);
    case HSA_AMD_AGENT_INFO_BDFID: return answer<uint32_t>(value, gpu ? pci_bus(*gpu) << 8 | pci_function(*gpu) : 0);
    case HSA_AMD_AGENT_INFO_DOMAIN: return answer<uint32_t>(value, 0);
    default: return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    }
  });
}

hsa_status_t hsa_signal_create(hsa_signal_value_t initial, uint32_t, const hsa_agent_t *, hsa_signal_t *signal) {
  return call(__func__, [&] {
    if (!signal) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    signal->handle = reinterpret_cast<uint64_t>(new Signal(initial));
    return HSA_STATUS_SUCCESS;
  });
}

hsa_status_t hsa_signal_destroy(hsa_signal_t signal) {
  return call(__func__, [&] {
    delete signal_of(signal);
    return signal.handle ? HSA_STATUS_SUCCESS : HSA_STATUS_ERROR_INVALID_ARGUMENT;
  });
}

void hsa_signal_store_screlease(hsa_signal_t signal, hsa_signal_value_t value) { *signal_of(signal) = value; }
void hsa_signal_subtract_screlease(hsa_signal_t signal, hsa_signal_value_t value) { *signal_of(signal) -= value; }
hsa_signal_value_t hsa_signal_load_scacquire(hsa_signal_t signal) { return *signal_of(signal); }
