#include "core/kernel.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "core/cache.h"
#include "core/calls.h"
#include "core/engine.h"

namespace sim {
namespace {

// Makes device blocks accessible as the kernel first touches them, until it ends. A protection key
// confines that to this thread, where the CPU has such keys. Lines of the cache are mapped over them.
class KernelMemory {
public:
  explicit KernelMemory(Gpu gpu) : gpu_(gpu), cache_(gpu) { set_thread_rights(0); }
  KernelMemory(const KernelMemory &) = delete;

  ~KernelMemory() {
    LockedTable table;
    for (auto &[base, pages] : opened_)
      if (Block *block = table->blocks.containing(base); block && block->base == base && block->pages == pages) {
        auto line = lines_.lower_bound(base);
        if (line != lines_.end() && *line < block->end() && !pages->map_at(base, PROT_NONE)) fault("cannot map %p again", pointer_to(base));
        protect(block->whole_pages(), PROT_NONE, key() < 0 ? -1 : 0);
      }
    set_thread_rights(PKEY_DISABLE_ACCESS);
  }

  Window open(Address address, bool write) {
    LockedTable table;
    Block *block = table->blocks.containing(address);
    if (!block) access_fault(gpu_, address, "a kernel used memory that is not allocated, mapped or registered");
    if (!block->grants_to(gpu_, write ? kReadWrite : kRead)) access_fault(gpu_, address, "hipMemSetAccess has not granted this access");
    if (block->kind == Kind::Device && block->gpu != gpu_ && !machine().peer_enabled[gpu_][block->gpu])
      access_fault(gpu_, address, "a kernel used another GPU's memory without peer access");
    if (block->on_gpu() && opened_[block->base] != block->pages) {
      protect(block->whole_pages(), PROT_READ | PROT_WRITE, key());
      opened_[block->base] = block->pages;
    }
    bool writable = block->grants_to(gpu_, kReadWrite);
    if (!block->on_gpu()) return {block->base, block->end(), writable, nullptr};
    LockedCache::View view = cache_.view(block->pages, address - block->base);
    Range range{block->base + view.range.base, view.range.size};
    if (view.written && lines_.insert(range.base).second) {
      if (mmap(pointer_to(range.base), range.size, PROT_NONE, MAP_SHARED | MAP_FIXED, cache_.file(), view.file_offset) == MAP_FAILED)
        fault("cannot map a line of the cache at %p: %s", pointer_to(range.base), strerror(errno));
      protect(range, PROT_READ | PROT_WRITE, key());
    }
    return {range.base, std::min(range.end(), block->end()), writable, view.written};
  }

private:
  static int key() {
    static const int key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
    return key;
  }

  static void set_thread_rights(unsigned rights) {
    if (key() >= 0) pkey_set(key(), rights);
  }

  static void protect(Range range, int protection, int key) {
    if (pkey_mprotect(pointer_to(range.base), range.size, protection, key) != 0)
      fault("cannot change the protection of %p: %s", pointer_to(range.base), strerror(errno));
  }

  const Gpu gpu_;
  LockedCache cache_;
  std::set<Address> lines_;
  std::map<Address, std::shared_ptr<Pages>> opened_;
};

} // namespace

void run_kernel(Gpu gpu, const Kernel &kernel, Launch launch) {
  static std::mutex one_at_a_time;
  std::lock_guard lock(one_at_a_time);
  KernelMemory memory(gpu);
  launch.memory = &memory;
  launch.open = [](void *context, Address address, bool write) { return static_cast<KernelMemory *>(context)->open(address, write); };
  kernel.run(launch);
}

} // namespace sim
