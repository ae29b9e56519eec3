// VMM handles as HSA has them, and the mapping of a dma-buf at an address of its own.
#include <sys/mman.h>

#include "core/memory.h"
#include "hsa/call.h"

using namespace sim;
using namespace sim::hsa;

namespace {

// Guarded by the allocation table's lock.
auto &retained = *new std::multimap<uint64_t, Block>;

} // namespace

hsa_status_t hsa_amd_vmem_retain_alloc_handle(hsa_amd_vmem_alloc_handle_t *handle, void *pointer) {
  return call(__func__, [&] {
    LockedTable table;
    auto found = table->blocks.find(address_of(pointer));
    if (found == table->blocks.end() || found->second.kind != Kind::Chunk) return HSA_STATUS_ERROR_INVALID_ALLOCATION;
    retained.emplace(handle->handle = address_of(found->second.pages.get()), found->second);
    counter("live_aliases")++;
    return HSA_STATUS_SUCCESS;
  });
}

hsa_status_t hsa_amd_vmem_handle_release(hsa_amd_vmem_alloc_handle_t handle) {
  return call(__func__, [&] {
    LockedTable table;
    auto found = retained.find(handle.handle);
    if (found == retained.end()) fault("hsa_amd_vmem_handle_release would drop the application's reference");
    retained.erase(found);
    counter("live_aliases")--;
    return HSA_STATUS_SUCCESS;
  });
}

// Unlike HIP, HSA does not ask how the handle was created.
hsa_status_t hsa_amd_vmem_export_shareable_handle(int *descriptor, hsa_amd_vmem_alloc_handle_t handle, uint64_t) {
  return call(__func__, [&] {
    LockedTable table;
    auto found = retained.find(handle.handle);
    if (found == retained.end()) return HSA_STATUS_ERROR_INVALID_ALLOCATION;
    if ((*descriptor = found->second.pages->export_handle()) < 0) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
    return HSA_STATUS_SUCCESS;
  });
}

hsa_status_t hsa_amd_interop_map_buffer(uint32_t count, hsa_agent_t *agents, int descriptor, uint32_t flags, size_t *size, void **pointer, size_t *, const void **) {
  return call(__func__, [&] {
    if (count == 0 || !agents || flags || !size || !pointer) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    LockedTable table;
    auto pages = Pages::import(descriptor);
    auto gpu = gpu_of(agents[0]);
    if (!pages || !gpu || machine().unreachable[*gpu][*pages->gpu]) return HSA_STATUS_ERROR;
    Address base = reserve_addresses(pages->size, kPageSize, 0);
    if (!base || !pages->map_at(base, PROT_NONE)) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
    table->blocks.emplace(base, Block{{base, pages->size}, Kind::Interop, *pages->gpu, pages}).first->second.grants[*gpu] = kReadWrite;
    counter("live_aliases")++;
    *size = pages->size;
    *pointer = pointer_to(base);
    return HSA_STATUS_SUCCESS;
  });
}

hsa_status_t hsa_amd_interop_unmap_buffer(void *pointer) {
  return call(__func__, [&] {
    LockedTable table;
    auto found = table->blocks.find(address_of(pointer));
    if (found == table->blocks.end() || found->second.kind != Kind::Interop) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    Range range = found->second;
    table->blocks.erase(found);
    table->stale.emplace(range.base, range);
    release_addresses(range.base, range.size);
    counter("live_aliases")--;
    return HSA_STATUS_SUCCESS;
  });
}
