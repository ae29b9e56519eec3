// The rules of virtual memory management, in HIP and as HSA sees them.
#include <hsa/hsa_ext_amd.h>

#include "check.h"

static hipError_t put(void *device, const char *text) { return hipMemcpy(device, text, strlen(text) + 1, hipMemcpyHostToDevice); }

static bool holds(const void *device, const char *text) {
  std::string found(strlen(text), 0);
  return hipMemcpy(found.data(), device, found.size(), hipMemcpyDeviceToHost) == hipSuccess && found == text;
}

DEATH_TEST(the_cpu_cannot_touch_vmm_memory, 6, SIGSEGV, "") { *(volatile char *)vmm_memory(1) = 1; }

TEST(there_is_no_vmm_before_rocm_6, 5) {
  int supported;
  void *pointer;
  OK(hipDeviceGetAttribute(&supported, hipDeviceAttributeVirtualMemoryManagementSupported, 0));
  CHECK(supported == (release() >= 6));
  CHECK(hipMemAddressReserve(&pointer, kPage, 0, nullptr, 0) == (supported ? hipSuccess : hipErrorNotSupported));
}

TEST(a_map_takes_a_whole_handle_at_free_addresses, 6) {
  void *pointer;
  CHECK(hipMemAddressReserve(&pointer, kPage + 1, 0, nullptr, 0) == hipErrorInvalidValue);
  char *base = reserve(3 * kPage);
  auto handle = new_handle(2 * kPage);
  CHECK(hipMemMap(base, 2 * kPage, kPage, handle, 0) == hipErrorInvalidValue);
  CHECK(hipMemMap(base, kPage, 0, handle, 0) == hipErrorInvalidValue);
  CHECK(hipMemMap(base + 2 * kPage, 2 * kPage, 0, handle, 0) == hipErrorInvalidValue);
  OK(hipMemMap(base, 2 * kPage, 0, handle, 0));
  CHECK(hipMemMap(base + kPage, 2 * kPage, 0, handle, 0) == hipErrorInvalidValue);
}

TEST(access_is_granted_per_device_and_per_mapping, 6) {
  char *base = reserve(kPage);
  auto handle = new_handle(kPage);
  OK(hipMemMap(base, kPage, 0, handle, 0));
  CHECK(put(base, "text") == hipErrorUnknown);
  OK(grant(base, kPage));
  OK(put(base, "text"));
  OK(grant(base, kPage, hipMemAccessFlagsProtRead));
  CHECK(put(base, "text") == hipErrorUnknown && holds(base, "text"));
  OK(hipSetDevice(1));
  CHECK(!holds(base, "text"));
  OK(hipSetDevice(0));
  OK(hipMemUnmap(base, kPage));
  OK(hipMemMap(base, kPage, 0, handle, 0));
  CHECK(!holds(base, "text"));
}

TEST(grants_and_unmaps_take_whole_chunks, 6) {
  char *base = vmm_memory(2, 2 * kPage);
  CHECK(grant(base, 3 * kPage) == hipErrorInvalidValue);
  CHECK(hipMemUnmap(base + kPage, 3 * kPage) == hipErrorInvalidValue);
  CHECK(hipMemAddressFree(base, 4 * kPage) == hipErrorInvalidValue);
  OK(hipMemUnmap(base, 4 * kPage));
  OK(hipMemAddressFree(base, 4 * kPage));
}

TEST(a_grant_for_a_later_chunk_of_another_size_fails, 6) {
  char *base = reserve(3 * kPage);
  OK(hipMemMap(base, 2 * kPage, 0, new_handle(2 * kPage), 0));
  OK(hipMemMap(base + 2 * kPage, kPage, 0, new_handle(kPage), 0));
  CHECK(grant(base + 2 * kPage, kPage) == hipErrorInvalidValue);
  OK(grant(base, 3 * kPage));
}

TEST(a_released_handle_lives_until_its_last_unmap, 6) {
  char *base = reserve(2 * kPage);
  auto handle = new_handle(kPage);
  for (char *at : {base, base + kPage}) OK(hipMemMap(at, kPage, 0, handle, 0));
  OK(grant(base, 2 * kPage));
  OK(hipMemRelease(handle));
  OK(put(base, "twice"));
  OK(hipMemUnmap(base, kPage));
  CHECK(holds(base + kPage, "twice") && sim_rocm_counter("live_handles") == 1);
  OK(hipMemUnmap(base + kPage, kPage));
  CHECK(sim_rocm_counter("live_handles") == 0);
}

TEST(a_copy_crosses_chunks_but_not_reservations, 6) {
  char *base = reserve(3 * kPage);
  OK(hipMemAddressFree(base, 3 * kPage));
  CHECK(reserve(2 * kPage, base) == base && reserve(kPage, base + 2 * kPage) == base + 2 * kPage);
  for (char *at : {base, base + kPage, base + 2 * kPage}) {
    OK(hipMemMap(at, kPage, 0, new_handle(kPage), 0));
    OK(grant(at, kPage));
  }
  OK(put(base + kPage - 2, "across"));
  CHECK(holds(base + kPage, "ross"));
  CHECK(put(base + 2 * kPage - 2, "across") == hipErrorInvalidValue);
}

TEST(an_address_range_is_one_chunk, 6) {
  char *base = vmm_memory(3);
  void *found;
  size_t size;
  OK(hipMemGetAddressRange(&found, &size, base + kPage + 7));
  CHECK(found == base + kPage && size == kPage);
  OK(hipMemUnmap(base + kPage, kPage));
  CHECK(hipMemGetAddressRange(&found, &size, base + kPage) == hipErrorNotFound);
}

DEATH_TEST(queued_work_faults_after_an_unmap, 6, SIGABRT, "nothing is mapped there") {
  char *base = vmm_memory(1);
  hipStream_t stream;
  OK(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
  sim_rocm_hold_stream(stream, 1);
  OK(hipMemsetAsync(base, 0, 8, stream));
  OK(hipMemUnmap(base, kPage));
  sim_rocm_hold_stream(stream, 0);
  OK(hipDeviceSynchronize());
}

DEATH_TEST(retaining_an_ordinary_allocation_crashes, 6, SIGABRT, "not VMM memory") {
  hipMemGenericAllocationHandle_t handle;
  hipMemRetainAllocationHandle(&handle, device_memory(1));
}

TEST(a_nic_keeps_the_old_pages_after_a_remap, 6) {
  char *base = vmm_memory(2);
  OK(put(base, "old"));
  CHECK(!sim_rocm_dma_map(base, kPage + 1));
  auto *seen = static_cast<char *>(sim_rocm_dma_map(base, kPage));
  OK(hipMemUnmap(base, kPage));
  OK(hipMemMap(base, kPage, 0, new_handle(kPage), 0));
  OK(grant(base, kPage));
  OK(put(base, "new"));
  CHECK(!strcmp(seen, "old"));
}

TEST(hsa_knows_vmm_from_rocm_7_on_and_never_exports_it, 6) {
  char *inside = vmm_memory(2) + 100;
  hsa_amd_pointer_info_t info = {};
  info.size = sizeof info;
  OK(hsa_amd_pointer_info(inside, &info, nullptr, nullptr, nullptr));
  CHECK(int(info.type) == (release() == 7 ? 6 : 5));
  CHECK(release() == 6 || (info.agentBaseAddress == inside && info.hostBaseAddress == inside && info.sizeInBytes == kPage));
  int descriptor;
  uint64_t offset;
  CHECK(hsa_amd_portable_export_dmabuf(inside, 1, &descriptor, &offset) == HSA_STATUS_ERROR_INVALID_ALLOCATION);
  OK(hsa_amd_portable_export_dmabuf(device_memory(2 << 20) + 100, 1, &descriptor, &offset));
  CHECK(offset == 100 && sim_rocm_counter("live_dmabufs") == 1);
}

DEATH_TEST(hsa_cannot_copy_across_chunks, 6, SIGABRT, "the CPU faults") { hsa_memory_copy(vmm_memory(2) + kPage - 1, "ab", 2); }
