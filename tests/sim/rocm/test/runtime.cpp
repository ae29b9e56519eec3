// Memory, devices, errors and streams.
#include <dlfcn.h>

#include <thread>

#include "check.h"

static hipStream_t new_stream() {
  hipStream_t stream;
  OK(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
  return stream;
}

DEATH_TEST(the_cpu_cannot_read_device_memory, 5, SIGSEGV, "") { fprintf(stderr, "%d", *(volatile char *)device_memory(1)); }
DEATH_TEST(the_cpu_cannot_write_device_memory, 5, SIGSEGV, "") { *(volatile char *)device_memory(1) = 1; }

TEST(a_system_call_cannot_read_device_memory, 5) {
  int ends[2];
  OK(pipe(ends));
  CHECK(write(ends[1], device_memory(8), 8) == -1 && errno == EFAULT);
}

TEST(copies_reach_device_memory_within_its_bounds, 5) {
  char *device = device_memory(100), back[6] = {};
  OK(hipMemcpy(device + 95, "bytes", 5, hipMemcpyHostToDevice));
  CHECK(hipMemcpy(device + 96, "wrong", 5, hipMemcpyHostToDevice) == hipErrorInvalidValue);
  OK(hipMemcpy(back, device + 95, 5, hipMemcpyDeviceToHost));
  CHECK(!strcmp(back, "bytes") && sim_rocm_counter("hip_bytes") == 10);
}

TEST(pointer_types_are_those_of_the_release, 5) {
  hipPointerAttribute_t found;
  int shift = release() == 5;
  OK(hipSetDevice(3));
  OK(hipPointerGetAttributes(&found, device_memory(64) + 9));
  CHECK(found.type == hipMemoryTypeDevice - shift && found.device == 3);
  OK(hipPointerGetAttributes(&found, pinned_memory(64)));
  CHECK(found.type == hipMemoryTypeHost - shift);
  hipError_t plain = hipPointerGetAttributes(&found, &shift);
  CHECK(release() == 5 ? plain == hipErrorInvalidValue : !plain && found.type == hipMemoryTypeUnregistered && found.device == -2);
  CHECK(hipPointerGetAttributes(&found, nullptr) == (release() == 7 ? hipSuccess : hipErrorInvalidValue));
}

TEST(only_rocm_7_exports_address_ranges, 5) {
  int version;
  OK(hipRuntimeGetVersion(&version));
  CHECK(version / 10000000 == release());
  CHECK((dlsym(RTLD_DEFAULT, "hipMemGetHandleForAddressRange") != nullptr) == (release() == 7));
}

TEST(there_are_eight_devices, 5) {
  int count;
  char id[13];
  OK(hipGetDeviceCount(&count));
  OK(hipDeviceGetPCIBusId(id, sizeof id, 7));
  CHECK(count == 8 && !strcmp(id, "0000:de:00.0"));
  CHECK(hipDeviceGetPCIBusId(id, 12, 7) == hipErrorInvalidValue);
  CHECK(hipSetDevice(8) == hipErrorInvalidDevice);
}

TEST(hip_indexes_what_rocr_shows, 5) {
  setenv("ROCR_VISIBLE_DEVICES", "4,2,6", 1);
  setenv("HIP_VISIBLE_DEVICES", "1,0,bad,2", 1);
  int count;
  char id[13];
  OK(hipGetDeviceCount(&count));
  OK(hipDeviceGetPCIBusId(id, sizeof id, 0));
  CHECK(count == 2 && !strcmp(id, "0000:c9:00.0"));
}

TEST(the_device_and_the_last_error_are_per_thread, 5) {
  int device;
  OK(hipSetDevice(5));
  CHECK(hipSetDevice(-1) == hipErrorInvalidDevice);
  std::thread([&] {
    OK(hipPeekAtLastError());
    OK(hipGetDevice(&device));
    CHECK(device == 0);
    OK(hipSetDevice(2));
  }).join();
  CHECK(hipGetLastError() == hipErrorInvalidDevice);
  OK(hipGetDevice(&device));
  CHECK(device == 5);
}

TEST(the_last_error_is_sticky_from_rocm_7_on, 5) {
  OK(hipDeviceEnablePeerAccess(1, 0));
  CHECK(hipDeviceEnablePeerAccess(1, 0) == hipErrorPeerAccessAlreadyEnabled);
  OK(hipSetDevice(0));
  hipError_t expected = release() == 7 ? hipErrorPeerAccessAlreadyEnabled : hipSuccess;
  CHECK(hipPeekAtLastError() == expected && hipGetLastError() == expected);
  OK(hipGetLastError());
}

TEST(a_stream_runs_later_and_in_order, 5) {
  char *host = pinned_memory(24), *device = device_memory(8);
  strcpy(host, "payload");
  hipStream_t stream = new_stream(), other = new_stream();
  sim_rocm_hold_stream(stream, 1);
  OK(hipMemcpyAsync(device, host, 8, hipMemcpyHostToDevice, stream));
  OK(hipMemcpyAsync(host + 8, device, 8, hipMemcpyDeviceToHost, stream));
  OK(hipStreamWriteValue64(stream, host + 16, 42, 0));
  OK(hipMemsetAsync(device, 0, 8, other));
  OK(hipStreamSynchronize(other));
  CHECK(hipStreamQuery(stream) == hipErrorNotReady && host[8] == 0 && host[16] == 0);
  sim_rocm_hold_stream(stream, 0);
  OK(hipStreamSynchronize(stream));
  CHECK(!strcmp(host + 8, "payload") && host[16] == 42);
}

TEST(a_stream_is_late_without_being_held, 5) {
  setenv("SIM_ROCM_DELAY_US", "100000000", 1);
  char *host = pinned_memory(8);
  hipStream_t stream = new_stream();
  OK(hipStreamWriteValue64(stream, host, 1, 0));
  CHECK(hipStreamQuery(stream) == hipErrorNotReady && host[0] == 0);
  OK(hipStreamSynchronize(stream));
  CHECK(host[0] == 1);
}

TEST(a_value_write_refuses_plain_memory_and_stale_streams, 5) {
  uint64_t plain;
  hipStream_t stream = new_stream();
  CHECK(hipStreamWriteValue64(stream, &plain, 1, 0) == hipErrorInvalidValue);
  OK(hipStreamDestroy(stream));
  CHECK(hipStreamWriteValue64(stream, pinned_memory(8), 1, 0) != hipSuccess);
}

TEST(a_capture_prohibits_allocation_unless_relaxed, 5) {
  void *pointer;
  sim_rocm_set_capturing(1);
  CHECK(hipMalloc(&pointer, 1) == hipErrorStreamCaptureUnsupported);
  hipStreamCaptureMode mode = hipStreamCaptureModeRelaxed;
  OK(hipThreadExchangeStreamCaptureMode(&mode));
  OK(hipMalloc(&pointer, 1));
  CHECK(sim_rocm_counter("captures_invalidated") == 1);
}

TEST(a_chosen_call_fails_once_and_does_nothing, 5) {
  void *pointer;
  sim_rocm_fail_call("hipMalloc", 2, hipErrorOutOfMemory);
  OK(hipSetDevice(1));
  OK(hipMalloc(&pointer, 1));
  CHECK(!sim_rocm_fail_fired());
  CHECK(hipMalloc(&pointer, 1) == hipErrorOutOfMemory && hipGetLastError() == hipErrorOutOfMemory);
  OK(hipMalloc(&pointer, 1));
  CHECK(sim_rocm_counter("hipMalloc") == 3 && sim_rocm_counter("live") == 2);
  sim_rocm_fail_call(nullptr, 1, hipErrorUnknown);
  CHECK(hipFree(pointer) == hipErrorUnknown && !strcmp(sim_rocm_failed_call(), "hipFree"));
  OK(hipFree(pointer));
  CHECK(sim_rocm_counter("live") == 1);
}
