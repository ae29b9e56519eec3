// How the simulated HIP calls a kernel that the simulated hiprtc compiled for the CPU.
// This is also the start of every kernel's source, so it includes nothing.
#ifndef SIM_ROCM_LAUNCH_H
#define SIM_ROCM_LAUNCH_H

namespace sim {

// A code object is this header, followed by a shared library of `size` bytes.
struct ImageHeader {
  char magic[8] = "SIMROCM";
  unsigned long size = 0;
};

constexpr unsigned kMaxArguments = 8;

// Addresses that the running kernel may use without asking again.
struct Window {
  unsigned long base, end;
  bool writable;
  // If they are cached, one byte for each, which a store sets.
  char *written;
};

struct Launch {
  unsigned grid[3], block[3];
  unsigned long long arguments[kMaxArguments];
  void *memory;
  // Opens the window around an address, or ends the process if the GPU may not use it.
  Window (*open)(void *memory, unsigned long address, bool write);
};

// The library exports one of these as sim_rocm_kernel_NAME for each kernel.
struct Kernel {
  unsigned argument_count;
  void (*run)(const Launch &);
};

} // namespace sim

#endif
