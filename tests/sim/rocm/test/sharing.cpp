// Memory of one process in another. Each test runs its other process before it calls HIP itself.
#include <fcntl.h>
#include <signal.h>

#include <functional>
#include <thread>

#include "check.h"

namespace {

// Picks a release and an IPC mode for this process, before its first call.
void become(const char *version, const char *legacy) {
  setenv("SIM_ROCM_VERSION", version, 1);
  setenv("HSA_ENABLE_IPC_MODE_LEGACY", legacy, 1);
}

// Another process, which makes a handle whenever one is asked for, and ends with this one.
class Exporter {
public:
  explicit Exporter(std::function<char *()> pointer) {
    OK(pipe(asks_)), OK(pipe(answers_));
    if ((process = fork())) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (char ask; read(asks_[0], &ask, 1) == 1;) {
      hipIpcMemHandle_t handle;
      OK(hipIpcGetMemHandle(&handle, pointer()));
      write(answers_[1], &handle, sizeof handle);
    }
    _exit(0);
  }

  hipIpcMemHandle_t handle() {
    hipIpcMemHandle_t handle;
    CHECK(write(asks_[1], "", 1) == 1 && read(answers_[0], &handle, sizeof handle) == sizeof handle);
    return handle;
  }

  pid_t process;

private:
  int asks_[2], answers_[2];
};

char *marked_memory() {
  char *base = device_memory(kPage);
  OK(hipMemcpy(base, "base", 5, hipMemcpyHostToDevice));
  return base;
}

hipError_t open_handle(char **pointer, hipIpcMemHandle_t handle) {
  return hipIpcOpenMemHandle(reinterpret_cast<void **>(pointer), handle, hipIpcMemLazyEnablePeerAccess);
}

size_t free_bytes() {
  size_t free;
  OK(hipMemGetInfo(&free, nullptr));
  return free;
}

} // namespace

TEST(an_inner_pointers_handle_opens_at_the_base, 7) {
  become("6.4", "1");
  auto handle = Exporter([] { return marked_memory() + 100; }).handle();
  char *first, *second, seen[5];
  CHECK(hipIpcOpenMemHandle(reinterpret_cast<void **>(&first), handle, 0) == hipErrorInvalidValue);
  OK(open_handle(&first, handle)), OK(open_handle(&second, handle));
  OK(hipMemcpy(seen, first, 5, hipMemcpyDeviceToHost));
  CHECK(first != second && !strcmp(seen, "base"));
}

TEST(a_handle_opens_neither_at_home_nor_in_the_other_mode, 7) {
  become("7.0", "1");
  Exporter exporter(marked_memory);
  become("7.0", "0");
  hipIpcMemHandle_t own;
  char *pointer;
  OK(hipIpcGetMemHandle(&own, marked_memory()));
  CHECK(open_handle(&pointer, own) == hipErrorInvalidContext);
  CHECK(open_handle(&pointer, exporter.handle()) == hipErrorInvalidValue);
}

TEST(a_dmabuf_handle_of_rocm_7_0_repeats, 7) {
  become("7.0", "0");
  Exporter exporter([last = (char *)nullptr]() mutable { return hipFree(last), last = device_memory(4 << 20); });
  exporter.handle();
  auto old = exporter.handle(), again = exporter.handle();
  CHECK(!memcmp(&old, &again, sizeof old));
}

TEST(from_rocm_7_2_an_export_keeps_the_memory_and_opening_counts, 7) {
  become("7.2", "0");
  auto handle = Exporter(marked_memory).handle();
  char *first, *second, *own = device_memory(4 << 20);
  OK(open_handle(&first, handle)), OK(open_handle(&second, handle));
  CHECK(first == second && hipIpcCloseMemHandle(first) == 0 && sim_rocm_counter("live_imports") == 1);
  size_t before = free_bytes();
  OK(hipIpcGetMemHandle(&handle, own)), OK(hipFree(own));
  CHECK(free_bytes() == before);
}

TEST(a_dead_exporters_memory_stays_until_closing_has_waited_for_every_stream, 7) {
  become("6.4", "1");
  setenv("SIM_ROCM_NODE", std::to_string(getpid()).c_str(), 1);
  Exporter exporter([] { return device_memory(4 << 20); });
  char *pointer, *scratch = device_memory(2);
  OK(open_handle(&pointer, exporter.handle()));
  size_t before = free_bytes();
  OK(kill(exporter.process, SIGKILL));
  waitpid(exporter.process, nullptr, 0);
  hipStream_t stream;
  OK(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
  sim_rocm_hold_stream(stream, 1);
  OK(hipMemsetAsync(scratch, 0, 2, stream));
  std::thread closing([&] { OK(hipIpcCloseMemHandle(pointer)); });
  usleep(100'000);
  CHECK(free_bytes() == before);
  sim_rocm_hold_stream(stream, 0);
  closing.join();
  CHECK(free_bytes() == before + (4 << 20));
}

static hipMemGenericAllocationHandle_t shareable_handle() {
  hipMemAllocationProp properties = {};
  properties.type = hipMemAllocationTypePinned;
  properties.requestedHandleType = hipMemHandleTypePosixFileDescriptor;
  properties.location = {hipMemLocationTypeDevice, 0};
  hipMemGenericAllocationHandle_t handle;
  OK(hipMemCreate(&handle, kPage, &properties, 0));
  return handle;
}

static int exported_chunk(hipMemGenericAllocationHandle_t handle = shareable_handle()) {
  int descriptor;
  OK(hipMemExportToShareableHandle(&descriptor, handle, hipMemHandleTypePosixFileDescriptor, 0));
  return descriptor;
}

static hipError_t import_from(const void *source) {
  hipMemGenericAllocationHandle_t handle;
  return hipMemImportFromShareableHandle(&handle, const_cast<void *>(source), hipMemHandleTypePosixFileDescriptor);
}

TEST(only_a_handle_that_was_made_for_it_is_exported, 7) {
  int descriptor;
  CHECK(hipMemExportToShareableHandle(&descriptor, new_handle(kPage), hipMemHandleTypePosixFileDescriptor, 0) == hipErrorInvalidValue);
  auto handle = shareable_handle();
  CHECK(exported_chunk(handle) != exported_chunk(handle));
}

DEATH_TEST(rocm_7_14_gives_out_its_own_descriptor, 7, SIGABRT, "its client has closed already") {
  become("7.14", "0");
  auto handle = shareable_handle();
  int descriptor = exported_chunk(handle);
  CHECK(exported_chunk(handle) == descriptor);
  close(descriptor);
  hipMemRelease(handle);
}

TEST(rocm_7_15_closes_the_descriptor_of_an_import, 7) {
  become("7.15", "0");
  intptr_t descriptor = exported_chunk();
  hipMemGenericAllocationHandle_t handle;
  OK(hipMemImportFromShareableHandle(&handle, reinterpret_cast<void *>(descriptor), hipMemHandleTypePosixFileDescriptor));
  OK(hipMemRelease(handle));
  CHECK(fcntl(descriptor, F_GETFD) < 0);
}

TEST(rocm_6_never_frees_an_import, 7) {
  become("6.4", "1");
  setenv("SIM_ROCM_NODE", std::to_string(getpid()).c_str(), 1);
  size_t before = free_bytes();
  hipMemGenericAllocationHandle_t own = shareable_handle(), imported;
  int descriptor = exported_chunk(own);
  OK(hipMemImportFromShareableHandle(&imported, &descriptor, hipMemHandleTypePosixFileDescriptor));
  OK(hipMemRelease(imported)), OK(hipMemRelease(own)), OK(close(descriptor));
  CHECK(free_bytes() == before - kPage && sim_rocm_counter("lost_imports") == 1);
}

TEST(a_partition_is_in_the_pci_function, 6) {
  setenv("SIM_ROCM_PARTITIONS", "4", 1);
  char address[16];
  OK(hipDeviceGetPCIBusId(address, sizeof address, 7));
  CHECK(!strcmp(address, "0000:d1:00.3"));
}

TEST(rocm_7_1_imports_a_descriptor_by_value, 7) {
  intptr_t descriptor = exported_chunk();
  CHECK(import_from(&descriptor) == hipErrorInvalidValue && import_from(reinterpret_cast<void *>(descriptor)) == 0);
}

DEATH_TEST(rocm_7_0_imports_a_descriptor_by_pointer, 7, SIGSEGV, "by pointer it works") {
  become("7.0", "1");
  intptr_t descriptor = exported_chunk();
  OK(import_from(&descriptor));
  fputs("by pointer it works", stderr);
  import_from(reinterpret_cast<void *>(descriptor));
}

TEST(retaining_a_handle_takes_no_reference, 6) {
  hipMemGenericAllocationHandle_t handle;
  OK(hipMemRetainAllocationHandle(&handle, vmm_memory(1))), OK(hipMemRelease(handle));
  CHECK(hipMemRelease(handle) == hipErrorInvalidValue);
}

TEST(rocm_7_2_frees_unmapped_memory_only_with_its_addresses, 7) {
  become("7.2", "0");
  size_t before = free_bytes();
  char *base = reserve(kPage);
  auto handle = new_handle(kPage);
  OK(hipMemMap(base, kPage, 0, handle, 0));
  OK(hipMemRelease(handle));
  OK(hipMemUnmap(base, kPage));
  CHECK(free_bytes() == before - kPage);
  OK(hipMemAddressFree(base, kPage));
  CHECK(free_bytes() == before);
}
