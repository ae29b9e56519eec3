// A GPU's L2 cache. What the GPU reads through it stays as it was, and what it writes stays unseen by
// NICs, other GPUs and other processes, until a fence at system scope.
#pragma once

#include <mutex>

#include "core/memory.h"

namespace sim {

// Writes back all that the GPU has written, and drops all that it has read.
void system_fence(Gpu gpu);

// Exclusive use of a GPU's cache while it lives. It is taken before the allocation table.
class LockedCache {
public:
  static constexpr size_t kLineSize = 64 << 10;

  // A stretch of some pages, as the GPU sees it.
  struct View {
    // Within the pages.
    Range range;
    char *bytes;
    // One byte for each, which a store must set. Null where the stretch is not cached.
    char *written;
    // Where the cache's file has it, if it is cached.
    size_t file_offset;
  };

  explicit LockedCache(Gpu gpu);

  // The stretch around an offset. Nothing is evicted: once the cache is full, the rest passes it by.
  View view(const std::shared_ptr<Pages> &pages, size_t offset);
  int file() const;
  void write_back_and_drop();

private:
  struct State;
  State &state_;
  std::lock_guard<std::mutex> lock_;
};

} // namespace sim
