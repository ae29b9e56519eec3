// The controls of sim_rocm.h.
#include <algorithm>

#include "core/memory.h"
#include "hip/call.h"
#include "sim_rocm.h"

using namespace sim;
using namespace sim::hip;

namespace {

constexpr std::string_view kLiveCounters[] = {
    "live_allocations", "live_registrations", "live_handles", "live_reservations", "live_mappings",
    "live_streams",     "live_events",        "live_modules", "live_dmabufs",      "live_dma_maps", "live_programs",
    "live_aliases",     "live_imports",
};

bool is_counter(std::string_view name) {
  return name.starts_with("hip") || name.starts_with("hsa_") || name == "captures_invalidated" || name == "lost_imports" ||
         std::count(std::begin(kLiveCounters), std::end(kLiveCounters), name);
}

uint64_t value_of(std::string_view name) { return name == "live_dmabufs" ? open_dmabufs() : counter(name).load(); }

std::shared_ptr<Queue> existing_queue(void *stream) {
  auto queue = queue_of(static_cast<hipStream_t>(stream));
  if (!queue) fault("%p is not a stream", stream);
  return queue;
}

// Guarded by the allocation table's lock.
auto &dma_maps = *new std::multimap<std::pair<Address, size_t>, std::shared_ptr<Pages>>;

} // namespace

uint64_t sim_rocm_counter(const char *name) {
  if (is_counter(name)) return value_of(name);
  if (std::string_view(name) != "live") fault("there is no counter named '%s'", name);
  uint64_t sum = 0;
  for (std::string_view live : kLiveCounters) sum += value_of(live);
  return sum;
}

void sim_rocm_fail_call(const char *name, uint64_t nth, int error) { arm_failure(name, nth, error); }
int sim_rocm_fail_fired() { return failed_function() != nullptr; }
const char *sim_rocm_failed_call() { return failed_function(); }

void sim_rocm_hold_call(const char *name) { hold_calls_of(name); }

void sim_rocm_hold_streams(int held) { Queue::hold_all_created(held); }

void sim_rocm_hold_stream(void *stream, int held) { existing_queue(stream)->hold(held); }

void sim_rocm_set_peer_reachable(int device, int peer_device, int reachable) {
  auto gpu = gpu_of(device), peer = gpu_of(peer_device);
  if (!gpu || !peer || gpu == peer) fault("sim_rocm_set_peer_reachable: %d and %d are not two devices", device, peer_device);
  machine().unreachable[*gpu][*peer] = machine().unreachable[*peer][*gpu] = !reachable;
}

void sim_rocm_set_vmm_supported(int supported) { machine().vmm_supported = supported; }
void sim_rocm_set_capturing(int capturing) { set_capturing(capturing); }

void sim_rocm_set_stream_capturing(void *stream, int capturing) { existing_queue(stream)->capturing = capturing; }

void sim_rocm_disown(const void *pointer) {
  LockedTable table;
  Block *block = table->blocks.containing(address_of(pointer));
  if (!block) fault("sim_rocm_disown: %p is in no allocation", pointer);
  block->foreign = true;
}

void *sim_rocm_dma_map(const void *pointer, size_t length) {
  Address address = address_of(pointer);
  LockedTable table;
  Block *block = table->blocks.containing(address);
  if (!block || length == 0 || !block->whole_pages().contains(address, length)) return nullptr;
  char *alias = block->bytes_at(address);
  dma_maps.emplace(std::pair(address_of(alias), length), block->pages);
  counter("live_dma_maps")++;
  return alias;
}

void sim_rocm_dma_unmap(void *alias, size_t length) {
  LockedTable table;
  auto found = dma_maps.find({address_of(alias), length});
  if (found == dma_maps.end()) fault("sim_rocm_dma_unmap: %zu bytes at %p are not mapped", length, alias);
  dma_maps.erase(found);
  counter("live_dma_maps")--;
}
