// Ordinary allocations, host registration and pointer queries.
#include "core/memory.h"

#include <sys/mman.h>

#include <algorithm>

#include "hip/call.h"

using namespace sim;
using namespace sim::hip;

namespace {

Counter &live_counter_of(Kind kind) {
  return counter(kind == Kind::Registered ? "live_registrations" : "live_allocations");
}

// Smaller allocations are cut from blocks of this size.
constexpr size_t kBlockSize = 2 << 20;

// A guard page follows each allocation.
size_t addresses_for(const Pages &pages) { return pages.size + kPageSize; }

hipError_t allocate(void **pointer, size_t size, Kind kind, unsigned flags) {
  if (!pointer) return hipErrorInvalidValue;
  *pointer = nullptr;
  if (size == 0) return hipSuccess;
  bool on_gpu = kind == Kind::Device;
  size_t lead = on_gpu && size < kBlockSize ? 3 * kPageSize : 0;
  auto pages = Pages::allocate(size, on_gpu ? std::optional(current_gpu()) : std::nullopt, lead);
  Address base = pages ? reserve_addresses(addresses_for(*pages), kPageSize, 0) : 0;
  if (!base) return hipErrorOutOfMemory;
  if (!pages->map_at(base, on_gpu ? PROT_NONE : PROT_READ | PROT_WRITE)) {
    release_addresses(base, addresses_for(*pages));
    return hipErrorOutOfMemory;
  }
  pages->uncached = on_gpu && flags == hipDeviceMallocUncached;
  if (LockedTable()->stale.overlaps({base, size})) fault("%p lies on a stale entry of ROCr, which will mistake it", pointer_to(base));
  LockedTable()->blocks.emplace(base, Block{{base, size}, kind, current_gpu(), pages, flags});
  live_counter_of(kind)++;
  *pointer = pointer_to(base);
  return hipSuccess;
}

std::optional<Block> block_at(const void *pointer) {
  LockedTable table;
  Block *block = table->blocks.containing(address_of(pointer));
  return block && block->kind != Kind::Interop ? std::optional(*block) : std::nullopt;
}

// Waits for all work on the block's own GPU first, and for none on the others.
bool remove_block(void *pointer, std::initializer_list<Kind> kinds) {
  auto block = block_at(pointer);
  if (!block || block->opens || block->base != address_of(pointer) || !std::count(kinds.begin(), kinds.end(), block->kind)) return false;
  Queue::wait_for_all(block->gpu);
  run_free_callbacks(*block);
  if (!LockedTable()->blocks.erase(block->base)) return false;
  if (block->pages) release_addresses(block->base, addresses_for(*block->pages));
  live_counter_of(block->kind)--;
  return true;
}

bool is_mapped_by_the_process(Range range) {
  Address first_page = range.base / kPageSize * kPageSize;
  return msync(pointer_to(first_page), range.end() - first_page, MS_ASYNC) == 0;
}

hipMemoryType memory_type_of(const Block &block) {
  hipMemoryType type = block.kind == Kind::Managed ? hipMemoryTypeManaged
                       : block.on_gpu()            ? hipMemoryTypeDevice
                                                   : hipMemoryTypeHost;
  if (machine().version >= 6) return type;
  return hipMemoryType(type == hipMemoryTypeManaged ? 4 : type - 1);
}

} // namespace

hipError_t hipMalloc(void **pointer, size_t size) {
  return call(__func__, kBreaksCapture, [&] { return allocate(pointer, size, Kind::Device, 0); });
}

hipError_t hipExtMallocWithFlags(void **pointer, size_t size, unsigned flags) {
  return call(__func__, kBreaksCapture, [&] {
    if (flags != hipDeviceMallocDefault && flags != hipDeviceMallocUncached) return hipErrorInvalidValue;
    return allocate(pointer, size, Kind::Device, flags);
  });
}

hipError_t hipMallocManaged(void **pointer, size_t size, unsigned flags) {
  return call(__func__, kBreaksCapture, [&] {
    if (size == 0 || (flags != hipMemAttachGlobal && flags != hipMemAttachHost)) return hipErrorInvalidValue;
    return allocate(pointer, size, Kind::Managed, 0);
  });
}

hipError_t hipHostMalloc(void **pointer, size_t size, unsigned flags) {
  return call(__func__, kBreaksCapture, [&] {
    if ((flags & hipHostMallocCoherent) && (flags & hipHostMallocNonCoherent)) return hipErrorInvalidValue;
    return allocate(pointer, size, Kind::Pinned, flags);
  });
}

hipError_t hipFree(void *pointer) {
  return call(__func__, kBreaksCapture, [&] {
    return !pointer || remove_block(pointer, {Kind::Device, Kind::Managed, Kind::Pinned}) ? hipSuccess : hipErrorInvalidValue;
  });
}

hipError_t hipHostFree(void *pointer) {
  return call(__func__, kBreaksCapture, [&] {
    return !pointer || remove_block(pointer, {Kind::Pinned}) ? hipSuccess : hipErrorInvalidValue;
  });
}

hipError_t hipHostRegister(void *pointer, size_t size, unsigned flags) {
  return call(__func__, kBreaksCapture, [&] {
    constexpr unsigned kKnownFlags = 0xf;
    Range range{address_of(pointer), size};
    if (!pointer || range.end() <= range.base || (flags & ~kKnownFlags)) return hipErrorInvalidValue;
    LockedTable table;
    if (table->is_gpu_address(range.base) || !is_mapped_by_the_process(range)) return hipErrorInvalidValue;
    if (table->blocks.overlaps(range)) return hipErrorHostMemoryAlreadyRegistered;
    table->blocks.emplace(range.base, Block{range, Kind::Registered, current_gpu(), nullptr, flags});
    live_counter_of(Kind::Registered)++;
    return hipSuccess;
  });
}

hipError_t hipHostUnregister(void *pointer) {
  return call(__func__, kBreaksCapture, [&] {
    if (!pointer) return hipErrorInvalidValue;
    return remove_block(pointer, {Kind::Registered}) ? hipSuccess : hipErrorHostMemoryNotRegistered;
  });
}

hipError_t hipHostGetDevicePointer(void **device_pointer, void *host_pointer, unsigned flags) {
  return call(__func__, [&] {
    auto block = block_at(host_pointer);
    if (!device_pointer || flags != 0 || !block || block->on_gpu()) return hipErrorInvalidValue;
    *device_pointer = host_pointer;
    return hipSuccess;
  });
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t *attributes, const void *pointer) {
  return call(__func__, [&] {
    if (!attributes || (!pointer && machine().version < 7)) return hipErrorInvalidValue;
    auto block = block_at(pointer);
    if (!block) {
      if (machine().version < 6) return hipErrorInvalidValue;
      *attributes = {hipMemoryTypeUnregistered, -2, nullptr, nullptr, 0, 0};
      return hipSuccess;
    }
    void *same = const_cast<void *>(pointer);
    *attributes = {memory_type_of(*block),           device_of(block->gpu),        same,
                   block->on_gpu() ? nullptr : same, block->kind == Kind::Managed, block->flags};
    return hipSuccess;
  });
}

hipError_t hipMemGetAddressRange(void **base, size_t *size, void *pointer) {
  return call(__func__, [&] {
    auto block = block_at(pointer);
    if (!block) return hipErrorNotFound;
    if (base) *base = pointer_to(block->foreign ? 0x100 : block->base);
    if (size) *size = block->foreign ? SIZE_MAX : block->size;
    return hipSuccess;
  });
}
