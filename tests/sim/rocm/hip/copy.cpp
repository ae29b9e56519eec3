// Copies, fills and value writes.
#include <unistd.h>

#include "core/cache.h"
#include "core/engine.h"
#include "hip/call.h"

using namespace sim;
using namespace sim::hip;

namespace {

// One side of a copy, as HIP sees it when the call is made.
struct Operand {
  hipError_t error = hipSuccess;
  bool pageable = false;
  std::optional<Gpu> gpu = {};
};

// A range may cross chunks, because it is checked against the reservation. A hole passes here, and
// faults on the GPU.
Operand inspect(const void *pointer, size_t size, Access access) {
  Address address = address_of(pointer);
  if (!pointer || address + size < address) return {hipErrorInvalidValue};
  LockedTable table;
  Block *block = table->blocks.containing(address);
  if (!block || block->kind == Kind::Interop) return {hipSuccess, true};
  const Range *bounds = block->kind == Kind::Chunk ? table->reservations.containing(address) : block;
  if (!bounds->contains(address, size)) return {hipErrorInvalidValue};
  for (auto next = table->blocks.find(block->base); next != table->blocks.end() && next->first < address + size; ++next)
    if (!next->second.grants_to(current_gpu(), access)) return {hipErrorUnknown};
  return {hipSuccess, false, block->on_gpu() ? std::optional(block->gpu) : std::nullopt};
}

enum class Form { Plain, Async, WaitsForStream };

// HIP picks a kernel or a copy engine by size and release, so no asynchronous form can count on a fence.
Work fenced_unless_async(Form form, Gpu gpu, Work work) {
  if (form == Form::Async) return work;
  return [=] { system_fence(gpu), work(), system_fence(gpu); };
}

hipError_t copy(void *destination, const void *source, size_t size, hipMemcpyKind kind, hipStream_t stream, Form form) {
  auto queue = queue_of(stream);
  if (!queue) return hipErrorContextIsDestroyed;
  if (kind < hipMemcpyHostToHost || kind > hipMemcpyDefault) return hipErrorInvalidMemcpyDirection;
  if (size == 0) return hipSuccess;
  Operand to = inspect(destination, size, kReadWrite), from = inspect(source, size, kRead);
  if (to.error || from.error) return to.error ? to.error : from.error;
  bool to_device = kind == hipMemcpyHostToDevice || kind == hipMemcpyDeviceToDevice;
  bool from_device = kind == hipMemcpyDeviceToHost || kind == hipMemcpyDeviceToDevice;
  if ((to_device && to.pageable) || (from_device && from.pageable)) return hipErrorInvalidValue;

  Work work = fenced_unless_async(form, queue->gpu, [=, gpu = queue->gpu] {
    static Counter &bytes = counter("hip_bytes");
    gpu_copy(gpu, address_of(destination), address_of(source), size);
    bytes += size;
  });
  // Pageable memory makes any copy wait, and a plain copy within one GPU does not.
  bool within_one_gpu = to.gpu && to.gpu == from.gpu;
  if ((form == Form::Async && !to.pageable && !from.pageable) || (form == Form::Plain && within_one_gpu))
    queue->submit(std::move(work));
  else
    queue->run(std::move(work));
  return hipSuccess;
}

hipError_t fill(void *destination, int value, size_t size, hipStream_t stream, Form form) {
  auto queue = queue_of(stream);
  if (!queue) return hipErrorContextIsDestroyed;
  if (size == 0) return hipSuccess;
  Operand to = inspect(destination, size, kReadWrite);
  if (to.error || to.pageable) return to.error ? to.error : hipErrorInvalidValue;
  Work work = fenced_unless_async(form, queue->gpu, [=, gpu = queue->gpu] { gpu_fill(gpu, address_of(destination), value, size); });
  // Even the plain form returns before device memory is filled.
  if (form == Form::Async || to.gpu)
    queue->submit(std::move(work));
  else
    queue->run(std::move(work));
  return hipSuccess;
}

// It releases nothing: HIP does not promise that, and stopped doing it after ROCm 7.2.
hipError_t write_value(hipStream_t stream, void *destination, uint64_t value, size_t size) {
  auto queue = queue_of(stream);
  if (!queue) return hipErrorContextIsDestroyed;
  Operand to = inspect(destination, size, kNoAccess);
  if (to.error || to.pageable) return hipErrorInvalidValue;
  queue->submit([=, gpu = queue->gpu] { gpu_store(gpu, address_of(destination), value, size); });
  return hipSuccess;
}

} // namespace

hipError_t hipMemcpy(void *destination, const void *source, size_t size, hipMemcpyKind kind) {
  return call(__func__, kBreaksCapture, [&] { return copy(destination, source, size, kind, nullptr, Form::Plain); });
}

hipError_t hipMemcpyAsync(void *destination, const void *source, size_t size, hipMemcpyKind kind, hipStream_t stream) {
  return call(__func__, [&] { return copy(destination, source, size, kind, stream, Form::Async); });
}

hipError_t hipMemcpyWithStream(void *destination, const void *source, size_t size, hipMemcpyKind kind, hipStream_t stream) {
  return call(__func__, kBreaksCapture, [&] { return copy(destination, source, size, kind, stream, Form::WaitsForStream); });
}

hipError_t hipMemset(void *destination, int value, size_t size) {
  return call(__func__, kBreaksCapture, [&] { return fill(destination, value, size, nullptr, Form::Plain); });
}

hipError_t hipMemsetAsync(void *destination, int value, size_t size, hipStream_t stream) {
  return call(__func__, [&] { return fill(destination, value, size, stream, Form::Async); });
}

hipError_t hipMemsetD8(void *destination, unsigned char value, size_t size) {
  return call(__func__, kBreaksCapture, [&] { return fill(destination, value, size, nullptr, Form::Plain); });
}

hipError_t hipMemsetD8Async(void *destination, unsigned char value, size_t size, hipStream_t stream) {
  return call(__func__, [&] { return fill(destination, value, size, stream, Form::Async); });
}

hipError_t hipStreamWriteValue32(hipStream_t stream, void *destination, uint32_t value, unsigned) {
  return call(__func__, [&] { return write_value(stream, destination, value, sizeof value); });
}

hipError_t hipStreamWriteValue64(hipStream_t stream, void *destination, uint64_t value, unsigned) {
  return call(__func__, [&] { return write_value(stream, destination, value, sizeof value); });
}

// Only "at least" is there. It occupies its hardware queue, as the kernel that HIP launches for it does.
hipError_t hipStreamWaitValue64(hipStream_t stream, void *source, uint64_t value, unsigned flags, uint64_t mask) {
  return call(__func__, [&] {
    auto queue = queue_of(stream);
    if (!queue) return hipErrorContextIsDestroyed;
    Operand from = inspect(source, sizeof value, kNoAccess);
    if (from.error || from.pageable || flags) return hipErrorInvalidValue;
    queue->submit([=, gpu = queue->gpu] {
      while ((gpu_load(gpu, address_of(source)) & mask) < value) usleep(50);
    });
    return hipSuccess;
  });
}
