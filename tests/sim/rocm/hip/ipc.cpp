// IPC handles of ordinary allocations, in both of ROCr's modes.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>

#include "core/memory.h"
#include "hip/call.h"

using namespace sim;
using namespace sim::hip;

namespace {

struct IpcHandle {
  // The file that holds the memory. Up to ROCm 7.0 a dma-buf handle has none, and so repeats.
  uint64_t inode;
  Address base;
  // It makes the handles of inner pointers differ, and is otherwise ignored.
  uint64_t offset;
  uint64_t network;
  pid_t process;
  int ordinal;
  bool legacy;
};
static_assert(sizeof(IpcHandle) <= sizeof(hipIpcMemHandle_t));

uint64_t inode_at(const std::string &path) {
  struct stat status;
  return stat(path.c_str(), &status) == 0 ? status.st_ino : 0;
}

// What the exporter has at that address now.
std::shared_ptr<Pages> pages_of(const IpcHandle &handle) {
  std::string process = "/proc/" + std::to_string(handle.process), line;
  unsigned long base = 0, lead = 0, inode = 0;
  for (std::ifstream maps(process + "/maps"); base != handle.base && getline(maps, line);)
    sscanf(line.c_str(), "%lx-%*x %*s %lx %*s %lu", &base, &lead, &inode);
  if (base != handle.base || (handle.inode && handle.inode != inode)) return nullptr;
  std::error_code error;
  for (std::filesystem::directory_iterator link(process + "/fd", error), end; !error && link != end; link.increment(error)) {
    int file = inode_at(link->path()) == inode ? open(link->path().c_str(), O_RDWR | O_CLOEXEC) : -1;
    if (file < 0) continue;
    auto pages = Pages::import(file, lead);
    close(file);
    if (pages) return pages;
  }
  return nullptr;
}

// Each open handle, without its offset. Guarded by the allocation table's lock.
auto &opened = *new std::map<std::tuple<pid_t, Address, uint64_t>, Address>;

} // namespace

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t *out, void *pointer) {
  return call(__func__, [&] {
    LockedTable table;
    Block *block = table->blocks.containing(address_of(pointer));
    bool legacy = machine().legacy_ipc;
    if (!out || !block || block->kind != Kind::Device || block->opens || (legacy && machine().mainline_kernel)) return hipErrorInvalidValue;
    // No call undoes an export.
    if (!legacy && machine().is_at_least(7, 2)) table->kept.emplace(0, block->pages);
    uint64_t inode = legacy || machine().is_at_least(7, 1) ? inode_at("/proc/self/fd/" + std::to_string(block->pages->file)) : 0;
    IpcHandle handle;
    memset(&handle, 0, sizeof handle);
    handle.inode = inode, handle.base = block->base, handle.offset = address_of(pointer) - block->base;
    handle.network = inode_at("/proc/self/ns/net"), handle.process = getpid(), handle.ordinal = this_thread().device, handle.legacy = legacy;
    memcpy(&(*out = {}), &handle, sizeof handle);
    return hipSuccess;
  });
}

// Gives the allocation's base, which then counts as the current device's memory.
hipError_t hipIpcOpenMemHandle(void **pointer, hipIpcMemHandle_t given, unsigned flags) {
  return call(__func__, kBreaksCapture, [&] {
    IpcHandle handle;
    memcpy(&handle, &given, sizeof handle);
    bool is_new = machine().is_at_least(7, 2);
    if (!pointer || flags != hipIpcMemLazyEnablePeerAccess || handle.legacy != machine().legacy_ipc) return hipErrorInvalidValue;
    if (handle.process == getpid()) return hipErrorInvalidContext;
    if ((is_new && !gpu_of(handle.ordinal)) || (!handle.legacy && handle.network != inode_at("/proc/self/ns/net"))) return hipErrorInvalidValue;
    LockedTable table;
    std::tuple key{handle.process, handle.base, handle.inode};
    if (is_new && opened.contains(key)) {
      table->blocks.at(opened[key]).opens++;
      *pointer = pointer_to(opened[key]);
      return hipSuccess;
    }
    auto pages = pages_of(handle);
    if (!pages || machine().unreachable[current_gpu()][*pages->gpu]) return hipErrorInvalidValue;
    Address base = reserve_addresses(pages->size, kPageSize, 0);
    if (!base || !pages->map_at(base, PROT_NONE)) return hipErrorOutOfMemory;
    table->blocks.emplace(base, Block{{base, pages->size}, Kind::Device, current_gpu(), pages}).first->second.opens = 1;
    counter("live_imports")++;
    *pointer = pointer_to(opened[key] = base);
    return hipSuccess;
  });
}

// Waits for every stream of the device, with no deadline.
hipError_t hipIpcCloseMemHandle(void *pointer) {
  return call(__func__, kBreaksCapture, [&] {
    Queue::wait_for_all(current_gpu());
    LockedTable table;
    auto found = table->blocks.find(address_of(pointer));
    if (found == table->blocks.end() || !found->second.opens) return hipErrorInvalidValue;
    if (--found->second.opens) return hipSuccess;
    std::erase_if(opened, [&](const auto &entry) { return entry.second == found->first; });
    release_addresses(found->first, found->second.size);
    table->blocks.erase(found);
    counter("live_imports")--;
    return hipSuccess;
  });
}
