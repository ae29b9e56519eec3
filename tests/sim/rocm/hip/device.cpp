// Devices, their properties and peer access.
#include <cstdio>

#include "core/memory.h"
#include "hip/call.h"

using namespace sim;
using namespace sim::hip;

namespace {

template <class T> hipError_t answer(T *out, T value) {
  if (!out) return hipErrorInvalidValue;
  *out = value;
  return hipSuccess;
}

// Major, minor and build as HIP packs them.
int packed_version() { return machine().version * 10'000'000 + machine().minor * 100'000 + 25424; }

// One die of an MI250X.
std::optional<int> attribute_of(Gpu gpu, hipDeviceAttribute_t attribute) {
  switch (attribute) {
  case hipDeviceAttributeCanMapHostMemory: return 1;
  case hipDeviceAttributeIntegrated: return machine().integrated;
  case hipDeviceAttributeComputeCapabilityMajor: return 9;
  case hipDeviceAttributeComputeCapabilityMinor: return 0;
  case hipDeviceAttributeManagedMemory: return 1;
  case hipDeviceAttributeMaxThreadsPerBlock: return 1024;
  case hipDeviceAttributeMultiprocessorCount: return 110;
  case hipDeviceAttributePciBusId: return pci_bus(gpu);
  case hipDeviceAttributePciDeviceId: return 0;
  case hipDeviceAttributePciDomainID: return 0;
  case hipDeviceAttributeWarpSize: return 64;
  case hipDeviceAttributeVirtualMemoryManagementSupported: return machine().vmm_supported.load();
  }
  return {};
}

bool can_access_peer(Gpu gpu, Gpu peer) { return gpu != peer && !machine().unreachable[gpu][peer]; }

} // namespace

hipError_t hipInit(unsigned flags) {
  return call(__func__, [&] { return flags == 0 ? hipSuccess : hipErrorInvalidValue; });
}

hipError_t hipRuntimeGetVersion(int *version) {
  return call(__func__, [&] { return answer(version, packed_version()); });
}

hipError_t hipDriverGetVersion(int *version) {
  return call(__func__, [&] { return answer(version, packed_version()); });
}

hipError_t hipGetDeviceCount(int *count) {
  if (count && machine().hip_gpus.empty()) *count = 0;
  return call(__func__, [&] { return answer(count, int(machine().hip_gpus.size())); });
}

hipError_t hipGetDevice(int *device) {
  return call(__func__, [&] { return answer(device, this_thread().device); });
}

hipError_t hipSetDevice(int device) {
  return call(__func__, [&] { return gpu_of(device) ? answer(&this_thread().device, device) : hipErrorInvalidDevice; });
}

hipError_t hipDeviceGet(int *device, int ordinal) {
  return call(__func__, [&] { return gpu_of(ordinal) ? answer(device, ordinal) : hipErrorInvalidDevice; });
}

hipError_t hipDeviceGetName(char *name, int length, int device) {
  return call(__func__, [&] {
    if (!gpu_of(device)) return hipErrorInvalidDevice;
    if (!name || length <= 0) return hipErrorInvalidValue;
    snprintf(name, length, "%s", "Simulated AMD Instinct MI250X");
    return hipSuccess;
  });
}

hipError_t hipDeviceGetPCIBusId(char *text, int length, int device) {
  return call(__func__, [&] {
    auto gpu = gpu_of(device);
    if (!gpu) return hipErrorInvalidDevice;
    if (!text || length < int(sizeof "0000:00:00.0")) return hipErrorInvalidValue;
    snprintf(text, length, "0000:%02x:00.%x", pci_bus(*gpu), machine().is_at_least(6, 2) ? pci_function(*gpu) : 0);
    return hipSuccess;
  });
}

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device) {
  return call(__func__, [&] {
    auto gpu = gpu_of(device);
    if (!gpu) return hipErrorInvalidDevice;
    auto known = attribute_of(*gpu, attribute);
    return known ? answer(value, *known) : hipErrorInvalidValue;
  });
}

hipError_t hipDeviceTotalMem(size_t *bytes, int device) {
  return call(__func__, [&] { return gpu_of(device) ? answer(bytes, machine().gpu_memory) : hipErrorInvalidDevice; });
}

hipError_t hipMemGetInfo(size_t *free, size_t *total) {
  return call(__func__, [&] {
    size_t capacity = machine().gpu_memory;
    if (free) *free = capacity - std::min(capacity, Pages::bytes_in_use(current_gpu()));
    if (total) *total = capacity;
    return hipSuccess;
  });
}

hipError_t hipDeviceSynchronize() {
  return call(__func__, kBreaksCapture, [&] {
    Queue::wait_for_all(current_gpu());
    return hipSuccess;
  });
}

hipError_t hipDeviceCanAccessPeer(int *can_access, int device, int peer_device) {
  return call(__func__, [&] {
    auto gpu = gpu_of(device), peer = gpu_of(peer_device);
    return gpu && peer ? answer(can_access, int(can_access_peer(*gpu, *peer))) : hipErrorInvalidDevice;
  });
}

hipError_t hipDeviceEnablePeerAccess(int peer_device, unsigned flags) {
  return call(__func__, [&] {
    auto peer = gpu_of(peer_device);
    if (flags != 0) return hipErrorInvalidValue;
    if (!peer || !can_access_peer(current_gpu(), *peer)) return hipErrorInvalidDevice;
    return machine().peer_enabled[current_gpu()][*peer].exchange(true) ? hipErrorPeerAccessAlreadyEnabled : hipSuccess;
  });
}

hipError_t hipDeviceDisablePeerAccess(int peer_device) {
  return call(__func__, [&] {
    auto peer = gpu_of(peer_device);
    if (!peer || !can_access_peer(current_gpu(), *peer)) return hipErrorInvalidDevice;
    return machine().peer_enabled[current_gpu()][*peer].exchange(false) ? hipSuccess : hipErrorPeerAccessNotEnabled;
  });
}
