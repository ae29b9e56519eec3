// Memory of a real NVIDIA GPU. Only its own process can reach it, through the driver, so each process
// that has some runs a thread that copies for its peers.
#pragma once

#include "run.hpp"

#include <optional>

namespace cxi::cuda {

// Marks an address, as the NIC has it, as CUDA's. The CPU faults on such an address.
constexpr uint64_t mark = 1ull << 62;
inline bool is_marked(uint64_t address) { return address & mark; }
inline bool is_marked(const void *address) { return is_marked(reinterpret_cast<uint64_t>(address)); }

// Whether libfabric found a GPU, the driver, and the runtime under its bare name when it started.
bool is_present();

// CUDA's number for the GPU allocation at an address, which is never reused; 0 for other memory.
uint64_t buffer_id(const void *address);

struct Allocation {
  const char *base;
  size_t size;
};
// libfabric asks on the caller's thread, with whatever context that has.
std::optional<Allocation> allocation_of(const void *address);

bool supports_dmabufs();
bool can_export(const Allocation &allocation);

// Makes ready for copies. As cxi does, it also has the application's own copies end before they return.
void prepare(const void *address);

// Copies between host memory and the marked address, which may be either. False for a bad address.
bool copy(void *to, const void *from, size_t length);

// cuda_service.cpp
void start_service();
// Has the process that holds `endpoint` copy between `request.bytes` and its region, and waits.
CudaRequest::State ask(CudaRequest &request, Ticket endpoint);
// On return, no copy that saw a region's old ticket is still running.
void await_service();

} // namespace cxi::cuda
