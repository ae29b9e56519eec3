// Pointer information, copies, locking and export.
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "core/cache.h"
#include "core/engine.h"
#include "core/queue.h"
#include "hsa/call.h"

using namespace sim;
using namespace sim::hsa;

namespace {

// HSA_EXT_POINTER_TYPE_RESERVED_ADDR and _HSA_VMEM, which are newer than the headers.
constexpr auto kPointerTypeReserved = hsa_amd_pointer_type_t(5);
constexpr auto kPointerTypeVmm = hsa_amd_pointer_type_t(6);

// Host ranges under hsa_amd_memory_lock, which may overlap. Guarded by the allocation table's lock.
auto &locked_ranges = *new std::vector<Range>;

bool knows_vmm() { return machine().is_at_least(7, 1); }

hsa_amd_pointer_info_t describe(hsa_amd_pointer_type_t type, Range range, bool has_host_address, hsa_agent_t owner) {
  hsa_amd_pointer_info_t info = {};
  info.type = type;
  info.agentBaseAddress = pointer_to(range.base);
  info.hostBaseAddress = has_host_address ? pointer_to(range.base) : nullptr;
  info.sizeInBytes = range.size;
  info.agentOwner = owner;
  return info;
}

hsa_amd_pointer_info_t pointer_info(Address address) {
  LockedTable table;
  if (Block *block = table->blocks.containing(address)) {
    switch (block->kind) {
    case Kind::Device: return describe(HSA_EXT_POINTER_TYPE_HSA, block->whole_pages(), false, agent_of(block->gpu));
    case Kind::Interop: return describe(HSA_EXT_POINTER_TYPE_GRAPHICS, *block, true, agent_of(block->gpu));
    case Kind::Pinned: return describe(HSA_EXT_POINTER_TYPE_HSA, block->whole_pages(), true, kCpuAgent);
    case Kind::Registered: return describe(HSA_EXT_POINTER_TYPE_LOCKED, *block, true, kCpuAgent);
    case Kind::Managed: return {};
    case Kind::Chunk:
      // ROCr gives the queried address as both bases, with the size of the whole chunk.
      if (knows_vmm()) return describe(kPointerTypeVmm, {address, block->size}, true, agent_of(block->gpu));
    }
  }
  if (Range *reservation = table->reservations.containing(address); reservation && machine().is_at_least(6, 3))
    return describe(kPointerTypeReserved, *reservation, true, kCpuAgent);
  for (const Range &range : locked_ranges)
    if (range.contains(address, 1)) return describe(HSA_EXT_POINTER_TYPE_LOCKED, range, true, kCpuAgent);
  return {};
}

// The GPU that holds one side of a copy. ROCr hands whatever it does not recognize to the CPU.
std::optional<Gpu> gpu_holding(const void *pointer, size_t size) {
  Address address = address_of(pointer);
  LockedTable table;
  if (!table->is_gpu_address(address)) return {};
  Block *block = table->blocks.containing(address);
  const char *problem = !block                                       ? "are not mapped"
                        : block->kind == Kind::Chunk && !knows_vmm() ? "are VMM memory, unknown to ROCr before ROCm 7.1"
                        : !block->whole_pages().contains(address, size) ? "exceed their allocation or VMM chunk"
                                                                        : nullptr;
  if (problem) fault("HSA takes %zu bytes at %p for host memory, and the CPU faults: they %s", size, pointer, problem);
  return block->gpu;
}

// ROCr's own copies are fenced on both sides.
void fenced_copy(Gpu gpu, Address destination, Address source, size_t size) {
  system_fence(gpu);
  gpu_copy(gpu, destination, source, size);
  system_fence(gpu);
}

void copy(void *destination, const void *source, size_t size) {
  static Counter &bytes = counter("hsa_bytes");
  auto to = gpu_holding(destination, size), from = gpu_holding(source, size);
  if (to && from && to != from) {
    // Two GPUs need no access to each other: the copy goes through the host.
    std::vector<char> bounce(size);
    fenced_copy(*from, address_of(bounce.data()), address_of(source), size);
    fenced_copy(*to, address_of(destination), address_of(bounce.data()), size);
  } else if (to || from) {
    fenced_copy(to ? *to : *from, address_of(destination), address_of(source), size);
  } else {
    memmove(destination, source, size);
  }
  bytes += size;
}

} // namespace

hsa_status_t hsa_amd_pointer_info(const void *pointer, hsa_amd_pointer_info_t *out, void *(*)(size_t), uint32_t *agent_count, hsa_agent_t **agents) {
  return call(__func__, [&] {
    if (!pointer || !out || out->size == 0) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    if (agent_count || agents) fault("hsa_amd_pointer_info: the list of agents is not simulated");
    hsa_amd_pointer_info_t info = pointer_info(address_of(pointer));
    info.size = std::min<uint32_t>(out->size, sizeof info);
    memcpy(out, &info, info.size);
    return HSA_STATUS_SUCCESS;
  });
}

hsa_status_t hsa_memory_copy(void *destination, const void *source, size_t size) {
  return call(__func__, [&] {
    if (!destination || !source) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    if (size) copy(destination, source, size);
    return HSA_STATUS_SUCCESS;
  });
}

hsa_status_t hsa_amd_memory_async_copy(void *destination, hsa_agent_t destination_agent, const void *source, hsa_agent_t source_agent, size_t size, uint32_t dependency_count, const hsa_signal_t *, hsa_signal_t completion) {
  return call(__func__, [&] {
    if (!destination || !source) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    if (!is_agent(destination_agent) || !is_agent(source_agent)) return HSA_STATUS_ERROR_INVALID_AGENT;
    if (!completion.handle) return HSA_STATUS_ERROR_INVALID_SIGNAL;
    if (dependency_count) fault("hsa_amd_memory_async_copy: dependencies are not simulated");
    // HIP's synchronization does not cover this queue, so it belongs to none of the GPUs.
    static Queue &queue = *Queue::create(kGpuCount, Queue::Role::NonBlocking);
    queue.submit([=] {
      copy(destination, source, size);
      hsa_signal_subtract_screlease(completion, 1);
    });
    return HSA_STATUS_SUCCESS;
  });
}

hsa_status_t hsa_amd_memory_lock(void *pointer, size_t size, hsa_agent_t *, int, void **agent_pointer) {
  return call(__func__, [&] {
    if (!pointer || size == 0 || !agent_pointer) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    LockedTable table;
    if (table->is_gpu_address(address_of(pointer))) return HSA_STATUS_ERROR;
    locked_ranges.push_back({address_of(pointer), size});
    *agent_pointer = pointer;
    return HSA_STATUS_SUCCESS;
  });
}

hsa_status_t hsa_amd_memory_unlock(void *pointer) {
  return call(__func__, [&] {
    LockedTable table;
    auto found = std::find_if(locked_ranges.begin(), locked_ranges.end(), [&](Range range) { return range.base == address_of(pointer); });
    if (found != locked_ranges.end()) locked_ranges.erase(found);
    return HSA_STATUS_SUCCESS;
  });
}

hsa_status_t hsa_amd_agents_allow_access(uint32_t count, const hsa_agent_t *agents, const uint32_t *flags, const void *pointer) {
  return call(__func__, [&] {
    if (count == 0 || !agents || flags || !pointer) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    if (!std::all_of(agents, agents + count, is_agent)) return HSA_STATUS_ERROR_INVALID_AGENT;
    return pointer_info(address_of(pointer)).type == HSA_EXT_POINTER_TYPE_HSA ? HSA_STATUS_SUCCESS : HSA_STATUS_ERROR;
  });
}

hsa_status_t hsa_amd_register_deallocation_callback(void *pointer, hsa_amd_deallocation_callback_t callback, void *user_data) {
  return call(__func__, [&] {
    if (!pointer || !callback) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    auto type = pointer_info(address_of(pointer)).type;
    if (type != HSA_EXT_POINTER_TYPE_HSA && type != kPointerTypeVmm) return HSA_STATUS_ERROR_INVALID_ALLOCATION;
    LockedTable()->free_callbacks.push_back({pointer, callback, user_data});
    return HSA_STATUS_SUCCESS;
  });
}

hsa_status_t hsa_amd_deregister_deallocation_callback(void *pointer, hsa_amd_deallocation_callback_t callback) {
  return call(__func__, [&] {
    auto matches = [&](const FreeCallback &known) { return known.pointer == pointer && known.function == callback; };
    return std::erase_if(LockedTable()->free_callbacks, matches) ? HSA_STATUS_SUCCESS : HSA_STATUS_ERROR_INVALID_ARGUMENT;
  });
}

hsa_status_t hsa_amd_portable_export_dmabuf(const void *pointer, size_t size, int *descriptor, uint64_t *offset) {
  return call(__func__, [&] {
    if (!pointer || size == 0 || !descriptor || !offset) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    Address address = address_of(pointer);
    LockedTable table;
    Block *block = table->blocks.containing(address);
    if (block && block->kind == Kind::Interop) fault("hsa_amd_portable_export_dmabuf crashes on %p, an interop map", pointer);
    if (block && block->kind == Kind::Pinned) return HSA_STATUS_ERROR_INVALID_AGENT;
    if (!block || block->kind != Kind::Device || !block->whole_pages().contains(address, size))
      return HSA_STATUS_ERROR_INVALID_ALLOCATION;
    *descriptor = block->pages->export_file();
    *offset = block->pages->lead + address - block->base;
    return *descriptor < 0 ? HSA_STATUS_ERROR_OUT_OF_RESOURCES : HSA_STATUS_SUCCESS;
  });
}

hsa_status_t hsa_amd_portable_close_dmabuf(int descriptor) {
  return call(__func__, [&] { return close(descriptor) == 0 ? HSA_STATUS_SUCCESS : HSA_STATUS_ERROR_RESOURCE_FREE; });
}

// Sharing between processes is refused, as on a system without it. libfabric then copies instead.
hsa_status_t hsa_amd_ipc_memory_create(void *, size_t, hsa_amd_ipc_memory_t *) {
  return call(__func__, [] { return HSA_STATUS_ERROR_OUT_OF_RESOURCES; });
}

hsa_status_t hsa_amd_ipc_memory_attach(const hsa_amd_ipc_memory_t *, size_t, uint32_t, const hsa_agent_t *, void **) {
  return call(__func__, [] { return HSA_STATUS_ERROR_INVALID_ARGUMENT; });
}

hsa_status_t hsa_amd_ipc_memory_detach(void *) {
  return call(__func__, [] { return HSA_STATUS_ERROR_INVALID_ARGUMENT; });
}
