// Memory of the simulated ROCm.
#include "../../rocm/hip/api.h"
#include "client.hpp"

char *gpu_memory(size_t length) {
  void *memory;
  OK(hipMalloc(&memory, length));
  return static_cast<char *>(memory);
}

void gpu_free(void *memory) { OK(hipFree(memory)); }

char *vmm_memory(size_t length) {
  hipMemAllocationProp properties{};
  properties.type = hipMemAllocationTypePinned;
  properties.location = {hipMemLocationTypeDevice, 0};
  hipMemAccessDesc access{properties.location, hipMemAccessFlagsProtReadWrite};
  hipMemGenericAllocationHandle_t handle;
  void *memory;
  OK(hipMemCreate(&handle, length, &properties, 0));
  OK(hipMemAddressReserve(&memory, length, 0, nullptr, 0));
  OK(hipMemMap(memory, length, 0, handle, 0));
  OK(hipMemSetAccess(memory, length, &access, 1));
  return static_cast<char *>(memory);
}

void gpu_copy(void *to, const void *from, size_t length) {
  OK(hipMemcpy(to, from, length, hipMemcpyDefault));
  OK(hipDeviceSynchronize());
}
