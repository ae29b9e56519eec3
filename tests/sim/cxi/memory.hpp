// Local memory as the NIC sees it: host pages, the simulated ROCm's behind an alias, or CUDA's.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

namespace cxi {

class Mapping {
public:
  // 0, or the error that cxi gives. `hmem` says whether the domain has FI_HMEM.
  static int create(unsigned nic, bool hmem, const void *buffer, size_t length, std::shared_ptr<Mapping> &mapping);

  Mapping(const void *buffer, size_t length);
  Mapping(const Mapping &) = delete;
  ~Mapping();

  bool covers(const void *buffer, size_t length) const;
  char *for_nic(const void *buffer) const;
  // Whether the client still has this memory.
  bool allocated(const void *buffer, size_t length) const;
  bool cached() const { return cached_; }

  static inline std::atomic<uint64_t> gpu_bytes, lookups, with_memhooks;

private:
  static int create_on_gpu(unsigned nic, const void *buffer, size_t length, std::shared_ptr<Mapping> &mapping);
  static int create_on_cuda(unsigned nic, const void *buffer, size_t length, std::shared_ptr<Mapping> &mapping);
  void count_on_gpu(unsigned nic);

  const char *start_;
  size_t length_;
  char *alias_ = nullptr, *elsewhere_ = nullptr;
  bool cached_ = false;
  unsigned nic_ = 0;
  uint64_t cuda_id_ = 0;
};

// Copies between host memory and an address from `Mapping::for_nic`, which may be either.
void copy_local(void *to, const void *from, size_t length);

// Whether ROCr was there, under its bare name, when libfabric started.
bool has_rocr();

// Small transmits are copied by the CPU. Fails the test where that would crash.
void check_cpu_copy(unsigned nic, bool hmem, const void *buffer, size_t length);

} // namespace cxi
