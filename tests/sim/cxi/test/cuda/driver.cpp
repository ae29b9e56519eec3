// As much of CUDA's driver as these tests need, for a machine without an NVIDIA GPU. As on a real one,
// the CPU faults on device memory, and addresses are reused while buffer ids are not.
#include <cstdint>
#include <cstring>
#include <fcntl.h>
#include <map>
#include <mutex>
#include <sys/mman.h>
#include <vector>

namespace {

constexpr int invalid_value = 1, invalid_context = 201, not_found = 500;

struct Block {
  std::vector<char> bytes;
  uint64_t id;
};

std::mutex mutex;
std::map<char *, Block> blocks;
uint64_t last_id;
thread_local int contexts;

auto *block_at(char *address) {
  auto after = blocks.upper_bound(address);
  auto *block = after == blocks.begin() ? nullptr : &*std::prev(after);
  return block && address < block->first + block->second.bytes.size() ? block : nullptr;
}

char *reach(char *address, size_t length) {
  auto *block = block_at(address);
  if (!block) return address;
  return block == block_at(address + length - 1) ? block->second.bytes.data() + (address - block->first) : nullptr;
}

char *reserve(size_t size) { return static_cast<char *>(mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)); }

int back(char *address, size_t size) {
  std::lock_guard lock(mutex);
  blocks[address] = {std::vector<char>(size), ++last_id};
  return 0;
}

} // namespace

extern "C" {

int cuInit(unsigned) { return 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGetAttribute(int *value, int, int) { return *value = 1, 0; }
int cuDevicePrimaryCtxRetain(void **context, int) { return *context = &blocks, 0; }
int cuCtxPushCurrent_v2(void *) { return contexts++, 0; }
int cuCtxPopCurrent_v2(void **) { return contexts--, 0; }
int cuThreadExchangeStreamCaptureMode(int *) { return 0; }
int cuStreamCreate(void **, unsigned) { return contexts ? 0 : invalid_context; }
int cuStreamSynchronize(void *) { return 0; }
int cuPointerSetAttribute(const void *, int, char *) { return 0; }
int cuMemHostAlloc(char **address, size_t size, unsigned) { return *address = new char[size], 0; }
int cuMemAlloc_v2(char **address, size_t size) { return back(*address = reserve(size), size); }
int cuMemCreate(uint64_t *, size_t, const void *, uint64_t) { return 0; }
int cuMemAddressReserve(char **address, size_t size, size_t, char *, uint64_t) { return *address = reserve(size), 0; }
int cuMemMap(char *address, size_t size, size_t, uint64_t, uint64_t) { return back(address, size); }
int cuMemSetAccess(char *, size_t, const void *, size_t) { return 0; }
int cuMemGetHandleForAddressRange(int *file, char *, size_t, int, uint64_t) { return *file = open("/dev/null", O_RDONLY), 0; }

int cuMemFree_v2(char *address) {
  std::lock_guard lock(mutex);
  munmap(address, blocks.at(address).bytes.size());
  blocks.erase(address);
  return 0;
}

int cuMemGetAddressRange_v2(char **base, size_t *size, char *address) {
  std::lock_guard lock(mutex);
  auto *block = block_at(address);
  if (!contexts || !block) return contexts ? not_found : invalid_context;
  *base = block->first;
  *size = block->second.bytes.size();
  return 0;
}

int cuPointerGetAttributes(unsigned count, const int *questions, void **answers, char *address) {
  constexpr int memory_type = 2, buffer_id = 7, device_memory = 2;
  std::lock_guard lock(mutex);
  auto *block = block_at(address);
  for (unsigned index = 0; index < count; index++) {
    if (questions[index] == buffer_id) *static_cast<uint64_t *>(answers[index]) = block ? block->second.id : 0;
    else *static_cast<int *>(answers[index]) = block && questions[index] == memory_type ? device_memory : 0;
  }
  return 0;
}

int cuMemcpyAsync(char *to, char *from, size_t length, void *) {
  std::lock_guard lock(mutex);
  if (!contexts) return invalid_context;
  to = reach(to, length);
  from = reach(from, length);
  return to && from ? (memcpy(to, from, length), 0) : invalid_value;
}

} // extern "C"
