// Loads the code objects of the simulated hiprtc, and launches their kernels.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <string>

#include "core/kernel.h"
#include "hip/call.h"

using namespace sim;
using namespace sim::hip;

namespace {

// Loaded for one GPU, and kept until its queued launches have run.
class Module {
public:
  // The file stays open because the dynamic loader knows the library by the descriptor's path.
  Module(Gpu gpu, const char *bytes, size_t size) : gpu(gpu), file_(memfd_create("sim-rocm-module", MFD_CLOEXEC)) {
    if (write(file_, bytes, size) == ssize_t(size))
      library_ = dlopen(("/proc/self/fd/" + std::to_string(file_)).c_str(), RTLD_NOW | RTLD_LOCAL);
  }
  Module(const Module &) = delete;

  ~Module() {
    if (library_) dlclose(library_);
    close(file_);
  }

  bool is_loaded() const { return library_; }

  const Kernel *find(const std::string &name) const {
    return static_cast<const Kernel *>(dlsym(library_, ("sim_rocm_kernel_" + name).c_str()));
  }

  const Gpu gpu;

private:
  const int file_;
  void *library_ = nullptr;
};

struct Function {
  hipModule_t module;
  const Kernel *kernel;
};

auto &modules = *new Registry<hipModule_t, Module>("live_modules");
auto &functions = *new Registry<hipFunction_t, Function>("functions");

// AMD GPUs count a dimension's threads, not its blocks, in 32 bits.
bool has_valid_shape(const Launch &launch) {
  uint64_t block_threads = 1;
  for (int axis = 0; axis < 3; axis++) {
    uint64_t threads = uint64_t{launch.grid[axis]} * launch.block[axis];
    if (threads == 0 || threads > UINT32_MAX || (block_threads *= launch.block[axis]) > 1024) return false;
  }
  return true;
}

} // namespace

hipError_t hipModuleLoadData(hipModule_t *handle, const void *image) {
  return call(__func__, [&] {
    if (!handle || !image) return hipErrorInvalidValue;
    const char *bytes = static_cast<const char *>(image);
    ImageHeader header;
    if (strncmp(bytes, header.magic, sizeof header.magic) != 0) return hipErrorInvalidImage;
    memcpy(&header, bytes, sizeof header);
    auto module = std::make_shared<Module>(current_gpu(), bytes + sizeof header, header.size);
    if (!module->is_loaded()) return hipErrorInvalidImage;
    *handle = modules.add(module);
    return hipSuccess;
  });
}

hipError_t hipModuleUnload(hipModule_t handle) {
  return call(__func__, [&] { return modules.remove(handle) ? hipSuccess : hipErrorInvalidHandle; });
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t handle, const char *name) {
  return call(__func__, [&] {
    auto module = modules.find(handle);
    if (!function || !name) return hipErrorInvalidValue;
    if (!module) return hipErrorInvalidHandle;
    const Kernel *kernel = module->find(name);
    if (!kernel) return hipErrorNotFound;
    *function = functions.add(std::make_shared<Function>(Function{handle, kernel}));
    return hipSuccess;
  });
}

hipError_t hipModuleLaunchKernel(hipFunction_t handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes, hipStream_t stream, void **parameters, void **extra) {
  return call(__func__, [&] {
    if (shared_bytes || extra) fault("hipModuleLaunchKernel: shared memory and `extra` are not simulated");
    auto queue = queue_of(stream);
    auto function = functions.find(handle);
    auto module = function ? modules.find(function->module) : nullptr;
    if (!queue) return hipErrorContextIsDestroyed;
    if (!module) return hipErrorInvalidHandle;
    if (module->gpu != queue->gpu || module->gpu != current_gpu()) return hipErrorInvalidDevice;

    const Kernel *kernel = function->kernel;
    Launch launch{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, {}, nullptr, nullptr};
    if (!has_valid_shape(launch) || (kernel->argument_count && !parameters)) return hipErrorInvalidValue;
    for (unsigned index = 0; index < kernel->argument_count; index++)
      memcpy(&launch.arguments[index], parameters[index], sizeof launch.arguments[index]);
    queue->submit([=] { run_kernel(module->gpu, *kernel, launch); });
    return hipSuccess;
  });
}
