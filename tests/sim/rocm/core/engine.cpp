#include "core/engine.h"

#include <algorithm>
#include <cstring>

#include "core/cache.h"
#include "core/calls.h"

namespace sim {
namespace {

// The longest start of a range that is contiguous for the simulator.
struct Span {
  char *bytes;
  size_t size;
  std::shared_ptr<Pages> keep_alive;
};

Span translate(Gpu gpu, Address address, size_t size, Access access) {
  LockedTable table;
  Block *block = table->blocks.containing(address);
  if (!block) {
    if (table->reservations.containing(address)) access_fault(gpu, address, "nothing is mapped there");
    return {pointer_to(address), size, nullptr};
  }
  if (!block->grants_to(gpu, access)) access_fault(gpu, address, "hipMemSetAccess has not granted this access");
  return {block->bytes_at(address), std::min(size, block->whole_pages().end() - address), block->pages};
}

// The same, in the cache if that takes it.
Span translate(LockedCache &cache, Gpu gpu, Address address, size_t size, Access access) {
  Span span = translate(gpu, address, size, access);
  if (!span.keep_alive) return span;
  size_t offset = span.bytes - span.keep_alive->bytes;
  LockedCache::View view = cache.view(span.keep_alive, offset);
  span.bytes = view.bytes + (offset - view.range.base);
  span.size = std::min(span.size, view.range.end() - offset);
  if (view.written && access == kReadWrite) memset(view.written + (offset - view.range.base), 1, span.size);
  return span;
}

} // namespace

void gpu_copy(Gpu gpu, Address destination, Address source, size_t size) {
  LockedCache cache(gpu);
  for (size_t done = 0; done < size;) {
    Span from = translate(cache, gpu, source + done, size - done, kRead);
    Span to = translate(cache, gpu, destination + done, from.size, kReadWrite);
    memmove(to.bytes, from.bytes, to.size);
    done += to.size;
  }
}

void gpu_fill(Gpu gpu, Address destination, int value, size_t size) {
  LockedCache cache(gpu);
  for (size_t done = 0; done < size;) {
    Span to = translate(cache, gpu, destination + done, size - done, kReadWrite);
    memset(to.bytes, value, to.size);
    done += to.size;
  }
}

uint64_t gpu_load(Gpu gpu, Address source) {
  if (source % sizeof(uint64_t)) access_fault(gpu, source, "the address is misaligned");
  Span from = translate(gpu, source, sizeof(uint64_t), kReadWrite);
  return __atomic_load_n(reinterpret_cast<uint64_t *>(from.bytes), __ATOMIC_ACQUIRE);
}

void gpu_store(Gpu gpu, Address destination, uint64_t value, size_t size) {
  if (destination % size) access_fault(gpu, destination, "the address is misaligned");
  if (!LockedTable()->blocks.containing(destination)) access_fault(gpu, destination, "the memory is gone");
  Span to = translate(gpu, destination, size, kReadWrite);
  if (size == sizeof(uint64_t))
    __atomic_store_n(reinterpret_cast<uint64_t *>(to.bytes), value, __ATOMIC_RELEASE);
  else
    __atomic_store_n(reinterpret_cast<uint32_t *>(to.bytes), value, __ATOMIC_RELEASE);
}

void access_fault(Gpu gpu, Address address, const char *reason) {
  fault("memory access fault by GPU 0000:%02x:00.%x on address %p: %s", pci_bus(gpu), pci_function(gpu), pointer_to(address), reason);
}

} // namespace sim
