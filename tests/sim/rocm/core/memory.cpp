#include "core/memory.h"

#include <dirent.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "core/calls.h"

namespace sim {
namespace {

constexpr int kReservedFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
constexpr size_t kLargestSize = size_t{1} << 46;
constexpr char kDmabufName[] = "sim-rocm-dmabuf";

std::atomic<size_t> gpu_bytes_in_use[kGpuCount];
std::mutex table_mutex;

} // namespace

std::shared_ptr<Pages> Pages::allocate(size_t size, std::optional<Gpu> gpu) {
  if (size > kLargestSize) return nullptr;
  size = round_up(size, kPageSize);
  void *bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (bytes == MAP_FAILED) return nullptr;
  auto pages = std::make_shared<Pages>(static_cast<char *>(bytes), size, gpu);
  if (gpu && (gpu_bytes_in_use[*gpu] += size) > machine().gpu_memory) return nullptr;
  // Fresh memory is not zeroed. One dirty page shows that, and keeps a huge allocation free of cost.
  memset(bytes, 0xa5, kPageSize);
  return pages;
}

size_t Pages::bytes_in_use(Gpu gpu) { return gpu_bytes_in_use[gpu]; }

Pages::~Pages() {
  munmap(bytes, size);
  if (gpu_) gpu_bytes_in_use[*gpu_] -= size;
}

bool Pages::map_at(Address base, int protection) const {
  // An old size of zero duplicates a shared mapping, so pages need no file descriptor.
  return mremap(bytes, 0, size, MREMAP_MAYMOVE | MREMAP_FIXED, pointer_to(base)) != MAP_FAILED &&
         mprotect(pointer_to(base), size, protection) == 0;
}

namespace {

Address map_reserved(Address hint, size_t size, int extra_flags) {
  void *start = mmap(pointer_to(hint), size, PROT_NONE, kReservedFlags | extra_flags, -1, 0);
  return start == MAP_FAILED ? 0 : address_of(start);
}

} // namespace

Address reserve_addresses(size_t size, size_t alignment, Address hint) {
  if (size > kLargestSize || alignment > kLargestSize) return 0;
  if (hint && hint % alignment == 0 && map_reserved(hint, size, MAP_FIXED_NOREPLACE)) return hint;
  size_t padded = size + alignment - kPageSize;
  Address start = map_reserved(0, padded, 0);
  if (!start) return 0;
  Address base = round_up(start, alignment);
  release_addresses(start, base - start);
  release_addresses(base + size, start + padded - (base + size));
  return base;
}

void unmap_addresses(Address base, size_t size) {
  if (!map_reserved(base, size, MAP_FIXED)) fault("cannot unmap %p: %s", pointer_to(base), strerror(errno));
}

void release_addresses(Address base, size_t size) {
  if (size) munmap(pointer_to(base), size);
}

LockedTable::LockedTable() : lock_(table_mutex), table_(immortal<Table>()) {}

void run_free_callbacks(Range range) {
  std::vector<FreeCallback> due;
  std::erase_if(LockedTable()->free_callbacks, [&](const FreeCallback &callback) {
    if (!range.contains(address_of(callback.pointer), 1)) return false;
    due.push_back(callback);
    return true;
  });
  for (const FreeCallback &callback : due) callback.function(callback.pointer, callback.user_data);
}

int export_dmabuf(const Block &block) {
  int descriptor = memfd_create(kDmabufName, MFD_CLOEXEC);
  if (descriptor < 0 || ftruncate(descriptor, block.whole_pages().size) == 0) return descriptor;
  close(descriptor);
  return -1;
}

// Clients may close an export with a plain close(), so only the kernel knows how many are open.
uint64_t open_dmabufs() {
  DIR *descriptors = opendir("/proc/self/fd");
  if (!descriptors) fault("cannot list /proc/self/fd: %s", strerror(errno));
  uint64_t count = 0;
  while (dirent *entry = readdir(descriptors)) {
    char target[64] = {};
    count += readlinkat(dirfd(descriptors), entry->d_name, target, sizeof target - 1) > 0 &&
             strstr(target, kDmabufName);
  }
  closedir(descriptors);
  return count;
}

} // namespace sim
