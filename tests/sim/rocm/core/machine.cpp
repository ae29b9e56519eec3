#include "core/machine.h"

#include <sys/resource.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "core/calls.h"

namespace sim {
namespace {

constexpr unsigned kEx235aBuses[kGpuCount] = {0xc1, 0xc6, 0xc9, 0xce, 0xd1, 0xd6, 0xd9, 0xde};

uint64_t number_from_environment(const char *name, uint64_t otherwise) {
  const char *text = getenv(name);
  if (!text || !*text) return otherwise;
  char *end;
  uint64_t value = strtoull(text, &end, 10);
  if (*end || *text == '-') fault("%s takes a whole number, not '%s'", name, text);
  return value;
}

std::optional<Gpu> named_gpu(const std::vector<Gpu> &gpus, std::string_view entry) {
  for (size_t index = 0; index < gpus.size(); index++) {
    char by_uuid[24];
    snprintf(by_uuid, sizeof by_uuid, "GPU-%016" PRIx64, uuid(gpus[index]));
    if (entry == std::to_string(index) || entry == by_uuid) return gpus[index];
  }
  return {};
}

// Applies a visibility list, which ends at its first bad entry.
std::vector<Gpu> visible(const std::vector<Gpu> &gpus, const char *list) {
  if (!list) return gpus;
  std::vector<Gpu> chosen;
  for (std::string_view rest = list; !rest.empty();) {
    std::string_view entry = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(rest.size(), entry.size() + 1));
    auto gpu = named_gpu(gpus, entry);
    if (!gpu || std::count(chosen.begin(), chosen.end(), *gpu)) break;
    chosen.push_back(*gpu);
  }
  return chosen;
}

const char *hip_visibility_list() {
  for (const char *name : {"HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"})
    if (const char *list = getenv(name); list && *list) return list;
  return nullptr;
}

} // namespace

Machine::Machine()
    : version(7), minor(-1), partitions(number_from_environment("SIM_ROCM_PARTITIONS", 1)),
      integrated(number_from_environment("SIM_ROCM_INTEGRATED", 0)),
      gpu_memory(number_from_environment("SIM_ROCM_MEMORY", 64ull << 30)),
      stream_delay_us(number_from_environment("SIM_ROCM_DELAY_US", 200)),
      hsa_gpus(visible({0, 1, 2, 3, 4, 5, 6, 7}, getenv("ROCR_VISIBLE_DEVICES"))),
      hip_gpus(visible(hsa_gpus, hip_visibility_list())) {
  if (const char *text = getenv("SIM_ROCM_VERSION")) sscanf(text, "%d.%d", &version, &minor);
  if (version < 5 || version > 8) fault("SIM_ROCM_VERSION takes a release from 5 to 8");
  if (partitions == 0 || kGpuCount % partitions) fault("SIM_ROCM_PARTITIONS takes 1, 2, 4 or 8");
  constexpr int kUsualMinors[] = {7, 4, 1, 0};
  if (minor < 0) minor = kUsualMinors[version - 5];
  vmm_supported = version >= 6;
  denied_gpus = visible({0, 1, 2, 3, 4, 5, 6, 7}, getenv("SIM_ROCM_DENIED") ?: "");
  node = getenv("SIM_ROCM_NODE") ?: "";
  legacy_ipc = !is_at_least(6, 3) || number_from_environment("HSA_ENABLE_IPC_MODE_LEGACY", !is_at_least(7, 2));
  mainline_kernel = number_from_environment("SIM_ROCM_MAINLINE", 0);
  // Each allocation holds a descriptor here, which a real one does not.
  if (rlimit files; getrlimit(RLIMIT_NOFILE, &files) == 0) files.rlim_cur = files.rlim_max, setrlimit(RLIMIT_NOFILE, &files);
}

Machine &machine() { return immortal<Machine>(); }

unsigned pci_bus(Gpu gpu) { return kEx235aBuses[gpu - pci_function(gpu)]; }

unsigned pci_function(Gpu gpu) { return gpu % machine().partitions; }

uint64_t uuid(Gpu gpu) { return 0x5100000000000000 + kEx235aBuses[gpu]; }

} // namespace sim
