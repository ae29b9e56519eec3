// The allocation table that HIP and HSA share.
//
// A device address is mapped without access rights, so the CPU and the kernel's system calls fault
// on it. The simulator reaches the same pages through a second mapping, which clients never see.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/machine.h"

namespace sim {

using Address = uintptr_t;
inline Address address_of(const void *pointer) { return reinterpret_cast<Address>(pointer); }
inline char *pointer_to(Address address) { return reinterpret_cast<char *>(address); }
inline size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// The values of hipMemAccessFlags.
enum Access : uint8_t { kNoAccess = 0, kRead = 1, kReadWrite = 3 };

// Physical memory. It lives as long as an address, a handle or a NIC refers to it.
class Pages {
public:
  // Charged to the GPU if there is one. Null when memory has run out.
  static std::shared_ptr<Pages> allocate(size_t size, std::optional<Gpu> gpu, size_t lead = 0);
  // Another process's, or ours again, from a descriptor. Null if it is no GPU memory, or is denied.
  static std::shared_ptr<Pages> import(int descriptor, size_t lead = 0);
  static size_t bytes_in_use(Gpu gpu);
  Pages(char *bytes, size_t size, std::optional<Gpu> gpu, int file, size_t lead, bool is_charged);
  Pages(const Pages &) = delete;
  ~Pages();

  // Puts the pages behind reserved addresses, with the given protection for the CPU.
  bool map_at(Address base, int protection) const;

  // A new descriptor for all of its file, or -1.
  int export_file() const;
  // The same for a VMM handle. ROCm 7.14 gives out its own descriptor each time, and closes it with the memory.
  int export_handle();
  // Takes over a client's descriptor of these pages.
  void keep_descriptor(int descriptor);

  char *const bytes;
  const size_t size;
  const std::optional<Gpu> gpu;
  // GPU memory lies in a file, after `lead` bytes: a small allocation is a part of a larger block.
  const int file;
  const size_t lead;
  // No GPU caches it.
  bool uncached = false;
  // The descriptor that ROCr keeps for a VMM handle, in the releases that do.
  int kept_descriptor = -1;

private:
  const bool is_charged_;
};

// Addresses with nothing behind them. Zero when there are none left.
Address reserve_addresses(size_t size, size_t alignment, Address hint);
void unmap_addresses(Address base, size_t size);
void release_addresses(Address base, size_t size);

struct Range {
  Address base;
  size_t size;

  Address end() const { return base + size; }
  bool contains(Address address, size_t length) const {
    return address >= base && address - base <= size && length <= size - (address - base);
  }
};

// Disjoint ranges, looked up by any address inside them.
template <class T> struct RangeMap : std::map<Address, T> {
  T *containing(Address address) {
    auto after = this->upper_bound(address);
    if (after == this->begin()) return nullptr;
    T &candidate = std::prev(after)->second;
    return candidate.contains(address, 1) ? &candidate : nullptr;
  }

  bool overlaps(Range range) {
    auto next = this->lower_bound(range.base);
    return containing(range.base) || (next != this->end() && next->first < range.end());
  }
};

struct Handle;

struct FreeCallback {
  void *pointer;
  void (*function)(void *pointer, void *user_data);
  void *user_data;
};

// An Interop block is a dma-buf that HSA has mapped, of which HIP knows nothing.
enum class Kind { Device, Interop, Chunk, Pinned, Registered, Managed };

// One allocation, host registration or mapped VMM chunk.
struct Block : Range {
  Kind kind;
  Gpu gpu;
  std::shared_ptr<Pages> pages = {}; // None for Registered.
  unsigned flags = 0;
  std::shared_ptr<Handle> handle = {}; // For Chunk.
  Access grants[kGpuCount] = {}; // For Chunk and Interop.
  unsigned opens = 0; // For Device, if it was opened from an IPC handle.
  bool foreign = false; // Another client of HSA allocated it.

  bool on_gpu() const { return kind == Kind::Device || kind == Kind::Interop || kind == Kind::Chunk; }
  // HSA and the NIC deal in whole pages, while HIP knows the size that was asked for.
  Range whole_pages() const { return {base, pages ? pages->size : size}; }
  char *bytes_at(Address address) const { return pages ? pages->bytes + (address - base) : pointer_to(address); }
  bool grants_to(Gpu accessor, Access access) const {
    return (kind != Kind::Chunk && kind != Kind::Interop) || (grants[accessor] & access) == access;
  }
};

struct Table {
  RangeMap<Block> blocks;
  RangeMap<Range> reservations;
  // ROCr forgets to take an unmapped Interop block out of its table.
  RangeMap<Range> stale;
  std::vector<FreeCallback> free_callbacks;
  // Pages that outlive their use: by the reservation in which they were mapped, or 0 for good.
  std::multimap<Address, std::shared_ptr<Pages>> kept;

  bool is_gpu_address(Address address) {
    Block *block = blocks.containing(address);
    return block ? block->on_gpu() : reservations.containing(address) != nullptr;
  }
};

// Exclusive use of the table while it lives.
class LockedTable {
public:
  LockedTable();
  Table *operator->() const { return &table_; }

private:
  std::lock_guard<std::mutex> lock_;
  Table &table_;
};

// Calls and forgets the HSA deallocation callbacks in a range. The table must not be locked.
void run_free_callbacks(Range range);

// The descriptors of GPU memory that clients hold.
uint64_t open_dmabufs();

} // namespace sim
