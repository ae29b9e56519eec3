#include "memory.hpp"

#include "cuda.hpp"
#include "objects.hpp"
#include "run.hpp"
#include "settings.hpp"

#include <array>
#include <cerrno>
#include <cstring>
#include <dlfcn.h>
#include <map>
#include <rdma/fi_errno.h>
#include <set>
#include <sys/mman.h>
#include <unistd.h>

namespace cxi {
namespace {

// The start of hsa_amd_pointer_info_t.
struct PointerInfo {
  uint32_t size = sizeof(PointerInfo);
  uint32_t type = 0;
  char *agent_base = nullptr, *host_base = nullptr;
  size_t bytes = 0;
  void *user_data = nullptr;
  uint64_t owner = 0;
};
constexpr uint32_t unknown_pointer = 0, interop_pointer = 3, vmm_pointer = 6;
constexpr int agent_info_device = 17, device_type_gpu = 1;

struct Rocm {
  int (*pointer_info)(const void *, PointerInfo *, void *, uint32_t *, void *) = nullptr;
  int (*agent_info)(uint64_t, int, void *) = nullptr;
  int (*export_dmabuf)(const void *, size_t, int *, uint64_t *) = nullptr;
  int (*on_free)(void *, void (*)(void *, void *), void *) = nullptr;
};

template <class Function> bool find_symbol(void *library, const char *name, Function &function) {
  function = library ? reinterpret_cast<Function>(dlsym(library, name)) : nullptr;
  return function;
}

Rocm load_rocm() {
  void *hsa = dlopen("libhsa-runtime64.so", RTLD_NOW);
  Rocm rocm;
  int (*init)();
  bool whole = find_symbol(hsa, "hsa_init", init) && find_symbol(hsa, "hsa_amd_pointer_info", rocm.pointer_info) &&
               find_symbol(hsa, "hsa_agent_get_info", rocm.agent_info) &&
               find_symbol(hsa, "hsa_amd_portable_export_dmabuf", rocm.export_dmabuf) &&
               find_symbol(hsa, "hsa_amd_register_deallocation_callback", rocm.on_free);
  return whole && init() == 0 ? rocm : Rocm{};
}

const Rocm &rocm() {
  static const Rocm loaded = load_rocm();
  return loaded;
}

// The GPU's driver, which is there once there is GPU memory.
struct Driver {
  void *(*dma_map)(const void *, size_t);
  void (*dma_unmap)(void *, size_t);
};

const Driver &driver() {
  static const Driver found = [] {
    Driver driver;
    for (const char *name : {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"}) {
      void *hip = dlopen(name, RTLD_NOW | RTLD_NOLOAD);
      if (find_symbol(hip, "sim_rocm_dma_map", driver.dma_map) && find_symbol(hip, "sim_rocm_dma_unmap", driver.dma_unmap)) return driver;
    }
    fatal("there is GPU memory, and no simulated HIP");
  }();
  return found;
}

// A NIC's MR cache of GPU memory, by address. The provider's lock guards it.
class GpuCache {
public:
  std::shared_ptr<Mapping> find(const void *buffer, size_t length) const {
    auto after = entries_.upper_bound(static_cast<const char *>(buffer));
    auto mapping = after == entries_.begin() ? nullptr : std::prev(after)->second.mapping.lock();
    return mapping && mapping->covers(buffer, length) ? mapping : nullptr;
  }
  // Once it is full of entries in use, it keeps nothing new.
  bool add(const char *start, size_t length, const std::shared_ptr<Mapping> &mapping) {
    if (bytes_ >= settings().cache_bytes || entries_.size() >= settings().cache_entries) return false;
    forget(start);
    entries_[start] = {mapping, length};
    bytes_ += length;
    return true;
  }
  void forget(const char *start) {
    if (auto entry = entries_.extract(start)) bytes_ -= entry.mapped().length;
  }
  void forget_if_unused(const char *start) {
    if (auto entry = entries_.find(start); entry != entries_.end() && entry->second.mapping.expired()) forget(start);
  }

private:
  struct Entry {
    std::weak_ptr<Mapping> mapping;
    size_t length;
  };
  std::map<const char *, Entry> entries_;
  size_t bytes_ = 0;
};

auto &gpu_caches = *new std::array<GpuCache, nic_count>;
auto &monitored = *new std::set<void *>;

// As libfabric's ROCr monitor does, for an entry that is in use too.
void forget_when_freed(void *allocation) {
  auto forget = [](void *freed, void *) {
    Lock lock(host().mutex);
    monitored.erase(freed);
    for (GpuCache &cache : gpu_caches) cache.forget(static_cast<char *>(freed));
  };
  if (monitored.insert(allocation).second && rocm().on_free(allocation, forget, nullptr))
    fatal("ROCr cannot monitor %p", allocation);
}

bool on_gpu(const void *pointer, PointerInfo &info) {
  int device = 0;
  return rocm().pointer_info && rocm().pointer_info(pointer, &info, nullptr, nullptr, nullptr) == 0 &&
         info.type != unknown_pointer && rocm().agent_info(info.owner, agent_info_device, &device) == 0 &&
         device == device_type_gpu;
}

char *page_of(const void *pointer) {
  static const uintptr_t page = getpagesize();
  return reinterpret_cast<char *>(reinterpret_cast<uintptr_t>(pointer) & ~(page - 1));
}

bool host_mapped(const void *buffer, size_t length) {
  char *page = page_of(buffer);
  return msync(page, static_cast<const char *>(buffer) + length - page, MS_ASYNC) == 0;
}

// Tries only the two ends, so that a large registration does not fault in every page.
bool host_pinnable(const void *buffer, size_t length) {
  static const bool can_populate = madvise(page_of(&errno), 1, MADV_POPULATE_READ) == 0;
  auto readable = [](char *page) { return !can_populate || madvise(page, 1, MADV_POPULATE_READ) == 0; };
  char *first = page_of(buffer), *last = page_of(static_cast<const char *>(buffer) + length - 1);
  return last >= first && readable(first) && (first == last || (host_mapped(buffer, length) && readable(last)));
}

} // namespace

bool has_rocr() { return rocm().pointer_info; }

Mapping::Mapping(const void *buffer, size_t length) : start_(static_cast<const char *>(buffer)), length_(length) {}

Mapping::~Mapping() {
  if (!alias_ && !cuda_id_) return;
  gpu_caches[nic_].forget_if_unused(start_);
  if (alias_) driver().dma_unmap(alias_, length_);
  gpu_bytes -= length_;
}

int Mapping::create(unsigned nic, bool hmem, const void *buffer, size_t length, std::shared_ptr<Mapping> &mapping) {
  mapping = std::make_shared<Mapping>(buffer, length);
  if (!length) return 0;
  lookups++;
  PointerInfo info;
  if (hmem && on_gpu(buffer, info)) return create_on_gpu(nic, buffer, length, mapping);
  if (hmem && cuda::buffer_id(buffer)) return create_on_cuda(nic, buffer, length, mapping);
  mapping->cached_ = settings().host_cache;
  return host_pinnable(buffer, length) ? 0 : -FI_EFAULT;
}

int Mapping::create_on_gpu(unsigned nic, const void *buffer, size_t length, std::shared_ptr<Mapping> &mapping) {
  PointerInfo info;
  on_gpu(buffer, info);
  bool is_vmm = info.type == vmm_pointer || info.type == interop_pointer;
  if (auto cached = gpu_caches[nic].find(buffer, length)) return mapping = cached, 0;
  if (settings().gpu_cache) {
    // cxi widens the range to what ROCr reports. For VMM memory that is the pointer itself with
    // the size of its whole chunk: too short for several chunks, and too long from inside one.
    mapping = std::make_shared<Mapping>(info.agent_base, info.bytes);
    if (!mapping->covers(buffer, length)) return -FI_EFAULT;
    mapping->cached_ = !is_vmm;
  }
  if (exports_dmabufs()) {
    int descriptor;
    uint64_t offset;
    if (rocm().export_dmabuf(info.agent_base, info.bytes, &descriptor, &offset)) return -FI_EIO;
    close(descriptor);
    if (mapping->start_ != info.agent_base)
      broken(8, nic, "with the MR cache off and dmabuf on, %p is mapped to the start of its allocation", buffer);
  }
  if (is_vmm && settings().vmm == Settings::refused) return -FI_EIO;
  if (info.type == vmm_pointer && settings().vmm == Settings::alias_only) return -FI_EIO;
  if (is_vmm && settings().vmm == Settings::misplaced) {
    static void *elsewhere = mmap(nullptr, 1ull << 32, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    mapping->elsewhere_ = static_cast<char *>(elsewhere);
  }
  mapping->alias_ = static_cast<char *>(driver().dma_map(mapping->start_, mapping->length_));
  if (!mapping->alias_) return -FI_EFAULT;
  mapping->count_on_gpu(nic);
  if (mapping->cached_ && gpu_caches[nic].add(mapping->start_, mapping->length_, mapping)) forget_when_freed(info.agent_base);
  return 0;
}

int Mapping::create_on_cuda(unsigned nic, const void *buffer, size_t length, std::shared_ptr<Mapping> &mapping) {
  // libfabric's CUDA monitor hears of no free, and compares buffer ids at each hit.
  if (auto cached = gpu_caches[nic].find(buffer, length)) {
    if (cached->cuda_id_ == cuda::buffer_id(cached->start_)) return mapping = cached, 0;
    gpu_caches[nic].forget(cached->start_);
  }
  auto allocation = cuda::allocation_of(buffer);
  // cxi asks again for each mapping, dma-buf or not, and then takes no failure.
  if (!allocation) return -FI_EIO;
  if (settings().cuda_cache) {
    mapping = std::make_shared<Mapping>(allocation->base, allocation->size);
    if (!mapping->covers(buffer, length)) return -FI_EFAULT;
    mapping->cached_ = true;
  }
  if (exports_cuda_dmabufs() && cuda::supports_dmabufs()) {
    if (!cuda::can_export(*allocation)) return -FI_EIO;
    if (mapping->start_ != allocation->base)
      broken(8, nic, "with the MR cache off and dmabuf on, %p is mapped to the start of its allocation", buffer);
    if (mapping->length_ > allocation->size) return -FI_EFAULT;
  }
  cuda::prepare(mapping->start_);
  mapping->cuda_id_ = cuda::buffer_id(mapping->start_);
  mapping->count_on_gpu(nic);
  if (mapping->cached_) gpu_caches[nic].add(mapping->start_, mapping->length_, mapping);
  return 0;
}

void Mapping::count_on_gpu(unsigned nic) {
  nic_ = nic;
  gpu_bytes += length_;
  with_memhooks += settings().memhooks;
}

bool Mapping::covers(const void *buffer, size_t length) const {
  size_t offset = reinterpret_cast<uintptr_t>(buffer) - reinterpret_cast<uintptr_t>(start_);
  return offset <= length_ && length <= length_ - offset;
}

char *Mapping::for_nic(const void *buffer) const {
  char *address = const_cast<char *>(static_cast<const char *>(buffer));
  if (cuda_id_) return address + cuda::mark;
  return alias_ ? (elsewhere_ ? elsewhere_ : alias_) + (address - start_) : address;
}

bool Mapping::allocated(const void *buffer, size_t length) const {
  PointerInfo info;
  if (cuda_id_) return cuda::buffer_id(start_) == cuda_id_;
  return !length || (alias_ ? on_gpu(buffer, info) : host_mapped(buffer, length));
}

void copy_local(void *to, const void *from, size_t length) {
  if (!length) return;
  if (!cuda::is_marked(to) && !cuda::is_marked(from)) memcpy(to, from, length);
  else if (!cuda::copy(to, from, length)) fatal("CUDA cannot copy %zu bytes from %p to %p", length, from, to);
}

void check_cpu_copy(unsigned nic, bool hmem, const void *buffer, size_t length) {
  PointerInfo info;
  if (!length || (hmem && cuda::buffer_id(buffer))) return;
  if (!hmem || !on_gpu(buffer, info)) {
    if (!host_pinnable(buffer, length))
      broken(8, nic, "the CPU copies this transmit of %zu bytes, and cannot read %p", length, buffer);
  } else if ((info.type == vmm_pointer || info.type == interop_pointer) && settings().cpu_copies_gpu) {
    broken(8, nic, "the CPU copies this transmit of %zu bytes, and %p is VMM memory", length, buffer);
  }
}

} // namespace cxi
