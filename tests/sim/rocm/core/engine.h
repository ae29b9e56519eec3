// What a GPU's copy engine does. Addresses are translated when the work runs, not when it was
// queued, and an address that the GPU cannot use by then ends the process, as on the hardware.
#pragma once

#include "core/memory.h"

namespace sim {

// These two go through the GPU's cache.
void gpu_copy(Gpu gpu, Address destination, Address source, size_t size);
void gpu_fill(Gpu gpu, Address destination, int value, size_t size);
// These two go past it, and order nothing in it.
uint64_t gpu_load(Gpu gpu, Address source);
void gpu_store(Gpu gpu, Address destination, uint64_t value, size_t size);

[[noreturn]] void access_fault(Gpu gpu, Address address, const char *reason);

} // namespace sim
