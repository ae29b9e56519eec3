// The simulated node: its ROCm version, its GPUs, and which of them a process sees.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace sim {

// A GPU's place in the node, from 0 to 7, whatever the visibility variables say.
using Gpu = int;
constexpr int kGpuCount = 8;
constexpr size_t kPageSize = 4096;

struct Machine {
  Machine();

  bool is_at_least(int major, int least_minor) const { return version != major ? version > major : minor >= least_minor; }
  bool is_release(int major, int exact_minor) const { return version == major && minor == exact_minor; }

  int version, minor;
  // How many of the GPUs are partitions of one package, as an MI300 has in CPX mode.
  unsigned partitions;
  // An MI300A, whose CPU and GPU share their memory.
  bool integrated;
  size_t gpu_memory;
  uint64_t stream_delay_us;
  std::vector<Gpu> hsa_gpus;
  std::vector<Gpu> hip_gpus;
  // As by a cgroup: their memory cannot even be imported.
  std::vector<Gpu> denied_gpus;
  // Processes that name the same node share its GPUs' capacity.
  std::string node;
  // HSA_ENABLE_IPC_MODE_LEGACY, and whether the kernel has what that needs.
  bool legacy_ipc, mainline_kernel;

  std::atomic<bool> vmm_supported;
  std::atomic<bool> unreachable[kGpuCount][kGpuCount] = {};
  // Indexed by the GPU that accesses, then by the owner of the memory.
  std::atomic<bool> peer_enabled[kGpuCount][kGpuCount] = {};
};

Machine &machine();
unsigned pci_bus(Gpu gpu);
// ROCm puts the partition there.
unsigned pci_function(Gpu gpu);
uint64_t uuid(Gpu gpu);

} // namespace sim
