#include "memory.hpp"

#include "run.hpp"
#include "settings.hpp"

#include <cerrno>
#include <dlfcn.h>
#include <rdma/fi_errno.h>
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
constexpr uint32_t unknown_pointer = 0, vmm_pointer = 6;
constexpr int agent_info_device = 17, device_type_gpu = 1;

struct Rocm {
  int (*pointer_info)(const void *, PointerInfo *, void *, uint32_t *, void *) = nullptr;
  int (*agent_info)(uint64_t, int, void *) = nullptr;
  void *(*dma_map)(const void *, size_t) = nullptr;
  void (*dma_unmap)(void *, size_t) = nullptr;
};

template <class Function> bool find_symbol(void *library, const char *name, Function &function) {
  function = library ? reinterpret_cast<Function>(dlsym(library, name)) : nullptr;
  return function;
}

Rocm load_rocm() {
  void *hsa = dlopen("libhsa-runtime64.so", RTLD_NOW), *hip = dlopen("libamdhip64.so", RTLD_NOW);
  Rocm rocm;
  int (*init)();
  bool whole = find_symbol(hsa, "hsa_init", init) && find_symbol(hsa, "hsa_amd_pointer_info", rocm.pointer_info) &&
               find_symbol(hsa, "hsa_agent_get_info", rocm.agent_info) &&
               find_symbol(hip, "sim_rocm_dma_map", rocm.dma_map) && find_symbol(hip, "sim_rocm_dma_unmap", rocm.dma_unmap);
  return whole && init() == 0 ? rocm : Rocm{};
}

const Rocm &rocm() {
  static const Rocm loaded = load_rocm();
  return loaded;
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

Mapping::Mapping(const void *buffer, size_t length) : start_(static_cast<const char *>(buffer)), length_(length) {}

Mapping::~Mapping() {
  if (alias_) rocm().dma_unmap(alias_, length_);
}

int Mapping::create(unsigned nic, bool hmem, const void *buffer, size_t length, std::shared_ptr<Mapping> &mapping) {
  mapping = std::make_shared<Mapping>(buffer, length);
  if (!length) return 0;
  PointerInfo info;
  if (!hmem || !on_gpu(buffer, info)) {
    mapping->cached_ = settings().host_cache;
    return host_pinnable(buffer, length) ? 0 : -FI_EFAULT;
  }

  if (info.type == vmm_pointer) {
    if (settings().refuse_vmm) return -FI_EIO;
    // cxi widens the range to what ROCr reports, which here is the pointer itself with the size
    // of its whole chunk: too short for several chunks, and too long from inside one.
    if (settings().gpu_cache) {
      if (length > info.bytes) return -FI_EFAULT;
      mapping->length_ = info.bytes;
    }
  } else {
    mapping->cached_ = settings().gpu_cache;
    if (!settings().gpu_cache && settings().dmabuf && buffer != info.agent_base)
      broken(8, nic, "with the MR cache off and dmabuf on, %p is mapped to the start of its allocation", buffer);
  }
  mapping->alias_ = static_cast<char *>(rocm().dma_map(buffer, mapping->length_));
  return mapping->alias_ ? 0 : -FI_EFAULT;
}

bool Mapping::covers(const void *buffer, size_t length) const {
  size_t offset = reinterpret_cast<uintptr_t>(buffer) - reinterpret_cast<uintptr_t>(start_);
  return offset <= length_ && length <= length_ - offset;
}

char *Mapping::for_nic(const void *buffer) const {
  char *address = const_cast<char *>(static_cast<const char *>(buffer));
  return alias_ ? alias_ + (address - start_) : address;
}

bool Mapping::allocated(const void *buffer, size_t length) const {
  PointerInfo info;
  return !length || (alias_ ? on_gpu(buffer, info) : host_mapped(buffer, length));
}

void check_cpu_copy(unsigned nic, bool hmem, const void *buffer, size_t length) {
  PointerInfo info;
  if (!length) return;
  if (!hmem || !on_gpu(buffer, info)) {
    if (!host_pinnable(buffer, length))
      broken(8, nic, "the CPU copies this transmit of %zu bytes, and cannot read %p", length, buffer);
  } else if (info.type == vmm_pointer && info.host_base && settings().cpu_copies_gpu) {
    broken(8, nic, "the CPU copies this transmit of %zu bytes, and %p is VMM memory", length, buffer);
  }
}

} // namespace cxi
