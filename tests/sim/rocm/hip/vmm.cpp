// Virtual memory management: physical handles, reservations, mappings and access grants.
#include <sys/mman.h>

#include "core/memory.h"
#include "hip/call.h"

using namespace sim;
using namespace sim::hip;

// Shared by its mappings, and by the table of handles until the client's last release.
struct sim::Handle {
  Handle(std::shared_ptr<Pages> pages, const hipMemAllocationProp &properties) : pages(pages), properties(properties) {
    static uintptr_t last_key = uintptr_t{0x51} << 40;
    key = reinterpret_cast<hipMemGenericAllocationHandle_t>(last_key += 16);
    counter("live_handles")++;
  }
  Handle(const Handle &) = delete;
  ~Handle() { counter("live_handles")--; }

  const std::shared_ptr<Pages> pages;
  const hipMemAllocationProp properties;
  hipMemGenericAllocationHandle_t key;
  uint64_t client_references = 1;
};

namespace {

constexpr size_t kGranularity = kPageSize;
constexpr size_t kRecommendedGranularityOnRocm7 = 2 << 20;

// Guarded by the allocation table's lock.
auto &handles = *new std::map<hipMemGenericAllocationHandle_t, std::shared_ptr<Handle>>;

template <class Body> hipError_t vmm_call(const char *function, Body body) {
  return call(function, [&] { return machine().vmm_supported ? body() : hipErrorNotSupported; });
}

void wait_for_null_stream() { Queue::null_of(current_gpu())->end().wait(); }

bool is_granular(size_t size) { return size != 0 && size % kGranularity == 0; }

std::optional<Gpu> gpu_at(const hipMemLocation &location) {
  return location.type == hipMemLocationTypeDevice ? gpu_of(location.id) : std::nullopt;
}

hipError_t check(const hipMemAllocationProp *properties) {
  if (!properties || properties->location.type != hipMemLocationTypeDevice) return hipErrorInvalidValue;
  bool uncached = properties->type == hipMemAllocationTypeUncached && machine().version >= 7;
  if (properties->type != hipMemAllocationTypePinned && !uncached) return hipErrorInvalidValue;
  return gpu_at(properties->location) ? hipSuccess : hipErrorInvalidDevice;
}

Block *chunk_at(const LockedTable &table, const void *pointer) {
  Block *block = table->blocks.containing(address_of(pointer));
  return block && block->kind == Kind::Chunk ? block : nullptr;
}

// Empty unless the range is made of whole chunks of one reservation.
std::vector<Block *> whole_chunks(const LockedTable &table, Range range) {
  Range *reservation = table->reservations.containing(range.base);
  if (!reservation || !reservation->contains(range.base, range.size)) return {};
  std::vector<Block *> chunks;
  for (Address cursor = range.base; cursor < range.end(); cursor = chunks.back()->end()) {
    Block *chunk = table->blocks.containing(cursor);
    if (!chunk || !range.contains(chunk->base, chunk->size)) return {};
    chunks.push_back(chunk);
  }
  return chunks;
}

// HIP adds up chunks from the start of the reservation, wherever the range starts, and so refuses
// some valid ranges.
bool passes_access_size_check(const LockedTable &table, Range range) {
  size_t sum = 0;
  auto next = table->blocks.lower_bound(table->reservations.containing(range.base)->base);
  for (; sum < range.size; ++next) sum += next->second.size;
  return sum == range.size;
}

bool can_grant(const hipMemAccessDesc &grant, const Block &chunk) {
  auto gpu = gpu_at(grant.location);
  if (grant.flags == hipMemAccessFlagsProtNone) return gpu.has_value();
  bool known = grant.flags == hipMemAccessFlagsProtRead || grant.flags == hipMemAccessFlagsProtReadWrite;
  return known && gpu && !machine().unreachable[*gpu][*chunk.pages->gpu];
}

} // namespace

hipError_t hipMemGetAllocationGranularity(size_t *granularity, const hipMemAllocationProp *properties, hipMemAllocationGranularity_flags option) {
  return vmm_call(__func__, [&] {
    bool recommended = option == hipMemAllocationGranularityRecommended;
    if (!granularity || check(properties) || (!recommended && option != hipMemAllocationGranularityMinimum))
      return hipErrorInvalidValue;
    *granularity = recommended && machine().version >= 7 ? kRecommendedGranularityOnRocm7 : kGranularity;
    return hipSuccess;
  });
}

hipError_t hipMemCreate(hipMemGenericAllocationHandle_t *key, size_t size, const hipMemAllocationProp *properties, unsigned long long flags) {
  return vmm_call(__func__, [&] {
    if (!key || !is_granular(size) || flags != 0) return hipErrorInvalidValue;
    if (hipError_t error = check(properties)) return error;
    auto handle_type = properties->requestedHandleType;
    if (handle_type != hipMemHandleTypeNone && handle_type != hipMemHandleTypePosixFileDescriptor) return hipErrorNotSupported;
    auto pages = Pages::allocate(size, gpu_at(properties->location));
    if (!pages) return hipErrorOutOfMemory;
    pages->uncached = properties->type == hipMemAllocationTypeUncached;
    LockedTable table;
    auto handle = std::make_shared<Handle>(pages, *properties);
    handles[*key = handle->key] = handle;
    return hipSuccess;
  });
}

hipError_t hipMemRelease(hipMemGenericAllocationHandle_t key) {
  return vmm_call(__func__, [&] {
    LockedTable table;
    auto found = handles.find(key);
    if (found == handles.end()) return hipErrorInvalidValue;
    if (--found->second->client_references == 0) handles.erase(found);
    return hipSuccess;
  });
}

hipError_t hipMemRetainAllocationHandle(hipMemGenericAllocationHandle_t *key, void *pointer) {
  return vmm_call(__func__, [&] {
    LockedTable table;
    Block *block = table->blocks.containing(address_of(pointer));
    if (!key || !block) return hipErrorInvalidValue;
    if (!block->handle) fault("hipMemRetainAllocationHandle crashes on %p, which is not VMM memory", pointer);
    // Before that release it takes no reference, so releasing its result drops the application's.
    if (machine().is_at_least(7, 12)) block->handle->client_references++, handles[block->handle->key] = block->handle;
    *key = block->handle->key;
    return hipSuccess;
  });
}

hipError_t hipMemGetAllocationPropertiesFromHandle(hipMemAllocationProp *properties, hipMemGenericAllocationHandle_t key) {
  return vmm_call(__func__, [&] {
    LockedTable table;
    auto found = handles.find(key);
    if (!properties || found == handles.end()) return hipErrorInvalidValue;
    *properties = found->second->properties;
    return hipSuccess;
  });
}

hipError_t hipMemAddressReserve(void **pointer, size_t size, size_t alignment, void *hint, unsigned long long flags) {
  return vmm_call(__func__, [&] {
    if (!pointer || !is_granular(size) || flags != 0 || (alignment & (alignment - 1))) return hipErrorInvalidValue;
    Address base = reserve_addresses(size, std::max(alignment, kGranularity), address_of(hint));
    if (!base) return hipErrorOutOfMemory;
    LockedTable()->reservations.emplace(base, Range{base, size});
    counter("live_reservations")++;
    *pointer = pointer_to(base);
    return hipSuccess;
  });
}

hipError_t hipMemAddressFree(void *pointer, size_t size) {
  return vmm_call(__func__, [&] {
    Range range{address_of(pointer), size};
    {
      LockedTable table;
      auto found = table->reservations.find(range.base);
      if (found == table->reservations.end() || found->second.size != size || table->blocks.overlaps(range))
        return hipErrorInvalidValue;
      table->reservations.erase(found);
      table->kept.erase(range.base);
    }
    run_free_callbacks(range);
    release_addresses(range.base, size);
    counter("live_reservations")--;
    return hipSuccess;
  });
}

hipError_t hipMemMap(void *pointer, size_t size, size_t offset, hipMemGenericAllocationHandle_t key, unsigned long long flags) {
  return vmm_call(__func__, [&] {
    Range range{address_of(pointer), size};
    if (offset != 0 || flags != 0 || !is_granular(range.base)) return hipErrorInvalidValue;
    wait_for_null_stream();
    LockedTable table;
    auto found = handles.find(key);
    if (found == handles.end() || found->second->pages->size != size) return hipErrorInvalidValue;
    Range *reservation = table->reservations.containing(range.base);
    if (!reservation || !reservation->contains(range.base, size) || table->blocks.overlaps(range)) return hipErrorInvalidValue;
    const auto &handle = found->second;
    if (!handle->pages->map_at(range.base, PROT_NONE)) return hipErrorOutOfMemory;
    table->blocks.emplace(range.base, Block{range, Kind::Chunk, *gpu_at(handle->properties.location), handle->pages, 0, handle});
    counter("live_mappings")++;
    return hipSuccess;
  });
}

// Work that is still queued for the range on a non-blocking stream faults when it runs.
hipError_t hipMemUnmap(void *pointer, size_t size) {
  return vmm_call(__func__, [&] {
    Range range{address_of(pointer), size};
    wait_for_null_stream();
    LockedTable table;
    std::vector<Block *> chunks = whole_chunks(table, range);
    size_t count = chunks.size();
    if (count == 0) return hipErrorInvalidValue;
    // ROCm 7.2 frees the memory only with the address range.
    if (machine().is_at_least(7, 2))
      for (Block *chunk : chunks) table->kept.emplace(table->reservations.containing(range.base)->base, chunk->pages);
    table->blocks.erase(table->blocks.find(range.base), table->blocks.lower_bound(range.end()));
    unmap_addresses(range.base, size);
    counter("live_mappings") -= count;
    return hipSuccess;
  });
}

hipError_t hipMemSetAccess(void *pointer, size_t size, const hipMemAccessDesc *grants, size_t count) {
  return vmm_call(__func__, [&] {
    Range range{address_of(pointer), size};
    LockedTable table;
    std::vector<Block *> chunks = whole_chunks(table, range);
    if (!grants || count == 0 || chunks.empty() || !passes_access_size_check(table, range)) return hipErrorInvalidValue;
    for (const hipMemAccessDesc *grant = grants; grant != grants + count; grant++)
      for (Block *chunk : chunks) {
        if (!can_grant(*grant, *chunk)) return hipErrorInvalidValue;
        chunk->grants[*gpu_at(grant->location)] = Access(grant->flags);
      }
    return hipSuccess;
  });
}

hipError_t hipMemGetAccess(unsigned long long *flags, const hipMemLocation *location, void *pointer) {
  return vmm_call(__func__, [&] {
    LockedTable table;
    Block *chunk = chunk_at(table, pointer);
    if (!flags || !location || !gpu_at(*location) || !chunk) return hipErrorInvalidValue;
    *flags = chunk->grants[*gpu_at(*location)];
    return hipSuccess;
  });
}

// Exports the one block at the address, whatever the size says, and reports no offset.
hipError_t hipMemGetHandleForAddressRange(void *descriptor, void *pointer, size_t size, hipMemRangeHandleType type, unsigned long long) {
  return call(__func__, [&] {
    if (machine().version < 7) return hipErrorNotSupported;
    LockedTable table;
    Block *block = table->blocks.containing(address_of(pointer));
    if (!descriptor || size == 0 || type != hipMemRangeHandleTypeDmaBufFd || !block || !block->on_gpu()) return hipErrorInvalidValue;
    if (block->kind == Kind::Chunk ? block->base != address_of(pointer) : !block->whole_pages().contains(address_of(pointer), size))
      return hipErrorInvalidValue;
    int exported = block->kind == Kind::Chunk ? block->pages->export_handle() : block->pages->export_file();
    if (exported < 0) return hipErrorOutOfMemory;
    *static_cast<int *>(descriptor) = exported;
    return hipSuccess;
  });
}

hipError_t hipMemExportToShareableHandle(void *descriptor, hipMemGenericAllocationHandle_t key, hipMemAllocationHandleType type, unsigned long long flags) {
  return vmm_call(__func__, [&] {
    LockedTable table;
    auto found = handles.find(key);
    if (!descriptor || flags || found == handles.end() || type != hipMemHandleTypePosixFileDescriptor ||
        found->second->properties.requestedHandleType != type)
      return hipErrorInvalidValue;
    return (*static_cast<int *>(descriptor) = found->second->pages->export_handle()) < 0 ? hipErrorOutOfMemory : hipSuccess;
  });
}

// The memory then counts as the current device's.
hipError_t hipMemImportFromShareableHandle(hipMemGenericAllocationHandle_t *key, void *source, hipMemAllocationHandleType type) {
  return vmm_call(__func__, [&] {
    if (!key || !source || type != hipMemHandleTypePosixFileDescriptor) return hipErrorInvalidValue;
    int descriptor = machine().is_at_least(7, 1) ? int(address_of(source)) : *static_cast<int *>(source);
    auto pages = Pages::import(descriptor);
    if (!pages) return hipErrorInvalidValue;
    // As the builds of 24 June to 11 July 2026 do, ROCr takes the descriptor for its own.
    if (machine().is_release(7, 15)) pages->keep_descriptor(descriptor);
    hipMemAllocationProp properties{hipMemAllocationTypePinned, type, {hipMemLocationTypeDevice, this_thread().device}, nullptr, {}};
    LockedTable table;
    // HIP loses track of an import, and never frees it. ROCm 7.2 is the first that is known to.
    if (!machine().is_at_least(7, 2)) table->kept.emplace(0, pages), counter("lost_imports")++;
    auto handle = std::make_shared<Handle>(pages, properties);
    handles[*key = handle->key] = handle;
    return hipSuccess;
  });
}
