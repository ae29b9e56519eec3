// Calls into CUDA's driver.
#include "cuda.hpp"

#include <cstring>
#include <dlfcn.h>
#include <map>
#include <mutex>
#include <unistd.h>

namespace cxi::cuda {
namespace {

enum PointerAttribute { memory_type = 2, synchronous_copies = 6, unique_id = 7, device_ordinal = 9 };
constexpr unsigned device_memory = 2, non_blocking_stream = 1, dmabuf_handle = 1;
constexpr int dmabuf_support = 124, relaxed_capture = 2;

struct Api {
  int (*init)(unsigned);
  int (*device_count)(int *);
  int (*device_attribute)(int *, int, int);
  int (*pointer_attributes)(unsigned, const PointerAttribute *, void **, const void *);
  int (*set_pointer_attribute)(const void *, PointerAttribute, const void *);
  int (*address_range)(const char **, size_t *, const void *);
  int (*export_range)(int *, uint64_t, size_t, unsigned, uint64_t);
  int (*retain_context)(void **, int);
  int (*push_context)(void *);
  int (*pop_context)(void **);
  int (*exchange_capture_mode)(int *);
  int (*create_stream)(void **, unsigned);
  int (*allocate_host)(char **, size_t, unsigned);
  int (*copy)(void *, const void *, size_t, void *);
  int (*synchronize)(void *);
};

const Api *load_api() {
  void *library = dlopen("libcudart.so", RTLD_NOW) ? dlopen("libcuda.so.1", RTLD_NOW) : nullptr;
  if (!library) return nullptr;
  static Api api;
  auto bind = [&]<class Function>(Function &function, const char *name) {
    if (!(function = reinterpret_cast<Function>(dlsym(library, name)))) fatal("CUDA's driver lacks %s", name);
  };
  bind(api.init, "cuInit");
  bind(api.device_count, "cuDeviceGetCount");
  bind(api.device_attribute, "cuDeviceGetAttribute");
  bind(api.pointer_attributes, "cuPointerGetAttributes");
  bind(api.set_pointer_attribute, "cuPointerSetAttribute");
  bind(api.address_range, "cuMemGetAddressRange_v2");
  bind(api.export_range, "cuMemGetHandleForAddressRange");
  bind(api.retain_context, "cuDevicePrimaryCtxRetain");
  bind(api.push_context, "cuCtxPushCurrent_v2");
  bind(api.pop_context, "cuCtxPopCurrent_v2");
  bind(api.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
  bind(api.create_stream, "cuStreamCreate");
  bind(api.allocate_host, "cuMemHostAlloc");
  bind(api.copy, "cuMemcpyAsync");
  bind(api.synchronize, "cuStreamSynchronize");
  int count = 0;
  return api.init(0) == 0 && api.device_count(&count) == 0 && count ? &api : nullptr;
}

const Api *api() {
  static const Api *loaded = load_api();
  return loaded;
}

struct Pointer {
  unsigned type = 0;
  int device = 0;
  uint64_t id = 0;
};

std::optional<Pointer> on_device(const void *address) {
  Pointer pointer;
  const PointerAttribute questions[] = {memory_type, device_ordinal, unique_id};
  void *answers[] = {&pointer.type, &pointer.device, &pointer.id};
  if (!api() || api()->pointer_attributes(3, questions, answers, address) || pointer.type != device_memory) return std::nullopt;
  return pointer;
}

// What copies to and from one GPU use. The stream waits for none of the application's.
struct Copier {
  void *context, *stream;
  char *pinned;
};

struct Copiers {
  std::mutex mutex;
  std::map<int, Copier> by_device;
};
Copiers &copiers = *new Copiers;

// Lends the thread a context. A NIC would not disturb a graph capture either.
class InContext {
public:
  explicit InContext(void *context) {
    api()->push_context(context);
    api()->exchange_capture_mode(&mode_);
  }
  ~InContext() {
    void *context;
    api()->exchange_capture_mode(&mode_);
    api()->pop_context(&context);
  }

private:
  int mode_ = relaxed_capture;
};

Copier &copier_of(int device) {
  auto [entry, fresh] = copiers.by_device.try_emplace(device);
  Copier &copier = entry->second;
  if (!fresh) return copier;
  if (int error = api()->retain_context(&copier.context, device)) fatal("GPU %d has no context: CUDA error %d", device, error);
  InContext scope(copier.context);
  if (api()->create_stream(&copier.stream, non_blocking_stream) || api()->allocate_host(&copier.pinned, cuda_piece, 0))
    fatal("cannot make a stream and a pinned buffer for GPU %d", device);
  return copier;
}

char *unmarked(const void *address) { return reinterpret_cast<char *>(reinterpret_cast<uint64_t>(address) & ~mark); }

} // namespace

bool is_present() { return api(); }

uint64_t buffer_id(const void *address) {
  auto pointer = on_device(address);
  return pointer ? pointer->id + 1 : 0;
}

std::optional<Allocation> allocation_of(const void *address) {
  Allocation allocation;
  return api()->address_range(&allocation.base, &allocation.size, address) ? std::nullopt : std::optional(allocation);
}

bool supports_dmabufs() {
  int supported = 0;
  return api()->device_attribute(&supported, dmabuf_support, 0) == 0 && supported;
}

bool can_export(const Allocation &allocation) {
  uint64_t page = getpagesize(), base = reinterpret_cast<uint64_t>(allocation.base);
  uint64_t start = base / page * page, end = (base + allocation.size + page - 1) / page * page;
  int descriptor;
  return api()->export_range(&descriptor, start, end - start, dmabuf_handle, 0) == 0 && close(descriptor) == 0;
}

void prepare(const void *address) {
  // VMM memory has no such attribute, which cxi only logs.
  int on = 1;
  api()->set_pointer_attribute(&on, synchronous_copies, address);
  // Pinning can wait for the application's streams, so it cannot be left to the first copy.
  std::lock_guard lock(copiers.mutex);
  if (auto pointer = on_device(address)) copier_of(pointer->device);
  start_service();
}

bool copy(void *to, const void *from, size_t length) {
  bool inward = is_marked(to);
  char *target = unmarked(to);
  const char *source = unmarked(from);
  auto pointer = on_device(inward ? target : source);
  if (!pointer) return false;
  std::lock_guard lock(copiers.mutex);
  Copier &copier = copier_of(pointer->device);
  InContext scope(copier.context);
  for (size_t done = 0; done < length; done += cuda_piece) {
    size_t piece = std::min(cuda_piece, length - done);
    if (inward) memcpy(copier.pinned, source + done, piece);
    int error = inward ? api()->copy(target + done, copier.pinned, piece, copier.stream)
                       : api()->copy(copier.pinned, source + done, piece, copier.stream);
    if (error || api()->synchronize(copier.stream)) return false;
    if (!inward) memcpy(target + done, copier.pinned, piece);
  }
  return true;
}

} // namespace cxi::cuda
