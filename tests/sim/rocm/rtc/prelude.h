// Follows launch.h at the start of every kernel's source: the little of HIP's language that is
// simulated, the check of each memory access, and the loop over the grid.

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __HIPCC_RTC__ 1

typedef __SIZE_TYPE__ size_t;
struct dim3 { unsigned x, y, z; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) ulonglong2 { unsigned long long x, y; };

constexpr int warpSize = 64;
static dim3 threadIdx, blockIdx, blockDim, gridDim;

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }

#define SIM_UNCHECKED __attribute__((no_sanitize("kernel-address")))

extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], _end[];

namespace sim {

// Kernels run one at a time.
static const Launch *launch;
static unsigned long stack_top;
static Window windows[4];
static unsigned oldest_window;

// Null for the kernel's own stack and variables.
SIM_UNCHECKED static const Window *window_at(unsigned long address, bool write) {
  for (const Window &window : windows)
    if (address >= window.base && address < window.end && (window.writable || !write)) return &window;
  if (address >= (unsigned long)__builtin_frame_address(0) && address < stack_top) return nullptr;
  if (address >= (unsigned long)__ehdr_start && address < (unsigned long)_end) return nullptr;
  return &(windows[oldest_window++ % 4] = launch->open(launch->memory, address, write));
}

SIM_UNCHECKED static void check(unsigned long address, unsigned long size, bool write) {
  for (unsigned long cursor = address; cursor - address < size;) {
    const Window *window = window_at(cursor, write);
    if (!window) return;
    if (!write || !window->written) cursor = window->end;
    for (; cursor - address < size && cursor < window->end; cursor++) window->written[cursor - window->base] = 1;
  }
}

template <class... Parameters> constexpr unsigned count_parameters(void (*)(Parameters...)) {
  static_assert(sizeof...(Parameters) <= kMaxArguments && ((sizeof(Parameters) == 8) && ...),
                "the simulated ROCm runs kernels with at most 8 parameters, of 64 bits each");
  return sizeof...(Parameters);
}

template <unsigned... Index> struct Indices {};

template <class... Parameters, unsigned... Index>
SIM_UNCHECKED void invoke(void (*kernel)(Parameters...), Indices<Index...>) {
  kernel(__builtin_bit_cast(Parameters, launch->arguments[Index])...);
}

// Goes backwards, so that a kernel which counts on the obvious order gives a wrong result.
#define SIM_FOR_EACH(index, extent)                                                                \
  for (index.z = extent.z; index.z--;)                                                             \
    for (index.y = extent.y; index.y--;)                                                           \
      for (index.x = extent.x; index.x--;)

template <auto kernel> SIM_UNCHECKED void run_grid(const Launch &given) {
  launch = &given;
  stack_top = (unsigned long)__builtin_frame_address(0);
  for (Window &window : windows) window = {};
  gridDim = {given.grid[0], given.grid[1], given.grid[2]};
  blockDim = {given.block[0], given.block[1], given.block[2]};
  SIM_FOR_EACH(blockIdx, gridDim)
  SIM_FOR_EACH(threadIdx, blockDim) invoke(kernel, Indices<__integer_pack(count_parameters(kernel))...>());
}

} // namespace sim

// GCC's kernel address sanitizer calls these before each load and store.
#define SIM_CHECKS(suffix, size, ...)                                                              \
  extern "C" SIM_UNCHECKED void __asan_load##suffix##_noabort(void *address __VA_ARGS__) {         \
    sim::check((unsigned long)address, size, false);                                               \
  }                                                                                                \
  extern "C" SIM_UNCHECKED void __asan_store##suffix##_noabort(void *address __VA_ARGS__) {        \
    sim::check((unsigned long)address, size, true);                                                \
  }
SIM_CHECKS(1, 1)
SIM_CHECKS(2, 2)
SIM_CHECKS(4, 4)
SIM_CHECKS(8, 8)
SIM_CHECKS(16, 16)
SIM_CHECKS(N, size, , long size)

static inline void *memcpy(void *destination, const void *source, size_t size) {
  for (size_t at = 0; at < size; at++) ((char *)destination)[at] = ((const char *)source)[at];
  return destination;
}
#define __builtin_memcpy memcpy

#define SIM_EXPORT(name)                                                                           \
  extern "C" __attribute__((visibility("default")))                                                \
  const sim::Kernel sim_rocm_kernel_##name = {sim::count_parameters(name), sim::run_grid<name>};
