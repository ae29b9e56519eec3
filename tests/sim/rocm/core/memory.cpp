#include "core/memory.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <functional>

#include "core/calls.h"

namespace sim {
namespace {

constexpr int kReservedFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
constexpr size_t kLargestSize = size_t{1} << 46;

std::atomic<size_t> gpu_bytes_in_use[kGpuCount];
std::atomic<uint64_t> open_files;
std::mutex table_mutex;

// How /proc shows the files of GPU memory. Their names go on with the GPU and the node.
constexpr std::string_view kLink = "/memfd:sim-rocm-gpu";

std::string name_of(Gpu gpu) { return "sim-rocm-gpu" + std::to_string(gpu) + "-" + machine().node + "-"; }

std::string target_of(const std::filesystem::path &link) {
  std::error_code ignored;
  return std::filesystem::read_symlink(link, ignored);
}

std::string own_link(int descriptor) { return "/proc/self/fd/" + std::to_string(descriptor); }

void each_entry(const std::string &path, const std::function<void(const std::string &)> &visit) {
  DIR *directory = opendir(path.c_str());
  if (!directory) return;
  while (dirent *entry = readdir(directory))
    if (isdigit(entry->d_name[0])) visit(path + "/" + entry->d_name);
  closedir(directory);
}

// Whoever holds GPU memory holds its file, so the kernel knows what is in use.
size_t bytes_in_use_on_node(Gpu gpu) {
  std::map<ino_t, size_t> sizes;
  each_entry("/proc", [&](const std::string &process) {
    each_entry(process + "/fd", [&](const std::string &link) {
      struct stat status;
      if (target_of(link).starts_with("/memfd:" + name_of(gpu)) && stat(link.c_str(), &status) == 0) sizes[status.st_ino] = status.st_size;
    });
  });
  size_t sum = 0;
  for (auto [inode, size] : sizes) sum += size;
  return sum;
}

bool is_same_file(int one, int other) {
  struct stat first, second;
  return fstat(one, &first) == 0 && fstat(other, &second) == 0 && first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

std::shared_ptr<Pages> map_file(int file, size_t lead, size_t size, std::optional<Gpu> gpu, bool is_charged) {
  void *bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE | (gpu ? 0 : MAP_ANONYMOUS), file, lead);
  if (bytes != MAP_FAILED) return std::make_shared<Pages>(static_cast<char *>(bytes), size, gpu, file, lead, is_charged);
  if (file >= 0) close(file);
  return nullptr;
}

} // namespace

Pages::Pages(char *bytes, size_t size, std::optional<Gpu> gpu, int file, size_t lead, bool is_charged)
    : bytes(bytes), size(size), gpu(gpu), file(file), lead(lead), is_charged_(is_charged) {
  if (gpu) open_files++;
  if (is_charged) gpu_bytes_in_use[*gpu] += size;
}

std::shared_ptr<Pages> Pages::allocate(size_t size, std::optional<Gpu> gpu, size_t lead) {
  if (size > kLargestSize) return nullptr;
  size = round_up(size, kPageSize);
  int file = gpu ? memfd_create(name_of(*gpu).c_str(), MFD_CLOEXEC) : -1;
  if (file >= 0 && ftruncate(file, lead + size) != 0) fault("cannot size GPU memory: %s", strerror(errno));
  auto pages = map_file(file, lead, size, gpu, gpu.has_value());
  if (!pages || (gpu && bytes_in_use(*gpu) > machine().gpu_memory)) return nullptr;
  // Fresh memory is not zeroed. One dirty page shows that, and keeps a huge allocation free of cost.
  memset(pages->bytes, 0xa5, kPageSize);
  return pages;
}

std::shared_ptr<Pages> Pages::import(int descriptor, size_t lead) {
  struct stat status;
  std::string target = target_of(own_link(descriptor));
  if (!target.starts_with(kLink) || fstat(descriptor, &status) != 0) return nullptr;
  Gpu gpu = target[kLink.size()] - '0';
  if (std::count(machine().denied_gpus.begin(), machine().denied_gpus.end(), gpu)) return nullptr;
  return map_file(fcntl(descriptor, F_DUPFD_CLOEXEC, 0), lead, status.st_size - lead, gpu, false);
}

int Pages::export_file() const { return open(own_link(file).c_str(), O_RDWR | O_CLOEXEC); }

int Pages::export_handle() {
  if (!machine().is_release(7, 14)) return export_file();
  if (kept_descriptor < 0 && (kept_descriptor = export_file()) >= 0) open_files++;
  return kept_descriptor;
}

void Pages::keep_descriptor(int descriptor) { kept_descriptor = descriptor, open_files++; }

size_t Pages::bytes_in_use(Gpu gpu) { return machine().node.empty() ? gpu_bytes_in_use[gpu].load() : bytes_in_use_on_node(gpu); }

Pages::~Pages() {
  munmap(bytes, size);
  if (kept_descriptor >= 0) {
    if (!is_same_file(kept_descriptor, file)) fault("ROCr closes its descriptor %d, which its client has closed already", kept_descriptor);
    close(kept_descriptor), open_files--;
  }
  if (gpu) close(file), open_files--;
  if (is_charged_) gpu_bytes_in_use[*gpu] -= size;
}

bool Pages::map_at(Address base, int protection) const {
  // An old size of zero duplicates a shared mapping.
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

// Clients may close an export with a plain close(), so only the kernel knows how many are open.
uint64_t open_dmabufs() {
  uint64_t count = 0;
  each_entry("/proc/self/fd", [&](const std::string &link) { count += target_of(link).starts_with(kLink); });
  return count - std::min(count, open_files.load());
}

} // namespace sim
